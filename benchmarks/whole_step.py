"""Compares `make_train_step` with the ordinary training step: temporaries, tracing and speed.

python -m benchmarks.whole_step
"""

import argparse
import functools
import time

import jax
import numpy as np
import optax

import optax_ext as ox
from benchmarks.reporting import format_table
from benchmarks.timing import time_interleaved
from examples.train_scanned import ScannedTransformer, make_ordinary_step

DEPTH = 24
ADAMW = ox.adamw(1e-4, moments="8bit", weights="stochastic")
CLIPPED_ADAMW = ox.chain(ox.clip_by_global_norm(1.0), ADAMW)
# Name: optimizer, memory_limit.
CASES = {
    "adamw": (ADAMW, None),
    "clip-adamw": (CLIPPED_ADAMW, None),
    "clip-adamw-two-passes": (CLIPPED_ADAMW, 0),
}


def compile_step(step: jax.stages.Wrapped, *arguments: object) -> tuple[jax.stages.Compiled, float]:
    """Returns the executable, and the seconds that tracing and lowering took with empty caches."""
    jax.clear_caches()
    start = time.process_time()
    lowered = step.lower(*arguments)
    seconds = time.process_time() - start
    return lowered.compile(), seconds


def measure_case(model: ScannedTransformer, name: str, rounds: int) -> dict[str, str]:
    """Returns the cells of one row. The two steps alternate in one training run."""
    tx, memory_limit = CASES[name]
    windows = np.random.default_rng(0).integers(256, size=(1, model.context + 1), dtype=np.int32)
    params = model.init_bfloat16_params()
    state = jax.jit(tx.init)(params)
    ordinary, ordinary_seconds = compile_step(
        make_ordinary_step(model.loss, tx), params, state, windows
    )
    # A finite limit would add a compilation to the tracing time.
    limit = float("inf") if memory_limit is None else memory_limit
    rewritten, rewritten_seconds = compile_step(
        ox.make_train_step(model.loss, tx, memory_limit=limit), params, state, windows
    )

    def run_step(step):
        nonlocal params, state
        params, state, _ = step(params, state, windows)
        return params, state

    steps = {"ordinary": ordinary, "rewritten": rewritten}
    functions = {label: functools.partial(run_step, step) for label, step in steps.items()}
    time_interleaved(functions, 1)
    ordinary_ms, rewritten_ms = time_interleaved(functions, rounds).values()
    sizes = (step.memory_analysis().temp_size_in_bytes for step in steps.values())
    return {
        "Temporaries, bytes a parameter": " -> ".join(
            f"{size / optax.tree.size(params):.2f}" for size in sizes
        ),
        "Tracing, s": f"{ordinary_seconds:.1f} -> {rewritten_seconds:.1f}",
        "Step, ms": f"{np.median(ordinary_ms):.0f} -> {np.median(rewritten_ms):.0f}",
        "Speed-up": f"{np.median(ordinary_ms / rewritten_ms):.2f}x",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 512])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    device = jax.devices()[0].device_kind
    print(f"{DEPTH} layers of width {options.width} on {device}; ordinary -> make_train_step")
    rows = []
    for token_count in options.tokens:
        model = ScannedTransformer(options.width, DEPTH, token_count)
        for name in options.cases:
            rows.append(
                {"Case": name, "Tokens": token_count, **measure_case(model, name, options.rounds)}
            )
    print(format_table(rows))


if __name__ == "__main__":
    main()
