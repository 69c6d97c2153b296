"""Interleaved timing, so that changes in machine load affect all functions equally."""

import time
from collections.abc import Callable, Mapping

import jax
import numpy as np


def time_interleaved(
    functions: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, np.ndarray]:
    """Returns each function's milliseconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, run in functions.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return {name: 1000 * np.array(times) for name, times in seconds.items()}
