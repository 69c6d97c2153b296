"""What this library's transformations do besides `update`: skip in place, and write parameters."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from optax import OptState, Params, Updates

from optax_ext import _xla
from optax_ext._engine.leaf_update import select_if
from optax_ext._engine.state import get_layout
from optax_ext._optax_compat import CONTAINER_STATES, NativeTransformation
from optax_ext._utils import sharding, trees
from optax_ext._utils.trees import Leaves, Tree

type AnyTransformation = optax.GradientTransformation | optax.MultiSteps | Transformation
"""A gradient transformation from Optax, from this library or from any other."""


class UpdateOptions(NamedTuple):
    """How a transformation is run.

    Attributes:
        extra_args: The keyword arguments of `update`.
        enabled: If given and false, the step changes no bit of the parameters or the state.
        returns_params: Whether the result holds the new parameters instead of updates.
    """

    extra_args: Mapping[str, object]
    enabled: Array | None = None
    returns_params: bool = False

    def add_condition(self, condition: Array) -> "UpdateOptions":
        enabled = condition if self.enabled is None else self.enabled & condition
        return self._replace(enabled=enabled)


class Transformation(NativeTransformation, abc.ABC):
    """The base class of this library's transformations.

    A factory returns its bound `init` and `update` in Optax's type. See `unwrap_transformation`.
    """

    @abc.abstractmethod
    def init(self, params: Params) -> OptState: ...

    @abc.abstractmethod
    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]: ...

    def update(
        self, updates: Updates, state: OptState, params: Params | None = None, **extra_args: object
    ) -> tuple[Updates, OptState]:
        """Returns the updates and the next state, like any Optax transformation."""
        if isinstance(state, _GatedState):
            options = UpdateOptions(extra_args, state.enabled)
            updates, new_state = self.run_update(updates, state.state, params, options)
            return updates, state._replace(state=new_state)
        return self.run_update(updates, state, params, UpdateOptions(extra_args))

    def to_optax(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)


def unwrap_transformation(update: Callable[..., object]) -> Transformation | None:
    """The `Transformation` whose `update` method this is, if any."""
    is_native = getattr(update, "__func__", None) is Transformation.update
    return update.__self__ if is_native else None  # type: ignore[attr-defined]


class _GatedState(NamedTuple):
    """An optimizer's state with `UpdateOptions.enabled`, to pass through Optax's wrappers."""

    state: OptState
    enabled: Array

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name)


def _gate_states(state: OptState, enabled: Array) -> OptState:
    def is_opaque(node: object) -> bool:
        return not (type(node) in (tuple, *CONTAINER_STATES) or isinstance(node, dict))

    def gate_node(node: OptState) -> OptState:
        if isinstance(node, _GatedState):
            return _GatedState(node.state, node.enabled & enabled)
        return node if get_layout(node) is None else _GatedState(node, enabled)

    return jax.tree.map(gate_node, state, is_leaf=is_opaque)


def select_state(enabled: Array | None, new: OptState, old: OptState) -> OptState:
    """`new` with the dtypes of `old`, or `old` if `enabled` is false."""

    def select_node(new: OptState, old: OptState) -> OptState:
        if isinstance(new, _GatedState):  # The optimizer has made the selection itself.
            return old._replace(state=new.state) if isinstance(old, _GatedState) else new.state
        return select_if(enabled, jnp.asarray(new, jnp.result_type(old)), old)

    return jax.tree.map(select_node, new, old, is_leaf=lambda node: isinstance(node, _GatedState))


def run_transformation(
    tx: AnyTransformation,
    gradients: Updates,
    state: OptState,
    params: Params | None,
    options: UpdateOptions,
) -> tuple[Updates, OptState]:
    """Runs any transformation with `options`. This library's do so in place, also when nested."""
    native = unwrap_transformation(tx.update)
    if native is not None and isinstance(state, _GatedState):
        options = options.add_condition(state.enabled)
        output, new_state = native.run_update(gradients, state.state, params, options)
        return output, state._replace(state=new_state)
    if native is not None:
        return native.run_update(gradients, state, params, options)

    if options.enabled is None:
        updates, state = tx.update(gradients, state, params, **options.extra_args)
    else:
        gated_state = _gate_states(state, options.enabled)
        updates, new_state = tx.update(gradients, gated_state, params, **options.extra_args)
        state = select_state(options.enabled, new_state, state)
    return make_output(updates, params, options), state


def make_output(updates: Updates, params: Params | None, options: UpdateOptions) -> Updates:
    """The output that `options` asks for, from `updates` that were computed without them."""
    if options.enabled is not None:
        updates = jax.tree.map(functools.partial(select_if, options.enabled), updates)
    return apply_updates(params, updates) if options.returns_params else updates


def make_update_tree(updates: Leaves, gradients: Updates, params: Params) -> Updates:
    """`updates` in the structure of `gradients`, or of `params` if some gradients are None."""
    if len(jax.tree.leaves(gradients)) == len(updates):
        return trees.replace_leaves(gradients, updates)
    return trees.replace_leaves(params, updates)


def apply_updates(params: Params, updates: Updates) -> Params:
    """`optax.apply_updates`, with the same results, and faster for bfloat16 on a CPU.

    Args:
        params: A tree of parameters.
        updates: A tree of the same structure. A None leaves its parameter unchanged.

    Returns:
        Each parameter plus its update, in the dtype of the parameter. A `jax.Ref` is overwritten
        and returned.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> ox.apply_updates({"w": jnp.ones(2)}, {"w": jnp.array([0.5, -1])})["w"].tolist()
        [1.5, 0.0]
    """
    structure: Tree
    nodes, structure = jax.tree.flatten(params, is_leaf=lambda node: node is None)
    steps = structure.flatten_up_to(updates)
    indices = [i for i, node in enumerate(nodes) if node is not None and steps[i] is not None]
    sums = _add_updates(*trees.to_arrays([[tree[i] for i in indices] for tree in (nodes, steps)]))
    for i, new_param in zip(indices, sums, strict=True):
        if isinstance(nodes[i], jax.Ref):
            nodes[i][...] = new_param
        else:
            is_array = isinstance(nodes[i], Array)
            nodes[i] = sharding.match_sharding(new_param, nodes[i]) if is_array else new_param
    return structure.unflatten(nodes)


@jax.jit
def _add_updates(params: list[Array], updates: list[Array]) -> list[Array]:
    sums = _xla.run_on_backend(lambda backend: backend.add_updates(params, updates))
    # A scalar that lost its weak type would make the next step trace again.
    return [lax.full_like(x, y) if x.ndim == 0 else y for x, y in zip(params, sums, strict=True)]
