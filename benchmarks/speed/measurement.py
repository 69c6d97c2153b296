"""Times a case interleaved with its reference, and with the same case of another checkout."""

import functools
import math
import statistics
import time
from typing import Any

from benchmarks.optimizers import OPTIMIZERS
from benchmarks.reporting import format_error
from benchmarks.speed.cases import Case
from benchmarks.speed.checkout import Checkout
from benchmarks.speed.runners import Runner, RunnerFactory
from benchmarks.timing import time_interleaved

# A sample holds several steps, so that waiting for the device is a small part of it.
MIN_SAMPLE_SECONDS = 0.03
MAX_STEPS_PER_SAMPLE = 32

Record = dict[str, Any]


def measure_case(
    factory: RunnerFactory, case: Case, baseline: Checkout | None, round_count: int
) -> Record:
    """Returns the JSON record of `case`. A comparison that fails gets an "error" entry.

    At most two cases are allocated at a time, because three of Llama-1B's can exceed 60 GB.
    """
    others = {"reference": (case.reference, None)}
    if baseline and case.uses_optax_ext:
        others["baseline"] = case, baseline
    record: Record = case._asdict()
    for role, other in others.items():
        try:
            with factory.open_runner(case) as runner, factory.open_runner(*other) as other_runner:
                period = OPTIMIZERS[case.optimizer].period
                own_metrics, record[role] = _time_pair(runner, other_runner, period, round_count)
            record = own_metrics | record
        except Exception as error:
            record[role] = {"error": format_error(error)}
    return record


def _time_pair(
    runner: Runner, other_runner: Runner, period: int, round_count: int
) -> tuple[Record, Record]:
    runners = {"own": runner, "other": other_runner}
    step_counts = {name: _calibrate_step_count(x, period) for name, x in runners.items()}
    samples = time_interleaved(
        {name: functools.partial(x.run_steps, step_counts[name]) for name, x in runners.items()},
        round_count,
    )
    times = {name: samples[name] / step_counts[name] for name in runners}
    own, other = (
        {
            "milliseconds": statistics.median(times[name]),
            "samples": times[name].tolist(),
            "is_finite": x.is_finite(),
            **x.metrics,
        }
        for name, x in runners.items()
    )
    return own, other | {"speedup": statistics.median(times["other"] / times["own"])}


def _calibrate_step_count(runner: Runner, period: int) -> int:
    """Warms `runner` up, and returns the steps in one sample, as a multiple of `period`."""
    runner.run_steps(period)
    start_time = time.perf_counter()
    runner.run_steps(period)
    period_count = math.ceil(MIN_SAMPLE_SECONDS / (time.perf_counter() - start_time))
    return period * min(period_count, MAX_STEPS_PER_SAMPLE // period)
