"""RMSProp (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_learning_rate,
    parse_number,
)
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    abs_square,
    compute_bias_correction,
    divide_by_positive,
    make_nonzero,
    safe_sqrt,
    update_average,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule


@dataclasses.dataclass(frozen=True)
class RmsProp(UpdateRule):
    """If `centered`, the variance is at least `min_variance` times the mean square."""

    decay: Scalar = 0.9
    eps: Scalar = 1e-8
    initial_scale: Scalar = 0.0
    eps_in_sqrt: bool = True
    centered: bool = False
    bias_correction: bool = False
    min_variance: float = 0.0

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:
        # The variance is a difference of the two averages, which 8 bits cannot resolve.
        nu = StateSpec("nonnegative", None, self.initial_scale, 16 if self.centered else 8)
        return {"nu": nu, "mu": StateSpec("signed", min_bits=16)} if self.centered else {"nu": nu}

    def adapt_to_format(self, moments: str) -> Self:
        return self if moments == "32bit" else dataclasses.replace(self, min_variance=2.0**-6)

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        new = {"nu": update_average(state["nu"], abs_square(grad), self.decay)}
        if self.centered:
            new["mu"] = update_average(state["mu"], grad, self.decay)
        return new

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        scale = 1 / compute_bias_correction(self.decay, count) if self.bias_correction else 1.0
        nu, eps = state["nu"] * scale, make_nonzero(self.eps, count)
        if self.centered:
            nu = jnp.maximum(nu - abs_square(state["mu"] * scale), self.min_variance * nu)
        return divide_by_positive(
            grad, safe_sqrt(nu + eps) if self.eps_in_sqrt else safe_sqrt(nu) + eps
        )


@dataclasses.dataclass(frozen=True)
class RmsPropMomentum(RmsProp):
    """`trace` accumulates whole steps, so the optimizer's own learning rate must be None."""

    learning_rate: ScalarOrSchedule = 1.0
    momentum: Scalar = 0.9
    nesterov: bool = False

    has_coupled_state = True

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:
        return {**super().state_specs, "trace": StateSpec("signed", column_scales=False)}

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        new = super().update_state(state, grad, param, count)
        return new | {"trace": self._advance_trace(state | new, grad, param, count)}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        if self.nesterov:
            return self._advance_trace(state, grad, param, count)
        return 0.0 * state["nu"] + state["trace"]  # `nu` holds the NaN of an overflow.

    def _advance_trace(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        step = self.learning_rate * super().compute_direction(state, grad, param, count)
        return self.momentum * state["trace"] - step


def rmsprop(
    learning_rate: ScalarOrSchedule | None,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """RMSProp. `adam` describes `learning_rate`, `moments` and `weights`.

        v = decay * v + (1 - decay) * |g|^2
        p = p - lr * g / sqrt(v + eps)

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    Args:
        initial_scale: The initial value of `v`.
        eps_in_sqrt: With False, `eps` is added to the root instead.
        centered: Subtracts from `v` the square of the average of `g`. In a packed format, both
            averages then have 16 bits, and the difference is at least `v / 64`.
        momentum: If given, the decay rate of a trace of the steps, each at its own learning rate.
        nesterov: Whether that trace is used as in `sgd` with `nesterov`.
        bias_correction: Whether the averages are divided by `1 - decay^t`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.rmsprop(0.1, decay=0.75), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.8
    """
    rule = RmsProp(
        parse_decay_rate("decay", decay),
        parse_number("eps", eps),
        parse_number("initial_scale", initial_scale),
        eps_in_sqrt,
        centered,
        bias_correction,
    )
    if momentum is not None:
        rule = RmsPropMomentum(
            **vars(rule),
            learning_rate=parse_learning_rate(learning_rate),
            momentum=parse_decay_rate("momentum", momentum),
            nesterov=nesterov,
        )
        learning_rate = None
    return make_optimizer(rule, learning_rate, moments=moments, weights=weights, name="rmsprop")
