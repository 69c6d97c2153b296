"""The Newton-Schulz iteration on the Gram matrix, which saves products with a non-square matrix.

Each iteration multiplies `x` by a polynomial in `x x'`, so several iterations are one product with
a factor that follows from that matrix. The factor's rounding error grows with each iteration, most
in the first ones, so the Gram matrix is recomputed after each short segment.
"""

import functools
import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from optax_ext._utils import dtypes
from optax_ext._utils.arithmetic import Scalar

Polynomials = tuple[tuple[Scalar, Scalar, Scalar], ...]

_MIN_ASPECT_RATIO = 1.5  # Above this, a product with `x` costs more than the extra square products.


def split_segments(
    polynomials: Polynomials, shape: tuple[int, ...], min_first_length: int = 1
) -> list[Polynomials]:
    """Groups the iterations that share one Gram matrix, for a matrix of `shape`."""
    is_square = max(shape) <= _MIN_ASPECT_RATIO * min(shape)
    count = len(polynomials)
    starts = range(min_first_length, count) if is_square else range(2, count, 3)
    return [polynomials[start:stop] for start, stop in itertools.pairwise([0, *starts, count])]


def compute_factor(
    gram: Array,
    segment: Polynomials,
    multiply_symmetric: Callable[[Array, Array], Array],
    row_scales: Array | None = None,
) -> Array:
    """The matrix `q` such that `q @ x` applies `segment` to an `x` whose `x x'` is `gram`.

    `multiply_symmetric(a, b)` is `a @ b.T`, and may assume that the result is symmetric unless
    `row_scales` is given. That column vector multiplies `q` before it is rounded.
    """
    factors: list[Array] = []
    for a, b, c in segment:
        if factors:
            gram = multiply_symmetric(multiply_symmetric(factors[-1], gram), factors[-1])
        linear, square = dtypes.upcast(gram), dtypes.upcast(multiply_symmetric(gram, gram))
        identity = jnp.eye(len(gram), dtype=linear.dtype)
        factor = a * identity + b * linear + c * square
        if row_scales is not None and len(factors) == len(segment) - 1:
            factor *= row_scales
        factors.append(factor.astype(gram.dtype))
    return functools.reduce(lambda product, factor: multiply_symmetric(factor, product.T), factors)
