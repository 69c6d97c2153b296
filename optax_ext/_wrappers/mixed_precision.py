"""Any Optax transformation, run in float32 over low-precision weights."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import OptState, Params, Updates

from optax_ext import _optax_compat
from optax_ext._engine import arguments, initial_state, validation
from optax_ext._engine.leaf_update import select_if
from optax_ext._engine.state import MIXED_PRECISION, StateLayout, find_states, get_state_class
from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    run_transformation,
)
from optax_ext._engine.tree_update import OptimizerConfig, update_tree
from optax_ext._optimizers.sgd import Sgd
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import (
    COUNTER_FIELD,
    MASTER,
    UNROUNDED,
    WeightFormat,
    WeightsName,
)
from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Path
from optax_ext._wrappers.float32_chain import Float32Chain, upcast_gradients, upcast_params


@dataclasses.dataclass(eq=False, repr=False)
class MixedPrecision(Transformation):
    """If `weight_format` is None, it is the one that the optimizers inside ask for."""

    name: str
    inner: AnyTransformation
    weight_format: WeightFormat | None

    def init(self, params: Params) -> OptState:
        validation.validate_params(params)
        _optax_compat.validate_init(self.name, params)
        params = trees.to_arrays(params)
        weights = jax.tree.map(dtypes.upcast, upcast_params(self.name, self.inner, params))
        inner_state = self.inner.init(weights)
        weight_format = self._select_format(inner_state)
        if dtypes.has_low_precision(params):
            self._validate_inner_formats(inner_state, weight_format)
        state_class = get_state_class(StateLayout(MIXED_PRECISION, None, weight_format))
        state = state_class(inner_state, **initial_state.make_weight_fields(weight_format, params))
        return initial_state.match_mapped_state(state, params)

    def _select_format(self, inner_state: OptState) -> WeightFormat:
        requested = (x for x in _list_formats(inner_state) if x != MASTER)
        return self.weight_format or next(requested, MASTER)

    def _validate_inner_formats(self, inner_state: OptState, weight_format: WeightFormat) -> None:
        for name in {x.name for x in _list_formats(inner_state)} - {
            MASTER.name,
            weight_format.name,
        }:
            raise ValueError(
                f'weights="{name}" has no effect inside {self.name}, where all weights are '
                f'float32. Pass it to the wrapper: {self.name}(..., weights="{name}").'
            )
        partitions = trees.find_nodes(inner_state, lambda x: isinstance(x, optax.PartitionState))
        if self.weight_format is None and any(len({*_list_formats(x)}) > 1 for x in partitions):
            raise ValueError(
                "the groups of a partition ask for different weight formats, but this chain rounds "
                'every leaf itself. Choose one with chain(..., weights="stochastic"), or end the '
                "chain with a partition of optax_ext optimizers, which then keep their own."
            )

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        params, gradients = trees.to_arrays((trees.filter_arrays(params), gradients))
        weight_format = self._select_format(getattr(state, "inner_state", None))
        state_class = get_state_class(StateLayout(MIXED_PRECISION, None, weight_format))
        tree = gradients if params is None else params
        validation.validate_state_class(self.name, state, state_class, lambda: self.init(tree))
        _optax_compat.validate_update(self.name, params, gradients)
        if params is None:
            validation.validate_params_are_optional(self.name, state, weight_format)
            gradients = upcast_gradients(gradients, gradients)
            steps, inner_state = run_transformation(
                self.inner, gradients, state.inner_state, None, options
            )
            return steps, state._replace(inner_state=inner_state)

        fields = {field: getattr(state, field) for field in weight_format.fields}
        param_by_path = trees.flatten_by_path(params)
        extensions = validation.read_extensions(weight_format, fields, param_by_path)
        weights = {
            p: weight_format.decode_weight(x, extensions.get(p)) for p, x in param_by_path.items()
        }
        gradient_by_path = _align_gradients(gradients, state, params)
        steps, inner_state = self._run_inner(
            gradients,
            state.inner_state,
            trees.replace_leaves(params, weights),
            options,
            gradient_by_path,
        )

        # Each step goes through plain SGD at a learning rate of -1, which only rounds it.
        step_by_path = trees.flatten_by_path(steps)
        trained = {path: g for path, g in gradient_by_path.items() if g is not None}
        stepped = {path: step_by_path[path] for path in trained if path in step_by_path}
        validation.assert_same_paths("inner optimizer's updates", stepped, "parameters", trained)
        steps = dict.fromkeys(gradient_by_path) | {
            path: _match_update_dtype(step_by_path[path], gradient, param_by_path[path])
            for path, gradient in trained.items()
        }
        config = OptimizerConfig(
            Sgd(),
            -1.0,
            MomentFormat("32bit", ()),
            weight_format,
            enabled=options.enabled,
            returns_params=options.returns_params,
        )
        output, new_fields = update_tree(
            trees.split_static_leaves(config),
            trees.replace_leaves(params, steps),
            fields | {"count": jnp.zeros((), jnp.int32)},
            params,
        )
        del new_fields["count"]
        if (counter := fields.get(COUNTER_FIELD)) is not None:
            has_stepped = _has_stepped(inner_state)
            new_fields[COUNTER_FIELD] = select_if(has_stepped, new_fields[COUNTER_FIELD], counter)
        if (
            not options.returns_params
            and trees.flatten_by_path(gradients).keys() == param_by_path.keys()
        ):
            output = trees.replace_leaves(gradients, trees.flatten_by_path(output))
        return output, state_class(inner_state, **new_fields)

    def _run_inner(
        self,
        gradients: Updates,
        state: OptState,
        weights: Params,
        options: UpdateOptions,
        gradient_by_path: dict[Path, Array | None],
    ) -> tuple[Updates, OptState]:
        """Runs the inner transformation, and names a `None` gradient that it cannot handle."""
        if not isinstance(self.inner, Float32Chain):  # A chain upcasts them only where needed.
            gradients = upcast_gradients(gradients, _get_trained_params(weights))
        extra_args = jax.tree.map(dtypes.upcast_low_precision, options.extra_args)
        options = UpdateOptions(extra_args, options.enabled)
        gradient_paths = trees.flatten_by_path(_match_param_structure(gradients, weights))
        missing_path = next((path for path in gradient_by_path if path not in gradient_paths), None)
        if missing_path is None:
            return run_transformation(self.inner, gradients, state, weights, options)
        mismatch = validation.MismatchError(
            f"gradient of {trees.format_path(missing_path)} is None, and the optimizer inside "
            f"{self.name} cannot keep its state for that leaf. Freeze the leaf with "
            "optax_ext.partition."
        )
        try:
            steps, new_state = run_transformation(self.inner, gradients, state, weights, options)
        except validation.MismatchError:
            raise
        except ValueError as error:
            raise mismatch from error
        if trees.flatten_by_path(new_state).keys() != trees.flatten_by_path(state).keys():
            raise mismatch
        return steps, new_state


def _list_formats(state: OptState) -> list[WeightFormat]:
    """The weight format of each optimizer in `state` that rounds its steps."""
    formats = (layout.weight_format for _, layout in find_states(state))
    return [weight_format for weight_format in formats if weight_format != UNROUNDED]


def _get_trained_params(params: Params) -> Params:
    """The part of the parameters that gradients are taken of."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def _match_param_structure(gradients: Updates, params: Params) -> Updates:
    is_pair = isinstance(params, optax.LookaheadParams)
    return optax.LookaheadParams(gradients, gradients) if is_pair else gradients


def _align_gradients(
    gradients: Updates, state: OptState, params: Params
) -> dict[Path, Array | None]:
    """The gradient of each parameter, or None for one that does not train."""
    param_by_path = trees.flatten_by_path(params)
    aligned = validation.align_gradients(
        _match_param_structure(gradients, params), "parameters", param_by_path
    )
    private_state_class = optax.contrib.DifferentiallyPrivateAggregateState
    is_per_example = bool(
        trees.find_nodes(state, lambda node: isinstance(node, private_state_class))
    )
    for path, gradient in aligned.items():
        if gradient is not None:
            example = jax.ShapeDtypeStruct(gradient.shape[is_per_example:], gradient.dtype)
            validation.assert_same_shape(
                path, "gradient", example, "parameter", param_by_path[path]
            )
            validation.validate_gradient_dtype(path, gradient, param_by_path[path].dtype)
    return {
        p: g if dtypes.is_trainable(param_by_path[p].dtype) else None for p, g in aligned.items()
    }


def _match_update_dtype(step: Array, gradient: Array, param: Array) -> Array:
    """`step` in float32 or wider, typed so that it has the update dtype of `gradient`."""
    dtype = dtypes.get_update_dtype(gradient, param.dtype)
    step = step.astype(dtypes.get_compute_dtype(dtype))
    return dtypes.to_weak_type(step) if dtype in dtypes.LOW_PRECISION else step


def _has_stepped(state: OptState) -> Array | None:
    """False while a `MultiSteps` only accumulates. Its real steps then get consecutive noise."""
    while type(state) is tuple and state:
        state = state[-1]
    return state.mini_step == 0 if isinstance(state, optax.MultiStepsState) else None


def mixed_precision(
    inner: AnyTransformation, weights: WeightsName = "master"
) -> optax.GradientTransformationExtraArgs:
    """Makes any transformation's steps correct for bfloat16 and float16 parameters.

        step = inner(float32(g), float32(p))
        p = round(float32(p) + step)

    Optax's own optimizers and wrappers need only be taken from `optax_ext`. This is for the others.
    `inner` sees float32 parameters and gradients, so its state is float32 too, and this library's
    optimizers keep no master copy of their own inside it. Extra arguments of `update` pass through.
    Micikevicius et al., "Mixed Precision Training", 2018, arXiv:1710.03740; Zamirai et al.,
    "Revisiting BFloat16 Training", 2020, arXiv:2010.06192.

    Args:
        inner: The whole optimizer, up to and including the last change to the step.
        weights: `"master"` takes `float32(p)` from a copy in the state, `"residual"` from `p` and
            one more byte, and `"stochastic"` from `p` alone, which it rounds at random.

    Returns:
        A transformation whose state has that of `inner` as `inner_state`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, p = ox.mixed_precision(optax.rmsprop(1e-3)), jnp.ones((), jnp.bfloat16)
        >>> state, step = tx.init(p), ox.make_step(tx)
        >>> for _ in range(500):
        ...     p, state = step(p, state, jnp.ones_like(p))
        >>> round(float(p), 2)
        0.49
    """
    inner = arguments.parse_transformation(inner)
    weight_format = arguments.parse_weight_format(weights)
    return MixedPrecision("mixed_precision", inner, weight_format).to_optax()
