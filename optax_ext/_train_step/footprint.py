"""The memory footprint of a step, measured by compiling it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array
from optax import OptState, Params

from optax_ext._engine.transformation import AnyTransformation
from optax_ext._train_step import models, static_leaves
from optax_ext._train_step.make_step import call_with_loss_value, make_step_with_constants
from optax_ext._train_step.make_train_step import TrainStep
from optax_ext._utils.trees import Tree


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on each device during a step. `str` formats them as a table.

    Attributes:
        parameters: The number of parameter elements, over all devices.
        devices: The number of devices that the step runs on.
        weights: The parameters themselves.
        gradients: Their gradients, in the same dtypes. A training step's are temporaries.
        state: The optimizer's state, with any master copies.
        temporaries: Scratch space of the compiled step, on the current back end.
        not_in_place: Results that do not reuse the buffer of the value they replace.
        total: The sum of those five.
        late: For a training step, the leaves whose whole gradient is materialized, and why.
        passes: For a training step, the number of backward passes over its scanned layers.
    """

    parameters: int
    devices: int
    weights: int
    gradients: int
    state: int
    temporaries: int
    not_in_place: int
    late: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    passes: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.state + self.temporaries + self.not_in_place

    def __str__(self) -> str:
        title = f"{self.parameters:,} parameters"
        size = "size" if self.devices == 1 else f"on each of {self.devices}"
        lines = [f"{title:<26}{size:>14}{'bytes a parameter':>20}"]
        for row in ("weights", "gradients", "state", "temporaries", "not_in_place", "total"):
            count = getattr(self, row)
            per_parameter = count * self.devices / max(self.parameters, 1)
            lines.append(
                f"{row.replace('_', ' '):<26}{_format_bytes(count):>14}{per_parameter:>20.2f}"
            )
        if self.passes:
            lines.append(f"{'backward passes':<26}{self.passes:>14}")
        for reason in dict.fromkeys(self.late.values()):
            lines.append(f"updated from the whole gradient, because {reason}:")
            lines += [f"  {name}" for name, cause in self.late.items() if cause == reason]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _format_bytes(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.2f} {'kMGT'[power - 1]}B" if power else f"{count} B"


def _get_shapes(tree: Tree) -> Tree:
    """Returns `tree` with a `ShapeDtypeStruct` for each array."""

    def get_shape(leaf: Array) -> jax.ShapeDtypeStruct:
        aval, sharding = jax.eval_shape(lambda x: x, leaf), getattr(leaf, "sharding", None)
        is_sharded = sharding is not None and sharding.num_devices > 1
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding if is_sharded else None
        )

    return jax.tree.map(get_shape, tree)


def _count_bytes(shapes: Tree, shardings: Tree) -> int:
    pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(shardings), strict=True)
    return sum(math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize for x, sharding in pairs)


def _measure_step(lowered: jax.stages.Lowered, params: Params, state: OptState) -> Footprint:
    """Measures a step whose first arguments are `params` and `state`. Gradients are omitted."""
    compiled = lowered.compile()
    (weight_shardings, state_shardings, *_), _ = compiled.input_shardings
    memory = compiled.memory_analysis()
    assert memory is not None
    results = _count_bytes(compiled.out_info[:2], compiled.output_shardings[:2])
    return Footprint(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(params)),
        devices=max(sharding.num_devices for sharding in jax.tree.leaves(compiled.input_shardings)),
        weights=_count_bytes(params, weight_shardings),
        gradients=0,
        state=_count_bytes(state, state_shardings),
        temporaries=memory.temp_size_in_bytes,
        not_in_place=max(results - memory.alias_size_in_bytes, 0),
    )


def footprint(
    tx: "AnyTransformation | TrainStep", params: Params, *args: Tree, **extra_args: Tree
) -> Footprint:
    """Measures a step's memory by compiling it without running it.

    For any Optax transformation, this is `make_step(tx)`, and activations are not counted. For a
    step from `make_train_step`, it is that whole step: the temporaries include activations and
    gradients, and the result lists the leaves that are not updated during the backward pass.

    Args:
        tx: The optimizer, or the training step.
        params: Arrays or `jax.ShapeDtypeStruct`s, with shardings if they are on a mesh.
        *args: The other arguments of a training step's loss, as arrays or shapes.
        **extra_args: The keyword arguments of that loss, or the extra arguments of `tx.update`.
            A scalar `value`, the loss, is supplied.

    Returns:
        The bytes on each device, by category.

    Examples:
        >>> import jax, optax_ext as ox
        >>> params = {"w": jax.ShapeDtypeStruct((1000, 1000), "bfloat16")}
        >>> size = ox.footprint(ox.adamw(1e-3, moments="8bit", weights="stochastic"), params)
        >>> round((size.weights + size.state) / size.parameters)
        4
    """
    if isinstance(tx, TrainStep):
        shapes = _get_shapes(models.flatten_model(params, tx.variable_filter))
        state = jax.eval_shape(tx.tx.init, models.get_init_argument(shapes))
        arguments = models.restore_model(shapes), state, *args
        size = _measure_step(tx.lower(*arguments, **extra_args), shapes, state)
        return dataclasses.replace(size, **tx.plan(*arguments, **extra_args)._asdict())
    if args:
        raise TypeError(
            "footprint takes a loss's arguments only with a training step. Pass"
            " make_train_step(loss, tx) in place of tx, or pass arguments of tx.update by name."
        )
    step = make_step_with_constants(tx, extra_args)
    shapes = _get_shapes(static_leaves.wrap_params(params))
    state = jax.eval_shape(tx.init, shapes)
    lowered = call_with_loss_value(functools.partial(step.lower, shapes, state, shapes), 0.0)
    size = _measure_step(lowered, shapes, state)
    return dataclasses.replace(size, gradients=size.weights)
