"""Adapters from a model's pytree to its trainable weights and to the optimizer's arguments."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import OptState, Params, Updates

from optax_ext._train_step import static_leaves
from optax_ext._utils.trees import Tree


class SplitModule(NamedTuple):
    """The result of `nnx.split`. Unlike a module's own pytree, it preserves shared variables."""

    graph_definition: Any
    trainable: Tree
    other_variables: Tree


def flatten_model(params: Params, variable_filter: object) -> Tree:
    """Returns `params` as a pytree of arrays that can be passed to `jit`."""
    if not _contains_module(params):
        if variable_filter is not None:
            raise TypeError(
                f"wrt selects variables of an NNX module, but params is a {type(params).__name__}."
                " Pass the module itself, or freeze leaves with optax.partition."
            )
        return static_leaves.wrap_params(params)
    nnx = sys.modules["flax.nnx"]
    variable_filter = nnx.Param if variable_filter is None else variable_filter
    return SplitModule(*nnx.split(params, variable_filter, ...))


def restore_model(params: Tree) -> Params:
    """Inverts `flatten_model`."""
    if isinstance(params, SplitModule):
        # Copied variables belong to the current trace, which may therefore mutate them.
        return sys.modules["flax.nnx"].merge(*params, copy=True)
    return static_leaves.unwrap_static(params)


def get_init_argument(params: Tree) -> Params:
    """Returns what `tx.init` takes for a result of `flatten_model`."""
    is_module = isinstance(params, SplitModule)
    return params.trainable if is_module else static_leaves.drop_static(params)


def _contains_module(tree: Tree) -> bool:
    module_type = getattr(sys.modules.get("flax.nnx"), "Module", None)
    if module_type is None:
        return False

    def is_module(node: object) -> bool:
        return module_type in type(node).__mro__  # `isinstance` is slow with NNX's metaclass.

    return any(map(is_module, jax.tree.leaves(tree, is_leaf=is_module)))


class TreeAdapter:
    """A pytree whose inexact arrays are trained. The methods take results of `flatten_model`.

    Attributes:
        names: The key path of each trainable weight.
    """

    def __init__(self, params: Tree, state: OptState, init: Callable[[Params], OptState]) -> None:
        entries, self._structure = jax.tree.flatten_with_path(params, is_leaf=_is_placeholder)
        self._trainable = [index for index, (_, leaf) in enumerate(entries) if _is_inexact(leaf)]
        self.names = [jax.tree_util.keystr(entries[i][0]) or "params" for i in self._trainable]
        self._optimized = self._find_optimized_indices(params, state, init)

    def get_weights(self, params: Tree) -> list[Array]:
        leaves = _flatten_with_placeholders(params)
        return [leaves[index] for index in self._trainable]

    def replace_weights(self, params: Tree, weights: list[Array]) -> Tree:
        leaves = dict(enumerate(_flatten_with_placeholders(params)))
        leaves.update(zip(self._trainable, weights, strict=True))
        return jax.tree.unflatten(self._structure, leaves.values())

    def get_mutable_variables(self, params: Tree, model: Params) -> Tree:
        """Returns the variables that the loss may have changed in `model`."""
        return None

    def get_update_arguments(self, params: Tree, gradients: list[Array]) -> tuple[Updates, Params]:
        """Returns the gradients and the parameters for `tx.update`."""
        optimized = self._select_leaves(params, self._optimized)
        # An optimizer that has state for an integer leaf requires a gradient for it.
        zeros = jax.tree.map(jnp.zeros_like, optimized)
        updates = self._select_leaves(self.replace_weights(zeros, gradients), self._optimized)
        return updates.fast if isinstance(updates, optax.LookaheadParams) else updates, optimized

    def merge_results(self, params: Tree, optimized: Params, variables: Tree) -> Tree:
        """Returns `params` with the optimizer's new weights and the loss's new `variables`."""
        return self.replace_weights(params, self.get_weights(optimized))

    def _select_leaves(self, tree: Tree, indices: frozenset[int]) -> Tree:
        """Returns `tree` with `None` at all other indices, as `equinox.filter` does."""
        leaves = enumerate(_flatten_with_placeholders(tree))
        selected = [leaf if index in indices else None for index, leaf in leaves]
        return static_leaves.unwrap_static(jax.tree.unflatten(self._structure, selected))

    def _find_optimized_indices(
        self, params: Tree, state: OptState, init: Callable[[Params], OptState]
    ) -> frozenset[int]:
        """Infers from `state` whether `init` received the floats, all arrays, or numbers too."""
        leaves = _flatten_with_placeholders(params)
        floats = frozenset(self._trainable)
        arrays = frozenset(index for index, x in enumerate(leaves) if not _is_placeholder(x))
        numbers = arrays | {
            index
            for index, x in enumerate(leaves)
            if static_leaves.is_static(x) and isinstance(x.value, int | float)
        }
        for indices in (floats, arrays, numbers) if floats != numbers else ():
            # `init` raises if a mask or a tree of labels has a different structure.
            with contextlib.suppress(TypeError, ValueError):
                candidate = jax.eval_shape(init, self._select_leaves(params, indices))
                if _get_leaves_by_path(candidate).keys() == _get_leaves_by_path(state).keys():
                    return indices
        return floats


class ModuleAdapter:
    """`TreeAdapter`'s interface for a `SplitModule`.

    The optimizer receives the trainable `nnx.State`, or the module if `tx.init` received that.
    """

    def __init__(self, params: SplitModule, state: OptState) -> None:
        self.names = list(map(jax.tree_util.keystr, _get_leaves_by_path(params.trainable)))
        self._optimizes_module = _contains_module(state)

    def get_weights(self, params: SplitModule) -> list[Array]:
        return jax.tree.leaves(params.trainable)

    def replace_weights(self, params: SplitModule, weights: list[Array]) -> SplitModule:
        structure = jax.tree.structure(params.trainable)
        return params._replace(trainable=jax.tree.unflatten(structure, weights))

    def get_mutable_variables(self, params: SplitModule, model: Params) -> Tree:
        return _read_variables(model, params.other_variables)

    def get_update_arguments(
        self, params: SplitModule, gradients: list[Array]
    ) -> tuple[Updates, Params]:
        if not self._optimizes_module:
            return self.replace_weights(params, gradients).trainable, params.trainable
        zeros = jax.tree.map(jnp.zeros_like, params)
        return restore_model(self.replace_weights(zeros, gradients)), restore_model(params)

    def merge_results(self, params: SplitModule, optimized: Params, variables: Tree) -> SplitModule:
        if self._optimizes_module:
            optimized = _read_variables(optimized, params.trainable)
        return SplitModule(params.graph_definition, optimized, variables)


def _read_variables(module: Params, template: Tree) -> Tree:
    """Returns the values in `module` of the variables in the `nnx.State` `template`."""
    leaves = _get_leaves_by_path(sys.modules["flax.nnx"].state(module))
    return jax.tree.map_with_path(lambda path, old: leaves.get(path, old), template)


def _is_placeholder(node: object) -> bool:
    return node is None or static_leaves.is_static(node)


def _flatten_with_placeholders(tree: Tree) -> list[Tree]:
    """Returns the leaves, including static and `None` ones, so that filtering changes no index."""
    return jax.tree.leaves(tree, is_leaf=_is_placeholder)


def _get_leaves_by_path(tree: Tree) -> dict[jax.tree_util.KeyPath, Tree]:
    return dict(jax.tree.leaves_with_path(tree))


def _is_inexact(leaf: object) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
