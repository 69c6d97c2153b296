"""One step for a whole tree: validates and aligns the leaves, computes the scalars, updates each.

Every optimizer runs through `update_tree`, and so do `mixed_precision` and `MultiSteps`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from optax import Params, Updates

from optax_ext import _xla
from optax_ext._engine import layer_loop, side_fields, validation
from optax_ext._engine.leaf_update import LeafResult, select_if, update_leaf
from optax_ext._engine.step import Leaf, LeafInfo, Step
from optax_ext._engine.transformation import apply_updates, make_update_tree
from optax_ext._storage import noise
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import COUNTER_FIELD, WeightFormat
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, find_largest_matrix
from optax_ext._utils.trees import Arrays, Path, SplitTree, Tree, pytree_dataclass
from optax_ext.rules import TrustRatio, UpdateRule, WeightDecay

Fields = dict[str, Tree]
"""A state by field name: `count`, and the fields of the moment and weight formats."""


@pytree_dataclass
class OptimizerConfig:
    """The arguments of `make_optimizer`. `update_tree` needs its schedules evaluated.

    Attributes:
        undecayed_paths: The paths that `mask` excludes from weight decay.
        layer_axes: Pairs of a path and the axes along which that leaf stacks layers.
        matrix_axes: Pairs of a path and the axes of its matrices, if they are not the longest two.
        enabled: As in `UpdateOptions`.
        returns_params: As in `UpdateOptions`.
    """

    rule: UpdateRule
    learning_rate: optax.ScalarOrSchedule
    moment_format: MomentFormat
    weight_format: WeightFormat
    weight_decays: tuple[WeightDecay, ...] = ()
    trust_ratio: TrustRatio | None = None
    maximize: bool = False
    first_count: int | Array = 1
    skip_nonfinite: bool = False
    undecayed_paths: frozenset[Path] = frozenset()
    layer_axes: frozenset[tuple[Path, Axes]] = frozenset()
    matrix_axes: frozenset[tuple[Path, MatrixAxes]] = frozenset()
    enabled: Array | None = None
    returns_params: bool = False


@jax.jit
@jax.numpy_dtype_promotion("standard")
def update_tree(
    split_config: SplitTree, gradients: Updates, state: Fields, params: Params | None
) -> tuple[Updates, Fields]:
    """The updates, or the new parameters if the config asks for them, and the next state."""
    config: OptimizerConfig = split_config.merge_leaves()
    reduced_params = {
        p: x
        for p, x in trees.flatten_by_path(params).items()
        if jax.typeof(x).sharding.spec.reduced
    }
    gradients, state, params = arguments = trees.to_arrays((gradients, state, params))
    spaces = {jax.typeof(x).memory_space for x in jax.tree.leaves(arguments)}
    if is_offloaded := spaces != {jax.memory.Space.Device}:
        gradients, state, params = sharding.to_device_memory(arguments)
    reference, leaves, outputs = _align_leaves(config, gradients, state, params)

    ratio_unit, noise_count = state.get("ratio_unit"), state["count"]
    if (codec := config.moment_format.pair_codec) and (pair := config.rule.moment_pair):
        ratio_unit, noise_count = codec.update_ratio_unit(pair, ratio_unit, noise_count)

    groups: dict[np.dtype, dict[Path, Leaf]] = {}
    for path, leaf in leaves.items():
        # Packed moments have the range of float32, whatever the dtype of the leaf.
        dtype = np.dtype(np.float32) if config.moment_format.is_packed else leaf.info.dtype
        groups.setdefault(dtypes.get_compute_dtype(dtype, real=True), {})[path] = leaf
    results: dict[Path, LeafResult] = {}
    for dtype, group in groups.items():
        step = _make_step(config, state, dtype, ratio_unit, noise_count)
        results |= zip(group, update_leaves(step, list(group.values())), strict=True)

    inputs = trees.flatten_by_path(gradients) | trees.flatten_by_path(params) | reduced_params
    outputs |= {p: sharding.match_sharding(x.output, inputs[p]) for p, x in results.items()}
    if config.returns_params:
        updates = {path: outputs[path] for path, x in leaves.items() if not x.info.returns_param}
        new_params = apply_updates({path: inputs[path] for path in updates}, updates)
        output = trees.replace_leaves(params, {path: outputs[path] for path in leaves} | new_params)
    else:
        output = make_update_tree(outputs, gradients, reference)
    new_state = _make_next_state(config, state, ratio_unit, results)
    if is_offloaded:
        output = sharding.match_memory_space(output, arguments[0 if params is None else 2])
        new_state = sharding.match_memory_space(new_state, arguments[1])
    return output, new_state


def update_leaves(step: Step, leaves: Sequence[Leaf]) -> list[LeafResult]:
    """`update_leaf` for each leaf, as the back end of the target platform schedules it."""
    selected = _xla.use_backend.value
    branches: dict[str, Callable[[], list[LeafResult]]] = {}
    for platform, backend in (
        {"default": selected} if selected else _xla.PLATFORM_BACKENDS
    ).items():
        bound_step = dataclasses.replace(step, backend=backend)
        if step.rule.uses_matrix_products and backend.loops_over_layers:
            branches[platform] = functools.partial(layer_loop.update_leaves, bound_step, leaves)
        else:
            split_step = trees.split_static_leaves(bound_step)
            branches[platform] = functools.partial(
                backend.map_leaves, update_leaf, split_step, leaves
            )
    return branches["default"]() if selected else lax.platform_dependent(**branches)


def _align_leaves(
    config: OptimizerConfig, gradients: Updates, state: Fields, params: Params | None
) -> tuple[Tree, dict[Path, Leaf], trees.Leaves]:
    """A tree with every path, the trainable leaves, and zero updates for the other leaves."""
    moment_format, weight_format, rule = config.moment_format, config.weight_format, config.rule
    references = {f"state's {field}": state[field] for field in moment_format.fields}
    references |= {} if params is None else {"parameters": params}
    reference_name, reference = next(iter(references.items()), ("gradients", gradients))
    paths = trees.flatten_by_path(reference)
    gradient_by_path = validation.align_gradients(gradients, reference_name, paths)
    stored_by_field = {field: trees.flatten_by_path(state[field]) for field in moment_format.fields}
    for field, arrays in stored_by_field.items():
        validation.assert_same_paths(f"state's {field}", arrays, reference_name, paths)
    param_by_path, extensions = {}, {}
    if params is not None:
        param_by_path = trees.flatten_by_path(params)
        if param_by_path.keys() != paths.keys():
            param_by_path = validation.align_params(params, gradients, reference_name, paths)
        validation.validate_params(params)
        extensions = validation.read_extensions(weight_format, state, param_by_path)

    leaves, zero_updates = {}, {}
    all_layer_axes, all_matrix_axes = dict(config.layer_axes), dict(config.matrix_axes)
    rounds_weights = state.get(COUNTER_FIELD) is not None
    for index, path in enumerate(paths):
        gradient, param = gradient_by_path[path], param_by_path.get(path)
        stored = {field: arrays[path] for field, arrays in stored_by_field.items()}
        dtype = (
            _infer_param_dtype(moment_format, gradient, stored) if param is None else param.dtype
        )
        validation.validate_leaf(path, moment_format, dtype, gradient, stored, param)
        if gradient is None or not dtypes.is_trainable(dtype):
            zero_updates[path] = jnp.zeros_like(paths[path], dtype)
            continue
        if np.ndim(config.learning_rate):
            validation.validate_learning_rate(path, config.learning_rate, gradient.shape)

        # The step runs where the state is, which may be sharded although the parameter is not.
        for array in jax.tree.leaves((stored, extensions.get(path)))[:1]:
            gradient, param = (sharding.match_sharding(x, array) for x in (gradient, param))
        assert gradient is not None
        layer_axes, matrix_axes = all_layer_axes.get(path, ()), MatrixAxes()
        if moment_format.side_fields or not rule.elementwise:
            matrix_axes = all_matrix_axes.get(path) or find_largest_matrix(
                gradient.shape, layer_axes
            )
            side_arrays = side_fields.read_arrays(moment_format.side_fields, state, path)
            shapes = side_fields.get_shapes(
                moment_format, rule, gradient.shape, layer_axes, matrix_axes
            )
            side_fields.validate_arrays(path, side_arrays, shapes)
            stored |= side_arrays

        is_rounded = rounds_weights and dtype in dtypes.LOW_PRECISION
        info = LeafInfo(
            gradient.shape,
            dtype,
            dtypes.get_update_dtype(gradient_by_path[path], dtype),
            is_decayed=path not in config.undecayed_paths,
            returns_param=config.returns_params and (is_rounded or rule.uses_matrix_products),
            layer_axes=layer_axes,
            matrix_axes=matrix_axes,
        )
        seed = noise.make_seed(index) if is_rounded or moment_format.is_packed else None
        leaves[path] = Leaf(seed, gradient, stored, param, extensions.get(path), info)
    return reference, leaves, zero_updates


def _infer_param_dtype(
    moment_format: MomentFormat, gradient: Array | None, stored: Arrays
) -> np.dtype:
    """The dtype of a parameter that was not passed, and so is not of low precision."""
    if stored and not moment_format.holds_moments(stored):
        return np.dtype(bool) if gradient is None else gradient.dtype
    candidates = [x.dtype for x in (*list(stored.values())[:1], gradient) if x is not None]
    compute_dtypes = (dtype for dtype in candidates if dtypes.get_compute_dtype(dtype) == dtype)
    return next(compute_dtypes, np.dtype(np.float32))


def _make_step(
    config: OptimizerConfig,
    state: Fields,
    dtype: np.dtype,
    ratio_unit: Array | None,
    noise_count: Array,
) -> Step:
    """The scalars that leaves share, for those whose arithmetic is in the real `dtype`."""
    config = jax.tree.map(
        lambda x: x.astype(dtype) if isinstance(x, Array) and x.dtype.kind == "f" else x, config
    )
    rule, moment_format = config.rule, config.moment_format
    learning_rate = jnp.asarray(config.learning_rate, dtype)
    is_traced = any(isinstance(x, Array) for x in jax.tree.leaves(rule))
    if is_traced and (codec := moment_format.pair_codec) and (pair := rule.moment_pair):
        # Traced hyperparameters cannot be rejected. If they exceed a limit, the step is NaN.
        flags = [x.is_exceeded for x in codec.list_limits(pair) if isinstance(x.is_exceeded, Array)]
        if flags:
            learning_rate = jnp.where(functools.reduce(operator.or_, flags), jnp.nan, learning_rate)
    has_scalar_fields = not any(map(np.ndim, jax.tree.leaves((rule, learning_rate))))
    moment_clock = weight_clock = None
    if moment_format.is_packed:
        moment_clock = noise.make_clock(noise_count, noise.MOMENT_SHUFFLE_BITS)
    if state.get(COUNTER_FIELD) is not None:
        weight_clock = noise.make_clock(state[COUNTER_FIELD], noise.WEIGHT_SHUFFLE_BITS)
    return Step(
        rule,
        learning_rate,
        config.weight_decays,
        config.trust_ratio,
        config.maximize,
        config.skip_nonfinite,
        moment_format,
        config.weight_format,
        count=state["count"].astype(dtype) + config.first_count,
        is_elementwise=rule.elementwise and has_scalar_fields and not moment_format.scale_fields,
        old_ratio_unit=state.get("ratio_unit"),
        ratio_unit=ratio_unit,
        moment_clock=moment_clock,
        weight_clock=weight_clock,
        enabled=config.enabled,
    )


def _make_next_state(
    config: OptimizerConfig,
    state: Fields,
    ratio_unit: Array | None,
    results: dict[Path, LeafResult],
) -> Fields:
    scalars = {"count": optax.safe_increment(state["count"])}
    if ratio_unit is not None:
        scalars["ratio_unit"] = ratio_unit
    if state.get(COUNTER_FIELD) is not None:
        scalars[COUNTER_FIELD] = state[COUNTER_FIELD] + np.uint32(1)
    fields = {field: select_if(config.enabled, x, state[field]) for field, x in scalars.items()}
    for field in config.moment_format.fields:
        arrays = {path: result.stored[field] for path, result in results.items()}
        fields[field] = trees.replace_leaves(state[field], arrays)
    for field in config.moment_format.side_fields:
        arrays = {path: x.stored[field] for path, x in results.items() if field in x.stored}
        fields[field] = side_fields.replace_arrays(state[field], arrays)
    if field := config.weight_format.extension_field:  # type: ignore[assignment]
        arrays = {path: x.extension for path, x in results.items() if x.extension is not None}
        fields[field] = trees.replace_leaves(state[field], arrays)
    return state | fields
