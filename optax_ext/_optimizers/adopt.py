"""ADOPT (Taniguchi et al., 2024)."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_number,
    parse_schedule,
)
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    abs_square,
    divide_by_positive,
    make_nonzero,
    safe_sqrt,
    update_average,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule


@dataclasses.dataclass(frozen=True)
class Adopt(UpdateRule):
    b1: Scalar = 0.9
    b2: Scalar = 0.9999
    eps: Scalar = 1e-6
    nesterov: bool = False
    clip_value: ScalarOrSchedule | None = None

    state_specs: ClassVar = {
        "nu": StateSpec("nonnegative"),
        "mu": StateSpec("signed", column_scales=False),
    }
    has_coupled_state = True

    @property
    def uses_previous_state(self) -> bool:  # type: ignore[override]
        return self.nesterov

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        nu = update_average(state["nu"], abs_square(grad), jnp.where(count > 1, self.b2, 0))
        return {"nu": nu, "mu": self._advance_mu(state, grad, count)}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        if not self.nesterov:
            return 0.0 * state["nu"] + state["mu"]  # `nu` holds the NaN of an overflow.
        return self._advance_mu(state | {"mu": self._advance_mu(state, grad, count)}, grad, count)

    def _advance_mu(self, state: Arrays, grad: Array, count: Array) -> Array:
        root = jnp.maximum(safe_sqrt(state["nu"]), make_nonzero(self.eps, count))
        # The first gradient only initializes `nu`, and its quotient could overflow.
        normalized = divide_by_positive(grad * jnp.minimum(count - 1, 1), root)
        if self.clip_value is not None:
            normalized = jnp.clip(normalized, -self.clip_value, self.clip_value)
        return update_average(state["mu"], normalized, self.b1)


def adopt(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.9999,
    eps: ArrayLike = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Array], Array] = lambda x: jnp.asarray(x, float) ** 0.25,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam that normalizes each gradient by the earlier ones. With the arguments of `adam`:

        m = b1 * m + (1 - b1) * clip(g / max(sqrt(v), eps))
        v = b2 * v + (1 - b2) * |g|^2
        p = p - lr * m

    The first step only sets `v = |g|^2`. Taniguchi et al., "ADOPT: Modified Adam Can Converge with
    Any β2 with the Optimal Rate", 2024, arXiv:2411.02853.

    Args:
        nesterov: Makes the direction the result of updating `m` a second time.
        use_clipping: Whether the normalized gradient is clipped.
        clip_value_fn: The bound of that clipping, as a function of the number of updates so far.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.contrib.adopt(0.1), jnp.ones(())
        >>> step = ox.make_step(tx)
        >>> round(float(step(*step(p, tx.init(p), 3.0), 3.0)[0]), 4)
        0.99
    """
    betas = parse_decay_rate("b1", b1), parse_decay_rate("b2", b2)
    clip_value = parse_schedule("clip_value_fn", clip_value_fn) if use_clipping else None
    rule = Adopt(*betas, parse_number("eps", eps), nesterov, clip_value)
    return make_optimizer(
        rule, learning_rate, mu_dtype=mu_dtype, moments=moments, weights=weights, name="adopt"
    )
