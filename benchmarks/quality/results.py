"""Compares each row's final loss with the limits that its references set."""

from dataclasses import dataclass

import numpy as np

from benchmarks.quality.cache import Cache
from benchmarks.quality.rows import Row


@dataclass(frozen=True)
class Result:
    """The validation losses of a row, of its reference and of AdamW, each (seeds, steps).

    The reference is None until it has run, and the row is not compared with it until then.
    """

    row: Row
    steps: list[int]
    bytes_per_parameter: float
    losses: np.ndarray
    reference: np.ndarray | None
    adamw: np.ndarray

    @property
    def change_by_seed(self) -> np.ndarray:
        """Each run's final loss, relative to the reference's run with the same seed."""
        return self.losses[:, -1] / self.reference[:, -1] - 1

    @property
    def change(self) -> float:
        return float(self.change_by_seed.mean())

    @property
    def change_from_adamw(self) -> np.ndarray:
        """The mean paired change from Optax's AdamW in float32, at each step."""
        return (self.losses / self.adamw - 1).mean(axis=0)

    @property
    def exceeds_limit(self) -> bool:
        """The variance between seeds does not widen a limit, because paired runs share a seed."""
        if not self.row.config.uses_optax_ext:
            return False
        limits = [(self.change_from_adamw[-1], self.row.setting.max_change_from_adamw)]
        if self.reference is not None:
            limits.append((self.change, self.row.setting.tolerance or self.row.config.tolerance))
        # A NaN fails every comparison, so it exceeds the limit.
        return not all(change <= limit for change, limit in limits if limit is not None)


def load_results(rows: list[Row], cache: Cache) -> list[Result]:
    """Returns a result for each row that, like its task's AdamW, has run on every seed."""

    def load_losses(row: Row) -> np.ndarray | None:
        if not all(cache.has_run(row, seed) for seed in row.task.seeds):
            return None
        return np.array([list(cache.load_run(row, seed).curve.values()) for seed in row.task.seeds])

    results = []
    for row in rows:
        own, reference, adamw = map(load_losses, (row, row.reference, row.adamw))
        if own is not None and adamw is not None:
            run = cache.load_run(row, row.task.seeds[0])
            steps = list(run.curve)
            results.append(Result(row, steps, run.bytes_per_parameter, own, reference, adamw))
    return results


def group_by_task(results: list[Result]) -> dict[str, list[Result]]:
    """Groups results under their tasks' titles."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.row.task.title, []).append(result)
    return groups
