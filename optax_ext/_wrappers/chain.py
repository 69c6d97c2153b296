"""`optax.chain` in float32, with one rounding at the end."""

import contextlib
import dataclasses
import functools

import jax
import optax
from optax import OptState, Params, Updates

from optax_ext._engine import arguments
from optax_ext._engine.state import MIXED_PRECISION, StateLayout, decode_weights, get_state_class
from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    run_transformation,
    unwrap_transformation,
)
from optax_ext._engine.validation import validate_state_class
from optax_ext._optax_compat import Role, UpdateFunction, inspect_update
from optax_ext._storage.weight_formats import MASTER, WeightsName
from optax_ext._utils import dtypes, trees
from optax_ext._wrappers.adapter import Float32Adapter, MemberAdapter, OptimizerAdapter
from optax_ext._wrappers.apply_if_finite import ApplyIfFinite
from optax_ext._wrappers.clipping import ClipByGlobalNorm
from optax_ext._wrappers.float32_chain import Float32Chain, upcast_params, validate_state_length
from optax_ext._wrappers.inject_hyperparams import InjectHyperparams
from optax_ext._wrappers.mixed_precision import MixedPrecision
from optax_ext._wrappers.multi_steps import MultiSteps
from optax_ext._wrappers.roles import get_role

_PREPROCESSOR_STATE = get_state_class(StateLayout(MIXED_PRECISION, None, MASTER))
_receives_steps = jax.make_user_context(default_value=False)
"""Whether a `PreprocessorChain` ends a chain that makes steps, at any depth of wrappers."""


@dataclasses.dataclass(eq=False, repr=False)
class OptimizerChain(Transformation):
    """A chain whose last member rounds its own step. Its state is that of `optax.chain`."""

    prefix: Float32Chain
    last: AnyTransformation

    @functools.cached_property
    def role(self) -> Role:
        roles = {self.prefix.role, get_role(self.last.update)}
        return Role.PREPROCESSOR if roles == {Role.PREPROCESSOR} else Role.OPTIMIZER

    def _enter_last(self) -> contextlib.AbstractContextManager[None]:
        is_optimizer = Role.OPTIMIZER is get_role(self.last.update)
        passes_steps = self.role is Role.OPTIMIZER and not is_optimizer
        return _receives_steps(True) if passes_steps else contextlib.nullcontext()

    def init(self, params: Params) -> OptState:
        with self._enter_last():
            last_state = self.last.init(params)
        natives = (unwrap_transformation(member.update) for member in self.prefix.members)
        if not all(isinstance(x, ClipByGlobalNorm) for x in natives):  # Clipping needs no copy.
            params = upcast_params("chain", self.prefix, trees.to_arrays(params))
            params = jax.tree.map(dtypes.upcast, params)
        return (*self.prefix.init(params), last_state)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        validate_state_length(state, len(self.prefix.members) + 1)
        *prefix_state, last_state = state
        gradients = trees.to_arrays(gradients)
        weights = params
        if params is not None:
            weights = decode_weights(trees.filter_arrays(params), last_state)
        processed, prefix_state = run_transformation(
            self.prefix, gradients, prefix_state, weights, options._replace(returns_params=False)
        )

        inputs, outputs = trees.flatten_by_path(gradients), trees.flatten_by_path(processed)
        typed = {
            p: dtypes.keep_update_dtype(inputs[p], x) for p, x in outputs.items() if p in inputs
        }
        with self._enter_last():
            output, last_state = run_transformation(
                self.last, trees.replace_leaves(processed, typed), last_state, params, options
            )
        return output, (*prefix_state, last_state)


class PreprocessorChain(MixedPrecision):
    """A chain without a learning rate. It has a master copy only if it receives steps."""

    role = Role.PREPROCESSOR

    def init(self, params: Params) -> OptState:
        if _receives_steps.value:
            return super().init(params)
        return _PREPROCESSOR_STATE(Float32Adapter(self.name, self.inner).init(params), None)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        if _receives_steps.value:
            return super().run_update(gradients, state, params, options)
        validate_state_class(self.name, state, _PREPROCESSOR_STATE)
        adapter = Float32Adapter(self.name, self.inner)
        output, inner_state = adapter.run_update(gradients, state.inner_state, params, options)
        return output, state._replace(inner_state=inner_state)


def _counts_as_optimizer(update: UpdateFunction) -> bool:
    """The rule that selects a chain's state layout. Changing it would invalidate checkpoints."""
    member, native = inspect_update(update), unwrap_transformation(update)
    is_container = member.factory in ("partition", "with_extra_args_support")
    if is_container or isinstance(native, MultiSteps | ApplyIfFinite):
        updates = member.list_updates()
        # A wrapper's own adapter does not count, because release 0.2.0 had none.
        is_adapted = native and isinstance(unwrap_transformation(updates[0]), MemberAdapter)
        return bool(updates) and not is_adapted and all(map(_counts_as_optimizer, updates))
    if isinstance(native, Float32Adapter):
        return _counts_as_optimizer(native.inner.update)
    if native is None:  # This includes a jitted `update` of this library.
        return member.factory == "set_to_zero"
    is_chain = isinstance(native, OptimizerChain | PreprocessorChain)
    return is_chain or get_role(update) is Role.OPTIMIZER


def _has_adapter(update: UpdateFunction) -> bool:
    """Whether a chain with this member is free to use Optax's layout, having no released one."""
    member = inspect_update(update)
    if member.factory:
        return any(map(_has_adapter, member.list_updates()))
    return isinstance(member.native, Float32Adapter | OptimizerAdapter | InjectHyperparams)


def chain(
    *members: AnyTransformation, weights: WeightsName | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain` that is correct in low precision, for any members in any order.

    Every member works in float32, whichever library it is from, and the step is rounded onto the
    weight once, at the end. There is at most one master copy. A member that only observes, such as
    `snapshot`, sees the step before it is rounded.

    A chain that only preprocesses gradients returns them without that rounding. Such a chain has no
    `weights`, no optimizer, no `scale`, `scale_by_schedule` or `scale_by_learning_rate`, and no
    member from outside Optax and this library.

    Args:
        *members: The transformations, in order.
        weights: `"master"`, `"stochastic"` or `"residual"`. By default, what the members request.

    Returns:
        A transformation. If its only optimizer comes last and `weights` is not given, its state is
        a tuple as in Optax. Otherwise that tuple may be the field `inner_state`; `tree.get` finds a
        value in either.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.chain(ox.scale_by_adam(), ox.add_decayed_weights(0), ox.scale(-1e-3))
        >>> p = jnp.ones((), jnp.bfloat16)
        >>> state, step = tx.init(p), ox.make_step(tx)
        >>> for _ in range(500):
        ...     p, state = step(p, state, jnp.ones_like(p))
        >>> float(p)
        0.5
    """
    if not members:
        raise ValueError("chain needs at least one transformation.")
    *prefix, last = map(arguments.parse_transformation, members)
    inner = Float32Chain((*prefix, last))
    if weights is not None:
        return MixedPrecision("chain", inner, arguments.parse_weight_format(weights)).to_optax()

    *prefix_counts, last_counts = (_counts_as_optimizer(x.update) for x in inner.members)
    if last_counts and not any(prefix_counts):
        return OptimizerChain(Float32Chain(tuple(prefix)), last).to_optax()
    has_adapter = any(_has_adapter(member.update) for member in inner.members)
    if inner.role is not Role.PREPROCESSOR:
        wrapper_class = OptimizerAdapter if has_adapter else MixedPrecision
        return wrapper_class("chain", inner, None).to_optax()
    if has_adapter:
        return Float32Adapter("chain", inner).to_optax()
    return PreprocessorChain("chain", inner, None).to_optax()
