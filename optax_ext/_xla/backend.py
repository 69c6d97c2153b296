"""The interface of a back end, with the reference implementation, and the choice by platform."""

import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._utils import dtypes
from optax_ext._utils.arithmetic import Instructions, safe_sqrt, sum_squares
from optax_ext._utils.trees import Tree


@jax.jit
def _sum_scaled_squares(x: Array, scale: Array) -> Array:
    return sum_squares(
        dtypes.upcast(x) * scale.astype(dtypes.get_compute_dtype(x.dtype, real=True))
    )


@jax.jit
def _add_update(param: Array, update: Array) -> Array:
    dtype = dtypes.promote_dtypes(param.dtype, update.dtype)
    return (param.astype(dtype) + update.astype(dtype)).astype(param.dtype)


class Backend:
    """The reference back end, which applies no workaround. Subclasses override some methods.

    Attributes:
        separate_passes: Whether each array of a leaf is written by a pass of its own, so that the
            direction is computed from the state as it was stored.
        loops_over_layers: Whether a stack may be updated in a loop over its layers.
        matrix_batch_scale: How many times more elements than on a CPU a batch of matrix products
            needs to keep the device busy.
        packed_instructions: The arithmetic to use with packed moments.
    """

    separate_passes = False
    loops_over_layers = True
    matrix_batch_scale = 1
    packed_instructions = Instructions()

    def map_leaves[Step, Leaf, Result](
        self, update_leaf: Callable[[Step, Leaf], Result], step: Step, leaves: Sequence[Leaf]
    ) -> list[Result]:
        """`update_leaf(step, leaf)` for each leaf. Its seed, if any, is its only NumPy scalar."""
        return [update_leaf(step, leaf) for leaf in leaves]

    def begin_pass[Old, Inputs](
        self, old: Old, inputs: Inputs, is_elementwise: bool
    ) -> tuple[Old, Inputs, Callable[[Old], Old]]:
        """Prepares a pass that overwrites `old`, and returns a function to call on its result."""
        return old, inputs, lambda new: new

    def make_reduction_runner(self) -> Callable[..., Tree]:
        """A function like `operator.call` for one leaf, which stores no operand of a reduction."""
        return operator.call

    def fence_arrays[T](self, tree: T) -> T:
        """`tree`, such that XLA fuses no operation that computes it with one that uses it."""
        return tree

    def prevent_sharing[T](self, tree: T) -> T:
        """`tree`, such that XLA does not share what is computed from it with its other users."""
        return tree

    def compute_norm(self, arrays: Sequence[Array], scale: Array) -> Array:
        """The joint Euclidean norm of `arrays`, each multiplied by `scale` first."""
        return safe_sqrt(jnp.sum(jnp.array([_sum_scaled_squares(x, scale) for x in arrays])))

    def add_updates(self, params: Sequence[Array], updates: Sequence[Array]) -> list[Array]:
        """Each parameter plus its update, in the parameter's dtype."""
        return list(map(_add_update, params, updates))

    def cast_arrays(self, arrays: Sequence[Array], to: Sequence[np.dtype]) -> list[Array]:
        return [x.astype(dtype) for x, dtype in zip(arrays, to, strict=True)]


REFERENCE = Backend()

use_backend = jax.make_user_context(default_value=None)
"""`with use_backend(backend)` traces for it on any platform. It is part of `jit`'s cache key."""
