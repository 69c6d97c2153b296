"""Gradient descent, with momentum (Polyak, 1964; Sutskever et al., 2013) and without."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_dtype,
)
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    is_zero,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule


class Sgd(UpdateRule):
    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        return grad


@dataclasses.dataclass(frozen=True)
class Momentum(UpdateRule):
    """`gain` multiplies each gradient as it enters the trace, except where `count` is 0."""

    momentum: Scalar = 0.9
    nesterov: bool = False
    gain: Scalar = 1.0

    state_specs: ClassVar = {"trace": StateSpec("signed")}

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        if not is_zero(self.gain - 1):
            grad *= jnp.where(count > 0, self.gain, 1).astype(count.dtype)
        return {"trace": self.momentum * state["trace"] + grad}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        return self.momentum * state["trace"] + grad if self.nesterov else state["trace"]


@dataclasses.dataclass(frozen=True)
class Velocity(UpdateRule):
    """Momentum that accumulates steps, each at its own learning rate, instead of gradients.

    The direction includes `learning_rate`, so the optimizer's own must be 1.
    """

    learning_rate: ScalarOrSchedule = 1.0
    momentum: Scalar = 0.9
    nesterov: bool = False

    state_specs: ClassVar = {"velocity": StateSpec("signed")}

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        return {"velocity": self.momentum * state["velocity"] - self.learning_rate * grad}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        return -(self.update_state(state, grad, param, count) if self.nesterov else state)[
            "velocity"
        ]


def sgd(
    learning_rate: ScalarOrSchedule | None,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Stochastic gradient descent, with momentum if that is given.

        m = momentum * m + g
        p = p - lr * m,   or with nesterov  p = p - lr * (g + momentum * m)

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.

    Args:
        momentum: The decay rate of `m`, in [0, 1). With None there is no `m`.
        accumulator_dtype: The dtype of `m`, rounded to nearest. Only with `"32bit"`.
        moments: Bits for each element of `m`: `"32bit"`, `"16bit"` or `"8bit"`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.sgd(0.1, momentum=0.9), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.7
    """
    rule = Sgd() if momentum is None else Momentum(parse_decay_rate("momentum", momentum), nesterov)
    dtype = parse_dtype("accumulator_dtype", accumulator_dtype, moments)
    return make_optimizer(
        rule, learning_rate, mu_dtype=dtype, moments=moments, weights=weights, name="sgd"
    )
