"""Updates small leaves of equal type as one stacked array.

XLA's compile time grows with the number of operations, and its memory with the square of that. A
batch needs one copy of the update's operations, plus a concatenation and a slice for each array.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._utils import sharding
from optax_ext._utils.trees import Tree


class BatchLimits(NamedTuple):
    """When batching pays for its copies. Sizes are numbers of elements."""

    min_leaves: int
    max_leaves: int
    max_leaf_size: int
    max_size: int


def map_in_batches[Leaf](
    update_batch: Callable[[list[Leaf]], list[Tree]],
    leaves: Sequence[Leaf],
    get_limits: Callable[[Leaf], BatchLimits],
) -> dict[int, Tree]:
    """The results of those `leaves` that are worth batching, by index."""
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        arrays, structure = jax.tree.flatten(leaf)
        groups[structure, *map(jax.typeof, arrays)].append(index)
    results: dict[int, Tree] = {}
    for indices in groups.values():
        leaf = leaves[indices[0]]
        limits, size = get_limits(leaf), max(x.size for x in jax.tree.leaves(leaf))
        is_small = 0 < size <= limits.max_leaf_size and sharding.is_on_one_device(leaf)
        if not is_small or len(indices) < limits.min_leaves:
            continue
        # Batches of equal length share their machine code, so the last one repeats a leaf.
        max_length = min(limits.max_leaves, limits.max_size // size)
        length = math.ceil(len(indices) / math.ceil(len(indices) / max_length))
        for start in range(0, len(indices), length):
            members = (indices[start : start + length] + indices[-1:] * length)[:length]
            results |= zip(members, update_batch([leaves[i] for i in members]), strict=True)
    return results


def stack_leaves[Leaf](leaves: list[Leaf], stack: Callable[[Tree], Array] = jnp.stack) -> Leaf:
    """One leaf whose arrays, and seeds, have a leading batch axis."""
    return jax.tree.map(
        lambda *xs: np.array(xs) if isinstance(xs[0], np.generic) else stack(xs), *leaves
    )
