"""Joins separate leaves into a batch and splits it again, one batch after another."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_ext._utils import sharding
from optax_ext._xla import stacks


def order_arrays[Earlier, Later](earlier: Earlier, later: Later) -> tuple[Earlier, Later]:
    """Both trees, such that `earlier` is computed before anything that uses `later` starts.

    On a GPU, XLA would interleave the batches, each with scratch memory of its own.
    """
    return stacks.apply_barriers((earlier, later))


def _has_auto_mesh(x: Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.auto_axes) and not sharding.is_on_one_device(x)


def _store_batch(x: Array) -> Array:
    """`x` in memory, with its batch axis unsharded.

    Without the barrier, XLA would repeat a concatenation in every kernel that reads it, and the
    update in the kernel of every slice. It would fetch each slice of a sharded axis separately.
    """
    mesh = jax.typeof(x).sharding.mesh
    if _has_auto_mesh(x) and not mesh.explicit_axes:
        spec = PartitionSpec(None, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
    return lax.optimization_barrier(x)


def stack_arrays[T](members: Sequence[T], is_ready: Array) -> T:
    """One tree whose arrays have a leading batch axis. The true `is_ready` delays the copies."""
    return jax.tree.map(lambda *xs: _store_batch(jnp.where(is_ready, jnp.stack(xs), 0)), *members)


def _inherit_sharding(x: Array, reference: Array) -> Array:
    """`x`, sharded like `reference` on an Auto mesh, and not like the rest of its batch."""
    if not _has_auto_mesh(reference):
        return x
    # Shardings propagate through elementwise operations first.
    is_never_true = sharding.match_sharding(sharding.fill_like(reference, 0, jnp.int8) != 0, x)
    return jnp.where(is_never_true, lax.full_like(x, 0), x)


def unstack_arrays[T](batch: T, references: Sequence[T]) -> list[T]:
    """The members of `batch`, each sharded like the same array in one of `references`."""
    batch = jax.tree.map(_store_batch, batch)
    # With a constant index, each member would need a kernel of its own to be compiled.
    indices = lax.optimization_barrier(list(np.arange(len(references), dtype=np.uint32)))
    return [_get_member(batch, *pair) for pair in zip(indices, references, strict=True)]


@jax.jit
def _get_member[T](batch: T, index: Array, reference: T) -> T:
    member = jax.tree.map(lambda x: stacks.read_layer(x, 0, index, len(x)).squeeze(0), batch)
    return jax.tree.map(_inherit_sharding, member, reference)
