"""Two plots of the transformers' results: loss against memory, and loss against step."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from benchmarks.quality.configs import (
    OPTAX_BFLOAT16,
    OPTAX_FLOAT32,
    OPTAX_MASTER,
    STOCHASTIC_8,
    STOCHASTIC_32,
)
from benchmarks.quality.results import Result, group_by_task

OPTIMIZERS = {
    "adamw": ("AdamW", "#0072b2"),
    "muon": ("Muon", "#009e73"),
    "adafactor-momentum": ("Adafactor with momentum", "#e69f00"),
    "adafactor": ("Adafactor", "#cc79a7"),
}
OPTAX_LABELS = {OPTAX_BFLOAT16.name: "in bfloat16", OPTAX_MASTER.name: "master copy"}
Y_LABEL = "validation loss against float32 AdamW\n(lower is better; logarithmic beyond 2%)"


def draw_memory(results: list[Result], path: Path) -> None:
    """Plots each row's final loss against the bytes that its weights and state take."""
    legend_styles = {
        "optax_ext": {"marker": "o", "linestyle": ""},
        "Optax, in float32 unless noted": {"marker": "s", "linestyle": "", "fillstyle": "none"},
    }
    _draw_figure(
        _select_tasks(results, "language", "distilgpt2"), _draw_memory_panel, legend_styles, path
    )


def draw_curves(results: list[Result], path: Path) -> None:
    """Plots each optimizer's smallest format, and Optax's, through the run."""
    legend_styles = {
        "optax_ext, smallest format": {"linestyle": "-"},
        "Optax, float32": {"linestyle": "--"},
        "Optax, bfloat16": {"linestyle": ":"},
    }
    _draw_figure(
        _select_tasks(results, "language", "language-2m", "distilgpt2"),
        _draw_curves_panel,
        legend_styles,
        path,
    )


def _select_tasks(results: list[Result], *names: str) -> dict[str, list[Result]]:
    return group_by_task(
        [
            result
            for result in results
            if result.row.task.name in names and result.row.optimizer in OPTIMIZERS
        ]
    )


def _draw_figure(
    tasks: dict[str, list[Result]],
    draw_panel: Callable[[Axes, list[Result]], None],
    legend_styles: dict[str, dict[str, str]],
    path: Path,
) -> None:
    if not tasks:
        return
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    (panels,) = figure.subplots(1, len(tasks), squeeze=False)
    for (title, results), panel in zip(tasks.items(), panels, strict=True):
        draw_panel(panel, results)
        panel.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        # The scale is logarithmic beyond 2%, or Optax in bfloat16 would flatten the rest.
        panel.set_yscale("symlog", linthresh=0.02)
        panel.autoscale(axis="y")
        limits = panel.get_ylim()
        panel.set_yticks([-0.1, -0.05, -0.02, -0.01, 0, 0.01, 0.02, 0.05, 0.1, 0.2])
        panel.set_ylim(limits)
        panel.yaxis.set_major_formatter(PercentFormatter(xmax=1, decimals=0))
        panel.minorticks_off()
        panel.grid(color="0.92")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(Y_LABEL)
    colors = [Line2D([], [], color=color, lw=6, label=name) for name, color in OPTIMIZERS.values()]
    styles = [
        Line2D([], [], color="0.2", label=name, **style) for name, style in legend_styles.items()
    ]
    figure.legend(handles=colors, loc="outside upper center", ncols=len(colors), frameon=False)
    figure.legend(handles=styles, loc="outside lower center", ncols=len(styles), frameon=False)
    figure.savefig(path, dpi=110)


def _draw_memory_panel(panel: Axes, results: list[Result]) -> None:
    for result in results:
        config, (_, color) = result.row.config, OPTIMIZERS[result.row.optimizer]
        point = result.bytes_per_parameter, result.change_from_adamw[-1]
        if config.uses_optax_ext:
            panel.plot(*point, "o", color=color, markersize=8)
        else:
            panel.plot(*point, "s", color=color, markersize=11, fillstyle="none", mew=1.5)
        if label := OPTAX_LABELS.get(config.name):
            panel.annotate(label, point, (0, 10), textcoords="offset points", ha="center")
    panel.set(xlabel="bytes a parameter: weights and optimizer state", xlim=(0, 16))
    panel.margins(y=0.12)


def _draw_curves_panel(panel: Axes, results: list[Result]) -> None:
    lines = {
        OPTAX_FLOAT32.name: "--",
        OPTAX_BFLOAT16.name: ":",
        STOCHASTIC_8.name: "-",
        STOCHASTIC_32.name: "-",
    }
    for result in results:
        if line := lines.get(result.row.config.name):
            _, color = OPTIMIZERS[result.row.optimizer]
            panel.plot(result.steps, result.change_from_adamw, line, color=color)
    panel.set_xlabel("step")
