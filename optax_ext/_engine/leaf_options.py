"""Resolves options that the user gives for each leaf, as a prefix tree or a function for one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from optax import Params

from optax_ext._engine.validation import MismatchError
from optax_ext._optax_compat import is_prefix_function
from optax_ext._utils import trees
from optax_ext._utils.matrix_axes import Axes
from optax_ext._utils.trees import Path, Tree

type Prefix = Tree | Callable[[Params], Tree]
"""A tree whose leaves each apply to a subtree of the parameters, or a function that returns one."""


def resolve_prefix(
    name: str,
    prefix: Prefix,
    params: Params,
    expected: str,
    is_entry: Callable[[object], bool] | None = None,
) -> dict[Path, Tree]:
    """For each leaf of `params`, its entry in `prefix`, which is the argument called `name`."""
    entries = trees.flatten_by_path(
        prefix(params) if is_prefix_function(prefix) else prefix, is_entry
    )
    resolved = {}
    for path in trees.flatten_by_path(params):
        if (entry_path := trees.find_prefix(entries, path)) is None:
            raise MismatchError(
                f"{name} has no entry for {trees.format_path(path)}. Give it {expected} for that "
                "leaf."
            )
        resolved[path] = entries[entry_path]
    return resolved


def find_undecayed_paths(mask: Prefix, params: Params) -> frozenset[Path]:
    flags = resolve_prefix("mask", mask, params, "True or False")
    for path, flag in flags.items():
        if isinstance(flag, jax.core.Tracer) or jnp.ndim(flag):
            raise ValueError(
                f"mask must hold one constant True or False for {trees.format_path(path)}, not an "
                "array. Choose by a leaf's path or shape."
            )
    return frozenset(path for path, flag in flags.items() if not flag)


def _is_axes_entry(node: object) -> bool:
    return node is None or (type(node) is tuple and all(type(axis) is int for axis in node))


def resolve_layer_axes(prefix: Prefix, params: Params) -> dict[Path, Axes]:
    """The sorted axes along which each leaf stacks layers. A tuple of integers is one entry."""
    expected = "an axis, a tuple of axes or None"
    entries = resolve_prefix("layer_axes", prefix, params, expected, _is_axes_entry)
    resolved = {}
    for path, param in trees.flatten_by_path(params).items():
        entry, rank = entries[path], jnp.ndim(param)
        axes = () if entry is None else entry if type(entry) is tuple else (entry,)
        is_valid = all(type(axis) is int and -rank <= axis < rank for axis in axes)
        resolved[path] = tuple(sorted({axis % rank for axis in axes})) if is_valid else ()
        if len(resolved[path]) != len(axes):
            raise MismatchError(
                f"layer_axes has {entry!r} for {trees.format_path(path)}, whose shape is "
                f"{jnp.shape(param)}. Give distinct axes of that leaf, or None if it is one layer."
            )
    return resolved
