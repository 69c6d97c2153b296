"""Both moments of Adam or Adamax in one integer. `docs/checkpoints.md` specifies the layouts."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._storage.codec import Codec
from optax_ext._storage.noise import Noise, Stream, u32
from optax_ext._storage.rounding import QUIET_NAN, SIGN, from_bits, join_bits, to_bits
from optax_ext._utils.arithmetic import (
    Scalar,
    clamp_below,
    divide_by_positive,
    safe_sqrt,
    square_magnitude,
    use_instructions,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import MomentPair

_TWO = u32(0x4000_0000)
_RATIO_UNIT_COUNTER_MASK = u32(0xFFF)


class MagnitudeCode:
    """An unsigned float that is at least `floor`, and NaN if all its exponent bits are set.

    It is decoded into the highest exponents of float32 and then scaled down, so NaN costs nothing.
    """

    def __init__(self, exponent_bits: int, mantissa_bits: int, floor: float) -> None:
        self.bit_count, self.mantissa_bits = exponent_bits + mantissa_bits, mantissa_bits
        self.shift = u32(23 - mantissa_bits)
        self.alignment = 8 - exponent_bits  # A left shift by this puts a code below the sign.
        self.mask = u32(2**32 - 2 ** (23 - mantissa_bits))
        self.floor, self.floor_bits = floor, np.float32(floor).view(u32)
        self.exponent_offset = u32(256 - 2**exponent_bits << 23)
        self.scale = floor / float(self.exponent_offset.view(np.float32))
        self.resolution = 2.0**-mantissa_bits
        self.limit = 1.75 * 2.0**127 * self.scale  # The largest value, less a margin for rounding.

    def decode_bits(self, bits: Array) -> Array:
        """The value of a code that is shifted left by `shift`. A sign bit is kept."""
        return lax.bitcast_convert_type(bits | self.exponent_offset, np.float32) * self.scale

    def encode_bits(self, magnitude: Array, noise: Noise, left_shift: int = 0) -> Array:
        """The code of `magnitude`, rounded stochastically and shifted by `shift + left_shift`."""
        samples = noise.sample_weyl(Stream.MAGNITUDE)
        if self.mantissa_bits <= 3:
            # If so coarse a magnitude decays under uniform noise, its variance makes the steps 7%
            # too long for each factor of e. Stretching the lower half of the noise makes a small
            # decrease correspondingly less likely to round down.
            lower_half = lax.max(samples.astype(np.int32), np.int32(0)).astype(u32)
            samples += (lower_half >> u32(self.mantissa_bits + 4)) * u32(9)
        nan_bits = self.floor_bits + (QUIET_NAN - self.exponent_offset)
        bits = lax.clamp(self.floor_bits, to_bits(magnitude), nan_bits) - self.floor_bits
        return (bits << u32(left_shift)) + (samples >> u32(32 - left_shift) - self.shift)


class FormatLimit(NamedTuple):
    """A bound on hyperparameters. `reason` is a template for the `MomentPair`."""

    is_exceeded: bool | Array
    reason: str
    alternative: str


def compute_ratio_bounds(pair: MomentPair) -> tuple[Scalar, Scalar]:
    """The largest `|mu| / magnitude` of any gradients, and its growth rate once they are zero.

    For Adam, the second result is the square of that rate.
    """
    if pair.infinity_norm:
        growth = pair.b1 / clamp_below(pair.b2, 1e-30)
        return (1 - pair.b1) / clamp_below(1 - growth, 1e-3), growth
    growth = pair.b1**2 / clamp_below(pair.b2, 1e-30)
    return (1 - pair.b1) / ((1 - pair.b2) * clamp_below(1 - growth, 1e-4)) ** 0.5, growth


@dataclasses.dataclass(frozen=True)
class PairCodec(Codec):
    """From the highest bit down: the sign of `mu`, the magnitude, and `|mu| / magnitude`.

    The magnitude is the root of `nu`, or `nu` itself if that is an infinity norm. The ratio is
    stored as the float `2 + ratio / ratio_unit`, which is evenly spaced near zero and has constant
    relative precision above. `ratio_unit` is one scalar in the state.
    """

    bit_count: int
    infinity_norm: bool
    magnitude: MagnitudeCode
    ratio_bit_count: int
    ratio_shift: int
    max_ratio_bits: np.uint32

    def __reduce__(self) -> str:
        return self.field.upper()

    def get_dtype(self, param_dtype: np.dtype) -> np.dtype:
        return np.dtype(f"uint{self.bit_count}")

    def decode_arrays(self, stored: Arrays, ratio_unit: Array | None) -> Arrays:
        assert ratio_unit is not None
        # Sign extension keeps the sign of `mu` in the top bit, as the sign of the magnitude.
        code = lax.bitcast_convert_type(stored[self.field], f"int{self.bit_count}").astype(u32)
        shift = int(self.magnitude.shift) - self.ratio_bit_count
        bits = code << u32(shift) if shift >= 0 else lax.shift_right_arithmetic(code, u32(-shift))
        signed = self.magnitude.decode_bits(bits & self.magnitude.mask)
        ratio = from_bits(code << u32(self.ratio_shift) & self.max_ratio_bits | _TWO)
        ratio = ratio_unit * ratio - 2 * ratio_unit
        # With `abs`, XLA would square the magnitude before it is scaled down, and overflow.
        magnitude = from_bits(to_bits(signed) & ~SIGN)
        nu = magnitude if self.infinity_norm else square_magnitude(magnitude)
        return {"mu": ratio * signed, "nu": nu}

    def encode_arrays(
        self, arrays: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise
    ) -> Arrays:
        assert ratio_unit is not None
        mu, nu = arrays["mu"].astype(np.float32), arrays["nu"].astype(np.float32)
        # The three parts are assembled in the top bits, where the sign is already.
        alignment, padding = self.magnitude.alignment, 32 - self.bit_count
        code = self.magnitude.encode_bits(
            nu if self.infinity_norm else safe_sqrt(nu), noise, alignment
        )
        code &= u32(2**32 - 2 ** (31 - self.magnitude.bit_count))
        if self.infinity_norm:
            # A maximum is rounded at almost every step. Dividing by the rounded value keeps that
            # error out of the first moment.
            rounded = from_bits((code >> u32(alignment)) + self.magnitude.floor_bits)
            ratio = divide_by_positive(abs(mu), rounded)
        else:
            ratio = use_instructions.value.divide_by_root(abs(mu), nu)
        ratio = to_bits(1 / ratio_unit * ratio + 2.0)
        ratio += noise.sample_antithetic() >> u32(32 - self.ratio_shift)
        code += lax.min(ratio - _TWO, self.max_ratio_bits - _TWO) >> u32(self.ratio_shift - padding)
        return {self.field: join_bits(to_bits(mu) & SIGN, code, stored[self.field].dtype, padding)}

    def compute_ratio_unit(self, max_ratio: Scalar) -> Array:
        """The unit with which codes reach `max_ratio`, even if the magnitude was rounded down."""
        span = float(self.max_ratio_bits.view(np.float32)) - 2
        return jnp.asarray(max_ratio * (1 + self.magnitude.resolution) / span, np.float32)

    def update_ratio_unit(self, pair: MomentPair, unit: Array, count: Array) -> tuple[Array, Array]:
        """The next `ratio_unit`, and the step number for the rounding noise."""
        # Moments from other betas may exceed the bound. The excess decays at least this fast.
        max_ratio, growth = compute_ratio_bounds(pair)
        required = self.compute_ratio_unit(max_ratio)
        decay = jnp.minimum(growth, 1).astype(np.float32) ** 0.5
        new_unit = required + jnp.maximum(unit - required, 0) * decay
        # `count` saturates at the largest int32, and constant noise would be a bias. The lowest
        # bits of the unit, whose value does not matter, then continue the count.
        is_saturated = count == np.iinfo(np.int32).max
        excess = jnp.where(is_saturated, to_bits(unit) + u32(1) & _RATIO_UNIT_COUNTER_MASK, u32(0))
        with_excess = from_bits(to_bits(new_unit) & ~_RATIO_UNIT_COUNTER_MASK | excess)
        noise_count = count.astype(u32) + excess + is_saturated.astype(u32)
        return jnp.where(is_saturated, with_excess, new_unit), noise_count

    def fit_ratio_unit(self, arrays: Arrays) -> Array:
        """The smallest unit with which codes can hold `arrays`."""
        magnitude = arrays["nu"] if self.infinity_norm else jnp.sqrt(arrays["nu"])
        ratio = abs(arrays["mu"]) / jnp.maximum(magnitude, self.magnitude.floor)
        # No supported betas come near this ratio, which would leave no precision for the others.
        max_ratio = jnp.where(ratio < 1e3, ratio, 0).max(initial=0)
        return self.compute_ratio_unit(max_ratio / (1 + self.magnitude.resolution))

    def clamp_to_range(self, arrays: Arrays) -> Arrays:
        """Imported moments, scaled down together if too large, and both NaN if either is."""
        mu, nu, limit = arrays["mu"], arrays["nu"], self.gradient_limit
        magnitude, nu_limit = (nu, limit) if self.infinity_norm else (jnp.sqrt(nu), limit**2)
        return {
            "mu": mu * jnp.minimum(1, limit / magnitude),
            "nu": jnp.minimum(nu, nu_limit) + mu * 0,
        }

    def list_limits(self, pair: MomentPair) -> Iterator[FormatLimit]:
        betas, (_, growth) = "with betas of {0.b1:g} and {0.b2:g}: ", compute_ratio_bounds(pair)
        reason = "the ratio of the first moment to the second would grow without bound"
        yield FormatLimit(growth > 1 + 1e-6, betas + reason, "32bit")
        if self.bit_count == 16:
            reason = "the ratio of the moments would span too wide a range"
            yield FormatLimit(1 - growth < (1 - pair.b1) / 4, betas + reason, "16bit")
            reason = "above 0.99 the first moment accumulates noise"
            yield FormatLimit(pair.b1 > 0.99 + 1e-6, betas + reason, "16bit")
            reason = "with eps={0.min_divisor:g}: below 1e-09 the format's floor would replace it"
            yield FormatLimit(pair.min_divisor < 0.999e-9, reason, "16bit")


def _define_codec(field: str, magnitude: MagnitudeCode, ratio_exponent_bits: int) -> PairCodec:
    bit_count = 16 if field.endswith("_8bit") else 32
    ratio_bit_count = bit_count - 1 - magnitude.bit_count
    ratio_shift = 23 + ratio_exponent_bits - ratio_bit_count
    return PairCodec(
        field,
        ("mu", "nu"),
        gradient_limit=magnitude.limit,
        bit_count=bit_count,
        infinity_norm=field.startswith("adamax"),
        magnitude=magnitude,
        ratio_bit_count=ratio_bit_count,
        ratio_shift=ratio_shift,
        max_ratio_bits=_TWO | u32(2**ratio_bit_count - 1 << ratio_shift),
    )


ADAM_8BIT = _define_codec("adam_8bit", MagnitudeCode(6, 3, 2.0**-34), 3)
ADAMAX_8BIT = _define_codec("adamax_8bit", MagnitudeCode(6, 3, 2.0**-34), 3)
ADAM_16BIT = _define_codec("adam_16bit", MagnitudeCode(7, 12, 2.0**-63), 3)
# Adamax's `nu` is at least `eps`, so its ratio needs a longer range to follow tiny gradients.
ADAMAX_16BIT = _define_codec("adamax_16bit", MagnitudeCode(7, 11, 2.0**-63), 5)
PAIR_CODECS = {x.field: x for x in (ADAM_8BIT, ADAMAX_8BIT, ADAM_16BIT, ADAMAX_16BIT)}
