"""Adamax (Kingma and Ba, 2015, section 7.1)."""

import dataclasses
from typing import ClassVar, Literal, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_number,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    compute_bias_correction,
    divide_by_positive,
    make_nonzero,
    update_average,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import MomentPair, StateSpec, UpdateRule

_COARSE_RESOLUTION = 0.125  # The largest relative gap between two values of `nu` in "8bit".


@dataclasses.dataclass(frozen=True)
class Adamax(UpdateRule):
    """`eps_on` says where `eps` is added: to `|grad|`, to the decayed `nu`, or to the divisor."""

    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    eps_on: Literal["gradient", "history", "divisor"] = "gradient"
    has_coarse_nu: bool = False

    state_specs: ClassVar = {"mu": StateSpec("signed"), "nu": StateSpec("nonnegative")}
    squares_gradient = False

    @property
    def moment_pair(self) -> MomentPair:
        return MomentPair(self.b1, self.b2, self.eps, infinity_norm=True)

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        history = self._add_eps("history", self.b2 * state["nu"])
        current = self._add_eps("gradient", abs(grad))
        if not self.has_coarse_nu:
            return {
                "mu": update_average(state["mu"], grad, self.b1),
                "nu": jnp.maximum(history, current),
            }
        # A coarse `nu` that was rounded up stays up, and would shorten every step of a constant
        # gradient. A gradient within about one code of `nu` therefore counts as that large.
        gap = history - current
        gap = jnp.where(gap < 0, 0, gap)  # `maximum` would also have to order 0 and -0.
        is_constant = gap < 1.25 * _COARSE_RESOLUTION * abs(state["mu"])
        grad += jnp.copysign(jnp.where(is_constant, gap, 0), grad)
        return {"mu": update_average(state["mu"], grad, self.b1), "nu": current + gap}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        bias = compute_bias_correction(self.b1, count)
        eps = make_nonzero(bias * self.eps if self.eps_on == "divisor" else 0.0, count)
        return divide_by_positive(state["mu"], bias * state["nu"] + eps)

    def adapt_to_format(self, moments: str) -> Self:
        return dataclasses.replace(self, has_coarse_nu=moments == "8bit")

    def _add_eps(self, term: str, x: Array) -> Array:
        return x + make_nonzero(self.eps, x) if self.eps_on == term else x


def _make_rule(b1: ArrayLike, b2: ArrayLike, eps: ArrayLike) -> Adamax:
    return Adamax(parse_decay_rate("b1", b1), parse_decay_rate("b2", b2), parse_number("eps", eps))


def adamax(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam with the infinity norm. With `m` and the arguments of `adam`:

        u = max(b2 * u, |g| + eps)
        d = (m / (1 - b1^t)) / u
        p = p - lr * d

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.1.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adamax(0.1), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.9
    """
    return make_optimizer(
        _make_rule(b1, b2, eps), learning_rate, moments=moments, weights=weights, name="adamax"
    )


def adamaxw(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Prefix = None,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adamax with the weight decay and `mask` of `adamw`. With the direction `d` of `adamax`:

        p = p - lr * (d + weight_decay * p)

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019, arXiv:1711.05101.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adamaxw(0.1, weight_decay=0.5), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.85
    """
    return make_optimizer(
        _make_rule(b1, b2, eps),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        moments=moments,
        weights=weights,
        name="adamaxw",
    )


def scale_by_adamax(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    moments: MomentsName = "32bit",
) -> GradientTransformationExtraArgs:
    """Turns gradients into the direction `d` of `adamax`, for a chain built by hand.

        d = (m / (1 - b1^t)) / u

    With bfloat16 or float16 parameters, build the chain with `optax_ext.chain`.
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.1.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, p = ox.chain(ox.scale_by_adamax(), optax.scale(-0.1)), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.9
    """
    return make_optimizer(
        _make_rule(b1, b2, eps), None, moments=moments, round_updates=False, name="scale_by_adamax"
    )
