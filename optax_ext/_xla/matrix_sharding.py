"""Applies a function to every matrix of a leaf, with each matrix whole on one device."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

from optax_ext._utils.matrix_axes import MatrixAxes
from optax_ext._utils.sharding import count_devices, get_mesh_axes

Function = Callable[[Array], Array]


def _map_local_matrices(function: Function, matrix_axes: MatrixAxes, x: Array) -> Array:
    # The sides are ordered as in memory where possible, because a transpose could be a copy.
    first, second = sorted(matrix_axes)
    order = matrix_axes.get_batch_axes(x.ndim) + first + second
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in (first, second)]
    keeps_order = first == matrix_axes.rows or shape[0] != shape[1]
    apply = function if keeps_order else lambda matrix: function(matrix.T).T
    transposed = x.transpose(order)
    if x.size == math.prod(shape):
        result = apply(transposed.reshape(shape))
    else:
        result = jax.vmap(apply)(transposed.reshape(-1, *shape))
    return result.reshape(transposed.shape).transpose(np.argsort(order))


def _assign_mesh_axes(x: Array, matrix_axes: MatrixAxes) -> list[dict[str, int]]:
    """The mesh axes that divide each axis of `x`. Along any other, the work is replicated."""
    counts = {axis: x.shape[axis] for axis in matrix_axes.get_batch_axes(x.ndim)}
    assignment: list[dict[str, int]] = [{} for _ in x.shape]
    for name, size in get_mesh_axes(x).items():
        axis = next((axis for axis, count in counts.items() if count % size == 0), None)
        if axis is not None:
            counts[axis] //= size
            assignment[axis][name] = size
    return assignment


def _reverse_last_axis(x: Array) -> Array:
    """This is applied on both sides of each resharding, so that only `x` is resharded.

    The compiler propagates shardings across a reversal only after it has done so across
    elementwise operations. Those operations therefore keep the sharding of the parameter.
    """
    return jnp.flip(x, -1)


def _map_sharded_matrices(function: Function, matrix_axes: MatrixAxes, x: Array) -> Array:
    assignment = _assign_mesh_axes(x, matrix_axes)
    local_shape = [n // math.prod(y.values()) for n, y in zip(x.shape, assignment, strict=True)]
    factors: list[tuple[str | None, int]] = []
    for axis, length in enumerate(local_shape):
        # XLA gathers the whole array unless each mesh axis moves between two axes of its own.
        factors += assignment[axis].items()
        is_matrix_axis = axis in matrix_axes.rows + matrix_axes.columns
        for size in get_mesh_axes(x).values() if is_matrix_axis else ():
            if length % size == 0:
                factors, length = [*factors, (None, size)], length // size
        factors.append((None, length))
    names, shape = zip(*factors, strict=True)

    def map_block(block: Array) -> Array:
        matrices = _reverse_last_axis(block).reshape(local_shape)
        result = _map_local_matrices(function, matrix_axes, matrices)
        return _reverse_last_axis(result.reshape(block.shape))

    spec, mesh = PartitionSpec(*names), jax.typeof(x).sharding.mesh
    mapped = jax.shard_map(
        map_block, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={*get_mesh_axes(x)}
    )
    return _reverse_last_axis(mapped(_reverse_last_axis(x.reshape(shape)))).reshape(x.shape)


def _map_padded_matrices(function: Function, matrix_axes: MatrixAxes, x: Array) -> Array:
    """Appends zero matrices if the devices cannot otherwise divide the batch among them."""
    shard_counts = [math.prod(sizes.values()) for sizes in _assign_mesh_axes(x, matrix_axes)]
    replica_count = count_devices(x) // math.prod(shard_counts)
    local_counts = {i: x.shape[i] // shard_counts[i] for i in matrix_axes.get_batch_axes(x.ndim)}
    if replica_count == 1 or max(local_counts.values(), default=1) == 1:
        return _map_sharded_matrices(function, matrix_axes, x)
    axis = max(local_counts, key=local_counts.__getitem__)
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, -x.shape[axis] % (shard_counts[axis] * replica_count)
    result = _map_sharded_matrices(function, matrix_axes, jnp.pad(x, padding))
    return lax.slice_in_dim(result, 0, x.shape[axis], axis=axis)


def map_matrices(function: Function, x: Array, matrix_axes: MatrixAxes) -> Array:
    """`function` of each matrix in `x`. On a mesh, `x` and the result are each resharded once.

    `function` must commute with transposition, except that of a square matrix.
    """
    sharding = jax.typeof(x).sharding
    if x.size == 0:
        return x
    if count_devices(x) == 1 and not any(sharding.spec):
        return _map_local_matrices(function, matrix_axes, x)
    map_on_mesh = functools.partial(_map_padded_matrices, function, matrix_axes)
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return map_on_mesh(x)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        axes = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(map_on_mesh, axes=axes, out_sharding=sharding.spec)(x)
