"""The passes that ONNX itself provides: inlining functions, and converting old opsets.

They copy their model several times, so they run on a skeleton: the model without its weights.
"""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from optax_ext.onnx._loading import limits
from optax_ext.onnx._loading.nodes import check_schema, get_domain, get_opsets
from optax_ext.onnx._loading.stored import (
    get_constant_storage,
    iterate_local_tensors,
    remove_tensors,
)
from optax_ext.onnx._loading.traversal import iterate_nodes
from optax_ext.onnx._operators.experimental import EXPERIMENTAL

MIN_OPSET = 1
# The operators' functions take the inputs and attributes of this opset and of the later ones.
MIN_NATIVE_OPSET = 11
# Many definitions of older operators are written in this opset.
MIN_FUNCTION_OPSET = 18
# ONNX reads the values of shapes and axes only, so larger tensors need not be copied.
MAX_INFERENCE_TENSOR_SIZE = 64
# The nodes of a subgraph are converted when it is bound. Experimental operators have no versions.
_UNCONVERTED = frozenset({"If", "Loop", *EXPERIMENTAL})


def get_tensor_type(value: np.ndarray) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def make_skeleton(model: onnx.ModelProto, stored: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Returns the model without its `stored` tensors, and with its local functions inlined."""
    graph = model.graph
    result = helper.make_model(
        helper.make_graph(
            [node for node in graph.node if get_constant_storage(node) is None],
            "outline",
            [value for value in graph.input if value.name not in stored],
            graph.output,
            value_info=graph.value_info,
        ),
        opset_imports=[helper.make_opsetid(*x) for x in get_opsets(model, MIN_OPSET).items()],
        functions=model.functions,
    )
    # A tensor of a subgraph may shadow one of the main graph that has the same name.
    remove_tensors(result.graph, stored.keys() - {name for name, _ in iterate_local_tensors(graph)})
    if model.functions:
        result = _inline_local_functions(result, stored)
    for node in iterate_nodes(result.graph.node):
        node.domain = get_domain(node)
    return result


def _inline_local_functions(
    model: onnx.ModelProto, stored: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    limits.check_local_functions(model)
    imported = {entry.domain for entry in model.opset_import}
    for function in model.functions:
        model.opset_import.extend(e for e in function.opset_import if e.domain not in imported)
        imported.update(entry.domain for entry in function.opset_import)
    count = len(model.graph.input)
    # Declare the stored tensors as inputs temporarily, so that the inliner avoids their names.
    model.graph.input.extend(map(helper.make_empty_tensor_value_info, stored))
    model = inliner.inline_local_functions(model)
    del model.graph.input[count:]
    return model


def isolate_node(
    node: onnx.NodeProto, types: Sequence[onnx.TypeProto], opset: int
) -> onnx.ModelProto:
    """Returns a model of `node` with canonical names, so equivalent nodes give equal models."""
    isolated = helper.make_node(
        node.op_type,
        [name and f"input_{i}" for i, name in enumerate(node.input)],
        [name and f"output_{i}" for i, name in enumerate(node.output)],
    )
    isolated.attribute.extend(node.attribute)
    inputs = [helper.make_value_info(n, t) for n, t in zip(isolated.input, types, strict=True) if n]
    outputs = [helper.make_empty_tensor_value_info(name) for name in isolated.output if name]
    graph = helper.make_graph([isolated], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


class OpsetConverter:
    """Converts the nodes of a model from its `opset` to the oldest native one, if that is newer.

    ONNX's converter gets one node at a time, as it infers shapes with no limit on their size.
    """

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._converted: dict[bytes, onnx.GraphProto] = {}

    def __call__(
        self, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]
    ) -> list[onnx.NodeProto]:
        if self._opset >= MIN_NATIVE_OPSET or node.domain or node.op_type in _UNCONVERTED:
            return [node]
        check_schema(node, {"": self._opset})
        if onnx.defs.get_schema(node.op_type, MIN_NATIVE_OPSET).since_version <= self._opset:
            return [node]
        model = isolate_node(
            node, [types.get(name, onnx.TypeProto()) for name in node.input], self._opset
        )
        if (key := model.SerializeToString()) not in self._converted:
            limits.check_conversions(len(self._converted) + 1)
            self._converted[key] = version_converter.convert_version(model, MIN_NATIVE_OPSET).graph
        isolated, graph = model.graph.node[0], self._converted[key]
        original_names = dict(
            zip([*isolated.input, *isolated.output], [*node.input, *node.output], strict=True)
        )
        nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
        nodes += map(copy.deepcopy, graph.node)
        for new in nodes:
            new.name = node.name
            for names in (new.input, new.output):
                names[:] = [
                    name and original_names.get(name, f"{node.output[0]}/{name}") for name in names
                ]
            # The converter makes a nearest Resize round down, even along an axis that it shrinks.
            for attribute in new.attribute:
                if attribute.name == "nearest_mode":
                    attribute.s = b"opset_10"
        return nodes


def expand_function(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces the only node of `model` with ONNX's definition of it."""
    (node,) = model.graph.node
    model = inliner.inline_selected_functions(
        model, [("", node.op_type)], inline_schema_functions=True
    )
    if any(inner.op_type == node.op_type for inner in model.graph.node):
        raise ValueError("ONNX has no definition of it for these attributes and input types.")
    return model


def get_small_tensors(
    names: Sequence[str], constants: Mapping[str, np.ndarray]
) -> dict[str, onnx.TensorProto]:
    """Returns the constants among `names` whose values ONNX's type inference may read."""
    return {
        name: numpy_helper.from_array(constants[name])
        for name in names
        if name in constants and constants[name].size <= MAX_INFERENCE_TENSOR_SIZE
    }
