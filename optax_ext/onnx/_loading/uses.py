"""Finds how a graph uses each tensor: as a weight, as a setting, or ambiguously."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from optax_ext.onnx._operators.training import OPTIMIZERS
from optax_ext.onnx._runtime.graph import Graph, Node


class Use(enum.Enum):
    MATRIX = "a kernel or a matrix of a layer"
    BIAS = "the bias of a layer"
    AFFINE = "the scale or the shift of a normalization"
    LOOKUP = "a table whose rows are looked up"
    OFFSET = "added to something"
    OPERAND = "an operand of other arithmetic"
    SETTING = "a setting or a statistic"
    INPUT_STATISTIC = "a mean or a deviation of an input"


M, B, A = Use.MATRIX, Use.BIAS, Use.AFFINE
# The use of each input by position. The inputs past the end of an entry are settings.
_LAYERS: dict[str, tuple[Use, ...]] = {
    "Attention": (M, M, M),
    "BatchNormalization": (Use.OPERAND, A, A),
    "Conv": (Use.OPERAND, M, B),
    "ConvTranspose": (Use.OPERAND, M, B),
    "GRU": (Use.OPERAND, M, M, B, Use.SETTING, Use.OPERAND),
    "Gemm": (M, M, B),
    "GroupNormalization": (Use.OPERAND, A, A),
    "InstanceNormalization": (Use.OPERAND, A, A),
    "LSTM": (Use.OPERAND, M, M, B, Use.SETTING, Use.OPERAND, Use.OPERAND, M),
    "LayerNormalization": (Use.OPERAND, A, A),
    "MatMul": (M, M),
    "PRelu": (Use.OPERAND, M),
    "RMSNormalization": (Use.OPERAND, A),
    "RNN": (Use.OPERAND, M, M, B, Use.SETTING, Use.OPERAND),
    "ScatterElements": (Use.OPERAND, Use.SETTING, Use.OPERAND),
    "ScatterND": (Use.OPERAND, Use.SETTING, Use.OPERAND),
}
# These operators forward their first input, which inherits the uses of their outputs.
_VIEWS = frozenset({
    "Cast", "CastLike", "Dropout", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Resize",
    "SequenceAt", "Slice", "Split", "SplitToSequence", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
_LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND"})
# Every input of these is an operand. Of any other operator, only the first is.
_ARITHMETIC = frozenset({
    "Add", "Concat", "Div", "GeGLU", "Gradient", "Loop", "Max", "Mean", "Min", "Mul", "Sub", "Sum",
    "SwiGLU", "Where",
})  # fmt: skip
# No gradient passes through these.
_NON_DIFFERENTIABLE = frozenset({
    "Equal", "EyeLike", "Greater", "GreaterOrEqual", "If", "IsInf", "IsNaN", "Less", "LessOrEqual",
    "NonZero", "Range", "Shape", "Size",
})  # fmt: skip
# These inputs are singular at 0, so a scalar that is added to one is an epsilon.
_SINGULAR = {"Div": 1, "Log": 0, "Reciprocal": 0, "Sqrt": 0}


def find_uses(graph: Graph, float_inputs: Iterable[str]) -> Mapping[str, set[Use]]:
    """Returns the uses of each tensor, propagated through reshapes and other views."""
    nodes = list(graph.iterate_nodes())
    from_floats = _find_computed_floats(graph, nodes, float_inputs)
    statistics = _find_input_statistics(graph, nodes)
    layers = {
        node.outputs[0]
        for node in nodes
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        and node.inputs[1] in graph.constants
    }
    uses: dict[str, set[Use]] = defaultdict(set)
    angles: set[str] = set()
    singular = {node.inputs[_SINGULAR[node.op_type]] for node in nodes if node.op_type in _SINGULAR}
    for node in reversed(nodes):
        output_uses = {use for name in node.outputs if name for use in uses[name]}
        # Rotary and time-step embeddings take the sine of positions times fixed frequencies.
        feeds_sinusoid = node.op_type in ("Sin", "Cos") or not angles.isdisjoint(node.outputs)
        if (
            feeds_sinusoid
            and node.op_type not in _NON_DIFFERENTIABLE
            and from_floats.isdisjoint(node.inputs)
        ):
            angles.update(filter(None, node.inputs))
        for index, name in enumerate(node.inputs):
            epsilon = node.op_type == "Add" and node.outputs[0] in singular
            if name in angles or (epsilon and np.size(graph.constants.get(name, ())) == 1):
                uses[name].add(Use.SETTING)
            elif (node.outputs, index) in statistics:
                uses[name].add(Use.INPUT_STATISTIC)
            elif node.op_type == "Add" and node.inputs[1 - index] in layers:
                uses[name].add(Use.BIAS)
            else:
                uses[name] |= _find_input_uses(node, index, output_uses)
    return uses


def _find_input_uses(node: Node, index: int, output_uses: set[Use]) -> set[Use]:
    """`output_uses` has the uses of the node's outputs."""
    op_type = node.op_type
    if op_type in _NON_DIFFERENTIABLE or (op_type, index) == ("CastLike", 1):
        return set()
    if op_type in OPTIMIZERS:
        weights = OPTIMIZERS[op_type].count_weights(len(node.inputs) - 2)
        return {Use.MATRIX if 0 <= index - 2 < weights else Use.SETTING}
    if op_type in _LAYERS:
        return {(*_LAYERS[op_type], Use.SETTING)[min(index, len(_LAYERS[op_type]))]}
    if op_type == "Einsum":
        return {Use.MATRIX}
    if op_type in _ARITHMETIC:
        inherited = (
            output_uses & {Use.MATRIX, Use.BIAS, Use.SETTING} if op_type == "Concat" else set()
        )
        return inherited or {Use.OFFSET if op_type == "Add" else Use.OPERAND}
    if index:
        return {Use.SETTING}
    if op_type in _VIEWS:
        return output_uses
    return {Use.LOOKUP if op_type in _LOOKUPS else Use.OPERAND}


def _find_computed_floats(graph: Graph, nodes: list[Node], float_inputs: Iterable[str]) -> set[str]:
    """Returns the tensors that depend on a float input or on an embedding lookup."""
    found = set(float_inputs)
    for node in nodes:
        is_lookup = node.op_type in _LOOKUPS and node.inputs[0] in graph.constants
        if node.op_type not in _NON_DIFFERENTIABLE and (
            is_lookup or not found.isdisjoint(node.inputs)
        ):
            found.update(filter(None, node.outputs))
    return found


def _find_input_statistics(graph: Graph, nodes: list[Node]) -> set[tuple[tuple[str, ...], int]]:
    """Returns the operands that standardize an input, as (node outputs, input index) pairs."""
    # For each input, and what is only a rescaled input, whether its mean has been subtracted.
    centered = dict.fromkeys(graph.inputs, False)
    found = set()
    for node in nodes:
        if not node.inputs or node.inputs[0] not in centered:
            continue
        was_centered = centered[node.inputs[0]]
        if node.op_type in _VIEWS:
            centered[node.outputs[0]] = was_centered
        elif node.op_type in ("Div", "Mul", "Sub") and node.inputs[1] in graph.constants:
            scalar = graph.constants[node.inputs[1]].size == 1
            if node.op_type != "Mul" or was_centered:
                found.add((node.outputs, 1))
            elif not scalar:
                continue
            centered[node.outputs[0]] = node.op_type == "Sub"
    return found
