"""Arithmetic that rules and codecs share, on arrays and on hyperparameters that may be traced."""

import math
import operator
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Scalar = float | Array
"""A Python number, or a scalar array that may be traced."""


class Instructions(NamedTuple):
    """The operations for which a back end may substitute a faster form of float32 accuracy.

    Attributes:
        sqrt: The square root.
        divide_by_positive: `x / divisor`, for a positive divisor.
        divide_by_root: `x / sqrt(square)`, which is 0 if both are.
        has_fast_downcast: Whether `astype` rounds to bfloat16 faster than integer operations do.
        has_flat_kernels: Whether a kernel iterates over the flat index, and not over each axis.
        has_multi_output_kernels: Whether one kernel writes both the state and the update.
    """

    sqrt: Callable[[Array], Array] = jnp.sqrt
    divide_by_positive: Callable[[Array, Array], Array] = operator.truediv
    divide_by_root: Callable[[Array, Array], Array] = lambda x, square: (
        x / (jnp.sqrt(square) + jnp.finfo(x.dtype).tiny)
    )
    has_fast_downcast: bool = False
    has_flat_kernels: bool = False
    has_multi_output_kernels: bool = False


use_instructions = jax.make_user_context(default_value=Instructions())
"""`with use_instructions(...)` selects the `Instructions`. It is part of the cache key of `jit`."""


_ROOT_BY_ID: dict[int, Array] = {}


def square_magnitude(root: Array) -> Array:
    """The square of the nonnegative `root`, whose `safe_sqrt` is then `root` at no cost.

    XLA does not simplify `sqrt(x * x)`, which a rule would compute from a decoded moment.
    """
    square = root * root
    _ROOT_BY_ID[id(square)] = root
    weakref.finalize(square, _ROOT_BY_ID.pop, id(square))
    return square


def safe_sqrt(x: Array) -> Array:
    """The square root, with a derivative of zero instead of infinity at zero."""
    return _ROOT_BY_ID[id(x)] if id(x) in _ROOT_BY_ID else _sqrt_with_finite_derivative(x)


_sqrt_with_finite_derivative = jax.custom_jvp(lambda x: use_instructions.value.sqrt(x))
_sqrt_with_finite_derivative.defjvps(
    lambda dx, y, x: dx * jnp.where(x > 0, 0.5 / jnp.where(x > 0, y, 1), 0)
)


def divide_by_positive(x: Array, divisor: Array) -> Array:
    """`x / divisor` for a `divisor` above zero."""
    return use_instructions.value.divide_by_positive(x, divisor)


def update_average(average: Array, value: Array, decay: Scalar) -> Array:
    """One step of an exponential moving average."""
    return decay * average + (1 - decay) * value


def clamp_below(x: Scalar, minimum: float) -> Scalar:
    """`max(x, minimum)`. A Python number stays one, and so remains a compile-time constant."""
    return jnp.maximum(x, minimum) if isinstance(x, Array) else max(x, minimum)


def make_nonzero(eps: Scalar, reference: Array) -> Scalar:
    """`eps`, but at least the smallest normal of the dtype of `reference`, to avoid `0 / 0`."""
    return clamp_below(eps, float(jnp.finfo(reference.dtype).tiny))


def is_zero(x: object) -> bool:
    """Whether `x` is the constant 0, so that its term can be omitted from the program."""
    return not isinstance(x, Array) and x == 0


def compute_bias_correction(decay: Scalar, count: Array) -> Array:
    """`1 - decay**count` without cancellation, or 1 if `count` is 0, as ONNX specifies."""
    decay = clamp_below(decay, 1e-30)
    log_decay = jnp.log(decay) if isinstance(decay, Array) else math.log(decay)
    return jnp.where(count > 0, -jnp.expm1(count * log_decay), 1)


def abs_square(x: Array) -> Array:
    """The squared magnitude of each element, which is real also for a complex `x`."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def clamp_magnitude(x: Array, limit: float) -> Array:
    """`x` clamped to [-`limit`, `limit`], in each part if it is complex. NaN stays NaN."""
    if jnp.iscomplexobj(x):
        return lax.complex(clamp_magnitude(x.real, limit), clamp_magnitude(x.imag, limit))
    return x if limit == math.inf else lax.clamp(x.dtype.type(-limit), x, x.dtype.type(limit))


def sum_squares(x: Array, kept_axes: tuple[int, ...] = ()) -> Array:
    """A scalar, or with `kept_axes` an array of sums that broadcasts against `x`."""
    summed_axes = [axis for axis in range(x.ndim) if axis not in kept_axes]
    return abs_square(x).sum(summed_axes, keepdims=bool(kept_axes))


def compute_mean(x: Array, axes: tuple[int, ...]) -> Array:
    """The mean along `axes`, which are kept. Dividing first keeps a sum of large squares finite."""
    element_count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return (x * (1 / element_count)).sum(axes, keepdims=True)
