"""Reshapes large arrays with short rows, so that their loops are vectorized on a CPU.

XLA vectorizes the last axis, and runs the remainder of each row element by element. It does the
same with the whole of a vector whose length is not a multiple of the number of threads.
"""

import itertools
import math
import operator
import os
from collections.abc import Callable

import jax

from optax_ext._utils.matrix_axes import Shape
from optax_ext._xla import cpu_casts

_LANE_COUNT = 16
_LONG_ROW = 64


def has_short_rows(shape: Shape) -> bool:
    *leading, last = (length for length in shape if length > 1)
    if leading:
        return last < _LONG_ROW and last % _LANE_COUNT > 0
    return last % (os.cpu_count() or 1) > 0


def _choose_row_count(shape: Shape) -> int:
    """A divisor near the root of the size. XLA simplifies indices if it splits only one axis."""
    products = list(itertools.accumulate(shape, operator.mul))
    divisors = [n for n in range(1, math.isqrt(products[-1]) + 1) if products[-1] % n == 0]
    aligned = [n for n in divisors if all(n % x == 0 or x % n == 0 for x in products)]
    return aligned[-1] if aligned[-1] >= _LONG_ROW else divisors[-1]


def _reshape_arrays[T](tree: T, shape: Shape) -> T:
    return jax.tree.map(
        lambda x: cpu_casts.move_elements(lambda x: x.reshape(shape), x) if x.ndim else x, tree
    )


def reshape_to_long_rows[Old, Inputs](
    old: Old, inputs: Inputs, fence: Callable[[Old], Old]
) -> tuple[Old, Inputs, Callable[[Old], Old]]:
    """`Backend.begin_pass`, for arrays that are scalars or of one shape."""
    shape = jax.tree.leaves(old)[0].shape

    def restore_shape(new: Old) -> Old:
        new = fence(new)
        if (
            1 in shape
        ):  # Coming from a matrix, XLA would give such an axis another layout, and copy.
            new = fence(_reshape_arrays(new, (-1,)))
        return _reshape_arrays(new, shape)

    old, inputs = _reshape_arrays((old, inputs), (_choose_row_count(shape), -1))
    # A loop that was fused with either reshape would no longer run in place.
    return fence(old), inputs, restore_shape
