"""The text that printing a model shows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from optax_ext.onnx._loading.uses import Use
from optax_ext.onnx._loading.weights import LITERAL
from optax_ext.onnx._runtime.arguments import get_declared_dtype, get_declared_shape
from optax_ext.onnx._runtime.graph import Graph

NO_PARAMETERS_WARNING = (
    "The model has nothing to train: none of its tensors looks like a weight. Print the model to "
    "see why each is fixed, and name those that should train in load(..., trainable=[...])."
)


def format_summary(
    graph: Graph,
    inputs: Sequence[onnx.ValueInfoProto],
    shapes: Mapping[str, tuple[int, ...]],
    ties: Mapping[str, str],
    fixed: Mapping[str, str],
) -> str:
    """`shapes` are those of the parameters, and `fixed` has the reason for each other float."""
    # Exporters rename many weights, and the node that uses one still shows its layer.
    consumers = {
        name: node.label for node in reversed(list(graph.iterate_nodes())) for name in node.inputs
    }
    consumers |= {
        source: f"{consumers[source]}, tied to {copy}"
        for copy, source in ties.items()
        if source in consumers
    }
    count = sum(map(math.prod, shapes.values()))
    # A transformer has hundreds of literals such as 0.5, which would hide the rest.
    literals = {
        name
        for name, reason in fixed.items()
        if graph.constants[name].size == 1 and reason in (LITERAL, Use.SETTING.value)
    }
    sections = {
        "Inputs:": [
            (x.name, f"{get_declared_dtype(x)}{get_declared_shape(x)}", "") for x in inputs
        ],
        "Outputs:": [(name, "", "") for name in graph.outputs],
        f"Trains {count:,} numbers:" if shapes else NO_PARAMETERS_WARNING: [
            (name, str(list(shape)), consumers.get(name, "")) for name, shape in shapes.items()
        ],
        "Fixed:": [
            (name, str(list(np.shape(graph.constants[name]))), reason)
            for name, reason in fixed.items()
            if name not in literals
        ],
    }
    lines = ["ONNX model"]
    for title, rows in sections.items():
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        lines += [title, *(f"  {a:{widths[0]}}  {b:{widths[1]}}  {c}".rstrip() for a, b, c in rows)]
    if literals:
        lines.append(f"  {len(literals)} single numbers that are constants or settings")
    return "\n".join(lines)
