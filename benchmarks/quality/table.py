"""The results in Markdown, one table for each task."""

from benchmarks.quality.results import Result, group_by_task
from benchmarks.reporting import format_table

COLUMNS = (
    "Optimizer",
    "Configuration",
    "Bytes",
    "Loss",
    "From AdamW",
    "From reference",
    "By seed",
    "Verdict",
)


def format_tables(results: list[Result]) -> str:
    return "\n\n".join(
        f"### {title}\n\n{_format_task(rows)}" for title, rows in group_by_task(results).items()
    )


def _format_task(results: list[Result]) -> str:
    return format_table([dict(zip(COLUMNS, _format_cells(x), strict=True)) for x in results])


def _format_cells(result: Result) -> list[str]:
    row = result.row
    return [
        row.optimizer,
        row.config.name,
        f"{result.bytes_per_parameter:.1f}",
        f"{result.losses[:, -1].mean():.4f}",
        "" if row == row.adamw else _format_percent(result.change_from_adamw[-1]),
        *_format_verdict(result),
    ]


def _format_verdict(result: Result) -> list[str]:
    if not result.row.config.uses_optax_ext:
        return ["", "", ""]
    if result.row == result.row.reference:
        return ["", "", "**fail**" if result.exceeds_limit else ""]
    if result.reference is None:
        return ["not run", "", "**fail**" if result.exceeds_limit else ""]
    by_seed = result.change_by_seed
    return [
        _format_percent(result.change),
        ", ".join(map(_format_percent, by_seed)) if len(by_seed) > 1 else "",
        "**fail**" if result.exceeds_limit else "pass",
    ]


def _format_percent(change: float) -> str:
    return f"{change:+z.2%}"
