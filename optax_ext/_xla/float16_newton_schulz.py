"""The Newton-Schulz iteration in float16, for an accelerator's matrix units.

The iteration multiplies small singular values by its gain, which is about 500. If `x` has a low
rank, it would so amplify the error of rounding `x` to float16 to 15% of the result. That error is
therefore kept as a residual, and added back after the first segment, when `x` has grown.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._utils.arithmetic import Scalar
from optax_ext._xla.gram_iteration import Polynomials, compute_factor, split_segments

MAX_GAIN = 512
"""Up to this gain, the result is within 0.04 of float32's for a matrix of any rank."""

_STORAGE_SCALE = 64  # Keeps the elements of a large matrix above float16's subnormal range.
_MIN_NORM = 0.05 / MAX_GAIN  # Below this norm the iteration is linear, and `x` could underflow.


def compute_gain(polynomials: Polynomials) -> Scalar:
    """The slope of the composed polynomials at 0."""
    return math.prod(a for a, _, _ in polynomials)


def _multiply_transposed(a: Array, b: Array) -> Array:
    # The barriers keep every such product the same kernel, which XLA autotunes once. They also
    # stop it from merging two products, which would copy their operands and results.
    left, right = lax.optimization_barrier((a, b.T))
    return lax.optimization_barrier(left @ right)


def _compute_gram(x: Array) -> Array:
    return x.T @ x if x.shape[0] > x.shape[1] else x @ x.T


def _apply_factor(factor: Array, x: Array) -> Array:
    # Transposing a tall `x` instead would copy it.
    return x @ factor.T if x.shape[0] > x.shape[1] else factor @ x


def apply_polynomials(x: Array, norm: Array, polynomials: Polynomials) -> Array:
    """Applies each polynomial to the singular values of the real matrix `x`.

    `norm` is the Frobenius norm of `x`, or an upper bound on it.
    """
    scale = _STORAGE_SCALE * lax.stop_gradient(_MIN_NORM / jnp.clip(norm, 1e-30, _MIN_NORM))
    segments = split_segments(polynomials, x.shape, min_first_length=2)
    scaled = x * scale
    # XLA may remove a cast to float16 and back, but never `reduce_precision`.
    rounded = lax.reduce_precision(scaled, exponent_bits=5, mantissa_bits=10)
    residual = (scaled - rounded) * compute_gain(segments[0])
    # The barrier makes one kernel write both, so that `x` need not be stored.
    y, residual = lax.optimization_barrier(
        (rounded.astype(np.float16), residual.astype(np.float16))
    )
    # Equal elements of the last factor would be rounded alike, so each row gets another scale.
    row_scales = (1 + np.arange(min(x.shape), dtype=x.dtype) % 64 / 64)[:, None]
    for index, segment in enumerate(segments):
        gram = lax.optimization_barrier(_compute_gram(y) * _STORAGE_SCALE**-2)
        is_last = 0 < index == len(segments) - 1
        factor = compute_factor(
            gram, segment, _multiply_transposed, row_scales if is_last else None
        )
        y = _apply_factor(lax.optimization_barrier(factor), y)
        y = lax.optimization_barrier(y + residual if index == 0 else y)
    if len(segments) > 1:
        y = y.astype(x.dtype) * (1 / (row_scales.T if x.shape[0] > x.shape[1] else row_scales))
    return y.astype(x.dtype) * (1 / scale)
