"""ONNX Runtime's `com.microsoft` optimizers, with the operators' inputs and attributes.

`T` or `step` is the count of the first update, and `lambda` is spelled `lambda_`. `mask`,
`moments` and `weights` are those of `optax_ext.adamw`. `update` takes these inputs by keyword:

- `update_signal`: if false, the updates are zero and the state stays as it is.
- `loss_scale` (Adam, LAMB): the gradients are divided by it.
- `gradient_norm` (Adam, LAMB): the global norm of the gradients while still scaled. With it, and
  only with it, they are clipped to `max_norm_clip`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers import adam
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext.dialects._runtime_inputs import (
    partition_by_attributes,
    with_loss_scaling,
    with_update_signal,
)
from optax_ext.dialects._settings import (
    parse_decay_rate,
    parse_flag,
    parse_float32_decay_rate,
    parse_number,
    parse_schedule,
    parse_step_number,
    parse_weight_decay,
)
from optax_ext.rules import TrustRatio

__all__ = ["AdamOptimizer", "AdamWOptimizer", "LambOptimizer"]

# `optax.inject_hyperparams` would trace a Python integer, and a flag must be static.
_OFF, _ON = np.int64(0), np.int64(1)

Flag = int | np.integer
"""An operator's attribute that is 0 or 1."""

PerTensor = ArrayLike | Sequence[float]
"""A number, or an operator's list with one number for each tensor."""


def _make_adam_rule(
    alpha: ArrayLike, beta: ArrayLike, epsilon: ArrayLike, corrected: bool, raw_eps: bool
) -> adam.Adam:
    betas = parse_decay_rate("alpha", alpha), parse_float32_decay_rate("beta", beta)
    corrections: dict[str, Any] = {"correct_mu": corrected, "correct_nu": corrected}
    return adam.Adam(*betas, parse_number("epsilon", epsilon), raw_eps=raw_eps, **corrections)


def _parse_trust_ratio(ratio_min: ArrayLike, ratio_max: ArrayLike) -> TrustRatio:
    def parse_bound(name: str, value: ArrayLike, unbounded: float) -> float | jax.Array | None:
        if isinstance(value, jax.Array):  # `parse_number` would reject an injected infinity
            return value
        return None if value == unbounded else parse_number(name, value, -math.inf)

    minimum = parse_bound("ratio_min", ratio_min, -math.inf)
    maximum = parse_bound("ratio_max", ratio_max, math.inf)
    if isinstance(minimum, float) and isinstance(maximum, float) and minimum > maximum:
        raise ValueError(f"ratio_min is {minimum:g}, above ratio_max of {maximum:g}. Swap them.")
    return TrustRatio(minimum, maximum)


def AdamOptimizer(
    R: ScalarOrSchedule,
    T: ArrayLike = 1,
    alpha: ArrayLike = 0.9,
    beta: ArrayLike = 0.999,
    lambda_: ScalarOrSchedule = 0.0,
    epsilon: ArrayLike = 1e-8,
    max_norm_clip: ArrayLike = 1.0,
    do_bias_correction: Flag = _ON,
    weight_decay_mode: Flag = _OFF,
    *,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """ONNX Runtime's Adam. `T` = 0 has no bias correction.

    Mode 0 is Optax's AdamW. In mode 1, `epsilon` is added before the bias correction, and the
    decay follows the update.

    Args:
        R: The learning rate, as a number or an Optax schedule.
        T: The step count of the first update.
        alpha: The decay rate of the first moment.
        beta: The decay rate of the second moment.
        lambda_: The weight decay coefficient, as a number or a schedule.
        epsilon: The constant that keeps the denominator positive.
        max_norm_clip: The maximum gradient norm. It applies only if `update` gets `gradient_norm`.
        do_bias_correction: 1 to correct the bias of the moments, or 0 not to.
        weight_decay_mode: The mode, 0 or 1.
        mask: Which leaves decay, as in `optax_ext.adamw`.
        moments: The storage format of the moments, as in `optax_ext.adamw`.
        weights: The storage format of low-precision weights, as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.onnxruntime.AdamOptimizer(R=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    mode_1 = parse_flag("weight_decay_mode", weight_decay_mode)
    rule = _make_adam_rule(
        alpha, beta, epsilon, parse_flag("do_bias_correction", do_bias_correction), mode_1
    )
    decays = parse_weight_decay("after" if mode_1 else "decoupled", "lambda_", lambda_)
    tx = make_optimizer(
        rule,
        parse_schedule("R", R),
        weight_decay=decays,
        first_count=parse_step_number("T", T),
        mask=mask,
        moments=moments,
        weights=weights,
        name="onnxruntime.AdamOptimizer",
    )
    return with_update_signal(with_loss_scaling(tx, max_norm_clip))


def AdamWOptimizer(
    lr: ScalarOrSchedule,
    step: ArrayLike = 1,
    alpha: ArrayLike = 0.9,
    beta: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    correct_bias: Flag = _ON,
    adam_mode: Flag = _OFF,
    *,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """ONNX Runtime's AdamW. Mode 0 is PyTorch's AdamW, and mode 1 is that of `AdamOptimizer`.

    Args:
        lr: The learning rate, as a number or an Optax schedule.
        step: The step count of the first update, at least 1.
        alpha: The decay rate of the first moment.
        beta: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        weight_decay: The weight decay coefficient, as a number or a schedule.
        correct_bias: 1 to correct the bias of the moments, or 0 not to.
        adam_mode: The mode, 0 or 1.
        mask: Which leaves decay, as in `optax_ext.adamw`.
        moments: The storage format of the moments, as in `optax_ext.adamw`.
        weights: The storage format of low-precision weights, as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.onnxruntime.AdamWOptimizer(lr=0.1, weight_decay=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.15
    """
    mode_1, corrected = parse_flag("adam_mode", adam_mode), parse_flag("correct_bias", correct_bias)
    if not (corrected or mode_1):
        raise ValueError("correct_bias=0 needs adam_mode=1: mode 0 always corrects the bias.")
    rule = _make_adam_rule(alpha, beta, epsilon, corrected, mode_1)
    decays = parse_weight_decay("after" if mode_1 else "before", "weight_decay", weight_decay)
    tx = make_optimizer(
        rule,
        parse_schedule("lr", lr),
        weight_decay=decays,
        first_count=parse_step_number("step", step, minimum=1),
        mask=mask,
        moments=moments,
        weights=weights,
        name="onnxruntime.AdamWOptimizer",
    )
    return with_update_signal(tx)


def LambOptimizer(
    R: ScalarOrSchedule,
    step: ArrayLike | None = 1,
    alpha: PerTensor = 0.9,
    beta: PerTensor = 0.999,
    lambda_: ScalarOrSchedule | Sequence[float] = 0.0,
    epsilon: PerTensor = 1e-6,
    max_norm_clip: PerTensor = 1.0,
    ratio_min: ArrayLike = -math.inf,
    ratio_max: ArrayLike = math.inf,
    do_bias_correction: Flag = _ON,
    *,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """ONNX Runtime's LAMB, with its trust ratio clamped to [`ratio_min`, `ratio_max`].

    `alpha`, `beta`, `lambda_`, `epsilon` and `max_norm_clip` may be lists, with an entry for each
    leaf in the order of `jax.tree.leaves`. `step=None` is the absent input: no bias correction.
    An element whose gradient is not finite keeps its weight and its moments.

    Args:
        R: The learning rate, as a number or an Optax schedule.
        step: The step count of the first update.
        alpha: The decay rate of the first moment.
        beta: The decay rate of the second moment.
        lambda_: The weight decay coefficient, as a number or a schedule.
        epsilon: The constant that keeps the denominator positive.
        max_norm_clip: The maximum gradient norm. It applies only if `update` gets `gradient_norm`.
        ratio_min: The lower bound of the trust ratio.
        ratio_max: The upper bound of the trust ratio.
        do_bias_correction: 1 to correct the bias of the moments, or 0 not to.
        mask: Which leaves decay, as in `optax_ext.adamw`.
        moments: The storage format of the moments, as in `optax_ext.adamw`.
        weights: The storage format of low-precision weights, as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.onnxruntime.LambOptimizer(R=0.1, ratio_max=0.5)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.05
    """
    corrected = parse_flag("do_bias_correction", do_bias_correction) and step is not None
    first_step = 1 if step is None else parse_step_number("step", step)
    trust_ratio = _parse_trust_ratio(ratio_min, ratio_max)

    def make_lamb(
        alpha: ArrayLike, beta: ArrayLike, lambda_: ScalarOrSchedule, epsilon: ArrayLike
    ) -> GradientTransformationExtraArgs:
        rule = _make_adam_rule(alpha, beta, epsilon, corrected, raw_eps=False)
        decays = parse_weight_decay("decoupled", "lambda_", lambda_)
        return make_optimizer(
            rule,
            parse_schedule("R", R),
            weight_decay=decays,
            trust_ratio=trust_ratio,
            first_count=first_step,
            skip_nonfinite=True,
            mask=mask,
            moments=moments,
            weights=weights,
            name="onnxruntime.LambOptimizer",
        )

    tx = partition_by_attributes(
        make_lamb, alpha=alpha, beta=beta, lambda_=lambda_, epsilon=epsilon
    )
    return with_update_signal(with_loss_scaling(tx, max_norm_clip))
