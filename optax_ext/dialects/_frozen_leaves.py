"""Supports None as the gradient of a leaf that is frozen for a whole PyTorch or Paddle run.

Those frameworks count steps for each parameter, and pause the count when there is no gradient. The
state here has one count, so a leaf that has a gradient only at some steps would get the wrong bias
correction. A leaf that never has one does not use the count.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import GradientTransformationExtraArgs, OptState, Params, Updates

from optax_ext._engine import side_fields
from optax_ext._engine.state import get_layout
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.trees import Path


def _get_marker(dtype: np.dtype, is_signed: bool) -> np.ndarray:
    """A finite value that no step writes. All ones is the code for NaN in each packed format."""
    if dtype.kind == "u":
        return np.array(np.iinfo(dtype).max, dtype)
    return np.array(jnp.finfo(dtype).min if is_signed else -0.0, dtype)


def _mark_array(x: Array, is_signed: bool) -> Array:
    return sharding.fill_like(x, 0, x.dtype).at[...].set(_get_marker(x.dtype, is_signed))


def _replace_marker_with_nan(x: Array, is_signed: bool) -> Array:
    if not dtypes.is_trainable(x.dtype):
        return x
    is_marked = x == _get_marker(x.dtype, True) if is_signed else jnp.signbit(x)
    return jnp.where(is_marked, np.array(np.nan, x.dtype), x)


def _map_marked_arrays(
    function: Callable[[Array, bool], Array], state: OptState, paths: Collection[Path]
) -> OptState:
    """Applies `function(array, is_signed)` to the array that holds the marker of each of `paths`.

    That is the last moment, or its scale if it has one. The state then records which leaves have
    missed a step, without a new checkpoint field.
    """

    def map_node(node: OptState) -> OptState:
        codec = type(node)._layout.moment_format.codecs[-1]
        field, keys, is_signed = codec.field, paths, getattr(codec, "signed", False)
        if codec.scale_fields:
            field = codec.scale_fields[0]
            keys = [side_fields.get_entry_path(side_fields.get_key(path)) for path in paths]
        old = trees.flatten_by_path(getattr(node, field))
        old = {key: old[key] for key in keys if key in old}
        arrays = sharding.to_device_memory(trees.to_arrays(old))
        new = {key: function(x, is_signed) for key, x in arrays.items()}
        tree = trees.replace_leaves(getattr(node, field), new)
        return node._replace(**{field: sharding.match_memory_space(tree, getattr(node, field))})

    return trees.map_nodes(
        state, lambda node: bool(getattr(get_layout(node), "moment_format", None)), map_node
    )


def with_frozen_leaf_guard(
    name: str, tx: GradientTransformationExtraArgs
) -> GradientTransformationExtraArgs:
    """Makes `tx.update` raise if the set of leaves without a gradient changes after `init`.

    That set is static, so the check runs during tracing. It misses a restart, a trace cached before
    `init`, and a factory that `optax.inject_hyperparams` calls at every step. In those cases an
    unfrozen leaf becomes NaN, because its moments were marked.
    """
    frozen_paths_by_tree: dict[frozenset[Path], frozenset[Path]] = {}

    def init(params: Params) -> OptState:
        frozen_paths_by_tree.pop(frozenset(trees.flatten_by_path(params)), None)
        return tx.init(params)

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        gradients = updates
        trained_paths = [
            path
            for path, x in trees.flatten_by_path(gradients).items()
            if getattr(x, "dtype", None) != jax.dtypes.float0
        ]
        state = _map_marked_arrays(_replace_marker_with_nan, state, trained_paths)
        updates, state = tx.update(gradients, state, params, **extra_args)
        # `updates` has every leaf, even if `params` was not passed.
        frozen_paths = frozenset(trees.get_float_leaves(updates).keys() - trained_paths)
        paths = trees.flatten_by_path(updates)
        changed = frozen_paths ^ frozen_paths_by_tree.setdefault(frozenset(paths), frozen_paths)
        if changed:
            path = trees.format_path(next(path for path in paths if path in changed))
            raise ValueError(
                f"{name} got a gradient for {path} in some updates since init, and None in others. "
                "The framework would pause that parameter's step count, but a dialect has one "
                "count for all leaves. Give the leaf a separate optimizer in optax.partition, "
                "under optax.conditionally_mask, and pass zeros as its gradient while it is frozen."
            )
        return updates, _map_marked_arrays(_mark_array, state, frozen_paths)

    return GradientTransformationExtraArgs(init, update)
