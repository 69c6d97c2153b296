"""A series of transformations that all see float32 gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import OptState, Params, Updates

from optax_ext import _optax_compat, _xla
from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    run_transformation,
    unwrap_transformation,
)
from optax_ext._engine.validation import MismatchError
from optax_ext._optax_compat import Role
from optax_ext._utils import dtypes, trees
from optax_ext._wrappers.clipping import ClipByGlobalNorm, clip_gradients
from optax_ext._wrappers.roles import get_chain_role


@jax.jit
def _cast_to_float32(arrays: list[Array]) -> list[Array]:
    target_dtypes = [np.dtype(np.float32)] * len(arrays)
    return _xla.run_on_backend(lambda backend: backend.cast_arrays(arrays, target_dtypes))


def upcast_params(name: str, tx: AnyTransformation, params: Params) -> Params:
    """`params` for the `init` of `tx`, whose masks and labels must not depend on the dtype."""
    if not dtypes.has_low_precision(params):
        return params
    weights = jax.tree.map(dtypes.upcast_low_precision, trees.to_arrays(params))
    for select_leaves in _optax_compat.find_selectors(tx.update):
        try:
            before, after = (trees.flatten_by_path(select_leaves(x)) for x in (params, weights))
        except (KeyError, AttributeError, TypeError, ValueError):
            continue  # The function is for a subtree that a wrapper selects.
        for path, label in before.items():
            if not isinstance(label, jax.core.Tracer) and np.any(label != after.get(path)):
                raise ValueError(
                    f"a mask or label function inside {name} selects {trees.format_path(path)} by "
                    "its dtype, but there every leaf is float32. Call the function on the "
                    "parameters yourself, and pass the tree that it returns."
                )
    return weights


def upcast_gradients(gradients: Updates, params: Params) -> Updates:
    """`gradients` in the parameters' compute dtypes, with zeros for `float0`."""
    leaves, param_by_path = trees.flatten_by_path(gradients), trees.flatten_by_path(params)
    if paths := [path for path, x in leaves.items() if x.dtype in dtypes.LOW_PRECISION]:
        leaves |= zip(paths, _cast_to_float32([leaves[path] for path in paths]), strict=True)

    def cast_gradient(gradient: Array, param: Array) -> Array:
        dtype = dtypes.get_compute_dtype(jnp.result_type(param))
        if not dtypes.is_trainable(gradient.dtype):
            return jnp.zeros(gradient.shape, dtype)
        return jnp.asarray(gradient, gradient.dtype if jnp.iscomplexobj(gradient) else dtype)

    leaves = {path: cast_gradient(x, param_by_path.get(path, x)) for path, x in leaves.items()}
    return trees.replace_leaves(gradients, leaves)


@dataclasses.dataclass(eq=False, repr=False)
class Float32Chain(Transformation):
    """`optax.chain` for float32 parameters. It rounds nothing."""

    members: tuple[AnyTransformation, ...]

    @property
    def role(self) -> Role:
        return get_chain_role(self.members)

    def init(self, params: Params) -> OptState:
        return tuple(member.init(params) for member in self.members)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        validate_state_length(state, len(self.members))
        gradients, new_state = trees.to_arrays(gradients), []
        for member, member_state in zip(self.members, state, strict=True):
            if isinstance(clip := unwrap_transformation(member.update), ClipByGlobalNorm):
                # The norm of low-precision gradients needs no float32 copy of them.
                gradients = clip_gradients(gradients, clip.max_norm, ("bfloat16", "float16"))
            else:
                upcast = upcast_gradients(gradients, params)
                output, member_state = run_transformation(
                    member, upcast, member_state, params, options
                )
                # After a member that only observes, the next one can read the original gradients.
                gradients = gradients if output is upcast else output
            new_state.append(member_state)
        return gradients, tuple(new_state)


def validate_state_length(state: OptState, member_count: int) -> None:
    if type(state) not in (tuple, list) or len(state) != member_count:
        raise MismatchError(
            f"a chain was given a {type(state).__name__} as its state, where it keeps a tuple with "
            "an entry for each member. Use the state from this chain's init."
        )
