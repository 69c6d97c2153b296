"""Trains each task in each configuration and compares the validation loss with Optax's.

It runs on the default JAX device. The exit status is 1 if a row exceeds its limit, and 3 if none
does but runs remain.
"""

import argparse
import importlib.util
import math
import os
import sys
import time
from pathlib import Path

import jax

from benchmarks.quality.allocator import reuse_freed_memory
from benchmarks.quality.cache import Cache
from benchmarks.quality.results import load_results
from benchmarks.quality.rows import Row, add_references, list_rows
from benchmarks.quality.table import format_tables
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.training import train_row

EXIT_FAILED = 1
EXIT_INCOMPLETE = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    for option, names in {
        "task": [task.name for task in TASKS],
        "optimizer": sorted({name for task in TASKS for name in task.optimizers}),
        "config": sorted({row.config.name for task in TASKS for row in list_rows(task)}),
    }.items():
        parser.add_argument(
            f"--{option}",
            nargs="+",
            choices=names,
            default=names,
            metavar="NAME",
            help=f"any of {', '.join(names)} (default: all)",
        )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="start no run after this long; the next invocation resumes",
    )
    parser.add_argument(
        "--fresh", action="store_true", help="redo the cached runs whose source has changed"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build/quality"), help="default: %(default)s"
    )
    parser.add_argument("--list", action="store_true", help="print the selected rows and exit")
    return parser.parse_args()


def select_rows(arguments: argparse.Namespace) -> list[Row]:
    """Returns the requested rows and their references."""
    requested_rows = [
        row
        for task in TASKS
        if task.name in arguments.task
        for row in list_rows(task)
        if row.optimizer in arguments.optimizer and row.config.name in arguments.config
    ]
    return add_references(requested_rows)


def train_until(deadline: float, runs: list[tuple[Row, int]], cache: Cache) -> int:
    """Returns the number of `runs` that were not started before `deadline`."""
    for index, (row, seed) in enumerate(runs):
        start = time.monotonic()
        if start >= deadline:
            return len(runs) - index
        run = train_row(row, seed)
        cache.save_run(row, seed, run)
        print_status(
            f"[{index + 1}/{len(runs)}] {row.name}, seed {seed}: "
            f"{run.curve[row.task.steps]:.4f} in {time.monotonic() - start:.1f} s"
        )
    return 0


def print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> int:
    arguments = parse_arguments()
    reuse_freed_memory()
    # Several invocations with different tasks can then share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    rows = select_rows(arguments)
    if not rows:
        sys.exit("None of these tasks runs any of these optimizers in these configurations.")
    if arguments.list:
        print("\n".join(row.name for row in rows))
        return 0
    print_status(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    # Losses differ between platforms, so a run is never compared with one from another platform.
    cache = Cache(arguments.output / "runs" / jax.default_backend(), rows)
    runs = [(row, seed) for row in rows for seed in row.task.seeds]
    pending_runs = [
        run for run in runs if not cache.has_run(*run) or (arguments.fresh and cache.is_stale(*run))
    ]
    remaining_count = train_until(time.monotonic() + arguments.time_limit, pending_runs, cache)

    results = load_results(rows, cache)
    tables = format_tables(results)
    print(tables)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "quality.md").write_text(f"{tables}\n")
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.quality.plots import draw_curves, draw_memory

        draw_curves(results, arguments.output / "quality.png")
        draw_memory(results, arguments.output / "memory.png")
    if stale_count := sum(cache.is_stale(*run) for run in runs):
        print_status(f"{stale_count} cached runs are stale. Pass --fresh to redo them.")
    if remaining_count:
        print_status(f"{remaining_count} runs remain. Run the same command again to resume.")
    if failed_names := [result.row.name for result in results if result.exceeds_limit]:
        print_status(f"These rows exceed their limit: {', '.join(failed_names)}")
        return EXIT_FAILED
    return EXIT_INCOMPLETE if remaining_count else 0


if __name__ == "__main__":
    sys.exit(main())
