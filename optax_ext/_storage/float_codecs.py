"""Codecs that store each element as a float of its own, with no scales."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._storage import rounding
from optax_ext._storage.codec import Codec
from optax_ext._storage.noise import Noise, Stream, u32
from optax_ext._storage.pair_codec import MagnitudeCode
from optax_ext._storage.rounding import QUIET_NAN, SIGN, from_bits, join_bits, to_bits
from optax_ext._utils import dtypes
from optax_ext._utils.arithmetic import clamp_magnitude, safe_sqrt, square_magnitude
from optax_ext._utils.trees import Arrays


@dataclasses.dataclass(frozen=True)
class FloatCodec(Codec):
    """An ordinary float: of the parameter's compute dtype, or of `dtype` if that is given."""

    signed: bool
    dtype: np.dtype | None = None

    def get_dtype(self, param_dtype: np.dtype) -> np.dtype:
        if self.dtype is None or dtypes.is_complex(param_dtype):
            return dtypes.get_compute_dtype(param_dtype, real=not self.signed)
        return self.dtype

    def decode_arrays(self, stored: Arrays, ratio_unit: Array | None) -> Arrays:
        return {self.names[0]: dtypes.upcast(stored[self.field])}

    def encode_arrays(
        self, arrays: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise
    ) -> Arrays:
        x, dtype = arrays[self.names[0]], stored[self.field].dtype
        if dtype not in dtypes.LOW_PRECISION:
            return {self.field: x.astype(dtype)}
        x = clamp_magnitude(x, self.gradient_limit).astype(np.float32)
        if self.is_stochastic:
            rounded = rounding.round_stochastically(x, dtype, noise.sample_weyl(Stream.MOMENT))
        else:
            rounded = rounding.round_to_nearest(x, dtype) if dtype == jnp.bfloat16 else x
        return {self.field: rounding.downcast_rounded(dtype, rounded, x)}


@dataclasses.dataclass(frozen=True)
class Float16BitCodec(Codec):
    """The top 16 bits of the float32, after the sign bit if the array is nonnegative."""

    signed: bool
    code_dtype = np.uint16

    def decode_arrays(self, stored: Arrays, ratio_unit: Array | None) -> Arrays:
        bits = stored[self.field].astype(u32) << u32(15 + self.signed)
        return {self.names[0]: from_bits(bits)}

    def encode_arrays(
        self, arrays: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise
    ) -> Arrays:
        bits, dropped_bits = to_bits(arrays[self.names[0]].astype(np.float32)), 15 + self.signed
        # Without the minimum, the noise could carry a NaN over into the sign bit.
        magnitude = lax.min(bits & ~SIGN, QUIET_NAN)
        samples = noise.sample_weyl(Stream.MOMENT) >> u32(32 - dropped_bits)
        code = (magnitude + samples) >> u32(dropped_bits)
        top_bit = (bits >> u32(16) if self.signed else code) & u32(0x8000)
        return {self.field: join_bits(top_bit, code & u32(0x7FFF), np.dtype(np.uint16))}


_ROOT_CODE = MagnitudeCode(exponent_bits=6, mantissa_bits=2, floor=2.0**-34)


@dataclasses.dataclass(frozen=True)
class Root8BitCodec(Codec):
    """The square root of a nonnegative array, with 6 exponent bits and 2 mantissa bits.

    Its relative error is bounded and it never decodes to zero, so a rule can divide by it.
    """

    gradient_limit: float = dataclasses.field(default=_ROOT_CODE.limit, kw_only=True)
    code_dtype = np.uint8

    def decode_arrays(self, stored: Arrays, ratio_unit: Array | None) -> Arrays:
        root = _ROOT_CODE.decode_bits(stored[self.field].astype(u32) << _ROOT_CODE.shift)
        return {self.names[0]: square_magnitude(root)}

    def encode_arrays(
        self, arrays: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise
    ) -> Arrays:
        x = jnp.minimum(arrays[self.names[0]], _ROOT_CODE.limit**2).astype(np.float32)
        code = _ROOT_CODE.encode_bits(safe_sqrt(x), noise) >> _ROOT_CODE.shift
        return {self.field: join_bits(code & u32(0xF0), code & u32(0x0F), np.dtype(np.uint8))}
