"""The quality benchmark's verdicts, its master copy and its cache."""

from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.quality import cache
from benchmarks.quality.configs import MASTER_32, OPTAX_MASTER, STOCHASTIC_8, Config
from benchmarks.quality.results import Result, load_results
from benchmarks.quality.rows import Row, add_references
from benchmarks.quality.task import Setting, Task
from benchmarks.quality.training import Run

SGD = Setting(optax.sgd, {"learning_rate": 1e-3}, ())
TASK = Task(
    name="task",
    title="Task",
    load=lambda: pytest.fail("These tests must not load a problem."),
    steps=1,
    evaluations=1,
    optimizers={"adamw": SGD, "candidate": Setting(optax.sgd, {}, (), max_change_from_adamw=0.0)},
)
# The variance between seeds is large, and must not widen a limit.
LOSSES = np.array([[1.0], [1.1], [1.2]])


@pytest.mark.parametrize(
    ("config", "changes", "exceeds_limit"),
    [
        (MASTER_32, [0.004, 0.004, 0.004], False),
        (MASTER_32, [0.006, 0.006, 0.006], True),
        (STOCHASTIC_8, [0.02, 0.0, 0.0], False),
        (STOCHASTIC_8, [0.011, 0.011, 0.011], True),
        (STOCHASTIC_8, [0.0, np.nan, 0.0], True),
    ],
)
def test_limit_applies_to_mean_paired_change(
    config: Config, changes: list[float], exceeds_limit: bool
) -> None:
    losses = LOSSES * (1 + np.array(changes)[:, None])
    assert (
        Result(Row(TASK, "adamw", config), [1], 4, losses, LOSSES, LOSSES).exceeds_limit
        == exceeds_limit
    )


@pytest.mark.parametrize(("adamw_factor", "exceeds_limit"), [(1.01, False), (0.99, True)])
def test_limit_on_change_from_adamw(adamw_factor: float, exceeds_limit: bool) -> None:
    row = Row(TASK, "candidate", STOCHASTIC_8)
    assert Result(row, [1], 3, LOSSES, LOSSES, adamw_factor * LOSSES).exceeds_limit == exceeds_limit


@pytest.mark.parametrize(("change", "exceeds_limit"), [(0.004, False), (0.006, True)])
def test_row_without_optax_counterpart_is_compared_with_its_float32_run(
    change: float, exceeds_limit: bool
) -> None:
    setting = replace(SGD, ox_arguments={"learning_rate": 0.5}, tolerance=0.005)
    row = Row(replace(TASK, optimizers={"adamw": SGD, "variant": setting}), "variant", STOCHASTIC_8)
    assert [x.name for x in add_references([row])] == [
        "task/adamw/optax-float32",
        "task/variant/ox-float32",
        "task/variant/8bit-stochastic",
    ]
    tx, weight = row.reference.create_optimizer(), jnp.ones(1)
    assert tx.update(weight, tx.init(weight), weight)[0] == -0.5
    assert Result(row, [1], 3, LOSSES * (1 + change), LOSSES, LOSSES).exceeds_limit == exceeds_limit


def test_master_copy_accumulates_updates_below_bfloat16_spacing() -> None:
    tx = Row(TASK, "adamw", OPTAX_MASTER).create_optimizer()
    weight = jnp.ones(1, jnp.bfloat16)
    state = tx.init(weight)
    for _ in range(20):
        update, state = tx.update(jnp.ones_like(weight), state, weight)
        weight = optax.apply_updates(weight, update)
    assert weight == jnp.array(0.98, jnp.bfloat16)


def test_stale_runs_are_kept_and_master_rows_use_master_reference(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    rows = add_references([Row(TASK, "adamw", MASTER_32)])
    final_loss = {"optax-float32": 1.0, "optax-master": 1.02, "32bit-master": 1.02}
    for row in rows:
        for seed in TASK.seeds:
            cache.Cache(tmp_path, rows).save_run(
                row, seed, Run({1: final_loss[row.config.name]}, 14)
            )
    monkeypatch.setattr(cache, "_hash_sources", lambda row: "edited")

    reopened = cache.Cache(tmp_path, rows)
    *_, result = load_results(rows, reopened)

    assert reopened.is_stale(result.row, 0)
    assert (result.change, result.exceeds_limit) == (0, False)
    assert result.change_from_adamw[-1] == pytest.approx(0.02)
