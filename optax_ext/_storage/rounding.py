"""Rounds float32 to bfloat16 or float16, to the nearest value or stochastically.

This operates on bits, because XLA may elide a downcast that is followed by an upcast.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._utils.arithmetic import use_instructions

u32 = np.uint32
SIGN = u32(0x8000_0000)
EXPONENT = u32(0x7F80_0000)
QUIET_NAN = u32(0x7FC0_0000)
_ONE = u32(0x3F80_0000)
_TOP_HALF = u32(0xFFFF_0000)
_FLOAT16_SUBNORMAL_SPACING = 2.0**-24
_FLOAT16_SMALLEST_NORMAL = 2.0**-14


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float32)


def join_bits(high: Array, low: Array, dtype: np.dtype, shift: int = 0) -> Array:
    """The bitwise or of two parts of a code, shifted right by `shift`.

    On a CPU, XLA does not duplicate an operation with two full-size operands into other loops. A
    code that ends in one is therefore computed once, in place.
    """
    if use_instructions.value.has_multi_output_kernels:
        return ((high | low) >> u32(shift)).astype(dtype)
    return (high >> u32(shift)).astype(dtype) | (low >> u32(shift)).astype(dtype)


def truncate_to_bfloat16(bits: Array) -> Array:
    return lax.bitcast_convert_type((bits >> u32(16)).astype(np.uint16), jnp.bfloat16)


def compute_spacing(x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The distance between the values of `dtype` around the float32 `x`, and its reciprocal.

    Both are finite, normal powers of two, also where `x` is zero, infinite or NaN.
    """
    mantissa_bits = jnp.finfo(dtype).nmant
    smallest = np.float32(max(float(jnp.finfo(dtype).tiny), 2.0**-100)).view(u32)
    spacing = lax.max(to_bits(x) & EXPONENT, smallest) - u32(mantissa_bits << 23)
    return from_bits(spacing), from_bits(u32(2) * _ONE - spacing)


def round_to_nearest(x: Array, dtype: np.dtype) -> Array:
    """The nearest value of `dtype`, ties to even, as float32. A NaN may become finite."""
    if dtype == jnp.bfloat16:
        bits = to_bits(x)
        return from_bits(bits + (u32(0x7FFF) + (bits >> u32(16) & u32(1))) & _TOP_HALF)
    spacing, reciprocal = compute_spacing(x, dtype)
    return jnp.rint(x * reciprocal) * spacing


def is_nearest(value: Array, x: Array, dtype: np.dtype) -> Array:
    """Whether `value`, a value of `dtype` held as float32, is a nearest one to `x`."""
    if dtype == jnp.bfloat16:
        return to_bits(x) - to_bits(value) + u32(0x8000) <= u32(0x1_0000)
    return abs(x - value) * compute_spacing(x, dtype)[1] <= 0.5


def round_stochastically(x: Array, dtype: np.dtype, samples: Array) -> Array:
    """One of the two neighbours of `x` in `dtype`, as float32. A NaN may become finite."""
    dropped_bits = 23 - jnp.finfo(dtype).nmant
    samples >>= u32(32 - dropped_bits)
    rounded = from_bits((to_bits(x) + samples) & u32(2**32 - 2**dropped_bits))
    if dtype == jnp.bfloat16:
        return rounded
    fraction = samples.astype(np.int32) * np.float32(2.0**-dropped_bits)
    subnormal = jnp.floor(x / _FLOAT16_SUBNORMAL_SPACING + fraction) * _FLOAT16_SUBNORMAL_SPACING
    return jnp.where(abs(x) < _FLOAT16_SMALLEST_NORMAL, subnormal, rounded)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def downcast_rounded(dtype: np.dtype, rounded: Array, target: Array) -> Array:
    """`rounded`, the result of rounding `target` to `dtype`, in that dtype. NaN if `target` is."""
    rounded = lax.select(target == target, rounded, from_bits(to_bits(target) | QUIET_NAN))
    return (
        truncate_to_bfloat16(to_bits(rounded)) if dtype == jnp.bfloat16 else rounded.astype(dtype)
    )


@downcast_rounded.defjvp
def _differentiate_downcast(
    dtype: np.dtype, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    return downcast_rounded(dtype, *primals), tangents[1].astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_update(dtype: np.dtype, rounded: Array, target: Array, weight: Array) -> Array:
    """The update of `dtype` that takes `weight` to `rounded`, the result of rounding `target`.

    The difference is exact unless the step is about as large as the weight. Then it is rounded to
    nearest. A `target` that is not finite is its own update, so an infinite weight stays infinite.
    """
    is_finite, difference = abs(target) < np.inf, rounded - weight
    if dtype != jnp.bfloat16 or use_instructions.value.has_fast_downcast:
        return lax.select(is_finite, difference, target).astype(dtype)
    nearest = to_bits(difference) + u32(0x8000)
    return truncate_to_bfloat16(lax.select(is_finite, nearest, to_bits(target)))


@compute_update.defjvp
def _differentiate_update(
    dtype: np.dtype, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    _, target, weight = tangents
    return compute_update(dtype, *primals), (target - weight).astype(dtype)
