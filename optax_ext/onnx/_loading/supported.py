"""The names of the operators that load, and the check that rejects all others."""

import onnx

from optax_ext.onnx._loading.nodes import (
    TRAINING_DOMAIN,
    get_node_name,
)
from optax_ext.onnx._loading.traversal import iterate_nodes
from optax_ext.onnx._operators.experimental import EXPERIMENTAL
from optax_ext.onnx._operators.registry import FUNCTION_OPERATORS, NATIVE_OPERATORS
from optax_ext.onnx._operators.training import OPTIMIZERS

SUPPORTED = {
    "": frozenset({*NATIVE_OPERATORS, *FUNCTION_OPERATORS, *EXPERIMENTAL, "If", "Loop"}),
    TRAINING_DOMAIN: frozenset({*OPTIMIZERS, "Gradient"}),
}
# Older names, which the version converter replaces.
_CONVERTED = frozenset({"Scatter", "Upsample"})


def check_operators(model: onnx.ModelProto) -> None:
    """Raises one ValueError that lists all unsupported operators."""
    unknown: dict[str, str] = {}
    for node in iterate_nodes(model.graph.node):
        if node.op_type not in SUPPORTED.get(node.domain, ()) and node.op_type not in _CONVERTED:
            unknown.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), get_node_name(node))
    if unknown:
        description = ", ".join(f"{op} (node {name!r})" for op, name in sorted(unknown.items()))
        raise ValueError(
            f"Unsupported operators: {description}. Export the model without them, in floats and "
            "before any runtime optimizes it. docs/onnx.md lists the supported ones."
        )
