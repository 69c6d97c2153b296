"""Functions of a state whose structure depends on where an adapter has added weight fields."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import OptState, Params, Updates

from optax_ext._engine import validation
from optax_ext._engine.state import MIXED_PRECISION, decode_weights, find_states, get_layout
from optax_ext._optimizers.schedule_free import ScheduleFreeAdamw, compute_averages
from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Tree
from optax_ext._wrappers.adapter import has_weight_fields


def _is_wrapped(node: OptState) -> bool:
    return getattr(get_layout(node), "name", None) == MIXED_PRECISION


def _map_wrapped(
    function: Callable[[OptState, OptState], OptState], template: OptState, state: OptState
) -> OptState:
    """Replaces each outermost `mixed_precision` node of `template` by `function(node, other)`.

    `other` is the subtree of `state` in the same position.
    """
    return jax.tree.map(
        lambda node, other: function(node, other) if _is_wrapped(node) else node,
        template,
        state,
        is_leaf=lambda node: _is_wrapped(node) or not jax.tree.leaves(node, _is_wrapped),
    )


def upgrade_state(saved_state: OptState, initial_state: OptState) -> OptState:
    """Converts the state that an Optax transformation kept for bfloat16 or float16 parameters.

    This library keeps such a state in float32, together with the weights' master copy. For the
    optimizers that take `moments`, whose states have their own layouts, use `set_moments`.

    Args:
        saved_state: A state of Optax, or of `MultiSteps` or `apply_if_finite` around Optax's
            transformations in release 0.2.0. Optax's own `init` gives the target for restoring it.
            For that release's `chain` without a learning rate, add `weights="master"` to get one.
        initial_state: `tx.init(params)`, for the current parameters.

    Returns:
        A state like `initial_state`, with every value of `saved_state`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> p, old = jnp.ones((), jnp.bfloat16), optax.yogi(1e-3)
        >>> _, saved_state = old.update(p, old.init(p))
        >>> state = ox.upgrade_state(saved_state, ox.yogi(1e-3).init(p))
        >>> print(ox.tree.get(state, "count"), ox.tree.get(state, "nu").dtype)
        1 float32
    """

    def convert_node(node: OptState, saved: OptState) -> OptState:
        if _is_wrapped(node):
            saved_inner = saved.inner_state if _is_wrapped(saved) else saved
            source = saved if has_weight_fields(saved) and has_weight_fields(node) else node
            return source._replace(inner_state=upgrade_state(saved_inner, node.inner_state))
        if get_layout(node) is not None:
            # `narrow` marks low-precision parameters, which an adapter now hides from the node.
            if getattr(node, "narrow", True) is None and type(saved) is type(node):
                saved = saved._replace(narrow=None)
            return jax.tree.map(convert_node, node, saved)
        if jnp.shape(saved) != jnp.shape(node):
            raise ValueError(f"an array has shape {jnp.shape(saved)}, not {jnp.shape(node)}")
        return jnp.asarray(saved, jnp.result_type(node))

    try:
        return jax.tree.map(
            convert_node, initial_state, saved_state, is_leaf=lambda x: bool(get_layout(x))
        )
    except validation.MismatchError:
        raise
    except ValueError as error:
        raise validation.MismatchError(
            "saved_state and initial_state must come from the same transformation and the same "
            f"parameters, but {error}. To change the optimizer or its format, use set_moments."
        ) from error


def tree_map_params(
    initable: Any,
    f: Callable[..., Any],
    state: OptState,
    /,
    *rest: Tree,
    transform_non_params: Callable[..., Any] | None = None,
    is_leaf: Callable[[Params], bool] | None = None,
) -> OptState:
    """Applies `f` to each array of `state` that corresponds to a parameter, master copies included.

    Args:
        initable: The transformation that made `state`, or its `init`.
        f: A function of such an array and the corresponding leaf of each tree in `rest`.
        state: The optimizer state.
        *rest: Trees with the structure of the parameters.
        transform_non_params: A function for the other leaves. By default they are unchanged.
        is_leaf: As for `jax.tree.map`.

    Returns:
        A tree with the structure of `state`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.yogi(1e-3)
        >>> state = tx.init(jnp.ones(3, jnp.bfloat16))
        >>> ox.tree_map_params(tx, jnp.size, state).master
        3
    """

    # Without dtypes, every adapter adds weight fields if any adapter in `state` has them.
    def match_node(node: OptState, other: OptState) -> OptState:
        if not _is_wrapped(other):
            return _map_wrapped(match_node, node.inner_state, other)
        return node._replace(
            inner_state=_map_wrapped(match_node, node.inner_state, other.inner_state)
        )

    def init_template(placeholder: Params) -> OptState:
        return _map_wrapped(match_node, getattr(initable, "init", initable)(placeholder), state)

    return optax.tree_map_params(
        init_template, f, state, *rest, transform_non_params=transform_non_params, is_leaf=is_leaf
    )


def value_and_grad_from_state(
    value_fn: Callable[..., Any],
) -> Callable[..., tuple[Array, Updates]]:
    """Like `jax.value_and_grad`, but reuses the value and the gradient that a line search stored.

    A line search evaluates `value_fn` at float32 weights, and so does this function.

    Args:
        value_fn: A function from the parameters and any other arguments to a scalar.

    Returns:
        A function with the arguments of `value_fn` and the keyword `state`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> p = jnp.array(3, jnp.bfloat16)
        >>> print(*ox.value_and_grad_from_state(jnp.square)(p, state=ox.lbfgs().init(p)))
        9.0 6.0
    """
    evaluate = optax.value_and_grad_from_state(value_fn)

    def evaluate_weights(params: Params, *args: Any, state: OptState, **kwargs: Any) -> Any:
        weights = decode_weights(params, state) if dtypes.has_low_precision(params) else params
        return evaluate(weights, *args, state=state, **kwargs)

    return evaluate_weights


def schedule_free_eval_params(state: OptState, params: Params) -> Params:
    """Returns the averaged weights of a schedule-free optimizer, at which to evaluate the model.

    Args:
        state: The optimizer state, which may be that of a chain or a wrapper around the optimizer.
        params: The current parameters.

    Returns:
        The weights, computed from any master copy and then cast to the dtypes of `params`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.contrib.schedule_free_sgd(0.25), jnp.ones((), jnp.bfloat16)
        >>> p, state = ox.make_step(tx)(p, tx.init(p), jnp.ones_like(p))
        >>> print(ox.contrib.schedule_free_eval_params(state, p))
        0.75
    """
    nodes = trees.find_nodes(state, lambda x: isinstance(x, optax.contrib.ScheduleFreeState))
    rule_nodes = [x for x, layout in find_states(state) if layout.name == ScheduleFreeAdamw().name]
    if not nodes and not rule_nodes and not hasattr(state, "z"):
        raise ValueError("state must be, or contain, the state of a schedule-free optimizer.")
    weights = decode_weights(params, state)
    leaves = trees.flatten_by_path(weights)
    averages: trees.Leaves = {}
    for node in rule_nodes:
        averages |= compute_averages(node, leaves)
    for node in nodes if nodes or rule_nodes else [state]:
        selected = trees.replace_leaves(node.z, leaves)
        averages |= trees.flatten_by_path(optax.contrib.schedule_free_eval_params(node, selected))
    return optax.tree.cast_like(trees.replace_leaves(weights, averages), params)
