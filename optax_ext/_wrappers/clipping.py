"""The global norm of the gradients, and clipping by it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from optax import OptState, Params, Updates

from optax_ext import _xla
from optax_ext._engine import arguments
from optax_ext._engine.transformation import Transformation, UpdateOptions, make_output
from optax_ext._optax_compat import Role
from optax_ext._utils import dtypes, trees
from optax_ext._utils.arithmetic import Scalar


@jax.jit
def _compute_norm(split_scale: trees.SplitTree, tree: Updates) -> Array:
    arrays, scale = list(trees.get_float_leaves(tree).values()), split_scale.merge_leaves()
    factor = scale if isinstance(scale, Array) else np.float32(scale)
    with jax.numpy_dtype_promotion("standard"):
        return _xla.run_on_backend(lambda backend: backend.compute_norm(arrays, factor))  # type: ignore[arg-type]


def compute_scaled_norm(tree: Updates, scale: Scalar) -> Array:
    """The joint norm of the floats in `tree`, each multiplied by `scale` first."""
    return _compute_norm(trees.split_static_leaves(scale), tree)


def global_norm(updates: Updates) -> Array:
    """The Euclidean norm of all the floats in a tree together, in float32 or wider.

    It makes no copy of any leaf, and the squares of float16 leaves do not overflow.

    Args:
        updates: A tree of arrays. Integer leaves and None are ignored.

    Returns:
        A scalar.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> float(ox.global_norm({"w": jnp.full(4, 300, jnp.float16), "b": jnp.array([800.0])}))
        1000.0
    """
    return compute_scaled_norm(updates, 1.0)


@functools.partial(jax.jit, static_argnums=2)
def clip_gradients(
    gradients: Updates, max_norm: ArrayLike, upcast_dtypes: tuple[str, ...] = ()
) -> Updates:
    """`gradients`, scaled down together if their joint norm exceeds `max_norm`.

    Those of the `upcast_dtypes` dtypes come back as weakly typed float32.
    """
    # The norm is taken in units of 2^32 * max_norm. Squares then overflow only for a gradient
    # 1e28 times too large, and vanish only for one too small to affect the result.
    scale = 2.0**-32 / jnp.clip(max_norm, 1e-20, 1e20)
    leaves = trees.get_float_leaves(gradients)
    with jax.numpy_dtype_promotion("standard"):
        norm = compute_scaled_norm(gradients, scale)
        is_within_limit = norm <= max_norm * scale
        factor = jnp.where(
            is_within_limit, 1, max_norm * scale / jnp.where(is_within_limit, 1, norm)
        )
        scaled = {
            p: dtypes.upcast(g) * factor.astype(dtypes.get_compute_dtype(g.dtype, real=True))
            for p, g in leaves.items()
        }
    downcast_paths = [
        p
        for p, g in leaves.items()
        if g.dtype in dtypes.LOW_PRECISION and g.dtype not in upcast_dtypes
    ]
    results = {path: dtypes.keep_update_dtype(leaves[path], x) for path, x in scaled.items()}
    if downcast_paths:
        arrays, targets = (
            [scaled[p] for p in downcast_paths],
            [leaves[p].dtype for p in downcast_paths],
        )
        casts = _xla.run_on_backend(lambda backend: backend.cast_arrays(arrays, targets))
        results |= zip(downcast_paths, casts, strict=True)
    return trees.replace_leaves(gradients, results)


@dataclasses.dataclass(eq=False, repr=False)
class ClipByGlobalNorm(Transformation):
    max_norm: Scalar

    role = Role.PREPROCESSOR

    def init(self, params: Params) -> OptState:
        return optax.EmptyState()

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        # A clipped gradient may be too small for float16.
        upcast_dtypes = () if params is None else ("float16",)
        clipped = clip_gradients(gradients, self.max_norm, upcast_dtypes)
        return make_output(clipped, params, options), state


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Scales all gradients down together when their joint Euclidean norm exceeds `max_norm`.

        g = g * min(1, max_norm / norm(all gradients))

    The norm and the product are float32 or wider, and each gradient keeps its own dtype. The one
    exception is float16 when `update` is given the parameters, as in a chain: it is returned as
    weakly typed float32, so that it cannot underflow before it reaches the optimizer.
    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks", 2013,
    arXiv:1211.5063.

    Args:
        max_norm: The largest norm of the result.

    Returns:
        A transformation without state.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, g = ox.clip_by_global_norm(2.5), jnp.array([3.0, 4.0])
        >>> tx.update(g, tx.init(g))[0].tolist()
        [1.5, 2.0]
    """
    return ClipByGlobalNorm(arguments.parse_number("max_norm", max_norm, limit=None)).to_optax()
