"""One training run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

import optax_ext as ox
from benchmarks.quality.rows import Row
from benchmarks.quality.task import Batch, Problem


@dataclass(frozen=True)
class Run:
    """Validation loss by step, and the size of the weights and the optimizer's state together."""

    curve: dict[int, float]
    bytes_per_parameter: float


class Trainer:
    """Trains a problem in any configuration, compiling its gradient once for each dtype."""

    def __init__(self, problem: Problem) -> None:
        def compute_loss(params: optax.Params, batch: Batch) -> jax.Array:
            return problem.loss(optax.tree.cast(params, jnp.float32), batch)

        self._problem = problem
        self._loss = jax.jit(compute_loss)
        self._gradient = jax.jit(jax.grad(compute_loss))
        self._steps: dict[str, Callable] = {}

    def train_row(self, row: Row, seed: int) -> Run:
        """Runs of one seed start from the same weights and use the same batches."""
        tx = row.create_optimizer()
        step = self._steps.setdefault(row.name, ox.make_step(tx))
        params = _cast_params(self._problem.init(seed), row.config.dtype)
        state = jax.jit(tx.init)(params)
        batches = self._problem.batches(seed)
        interval = row.task.steps // row.task.evaluations
        curve = {}
        for count in range(1, row.task.steps + 1):
            params, state = step(params, state, self._gradient(params, next(batches)))
            if (row.task.steps - count) % interval == 0:
                weights = _get_evaluation_weights(row, params, state)
                curve[count] = float(self._loss(weights, self._problem.validation))
        stored_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
        return Run(curve, stored_bytes / optax.tree.size(params))


def _get_evaluation_weights(row: Row, params: optax.Params, state: optax.OptState) -> optax.Params:
    if row.setting.factory is optax.contrib.schedule_free_adamw:
        return ox.contrib.schedule_free_eval_params(state, params)
    return params


def train_row(row: Row, seed: int) -> Run:
    return _get_trainer(row.task.load).train_row(row, seed)


@lru_cache(maxsize=1)
def _get_trainer(load: Callable[[], Problem]) -> Trainer:
    return Trainer(load())


@partial(jax.jit, static_argnames="dtype")
def _cast_params(params: optax.Params, dtype: DTypeLike) -> optax.Params:
    """Rounds to bfloat16 first, so that float32 runs do not start from better weights."""
    round_leaf = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    return optax.tree.cast(jax.tree.map(round_leaf, params), dtype)
