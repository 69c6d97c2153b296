"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024)."""

import dataclasses
from collections.abc import Mapping
from typing import Self

from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_schedule,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.adam import Adam, parse_adam_arguments
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    compute_bias_correction,
    update_average,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec


@dataclasses.dataclass(frozen=True)
class Ademamix(Adam):
    """`m2` is the slow average. Rounding it to 8 bits, or to nearest, would lose most updates."""

    b3: ScalarOrSchedule = 0.9999
    alpha: ScalarOrSchedule = 5.0
    is_packed: bool = False

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:  # type: ignore[override]
        # As "float32", `m2` is exempt from `mu_dtype`.
        m2 = StateSpec("signed", min_bits=16) if self.is_packed else StateSpec("float32")
        return Adam.state_specs | {"m2": m2}

    def adapt_to_format(self, moments: str) -> Self:
        return dataclasses.replace(self, is_packed=moments != "32bit")

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        m2 = update_average(state["m2"], grad, self.b3)
        return super().update_state(state, grad, param, count) | {"m2": m2}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        # Adam divides the whole sum by the bias correction, which applies only to `mu`.
        weight = self.alpha * compute_bias_correction(self.b1, count)
        mu = weight * state["m2"] + state["mu"]
        return super().compute_direction(state | {"mu": mu}, grad, param, count)


def ademamix(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Prefix = None,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """AdamW with a second, slow average of the gradients. With the arguments of `adamw`:

        m2 = b3 * m2 + (1 - b3) * g
        d = (m / (1 - b1^t) + alpha * m2) / (sqrt(v / (1 - b2^t) + eps_root) + eps)
        p = p - lr * (d + weight_decay * p)

    Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer", 2024, arXiv:2409.03137.

    Args:
        b3: The decay rate of `m2`: a number in [0, 1), or a schedule.
        alpha: The weight of `m2`: a number or a schedule.
        mu_dtype: The dtype of `m` alone.
        moments: As for `adam`, but `m2` keeps 16 bits under `"8bit"`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.contrib.ademamix(0.1, b3=0.9), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.85
    """
    rule = Ademamix(
        *parse_adam_arguments(b1, b2, eps, eps_root),
        b3=b3 if callable(b3) else parse_decay_rate("b3", b3),
        alpha=parse_schedule("alpha", alpha),
    )
    return make_optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        mu_dtype=mu_dtype,
        moments=moments,
        weights=weights,
        name="ademamix",
    )
