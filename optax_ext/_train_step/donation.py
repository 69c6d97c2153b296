"""A jitted step that donates its parameters and its optimizer state."""

import functools
import weakref
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import NamedSharding

from optax_ext._utils.trees import Tree

type Shardings = tuple[NamedSharding | None, ...]
type StepFunction = Callable[..., tuple[Tree, ...]]


class DonatingStep:
    """`jax.jit(function)` for `function(params, state, ...) -> (params, state, ...)`.

    It donates the first two arguments, and the first two results have their shardings. Like any
    jitted function it has `lower`, `trace` and `eval_shape`.

    Args:
        function: The step.
        takes_gradients: Whether the other arguments are new arrays with the parameters' shapes on
            every call. They then do not trigger a comparison of buffer addresses by themselves.
    """

    def __init__(self, function: StepFunction, takes_gradients: bool = False) -> None:
        self._get_jitted = functools.cache(functools.partial(_jit_with_shardings, function))
        self._takes_gradients = takes_gradients
        self._previous_leaves: list[weakref.ref[Array]] = []

    def __call__(self, params: Tree, state: Tree, *args: Tree, **kwargs: Tree) -> tuple[Tree, ...]:
        donated, structure = jax.tree.flatten((params, state))
        if any(isinstance(leaf, jax.Ref) for leaf in donated):
            raise TypeError(
                "this step donates its parameters and returns new ones, so they cannot be "
                "jax.Refs. "
                "Pass their values, or call tx.update and optax_ext.apply_updates in your own jit."
            )
        retained = jax.tree.leaves((args, kwargs))
        jitted = self._get_jitted(_get_auto_shardings(donated))
        if shapes := self._find_unverified_shapes(donated, retained):
            donated = _copy_aliased_arrays(donated, retained, shapes)
            params, state = jax.tree.unflatten(structure, donated)
        results = jitted(params, state, *args, **kwargs)
        arrays = (x for x in retained if isinstance(x, Array))
        self._previous_leaves = list(map(weakref.ref, (*jax.tree.leaves(results[:2]), *arrays)))
        return results

    def trace(self, *args: Tree, **kwargs: Tree) -> jax.stages.Traced:
        shardings = _get_auto_shardings(jax.tree.leaves(args[:2]))
        return self._get_jitted(shardings).trace(*args, **kwargs)

    def lower(self, *args: Tree, **kwargs: Tree) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Tree, **kwargs: Tree) -> Tree:
        return self.trace(*args, **kwargs).out_info

    def _find_unverified_shapes(self, donated: list[Tree], retained: list[Tree]) -> set[object]:
        """Returns the shapes of the donated arrays that may share a buffer with another argument.

        Reading a buffer address costs microseconds for each shard. The previous call's results
        have distinct buffers, so a loop that passes them back in reads none.
        """
        verified = {id(reference()) for reference in self._previous_leaves}
        unverified = []
        for index, leaf in enumerate((*donated, *retained)):
            is_gradient = self._takes_gradients and index >= len(donated)
            if id(leaf) in verified:
                verified.remove(id(leaf))
            elif not is_gradient:
                unverified.append(leaf)
        donated_ids = set(map(id, donated))
        unverified += [leaf for leaf in retained if id(leaf) in donated_ids]
        shapes: set[object] = {leaf.shape for leaf in unverified if isinstance(leaf, Array)}
        return shapes and shapes.intersection(getattr(leaf, "shape", None) for leaf in donated)


def _copy_aliased_arrays(
    donated: list[Tree], retained: list[Tree], shapes: set[object]
) -> list[Tree]:
    """Returns `donated`, with a copy of each array of `shapes` that shares a buffer.

    XLA rejects such a call, and on a mesh it deletes every donated array as it does so.
    """
    seen_addresses: set[tuple[jax.Device, int]] = set()

    def is_aliased(leaf: Tree) -> bool:
        is_concrete = isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer)
        if not (is_concrete and leaf.size and leaf.shape in shapes):
            return False
        addresses = {(x.device, x.data.unsafe_buffer_pointer()) for x in leaf.addressable_shards}
        is_new = seen_addresses.isdisjoint(addresses)
        seen_addresses.update(addresses)
        return not is_new

    for leaf in retained:
        is_aliased(leaf)
    return [leaf.copy() if is_aliased(leaf) else leaf for leaf in donated]


def _get_auto_shardings(leaves: Sequence[Tree]) -> Shardings:
    """Returns each leaf's sharding on an Auto mesh, or an empty tuple if no leaf has one."""
    if jax.device_count() == 1:
        return ()
    shardings = tuple(
        x if isinstance(x, NamedSharding) and x.mesh.are_all_axes_auto else None
        for x in map(get_sharding, leaves)
    )
    return shardings if any(shardings) else ()


def get_sharding(leaf: object) -> jax.sharding.Sharding | None:
    """Returns the concrete sharding of an array or a `ShapeDtypeStruct`, if it has one."""
    return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def _jit_with_shardings(function: StepFunction, shardings: Shardings) -> jax.stages.Wrapped:
    @functools.wraps(function)
    def run_step(params: Tree, state: Tree, *args: Tree, **kwargs: Tree) -> tuple[Tree, ...]:
        results = function(params, state, *args, **kwargs)
        leaves, structure = jax.tree.flatten(results[:2])
        # Without a constraint, XLA may give a parameter the sharding of its optimizer state.
        for index, sharding in enumerate(shardings if len(shardings) == len(leaves) else ()):
            if sharding is not None:
                leaves[index] = jax.lax.with_sharding_constraint(leaves[index], sharding)
        return *jax.tree.unflatten(structure, leaves), *results[2:]

    # Without `keep_unused`, an unused argument's buffer cannot be reused for a result.
    return jax.jit(run_step, donate_argnums=(0, 1), keep_unused=True)
