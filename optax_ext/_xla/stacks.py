"""Reading and overwriting one layer of a stack inside a loop, without copying the stack.

On a CPU, XLA has no slices of floats of fewer than 32 bits. It would upcast the whole stack to
read a layer, and again to write one. Such stacks are therefore sliced as integers, their bits.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from optax_ext._utils import sharding
from optax_ext._xla.cpu import BranchSequence


def get_carry_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which a loop carries a stack of `dtype`."""
    is_small_float = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (8, 16)
    return np.dtype(f"uint{jnp.finfo(dtype).bits}") if is_small_float else dtype


def bitcast_array(x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def read_layer(stack: Array, axis: int, index: Array, length: int) -> Array:
    """Layer `index` of the `length` that lie along `axis`."""
    size, bits = stack.shape[axis] // length, get_carry_dtype(stack.dtype)

    def slice_layer(stack: Array, index: Array) -> Array:
        start = index * size
        return lax.dynamic_slice_in_dim(stack, start, size, axis, allow_negative_indices=False)

    def slice_bits(stack: Array, index: Array) -> Array:
        # Without the barrier, XLA would move the view out of the loop, where it is a copy.
        stack, index = lax.optimization_barrier((stack, index))
        return bitcast_array(slice_layer(bitcast_array(stack, bits), index), stack.dtype)

    if bits == stack.dtype:
        return slice_layer(stack, index)
    return lax.platform_dependent(stack, index, cpu=slice_bits, default=slice_layer)


def match_layout(layer: Array, stack: Array) -> Array:
    """`layer`, in the row-major layout that `stack` has outside the loop.

    On a GPU, XLA would transpose the whole stack to suit an operation on a layer, such as Muon's.
    On a mesh the constraint costs more than that, because XLA gathers whatever it constrains.
    """
    if not sharding.is_on_one_device((layer, stack)):
        return layer
    layout = Layout(major_to_minor=tuple(range(layer.ndim)))
    return lax.platform_dependent(
        layer, cuda=lambda x: with_layout_constraint(x, layout), default=lambda x: x
    )


def write_layer(stack: Array, layer: Array, axis: int, index: Array) -> Array:
    start, layer = index * layer.shape[axis], match_layout(layer, stack)
    return lax.dynamic_update_slice_in_dim(stack, layer, start, axis, allow_negative_indices=False)


def force_rounding(layer: Array) -> Array:
    """`layer`, with no more precision than it would have had in a stack.

    XLA may skip a cast to a low-precision float that is followed by a cast back.
    """
    return layer if get_carry_dtype(layer.dtype) == layer.dtype else lax.optimization_barrier(layer)


def materialize_arrays[T](tree: T) -> T:
    """`tree`, with all its arrays written out before anything that uses one of them starts.

    XLA overwrites a stack in place only if nothing can still read the old one. It would fuse
    reads of the old stack into later operations, and then have to copy it. On a CPU it drops
    barriers before it fuses, but cannot fuse across a branch.
    """
    return lax.platform_dependent(
        tree, cpu=lambda tree: BranchSequence().run_branch(lambda: tree), default=apply_barriers
    )


def apply_barriers[T](tree: T) -> T:
    # Inside `shard_map`, one barrier would make all its arrays vary over the same mesh axes.
    arrays, structure = jax.tree.flatten(tree)
    kinds = [jax.typeof(x).manual_axis_type for x in arrays]
    barred: dict[int, Array] = {}
    for kind in dict.fromkeys(kinds):
        barred |= lax.optimization_barrier({i: x for i, x in enumerate(arrays) if kinds[i] == kind})
    return jax.tree.unflatten(structure, [barred[i] for i in range(len(arrays))])


def bitcast_stacks[T](
    stacks: Sequence[Array], dtypes: Sequence[np.dtype], after: T, *, largest_first: bool
) -> tuple[list[Array], T]:
    """Views of whole `stacks`, taken once `after` has been computed; and `after`.

    A view costs nothing on a GPU. On a CPU it is a copy, so there they are taken one at a time.
    Going in, the largest is first, and each of the others fits in the buffer that the one before
    has left. Coming back, the order is the reverse. Only the largest needs scratch space.
    """
    order = [index for index, stack in enumerate(stacks) if stack.dtype != dtypes[index]]
    order.sort(key=lambda index: -stacks[index].size * stacks[index].dtype.itemsize)

    def bitcast_all(stacks: list[Array], after: T) -> tuple[list[Array], T]:
        return list(map(bitcast_array, stacks, dtypes)), after

    def bitcast_sequentially(stacks: list[Array], after: T) -> tuple[list[Array], T]:
        branches, views = BranchSequence(), list(stacks)
        ready = branches.run_branch(lambda: after)
        for index in order if largest_first else reversed(order):
            views[index] = branches.run_branch(
                functools.partial(bitcast_array, stacks[index], dtypes[index])
            )
        return views, ready

    if not order:
        return list(stacks), after
    return lax.platform_dependent(
        list(stacks), after, cpu=bitcast_sequentially, default=bitcast_all
    )
