"""Adagrad (Duchi, Hazan and Singer, 2011)."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_number,
)
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    abs_square,
    is_zero,
    make_nonzero,
    safe_sqrt,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule


@dataclasses.dataclass(frozen=True)
class Adagrad(UpdateRule):
    """The step is divided by `1 + count * rate_decay`."""

    initial_sum: Scalar = 0.1
    eps: Scalar = 1e-7
    eps_under_root: bool = True
    rate_decay: Scalar = 0.0

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:
        return {"sum_of_squares": StateSpec("nonnegative", initial_value=self.initial_sum)}

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        # The minimum leaves room for one more square, so that the sum stays finite.
        total = jnp.minimum(state["sum_of_squares"], float(jnp.finfo(count.dtype).max) / 4)
        return {"sum_of_squares": total + abs_square(grad)}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        total, eps = state["sum_of_squares"], make_nonzero(self.eps, count)
        direction = grad / (
            jnp.sqrt(total + eps) if self.eps_under_root else safe_sqrt(total) + eps
        )
        return (
            direction
            if is_zero(self.rate_decay)
            else direction * (1 / (1 + count * self.rate_decay))
        )

    def adapt_to_format(self, moments: str) -> Self:
        if moments == "8bit":
            raise ValueError(
                'adagrad cannot use moments="8bit", because its sum would accumulate the rounding '
                'noise. Use moments="16bit".'
            )
        return self


def adagrad(
    learning_rate: ScalarOrSchedule | None,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adagrad.

        h = h + |g|^2
        p = p - lr * g / sqrt(h + eps)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", 2011.

    Args:
        initial_accumulator_value: Where `h` starts.
        moments: `"32bit"` or `"16bit"`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adagrad(0.1, initial_accumulator_value=16), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.94
    """
    initial_sum = parse_number("initial_accumulator_value", initial_accumulator_value)
    rule = Adagrad(initial_sum, parse_number("eps", eps))
    return make_optimizer(rule, learning_rate, moments=moments, weights=weights, name="adagrad")
