"""Writes the records as JSON, Markdown tables and a plot."""

import collections
import json
import math
from pathlib import Path

from benchmarks.optimizers import get_reference_name
from benchmarks.reporting import format_table
from benchmarks.speed.cases import REFERENCE
from benchmarks.speed.measurement import Record

LEGEND = (
    "A speed-up is the median over interleaved rounds, and is above 1 where the row is faster."
    " A pair of values is the row's / that of Optax in float32. Stored bytes and temporaries are"
    " in bytes a parameter. A speed-up over another peer is the ratio of the two speed-ups over"
    " Optax."
)
METRIC_COLUMNS = {
    "Step, ms": ("milliseconds", ".2f"),
    "Stored bytes": ("stored_bytes_per_parameter", ".1f"),
    "Temporaries": ("temporary_bytes_per_parameter", ".2f"),
    "Trace, s": ("trace_seconds", ".1f"),
    "Compile, s": ("compile_seconds", ".1f"),
}


def list_errors(record: Record) -> list[str]:
    errors = [] if record.get("is_finite", True) else ["parameters are not finite"]
    for role in ("reference", "baseline"):
        if error := record.get(role, {}).get("error"):
            errors.append(f"beside the {role}: {error}")
    return errors


def format_record(record: Record) -> dict[str, str]:
    cells = {"Case": f"{record['optimizer']}/{record['implementation']}"}
    reference, baseline = record["reference"], record.get("baseline", {})
    if "speedup" in reference:
        cells["Speed-up"] = f"{reference['speedup']:.2f}x"
    for column, (key, spec) in METRIC_COLUMNS.items():
        if key in record:
            cells[column] = " / ".join(f"{x[key]:{spec}}" for x in (record, reference) if key in x)
    if "speedup" in baseline:
        cells["Over baseline"] = f"{baseline['speedup']:.2f}x"
        cells["Baseline trace + compile, s"] = (
            f"{baseline['trace_seconds']:.1f} + {baseline['compile_seconds']:.1f}"
        )
    if errors := list_errors(record):
        cells["Error"] = "; ".join(errors)
    return cells


def format_peer_table(records: list[Record]) -> str:
    """Returns the speed-up of each optax_ext case over each peer, for the records of one tree."""
    timed = [record for record in records if "speedup" in record["reference"]]
    rows = []
    for record in filter(_uses_optax_ext, timed):
        speedups = {
            peer["implementation"]: record["reference"]["speedup"] / peer["reference"]["speedup"]
            for peer in timed
            if peer["optimizer"] == get_reference_name(record["optimizer"])
            and not _uses_optax_ext(peer)
        }
        if speedups:
            speedups = {REFERENCE: record["reference"]["speedup"]} | speedups
            cells = {f"Over {name}": f"{speedup:.2f}x" for name, speedup in speedups.items()}
            rows.append({"Case": format_record(record)["Case"]} | cells)
    return format_table(rows)


def write_results(records: list[Record], environment: dict[str, str], directory: Path) -> None:
    """Writes speed.json and speed.md in `directory`."""
    results = {"environment": environment, "records": records}
    (directory / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    sections = ["; ".join(f"{key}: {value}" for key, value in environment.items()), LEGEND]
    for tree, group in _group_by_tree(records).items():
        sections += [f"### {tree}", format_table(list(map(format_record, group)))]
        sections.append(format_peer_table(group))
    (directory / "speed.md").write_text("\n\n".join(filter(None, sections)) + "\n")


def save_plot(records: list[Record], device: str, path: Path) -> None:
    """Plots the speed-up and the memory of each AdamW on the first tree that has one."""
    from matplotlib.figure import Figure

    timed = [x for x in records if x["optimizer"] == "adamw" and "speedup" in x["reference"]]
    if not timed:
        return
    tree, group = next(iter(_group_by_tree(timed).items()))
    group = [
        *group,
        group[0]["reference"] | {"implementation": REFERENCE, "reference": {"speedup": 1}},
    ]
    group.sort(key=lambda x: x["reference"]["speedup"])
    names = [x["implementation"] for x in group]
    colors = ["tab:blue" if _uses_optax_ext(x) else "0.7" for x in group]
    panels = {
        "Speed-up over Optax in float32": ([x["reference"]["speedup"] for x in group], " %.2fx"),
        "Weights and state, bytes a parameter": (
            [x.get("stored_bytes_per_parameter", math.nan) for x in group],
            " %.1f",
        ),
    }
    figure = Figure(figsize=(9, 0.32 * len(names) + 1.1), layout="constrained")
    for axes, (label, (values, value_format)) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        axes.bar_label(axes.barh(names, values, color=colors), fmt=value_format)
        axes.set_xlabel(label)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"AdamW on {tree}, {device}: optax_ext (blue) and its peers")
    figure.savefig(path, dpi=110)


def _uses_optax_ext(record: Record) -> bool:
    return record["implementation"].startswith("ox-")


def _group_by_tree(records: list[Record]) -> dict[str, list[Record]]:
    groups = collections.defaultdict(list)
    for record in records:
        groups[record["tree"]].append(record)
    return groups
