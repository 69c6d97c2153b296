"""The optimizers of `ai.onnx.preview.training`, with the operators' inputs and attributes.

The float32 updates must stay elementwise, because `optax_ext.onnx.decompose` traces them.
"""

from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import parse_choice
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers import adagrad, adam, sgd
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext.dialects._settings import (
    parse_decay_rate,
    parse_float32_decay_rate,
    parse_number,
    parse_schedule,
    parse_step_number,
    parse_weight_decay,
)

__all__ = ["Adagrad", "Adam", "Momentum"]


def Adam(
    R: ScalarOrSchedule,
    T: ArrayLike = 1,
    alpha: ArrayLike = 0.9,
    beta: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-6,
    norm_coefficient: ScalarOrSchedule = 0.0,
    norm_coefficient_post: ScalarOrSchedule = 0.0,
    *,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """ONNX's Adam: `epsilon` is added before the bias correction, which `T` = 0 omits.

    `norm_coefficient` is L2 decay. `norm_coefficient_post` shrinks the updated weight by that
    fraction, whatever the rate.

    Args:
        R: The learning rate, as a number or an Optax schedule.
        T: The step count of the first update.
        alpha: The decay rate of the first moment.
        beta: The decay rate of the second moment.
        epsilon: The constant that keeps the denominator positive.
        norm_coefficient: The L2 decay coefficient, as a number or a schedule.
        norm_coefficient_post: The fraction by which the updated weight shrinks.
        mask: Which leaves decay, as in `optax_ext.adamw`.
        moments: The storage format of the moments, as in `optax_ext.adamw`.
        weights: The storage format of low-precision weights, as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.onnx.Adam(R=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    betas = parse_decay_rate("alpha", alpha), parse_float32_decay_rate("beta", beta)
    rule = adam.Adam(*betas, parse_number("epsilon", epsilon), raw_eps=True)
    decays = parse_weight_decay("l2", "norm_coefficient", norm_coefficient)
    decays += parse_weight_decay("shrink", "norm_coefficient_post", norm_coefficient_post)
    return make_optimizer(
        rule,
        parse_schedule("R", R),
        weight_decay=decays,
        first_count=parse_step_number("T", T),
        mask=mask,
        moments=moments,
        weights=weights,
        name="onnx.Adam",
    )


def Momentum(
    R: ScalarOrSchedule,
    T: ArrayLike = 0,
    *,
    alpha: ArrayLike,
    beta: ArrayLike,
    mode: str | bytes,
    norm_coefficient: ScalarOrSchedule,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """ONNX's Momentum: `v = alpha * v + beta * g`, with 1 instead of `beta` at `T` = 0.

    `mode` is `"standard"` or `"nesterov"`, and `norm_coefficient` is L2 decay.

    Args:
        R: The learning rate, as a number or an Optax schedule.
        T: The step count of the first update.
        alpha: The decay rate of the momentum.
        beta: The factor that multiplies the gradient.
        mode: `"standard"` or `"nesterov"`.
        norm_coefficient: The L2 decay coefficient, as a number or a schedule.
        mask: Which leaves decay, as in `optax_ext.adamw`.
        moments: The storage format of the moments, as in `optax_ext.adamw`.
        weights: The storage format of low-precision weights, as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.onnx.Momentum(0.1, alpha=0.9, beta=1, mode="nesterov", norm_coefficient=0)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.38
    """
    mode = mode.decode() if isinstance(mode, bytes) else mode
    nesterov = parse_choice("mode", mode, ("standard", "nesterov")) == "nesterov"
    rule = sgd.Momentum(parse_decay_rate("alpha", alpha), nesterov, gain=parse_number("beta", beta))
    decays = parse_weight_decay("l2", "norm_coefficient", norm_coefficient)
    return make_optimizer(
        rule,
        parse_schedule("R", R),
        weight_decay=decays,
        first_count=parse_step_number("T", T),
        mask=mask,
        moments=moments,
        weights=weights,
        name="onnx.Momentum",
    )


def Adagrad(
    R: ScalarOrSchedule,
    T: ArrayLike = 0,
    decay_factor: ArrayLike = 0.0,
    epsilon: ArrayLike = 1e-6,
    norm_coefficient: ScalarOrSchedule = 0.0,
    *,
    mask: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """ONNX's Adagrad, at the rate `R / (1 + T * decay_factor)`, with L2 `norm_coefficient`.

    Args:
        R: The learning rate, as a number or an Optax schedule.
        T: The step count of the first update.
        decay_factor: The coefficient of the inverse-time decay of the learning rate.
        epsilon: The constant that keeps the denominator positive.
        norm_coefficient: The L2 decay coefficient, as a number or a schedule.
        mask: Which leaves decay, as in `optax_ext.adamw`.
        moments: The storage format of the moments, as in `optax_ext.adamw`.
        weights: The storage format of low-precision weights, as in `optax_ext.adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> from optax_ext import dialects
        >>> tx = dialects.onnx.Adagrad(R=0.1)
        >>> weight, gradient = 1.0, 2.0
        >>> update, state = tx.update(gradient, tx.init(weight), weight)
        >>> print(f"{update:.2f}")
        -0.10
    """
    rate_decay = parse_number("decay_factor", decay_factor)
    eps = parse_number("epsilon", epsilon)
    rule = adagrad.Adagrad(0.0, eps, eps_under_root=False, rate_decay=rate_decay)
    decays = parse_weight_decay("l2", "norm_coefficient", norm_coefficient)
    return make_optimizer(
        rule,
        parse_schedule("R", R),
        weight_decay=decays,
        first_count=parse_step_number("T", T),
        mask=mask,
        moments=moments,
        weights=weights,
        name="onnx.Adagrad",
    )
