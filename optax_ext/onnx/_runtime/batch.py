"""Runs a model that was exported with a fixed batch size at another one, or raises an error.

An exporter writes the batch size into the graph's constants, where nothing marks it: a Reshape
to [8, -1] may mean 8 channels, or 1 example times 8 channels. So the graph is first traced at its
own batch size, and then one of two ways must be shown to be safe:

1. The whole batch at once, if every tensor grows in proportion to the batch, and every Reshape
   leaves the batch an axis of its own.
2. One example at a time under `jax.vmap`, if the file's batch size is 1 and no operator works
   along an axis that could be the batch.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np

from optax_ext.onnx._operators.tensors import Tensor, to_int_tuple
from optax_ext.onnx._runtime.graph import Graph, Node, Operands, Values, evaluate_graph, run_node

Shape = tuple[int, ...]

# These operators reduce over the batch without a constant for its size.
_BATCH_REDUCTIONS = frozenset({
    "Adagrad", "Adam", "Gemm", "MatMul", "Momentum", "NegativeLogLikelihoodLoss", "ReduceMax",
    "ReduceMean", "ReduceMin", "Shape", "Size", "SoftmaxCrossEntropyLoss",
})  # fmt: skip
# These operators can depend on the batch size or on example indices without a change of shape.
_BATCH_DEPENDENT = frozenset(
    {"GatherElements", "GatherND", "If", "Loop", "ScatterElements", "ScatterND"}
)
# These combine the elements along their `axis` or `axes`, as every "Reduce..." does.
_AXIS_OPERATORS = frozenset({
    "ArgMax", "ArgMin", "CumProd", "CumSum", "LayerNormalization", "LogSoftmax", "LpNormalization",
    "MeanVarianceNormalization", "RMSNormalization", "Softmax", "TopK",
})  # fmt: skip


class _NodeShapes(NamedTuple):
    """The input and output shapes of a node at the file's batch size."""

    inputs: list[Shape]
    output: Shape


def evaluate_batch(
    graph: Graph, known_values: Values, batched_names: Sequence[str], exported_size: int
) -> list[Tensor]:
    """Like `evaluate_graph`, for inputs `batched_names` whose batch size is not the file's."""
    size = len(known_values[batched_names[0]])
    sizes, mixes_examples = _trace_shapes(graph, known_values, batched_names, exported_size)

    def run_on_batch(node: Node, operands: Operands) -> Sequence[Tensor]:
        return _run_resized(node, operands, sizes[node.outputs], Fraction(size, exported_size))

    def run_example(example: Values) -> list[Tensor]:
        outputs = evaluate_graph(graph, {**known_values, **example})
        if any(output.shape[:1] != (1,) for output in outputs):
            raise ValueError("An output does not have the batch as its first axis.")
        return [output[0] for output in outputs]

    try:
        try:
            return evaluate_graph(graph, known_values, run_on_batch)
        except ValueError:
            if exported_size != 1 or mixes_examples:
                raise
            return jax.vmap(run_example)(
                {name: known_values[name][:, None] for name in batched_names}
            )
    except ValueError as error:
        raise ValueError(
            f"The model was exported with a batch size of {exported_size}, and cannot be verified "
            f"at {size}. Pass batches of {exported_size}, or export it with a dynamic batch axis. "
            f"{error}"
        ) from error


def _get_shapes(operands: Operands) -> list[Shape]:
    return [np.shape(x) for x in jax.tree.leaves(operands)]


def _trace_shapes(
    graph: Graph, known_values: Values, batched_names: Sequence[str], exported_size: int
) -> tuple[dict[tuple[str, ...], _NodeShapes], bool]:
    """Returns each node's shapes, keyed by its outputs, and whether examples may interact."""
    sizes, dependent, mixes_examples = {}, set(batched_names), False

    def record_shapes(node: Node, operands: Operands) -> Sequence[Tensor]:
        nonlocal mixes_examples
        results = run_node(node, operands)
        sizes[node.outputs] = _NodeShapes(_get_shapes(operands), _get_shapes(results)[0])
        if node.op_type not in ("Shape", "Size") and dependent.intersection(node.inputs):
            dependent.update(filter(None, node.outputs))
            mixes_examples |= node.inputs[0] in dependent and _may_mix_examples(
                node, operands, results[0]
            )
        return results

    inputs = {
        name: jax.ShapeDtypeStruct(
            (exported_size, *known_values[name].shape[1:]), known_values[name].dtype
        )
        for name in batched_names
    }
    jax.eval_shape(
        lambda values: evaluate_graph(graph, {**known_values, **values}, record_shapes), inputs
    )
    return sizes, mixes_examples


def _run_resized(
    node: Node, operands: Operands, old: _NodeShapes, ratio: Fraction
) -> Sequence[Tensor]:
    shapes = _get_shapes(operands)
    if shapes == old.inputs:
        return run_node(node, operands)
    batch_error = ValueError(f"{node.label} depends on the batch size.")
    if node.op_type in _BATCH_DEPENDENT:
        raise batch_error
    if node.op_type == "Reshape":
        if (target := _get_resized_target(old, shapes[0], ratio)) is None:
            raise batch_error
        operands = [operands[0], np.asarray(target)]
    results = run_node(node, operands)
    size, old_size = math.prod(_get_shapes(results)[0]), math.prod(old.output)
    # A pairwise matrix of examples grows with the square of the batch size.
    if node.op_type not in _BATCH_REDUCTIONS and size not in (
        old_size * ratio,
        old_size * ratio**2,
    ):
        raise batch_error
    return results


def _get_resized_target(old: _NodeShapes, shape: Shape, ratio: Fraction) -> Shape | None:
    """Returns a Reshape's target for `shape`, or None unless the batch keeps a separate axis."""
    before = old.inputs[0]
    changed = [axis for axis, (a, b) in enumerate(zip(before, shape, strict=False)) if a != b]
    if len(changed) != 1 or len(before) != len(shape):
        return None
    axis = changed[0]
    candidates = [
        index
        for index, length in enumerate(old.output)
        if length == before[axis] and math.prod(old.output[:index]) == math.prod(before[:axis])
    ]
    if not candidates or (candidates[0] and len(candidates) > 1):
        return None
    return (
        *old.output[: candidates[0]],
        int(before[axis] * ratio),
        *old.output[candidates[0] + 1 :],
    )


def _may_mix_examples(node: Node, operands: Operands, result: Tensor) -> bool:
    """Whether a node, run on one example, works along an axis that could be the batch."""
    shape, attributes = _get_shapes(operands)[0], node.attributes
    if node.op_type in _AXIS_OPERATORS or node.op_type.startswith("Reduce"):
        axes = attributes.get("axis", attributes.get("axes"))
        if axes is None and len(operands) > 1:
            axes = operands[1]
        selected_axes = (() if axes is None else to_int_tuple(axes)) or range(len(shape))
        return any(shape[axis] == 1 or axis % len(shape) == 0 for axis in selected_axes)
    match node.op_type:
        case "Gather":
            return shape[attributes["axis"]] == 1 and shape.count(1) == 1
        case "Slice":
            axes = (0,) if len(operands) < 4 or operands[3] is None else to_int_tuple(operands[3])
            is_changed = result.shape != shape or (
                len(operands) > 4 and -1 in np.asarray(operands[4])
            )
            return is_changed and any(shape[axis] == 1 for axis in axes)
        case "MatMul" | "Gemm":
            return shape[0 if attributes.get("transA") else -1] == 1
        case "GRU" | "LSTM" | "RNN":
            return shape[attributes["layout"]] == 1
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss":
            return attributes["reduction"] != "none"
    return bool(attributes.get("training_mode"))
