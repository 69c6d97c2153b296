"""The back end for GPUs, where each leaf is one kernel.

With packed moments that kernel's arithmetic takes about as long as its memory traffic, so this
module removes instructions. `make gpu-report` counts them.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from optax_ext._utils import sharding
from optax_ext._utils.arithmetic import Instructions
from optax_ext._utils.trees import Tree
from optax_ext._xla import gpu_maps
from optax_ext._xla.backend import Backend
from optax_ext._xla.batching import BatchLimits, map_in_batches, stack_leaves
from optax_ext._xla.recomputation import Recomputer, Scope, StoredValue, bind_equation

_BATCH_LIMITS = BatchLimits(min_leaves=4, max_leaves=64, max_leaf_size=2**17, max_size=2**22)
_ROW_GROUP_SIZE = 64
_SLICE_COUNT = 8
_MIN_SPLIT_SIZE = 2**21  # A smaller matrix is still in the L2 cache when it is read again.


def _divide_by_positive(x: Array, divisor: Array) -> Array:
    # A division takes eight instructions, of which six handle divisors near the ends of the range.
    reciprocal_root = lax.rsqrt(divisor)
    return x * reciprocal_root * reciprocal_root


def _call_with_maps(traced: jax.stages.Traced, *args: Tree) -> Tree:
    """Calls `traced` on `args`. On a platform other than CUDA, this is an ordinary call."""
    results = _bind_call(*jax.tree.leaves(args), call_jaxpr=traced.jaxpr)
    return jax.tree.unflatten(traced.out_tree, results)


# With `jit`, the leaves of one type are lowered once.
_bind_call = jax.jit(gpu_maps.call_p.bind, static_argnames="call_jaxpr")


def _load_distinct_array(scope_index: int, value: StoredValue) -> Array:
    """The array, after an identity operation that XLA cannot remove or merge with another scope's.

    A barrier would force XLA to store an array that it can compute cheaply, as after clipping.
    """
    x = value.array
    one = (lax.optimization_barrier(np.int32(scope_index + 1)) - scope_index).astype(x.dtype)
    return x * one


class _GpuRecomputer(Recomputer):
    """Reductions along the same axes share a scope, so that XLA can run them as one kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._output_scope = Scope(lambda value: value.array)
        self._reduction_scopes: dict[tuple[int, ...], Scope] = {}
        self._partial_maxima: dict[tuple[object, tuple[int, ...]], Array] = {}

    def get_scope(self) -> Scope:
        return self._output_scope

    def reduce_value(self, equation: JaxprEqn, operand: Tree) -> Array:
        axes, is_sum = equation.params["axes"], equation.primitive.name == "reduce_sum"
        if not is_sum and (operand, axes) in self._partial_maxima:
            return self._partial_maxima[operand, axes].max(axes)
        load_array = functools.partial(_load_distinct_array, len(self._reduction_scopes))
        x = self._reduction_scopes.setdefault(axes, Scope(load_array)).evaluate_value(operand)
        axis, last = max(axes), x.ndim - 1
        # However the rows are sharded, a group lies on one device.
        local_length = x.shape[axis] // math.gcd(x.shape[axis], sharding.count_devices(x))
        if axis < last and (group_size := math.gcd(local_length, _ROW_GROUP_SIZE)) >= 16:
            # XLA runs a reduction over all rows with too few threads to fuse its operand into it.
            groups = x.reshape(*x.shape[:axis], -1, group_size, *x.shape[axis + 1 :])
            x = lax.optimization_barrier((jnp.sum if is_sum else jnp.max)(groups, axis + 1))
        is_divisible = x.size >= _MIN_SPLIT_SIZE and last > 0 and x.shape[-2] % _SLICE_COUNT == 0
        if not is_sum and axes == (last,) and is_divisible and sharding.is_on_one_device(x):
            # XLA cannot fuse a reduction of rows with one of columns. It can fuse the elementwise
            # maximum of a few slices, which leaves the second reduction little to read.
            slices = jnp.split(x, _SLICE_COUNT, axis=-2)
            maxima = [part.max(-1) for part in slices]
            self._partial_maxima[operand, (last - 1,)] = lax.optimization_barrier(
                functools.reduce(jnp.maximum, slices)
            )
            return jnp.concatenate(maxima, axis=-1)
        return bind_equation(equation, [x])[0]


class GpuBackend(Backend):
    matrix_batch_scale = 16
    packed_instructions = Instructions(
        # A rule's root of `nu` and a codec's division by that root share one `rsqrt`.
        sqrt=lambda x: x * lax.rsqrt(x + jnp.finfo(x.dtype).tiny),
        divide_by_positive=_divide_by_positive,
        divide_by_root=lambda x, square: x * lax.rsqrt(square + jnp.finfo(x.dtype).tiny),
        has_fast_downcast=True,
        has_flat_kernels=True,
        has_multi_output_kernels=True,
    )

    def map_leaves[Step, Leaf, Result](
        self, update_leaf: Callable[[Step, Leaf], Result], step: Step, leaves: Sequence[Leaf]
    ) -> list[Result]:
        update_leaves = jax.jit(jax.vmap(update_leaf, (None, 0)))

        def update_batch(members: list[Leaf]) -> list[Result]:
            # Without the fences, XLA would repeat the update in the kernel of every slice.
            batch = self.fence_arrays(stack_leaves(members))
            results = _call_with_maps(update_leaves.trace(step, batch), step, batch)
            results = self.fence_arrays(results)
            arrays, structure = jax.tree.flatten(results)
            rows = zip(*map(jnp.unstack, arrays), strict=True)
            return [jax.tree.unflatten(structure, row) for row in rows]

        def hide_integer(x: Tree) -> Tree:
            return lax.optimization_barrier(x) if x.dtype == np.uint32 and not x.ndim else x

        # XLA would repeat the operations that compute the noise clocks in every kernel. And with
        # its seed as a constant, each leaf would need a kernel of its own to be compiled.
        step = jax.tree.map(hide_integer, step)
        results = (
            map_in_batches(update_batch, leaves, lambda _: _BATCH_LIMITS) if leaves[1:] else {}
        )
        for index, leaf in enumerate(leaves):
            if index not in results:
                args = step, jax.tree.map(hide_integer, leaf)
                results[index] = _call_with_maps(update_leaf.trace(*args), *args)  # type: ignore[attr-defined]
        return [results[index] for index in range(len(leaves))]

    def begin_pass[Old, Inputs](
        self, old: Old, inputs: Inputs, is_elementwise: bool
    ) -> tuple[Old, Inputs, Callable[[Old], Old]]:
        # A copy is lowered to nothing, but it ends a map. Later passes then read the new arrays.
        return old, inputs, functools.partial(jax.tree.map, jnp.copy)

    def make_reduction_runner(self) -> Callable[..., Tree]:
        return _GpuRecomputer().run_function

    def fence_arrays[T](self, tree: T) -> T:
        return jax.tree.map(lax.optimization_barrier, tree)
