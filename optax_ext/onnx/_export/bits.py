"""JAX's bit-level primitives that opset 18 lacks, written with shifts and arithmetic."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_INFINITY_BITS, _NAN_BITS, _MAGNITUDE_MASK = 0x7F800000, 0x7FC00000, 0x7FFFFFFF
# Every float32 exponent is a sum of some of these.
_EXPONENT_STEPS = (64, 32, 16, 8, 4, 2, 1)


def _encode_float32(x: Array) -> Array:
    """Returns the bit pattern of `x` as int32. Every NaN gives the same quiet NaN."""
    significand, exponent = jnp.abs(x), jnp.zeros(x.shape, np.int32)
    for step in _EXPONENT_STEPS:
        is_large = significand >= 2.0**step
        significand = jnp.where(is_large, significand * 2.0**-step, significand)
        exponent = jnp.where(is_large, exponent + step, exponent)
    for step in _EXPONENT_STEPS:
        is_small = (significand < 2.0 ** (1 - step)) & (exponent - step > -_EXPONENT_BIAS)
        significand = jnp.where(is_small, significand * 2.0**step, significand)
        exponent = jnp.where(is_small, exponent - step, exponent)
    # The leading 1 of a normal significand increments the exponent field.
    bits = (exponent + _EXPONENT_BIAS - 1) << _MANTISSA_BITS
    bits += (significand * 2.0**_MANTISSA_BITS).astype(np.int32)
    bits = jnp.where(jnp.isfinite(x), bits, jnp.where(jnp.isnan(x), _NAN_BITS, _INFINITY_BITS))
    return jnp.where((x < 0) | (1 / x < 0), bits | ~_MAGNITUDE_MASK, bits)


def _decode_float32(bits: Array) -> Array:
    """Returns the float32 value whose bit pattern is the int32 `bits`."""
    magnitude = bits & _MAGNITUDE_MASK
    exponent = jnp.maximum(magnitude >> _MANTISSA_BITS, 1) - _EXPONENT_BIAS
    significand = magnitude - ((exponent + _EXPONENT_BIAS - 1) << _MANTISSA_BITS)
    x = significand.astype(np.float32) * 2.0**-_MANTISSA_BITS
    for step in _EXPONENT_STEPS:
        scaled = jnp.where(exponent < 0, x * 2.0**-step, x * 2.0**step)
        x = jnp.where(jnp.abs(exponent) & step, scaled, x)
    non_finite = jnp.where(magnitude == _INFINITY_BITS, np.float32(np.inf), np.float32(np.nan))
    x = jnp.where(magnitude < _INFINITY_BITS, x, non_finite)
    # The sign is a factor because ONNX Runtime's Where can turn -0.0 into 0.0.
    return x * jnp.where(bits < 0, np.float32(-1), np.float32(1))


def reinterpret_bits(x: Array, *, new_dtype: np.dtype) -> Array:
    """`lax.bitcast_convert_type`, for integers and float32."""
    if np.dtype(np.float64) in (x.dtype, new_dtype):
        raise NotImplementedError
    if x.dtype == np.float32:
        return reinterpret_bits(_encode_float32(x), new_dtype=new_dtype)
    if new_dtype == np.float32:
        return _decode_float32(reinterpret_bits(x, new_dtype=np.dtype(np.int32)))
    old_width, new_width = 8 * x.dtype.itemsize, 8 * new_dtype.itemsize
    if new_width < old_width:
        return (x[..., None] >> np.arange(0, old_width, new_width, dtype=x.dtype)).astype(new_dtype)
    if new_width > old_width:
        fields = x.astype(f"uint{old_width}").astype(new_dtype)
        shifted = fields << np.arange(0, new_width, old_width, dtype=new_dtype)
        return lax.reduce_or(shifted, [x.ndim - 1])
    return x.astype(new_dtype)


def shift_right_arithmetic(x: Array, shift: Array) -> Array:
    is_negative = x.astype(f"int{8 * x.dtype.itemsize}") < 0
    shifted = lax.shift_right_logical(jnp.where(is_negative, ~x, x), shift)
    return jnp.where(is_negative, ~shifted, shifted)


def count_set_bits(x: Array) -> Array:
    shifts = np.arange(8 * x.dtype.itemsize, dtype=x.dtype)
    return lax.reduce_sum((x[..., None] >> shifts) & 1, [x.ndim])


def count_leading_zeros(x: Array) -> Array:
    shifts = np.arange(8 * x.dtype.itemsize, dtype=x.dtype)
    return jnp.sum(x[..., None] >> shifts == 0, -1, x.dtype)


def find_next_float(x: Array, target: Array) -> Array:
    """`lax.nextafter`: the float32 value adjacent to `x` in the direction of `target`."""
    if x.dtype != np.float32:
        raise NotImplementedError
    bits = _encode_float32(x) + jnp.where((x < target) == (x > 0), 1, -1)
    bits = jnp.where(x == 0, jnp.where(target < 0, ~_MAGNITUDE_MASK | 1, 1), bits)
    bits = jnp.where(x == target, _encode_float32(target), bits)
    return _decode_float32(jnp.where(jnp.isnan(x) | jnp.isnan(target), _NAN_BITS, bits))


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int, **_: Any) -> Array:
    """Rounds to nearest even, overflows to infinity, and flushes subnormal results to zero."""
    info = np.finfo(x.dtype)
    if exponent_bits >= info.nexp and mantissa_bits >= info.nmant:
        return x
    if x.dtype != np.float32:
        raise NotImplementedError
    bits = _encode_float32(x)
    magnitude = bits & _MAGNITUDE_MASK
    if (shift := _MANTISSA_BITS - mantissa_bits) > 0:
        magnitude += (1 << (shift - 1)) - 1 + ((magnitude >> shift) & 1)
        magnitude &= -(1 << shift)
    if exponent_bits < info.nexp:
        exponent, bias = (
            (magnitude >> _MANTISSA_BITS) - _EXPONENT_BIAS,
            2 ** (exponent_bits - 1) - 1,
        )
        magnitude = jnp.where(exponent > bias, _INFINITY_BITS, magnitude * (exponent > -bias))
    return _decode_float32(jnp.where(jnp.isnan(x), bits, magnitude | (bits & ~_MAGNITUDE_MASK)))
