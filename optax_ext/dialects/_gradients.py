"""Scales or clips an optimizer's gradients without adding state."""

from collections.abc import Callable
from typing import Any

import jax
from optax import GradientTransformationExtraArgs, OptState, Params, Updates

from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Leaves


def with_gradient_transform(
    tx: GradientTransformationExtraArgs, transform: Callable[[Leaves], Leaves]
) -> GradientTransformationExtraArgs:
    """Applies `transform` to the gradients by path, in at least float32, before `tx.update`."""

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        gradients = trees.get_float_leaves(updates)
        with jax.numpy_dtype_promotion("standard"):
            transformed = transform({path: dtypes.upcast(g) for path, g in gradients.items()})
        new_gradients = {
            path: dtypes.keep_update_dtype(
                gradients[path], g.astype(dtypes.get_compute_dtype(gradients[path].dtype))
            )
            for path, g in transformed.items()
        }
        return tx.update(trees.replace_leaves(updates, new_gradients), state, params, **extra_args)

    return GradientTransformationExtraArgs(tx.init, update)
