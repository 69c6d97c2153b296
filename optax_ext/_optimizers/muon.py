"""The factories of Muon (Jordan et al., 2024)."""

import functools
from typing import Literal, get_args

import jax
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_choice,
    parse_decay_rate,
    parse_number,
    parse_weight_decays,
    require_static,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.adam import Adam, parse_adam_arguments
from optax_ext._optimizers.muon_groups import MuonGroups, ScaleByMuon
from optax_ext._optimizers.muon_rules import AngularMuon, HyperballMuon, Muon, NorMuon
from optax_ext._optimizers.newton_schulz import (
    STANDARD,
    Coefficients,
    Preconditioning,
    parse_newton_schulz_arguments,
)
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import Scalar
from optax_ext.rules import WeightDecay

Variant = Literal["normuon", "hyperball", "angular"]
"""The values of `variant` in `muon`."""


def _parse_beta(beta: ScalarOrSchedule) -> Scalar:
    return beta if callable(beta) else parse_decay_rate("beta", beta)


def _validate_no_weight_decay(variant: str, weight_decay: ScalarOrSchedule | WeightDecay) -> None:
    for decay in parse_weight_decays(weight_decay):
        if not isinstance(decay.coefficient, jax.core.Tracer) and decay.coefficient != 0:
            raise ValueError(
                f'variant="{variant}" sets the norms of the weights itself, but weight_decay is '
                f"{weight_decay!r}. Omit weight_decay; adam_weight_decay still applies."
            )


def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule | WeightDecay = 0.0,
    weight_decay_mask: Prefix = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: ScalarOrSchedule | WeightDecay = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Prefix = None,
    consistent_rms: ArrayLike | None = None,
    adam_eps: ArrayLike | None = None,
    variant: Variant | None = None,
    beta2: ArrayLike = 0.95,
    angular_decay: ArrayLike = 1e-3,
    newton_schulz_dtype: DTypeLike | None = None,
    layer_axes: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Muon for the hidden matrices, and AdamW for all else. `muon_labels` shows which is which.

        m = beta * m + (1 - beta) * g
        x = beta * m / (1 - beta^(t+1)) + (1 - beta) * g / (1 - beta^t)
        x = x / (norm(x) + eps)
        x = a * x + b * (x x') x + c * (x x')^2 x,   ns_steps times
        p = p - lr * (sqrt(max(1, fan_out / fan_in)) * x + weight_decay * p)

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Args:
        ns_coeffs: `(a, b, c)`, a table with such a row for each iteration, or a preset:
            `"standard"`, `"dion"` or `"polar_express"` (Amsel et al., 2025, arXiv:2505.16932).
        beta: A number or a schedule.
        weight_decay: A number, a schedule, or a `WeightDecay` such as
            `WeightDecay(0.1, "cautious")`. The same holds for `adam_weight_decay`.
        weight_decay_mask: Which of Muon's leaves decay, as `mask` of `adamw`.
        nesterov: With False, `x = m / (1 - beta^t)`. It applies to AdamW too.
        adaptive: Multiplies each layer's result by its inner product with the first `x`.
        preconditioning: What scales `x` for the iteration: its `"frobenius"`, `"spectral"` or
            fourth `"schatten"` norm, or with `"aol"` a factor for each row.
        adam_learning_rate: By default, `learning_rate`.
        muon_weight_dimension_numbers: A prefix of the parameters, or a function that makes one,
            with `optax.contrib.MuonDimensionNumbers` for Muon's leaves and None for AdamW's. By
            default Muon takes dense, attention and convolution kernels, but no embedding or head.
        consistent_rms: If given, the scale is `consistent_rms * sqrt(max(fan_in, fan_out))`. With
            0.2, AdamW's learning rate serves (Liu et al., 2025, arXiv:2502.16982).
        adam_eps: The `eps` of AdamW. By default, `eps`.
        variant: `"normuon"` divides each neuron's part of `x` by its running root mean square.
            `"hyperball"` keeps each matrix at its initial norm, and moves it by `lr` times that
            norm. `"angular"` splits each neuron into a gain, which Adam trains, and a unit vector,
            which Muon rotates. The last two take no `weight_decay`.
        beta2: The decay rate of the mean squares of `"normuon"`, and of the gains of `"angular"`.
        angular_decay: `"angular"` divides its rotation by `1 + angular_decay * (t - 1)`.
        newton_schulz_dtype: The dtype of the iteration's matrix products. By default it is float16
            for a bfloat16 or float16 leaf on an accelerator, and otherwise float32 or wider.
        layer_axes: As in `lamb`. A stack of matrices goes to Muon, and one of vectors to AdamW.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.muon(0.1, "polar_express", ns_steps=8), jnp.zeros((2, 2))
        >>> p, state = ox.make_step(tx)(p, tx.init(p), jnp.diag(jnp.array([100.0, -1.0])))
        >>> [round(float(x), 2) for x in p.diagonal()]
        [-0.1, 0.1]
    """
    adam_eps = parse_number("eps", eps) if adam_eps is None else parse_number("adam_eps", adam_eps)
    adam = Adam(*parse_adam_arguments(adam_b1, adam_b2, adam_eps, adam_eps_root), bool(nesterov))
    beta2 = parse_decay_rate("beta2", beta2)
    make_rule = {
        None: Muon,
        "normuon": functools.partial(NorMuon, beta2=beta2),
        "hyperball": HyperballMuon,
        "angular": functools.partial(
            AngularMuon,
            beta1=adam.b1,
            beta2=beta2,
            gain_eps=adam.eps,
            angular_decay=parse_number("angular_decay", angular_decay),
        ),
    }[parse_choice("variant", variant, (None, *get_args(Variant)))]
    rule = make_rule(  # type: ignore[operator]
        parse_newton_schulz_arguments(
            ns_coeffs, ns_steps, preconditioning, eps, newton_schulz_dtype
        ),
        _parse_beta(beta),
        bool(nesterov),
        bool(adaptive),
        None if consistent_rms is None else parse_number("consistent_rms", consistent_rms),
    )
    if variant in ("hyperball", "angular"):
        _validate_no_weight_decay(variant, weight_decay)
        weight_decay = 0.0

    make_group = functools.partial(
        make_optimizer, mu_dtype=mu_dtype, moments=moments, weights=weights
    )
    muon_group = make_group(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=require_static("weight_decay_mask", weight_decay_mask),
        layer_axes=layer_axes,
        name="muon",
    )
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    adam_group = make_group(adam, adam_rate, weight_decay=adam_weight_decay, name="muon's AdamW")
    return MuonGroups(
        muon_group.update.__self__,
        adam_group.update.__self__,
        require_static("muon_weight_dimension_numbers", muon_weight_dimension_numbers),
    ).to_optax()


def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ArrayLike = 1e-8,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: Prefix = None,
    newton_schulz_dtype: DTypeLike | None = None,
    layer_axes: Prefix = None,
    moments: MomentsName = "32bit",
) -> GradientTransformationExtraArgs:
    """Turns gradients into the orthogonalized momentum `x` of `muon`, for a chain built by hand.

    As in Optax, every leaf is orthogonalized, and the result is not scaled by its shape. With
    bfloat16 or float16 parameters, build the chain with `optax_ext.chain`.

    Args:
        weight_dimension_numbers: A prefix of the parameters, or a function that makes one, with
            `optax.contrib.MuonDimensionNumbers` for each leaf whose layers are not matrices. The
            other arguments are those of `muon`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, g = ox.scale_by_muon("polar_express", 8), jnp.diag(jnp.array([100.0, -1.0]))
        >>> [round(float(x), 2) for x in tx.update(g, tx.init(g))[0].diagonal()]
        [1.0, -1.0]
    """
    newton_schulz = parse_newton_schulz_arguments(
        ns_coeffs, ns_steps, preconditioning, eps, newton_schulz_dtype
    )
    optimizer = make_optimizer(
        Muon(
            newton_schulz, _parse_beta(beta), bool(nesterov), bool(adaptive), scales_by_shape=False
        ),
        None,
        layer_axes=layer_axes,
        mu_dtype=mu_dtype,
        moments=moments,
        round_updates=False,
        name="scale_by_muon",
    )
    dimension_numbers = require_static("weight_dimension_numbers", weight_dimension_numbers)
    return ScaleByMuon(optimizer.update.__self__, dimension_numbers).to_optax()
