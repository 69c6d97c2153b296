"""The rows of the table: which optimizer runs in which configuration on which task."""

from dataclasses import dataclass, replace

import optax

import optax_ext as ox
from benchmarks.quality.configs import (
    OPTAX_FLOAT32,
    OPTAX_MASTER,
    OX_FLOAT32,
    REFERENCE_CONFIGS,
    Config,
)
from benchmarks.quality.master_copy import add_master_copy
from benchmarks.quality.task import Setting, Task


@dataclass(frozen=True)
class Row:
    """One optimizer in one configuration on one task. It is run once for each seed."""

    task: Task
    optimizer: str
    config: Config

    @property
    def name(self) -> str:
        return f"{self.task.name}/{self.optimizer}/{self.config.name}"

    @property
    def setting(self) -> Setting:
        return self.task.optimizers[self.optimizer]

    @property
    def reference(self) -> "Row":
        """The same optimizer in Optax if Optax has it, and otherwise in optax_ext in float32."""
        if self.setting.ox_arguments:
            return replace(self, config=OX_FLOAT32)
        return replace(self, config=self.config.reference or OPTAX_FLOAT32)

    @property
    def adamw(self) -> "Row":
        """Optax's AdamW in float32, the common baseline of all optimizers on a task."""
        return Row(self.task, "adamw", OPTAX_FLOAT32)

    def create_optimizer(self) -> optax.GradientTransformation:
        factory, arguments = self.setting.factory, self.setting.arguments
        if self.config.uses_optax_ext:
            arguments = {**arguments, **self.setting.ox_arguments, **self.config.formats}
            module = ox if hasattr(ox, factory.__name__) else ox.contrib
            return getattr(module, factory.__name__)(**arguments)
        tx = factory(**arguments)
        return add_master_copy(tx) if self.config == OPTAX_MASTER else tx


def list_rows(task: Task) -> list[Row]:
    """Returns the rows that the task lists, without those that they are compared with."""
    return [
        Row(task, optimizer, config)
        for optimizer, setting in task.optimizers.items()
        for config in setting.configs
    ]


def add_references(rows: list[Row]) -> list[Row]:
    """Adds the rows that `rows` are compared with, and sorts all in the table's order."""
    required_names = {
        other.name
        for row in rows
        for other in (row, row.reference, row.reference.reference, row.adamw)
    }
    tasks = {row.task.name: row.task for row in rows}.values()
    candidates = (
        Row(task, optimizer, config)
        for task in tasks
        for optimizer, setting in task.optimizers.items()
        for config in (*REFERENCE_CONFIGS, *setting.configs)
    )
    return list(
        {row.name: row for row in (*candidates, *rows) if row.name in required_names}.values()
    )
