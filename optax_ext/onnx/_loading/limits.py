"""The limits that keep a small file from making `load` slow or large.

Apart from what these bound, the time and memory of `load` grow in proportion to the file.
"""

import math
from collections.abc import Iterable

import onnx

from optax_ext.onnx._loading.traversal import iterate_nodes

MAX_RANK = 32
# The limit for one tensor computed from constants and shapes, unless the file stores more elements.
MAX_COMPUTED_ELEMENTS = 2**26
# The limits on the nodes and bytes that function inlining adds to the graph.
MAX_ADDED_NODES = 50_000
MAX_ADDED_BYTES = 2**28
MAX_CALL_DEPTH = 64
# The limit on distinct nodes, ignoring names. ONNX's converter takes milliseconds for each.
MAX_CONVERSIONS = 2_000
# Tensors may share a region of a data file, and each of them gets a copy of it.
MAX_EXTERNAL_DATA_RATIO = 4


def get_known_size(tensor: onnx.TypeProto) -> int:
    """Returns the element count, where an axis of unknown length counts as 1."""
    return math.prod(max(1, dim.dim_value) for dim in tensor.tensor_type.shape.dim)


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise ValueError(f"Tensor {name!r} would have {rank} axes; the limit is {MAX_RANK}.")


def check_added_nodes(count: int) -> None:
    if count > MAX_ADDED_NODES:
        raise ValueError(
            f"Expanding the model's functions adds more than {MAX_ADDED_NODES} nodes, which is "
            "the limit. Export it without functions."
        )


def check_conversions(count: int) -> None:
    if count > MAX_CONVERSIONS:
        raise ValueError(
            f"More than {MAX_CONVERSIONS} different nodes need converting from an old opset, "
            "which is the limit. Export the model with opset 11 or later."
        )


def check_local_functions(model: onnx.ModelProto) -> None:
    """Measures the inlined graph without building it, since nested calls multiply its size."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int, int]] = {}
    max_argument_bytes = 0

    def measure_calls(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int, int]:
        """Returns the counts of nodes, bytes and argument references that inlining adds."""
        nonlocal max_argument_bytes
        if depth > MAX_CALL_DEPTH:
            raise ValueError(
                f"Local functions call themselves, or nest over {MAX_CALL_DEPTH} deep."
            )
        total = (0, 0, 0)
        for node in iterate_nodes(nodes):
            if (key := (node.domain, node.op_type, node.overload)) not in functions:
                continue
            function = functions[key]
            attributes = [*node.attribute, *function.attribute_proto]
            if any(attribute.g.node or attribute.graphs for attribute in attributes):
                raise ValueError(f"Function {node.op_type} takes a graph, which is not supported.")
            lengths = [*map(len, (*node.input, *node.output)), *(a.ByteSize() for a in attributes)]
            max_argument_bytes = max([max_argument_bytes, *lengths])
            if key not in measured:
                body = list(iterate_nodes(function.node))
                argument_count = sum(len(n.input) + len(n.output) + len(n.attribute) for n in body)
                body_counts = (len(body), function.ByteSize(), argument_count)
                measured[key] = _add_counts(body_counts, measure_calls(function.node, depth + 1))
            total = _add_counts(total, measured[key])
        return total

    nodes, size, argument_count = measure_calls(model.graph.node, 0)
    check_added_nodes(nodes)
    if size + argument_count * max_argument_bytes > MAX_ADDED_BYTES:
        raise ValueError(
            f"Expanding the model's functions could add more than {MAX_ADDED_BYTES >> 20} MiB, "
            "which is the limit. Export it without functions."
        )


def _add_counts(a: tuple[int, int, int], b: tuple[int, int, int]) -> tuple[int, int, int]:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]
