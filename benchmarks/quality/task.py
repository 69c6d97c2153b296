"""The definition of a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import optax

from benchmarks.quality.configs import Config

Batch = Any

# Differs from the runs' seeds, so that no run repeats the samples of a validation set.
DATA_SEED = 1000


@dataclass(frozen=True)
class Problem:
    """A model and its data. `init` and `batches` take the seed; `loss` takes float32 weights."""

    init: Callable[[int], optax.Params]
    batches: Callable[[int], Iterator[Batch]]
    loss: Callable[[optax.Params, Batch], jax.Array]
    validation: Batch


@dataclass(frozen=True)
class Setting:
    """An optimizer and its hyperparameters.

    Attributes:
        factory: Optax's factory. optax_ext's factory has the same name.
        arguments: The keyword arguments that both factories get.
        configs: The configurations to run. Their references are added.
        max_change_from_adamw: If given, the largest change from float32 AdamW that passes.
        ox_arguments: Keyword arguments that only optax_ext accepts. If there are any, the
            reference is the same optimizer of optax_ext in float32.
        tolerance: If given, replaces the tolerance of each configuration.
    """

    factory: Callable[..., optax.GradientTransformation]
    arguments: Mapping[str, Any]
    configs: Sequence[Config]
    max_change_from_adamw: float | None = None
    ox_arguments: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float | None = None


@dataclass(frozen=True)
class Task:
    """A problem and how to train it.

    Attributes:
        name: The task's name on the command line.
        title: Its name in the table and the plot.
        load: Builds the problem. It is called only when a run is not in the cache.
        steps: Optimizer steps in a run.
        evaluations: How many times a run is validated, evenly spaced and last at its end.
        optimizers: The settings to compare, by their names in the table. One must be "adamw".
        seeds: Each row is run once for each of these.
    """

    name: str
    title: str
    load: Callable[[], Problem]
    steps: int
    evaluations: int
    optimizers: Mapping[str, Setting]
    seeds: Sequence[int] = (0, 1, 2)


def create_cosine_schedule(peak: float, steps: int) -> optax.Schedule:
    """Warms up over a twentieth of the run, then follows a cosine to zero."""
    return optax.warmup_cosine_decay_schedule(0.0, peak, steps // 20, steps)
