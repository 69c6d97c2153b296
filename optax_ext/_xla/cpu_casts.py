"""Casts and moves bfloat16 with integer operations on a CPU.

XLA's own cast to bfloat16 halves the vector width of its loop, and is stored in a temporary if two
loops read it. XLA also slices, stacks and reshapes bfloat16 by converting it to float32.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._storage import rounding
from optax_ext._utils import dtypes
from optax_ext._utils.trees import Tree

_MIN_INTEGER_CAST_SIZE = 2**13  # For smaller arrays, the faster cast is not worth compiling.


def cast_array(x: Array, dtype: np.dtype) -> Array:
    """`x.astype(dtype)`, bit for bit."""
    if x.dtype == jnp.float32 and dtype == jnp.bfloat16:
        return rounding.downcast_rounded(dtype, rounding.round_to_nearest(x, dtype), x)
    # XLA would merge two equal upcasts, and store their result.
    is_upcast = x.dtype in dtypes.LOW_PRECISION and x.ndim
    return (lax.optimization_barrier(x) if is_upcast else x).astype(dtype)


@jax.jit
def add_update(param: Array, update: Array) -> Array:
    dtype = dtypes.promote_dtypes(param.dtype, update.dtype)
    dtype = np.dtype(np.float32) if dtype in dtypes.LOW_PRECISION else dtype
    total = param.astype(dtype) + update.astype(dtype)
    is_large = param.size >= _MIN_INTEGER_CAST_SIZE
    return cast_array(total, param.dtype) if is_large else total.astype(param.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _move_bits(move: Callable[..., Array], arrays: Tree, *indices: Array) -> Array:
    return move(jax.tree.map(lambda x: x.view(np.uint16), arrays), *indices).view(jnp.bfloat16)


@_move_bits.defjvp
def _differentiate_move(
    move: Callable[..., Array], primals: tuple[Tree, ...], tangents: tuple[Tree, ...]
) -> tuple[Array, Array]:
    return _move_bits(move, *primals), move(tangents[0], *primals[1:])


def move_elements(move: Callable[..., Array], arrays: Tree, *indices: Array) -> Array:
    """`move(arrays, *indices)`, where `move` is a slice, a stack or a reshape."""
    if jax.tree.leaves(arrays)[0].dtype == jnp.bfloat16:
        return _move_bits(move, arrays, *indices)
    return move(arrays, *indices)
