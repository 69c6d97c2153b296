"""Pytree operations that address leaves by path, so that errors can name a leaf."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

type Tree = Any
"""A pytree. Python has no type for one."""

Path = tuple[str, ...]
Leaves = dict[Path, Array]
Arrays = dict[str, Array]
"""The arrays of one parameter, by name."""


def _normalize_path(keys: tuple[object, ...]) -> Path:
    # Flax boxes an array as `.value` in some trees, and leaves it unboxed in others.
    path = tuple(map(str, keys))
    return path[:-1] if path[-1:] == (".value",) else path


def format_path(path: Path) -> str:
    return "".join(path) or "<root>"


def flatten_by_path(tree: Tree, is_leaf: Callable[[object], bool] | None = None) -> dict[Path, Any]:
    return {_normalize_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def replace_leaves(tree: Tree, values: Mapping[Path, object]) -> Tree:
    """`tree` with the leaves at the paths of `values` replaced."""
    return jax.tree.map_with_path(lambda keys, leaf: values.get(_normalize_path(keys), leaf), tree)


def find_prefix(prefixes: Mapping[Path, object], path: Path) -> Path | None:
    """The longest key of `prefixes` that `path` starts with."""
    return next((path[:n] for n in range(len(path), -1, -1) if path[:n] in prefixes), None)


def find_nodes(tree: Tree, predicate: Callable[[Tree], bool]) -> list[Tree]:
    """The named tuples at any depth of `tree` that satisfy `predicate`, in pre-order."""
    nodes = []
    for node in jax.tree.leaves(tree, is_leaf=predicate):
        if predicate(node):
            nodes += [node, *find_nodes(list(node), predicate)]
    return nodes


def map_nodes(
    tree: Tree, predicate: Callable[[Tree], bool], function: Callable[[Tree], Tree]
) -> Tree:
    """`tree` with `function` applied to each node that `find_nodes` returns, in that order."""

    def visit_node(node: Tree) -> Tree:
        if not predicate(node):
            return node
        return node._make(map_nodes(list(function(node)), predicate, function))

    return jax.tree.map(visit_node, tree, is_leaf=predicate)


def filter_arrays(tree: Tree) -> Tree:
    """`tree` without the functions and strings that an unfiltered Equinox model holds."""
    return jax.tree.map(
        lambda x: x if hasattr(x, "dtype") or isinstance(x, int | float | complex) else None, tree
    )


def _to_array(leaf: ArrayLike | jax.ShapeDtypeStruct | jax.Ref) -> ArrayLike:
    if getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return leaf  # type: ignore[return-value]
    if isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    x = (
        leaf[...]
        if isinstance(leaf, jax.Ref)
        else leaf
        if isinstance(leaf, Array)
        else jnp.asarray(leaf)
    )
    sharding = jax.typeof(x).sharding
    if sharding.spec.unreduced or sharding.spec.reduced:
        return jax.reshard(x, sharding.update(spec=jax.P(*sharding.spec.partitions)))
    return x


def to_arrays(tree: Tree) -> Tree:
    """`tree` with ordinary JAX arrays as leaves, except that `float0` is unchanged.

    A `ShapeDtypeStruct` becomes zeros, a `Ref` is read, and unreduced partial sums are added up.
    """
    return jax.tree.map(_to_array, tree)


def get_float_leaves(tree: Tree) -> Leaves:
    leaves = flatten_by_path(to_arrays(tree))
    return {path: x for path, x in leaves.items() if jnp.issubdtype(x.dtype, jnp.inexact)}


@dataclass_transform(frozen_default=True)
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that is also a pytree, so that any field may be traced."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@pytree_dataclass
class SplitTree:
    """A pytree of the JAX arrays of another tree, whose remaining leaves are static.

    Passed through `jit` like this, Python numbers keep float64 precision, and equal hyperparameters
    share one compiled program although `inject_hyperparams` rebuilds the optimizer for each update.
    """

    arrays: list[Array | None]
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})
    constants: tuple[object, ...] = dataclasses.field(metadata={"static": True})

    def merge_leaves(self) -> Tree:
        pairs = zip(self.constants, self.arrays, strict=True)
        return self.structure.unflatten([constant if x is None else x for constant, x in pairs])


def split_static_leaves(tree: Tree) -> SplitTree:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [x if isinstance(x, Array) else None for x in leaves]
    return SplitTree(arrays, structure, tuple(None if isinstance(x, Array) else x for x in leaves))
