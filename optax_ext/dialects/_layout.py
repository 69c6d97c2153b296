"""Maps another framework's named tensors onto a tree of JAX parameters."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._engine.validation import MismatchError
from optax_ext._utils import dtypes, trees
from optax_ext.dialects._tensors import Tensor, to_numpy

Name = str | int
"""The framework's name or index for a parameter."""

Layout = Literal["kernel"] | tuple[int, ...] | Callable[[np.ndarray], np.ndarray]
"""How to rearrange a tensor: `"kernel"`, a permutation of its axes, or a function."""

Target = str | tuple[str, Layout]
"""The path of a leaf, with an optional layout."""

Names = Mapping[Any, Target | list[Target]]
"""For each `Name`, or tuple of names to stack, the target leaf or leaves."""


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    formatted = [repr(name) for name in names]
    return ", ".join(formatted[:max_count]) + (
        f" and {len(formatted) - max_count} more" if formatted[max_count:] else ""
    )


def raise_mismatches(*mismatches: tuple[str, Iterable[object]], remedy: str) -> None:
    """Raises one error for all pairs of a message and names in which the names are not empty."""
    present = [
        f"{mismatch} {formatted}"
        for mismatch, names in mismatches
        if (formatted := format_names(names))
    ]
    if present:
        raise MismatchError(f"{'; '.join(present)}. {remedy}")


def find_duplicates[Item](names: Iterable[Item]) -> list[Item]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def _as_name_tuple(key: Name | tuple[Name, ...]) -> tuple[Name, ...]:
    return key if isinstance(key, tuple) else (key,)


def list_source_names(names: Iterable[Name | tuple[Name, ...]]) -> list[Name]:
    """Returns the framework's parameter names in the keys of `names`, without duplicates."""
    return list(dict.fromkeys(name for key in names for name in _as_name_tuple(key)))


def _index_paths_by_string(params: optax.Params) -> dict[str, trees.Path]:
    """Maps the string that identifies each leaf in `names` to the leaf's path."""
    paths = {}
    for (keys, _), path in zip(
        jax.tree.leaves_with_path(params), trees.flatten_by_path(params), strict=True
    ):
        paths[jax.tree_util.keystr(keys[: len(path)], simple=True, separator="/")] = path
    return paths


def _parse_targets(name: object, entry: Any) -> list[tuple[str, Layout | None]]:
    entries = entry if isinstance(entry, list) else [entry]
    targets = [(x, None) if isinstance(x, str) else x for x in entries]
    if not all(isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) for x in targets):
        raise ValueError(
            f'names[{name!r}] must be a path such as "dense/bias", a pair such as '
            f'("dense/kernel", "kernel"), or a list of those, but is {entry!r}.'
        )
    return targets


def _apply_layout(description: str, array: np.ndarray, layout: Layout | None) -> np.ndarray:
    if layout is None:
        return array
    if callable(layout):
        return np.asarray(layout(array))
    axes: Any = (*range(2, array.ndim), 1, 0) if layout == "kernel" else layout
    if not isinstance(axes, tuple | list) or sorted(axes) != list(range(array.ndim)):
        raise MismatchError(
            f"the layout {layout!r} does not fit {description}, of shape {array.shape}. Give "
            '"kernel" for a dense or convolution weight, a permutation of the axes, or a function.'
        )
    return array.transpose(axes)


def _convert_to_leaf_shape(
    description: str, array: np.ndarray, layout: Layout | None, leaf: str, shape: tuple[int, ...]
) -> np.ndarray:
    array = _apply_layout(description, array, layout)
    if array.shape != shape:
        raise MismatchError(
            f"{description} has shape {array.shape}{' after its layout' if layout else ''}, but "
            f"the leaf {leaf!r} requires {shape}. Check its entry in names: a PyTorch dense or "
            f'convolution weight needs ({leaf!r}, "kernel").'
        )
    return array


class LeafMapping:
    """The `names` argument, parsed and validated against `params`."""

    def __init__(self, params: optax.Params, names: Names) -> None:
        self.params = params
        self.leaves = trees.flatten_by_path(params)
        self.paths = _index_paths_by_string(params)
        self.targets = {name: _parse_targets(name, entry) for name, entry in names.items()}
        used = [leaf for targets in self.targets.values() for leaf, _ in targets]
        trained = [
            leaf
            for leaf, path in self.paths.items()
            if dtypes.is_trainable(jnp.result_type(self.leaves[path]))
        ]
        covered = set(used)
        raise_mismatches(
            ("params has no leaf", [leaf for leaf in used if leaf not in self.paths]),
            ("names has no entry for the leaf", [leaf for leaf in trained if leaf not in covered]),
            ("names has several entries for the leaf", find_duplicates(used)),
            (
                "names stacks twice",
                [name for key in names for name in find_duplicates(_as_name_tuple(key))],
            ),
            remedy="Give each leaf one name, or one tuple of names to stack along its first axis. "
            "Put None in params for a leaf to omit.",
        )

    def validate_names(self, source: str, saved: Iterable[Name]) -> None:
        present, named = dict.fromkeys(saved), dict.fromkeys(list_source_names(self.targets))
        raise_mismatches(
            (f"{source} has no tensor for", [name for name in named if name not in present]),
            ("names has no entry for", [name for name in present if name not in named]),
            remedy=f"The keys of names must be exactly the parameters in {source}.",
        )

    def build_tree(self, slot: str, tensors: Mapping[Any, Tensor]) -> optax.Params:
        """Returns `tensors` in the structure of `params`. A leaf without a tensor is None."""
        arrays = dict.fromkeys(self.leaves)
        for key, targets in self.targets.items():
            absent = [name for name in _as_name_tuple(key) if name not in tensors]
            if len(absent) == len(_as_name_tuple(key)):
                continue
            raise_mismatches(
                (f"{slot} is missing for", absent), remedy="Stack only tensors that have one."
            )
            given = {f"{slot} of {name!r}": to_numpy(tensors[name]) for name in _as_name_tuple(key)}
            for leaf, layout in targets:
                shape = np.shape(self.leaves[self.paths[leaf]])
                if isinstance(key, tuple) and shape[:1] != (len(key),):
                    raise MismatchError(
                        f"names stacks {len(key)} tensors in the leaf {leaf!r}, of shape {shape}. "
                        "List one name for each entry of the leaf's first axis."
                    )
                entry_shape = shape[1:] if isinstance(key, tuple) else shape
                parts = [
                    _convert_to_leaf_shape(description, x, layout, leaf, entry_shape)
                    for description, x in given.items()
                ]
                arrays[self.paths[leaf]] = np.stack(parts) if isinstance(key, tuple) else parts[0]
        return trees.replace_leaves(self.params, arrays)


def read_weights(tensors: Mapping[Any, Tensor], params: optax.Params, names: Names) -> optax.Params:
    """Converts another framework's weights to the structure and layout of `params`.

    Args:
        tensors: The weights by name, such as `dict(model.named_parameters())`.
        params: The JAX parameters, or their shapes.
        names: For each name, its leaf: a path such as `"Dense_0/bias"`, or a pair of a path and a
            layout. The layout is `"kernel"`, which turns (out, in, *window) into
            (*window, in, out), an order of axes, or a function of a NumPy array. A list of such
            entries splits one tensor over several leaves. A tuple of names as the key stacks
            those tensors, each in that layout, along the leaf's first axis.

    Returns:
        A tree like `params` of NumPy arrays, with bfloat16 and float16 upcast to float32.

    Examples:
        >>> import numpy as np
        >>> from optax_ext import dialects
        >>> tensors = {"layers.0.w": np.array([[1.0, 2.0]]), "layers.1.w": np.array([[3.0, 4.0]])}
        >>> names = {("layers.0.w", "layers.1.w"): ("w", "kernel")}
        >>> dialects.read_weights(tensors, {"w": np.zeros((2, 2, 1))}, names)["w"].tolist()
        [[[1.0], [2.0]], [[3.0], [4.0]]]
    """
    mapping = LeafMapping(params, names)
    mapping.validate_names("tensors", tensors)
    weights = trees.flatten_by_path(mapping.build_tree("the weight", tensors))
    return trees.replace_leaves(params, weights)
