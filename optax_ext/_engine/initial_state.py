"""Builds the state before the first step.

This runs leaf by leaf, because one program for thousands of leaves would take long to compile.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import OptState, Params

from optax_ext import _optax_compat
from optax_ext._engine import rule_calls, side_fields, validation
from optax_ext._engine.state import find_states
from optax_ext._engine.tree_update import Fields, OptimizerConfig
from optax_ext._storage import noise
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.pair_codec import compute_ratio_bounds
from optax_ext._storage.weight_formats import WeightFormat
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.arithmetic import is_zero
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, find_largest_matrix
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec


def make_state(state_class: type, config: OptimizerConfig, params: Params) -> OptState:
    moment_format = config.moment_format
    fields: Fields = {"count": jnp.zeros((), jnp.int32)}
    if (codec := moment_format.pair_codec) and (pair := config.rule.moment_pair):
        fields["ratio_unit"] = codec.compute_ratio_unit(compute_ratio_bounds(pair)[0])

    layer_axes, matrix_axes, stored = dict(config.layer_axes), dict(config.matrix_axes), {}
    for path, param in trees.flatten_by_path(params).items():
        validation.validate_format_supports(path, moment_format, param.dtype)
        layers = layer_axes.get(path, ())
        matrix = matrix_axes.get(path) or find_largest_matrix(param.shape, layers)
        stored[path] = _make_leaf_state(config, param, layers, matrix, fields.get("ratio_unit"))
    for field in moment_format.fields:
        fields[field] = trees.replace_leaves(params, {p: x[field] for p, x in stored.items()})
    for field in moment_format.side_fields:
        fields[field] = {side_fields.get_key(p): x[field] for p, x in stored.items() if field in x}
    fields |= make_weight_fields(config.weight_format, params)
    return sharding.colocate_scalars(state_class(**fields), params)


def make_weight_fields(weight_format: WeightFormat, params: Params) -> Fields:
    if dtypes.has_low_precision(params):
        return weight_format.init_fields(params)
    return dict.fromkeys(weight_format.fields)


def _make_leaf_state(
    config: OptimizerConfig,
    param: Array,
    layer_axes: Axes,
    matrix_axes: MatrixAxes,
    ratio_unit: Array | None,
) -> Arrays:
    """The fields of one parameter. In every format, zero bits are the state for initial zeros."""
    moment_format = config.moment_format
    field_dtypes = moment_format.get_dtypes(param.dtype)
    stored = {field: sharding.fill_like(param, 0, dtype) for field, dtype in field_dtypes.items()}
    if not dtypes.is_trainable(param.dtype):
        return stored
    shapes = side_fields.get_shapes(
        moment_format, config.rule, param.shape, layer_axes, matrix_axes
    )
    real_dtype = dtypes.get_compute_dtype(param.dtype, real=True)
    stored |= {field: side_fields.make_zeros(param, x, real_dtype) for field, x in shapes.items()}
    rule, layer_axes = rule_calls.bind_rule(config.rule, layer_axes, matrix_axes)
    values = {
        name: _compute_initial_value(spec, param, layer_axes, shapes.get(name))
        for name, spec in rule.state_specs.items()
        if not is_zero(spec.initial_value) and (spec.shape is None or name in shapes)
    }
    return _encode_initial_values(moment_format, stored, values, ratio_unit) if values else stored


def _compute_initial_value(
    spec: StateSpec, param: Array, layer_axes: Axes, stored_shape: tuple[int, ...] | None
) -> Array | float:
    if not callable(spec.initial_value):
        return spec.initial_value
    compute_value = spec.initial_value
    layer_shape = rule_calls.get_layer_shape(stored_shape or param.shape, layer_axes)
    compute_layer = lambda layer: jnp.broadcast_to(compute_value(layer), layer_shape)  # noqa: E731
    return rule_calls.map_layers(compute_layer, layer_axes)(dtypes.upcast(param))


@functools.partial(jax.jit, static_argnums=0)
def _encode_initial_values(
    moment_format: MomentFormat, stored: Arrays, values: Arrays, ratio_unit: Array | None
) -> Arrays:
    state = moment_format.decode_state(stored, ratio_unit)
    state |= {name: state[name] + x.astype(state[name].dtype) for name, x in values.items()}
    # Zero noise gives equal values the same code.
    zero_noise = noise.Noise(noise.NoiseClock(np.uint32(0), np.uint32(0)), jnp.uint32(0))  # type: ignore[arg-type]
    return moment_format.encode_state(state, stored, ratio_unit, zero_noise)


def match_mapped_state(state: OptState, params: Params) -> OptState:
    """Gives the state that `optax.tree_map_params` requests the fields of the real state.

    That function calls `init` with a placeholder that has no leaves, to learn the structure.
    """
    if jax.tree.leaves(params):
        return state
    mapped = find_states(_optax_compat.find_mapped_state())
    real_states = [node for node, _ in mapped if type(node) is type(state)]
    _, moment_format, weight_format = type(state)._layout
    fields = {}
    # Several states of one class cannot be told apart. One leaf then stands for a whole field.
    for field in moment_format.side_fields if moment_format and real_states else ():
        fields[field] = getattr(real_states[0], field) if len(real_states) == 1 else 0
    if any(weight_format.has_fields(node) for node in real_states):
        fields |= weight_format.init_fields(params)
    return state._replace(**fields)
