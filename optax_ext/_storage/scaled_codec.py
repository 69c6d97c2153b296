"""One signed array in 8 bits an element, with a scale for each row and each column."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._storage.codec import Codec
from optax_ext._storage.noise import Noise, u32
from optax_ext._storage.rounding import SIGN, from_bits, to_bits
from optax_ext._utils.matrix_axes import Axes, MatrixAxes
from optax_ext._utils.trees import Arrays

_MAX_CODE = 127
_MIN_SCALE = 1e-30  # Its reciprocal times the square of `_MAX_CODE` is still finite.
_NOISE_BITS = 14  # With more, the sum of `_MAX_CODE` and its noise could round up to 128.
_ROUNDING_OFFSET = 1.5 * 2**23  # Adding this leaves the nearest integer in the lowest bits.


@dataclasses.dataclass(frozen=True)
class Scaled8BitCodec(Codec):
    """An `int8` code `c` represents `scale * c * |c| / 127^2`.

    `scale` is the largest magnitude in the element's row or, if that is smaller, in its column. A
    row or a column of outliers therefore costs the other elements no precision, and a vector is
    exact. The square gives more codes to small values. The scales hold any NaN. `scale_fields` has
    the field of the row scales and then, optionally, that of the column scales.
    """

    code_dtype = np.int8

    def get_scale_axes(self, matrix_axes: MatrixAxes) -> dict[str, Axes]:
        return dict(zip(self.scale_fields, (matrix_axes.columns, matrix_axes.rows), strict=False))

    def decode_arrays(self, stored: Arrays, ratio_unit: Array | None) -> Arrays:
        units = [stored[field].astype(np.float32) / _MAX_CODE**2 for field in self.scale_fields]
        code = stored[self.field].astype(np.float32)
        return {self.names[0]: code * abs(code) * _reduce_bits(jnp.minimum, units, -1)}

    def encode_arrays(
        self, arrays: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise
    ) -> Arrays:
        x = arrays[self.names[0]].astype(np.float32)
        # As an integer, NaN is the largest magnitude. On a CPU, the maximum of floats drops NaN.
        magnitudes = to_bits(x).astype(np.int32) & np.int32(0x7FFF_FFFF)
        scales = {field: _compute_scale(magnitudes, stored[field]) for field in self.scale_fields}
        factors = (_MAX_CODE**2 / jnp.maximum(scale, _MIN_SCALE) for scale in scales.values())
        square = abs(x) * _reduce_bits(jnp.maximum, factors, np.iinfo(np.int32).max)
        # For `t` uniform in (-1/2, 1/2), the integer nearest to `sqrt(square + t^2 - 1/4) + t` has
        # `square` as the mean of its square.
        samples = (noise.sample_antithetic() >> u32(32 - _NOISE_BITS)).astype(np.int32)
        t = samples.astype(np.float32) * 2.0**-_NOISE_BITS - (0.5 - 0.5 * 2.0**-_NOISE_BITS)
        bits = to_bits(square + (t * t - 0.25)).astype(np.int32)
        bits = lax.clamp(np.int32(0), bits, np.float32(_MAX_CODE**2).view(np.int32))
        code = from_bits(to_bits(jnp.sqrt(from_bits(bits)) + t) ^ to_bits(x) & SIGN)
        return {self.field: to_bits(code + _ROUNDING_OFFSET).astype(np.int8)} | scales


def _reduce_bits(select: Callable[..., Array], arrays: Iterable[Array], nan_bits: int) -> Array:
    """Compares nonnegative floats as integers, which is one instruction on a CPU instead of four.

    `nan_bits` is the NaN that `select` prefers to any number.
    """
    bits = (jnp.where(x == x, x.astype(np.float32).view(np.int32), nan_bits) for x in arrays)
    return from_bits(functools.reduce(select, bits))


def _compute_scale(magnitudes: Array, old_scale: Array) -> Array:
    axes = tuple(axis for axis, length in enumerate(old_scale.shape) if length == 1)
    return from_bits(magnitudes.max(axes, keepdims=True, initial=0)).astype(old_scale.dtype)
