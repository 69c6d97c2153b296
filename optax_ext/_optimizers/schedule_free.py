"""Schedule-free AdamW (Defazio et al., 2024)."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, OptState, ScalarOrSchedule

from optax_ext._engine import side_fields
from optax_ext._engine.arguments import (
    parse_decay_rate,
    parse_dtype,
    parse_number,
    parse_schedule,
)
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.rmsprop import RmsProp
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._utils import dtypes, trees
from optax_ext._utils.arithmetic import (
    Scalar,
)
from optax_ext._utils.trees import Arrays, Leaves
from optax_ext.rules import StateSpec, UpdateRule


@dataclasses.dataclass(frozen=True)
class ScheduleFreeAdamw(UpdateRule):
    """The direction is the whole step, so the optimizer's own learning rate must be None.

    As in Optax, a step's weight in the average follows `next_learning_rate`, that of the step after
    it. The state holds `b1`, so that the average can be computed without the optimizer.
    """

    rmsprop: RmsProp = dataclasses.field(default_factory=RmsProp)
    learning_rate: ScalarOrSchedule = 1.0
    next_learning_rate: ScalarOrSchedule = 1.0
    b1: Scalar = 0.9
    weight_decay: ScalarOrSchedule = 0.0
    weight_lr_power: Scalar = 2.0
    has_state_dtype: bool = False

    elementwise = False  # Only such a rule may keep scalars.
    has_coupled_state = True

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:
        return {
            "nu": StateSpec("nonnegative"),
            "z": StateSpec("signed" if self.has_state_dtype else "float32", None, jnp.asarray),
            "b1": StateSpec("float32", (), self.b1),
            "weight_sum": StateSpec("float32", ()),
            "max_lr": StateSpec("float32", ()),
        }

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        new = self.rmsprop.update_state(state, grad, param, count)
        max_lr = jnp.maximum(state["max_lr"], self.next_learning_rate)
        return new | {
            "z": state["z"] + self._compute_z_step(new, grad, param, count),
            "b1": jnp.full_like(max_lr, self.b1),
            "weight_sum": state["weight_sum"] + max_lr**self.weight_lr_power,
            "max_lr": max_lr,
        }

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        weight_sum = jnp.where(state["weight_sum"] == 0, 1, state["weight_sum"])
        fraction = state["max_lr"] ** self.weight_lr_power / weight_sum
        z_step = self._compute_z_step(state, grad, param, count)
        return fraction * (state["z"] - param) + (1 - fraction) * (1 - self.b1) * z_step

    def _compute_z_step(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        direction = self.rmsprop.compute_direction(state, grad, param, count)
        return -self.learning_rate * (self.weight_decay * param + direction)


def compute_averages(state: OptState, weights: Leaves) -> Leaves:
    """The average `x` of each trainable leaf in the rule's `state`, from its float32 weight."""
    averages = {}
    for path, z in trees.get_float_leaves(state.z).items():
        b1 = side_fields.read_arrays(["b1"], state._asdict(), path)["b1"]
        averages[path] = weights[path] + (1 - b1) / b1 * (weights[path] - dtypes.upcast(z))
    return averages


def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: int | None = None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: ArrayLike = 2.0,
    state_dtype: DTypeLike | None = None,
    *,
    layer_axes: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """AdamW that averages its iterates `z` instead of decaying its learning rate.

        z = z - lr * (g / (sqrt(v / (1 - b2^t)) + eps) + weight_decay * p)
        x = (1 - c) * x + c * z
        p = b1 * x + (1 - b1) * z

    Evaluate the model at `x`, which `schedule_free_eval_params(state, params)` returns. `adam`
    describes `v` and the other arguments. Defazio et al., "The Road Less Scheduled", 2024,
    arXiv:2405.15682.

    Args:
        warmup_steps: If given, the learning rate rises linearly from 0 over this many steps.
        b1: The weight of `x` in the parameters, in (0, 1].
        weight_lr_power: A step's weight `c` is proportional to the largest `lr` so far, raised to
            this power.
        state_dtype: The dtype of `z`, rounded to nearest. A 16-bit dtype loses small steps, and
            needs `moments="32bit"`.
        layer_axes: As for `lamb`. It changes no result, but lets `make_train_step` update a stack
            one layer at a time. Such a state converts only to one with the same `layer_axes`.
        moments: The bits for each element of `v`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.contrib.schedule_free_adamw(0.1), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.9
    """
    rate = parse_schedule("the learning rate", learning_rate)
    if warmup_steps is not None:
        rate = optax.warmup_constant_schedule(0, rate, warmup_steps)
    is_default_dtype = moments != "32bit" and state_dtype in (jnp.float32, "float32")
    dtype = parse_dtype("state_dtype", None if is_default_dtype else state_dtype, moments)
    rule = ScheduleFreeAdamw(
        RmsProp(
            parse_decay_rate("b2", b2),
            parse_number("eps", eps),
            eps_in_sqrt=False,
            bias_correction=True,
        ),
        rate,
        (lambda count: rate(optax.safe_increment(count))) if callable(rate) else rate,
        parse_number("b1", b1, minimum=1e-6, limit=1 + 1e-6),
        parse_schedule("weight_decay", weight_decay),
        parse_number("weight_lr_power", weight_lr_power),
        has_state_dtype=dtype is not None,
    )
    return make_optimizer(
        rule,
        None,
        layer_axes=layer_axes,
        mu_dtype=dtype,
        moments=moments,
        weights=weights,
        name="schedule_free_adamw",
    )
