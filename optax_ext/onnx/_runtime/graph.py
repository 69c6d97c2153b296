"""A checked graph, and the loop that runs its nodes in order."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.onnx._operators.tensors import Operator, Tensor
from optax_ext.onnx._runtime.integers import call_with_exact_integers

Values = Mapping[str, Tensor]
# An optional input that is omitted is None.
Operands = Sequence[Tensor | None]


class Node(NamedTuple):
    """A checked node. An empty name is an optional input or output that is omitted."""

    label: str
    op_type: str
    function: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Each operator has attributes of its own types, which its function's signature states.
    attributes: dict[str, Any]
    # Whether its int64 output can exceed 32 bits although its inputs do not.
    needs_int64: bool = False
    # Whether the condition of an If or the iteration count of a Loop depends on its outputs.
    controls_flow: bool = False

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


class Graph(NamedTuple):
    """Nodes in order. `captured` names the tensors that they take from the enclosing graph."""

    nodes: Sequence[Node]
    constants: Mapping[str, np.ndarray]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captured: tuple[str, ...] = ()
    # The tensors whose values decide a branch or an iteration count.
    control_tensors: frozenset[str] = frozenset()

    def iterate_nodes(self) -> Iterator[Node]:
        """Yields the nodes in order, with those of branches and loop bodies."""
        for node in self.nodes:
            if node.op_type in ("If", "Loop"):
                for subgraph in node.subgraphs:
                    yield from subgraph.iterate_nodes()
            yield node


def mark_control_dependencies(graph: Graph) -> Graph:
    """Returns `graph` with `control_tensors` and each node's `controls_flow` set."""
    names: set[str] = set()
    nodes = []
    for node in reversed(graph.nodes):
        controls_flow = not names.isdisjoint(filter(None, node.outputs))
        if controls_flow and node.op_type not in ("Shape", "Size"):
            names.update(node.inputs)
        if node.op_type in ("If", "Loop"):
            names.update(node.inputs[: 1 if node.op_type == "If" else 2])
            for subgraph in node.subgraphs:
                names.update(subgraph.control_tensors.intersection(subgraph.captured))
        nodes.append(node._replace(controls_flow=controls_flow))
    return graph._replace(nodes=nodes[::-1], control_tensors=frozenset(names))


NodeRunner = Callable[[Node, Operands], Sequence[Tensor]]


def run_node(node: Node, operands: Operands) -> Sequence[Tensor]:
    # Under `jax.jit` an operation on constants returns a tracer. A traced condition would trace
    # both branches of an If, although one of them may be invalid for these shapes.
    is_folded = node.controls_flow and not any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands)
    )
    folding = jax.ensure_compile_time_eval() if is_folded else contextlib.nullcontext()
    try:
        with folding, np.errstate(all="ignore"):  # NumPy warns where ONNX Runtime does not.
            if node.subgraphs:
                results = node.function(*operands, **node.attributes)
            else:
                results = call_with_exact_integers(
                    lambda *xs: node.function(*xs, **node.attributes), operands, node.needs_int64
                )
    except jax.errors.TracerArrayConversionError as error:
        raise ValueError(
            f"{node.label} takes a shape, axes or a count from the values of an input or a "
            "parameter, which jax.jit cannot trace. Make that input an initializer that does not "
            "train, or call apply without jit."
        ) from error
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        shapes = [np.shape(value) for value in jax.tree.leaves(operands)]
        raise ValueError(f"{node.label} failed on inputs of shapes {shapes}: {error}") from error
    # NumPy gives a scalar object for a result without axes. A list is one value, a sequence.
    return jax.tree.map(
        lambda x: np.asarray(x) if isinstance(x, np.generic) else x,
        results if isinstance(results, tuple) else (results,),
    )


def evaluate_graph(graph: Graph, known_values: Values, run: NodeRunner = run_node) -> list[Tensor]:
    """Returns the graph's outputs, running only the nodes between them and `known_values`."""
    required, schedule = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if any(name and name in required and name not in known_values for name in node.outputs):
            required.update(node.inputs)
            schedule.append(node)
    values = {**graph.constants, **known_values}
    for node in reversed(schedule):
        operands = [values[name] if name else None for name in node.inputs]
        if node.op_type == "Gradient":
            results = compute_gradient(graph, known_values, run, *operands, **node.attributes)
        else:
            results = run(node, operands)
        for name, result in zip(node.outputs, results, strict=False):
            values.setdefault(name, result)
    return [values[name] for name in graph.outputs]


def compute_gradient(
    graph: Graph,
    known_values: Values,
    run: NodeRunner,
    *operands: Tensor | None,
    xs: Sequence[str],
    y: str,
    zs: Sequence[str] = (),
) -> Sequence[Tensor]:
    """The `Gradient` operator, which differentiates a part of the graph that it is in."""

    def sum_output(variables: tuple[Tensor, ...]) -> jax.Array:
        bindings = zip((*xs, *zs), (*variables, *operands[len(xs) :]), strict=True)
        present = {name: value for name, value in bindings if value is not None}
        return jnp.sum(
            evaluate_graph(graph._replace(outputs=(y,)), {**known_values, **present}, run)[0]
        )

    return jax.grad(sum_output)(operands[: len(xs)])
