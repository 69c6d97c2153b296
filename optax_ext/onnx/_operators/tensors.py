"""The values that operators work on, and the choice between NumPy and JAX.

Under `jax.jit` every `jax.numpy` call gives a tracer, even on constants, and a tracer cannot be
the shape of a Reshape. So constants, shapes and values computed only from them are NumPy
arrays, and an operator that can take part in shape arithmetic is written for both libraries.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

Tensor = jax.Array | np.ndarray
# An attribute in early opsets and an input in later ones; either way it is known when tracing.
Static = Sequence[int] | Tensor
Operator = Callable[..., Tensor | Sequence[Tensor]]

# A NumPy result is copied into the compiled program, so XLA computes the larger ones itself.
MAX_FOLDED_SIZE = 2**16


def get_namespace(*operands: Tensor | None, size: int = 0) -> ModuleType:
    """Returns NumPy if all `operands` are constants and the output `size` is small, else JAX."""
    traced = any(isinstance(operand, jax.Array) for operand in operands)
    return jnp if traced or size > MAX_FOLDED_SIZE else np


def get_broadcast_namespace(*operands: Tensor) -> ModuleType:
    if get_namespace(*operands) is jnp:
        return jnp
    return get_namespace(size=math.prod(np.broadcast_shapes(*(x.shape for x in operands))))


def to_int_tuple(values: Static) -> tuple[int, ...]:
    return tuple(np.asarray(values).reshape(-1).tolist())


def to_int(value: Tensor | int) -> int:
    return int(np.asarray(value).item())


def is_float(x: Tensor) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def reshape_per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape((-1,) + (1,) * (like.ndim - 2))


def promote_to_float32(x: Tensor) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))


def get_dtype_limits(dtype: np.dtype) -> tuple[float, float]:
    """Returns the minimum and the maximum of `dtype`."""
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf, np.inf
    return (False, True) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def make_axis_index(
    axis: int, index: slice | int | Tensor, rank: int
) -> tuple[slice | int | Tensor, ...]:
    """Returns the subscript that applies `index` to one axis."""
    return (*[slice(None)] * np.lib.array_utils.normalize_axis_index(axis, rank), index)
