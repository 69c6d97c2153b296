"""Writes moments into a state of any format."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from optax import OptState, Params

from optax_ext._conversion import state_nodes
from optax_ext._conversion.get_moments import Moments, get_named_arrays
from optax_ext._engine import side_fields, validation
from optax_ext._engine.state import get_layout
from optax_ext._storage import noise
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import COUNTER_FIELD, RESIDUAL
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.trees import Arrays, Leaves, Tree

_DESTINATION = "array in the state"


@functools.partial(jax.jit, static_argnums=0)
def _encode_leaf(
    moment_format: MomentFormat,
    stored: Arrays,
    arrays: Arrays,
    ratio_unit: Array | None,
    count: Array,
    seed: np.uint32,
) -> Arrays:
    old = stored[moment_format.fields[0]]
    # Adding zeros like the old array gives the new one its sharding.
    arrays = {name: x + sharding.fill_like(old, 0, x.dtype) for name, x in arrays.items()}
    # The previous step used the clock of `count - 1`, and the next will use that of `count`.
    clock = noise.make_clock(~count, noise.MOMENT_SHUFFLE_BITS)
    rounding_noise = noise.Noise(clock, noise.compute_phases(seed, old.shape, old.shape, {}))
    if codec := moment_format.pair_codec:
        arrays |= codec.clamp_to_range(arrays)
        # `mu` is stored relative to `nu`, so rounding `nu` first keeps that error out of it.
        codes = codec.encode_arrays(arrays, stored, ratio_unit, rounding_noise)
        arrays["nu"] = codec.decode_arrays(codes, ratio_unit)["nu"]
    return moment_format.encode_state(arrays, stored, ratio_unit, rounding_noise)


def _copy_like(value: ArrayLike, old: Array) -> Array:
    """`value` on the devices of `old`, in a new buffer that a later step may donate."""
    is_committed = isinstance(old, Array) and not isinstance(old, jax.core.Tracer) and old.committed
    return jax.device_put(jnp.array(value), old.sharding) if is_committed else jnp.array(value)


def _replace_field(node: OptState, field: str, values: Leaves) -> OptState:
    """`node` with `values` as the leaves of `field`, whose boxes, dtypes and devices are kept."""
    old, name = trees.flatten_by_path(getattr(node, field)), f"given {field}"
    validation.assert_same_paths(name, {p: values[p] for p in old if p in values}, "state", old)
    for path, array in old.items():
        validation.assert_same_shape(path, name, jnp.asarray(values[path]), _DESTINATION, array)
    new = {path: _copy_like(values[path], x).astype(x.dtype) for path, x in old.items()}
    return node._replace(**{field: trees.replace_leaves(getattr(node, field), new)})


def _validate_moments(state: OptState, moments: Moments, named: dict[str, Tree]) -> None:
    expected: dict[str, Leaves] = collections.defaultdict(dict)
    for node, moment_format in state_nodes.find_optimizers(state):
        for path, stored in state_nodes.read_stored_arrays(node, moment_format).items():
            for codec in moment_format.codecs:
                for name in codec.names:
                    expected[name][path] = stored[codec.field]
        for name in moment_format.shaped_arrays:
            arrays = {key: x for key, (_, x) in state_nodes.read_shaped_arrays(node, name).items()}
            expected[name] |= trees.flatten_by_path(jax.tree.map(jnp.squeeze, arrays))
        norms = {moments.infinity_norm, state_nodes.has_infinity_norm(node)}
        if "nu" in moment_format.array_names and expected["nu"] and norms == {True, False}:
            raise validation.MismatchError(
                f"nu of {trees.format_path(next(iter(expected['nu'])))} is a mean square in Adam "
                "and LAMB, but a largest magnitude in Adamax. Neither can continue from the "
                "other's moments. For Optax's state, the kind is inferred from the values; to "
                "override it, pass dataclasses.replace(moments, infinity_norm=...)."
            )
    for name in dict.fromkeys([*named, *expected]):
        leaves = trees.flatten_by_path(named.get(name))
        actual = {path: x for path, x in leaves.items() if dtypes.is_trainable(x.dtype)}
        validation.assert_same_paths(f"given {name}", actual, f"state's {name}", expected[name])
        for path, array in expected[name].items():
            validation.assert_same_shape(path, f"given {name}", actual[path], _DESTINATION, array)


def _write_moments(
    node: OptState, moment_format: MomentFormat, named: dict[str, Tree], count: Array
) -> OptState:
    stored = state_nodes.read_stored_arrays(node, moment_format)
    leaves = {name: trees.flatten_by_path(named.get(name)) for name in moment_format.array_names}

    def get_arrays(path: trees.Path) -> Arrays:
        old = stored[path][moment_format.fields[0]]
        return {name: dtypes.upcast(_copy_like(x[path], old)) for name, x in leaves.items()}

    ratio_unit = state_nodes.unbox_scalar(getattr(node, "ratio_unit", None))
    if codec := moment_format.pair_codec:
        # Moments from other betas may need a larger range of ratios for a while.
        units = map(jax.jit(codec.fit_ratio_unit), map(get_arrays, stored))
        ratio_unit = functools.reduce(jnp.maximum, units, jnp.asarray(ratio_unit))
        node = _replace_field(node, "ratio_unit", {(): ratio_unit})
    new = {
        path: _encode_leaf(
            moment_format, old, get_arrays(path), ratio_unit, count, noise.make_seed(index)
        )
        for index, (path, old) in enumerate(stored.items())
    }
    for field in moment_format.fields:
        tree = trees.replace_leaves(getattr(node, field), {p: x[field] for p, x in new.items()})
        node = node._replace(**{field: tree})
    for field in moment_format.scale_fields:
        scales = {
            side_fields.get_entry_path(side_fields.get_key(p)): x[field] for p, x in new.items()
        }
        node = _replace_field(node, field, scales)
    for name in moment_format.shaped_arrays:
        old = state_nodes.read_shaped_arrays(node, name).items()
        arrays = {path: jnp.reshape(named[name][key], x.shape) for key, (path, x) in old}
        node = _replace_field(node, name, trees.flatten_by_path(getattr(node, name)) | arrays)
    return node


def _write_weights(node: OptState, field: str, weights: Params, params: Params | None) -> OptState:
    """`node` with the master copies or the residuals in `field` taken from float32 `weights`."""
    old, new = trees.flatten_by_path(getattr(node, field)), trees.flatten_by_path(weights)
    placeholders = {path: x for path, x in old.items() if x.dtype == dtypes.PLACEHOLDER}
    if field == RESIDUAL.extension_field:
        if params is None:
            raise ValueError(
                'weights="residual" stores master relative to the low-precision parameters. '
                "Pass those too: set_moments(state, moments, master=..., params=params)."
            )
        param_by_path = trees.flatten_by_path(params)
        validation.assert_same_paths("given params", param_by_path, "given master", new)
        paths = (old.keys() & new.keys()) - placeholders.keys()
        new = {path: RESIDUAL.make_extension(param_by_path[path], new[path]) for path in paths}
    return _replace_field(node, field, new | placeholders)


def _write_wrappers(state: OptState, moments: Moments, count: Array) -> OptState:
    """Wrappers continue from their counterparts in `moments`, or else count from `count`."""
    nodes = trees.find_nodes(state, state_nodes.is_wrapper)
    node_counts = collections.Counter(type(node).__name__ for node in nodes)
    counterparts = {k: iter(x) for k, x in moments.wrappers.items() if len(x) == node_counts[k]}

    def write_node(node: OptState) -> OptState:
        class_name = type(node).__name__
        progress = dict(next(counterparts[class_name])) if class_name in counterparts else {}
        if field := state_nodes.STEP_FIELDS.get(class_name):
            lead = progress.get(field, state_nodes.INITIAL_STEPS.get(class_name, 0))
            progress[field] = count + lead
        if "hyperparams" in progress:  # The new optimizer may have others besides.
            progress["hyperparams"] = {**node.hyperparams, **progress["hyperparams"]}
        for field, values in progress.items():
            node = _replace_field(node, field, trees.flatten_by_path(values))
        return node

    return trees.map_nodes(state, state_nodes.is_wrapper, write_node)


def set_moments(
    state: OptState,
    moments: Moments,
    *,
    master: Params | None = None,
    params: Params | None = None,
) -> OptState:
    """Writes `moments` into an optimizer state, in that state's own format.

    Schedules, the rounding noise and wrappers such as `MultiSteps` continue from where they were,
    and so do the values in an `inject_hyperparams` and the scale of a `reduce_on_plateau`. An array
    that is missing, unexpected or of another shape raises an error that names the leaf.

    Args:
        state: Usually `tx.init(params)` of the optimizer that takes over, which may be Optax's.
        moments: From `get_moments`, or from a dialect's `read_moments`.
        master: Float32 weights for the master copies or the residuals, such as
            `float32_params(params, old_state)`. By default those stay as they are.
        params: The low-precision parameters. Residuals need them, if `master` is given.

    Returns:
        The new state.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> old_tx, new_tx, p = optax.adam(1e-3), ox.adam(1e-3, moments="8bit"), jnp.ones(2)
        >>> _, old_state = old_tx.update(p, old_tx.init(p))
        >>> int(ox.set_moments(new_tx.init(p), ox.get_moments(old_state)).count)
        1
    """
    named = get_named_arrays(moments)
    _validate_moments(state, moments, named)
    formats = {
        id(node): moment_format for node, moment_format in state_nodes.find_optimizers(state)
    }
    count = jnp.asarray(state_nodes.unbox_scalar(moments.count), jnp.int32)

    def write_node(node: OptState) -> OptState:
        layout = get_layout(node)
        if moment_format := formats.get(id(node)):
            node = _write_moments(node, moment_format, named, count)
        for field in {"count", COUNTER_FIELD}.intersection(node._fields):
            node = _replace_field(node, field, {(): count})
        field = layout and layout.weight_format.extension_field  # type: ignore[assignment]
        if master is not None and field and getattr(node, field) is not None:
            node = _write_weights(node, field, master, params)
        return node

    state = trees.map_nodes(state, lambda x: bool(get_layout(x)) or id(x) in formats, write_node)
    return _write_wrappers(state, moments, count)
