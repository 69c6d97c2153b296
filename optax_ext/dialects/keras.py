"""Keras's optimizers, with the arguments and defaults of `keras.optimizers`.

A config can be unpacked, as `Adam(**optimizer.get_config())`. In all of them `weight_decay` is
`p *= 1 - learning_rate * weight_decay` ahead of the update, and one of `clipnorm`, `clipvalue` and
`global_clipnorm` may be set. `mask` replaces `exclude_from_weight_decay`; it, `moments`
and `weights` are those of `optax_ext.adamw`.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule, Updates

from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers import adagrad, adam, adamax, sgd
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import Scalar, is_zero
from optax_ext._wrappers.clipping import clip_gradients
from optax_ext.dialects._gradients import with_gradient_transform
from optax_ext.dialects._keras_state import read_moments
from optax_ext.dialects._settings import (
    inherit_keywords,
    parse_decay_rate,
    parse_flag,
    parse_number,
    parse_schedule,
    parse_weight_decay,
    raise_if_set,
)
from optax_ext.rules import TrustRatio, UpdateRule, WeightDecay

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "read_moments"]


def _apply_clipping(kind: str, limit: Scalar, gradients: Updates) -> Updates:
    limit = jnp.where(limit > 0, limit, jnp.inf)  # Keras reads 0 as no limit
    if kind == "global_clipnorm":
        return clip_gradients(gradients, limit)
    if kind == "clipnorm":
        return jax.tree.map(lambda g: clip_gradients(g, limit), gradients)
    return jax.tree.map(lambda g: jnp.clip(g, -limit, limit), gradients)


def _with_clipping(
    tx: GradientTransformationExtraArgs, **limits: ArrayLike | None
) -> GradientTransformationExtraArgs:
    given = {kind: parse_number(kind, limit) for kind, limit in limits.items() if limit is not None}
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} are set, but Keras allows only one. Keep one.")
    return (
        with_gradient_transform(tx, functools.partial(_apply_clipping, *given.popitem()))
        if given
        else tx
    )


def _multiply_schedules(first: ScalarOrSchedule, second: ScalarOrSchedule) -> ScalarOrSchedule:
    return lambda count: math.prod(x(count) if callable(x) else x for x in (first, second))


def _make_dialect_optimizer(
    optimizer: str,
    rule: UpdateRule,
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule | None,
    trust_ratio: TrustRatio | None = None,
    *,
    clipnorm: ArrayLike | None = None,
    clipvalue: ArrayLike | None = None,
    global_clipnorm: ArrayLike | None = None,
    use_ema: bool = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: float | None = None,
    gradient_accumulation_steps: int | None = None,
    name: str | None = None,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    raise_if_set(
        "use_ema",
        use_ema,
        "Set it to False, and average the parameters with optax.incremental_update.",
    )
    raise_if_set(
        "loss_scale_factor",
        loss_scale_factor,
        "Set it to None, and divide the gradients by it yourself.",
    )
    raise_if_set(
        "gradient_accumulation_steps",
        gradient_accumulation_steps,
        "Set it to None, and wrap the optimizer in optax.MultiSteps. A Keras schedule counts "
        "batches, so give schedule(k * count + k - 1) for k batches an update.",
    )
    if isinstance(learning_rate, Mapping):
        raise ValueError(
            f"learning_rate is the config of a Keras {learning_rate.get('class_name')} schedule. "
            "Replace it with the matching Optax schedule."
        )
    learning_rate = parse_schedule("learning_rate", learning_rate)
    decays = parse_weight_decay("before", "weight_decay", weight_decay)
    if isinstance(rule, sgd.Velocity):  # It applies the learning rate itself.
        rule = dataclasses.replace(rule, learning_rate=learning_rate)
        decays = tuple(
            WeightDecay(_multiply_schedules(learning_rate, x.coefficient), x.mode) for x in decays
        )
        learning_rate = 1.0
    tx = make_optimizer(
        rule,
        learning_rate,
        weight_decay=decays,
        trust_ratio=trust_ratio,
        mask=mask,
        moments=moments,
        weights=weights,
        name=f"keras.{optimizer}",
    )
    return _with_clipping(
        tx, clipnorm=clipnorm, clipvalue=clipvalue, global_clipnorm=global_clipnorm
    )


def _parse_adam_arguments(
    beta_1: ArrayLike, beta_2: ArrayLike, epsilon: ArrayLike
) -> tuple[Scalar, Scalar, Scalar]:
    return (
        parse_decay_rate("beta_1", beta_1),
        parse_decay_rate("beta_2", beta_2),
        parse_number("epsilon", epsilon),
    )


def _make_adam_rule(
    beta_1: ArrayLike, beta_2: ArrayLike, epsilon: ArrayLike, amsgrad: bool
) -> adam.Adam:
    arguments, is_amsgrad = (
        _parse_adam_arguments(beta_1, beta_2, epsilon),
        parse_flag("amsgrad", amsgrad),
    )
    return (adam.RawAmsgrad if is_amsgrad else adam.Adam)(*arguments, raw_eps=True)


@inherit_keywords(_make_dialect_optimizer)
def Adam(
    learning_rate: ScalarOrSchedule = 1e-3,
    beta_1: ArrayLike = 0.9,
    beta_2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-7,
    amsgrad: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Keras's Adam: `epsilon` is added to the root of the uncorrected second moment.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        amsgrad: Whether to divide by the running maximum of the uncorrected second moment.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        **shared: The clipping arguments and the other keys of a Keras config, and `mask`, `moments`
            and `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.keras.Adam(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rule = _make_adam_rule(beta_1, beta_2, epsilon, amsgrad)
    return _make_dialect_optimizer("Adam", rule, learning_rate, weight_decay, **shared)


@inherit_keywords(_make_dialect_optimizer)
def AdamW(
    learning_rate: ScalarOrSchedule = 1e-3,
    weight_decay: ScalarOrSchedule = 0.004,
    beta_1: ArrayLike = 0.9,
    beta_2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-7,
    amsgrad: bool = False,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Keras's AdamW, which is its Adam with decay on by default.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        amsgrad: Whether to divide by the running maximum of the uncorrected second moment.
        **shared: The clipping arguments and the other keys of a Keras config, and `mask`, `moments`
            and `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.keras.AdamW(learning_rate=0.1, weight_decay=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.15
    """
    rule = _make_adam_rule(beta_1, beta_2, epsilon, amsgrad)
    return _make_dialect_optimizer("AdamW", rule, learning_rate, weight_decay, **shared)


@inherit_keywords(_make_dialect_optimizer)
def Adamax(
    learning_rate: ScalarOrSchedule = 1e-3,
    beta_1: ArrayLike = 0.9,
    beta_2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-7,
    weight_decay: ScalarOrSchedule | None = None,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Keras's Adamax: `u = max(beta_2 * u, |g|)`, and the step divides by `u + epsilon`.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the infinity norm.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        **shared: The clipping arguments and the other keys of a Keras config, and `mask`, `moments`
            and `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.keras.Adamax(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rule = adamax.Adamax(*_parse_adam_arguments(beta_1, beta_2, epsilon), eps_on="divisor")
    return _make_dialect_optimizer("Adamax", rule, learning_rate, weight_decay, **shared)


@inherit_keywords(_make_dialect_optimizer)
def Lamb(
    learning_rate: ScalarOrSchedule = 1e-3,
    beta_1: ArrayLike = 0.9,
    beta_2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-7,
    weight_decay: ScalarOrSchedule | None = None,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Keras's LAMB: the decay comes first, and the trust ratio does not scale it.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        **shared: The clipping arguments and the other keys of a Keras config, and `mask`, `moments`
            and `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.keras.Lamb(learning_rate=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rule = adam.Adam(*_parse_adam_arguments(beta_1, beta_2, epsilon))
    return _make_dialect_optimizer(
        "Lamb", rule, learning_rate, weight_decay, TrustRatio(), **shared
    )


@inherit_keywords(_make_dialect_optimizer)
def SGD(
    learning_rate: ScalarOrSchedule = 0.01,
    momentum: ArrayLike = 0.0,
    nesterov: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Keras's SGD: `v = momentum * v - learning_rate * g`, so old steps keep their old rate.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        momentum: The decay rate of the momentum.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        **shared: The clipping arguments and the other keys of a Keras config, and `mask`, `moments`
            and `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.keras.SGD(learning_rate=0.1, clipvalue=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.05
    """
    momentum_decay, nesterov = (
        parse_decay_rate("momentum", momentum),
        parse_flag("nesterov", nesterov),
    )
    rule = (
        sgd.Sgd()
        if is_zero(momentum_decay)
        else sgd.Velocity(momentum=momentum_decay, nesterov=nesterov)
    )
    return _make_dialect_optimizer("SGD", rule, learning_rate, weight_decay, **shared)


@inherit_keywords(_make_dialect_optimizer)
def Adagrad(
    learning_rate: ScalarOrSchedule = 1e-3,
    initial_accumulator_value: ArrayLike = 0.1,
    epsilon: ArrayLike = 1e-7,
    weight_decay: ScalarOrSchedule | None = None,
    **shared: Any,
) -> GradientTransformationExtraArgs:
    """Keras's Adagrad: `g / sqrt(h + epsilon)`.

    Args:
        learning_rate: The learning rate, as a number or an Optax schedule.
        initial_accumulator_value: The initial sum of squared gradients.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        **shared: The clipping arguments and the other keys of a Keras config, and `mask`, `moments`
            and `weights` as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.keras.Adagrad(learning_rate=0.1, initial_accumulator_value=12.0)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.05
    """
    initial = parse_number("initial_accumulator_value", initial_accumulator_value)
    rule = adagrad.Adagrad(initial, parse_number("epsilon", epsilon))
    return _make_dialect_optimizer("Adagrad", rule, learning_rate, weight_decay, **shared)
