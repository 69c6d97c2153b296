"""Passes values other than arrays through `jit`, as a part of the pytree structure."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable

import jax

from optax_ext._utils.trees import Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A compile-time constant. `value_type` distinguishes 1, 1.0 and True, as `jax.jit` does."""

    value: object
    value_type: type


def is_static(node: object) -> bool:
    return isinstance(node, Static)


def unwrap_static(tree: Tree) -> Tree:
    """Returns `tree` with each `Static` replaced by its value."""
    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def drop_static(tree: Tree) -> Tree:
    """Returns `tree` with each `Static` replaced by `None`."""
    return jax.tree.map(lambda x: None if is_static(x) else x, tree, is_leaf=is_static)


def wrap_params(params: Tree) -> Tree:
    """Returns `params` with a `Static` for each function, string or flag."""
    return _wrap_leaves(params, "params", is_params=True)


def _wrap_leaves(tree: Tree, name: str, is_params: bool) -> Tree:
    """Wraps the static leaves of `tree`, and returns `tree` itself if it holds only arrays.

    Python numbers are traced, as in `jax.jit`. In an Equinox module every leaf that is not an
    array is static, as in `equinox.filter_jit`.
    """
    if all(map(_is_array, jax.tree.leaves(tree))):
        return tree
    module_type = getattr(sys.modules.get("equinox"), "Module", ())

    def wrap_leaf(path: jax.tree_util.KeyPath, leaf: object) -> object:
        if _is_array(leaf):
            return leaf
        if _is_mutable_object(leaf):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, which is neither"
                " an array nor a pytree, so the step would not detect a change to its attributes."
                " Register its class with jax.tree_util.register_dataclass, or make it a frozen"
                " dataclass if it holds no arrays."
            )
        return Static(leaf, type(leaf))

    def wrap_node(path: jax.tree_util.KeyPath, node: object) -> Tree:
        if isinstance(node, module_type):
            return jax.tree.map_with_path(lambda inner, x: wrap_leaf((*path, *inner), x), node)
        if _is_array(node) or isinstance(node, int | float | complex):
            return wrap_leaf(path, node) if is_params and isinstance(node, bool) else node
        if is_params:
            return wrap_leaf(path, node)
        raise TypeError(
            f"{name}{jax.tree_util.keystr(path)} is a {type(node).__name__}, but the loss's"
            " arguments must be arrays, numbers or pytrees of them. Remove it, or register its"
            " class as a pytree. If it is a constant, pass it as an argument of its own and list"
            " that in make_train_step's static_argnums or static_argnames."
        )

    return jax.tree.map_with_path(wrap_node, tree, is_leaf=lambda x: isinstance(x, module_type))


def _is_array(leaf: object) -> bool:
    # A scalar type such as `jnp.float32` has a dtype too.
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)


def _is_mutable_object(leaf: object) -> bool:
    """Whether `leaf` is unhashable, or has attributes that its hash does not depend on."""
    is_function = inspect.isroutine(leaf) or hasattr(leaf, "__wrapped__")
    if is_function or isinstance(leaf, type | functools.partial):
        return False
    has_attributes = bool(getattr(leaf, "__dict__", None) or getattr(leaf, "__slots__", None))
    return not _is_hashable(leaf) or (has_attributes and type(leaf).__hash__ is object.__hash__)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


class StaticArguments:
    """The static arguments of a loss. As in `jax.jit`, names and indices imply each other."""

    def __init__(
        self,
        loss: Callable[..., Tree],
        argnums: int | Iterable[int] | None,
        argnames: str | Iterable[str] | None,
    ) -> None:
        indices = {argnums} if isinstance(argnums, int) else set(argnums or ())
        names = {argnames} if isinstance(argnames, str) else set(argnames or ())
        parameters = inspect.signature(loss).parameters.values() if indices or names else ()
        kinds, kind = {x.kind for x in parameters}, inspect.Parameter
        positional = [x.name for x in parameters if x.kind <= kind.POSITIONAL_OR_KEYWORD]
        count = len(positional)
        if kind.VAR_POSITIONAL not in kinds:
            if invalid := [index for index in indices if not -count <= index < count]:
                raise ValueError(f"static_argnums has {invalid}, but loss has {count} arguments.")
            indices = {index % count for index in indices}
        if kind.VAR_KEYWORD not in kinds and (unknown := names - {x.name for x in parameters}):
            raise ValueError(f"static_argnames has {sorted(unknown)}, which loss does not take.")
        self._indices = indices | {index for index, x in enumerate(positional) if x in names}
        self._names = names | {x for index, x in enumerate(positional) if index in indices}
        if 0 in self._indices:
            raise ValueError(
                "argument 0 of loss is params, which cannot be static. static_argnums indexes the"
                " arguments of loss, so the first argument after params is 1."
            )

    def wrap_arguments(
        self, args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        """Wraps the static ones among the arguments that follow `params`, and validates all."""
        positional = tuple(
            _wrap_argument(x, f"args[{i}]", not self._indices.isdisjoint((i + 1, i - len(args))))
            for i, x in enumerate(args)
        )
        return positional, {k: _wrap_argument(x, k, k in self._names) for k, x in kwargs.items()}


def _wrap_argument(value: object, name: str, static: bool) -> Tree:
    if not static:
        return _wrap_leaves(value, name, is_params=False)
    if not _is_hashable(value):
        raise ValueError(
            f"{name} is static, but its {type(value).__name__} is not hashable. Pass a hashable"
            " value, such as a tuple, or remove it from static_argnums and static_argnames."
        )
    return Static(value, type(value))
