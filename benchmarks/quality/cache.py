"""Finished runs on disk, each with a digest of the source that produced it."""

import hashlib
import inspect
import json
import sys
from dataclasses import asdict
from pathlib import Path

import jax
import optax

from benchmarks.quality import configs, master_copy, settings, training
from benchmarks.quality.rows import Row
from benchmarks.quality.task import Task
from benchmarks.quality.training import Run
from examples import language_model


class Cache:
    """Stores the runs of `rows` under `directory`. A stale run is kept until it is redone."""

    def __init__(self, directory: Path, rows: list[Row]) -> None:
        self._directory = directory
        # Read now, because a file edited during a run is not the one that was imported.
        self._digests = {row.name: _hash_sources(row) for row in rows}

    def save_run(self, row: Row, seed: int, run: Run) -> None:
        path = self._get_path(row, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        temporary_path.write_text(json.dumps({"source": self._digests[row.name], **asdict(run)}))
        temporary_path.replace(path)

    def has_run(self, row: Row, seed: int) -> bool:
        return self._get_path(row, seed).exists()

    def is_stale(self, row: Row, seed: int) -> bool:
        return (
            self.has_run(row, seed)
            and self._read_json(row, seed)["source"] != self._digests[row.name]
        )

    def load_run(self, row: Row, seed: int) -> Run:
        saved = self._read_json(row, seed)
        curve = {int(step): loss for step, loss in saved["curve"].items()}
        return Run(curve, saved["bytes_per_parameter"])

    def _read_json(self, row: Row, seed: int) -> dict:
        return json.loads(self._get_path(row, seed).read_text())

    def _get_path(self, row: Row, seed: int) -> Path:
        return self._directory / row.name / f"seed-{seed}.json"


def _hash_sources(row: Row) -> str:
    code = [row.task.load, Task, Row, configs, master_copy, settings, training, language_model]
    if row.config.uses_optax_ext:
        code += [sys.modules[name] for name in sorted(sys.modules) if name.startswith("optax_ext")]
    sources = b"".join(Path(inspect.getfile(part)).read_bytes() for part in code)
    return hashlib.sha256(f"{jax.__version__} {optax.__version__}".encode() + sources).hexdigest()
