"""ONNX's optimizer operators, each as one update of the same-named ONNX dialect optimizer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from optax_ext import Moments, get_moments, set_moments
from optax_ext.dialects import onnx as dialect


@dataclasses.dataclass(frozen=True)
class OptimizerOperator:
    """Takes `R`, `T`, all weights, all gradients, then all tensors of each slot in turn."""

    factory: Callable[..., optax.GradientTransformation]
    slots: tuple[str, ...]

    def __call__(
        self, r: Array, t: Array, *tensors: Array, **attributes: float | str
    ) -> tuple[Array, ...]:
        tx = self.factory(jnp.reshape(r, ()), jnp.reshape(t, ()), **attributes)
        count = self.count_weights(len(tensors))
        operands = [jnp.broadcast_arrays(*tensors[i::count]) for i in range(count)]
        weights, grads, *slots = zip(*operands, strict=True)
        old: dict[str, Any] = dict(zip(self.slots, slots, strict=True))
        state = set_moments(tx.init(weights), Moments(count=0, **old))
        updates, state = tx.update(grads, state, weights)
        new = get_moments(state)
        moments = [moment for slot in self.slots for moment in getattr(new, slot)]
        return *optax.apply_updates(weights, updates), *moments

    def count_weights(self, tensor_count: int) -> int:
        return tensor_count // (2 + len(self.slots))

    def check_node(
        self, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, object]
    ) -> None:
        """Checks what the schema does not: the number of tensors and the attributes' values."""
        operands, roles = inputs[2:], len(self.slots) + 2
        count = self.count_weights(len(operands))
        if "" in operands or (len(operands), len(outputs)) != (count * roles, count * (roles - 1)):
            raise ValueError(
                f"it needs R, T, then {roles} inputs and {roles - 1} outputs for each tensor; "
                f"it has {list(operands)} and {list(outputs)}."
            )
        self.factory(1.0, **attributes)


OPTIMIZERS = {
    "Adagrad": OptimizerOperator(dialect.Adagrad, ("sum_of_squares",)),
    "Adam": OptimizerOperator(dialect.Adam, ("mu", "nu")),
    "Momentum": OptimizerOperator(dialect.Momentum, ("trace",)),
}
