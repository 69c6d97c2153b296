"""Traverses a graph and the branches and loop bodies inside it."""

from collections.abc import Iterable, Iterator

import onnx


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields `graph`, and after it the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_graphs(attribute.g)


def iterate_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields each node, and after it those of its branches or its loop body."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g.node)
