"""PyTorch's optimizers, with the arguments and defaults of `torch.optim` after `params`.

A parameter group can be unpacked into a factory, as `AdamW(**group)`. `lr` may be a schedule, and
must be one if a scheduler controls the group.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, OptState, Params, ScalarOrSchedule

from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers import adagrad, adam, adamax, sgd
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils import dtypes, trees
from optax_ext._utils.arithmetic import Scalar, is_zero
from optax_ext.dialects._frozen_leaves import with_frozen_leaf_guard
from optax_ext.dialects._settings import (
    inherit_keywords,
    parse_decay_rate,
    parse_flag,
    parse_number,
    parse_schedule,
    parse_weight_decay,
)
from optax_ext.dialects._torch_state import read_moments
from optax_ext.rules import DecayMode, UpdateRule

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Adamax", "read_moments"]


def _validate_scheduler_fields(
    lr: ScalarOrSchedule, initial_lr: object, momentum: object, max_momentum: object
) -> None:
    """Requires schedules, since a parameter group holds only a scheduler's current values."""
    # `optax.inject_hyperparams` passes each step's value of a schedule as a JAX array.
    if initial_lr is not None and not (callable(lr) or isinstance(lr, jax.Array)):
        raise ValueError(
            "this param group has initial_lr, so a scheduler drives it and lr is only its current "
            'rate. Pass the matching Optax schedule, as in **group | {"lr": schedule}. To keep '
            'the rate constant, pass **group | {"initial_lr": None}.'
        )
    if max_momentum is not None and not isinstance(momentum, jax.Array):
        raise ValueError(
            "this param group has max_momentum, so a scheduler cycles its momentum or betas. "
            "Pass a schedule for them through optax.inject_hyperparams. To keep them constant, "
            'pass **group | {"max_momentum": None}.'
        )


def _make_dialect_optimizer(
    optimizer: str,
    rule: UpdateRule,
    lr: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    decay_mode: DecayMode = "l2",
    first_step: int = 1,
    momentum: object = None,
    uses_count: bool = True,
    *,
    maximize: bool = False,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
    # These select an implementation, and are ignored.
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    # The optimizer, its schedulers and users store this metadata in a parameter group.
    name: str | None = None,
    params: Sequence[object] | None = None,
    param_names: Sequence[str] | None = None,
    initial_lr: ArrayLike | None = None,
    max_lr: ArrayLike | None = None,
    min_lr: ArrayLike | None = None,
    swa_lr: ArrayLike | None = None,
    base_momentum: ArrayLike | None = None,
    max_momentum: ArrayLike | None = None,
) -> GradientTransformationExtraArgs:
    _validate_scheduler_fields(lr, initial_lr, momentum, max_momentum)
    decays = parse_weight_decay(decay_mode, "weight_decay", weight_decay)
    tx = make_optimizer(
        rule,
        parse_schedule("lr", lr),
        weight_decay=decays,
        maximize=parse_flag("maximize", maximize),
        first_count=first_step,
        mask=mask,
        moments=moments,
        weights=weights,
        name=f"torch.{optimizer}",
    )
    if uses_count:
        tx = with_frozen_leaf_guard(f"torch.{optimizer}", tx)

    def init(params: Params) -> OptState:
        state = tx.init(params)
        for path, leaf in trees.flatten_by_path(params).items():
            if optimizer != "SGD" and dtypes.is_complex(jnp.result_type(leaf)):
                raise ValueError(
                    f"parameter {trees.format_path(path)} is complex, and PyTorch's {optimizer} "
                    "treats that as two real numbers. Store the real and imaginary parts as real "
                    "leaves."
                )
        return state

    return GradientTransformationExtraArgs(init, tx.update)


def _parse_betas(betas: Any) -> tuple[Scalar, Scalar]:
    if not (len(betas) == 2 if isinstance(betas, Sequence) else jnp.shape(betas) == (2,)):
        raise ValueError(f"betas must be a pair of numbers, but is {betas!r}.")
    return parse_decay_rate("betas[0]", betas[0]), parse_decay_rate("betas[1]", betas[1])


def _make_adam_rule(betas: Sequence[ArrayLike], eps: ArrayLike, amsgrad: bool) -> adam.Adam:
    is_amsgrad = parse_flag("amsgrad", amsgrad)
    return (adam.RawAmsgrad if is_amsgrad else adam.Adam)(
        *_parse_betas(betas), parse_number("eps", eps)
    )


@inherit_keywords(_make_dialect_optimizer)
def Adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ArrayLike] = (0.9, 0.999),
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """PyTorch's Adam. Decay is L2 unless decoupled; AMSGrad keeps the largest uncorrected `v`.

    Args:
        lr: The learning rate, as a number or an Optax schedule.
        betas: The decay rates of the first and second moments.
        eps: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        amsgrad: Whether to divide by the running maximum of the uncorrected second moment.
        decoupled_weight_decay: Whether to scale the weights instead of adding L2 decay to the
            gradient.
        **shared: `maximize` and the other keys of a parameter group, and `mask`, `moments` and
            `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.torch.Adam(lr=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    decay_mode: DecayMode = (
        "before" if parse_flag("decoupled_weight_decay", decoupled_weight_decay) else "l2"
    )
    return _make_dialect_optimizer(
        "Adam",
        _make_adam_rule(betas, eps, amsgrad),
        lr,
        weight_decay,
        decay_mode,
        momentum=betas,
        **shared,
    )


@inherit_keywords(_make_dialect_optimizer)
def AdamW(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ArrayLike] = (0.9, 0.999),
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = True,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """PyTorch's AdamW: `p *= 1 - lr * weight_decay`, then Adam.

    Args:
        lr: The learning rate, as a number or an Optax schedule.
        betas: The decay rates of the first and second moments.
        eps: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        amsgrad: Whether to divide by the running maximum of the uncorrected second moment.
        decoupled_weight_decay: Must be True. It is accepted because parameter groups contain it.
        **shared: `maximize` and the other keys of a parameter group, and `mask`, `moments` and
            `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.torch.AdamW(lr=0.1, weight_decay=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.15
    """
    if not parse_flag("decoupled_weight_decay", decoupled_weight_decay):
        raise ValueError("decoupled_weight_decay is always True in AdamW. Use Adam for L2 decay.")
    return _make_dialect_optimizer(
        "AdamW",
        _make_adam_rule(betas, eps, amsgrad),
        lr,
        weight_decay,
        "before",
        momentum=betas,
        **shared,
    )


@inherit_keywords(_make_dialect_optimizer)
def Adamax(
    lr: ScalarOrSchedule = 2e-3,
    betas: Sequence[ArrayLike] = (0.9, 0.999),
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """PyTorch's Adamax: `u = max(beta2 * u, |g| + eps)`, with L2 decay.

    Args:
        lr: The learning rate, as a number or an Optax schedule.
        betas: The decay rates of the first moment and of the infinity norm.
        eps: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        **shared: `maximize` and the other keys of a parameter group, and `mask`, `moments` and
            `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.torch.Adamax(lr=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rule = adamax.Adamax(*_parse_betas(betas), parse_number("eps", eps))
    return _make_dialect_optimizer("Adamax", rule, lr, weight_decay, momentum=betas, **shared)


@inherit_keywords(_make_dialect_optimizer)
def SGD(
    lr: ScalarOrSchedule = 1e-3,
    momentum: ArrayLike = 0.0,
    dampening: ArrayLike = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """PyTorch's SGD, with L2 decay. `dampening` needs momentum, and starts at the second step.

    Args:
        lr: The learning rate, as a number or an Optax schedule.
        momentum: The decay rate of the momentum.
        dampening: The momentum accumulates `(1 - dampening) * gradient`.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        nesterov: Whether to use Nesterov momentum.
        **shared: `maximize` and the other keys of a parameter group, and `mask`, `moments` and
            `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.torch.SGD(lr=0.1, momentum=0.9, nesterov=True)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.38
    """
    momentum_decay, dampening_factor = (
        parse_decay_rate("momentum", momentum),
        parse_number("dampening", dampening),
    )
    nesterov = parse_flag("nesterov", nesterov)
    if nesterov and (
        is_zero(momentum_decay) or (isinstance(dampening_factor, float) and dampening_factor != 0)
    ):
        raise ValueError("nesterov needs a momentum above 0 and no dampening.")
    rule: UpdateRule = sgd.Sgd()
    if not is_zero(momentum_decay):
        gain = (
            1 - dampening_factor
            if isinstance(momentum_decay, float)
            else jnp.where(momentum_decay == 0, 1.0, 1 - dampening_factor)
        )
        rule = sgd.Momentum(momentum_decay, nesterov, gain)
    is_dampened = not (is_zero(momentum_decay) or is_zero(dampening_factor))
    return _make_dialect_optimizer(
        "SGD",
        rule,
        lr,
        weight_decay,
        first_step=0,
        momentum=momentum,
        uses_count=is_dampened,
        **shared,
    )


@inherit_keywords(_make_dialect_optimizer)
def Adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: ArrayLike = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    initial_accumulator_value: ArrayLike = 0.0,
    eps: ArrayLike = 1e-10,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """PyTorch's Adagrad: `g / (sqrt(h) + eps)` at `lr / (1 + count * lr_decay)`, with L2 decay.

    Args:
        lr: The learning rate, as a number or an Optax schedule.
        lr_decay: The coefficient of the inverse-time decay of the learning rate.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        initial_accumulator_value: The initial sum of squared gradients.
        eps: The constant that keeps the denominator positive.
        **shared: `maximize` and the other keys of a parameter group, and `mask`, `moments` and
            `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.torch.Adagrad(lr=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rate_decay = parse_number("lr_decay", lr_decay)
    rule = adagrad.Adagrad(
        parse_number("initial_accumulator_value", initial_accumulator_value),
        parse_number("eps", eps),
        eps_under_root=False,
        rate_decay=rate_decay,
    )
    return _make_dialect_optimizer(
        "Adagrad",
        rule,
        lr,
        weight_decay,
        first_step=0,
        uses_count=not is_zero(rate_decay),
        **shared,
    )
