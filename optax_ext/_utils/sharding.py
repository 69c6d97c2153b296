"""Keeps arrays on the devices, and in the memory space, of the arrays that they derive from."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_ext._utils import trees
from optax_ext._utils.trees import Leaves, Tree


def _to_memory_space(x: Array, space: object) -> Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def to_device_memory(tree: Tree) -> Tree:
    """`tree` in the memory space of constants, because JAX does not mix two in one operation."""
    return jax.tree.map(lambda x: _to_memory_space(x, jax.memory.Space.Device), tree)


def match_memory_space(tree: Tree, reference: Tree) -> Tree:
    """`tree`, with each leaf in the memory space of the leaf of `reference` at the same path."""
    leaves = trees.flatten_by_path(tree)
    moved = {
        path: _to_memory_space(leaves[path], jax.typeof(x).memory_space)
        for path, x in trees.flatten_by_path(reference).items()
        if path in leaves and isinstance(x, Array)
    }
    return trees.replace_leaves(tree, moved)


def match_sharding[T: Array | None](x: T, reference: Array) -> T:
    """`x`, sharded like `reference` if that is on an Explicit mesh and has the same shape."""
    sharding = jax.typeof(reference).sharding
    if x is None or x.shape != reference.shape or jax.typeof(x).sharding.spec == sharding.spec:
        return x
    return x if sharding.mesh.empty else jax.sharding.reshard(x, sharding)


def get_mesh_axes(x: Array) -> dict[str, int]:
    """The size of each axis of the mesh of `x`, except those of an enclosing `shard_map`."""
    mesh = jax.typeof(x).sharding.mesh
    return {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}


def count_devices(x: Array) -> int:
    """The number of devices along the axes of `get_mesh_axes`."""
    return math.prod(get_mesh_axes(x).values())


def is_on_one_device(tree: Tree) -> bool:
    return all(jax.typeof(x).sharding.mesh.size <= 1 for x in jax.tree.leaves(tree))


@functools.partial(jax.jit, static_argnums=2)
def fill_like(x: Array, value: ArrayLike, dtype: DTypeLike) -> Array:
    """An array of `value` with the shape and the sharding of `x`."""
    # Under `jit` on an Auto mesh, an array inherits the sharding of `x` only if it is computed from
    # `x`, and only if XLA does not fold it into a constant before it propagates shardings.
    zeros = jnp.minimum((x != 0).astype(jnp.float32), 0)
    return zeros.astype(dtype) + jnp.asarray(value, dtype)


@functools.partial(jax.jit, keep_unused=True)
def copy_to_devices_of[T: Leaves | Array](arrays: T, reference: Tree) -> T:
    """`arrays`, replicated on the devices of `reference`."""
    return jax.tree.map(jnp.copy, arrays)


def colocate_scalars(tree: Tree, reference: Tree) -> Tree:
    """`tree` with its scalars on the devices of `reference`, where a checkpoint restores them."""
    scalars = {path: x for path, x in trees.flatten_by_path(tree).items() if x.ndim == 0}
    return trees.replace_leaves(tree, copy_to_devices_of(scalars, reference))
