"""Rewrites the optimizer nodes of a model into standard operators."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
import onnx
from onnx import helper

from optax_ext.onnx._export.builder import GraphBuilder
from optax_ext.onnx._export.inference import infer_tensors
from optax_ext.onnx._export.translate import translate_function
from optax_ext.onnx._loading.files import Source, read_model
from optax_ext.onnx._loading.nodes import TRAINING_DOMAIN, bind_node, get_node_name, get_opsets
from optax_ext.onnx._loading.rewriting import MIN_NATIVE_OPSET
from optax_ext.onnx._loading.traversal import iterate_graphs
from optax_ext.onnx._operators.training import OPTIMIZERS
from optax_ext.onnx._runtime.graph import Node

# The opset for a model that imports no standard operators. It suits the oldest IR version that
# has the training operators.
FALLBACK_OPSET = 13


def decompose(model: Source) -> onnx.ModelProto:
    """Rewrites each `Adam`, `Momentum` and `Adagrad` node into standard elementwise operators.

    Stock ONNX Runtime then runs them. Inputs, outputs, opset and all other nodes stay as they
    are, `Gradient` included, and `R` and `T` remain run-time values.

    Args:
        model: An `onnx.ModelProto`, which is left unchanged, or the path of one.

    Returns:
        A new model.

    Raises:
        ValueError: An optimizer node is malformed or of unknown type. The message names it.

    Examples:
        >>> import onnx
        >>> from optax_ext.onnx import decompose
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 18, "ai.onnx.preview.training": 1]>
        ...     update (float R, int64 T, float[n] X, float[n] G, float[n] H)
        ...         => (float[n] Y, float[n] K)
        ...     { Y, K = ai.onnx.preview.training.Adagrad(R, T, X, G, H) }''')
        >>> {node.domain for node in decompose(model).graph.node}
        {''}
    """
    proto = read_model(model)
    _validate_optimizer_locations(proto)
    opsets, graphs = get_opsets(proto, MIN_NATIVE_OPSET), list(iterate_graphs(proto.graph))
    # Validate optimizer nodes first, because errors from type inference do not name the cause.
    for node in (node for graph in graphs for node in graph.node if _is_optimizer(node)):
        bind_node(node, OPTIMIZERS[node.op_type], opsets)
    tensors = infer_tensors(proto, opsets)
    reserved_names = {
        *tensors,
        *(name for graph in graphs for node in graph.node for name in node.output),
    }
    for graph in reversed(graphs):  # Subgraphs first, because rewriting a graph copies them.
        builder = GraphBuilder(reserved_names)
        for node in graph.node:
            if _is_optimizer(node):
                _expand_optimizer_node(
                    builder, bind_node(node, OPTIMIZERS[node.op_type], opsets), tensors
                )
            else:
                builder.nodes.append(node)
        reserved_names.update(name for node in builder.nodes for name in node.output)
        rewritten = onnx.GraphProto(node=builder.nodes)
        graph.ClearField("node")
        graph.MergeFrom(rewritten)

    opsets.setdefault("", FALLBACK_OPSET)
    domains = {node.domain for graph in iterate_graphs(proto.graph) for node in graph.node}
    if TRAINING_DOMAIN not in domains and not proto.training_info:
        opsets.pop(TRAINING_DOMAIN, None)
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    return proto


def _is_optimizer(node: onnx.NodeProto) -> bool:
    return node.domain == TRAINING_DOMAIN and node.op_type in OPTIMIZERS


def _validate_optimizer_locations(model: onnx.ModelProto) -> None:
    bodies = [onnx.GraphProto(node=function.node) for function in model.functions]
    for body in [*bodies, *(info.algorithm for info in model.training_info)]:
        for node in (node for graph in iterate_graphs(body) for node in graph.node):
            if _is_optimizer(node):
                raise ValueError(
                    f"{node.op_type} node {get_node_name(node)!r} is in a function or in "
                    "training_info. Move it into the main graph first, for a function with "
                    "onnx.inliner.inline_local_functions."
                )


def _expand_optimizer_node(
    graph: GraphBuilder, node: Node, tensors: Mapping[str, onnx.TypeProto.Tensor]
) -> None:
    if untyped := [name for name in node.inputs if not tensors[name].elem_type]:
        raise ValueError(f"{node.label}: the types of {untyped} are unknown; add their value_info.")
    dtypes = [helper.tensor_dtype_to_np_dtype(tensors[name].elem_type) for name in node.inputs]
    # Only a model in double gets 64-bit arithmetic, which many devices lack.
    with jax.enable_x64(np.dtype(np.float64) in dtypes):
        # The update is elementwise, so a trace on scalars is valid for any shape.
        scalars = [jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(t)) for t in dtypes]
        r, t, *operands = node.inputs
        inputs = [r, graph.cast(t, scalars[1].dtype), *operands]
        function = functools.partial(node.function, **node.attributes)
        results = translate_function(graph, function, scalars, inputs)
    for result, name in zip(results, node.outputs, strict=True):
        if name:
            graph.add_alias(result, name)
