"""The generic adapters, which make a transformation without a rule correct in low precision.

With float32 parameters and gradients they change nothing, so the state and the results are those
of the transformation inside.
"""

import dataclasses

import jax
import jax.numpy as jnp
from optax import OptState, Params, Updates

from optax_ext import _optax_compat
from optax_ext._engine import arguments
from optax_ext._engine.state import MIXED_PRECISION, find_states, get_layout
from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    apply_updates,
    run_transformation,
)
from optax_ext._engine.validation import MismatchError
from optax_ext._optax_compat import Role
from optax_ext._storage.weight_formats import MASTER, UNROUNDED, WeightsName
from optax_ext._utils import dtypes, trees
from optax_ext._wrappers.float32_chain import Float32Chain, upcast_params
from optax_ext._wrappers.mixed_precision import MixedPrecision
from optax_ext._wrappers.roles import get_role, is_set_to_zero


def upcast_tree(tree: Updates) -> Updates:
    """`tree` itself if it has no low-precision leaf, so that a chain can detect an observer."""
    return (
        jax.tree.map(dtypes.upcast_low_precision, tree) if dtypes.has_low_precision(tree) else tree
    )


def downcast_like(tree: Updates, reference: Updates) -> Updates:
    """`tree` with the dtype of each low-precision leaf of `reference` at the same path."""
    if not dtypes.has_low_precision(reference):
        return tree
    references = trees.flatten_by_path(reference)
    downcast = {
        path: x.astype(references[path].dtype)
        for path, x in trees.flatten_by_path(tree).items()
        if dtypes.has_low_precision(references.get(path))
    }
    return trees.replace_leaves(tree, downcast)


def run_in_float32(
    tx: AnyTransformation,
    gradients: Updates,
    state: OptState,
    params: Params | None,
    options: UpdateOptions,
) -> tuple[Updates, OptState]:
    """Runs `tx` on upcast arguments, and returns its float32 updates without applying them."""
    if not isinstance(tx, Float32Chain):  # A chain upcasts them only where needed.
        gradients = upcast_tree(gradients)
    options = UpdateOptions(upcast_tree(options.extra_args), options.enabled)
    return run_transformation(tx, gradients, state, upcast_tree(params), options)


@dataclasses.dataclass(eq=False, repr=False)
class Float32Adapter(Transformation):
    """Keeps the state and the arithmetic of `inner` in float32. It rounds onto no weight."""

    name: str
    inner: AnyTransformation

    @property
    def role(self) -> Role:
        return get_role(self.inner.update)

    def init(self, params: Params) -> OptState:
        return self.inner.init(upcast_params(self.name, self.inner, params))

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        updates, state = run_in_float32(self.inner, gradients, state, params, options)
        updates = downcast_like(updates, gradients)
        return apply_updates(params, updates) if options.returns_params else updates, state


def has_weight_fields(node: OptState) -> bool:
    """Whether `node` is the state of `mixed_precision` for some low-precision parameter."""
    layout = get_layout(node)
    return layout is not None and layout.name == MIXED_PRECISION and node[1] is not None


class OptimizerAdapter(MixedPrecision):
    """`mixed_precision`, if a parameter has low precision or `weight_format` is given."""

    def _is_required(self, params: Params) -> bool:
        return self.weight_format is not None or dtypes.has_low_precision(params)

    def init(self, params: Params) -> OptState:
        # `tree_map_params` passes a placeholder without leaves, and so without dtypes.
        mapped_state = None if jax.tree.leaves(params) else _optax_compat.find_mapped_state()
        is_mapped = any(has_weight_fields(node) for node, _ in find_states(mapped_state))
        return (
            super().init(params)
            if is_mapped or self._is_required(params)
            else self.inner.init(params)
        )

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        if not (self._is_required(params) or has_weight_fields(state)):
            updates, new_state = run_in_float32(self.inner, gradients, state, params, options)
            output = apply_updates(params, updates) if options.returns_params else updates
        elif get_layout(state) is None and isinstance(state, tuple):
            raise MismatchError(
                f"{self.name} was given a {type(state).__name__} as its state, which has no field "
                "for low-precision weights. Cast the parameters before calling init, or convert a "
                "saved state with optax_ext.upgrade_state(saved_state, tx.init(params))."
            )
        else:
            output, new_state = super().run_update(gradients, state, params, options)
        return output, _restore_dtypes(new_state, state)


class StepAdapter(OptimizerAdapter):
    """For a transformation that applies a learning rate, such as `scale`.

    Alone it is an optimizer. Its role makes a chain or a wrapper give it float32 parameters, so
    that it adds no weight fields there.
    """

    role = Role.UNROUNDED_STEP
    rounds_updates = True


class MemberAdapter(OptimizerAdapter):
    """For a wrapper's member whose role is unknown, as in `optax.inject_hyperparams`.

    If the member's state shows an optimizer of this library, that optimizer rounds its own steps.
    """

    def init(self, params: Params) -> OptState:
        if dtypes.has_low_precision(params):
            state = jax.eval_shape(self.inner.init, trees.filter_arrays(params))
            if _rounds_weights(state):
                return self.inner.init(params)
        return super().init(params)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        if _rounds_weights(state) and not has_weight_fields(state):
            return run_transformation(self.inner, gradients, state, params, options)
        return super().run_update(gradients, state, params, options)


def _rounds_weights(state: OptState) -> bool:
    """Whether an optimizer in `state` rounds steps onto some low-precision parameter."""
    return any(
        weight_format != UNROUNDED and weight_format.has_fields(node)
        for node, (_, _, weight_format) in find_states(state)
    )


def _restore_dtypes(new_state: OptState, state: OptState) -> OptState:
    """Optax's `sam` and `lookahead` select a state by multiplication, which promotes integers."""

    def has_moments(node: OptState) -> bool:
        return getattr(get_layout(node), "moment_format", None) is not None

    old_nodes = iter(trees.find_nodes(state, has_moments))

    def cast_node(node: OptState) -> OptState:
        return jax.tree.map(lambda x, y: x.astype(jnp.result_type(y)), node, next(old_nodes, node))

    return trees.map_nodes(new_state, has_moments, cast_node)


def make_optimizer_adapter(
    name: str, tx: AnyTransformation, weights: WeightsName = "master"
) -> OptimizerAdapter:
    """With `"master"`, an optimizer inside `tx` may still request another weight format."""
    weight_format = arguments.parse_weight_format(weights)
    inner = arguments.parse_transformation(tx)
    return OptimizerAdapter(name, inner, None if weight_format == MASTER else weight_format)


def adapt_member(name: str, tx: AnyTransformation) -> AnyTransformation:
    """`tx`, made correct for a wrapper that passes low-precision leaves on to it."""
    tx = arguments.parse_transformation(tx)
    role = get_role(tx.update)
    if role is Role.UNROUNDED_STEP:
        return MemberAdapter(name, tx, None).to_optax()
    is_native = _optax_compat.inspect_update(tx.update).native is not None
    if role is Role.PREPROCESSOR and not (is_native or is_set_to_zero(tx.update)):
        return Float32Adapter(name, tx).to_optax()
    return tx
