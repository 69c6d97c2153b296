"""Reads the full-precision weights out of a state."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import optax

from optax_ext._engine import validation
from optax_ext._engine.state import decode_weights, find_states
from optax_ext._storage.weight_formats import WEIGHT_FORMATS
from optax_ext._utils import trees


def _find_untyped_extensions(state: optax.OptState) -> Iterator[str]:
    """The extension fields in a state that has lost its classes, as by an untyped restore."""
    is_mapping = lambda node: isinstance(node, Mapping)  # noqa: E731
    for node in filter(is_mapping, jax.tree.leaves(state, is_leaf=is_mapping)):
        for field in (x.extension_field for x in WEIGHT_FORMATS.values() if x.extension_field):
            if (
                field in node
                and ("count" in node or "inner_state" in node)
                and jax.tree.leaves(node[field])
            ):
                yield field
        yield from _find_untyped_extensions(list(node.values()))


def float32_params(params: optax.Params, state: optax.OptState) -> optax.Params:
    """Returns the parameters at full precision, for export or evaluation.

    Args:
        params: The current parameters.
        state: The optimizer state that goes with them, such as `optimizer.opt_state` in Flax NNX.

    Returns:
        A copy of `params` in which each bfloat16 or float16 leaf is float32. It includes the master
        copy or the residual, wherever that is in `state`. A leaf that has neither is only cast, and
        so is one that was edited since its master copy was written.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.sgd(1e-4), jnp.ones((), jnp.bfloat16)
        >>> update, state = tx.update(p, tx.init(p), p)
        >>> print(p + update, f"{ox.float32_params(p + update, state):.4f}")
        1 0.9999
    """
    if find_states(params):
        raise TypeError("float32_params takes (params, state), but got a state first.")
    for name in _find_untyped_extensions(state):
        raise TypeError(
            f"state holds its {name} weights in a plain mapping, which records no format. "
            "Pass the state itself: optimizer.opt_state in Flax NNX, or a checkpoint that was "
            "restored with tx.init(params) as its target."
        )
    param_by_path = trees.flatten_by_path(params)
    for node, (_, _, weight_format) in find_states(state):
        field = weight_format.extension_field
        extensions = trees.flatten_by_path(field and getattr(node, field))
        matched = {path: param_by_path[path] for path in extensions if path in param_by_path}
        validation.assert_same_paths("parameters", matched, f"{field} copies", extensions)
        for path, x in extensions.items():
            validation.assert_same_shape(path, "parameter", matched[path], f"{field} copy", x)
    # The next step may donate a leaf that needs no conversion, so each such leaf is copied.
    return jax.tree.map(
        lambda weight, param: (
            jnp.copy(weight) if weight is param and isinstance(weight, jax.Array) else weight
        ),
        decode_weights(params, state),
        params,
    )
