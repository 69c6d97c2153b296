"""Adam (Kingma and Ba, 2015), AdamW and AMSGrad.

In the equations of all the optimizers, `p` is a parameter, `g` its gradient, `lr` the learning rate
and `t` the step number, from 1. `adam` documents the arguments that all of them share.
"""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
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
    abs_square,
    compute_bias_correction,
    divide_by_positive,
    is_zero,
    make_nonzero,
    safe_sqrt,
    update_average,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import MomentPair, StateSpec, UpdateRule


@dataclasses.dataclass(frozen=True)
class Adam(UpdateRule):
    """With `raw_eps`, `eps` is added to the root of the uncorrected second moment."""

    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    eps_root: Scalar = 0.0
    nesterov: bool = False
    raw_eps: bool = False
    correct_mu: bool = True
    correct_nu: bool = True

    state_specs: ClassVar = {"mu": StateSpec("signed"), "nu": StateSpec("nonnegative")}
    squares_gradient = True

    @property
    def moment_pair(self) -> MomentPair:
        return MomentPair(self.b1, self.b2, self.eps + self.eps_root**0.5)

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        return {
            "mu": update_average(state["mu"], grad, self.b1),
            "nu": update_average(state["nu"], abs_square(grad), self.b2),
        }

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        mu_bias = compute_bias_correction(self.b1, count) if self.correct_mu else 1.0
        nu_bias = compute_bias_correction(self.b2, count) if self.correct_nu else 1.0
        mu, nu = state["mu"], state["nu"]
        if self.nesterov:
            mu = self._apply_nesterov(mu, mu_bias, grad, count)
        if not is_zero(self.eps_root):
            nu += self.eps_root * nu_bias
        # Both bias corrections are folded into two scalars of the divisor.
        eps = make_nonzero(mu_bias * (self.eps / nu_bias**0.5 if self.raw_eps else self.eps), count)
        return divide_by_positive(mu, mu_bias / nu_bias**0.5 * safe_sqrt(nu) + eps)

    def _apply_nesterov(self, mu: Array, mu_bias: Scalar, grad: Array, count: Array) -> Array:
        """Nesterov's first moment, which like `mu` is still to be divided by `mu_bias`."""
        next_bias = compute_bias_correction(self.b1, count + 1)
        return self.b1 * mu_bias / next_bias * mu + (1 - self.b1) * grad


class RawAmsgrad(Adam):
    """Adam that divides by the largest second moment so far, taken before its bias correction."""

    state_specs: ClassVar = Adam.state_specs | {"raw_nu_max": StateSpec("nonnegative")}

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        new = super().update_state(state, grad, param, count)
        return new | {"raw_nu_max": jnp.maximum(state["raw_nu_max"], new["nu"])}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        return super().compute_direction(state | {"nu": state["raw_nu_max"]}, grad, param, count)

    def adapt_to_format(self, moments: str) -> Self:
        if moments == "8bit":
            raise ValueError(
                'amsgrad cannot use moments="8bit", because its maximum would accumulate the '
                'rounding noise. Use moments="16bit".'
            )
        return self


class Amsgrad(RawAmsgrad):
    """The same, with the maximum taken after the bias correction."""

    state_specs: ClassVar = Adam.state_specs | {"nu_max": StateSpec("nonnegative")}

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        new = Adam.update_state(self, state, grad, param, count)
        nu_bias = compute_bias_correction(self.b2, count) if self.correct_nu else 1.0
        return new | {"nu_max": jnp.maximum(state["nu_max"], new["nu"] * (1 / nu_bias))}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        uncorrected = dataclasses.replace(self, correct_nu=False)
        state = state | {"nu": state["nu_max"]}
        return Adam.compute_direction(uncorrected, state, grad, param, count)


def parse_adam_arguments(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    betas = parse_decay_rate("b1", b1), parse_decay_rate("b2", b2)
    return *betas, parse_number("eps", eps), parse_number("eps_root", eps_root)


def adam(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * |g|^2
        d = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t) + eps_root) + eps)
        p = p - lr * d

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, arXiv:1412.6980.

    Args:
        learning_rate: A number, an array that broadcasts against each leaf, or a schedule of the
            number of updates so far. With None, the update is the direction `d` itself.
        b1: The decay rate of the first moment, in [0, 1).
        b2: The decay rate of the second moment, in [0, 1).
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: The dtype of the first moment, rounded to nearest. Only with `"32bit"`.
        nesterov: Makes the numerator `b1 * m / (1 - b1^(t+1)) + (1 - b1) * g / (1 - b1^t)`
            (Dozat, "Incorporating Nesterov Momentum into Adam", 2016).
        moments: Bits for each moment of an element: `"32bit"`, `"16bit"` or `"8bit"`.
        weights: How a step reaches a bfloat16 or float16 leaf: through a float32 `"master"` copy,
            by `"stochastic"` rounding, or with a one-byte `"residual"`. Other leaves ignore it.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, p = ox.adam(1e-3), jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(p)
        >>> for _ in range(500):
        ...     update, state = tx.update(jnp.ones_like(p), state, p)
        ...     p = optax.apply_updates(p, update)
        >>> float(p)
        0.5
    """
    rule = Adam(*parse_adam_arguments(b1, b2, eps, eps_root), nesterov)
    return make_optimizer(
        rule, learning_rate, mu_dtype=mu_dtype, moments=moments, weights=weights, name="adam"
    )


def adamw(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Prefix = None,
    *,
    nesterov: bool = False,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam with decoupled weight decay. With the direction `d` and the arguments of `adam`:

        p = p - lr * (d + weight_decay * p)

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019, arXiv:1711.05101.

    Args:
        weight_decay: A number or a schedule.
        mask: Which leaves decay: a tree of booleans that is a prefix of the parameters, or a
            function from the parameters to such a tree. By default all do.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adamw(0.1, weight_decay=0.5), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.85
    """
    return make_optimizer(
        Adam(*parse_adam_arguments(b1, b2, eps, eps_root), nesterov),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        mu_dtype=mu_dtype,
        moments=moments,
        weights=weights,
        name="adamw",
    )


def amsgrad(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Adam that divides by the largest second moment so far. With `m` and `v` of `adam`:

        top = max(top, v / (1 - b2^t))
        p = p - lr * (m / (1 - b1^t)) / (sqrt(top + eps_root) + eps)

    Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond", 2018, arXiv:1904.09237.

    Args:
        bias_correction_mu: Whether to divide `m` by `1 - b1^t`.
        bias_correction_nu: Whether to divide `v` by `1 - b2^t`.
        moments: `"32bit"` or `"16bit"`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.amsgrad(0.1), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.9
    """
    arguments = parse_adam_arguments(b1, b2, eps, eps_root)
    rule = Amsgrad(*arguments, correct_mu=bias_correction_mu, correct_nu=bias_correction_nu)
    return make_optimizer(
        rule, learning_rate, mu_dtype=mu_dtype, moments=moments, weights=weights, name="amsgrad"
    )


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    moments: MomentsName = "32bit",
) -> GradientTransformationExtraArgs:
    """Turns gradients into the direction `d` of `adam`, for a chain built by hand.

        d = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t) + eps_root) + eps)

    With bfloat16 or float16 parameters, build the chain with `optax_ext.chain`.
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, arXiv:1412.6980.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, p = ox.chain(ox.scale_by_adam(), optax.scale(-0.1)), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.9
    """
    rule = Adam(*parse_adam_arguments(b1, b2, eps, eps_root), nesterov)
    return make_optimizer(
        rule, None, mu_dtype=mu_dtype, moments=moments, round_updates=False, name="scale_by_adam"
    )
