"""Trains a transformer four ways: Optax in float32 and bfloat16, 4-byte AdamW and 3-byte Muon.

Run it with `python -m examples.demo`.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from matplotlib.figure import Figure
from tqdm import trange

import optax_ext as ox
from examples import language_model

MODEL = language_model.Transformer(width=128, depth=2, heads=4, context=64)
BATCH_SIZE = 8
VALIDATION_WINDOWS = 256
EVALUATIONS = 15
PEAK_RATE = 2e-3
WEIGHT_DECAY = 0.1
SEED = 0

init_params = jax.jit(language_model.init_params, static_argnames=("model", "dtype"))
compute_loss = jax.jit(language_model.Transformer.loss, static_argnums=0)
compute_gradients = jax.jit(jax.grad(language_model.Transformer.loss, argnums=1), static_argnums=0)


@dataclass(frozen=True)
class TrainingConfig:
    name: str
    dtype: DTypeLike
    tx: optax.GradientTransformation


@dataclass(frozen=True)
class TrainingResult:
    name: str
    loss_by_step: dict[int, float]
    bytes_per_parameter: float
    step_seconds: float


def create_configs(steps: int) -> list[TrainingConfig]:
    rate = optax.warmup_cosine_decay_schedule(0.0, PEAK_RATE, steps // 20, steps)
    formats = {"moments": "8bit", "weights": "stochastic"}
    reference = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=WEIGHT_DECAY)
    )
    adamw = ox.adamw(rate, weight_decay=WEIGHT_DECAY, **formats)
    muon = ox.muon(
        rate,
        weight_decay=WEIGHT_DECAY,
        adam_weight_decay=WEIGHT_DECAY,
        consistent_rms=0.2,  # Matches the RMS of AdamW's updates, so both use one learning rate.
        muon_weight_dimension_numbers=language_model.muon_dimension_numbers,
        **formats,
    )
    return [
        TrainingConfig("Optax AdamW, float32", jnp.float32, reference),
        TrainingConfig("Optax AdamW, bfloat16", jnp.bfloat16, reference),
        TrainingConfig(
            "optax_ext AdamW", jnp.bfloat16, ox.chain(ox.clip_by_global_norm(1.0), adamw)
        ),
        TrainingConfig("optax_ext Muon", jnp.bfloat16, ox.chain(ox.clip_by_global_norm(1.0), muon)),
    ]


def train_model(
    config: TrainingConfig, steps: int, training: np.ndarray, validation: np.ndarray
) -> TrainingResult:
    params = init_params(MODEL, SEED, config.dtype)
    state = jax.jit(config.tx.init)(params)
    step = ox.make_step(config.tx)
    batches = language_model.sample_batches(training, BATCH_SIZE, MODEL.context, SEED)
    validation_batch = language_model.create_validation_batch(
        validation, VALIDATION_WINDOWS, MODEL.context
    )
    interval = max(1, steps // EVALUATIONS)
    loss_by_step, step_seconds = {}, []

    progress = trange(1, steps + 1, desc=f"{config.name:<21}", unit="step")
    for count in progress:
        # JAX dispatches asynchronously, so block before and after the timed step.
        grads = jax.block_until_ready(compute_gradients(MODEL, params, next(batches)))
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, grads))
        step_seconds.append(time.perf_counter() - start)
        if (steps - count) % interval == 0:
            loss_by_step[count] = float(compute_loss(MODEL, params, validation_batch))
            progress.set_postfix(loss=f"{loss_by_step[count]:.3f}")

    stored_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    return TrainingResult(
        config.name,
        loss_by_step,
        bytes_per_parameter=stored_bytes / optax.tree.size(params),
        step_seconds=statistics.median(step_seconds[1:]),  # The first step compiles.
    )


def print_table(results: list[TrainingResult]) -> None:
    format_row = "{:<21}  {:>15}  {:>17}  {:>14}".format
    print(format_row("", "validation loss", "bytes a parameter", "optimizer step"))
    for result in results:
        *_, loss = result.loss_by_step.values()
        milliseconds = f"{1e3 * result.step_seconds:.2f} ms"
        size = f"{result.bytes_per_parameter:.1f}"
        print(format_row(result.name, f"{loss:.3f}", size, milliseconds))


def save_plot(results: list[TrainingResult], path: Path) -> None:
    """The curves overlap, so a second panel shows each one's relative difference from the first."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    losses, differences = figure.subplots(1, 2)
    steps = list(results[0].loss_by_step)
    curves = np.array([list(result.loss_by_step.values()) for result in results])
    for result, curve, style in zip(results, curves, ("k-", "C3-", "C0--", "C2-"), strict=True):
        label = f"{result.name} ({result.bytes_per_parameter:.1f} bytes a parameter)"
        losses.plot(steps, curve, style, label=label)
        differences.plot(steps, 100 * (curve / curves[0] - 1), style)
    losses.set(
        title="A transformer trained on Python source",
        xlabel="step",
        ylabel="validation loss (nats a byte)",
    )
    differences.set(title=f"Against {results[0].name}", xlabel="step", ylabel="change in loss (%)")
    losses.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=Path, default=Path("build/demo.png"), help="default: %(default)s"
    )
    arguments = parser.parse_args(argv)
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, because the first step is not timed")

    training, validation = language_model.load_text()
    results = [
        train_model(config, arguments.steps, training, validation)
        for config in create_configs(arguments.steps)
    ]
    print()
    print_table(results)
    save_plot(results, arguments.plot)
    print(f"\nBytes count weights and optimizer state. The loss curves are in {arguments.plot}.")


if __name__ == "__main__":
    main()
