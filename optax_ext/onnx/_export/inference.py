"""The types and shapes of a graph's tensors, from ONNX's own inference."""

import math
from collections import defaultdict
from collections.abc import Iterator

import onnx
from onnx import helper

from optax_ext.onnx._loading.nodes import TRAINING_DOMAIN, get_node_name
from optax_ext.onnx._loading.rewriting import MAX_INFERENCE_TENSOR_SIZE
from optax_ext.onnx._loading.traversal import iterate_graphs


def infer_tensors(
    model: onnx.ModelProto, opsets: dict[str, int]
) -> dict[str, onnx.TypeProto.Tensor]:
    """Returns the inferred type of each tensor by name. An unknown name gives an empty type."""
    inputs = {value.name: value for value in model.graph.input}
    for tensor in model.graph.initializer:
        inputs[tensor.name] = helper.make_tensor_value_info(
            tensor.name, tensor.data_type, tensor.dims
        )
    skeleton = helper.make_graph(
        [substitute for node in model.graph.node for substitute in _make_inference_nodes(node)],
        "outline",
        list(inputs.values()),
        [],
        [t for t in model.graph.initializer if math.prod(t.dims) <= MAX_INFERENCE_TENSOR_SIZE],
        # Declared types can be stale, so they are used only for operators without a schema.
        value_info=[*model.graph.value_info, *model.graph.output],
    )
    imports = [helper.make_opsetid(*entry) for entry in ({"": 13} | opsets).items()]
    try:
        graph = onnx.shape_inference.infer_shapes(
            helper.make_model(skeleton, opset_imports=imports, functions=model.functions),
        ).graph
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(f"The model is not valid: {error}") from error
    tensors: dict[str, onnx.TypeProto.Tensor] = defaultdict(onnx.TypeProto.Tensor)
    for inner in iterate_graphs(graph):
        for value in (*inner.input, *inner.value_info, *inner.output):
            tensors[value.name] = value.type.tensor_type
        for tensor in inner.initializer:
            tensors[tensor.name].elem_type = tensor.data_type
    return tensors


def _make_inference_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    if (node.domain, node.op_type) == (TRAINING_DOMAIN, "Gradient"):
        # ONNX infers nothing for a derivative, which has the type of its variable.
        for variable, derivative in zip(node.input, node.output, strict=False):
            if derivative:
                yield helper.make_node("Identity", [variable], [derivative])
    else:
        named = onnx.NodeProto()
        named.CopyFrom(node)
        named.name = get_node_name(node)
        yield named
