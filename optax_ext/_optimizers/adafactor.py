"""Adafactor (Shazeer and Stern, 2018)."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_dtype,
    parse_learning_rate,
    parse_number,
    parse_schedule,
    require_static,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    abs_square,
    compute_mean,
    make_nonzero,
    safe_sqrt,
    update_average,
)
from optax_ext._utils.matrix_axes import Axes, Shape, find_longest_axes, reduce_shape
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule

_MIN_PARAMETER_SCALE = 1e-3


def _compute_rsqrt(v: Array) -> Array:
    return lax.rsqrt(jnp.maximum(v, jnp.finfo(v.dtype).tiny))


def _compute_rms(x: Array) -> Array:
    return safe_sqrt(compute_mean(abs_square(x), tuple(range(x.ndim))))


@dataclasses.dataclass(frozen=True)
class Adafactor(UpdateRule):
    """The direction includes `learning_rate`, which therefore does not scale the weight decay."""

    learning_rate: ScalarOrSchedule = 1.0
    min_factored_length: float = 128
    decay_rate: Scalar = 0.8
    decay_offset: Scalar = 0.0
    eps: Scalar = 1e-30
    clipping_threshold: Scalar | None = 1.0
    relative_step: bool = True
    momentum: Scalar | None = None

    elementwise = False
    squares_gradient = True

    @property
    def name(self) -> str:
        return "Adafactor" if self.momentum is None else "AdafactorMomentum"

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:
        specs = {
            name: StateSpec("float32", functools.partial(self._get_statistic_shape, name))
            for name in ("v_row", "v_col", "v")
        }
        # Each column has been normalized before it enters the average.
        ema = {} if self.momentum is None else {"ema": StateSpec("signed", column_scales=False)}
        return specs | ema

    def _get_averaged_axes(self, shape: Shape) -> dict[str, Axes]:
        """The second moments of a layer of `shape`, each with the axes that it averages over."""
        axes = find_longest_axes(shape)
        if len(axes) < 2 or shape[axes[0]] < self.min_factored_length:
            return {"v": ()}
        return {"v_row": axes[1:], "v_col": axes[:1]}

    def _get_statistic_shape(self, name: str, shape: Shape) -> Shape | None:
        axes = self._get_averaged_axes(shape).get(name)
        return None if axes is None else reduce_shape(shape, axes)

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        decay = 1 - (count - self.decay_offset) ** -self.decay_rate
        eps = make_nonzero(self.eps, count)
        new = {
            name: update_average(state[name], compute_mean(abs_square(grad), axes) + eps, decay)
            for name, axes in self._get_averaged_axes(grad.shape).items()
        }
        if self.momentum is not None:
            step = self._compute_step(new, grad, param)
            new["ema"] = update_average(state["ema"], step, self.momentum)
        return new

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        return self._compute_step(state, grad, param) if self.momentum is None else state["ema"]

    def _compute_step(self, state: Arrays, grad: Array, param: Array) -> Array:
        row_axes: Axes
        if "v" in state:
            row, row_axes, column = _compute_rsqrt(state["v"]), (), jnp.ones((), state["v"].dtype)
        else:
            # The roots are taken separately, because a tiny row over the mean of all may underflow.
            row, row_axes = (
                _compute_rsqrt(state["v_row"]),
                self._get_averaged_axes(grad.shape)["v_col"],
            )
            column = _compute_rsqrt(state["v_col"]) * safe_sqrt(
                compute_mean(state["v_row"], row_axes)
            )
        scale = self.learning_rate
        if self.clipping_threshold is not None:
            # Averaging over the rows first lets this share a pass over `grad` with `v_col`.
            rms = _compute_rms(safe_sqrt(compute_mean(abs_square(grad * row), row_axes)) * column)
            scale /= jnp.maximum(1, rms / self.clipping_threshold)
        if self.relative_step:
            scale *= jnp.maximum(_compute_rms(jnp.asarray(param)), _MIN_PARAMETER_SCALE)
        return grad * row * (column * scale)


def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: ArrayLike = 0.8,
    decay_offset: ArrayLike = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: ArrayLike | None = 1.0,
    momentum: ArrayLike | None = None,
    dtype_momentum: DTypeLike | None = None,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: ArrayLike = 1e-30,
    factored: bool = True,
    weight_decay_mask: Prefix = None,
    *,
    layer_axes: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adafactor, which keeps a matrix's second moment as one number for each row and column.

        b = 1 - (t - decay_offset)^-decay_rate
        r = b * r + (1 - b) * row_means(|g|^2 + eps),   and c likewise from the columns
        u = g / sqrt(r * c / mean(r))
        u = u / max(1, rms(u) / clipping_threshold) * lr * max(rms(p), 1e-3)
        m = momentum * m + (1 - momentum) * u
        p = p - m - weight_decay_rate * p

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018,
    arXiv:1804.04235.

    Args:
        learning_rate: A number or a schedule. None stands for 1.
        min_dim_size_to_factor: A layer is factored over its two longest axes if both are this long.
            Any other keeps a float32 second moment for each element.
        decay_offset: The count of a restored state at which the average should start afresh. It
            must not exceed that count, or the step is NaN.
        multiply_by_parameter_scale: Whether `max(rms(p), 1e-3)` scales the step.
        clipping_threshold: With None, nothing is clipped.
        momentum: The decay rate of `m`, in [0, 1). With None there is no `m`.
        dtype_momentum: The dtype of `m`, rounded to nearest. Only with `"32bit"`.
        weight_decay_rate: A number or a schedule. The learning rate does not scale it.
        factored: With False, no layer is factored.
        weight_decay_mask: Which leaves decay, as `mask` of `adamw`.
        layer_axes: As in `lamb`. Each layer is factored, clipped and scaled on its own.
        moments: Bits for each element of `m`. The second moment is always float32.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adafactor(0.1), jnp.full((128, 128), 2.0)
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3 * p)
        >>> round(float(p[0, 0]), 4), state.v_row["root"].shape
        (1.8, (128, 1))
    """
    require_static("min_dim_size_to_factor", min_dim_size_to_factor)
    min_length = float(parse_number("min_dim_size_to_factor", min_dim_size_to_factor))
    if clipping_threshold is not None:
        clipping_threshold = parse_number("clipping_threshold", clipping_threshold, 1e-30, None)
    if weight_decay_rate is not None:
        weight_decay_rate = parse_schedule("weight_decay_rate", weight_decay_rate)
    rule = Adafactor(
        1.0 if learning_rate is None else parse_learning_rate(learning_rate),
        min_length if require_static("factored", factored) else math.inf,
        parse_number("decay_rate", decay_rate),
        parse_number("decay_offset", decay_offset, -math.inf),
        parse_number("eps", eps),
        clipping_threshold,
        bool(multiply_by_parameter_scale),
        None if momentum is None else parse_decay_rate("momentum", momentum),
    )
    return make_optimizer(
        rule,
        1.0,
        weight_decay=weight_decay_rate,
        mask=require_static("weight_decay_mask", weight_decay_mask),
        layer_axes=layer_axes,
        mu_dtype=parse_dtype("dtype_momentum", dtype_momentum, moments),
        moments=moments,
        weights=weights,
        name="adafactor",
    )
