"""AdaBelief (Zhuang et al., 2020)."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    require_static,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.adam import Adam, parse_adam_arguments
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    abs_square,
    update_average,
)
from optax_ext._utils.trees import Arrays


class AdaBelief(Adam):
    """`nu` is a variance, so `mu / sqrt(nu)` is unbounded and the two cannot be a packed pair."""

    moment_pair = None  # type: ignore[assignment]
    has_coupled_state = True

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        mu = update_average(state["mu"], grad, self.b1)
        nu = update_average(state["nu"], abs_square(grad - mu), self.b2)
        return {"mu": mu, "nu": nu + self.eps_root}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        rule = dataclasses.replace(self, eps_root=0.0)  # `nu` includes it already.
        return Adam.compute_direction(rule, state, grad, param, count)


def adabelief(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-16,
    eps_root: ArrayLike = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Prefix = None,
    *,
    nesterov: bool = False,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam that divides by the gradient's deviation from `m`. With the arguments of `adam`:

        v = b2 * v + (1 - b2) * |g - m|^2 + eps_root
        p = p - lr * ((m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay * p)

    Zhuang et al., "AdaBelief Optimizer", 2020, arXiv:2010.07468.

    Args:
        weight_decay: A number or a schedule, as in `adamw`.
        weight_decay_mask: The `mask` of `adamw`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adabelief(0.09), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.9
    """
    return make_optimizer(
        AdaBelief(*parse_adam_arguments(b1, b2, eps, eps_root), nesterov),
        learning_rate,
        weight_decay=weight_decay,
        mask=require_static("weight_decay_mask", weight_decay_mask),
        moments=moments,
        weights=weights,
        name="adabelief",
    )
