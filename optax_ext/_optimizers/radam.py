"""Rectified Adam (Liu et al., 2020)."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_number,
)
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.adam import Adam, parse_adam_arguments
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    compute_bias_correction,
)
from optax_ext._utils.trees import Arrays


@dataclasses.dataclass(frozen=True)
class Radam(Adam):
    threshold: Scalar = 5.0

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        # The subtraction amplifies rounding errors, so these are the same operations as Optax's.
        limit, power = 2.0 / (1.0 - self.b2) - 1.0, self.b2**count
        length = limit - 2 * count * power / (1 - power)
        is_rectified = length >= self.threshold
        square = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        rectifier = jnp.sqrt(jnp.where(is_rectified, square, 1))
        adaptive = rectifier * super().compute_direction(state, grad, param, count)
        mu_bias, mu = compute_bias_correction(self.b1, count), state["mu"]
        if self.nesterov:
            mu = self._apply_nesterov(mu, mu_bias, grad, count)
        return jnp.where(is_rectified, adaptive, mu * (1 / mu_bias))


def radam(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam with a built-in warmup. With `m`, the direction `d` and the arguments of `adam`:

        N = 2 / (1 - b2) - 1
        n = N - 2 * t * b2^t / (1 - b2^t)
        p = p - lr * d * sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))

    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020, arXiv:1908.03265.

    Args:
        threshold: While `n` is below this, the step is `-lr * m / (1 - b1^t)` instead.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.radam(0.1), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.7
    """
    arguments = parse_adam_arguments(b1, b2, eps, eps_root)
    rule = Radam(*arguments, nesterov, threshold=parse_number("threshold", threshold))
    return make_optimizer(rule, learning_rate, moments=moments, weights=weights, name="radam")
