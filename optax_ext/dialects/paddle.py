"""Paddle's optimizers, with the arguments and defaults of `paddle.optimizer`.

The arguments from `parameters` onward are keyword-only. A float16 or bfloat16 leaf gets a master
copy by default, regardless of `multi_precision`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers import adagrad, adam, adamax, sgd
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import Scalar, is_zero
from optax_ext.dialects._frozen_leaves import with_frozen_leaf_guard
from optax_ext.dialects._gradients import with_gradient_transform
from optax_ext.dialects._paddle_state import read_master_weights, read_moments
from optax_ext.dialects._settings import (
    inherit_keywords,
    parse_decay_rate,
    parse_flag,
    parse_number,
    parse_schedule,
    parse_weight_decay,
    raise_if_set,
)
from optax_ext.rules import DecayMode, TrustRatio, UpdateRule, WeightDecay

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Momentum",
    "read_master_weights",
    "read_moments",
]

_USE_MASK = "Pass mask, a tree of booleans that is True for the leaves that decay."
_USE_PARTITION = "Give each group of leaves a separate optimizer with optax.partition."


class Regularizer(Protocol):
    """The attribute of `paddle.regularizer.L2Decay` that the factories use."""

    _coeff: float


type DecayArgument = ScalarOrSchedule | Regularizer | None
"""A weight decay coefficient, a schedule of one, an `L2Decay`, or None for no decay."""


def _make_dialect_optimizer(
    optimizer: str,
    rule: UpdateRule,
    decays: tuple[WeightDecay, ...],
    learning_rate: ScalarOrSchedule,
    trust_ratio: TrustRatio | None = None,
    *,
    parameters: object = None,
    grad_clip: None = None,
    multi_precision: bool = False,
    use_multi_tensor: bool = False,
    name: str | None = None,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    raise_if_set("grad_clip", grad_clip, "Put optax_ext.clip_by_global_norm first in a chain.")
    has_groups = isinstance(parameters, Sequence) and any(
        isinstance(p, Mapping) for p in parameters
    )
    raise_if_set("parameters, as a list of groups,", has_groups, _USE_PARTITION)
    is_scheduler = hasattr(learning_rate, "get_lr")
    raise_if_set("learning_rate, as an LRScheduler,", is_scheduler, "Pass an Optax schedule.")
    learning_rate = parse_schedule("learning_rate", learning_rate)
    tx = make_optimizer(
        rule,
        learning_rate,
        weight_decay=decays,
        trust_ratio=trust_ratio,
        mask=mask,
        moments=moments,
        weights=weights,
        name=f"paddle.{optimizer}",
    )
    corrects_bias = optimizer in ("Adam", "AdamW", "Adamax", "Lamb")
    return with_frozen_leaf_guard(f"paddle.{optimizer}", tx) if corrects_bias else tx


def _parse_regularizer(weight_decay: Any, mode: DecayMode = "l2") -> tuple[WeightDecay, ...]:
    regularizer = type(weight_decay).__name__
    raise_if_set("weight_decay=L1Decay", regularizer == "L1Decay", "Add the term to the loss.")
    coefficient = weight_decay._coeff if regularizer == "L2Decay" else weight_decay
    return parse_weight_decay(mode, "weight_decay", coefficient)


def _parse_adam_arguments(
    beta1: ArrayLike, beta2: ArrayLike, epsilon: ArrayLike
) -> tuple[Scalar, Scalar, Scalar]:
    return (
        parse_decay_rate("beta1", beta1),
        parse_decay_rate("beta2", beta2),
        parse_number("epsilon", epsilon),
    )


def _make_adam_rule(
    beta1: ArrayLike, beta2: ArrayLike, epsilon: ArrayLike, amsgrad: bool, lazy_mode: bool
) -> adam.Adam:
    raise_if_set("lazy_mode", lazy_mode, "Gradients are dense here, so every row is updated.")
    is_amsgrad = parse_flag("amsgrad", amsgrad)
    return (adam.RawAmsgrad if is_amsgrad else adam.Adam)(
        *_parse_adam_arguments(beta1, beta2, epsilon)
    )


@inherit_keywords(_make_dialect_optimizer)
def Adam(
    learning_rate: ScalarOrSchedule = 1e-3,
    beta1: ArrayLike = 0.9,
    beta2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-8,
    *,
    weight_decay: DecayArgument = None,
    lazy_mode: bool = False,
    amsgrad: bool = False,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Paddle's Adam, with L2 decay. As in its kernels, `epsilon` follows the bias correction.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number, a schedule or an `L2Decay`.
        lazy_mode: Must be False, because gradients are dense.
        amsgrad: Whether to divide by the running maximum of the uncorrected second moment.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.Adam(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    return _make_dialect_optimizer(
        "Adam",
        _make_adam_rule(beta1, beta2, epsilon, amsgrad, lazy_mode),
        _parse_regularizer(weight_decay),
        learning_rate,
        **shared,
    )


@inherit_keywords(_make_dialect_optimizer)
def AdamW(
    learning_rate: ScalarOrSchedule = 1e-3,
    beta1: ArrayLike = 0.9,
    beta2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-8,
    *,
    weight_decay: DecayArgument = 0.01,
    use_lowprecision_moment: bool = False,
    lr_ratio: None = None,
    apply_decay_param_fun: None = None,
    lazy_mode: bool = False,
    amsgrad: bool = False,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Paddle's AdamW: `p *= 1 - learning_rate * weight_decay`, then Adam.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number, a schedule or an `L2Decay`.
        use_lowprecision_moment: Must be False. Use `moments="16bit"`.
        lr_ratio: Must be None. Use `optax.partition`.
        apply_decay_param_fun: Must be None. Use `mask`.
        lazy_mode: Must be False, because gradients are dense.
        amsgrad: Whether to divide by the running maximum of the uncorrected second moment.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.AdamW(learning_rate=0.1, weight_decay=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.15
    """
    raise_if_set("use_lowprecision_moment", use_lowprecision_moment, 'Use moments="16bit".')
    raise_if_set("lr_ratio", lr_ratio, _USE_PARTITION)
    raise_if_set("apply_decay_param_fun", apply_decay_param_fun, _USE_MASK)
    rule = _make_adam_rule(beta1, beta2, epsilon, amsgrad, lazy_mode)
    return _make_dialect_optimizer(
        "AdamW", rule, _parse_regularizer(weight_decay, "before"), learning_rate, **shared
    )


@inherit_keywords(_make_dialect_optimizer)
def Adamax(
    learning_rate: ScalarOrSchedule = 1e-3,
    beta1: ArrayLike = 0.9,
    beta2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-8,
    *,
    weight_decay: DecayArgument = None,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Paddle's Adamax: `u = max(beta2 * u + epsilon, |g|)`, with L2 decay.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the infinity norm.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number, a schedule or an `L2Decay`.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.Adamax(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rule = adamax.Adamax(*_parse_adam_arguments(beta1, beta2, epsilon), eps_on="history")
    return _make_dialect_optimizer(
        "Adamax", rule, _parse_regularizer(weight_decay), learning_rate, **shared
    )


@inherit_keywords(_make_dialect_optimizer)
def Lamb(
    learning_rate: ScalarOrSchedule = 1e-3,
    lamb_weight_decay: ScalarOrSchedule = 0.01,
    beta1: ArrayLike = 0.9,
    beta2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-6,
    *,
    exclude_from_weight_decay_fn: None = None,
    always_adapt: bool = False,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Paddle's LAMB: a leaf that does not decay takes Adam's step, unless `always_adapt`.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        lamb_weight_decay: The weight decay coefficient, as a number or a schedule.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        exclude_from_weight_decay_fn: Must be None. Use `mask`.
        always_adapt: Whether the trust ratio also applies to leaves without weight decay.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.Lamb(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    raise_if_set("exclude_from_weight_decay_fn", exclude_from_weight_decay_fn, _USE_MASK)
    decays = parse_weight_decay("decoupled", "lamb_weight_decay", lamb_weight_decay)
    adapts_always = parse_flag("always_adapt", always_adapt)
    trust_ratio = TrustRatio(only_if_decayed=not adapts_always) if decays or adapts_always else None
    return _make_dialect_optimizer(
        "Lamb",
        adam.Adam(*_parse_adam_arguments(beta1, beta2, epsilon)),
        decays,
        learning_rate,
        trust_ratio,
        **shared,
    )


@inherit_keywords(_make_dialect_optimizer)
def Momentum(
    learning_rate: ScalarOrSchedule = 1e-3,
    momentum: ArrayLike = 0.9,
    *,
    use_nesterov: bool = False,
    weight_decay: DecayArgument = None,
    rescale_grad: ArrayLike = 1.0,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Paddle's Momentum. `rescale_grad` multiplies the gradient ahead of L2 decay, as on a GPU.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        momentum: The decay rate of the momentum.
        use_nesterov: Whether to use Nesterov momentum.
        weight_decay: The weight decay coefficient, as a number, a schedule or an `L2Decay`.
        rescale_grad: The factor that multiplies the gradient.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.Momentum(learning_rate=0.1, use_nesterov=True)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.38
    """
    rule = sgd.Momentum(
        parse_decay_rate("momentum", momentum), parse_flag("use_nesterov", use_nesterov)
    )
    tx = _make_dialect_optimizer(
        "Momentum", rule, _parse_regularizer(weight_decay), learning_rate, **shared
    )
    factor = parse_number("rescale_grad", rescale_grad)
    if is_zero(factor - 1):
        return tx
    return with_gradient_transform(
        tx, lambda gradients: jax.tree.map(lambda g: factor * g, gradients)
    )


@inherit_keywords(_make_dialect_optimizer)
def SGD(
    learning_rate: ScalarOrSchedule = 1e-3, *, weight_decay: DecayArgument = None, **shared: Any
) -> GradientTransformationExtraArgs:
    """Paddle's SGD: no momentum, and L2 decay.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        weight_decay: The weight decay coefficient, as a number, a schedule or an `L2Decay`.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.SGD(learning_rate=0.1, weight_decay=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.25
    """
    return _make_dialect_optimizer(
        "SGD", sgd.Sgd(), _parse_regularizer(weight_decay), learning_rate, **shared
    )


@inherit_keywords(_make_dialect_optimizer)
def Adagrad(
    learning_rate: ScalarOrSchedule,
    epsilon: ArrayLike = 1e-6,
    *,
    weight_decay: DecayArgument = None,
    initial_accumulator_value: ArrayLike = 0.0,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Paddle's Adagrad: `g / (sqrt(h) + epsilon)`, with L2 decay.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number, a schedule or an `L2Decay`.
        initial_accumulator_value: The initial sum of squared gradients.
        **shared: Paddle's other arguments, and `mask`, `moments` and `weights` as in
            `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.paddle.Adagrad(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    initial = parse_number("initial_accumulator_value", initial_accumulator_value)
    rule = adagrad.Adagrad(initial, parse_number("epsilon", epsilon), eps_under_root=False)
    return _make_dialect_optimizer(
        "Adagrad", rule, _parse_regularizer(weight_decay), learning_rate, **shared
    )
