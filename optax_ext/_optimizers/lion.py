"""Lion (Chen et al., 2023)."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.arguments import (
    parse_decay_rate,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils.arithmetic import (
    Scalar,
    update_average,
)
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule


@dataclasses.dataclass(frozen=True)
class Lion(UpdateRule):
    b1: Scalar = 0.9
    b2: Scalar = 0.99

    state_specs: ClassVar = {"mu": StateSpec("signed")}

    @property
    def uses_previous_state(self) -> bool:  # type: ignore[override]
        """With a small `b2`, the old average cannot be recovered accurately from the new one."""
        return isinstance(self.b2, Array) or self.b2 < 0.5

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        return {"mu": update_average(state["mu"], grad, self.b2)}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        if self.uses_previous_state:
            return jnp.sign(update_average(state["mu"], grad, self.b1))
        # This is the same sum times b2, in terms of the new average, which lets a CPU overwrite it.
        return jnp.sign(self.b1 * state["mu"] + (self.b2 - self.b1) * grad)


def lion(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Prefix = None,
    *,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """Lion, which steps by a sign, with the weight decay and `mask` of `adamw`.

        p = p - lr * (sign(b1 * m + (1 - b1) * g) + weight_decay * p)
        m = b2 * m + (1 - b2) * g

    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023, arXiv:2302.06675.

    Args:
        b2: The decay rate of `m`, in [0, 1).
        moments: Bits for each element of `m`: `"32bit"`, `"16bit"` or `"8bit"`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.lion(0.1, weight_decay=0.5), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.85
    """
    return make_optimizer(
        Lion(parse_decay_rate("b1", b1), parse_decay_rate("b2", b2)),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        mu_dtype=mu_dtype,
        moments=moments,
        weights=weights,
        name="lion",
    )
