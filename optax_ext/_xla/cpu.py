"""The back end for CPUs.

XLA emits one loop for each output, and stores any value that two loops share in a full-size
temporary. `docs/architecture.md` lists each workaround with what XLA emits without it.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_ext._utils import dtypes, sharding
from optax_ext._utils.trees import Tree
from optax_ext._xla import cpu_casts, cpu_reductions, cpu_rows
from optax_ext._xla.backend import Backend
from optax_ext._xla.batching import BatchLimits, map_in_batches, stack_leaves

_PACKED_BATCH_LIMITS = BatchLimits(6, 128, 2**14, 2**18)
_LOW_PRECISION_BATCH_LIMITS = BatchLimits(24, 128, 2**12, 2**18)
_NO_BATCHES = BatchLimits(0, 0, 0, 0)
_MAX_INLINE_PACKED_LEAVES = 1000  # Compiling this many takes about 4 GB of memory.
_MIN_FENCED_SIZE = 2**16
_MIN_RESHAPED_SIZE = 2**18


def _make_opaque_one() -> Array:
    """A 1 that XLA does not constant-fold."""
    return lax.optimization_barrier(np.uint32(1))


@jax.custom_jvp
def fence_arrays[T](tree: T) -> T:
    """`tree`, passed through a loop with no iterations: that copies nothing and ends any fusion."""
    if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(tree)):
        return tree  # On an Explicit mesh, the loop would gather the arrays.
    carry = _make_opaque_one() - 1, tree
    return lax.while_loop(lambda carry: carry[0] != 0, optax.tree.zeros_like, carry)[1]


fence_arrays.defjvps(lambda tangent, _, __: tangent)


class BranchSequence:
    """Runs functions one after another, each in a conditional branch that is always taken.

    XLA analyzes a branch separately, and fuses nothing into it or out of it. Each branch depends on
    the previous one, so all can use the same scratch memory.
    """

    _predicate: Array | None = None

    def run_branch[T](self, function: Callable[[], T]) -> T:
        predicate = _make_opaque_one() if self._predicate is None else self._predicate
        taken = jax.jit(lambda: (function(), _make_opaque_one()))  # One trace serves both branches.
        result, self._predicate = lax.cond(
            predicate == 1, taken, lambda: optax.tree.zeros_like(taken())
        )
        return result


@jax.jit
def _add_opaque(x: Array, increment: np.uint32) -> Array:
    """`x + increment`, as an input of the loops that use it.

    As a constant, a seed or an index would give each leaf machine code of its own. XLA duplicates
    an addition into each loop that uses it, but never a division.
    """
    return lax.div(x + increment, _make_opaque_one())


@jax.jit
def _get_batch_row(batch: Tree, index: Array) -> Tree:
    get_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
    return jax.tree.map(lambda x: cpu_casts.move_elements(get_row, x, index), batch)


def _is_packed(leaf: Tree) -> bool:
    return any(
        isinstance(x, Array) and x.ndim and x.dtype.kind in "iu" for x in jax.tree.leaves(leaf)
    )


def _get_batch_limits(leaf: Tree) -> BatchLimits:
    if _is_packed(leaf):
        return _PACKED_BATCH_LIMITS
    return _LOW_PRECISION_BATCH_LIMITS if dtypes.has_low_precision(leaf) else _NO_BATCHES


class CpuBackend(Backend):
    separate_passes = True

    def map_leaves[Step, Leaf, Result](
        self, update_leaf: Callable[[Step, Leaf], Result], step: Step, leaves: Sequence[Leaf]
    ) -> list[Result]:
        if any(x.dtype == np.uint32 for x in jax.tree.leaves(step)):
            # XLA would repeat the operations that compute the noise clocks in every loop.
            step = fence_arrays(step)
        branches, row_indices = BranchSequence(), [np.uint32(0)]

        def update_batch(members: list[Leaf]) -> list[Result]:
            stack = functools.partial(cpu_casts.move_elements, jnp.stack)
            update = jax.vmap(update_leaf, (None, 0))
            batch = branches.run_branch(lambda: update(step, stack_leaves(members, stack)))
            while len(row_indices) < len(members):
                row_indices.append(_add_opaque(row_indices[-1], np.uint32(1)))
            return [_get_batch_row(batch, index) for index in row_indices[: len(members)]]

        results = map_in_batches(update_batch, leaves, _get_batch_limits) if leaves[1:] else {}
        last_seed, opaque_seed, inline_count = 0, np.uint32(0), 0
        for index, leaf in enumerate(leaves):
            if index in results:
                continue
            arrays, structure = jax.tree.flatten(leaf)
            for position, seed in enumerate(arrays):
                if isinstance(seed, np.generic):
                    increment, last_seed = np.uint32((int(seed) - last_seed) % 2**32), int(seed)
                    arrays[position] = opaque_seed = _add_opaque(opaque_seed, increment)
            update = functools.partial(update_leaf, step, jax.tree.unflatten(structure, arrays))
            inline_count += _is_packed(leaf)
            is_inline = inline_count <= _MAX_INLINE_PACKED_LEAVES
            results[index] = update() if is_inline else branches.run_branch(update)
        return [results[index] for index in range(len(leaves))]

    def begin_pass[Old, Inputs](
        self, old: Old, inputs: Inputs, is_elementwise: bool
    ) -> tuple[Old, Inputs, Callable[[Old], Old]]:
        largest = max(jax.tree.leaves(old), key=jnp.size)
        # The loops of plain float32 are limited by memory even when they are not vectorized.
        if (
            is_elementwise
            and largest.size >= _MIN_RESHAPED_SIZE
            and (_is_packed((old, inputs)) or dtypes.has_low_precision(inputs))
            and sharding.is_on_one_device((old, inputs))
            and cpu_rows.has_short_rows(largest.shape)
        ):
            return cpu_rows.reshape_to_long_rows(old, inputs, fence_arrays)
        # XLA would recompute these in each loop that reads them, and so have to copy the old ones.
        is_fenced = largest.size >= _MIN_FENCED_SIZE
        is_fenced &= not is_elementwise or dtypes.has_low_precision(old)
        return (
            old,
            inputs,
            functools.partial(jax.tree.map, fence_arrays) if is_fenced else lambda new: new,
        )

    fence_arrays = staticmethod(fence_arrays)

    def make_reduction_runner(self) -> Callable[..., Tree]:
        return cpu_reductions.CpuRecomputer(fence_arrays).run_function

    def prevent_sharing[T](self, tree: T) -> T:
        # XLA removes barriers after it has merged common subexpressions, and before it fuses.
        # With two operands, this one is not merged with that of a reduction.
        return jax.tree.map(lambda x: lax.optimization_barrier((x, x))[0] if x.ndim else x, tree)

    def compute_norm(self, arrays: Sequence[Array], scale: Array) -> Array:
        return cpu_reductions.compute_norm(arrays, scale)

    def add_updates(self, params: Sequence[Array], updates: Sequence[Array]) -> list[Array]:
        return list(map(cpu_casts.add_update, params, updates))

    def cast_arrays(self, arrays: Sequence[Array], to: Sequence[np.dtype]) -> list[Array]:
        return list(map(cpu_casts.cast_array, arrays, to))
