"""The extra `update` inputs and the per-tensor attributes of ONNX Runtime's optimizers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, OptState, Params, Updates

from optax_ext._engine.transformation import UpdateOptions, run_transformation
from optax_ext._engine.validation import MismatchError
from optax_ext._utils import trees
from optax_ext._utils.trees import Leaves, Path
from optax_ext.dialects._gradients import with_gradient_transform
from optax_ext.dialects._settings import parse_number


def _collapse_attribute(name: str, value: Any) -> Any:
    """Returns one value if all tensors share the attribute, and a tuple otherwise."""
    if isinstance(value, str) or not (isinstance(value, Sequence) or np.ndim(value) == 1):
        return value
    entries = tuple(float(parse_number(f"{name}[{index}]", x)) for index, x in enumerate(value))
    if not entries:
        raise ValueError(f"{name} is empty. Give one number, or one for each tensor.")
    return entries[0] if len(set(entries)) == 1 else entries


def _assign_entries_to_paths(
    name: str, entries: Sequence[Any], params: Params | None
) -> dict[Path, Any]:
    if params is None:
        raise ValueError(
            f"{name} differs by tensor, so the parameters are needed. "
            "Call update(gradients, state, params)."
        )
    paths = trees.flatten_by_path(trees.filter_arrays(params))
    if not paths:  # `optax.tree_map_params` calls `init` with a tree that has no leaves
        return {}
    if len(entries) != len(paths):
        raise MismatchError(
            f"{name} has {len(entries)} entries, but the parameters have {len(paths)} leaves. "
            "Give one number, or one for each leaf in the order of jax.tree.leaves."
        )
    return dict(zip(paths, entries, strict=True))


def partition_by_attributes(
    factory: Callable[..., GradientTransformationExtraArgs], **attributes: Any
) -> GradientTransformationExtraArgs:
    """Calls `factory(**attributes)`. An attribute may be a list with an entry for each leaf."""
    attributes = {name: _collapse_attribute(name, value) for name, value in attributes.items()}
    lists = {name: value for name, value in attributes.items() if isinstance(value, tuple)}
    if not lists:
        return factory(**attributes)
    if len({len(entries) for entries in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(entries)}" for name, entries in lists.items())
        raise ValueError(f"each list needs one entry for each tensor, but {lengths}.")
    rows = list(zip(*lists.values(), strict=True))
    labels = {row: f"group_{index}" for index, row in enumerate(dict.fromkeys(rows))}
    groups = {
        label: factory(**attributes | dict(zip(lists, row, strict=True)))
        for row, label in labels.items()
    }

    def make_partition(params: Params | None) -> GradientTransformationExtraArgs:
        label_by_path = _assign_entries_to_paths(
            next(iter(lists)), [labels[row] for row in rows], params
        )
        return optax.partition(groups, lambda _: trees.replace_leaves(params, label_by_path))

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        return make_partition(params).update(updates, state, params, **extra_args)

    return GradientTransformationExtraArgs(
        lambda params: make_partition(params).init(params), update
    )


def _parse_scalar(name: str, value: ArrayLike, dtype: type) -> jax.Array:
    if np.size(value) != 1:
        raise ValueError(f"{name} must be a single value, but has shape {np.shape(value)}.")
    return jnp.asarray(value).astype(dtype).reshape(())


def _unscale_gradients(
    loss_scale: ArrayLike | None,
    gradient_norm: ArrayLike | None,
    limit: Callable[[Path], ArrayLike],
    gradients: Leaves,
) -> Leaves:
    scale = _parse_scalar("loss_scale", 1 if loss_scale is None else loss_scale, float)
    if gradient_norm is None:
        return {path: g / scale for path, g in gradients.items()}
    norm = _parse_scalar("gradient_norm", gradient_norm, float)
    return {
        path: g / jnp.where(norm > scale * limit(path), norm / limit(path), scale)
        for path, g in gradients.items()
    }


def with_loss_scaling(
    tx: GradientTransformationExtraArgs, max_norm_clip: Any
) -> GradientTransformationExtraArgs:
    """Adds the keywords `loss_scale` and `gradient_norm` to `tx.update`."""
    limits = _collapse_attribute("max_norm_clip", max_norm_clip)
    if not isinstance(limits, tuple):
        limits = parse_number("max_norm_clip", limits)

    def update(
        updates: Updates,
        state: OptState,
        params: Params | None = None,
        *,
        loss_scale: ArrayLike | None = None,
        gradient_norm: ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[Updates, OptState]:
        if loss_scale is None and gradient_norm is None:
            return tx.update(updates, state, params, **extra_args)
        limit_by_path = (
            _assign_entries_to_paths("max_norm_clip", limits, params)
            if isinstance(limits, tuple)
            else {}
        )
        # A gradient with no parameter gets an arbitrary limit, and `tx` then raises for it.
        limit = (
            (lambda path: limit_by_path.get(path, 1.0)) if limit_by_path else (lambda path: limits)
        )
        unscale = functools.partial(_unscale_gradients, loss_scale, gradient_norm, limit)
        return with_gradient_transform(tx, unscale).update(updates, state, params, **extra_args)

    return GradientTransformationExtraArgs(tx.init, update)


def with_update_signal(tx: GradientTransformationExtraArgs) -> GradientTransformationExtraArgs:
    """Adds the keyword `update_signal` to `tx.update`. If it is false, the step is skipped."""

    def update(
        updates: Updates,
        state: OptState,
        params: Params | None = None,
        *,
        update_signal: ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[Updates, OptState]:
        signal = (
            None if update_signal is None else _parse_scalar("update_signal", update_signal, bool)
        )
        return run_transformation(
            tx, updates, state, params, UpdateOptions(extra_args, enabled=signal)
        )

    return GradientTransformationExtraArgs(tx.init, update)
