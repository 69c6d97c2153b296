"""Schedules a rule that uses matrix products, a few matrices at a time.

One matrix is too little work for an accelerator or a mesh, and all of them need too much scratch
memory. A deep stack is therefore cut into slices, and separate matrices are joined into batches.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext import _xla
from optax_ext._engine.leaf_update import LeafResult, update_leaf
from optax_ext._engine.step import Leaf, Step
from optax_ext._utils import sharding, trees
from optax_ext._utils.dtypes import LOW_PRECISION, to_weak_type
from optax_ext._utils.matrix_axes import MatrixAxes
from optax_ext._xla import matrix_batches, stacks

_ELEMENTS_PER_ITERATION = 2**21  # Smaller layers share an iteration, to keep a device busy.
_MIN_BATCH_COUNT = 16  # Keeps scratch memory below a byte for each parameter of a large model.


class _SliceSpec(NamedTuple):
    """`axis` is split into equal groups, and each iteration takes `layer_count` from every group.

    There is one group for each device. If the stack is sharded along `axis`, no iteration then
    needs the layers of another device.
    """

    axis: int
    group_count: int
    iteration_count: int
    layer_count: int

    def _reshape_axis(self, x: Array, *lengths: int, replaced: int) -> Array:
        shape = (*x.shape[: self.axis], *lengths, *x.shape[self.axis + replaced :])
        return x.reshape(shape) if self.group_count > 1 else x

    def split_groups(self, x: Array) -> Array:
        length = x.shape[self.axis] // self.group_count
        return self._reshape_axis(x, self.group_count, length, replaced=1)

    def merge_groups(self, x: Array) -> Array:
        return self._reshape_axis(x, math.prod(x.shape[self.axis : self.axis + 2]), replaced=2)

    def read_layers(self, groups: Array, iteration: Array) -> Array:
        axis = self.axis + (self.group_count > 1)
        return self.merge_groups(stacks.read_layer(groups, axis, iteration, self.iteration_count))

    def write_layers(self, groups: Array, layers: Array, iteration: Array) -> Array:
        layers = stacks.bitcast_array(layers, groups.dtype)
        layers = sharding.match_sharding(layers, self.read_layers(groups, iteration))
        axis = self.axis + (self.group_count > 1)
        return stacks.write_layer(groups, self.split_groups(layers), axis, iteration)

    def compute_offsets(self, rank: int, iteration: Array) -> Array:
        """For each layer of an iteration, its index in the stack minus its index in the slice."""
        group_offsets = np.arange(self.group_count) * (self.iteration_count - 1) * self.layer_count
        other_axes = [axis for axis in range(rank) if axis != self.axis]
        offsets = np.expand_dims(np.repeat(group_offsets, self.layer_count), other_axes)
        return iteration * self.layer_count + offsets


def _choose_slices(step: Step, leaf: Leaf) -> _SliceSpec | None:
    shape, axes = leaf.gradient.shape, step.get_independent_axes(leaf.info)
    if not (axes and leaf.gradient.size):
        return None
    axis = max(axes, key=shape.__getitem__)
    group_count = 1
    for size in sharding.get_mesh_axes(leaf.gradient).values():
        group_count *= size if shape[axis] % (group_count * size) == 0 else 1
    length = shape[axis] // group_count
    devices_per_group = sharding.count_devices(leaf.gradient) // group_count
    max_size = _ELEMENTS_PER_ITERATION * step.backend.matrix_batch_scale
    limit = max(max_size * shape[axis] // leaf.gradient.size, devices_per_group)

    def estimate_cost(layer_count: int) -> tuple[int, int, int]:
        """The layers that one device updates, then the excess scratch memory, then the overhead."""
        iteration_count = length // layer_count
        work = iteration_count * math.ceil(layer_count / devices_per_group)
        return work, max(layer_count - limit, 0), iteration_count

    max_layer_count = min(length, max(limit, 2 * devices_per_group))
    divisors = [n for n in range(1, max_layer_count + 1) if length % n == 0]
    layer_count = min(divisors, key=estimate_cost)
    if layer_count == length:
        return None
    return _SliceSpec(axis, group_count, length // layer_count, layer_count)


def _choose_batches(step: Step, leaves: Sequence[Leaf]) -> list[list[int]]:
    """Partitions the indices of `leaves` into batches of whole matrices of one type."""
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        arrays, structure = jax.tree.flatten(leaf)
        is_matrix = leaf.gradient.size and not (leaf.offsets or leaf.info.layer_axes)
        groups[(structure, *map(jax.typeof, arrays)) if is_matrix else index].append(index)
    total_size = sum(leaf.gradient.size for leaf in leaves)
    max_scale = step.backend.matrix_batch_scale
    scale = min(max(total_size / _MIN_BATCH_COUNT / _ELEMENTS_PER_ITERATION, 1), max_scale)
    batches: list[list[int]] = []
    for indices in groups.values():
        leaf = leaves[indices[0]]
        device_count = sharding.count_devices(leaf.gradient)
        fitting_count = int(scale * _ELEMENTS_PER_ITERATION) // max(leaf.gradient.size, 1)
        max_length = max(fitting_count // device_count, 1) * device_count
        # Batches of equal length share their machine code.
        batch_count = math.ceil(len(indices) / max_length)
        length = math.ceil(len(indices) / batch_count / device_count) * device_count
        batches += map(list, itertools.batched(indices, length))
    return batches


def _map_leaves(step: Step, leaves: Sequence[Leaf]) -> list[LeafResult]:
    # A rule that selects code by back end then traces only this one.
    with _xla.use_backend(step.backend):
        return step.backend.map_leaves(update_leaf, trees.split_static_leaves(step), leaves)


def update_leaves(step: Step, leaves: Sequence[Leaf]) -> list[LeafResult]:
    """Updates each large stack in a loop, and separate matrices of one shape in batches."""
    if step.backend.matrix_batch_scale == 1 and sharding.is_on_one_device(leaves):
        pairs = [(leaf, _choose_slices(step, leaf)) for leaf in leaves]
        unsliced = iter(_map_leaves(step, [leaf for leaf, spec in pairs if spec is None]))
        return [_update_in_loop(step, x, spec) if spec else next(unsliced) for x, spec in pairs]
    batches, outputs = _choose_batches(step, leaves), list[LeafResult]()
    for indices in batches:
        members = [leaves[index] for index in indices]
        later = [x.stored for x in members], jnp.array(True)
        outputs[-1:], (states, is_ready) = matrix_batches.order_arrays(outputs[-1:], later)
        members = [dataclasses.replace(x, stored=y) for x, y in zip(members, states, strict=True)]
        outputs.append(_update_batch(step, members, is_ready))
    # The slices follow the barriers, so that XLA fuses them into the caller's additions.
    results: dict[int, LeafResult] = {}
    for indices, output in zip(batches, outputs, strict=True):
        members = [leaves[index] for index in indices]
        references = [LeafResult(x.gradient, x.stored, x.extension) for x in members]
        rows = matrix_batches.unstack_arrays(output, references) if indices[1:] else [output]
        results |= zip(indices, rows, strict=True)
    return [results[index] for index in range(len(leaves))]


def _update_batch(step: Step, members: list[Leaf], is_ready: Array) -> LeafResult:
    """Updates `members` as the layers of one stack. Each keeps its own rounding noise."""
    if len(members) == 1:
        spec = _choose_slices(step, members[0])
        return _update_in_loop(step, members[0], spec) if spec else _map_leaves(step, members)[0]
    batch = matrix_batches.stack_arrays(
        [dataclasses.replace(x, seed=None) for x in members], is_ready
    )
    info, rank = batch.info, batch.gradient.ndim
    matrix_axes = MatrixAxes(*(tuple(axis + 1 for axis in axes) for axes in info.matrix_axes))
    info = info._replace(shape=(1, *info.shape), layer_axes=(0,), matrix_axes=matrix_axes)
    batch = dataclasses.replace(batch, info=info)
    if members[0].seed is not None:
        # The noise follows from an element's flat index plus the seed, so a seed is an offset.
        shape = (-1, *[1] * (rank - 1))
        seeds = lax.optimization_barrier(jnp.array([x.seed for x in members]).reshape(shape))
        offsets = {0: -jnp.arange(len(members)).reshape(shape), rank - 1: seeds}
        batch = dataclasses.replace(batch, seed=np.uint32(0), offsets=offsets)
    return _map_leaves(step, [batch])[0]


def _update_in_loop(step: Step, leaf: Leaf, spec: _SliceSpec) -> LeafResult:
    """The loop carries the arrays that it replaces, and therefore runs in place."""
    returns_param = leaf.info.returns_param
    output = leaf.param if returns_param else jnp.zeros_like(leaf.gradient, leaf.info.update_dtype)
    assert output is not None
    arrays, structure = jax.tree.flatten(LeafResult(output, leaf.stored, leaf.extension))
    dtypes = [x.dtype for x in arrays]
    inputs = jax.tree.map(spec.split_groups, (leaf.gradient, None if returns_param else leaf.param))

    def update_slice(iteration: Array, carry: list[Array]) -> list[Array]:
        layers = [spec.read_layers(x, iteration) for x in carry]
        old: LeafResult = jax.tree.unflatten(structure, map(stacks.bitcast_array, layers, dtypes))
        gradient, param = jax.tree.map(lambda x: spec.read_layers(x, iteration), inputs)
        leaf_slice = dataclasses.replace(
            leaf,
            gradient=gradient,
            stored=old.stored,
            param=old.output if returns_param else param,
            extension=old.extension,
            offsets=leaf.offsets | {spec.axis: spec.compute_offsets(gradient.ndim, iteration)},
        )
        new = jax.tree.leaves(stacks.materialize_arrays(_map_leaves(step, [leaf_slice])))
        return [spec.write_layers(*pair, iteration) for pair in zip(carry, new, strict=True)]

    carry_dtypes = list(map(stacks.get_carry_dtype, dtypes))
    carry, _ = stacks.bitcast_stacks(arrays, carry_dtypes, (), largest_first=True)
    carry = lax.fori_loop(
        0, spec.iteration_count, update_slice, list(map(spec.split_groups, carry))
    )
    carry = list(map(spec.merge_groups, carry))
    result: LeafResult = jax.tree.unflatten(
        structure, stacks.bitcast_stacks(carry, dtypes, (), largest_first=False)[0]
    )
    if not returns_param and leaf.info.dtype in LOW_PRECISION and leaf.info.dtype != output.dtype:
        return result._replace(output=to_weak_type(result.output))
    return result
