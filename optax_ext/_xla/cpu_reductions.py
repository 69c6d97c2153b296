"""Reductions with no full-size temporary on a CPU.

XLA passes a reduction to a library that is fast on an array in memory, so it first stores the whole
expression that is reduced. Here each reduction recomputes its operand from the inputs, in a loop
that also reduces it by a factor of 16. Only that partial result is stored.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from optax_ext._utils import dtypes, sharding
from optax_ext._utils.arithmetic import is_zero, safe_sqrt, sum_squares
from optax_ext._utils.matrix_axes import Axes, Shape
from optax_ext._utils.trees import Tree
from optax_ext._xla.recomputation import Recomputer, Scope, StoredValue, bind_equation

_GROUP_SIZE = 8  # XLA vectorizes a fused reduction of a long expression up to this length.
_SHORT_STRIDE = 16
_MIN_VECTORIZED_ROW_LENGTH = 64


@jax.custom_jvp
def _sum_groups(zero: Array, groups: Array) -> Array:
    # XLA would recognize a plain addition, and pass the sum to the library.
    return lax.reduce(groups, zero.astype(groups.dtype), lambda a, b: a - (-b), (1,))


_sum_groups.defjvps(None, lambda tangent, *_: tangent.sum(1))


def _add_unfused(a: Array, b: Array) -> Array:
    # The library would take over a plain addition along with the sum, and store both operands.
    return lax.reduce_precision(a + b, jnp.finfo(a.dtype).nexp, jnp.finfo(a.dtype).nmant)


def _get_lowest(x: Array) -> np.ndarray:
    return np.array(np.iinfo(x.dtype).min, x.dtype)


def _max_groups(groups: Array) -> Array:
    # XLA would recognize a plain maximum, and merge it with the one that follows.
    return lax.reduce(groups, _get_lowest(groups), lambda a, b: lax.select(a > b, a, b), (1,))


def _reduce_groups(
    compute_operand: Callable[[], Array],
    shape: Shape,
    axes: Axes,
    reduce_groups: Callable[[Array], Array],
    combine: Callable[[Array, Array], Array],
) -> list[Array]:
    """Small arrays whose joint reduction along `axes` equals that of `compute_operand()`."""
    axis = next((axis for axis in sorted(axes) if shape[axis] >= 2 * _GROUP_SIZE), None)
    if axis is None:
        return [compute_operand()]
    group_count, remainder = divmod(shape[axis], 2 * _GROUP_SIZE)
    # The members of a group are a row apart, or far apart in one row, so the loop is vectorized.
    stride, length = math.prod(shape[axis + 1 :]), group_count * _GROUP_SIZE
    halves = (lax.slice_in_dim(compute_operand(), i, i + length, axis=axis) for i in (0, length))
    stride = stride if stride > 1 else group_count
    if set(range(axis, len(shape))) <= set(axes) and stride % _SHORT_STRIDE == 0:
        stride = _SHORT_STRIDE  # Distant rows often compete for the same sets of the L1 cache.
    groups = (x.reshape(-1, _GROUP_SIZE, stride) for x in halves)
    partial = combine(*map(reduce_groups, groups))
    tail = [lax.slice_in_dim(compute_operand(), -remainder, None, axis=axis)] if remainder else []
    return [partial.reshape(*shape[:axis], group_count, *shape[axis + 1 :]), *tail]


def _compute_maxima(compute_operand: Callable[[], Array], shape: Shape, axes: Axes) -> list[Array]:
    """Arrays whose elementwise maximum is that of the integers `compute_operand()` along `axes`."""
    if len(shape) - 1 in axes and shape[-1] >= _MIN_VECTORIZED_ROW_LENGTH:
        # XLA fuses a reduction of two arrays with its operands, and LLVM vectorizes that loop.
        length = math.ceil(shape[-1] / 2)
        halves = [compute_operand()[..., :length], compute_operand()[..., -length:]]
        lowest = [_get_lowest(x) for x in halves]
        return lax.reduce(halves, lowest, lambda a, b: list(map(lax.max, a, b)), axes)
    parts = _reduce_groups(compute_operand, shape, axes, _max_groups, jnp.maximum)
    return [x.max(axes) for x in parts]


def _load_distinct_array(value: StoredValue) -> Array:
    # XLA merges equal barriers too, so each use adds one to a chain of them.
    value.array = lax.optimization_barrier(value.array)
    return value.array


class CpuRecomputer(Recomputer):
    def __init__(self, fence: Callable[[Array], Array]) -> None:
        super().__init__()
        self._fence, self._zero = fence, jnp.int32(0)

    def run_function(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        is_supported = sharding.is_on_one_device(args)
        return super().run_function(function, *args) if is_supported else function(*args)

    def get_scope(self) -> Scope:
        return Scope(_load_distinct_array)

    def reduce_value(self, equation: JaxprEqn, operand: Tree) -> Array:
        def compute_operand() -> Array:
            return self.get_scope().evaluate_value(operand)

        is_sum = equation.primitive.name == "reduce_sum"
        if equation.outvars[0].aval.dtype.kind != ("f" if is_sum else "i"):  # type: ignore[attr-defined]
            return bind_equation(equation, [compute_operand()])[0]
        axes = equation.params["axes"]
        shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
        if is_sum:
            sum_groups = functools.partial(_sum_groups, self._zero)
            parts = _reduce_groups(compute_operand, shape, axes, sum_groups, _add_unfused)
            total = functools.reduce(jnp.add, (bind_equation(equation, [x])[0] for x in parts))
        else:
            total = functools.reduce(jnp.maximum, _compute_maxima(compute_operand, shape, axes))
        # Without the fence, a later loop would read the old state, which would then be copied.
        total = self._fence(total)
        # Each sum depends on the previous reduction, so that they can share their scratch memory.
        self._zero = jnp.isnan(total.ravel()[0]).astype(np.int32) >> 1
        return total


@jax.jit
def _sum_stored_squares(x: Array, scale: Array | None) -> Array:
    """The sum of the squares of `x * scale`, for an array that is in memory already."""

    def compute_sum(x: Array, scale: Array | None) -> Array:
        real_dtype = dtypes.get_compute_dtype(x.dtype, real=True)
        x = dtypes.upcast(x)
        return sum_squares(x if scale is None else x * scale.astype(real_dtype))

    if x.dtype not in (jnp.float32, jnp.bfloat16):
        return CpuRecomputer(lambda x: x).run_function(compute_sum, x, scale)
    if x.dtype == jnp.float32 and scale is None:  # A barrier would exclude the cast that made `x`.
        return compute_sum(x, None)
    # The library fuses these few operations, unless another sum shares them.
    return compute_sum(*lax.optimization_barrier((x, scale)))


def compute_norm(arrays: Sequence[Array], scale: Array) -> Array:
    def compute_scaled_norm(scale: Array | None) -> Array:
        return safe_sqrt(jnp.sum(jnp.array([_sum_stored_squares(x, scale) for x in arrays])))

    # The sums are up to twice as fast without the scale, which ordinary gradients do not need.
    norm = compute_scaled_norm(None)
    if is_zero(scale - 1):
        return norm
    is_in_range = (norm > 1e-10) & (norm < 1e18)
    return lax.cond(
        is_in_range, lambda: norm * scale.astype(norm.dtype), lambda: compute_scaled_norm(scale)
    )
