"""Weight formats: how a float32 step is applied to a bfloat16 or float16 parameter."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._storage import noise, rounding
from optax_ext._storage.noise import Noise, Stream, u32
from optax_ext._utils import dtypes, sharding
from optax_ext._utils.trees import Tree

WeightsName = Literal["master", "stochastic", "residual"]
"""The values of `weights`: how a step is applied to a bfloat16 or float16 parameter."""

COUNTER_FIELD = "dither_count"
"""The field that counts the steps of a format with rounding noise."""


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """The base format, which leaves a step unrounded, for the `scale_by_*` transformations.

    Attributes:
        name: The value of the `weights` argument.
        fields: Its fields in the state. They are None unless some parameter has low precision.
        extension_field: The field, if any, with an array for each parameter that extends its
            precision. Parameters of other dtypes have a placeholder there.
        extension_dtype: The dtype of those arrays.
    """

    name: str
    fields: tuple[str, ...]
    extension_field: str | None = None
    extension_dtype: np.dtype = dtypes.PLACEHOLDER

    def init_fields(self, params: Tree) -> dict[str, Tree]:
        """The fields before the first step, for `params` with a low-precision leaf."""
        fields = dict.fromkeys(self.fields, jnp.ones((), bool))  # A flag that `params` is required.
        if self.extension_field:
            fields[self.extension_field] = jax.tree.map(self._init_extension, params)
        if COUNTER_FIELD in fields:
            fields[COUNTER_FIELD] = _compute_first_count(params)
        return fields

    def has_fields(self, state: Tree) -> bool:
        """Whether `state` was made for parameters with a low-precision leaf."""
        return getattr(state, self.fields[0]) is not None

    def _init_extension(self, param: Array) -> Array:
        if param.dtype not in dtypes.LOW_PRECISION:
            return sharding.fill_like(param, 0, dtypes.PLACEHOLDER)
        return self.make_extension(param, dtypes.upcast(param))

    def make_extension(self, param: Array, weight: Array) -> Array:
        """The extension with which `param` decodes to the float32 `weight`, as nearly as it can."""
        raise NotImplementedError

    def decode_weight(self, param: Array, extension: Array | None) -> Array:
        """The weight in float32 or wider."""
        return dtypes.upcast(param)

    def encode_weight(
        self, target: Array, dtype: np.dtype, noise: Noise
    ) -> tuple[Array, Array | None]:
        """The value of `dtype` that represents `target`, as float32, and the new extension."""
        return target, None


class _MasterFormat(WeightFormat):
    """A float32 copy takes the step, and the parameter is its nearest value.

    Micikevicius et al., "Mixed Precision Training", 2018.
    """

    def make_extension(self, param: Array, weight: Array) -> Array:
        return weight

    def decode_weight(self, param: Array, extension: Array | None) -> Array:
        weight = dtypes.upcast(param)
        if extension is None:
            return weight
        # A parameter that the user has edited overrides its master copy.
        return jnp.where(rounding.is_nearest(weight, extension, param.dtype), extension, weight)

    def encode_weight(self, target: Array, dtype: np.dtype, noise: Noise) -> tuple[Array, Array]:
        return rounding.round_to_nearest(target, dtype), target


class _StochasticFormat(WeightFormat):
    """The new weight is rounded up or down without bias.

    Zamirai et al., "Revisiting BFloat16 Training", 2020.
    """

    def encode_weight(self, target: Array, dtype: np.dtype, noise: Noise) -> tuple[Array, None]:
        return rounding.round_stochastically(target, dtype, noise.sample_weyl(Stream.WEIGHT)), None


class _ResidualFormat(WeightFormat):
    """The parameter is a nearest value. An `int8` holds the next 8 bits, rounded stochastically.

    All of this is integer arithmetic on ordinals, so a step of zero changes no bit.
    """

    def make_extension(self, param: Array, weight: Array) -> Array:
        shift, weight = _get_residual_shift(param.dtype), weight.astype(np.float32)
        offset = _to_ordinal(weight, param.dtype) - _to_ordinal(dtypes.upcast(param), param.dtype)
        code = (offset + (1 << shift - 1)) >> shift
        # As with a master copy, a parameter that is not a nearest value of `weight` overrides it.
        return jnp.where(abs(code) <= 128, jnp.minimum(code, 127), 0).astype(np.int8)

    def decode_weight(self, param: Array, extension: Array | None) -> Array:
        weight = dtypes.upcast(param)
        if extension is None:
            return weight
        offset = extension.astype(np.int32) << _get_residual_shift(param.dtype)
        decoded = _from_ordinal(_to_ordinal(weight, param.dtype) + offset, param.dtype)
        # The ordinal may wrap around if the user has set the parameter to zero or infinity.
        residual = lax.stop_gradient(decoded - weight)
        return weight + jnp.where(abs(residual) < np.inf, residual, 0)

    def encode_weight(self, target: Array, dtype: np.dtype, noise: Noise) -> tuple[Array, Array]:
        shift = _get_residual_shift(dtype)
        samples = noise.sample_weyl(Stream.WEIGHT) >> u32(32 - shift)
        ordinal = _to_ordinal(target, dtype) + samples.astype(np.int32)
        nearest = _from_ordinal(ordinal + (128 << shift) & -(256 << shift), dtype)
        return nearest, (ordinal >> shift).astype(np.int8)


def _get_residual_shift(dtype: np.dtype) -> int:
    """The number of mantissa bits that float32 has beyond those of `dtype` and a residual."""
    return 23 - jnp.finfo(dtype).nmant - 8


_FLOAT16_EXPONENT_OFFSET = 112 << 23
_FLOAT16_SUBNORMAL_SCALE = 2.0**37


def _to_ordinal(x: Array, dtype: np.dtype) -> Array:
    """The float32 `x` as an `int32` in which the values of `dtype` are evenly spaced."""
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(x, np.int32)
    subnormal = jnp.rint(abs(x) * _FLOAT16_SUBNORMAL_SCALE).astype(np.int32)
    normal = lax.bitcast_convert_type(abs(x), np.int32) - _FLOAT16_EXPONENT_OFFSET
    magnitude = jnp.where(normal < 2**23, subnormal, normal)
    return jnp.where(x < 0, -magnitude, magnitude)


def _from_ordinal(ordinal: Array, dtype: np.dtype) -> Array:
    if dtype == jnp.bfloat16:
        return rounding.from_bits(ordinal)
    subnormal = ordinal.astype(np.float32) * (1 / _FLOAT16_SUBNORMAL_SCALE)
    normal = rounding.from_bits(abs(ordinal) + _FLOAT16_EXPONENT_OFFSET)
    return jnp.where(abs(ordinal) < 2**23, subnormal, jnp.where(ordinal < 0, -normal, normal))


@jax.jit
def _add_checksum(checksum: Array, param: Array) -> Array:
    # On a CPU, XLA would store the operand of a reduction that has only one.
    bits, axes = lax.bitcast_convert_type(param, np.uint16).astype(u32), tuple(range(param.ndim))
    total, parity = lax.reduce(
        (bits, bits), (u32(0), u32(0)), lambda a, b: (a[0] + b[0], a[1] ^ b[1]), axes
    )
    total ^= parity << u32(16)
    # Inside `shard_map`, every device must get the same count.
    varying_axes = tuple(sorted(jax.typeof(total).manual_axis_type.varying))
    return noise.hash_integer(checksum + (lax.psum(total, varying_axes) if varying_axes else total))


def _compute_first_count(params: Tree) -> Array:
    """A checksum, so that a run that calls `init` repeatedly does not repeat its noise."""
    checksum = jnp.zeros((), u32)
    for param in jax.tree.leaves(sharding.to_device_memory(params)):
        if param.dtype in dtypes.LOW_PRECISION:
            checksum = _add_checksum(checksum, param)
    return checksum << u32(noise.WEIGHT_SHUFFLE_BITS)


UNROUNDED = WeightFormat("direction", ("narrow",))
MASTER = _MasterFormat("master", ("master",), "master", np.dtype(np.float32))
STOCHASTIC = _StochasticFormat("stochastic", (COUNTER_FIELD,))
RESIDUAL = _ResidualFormat("residual", ("residual", COUNTER_FIELD), "residual", np.dtype(np.int8))
WEIGHT_FORMATS: dict[str, WeightFormat] = {x.name: x for x in (MASTER, STOCHASTIC, RESIDUAL)}
