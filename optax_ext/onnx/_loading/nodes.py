"""Checks one node against its schema and against the signature of its function."""

import functools
import inspect
from collections.abc import Mapping
from typing import Literal, get_args, get_origin, get_type_hints

import onnx
from onnx import helper, numpy_helper

from optax_ext.onnx._operators.experimental import EXPERIMENTAL
from optax_ext.onnx._operators.recurrent import ACTIVATIONS, RecurrentOptions
from optax_ext.onnx._operators.tensors import Operator
from optax_ext.onnx._operators.training import OptimizerOperator
from optax_ext.onnx._runtime.graph import Node

TRAINING_DOMAIN = onnx.defs.AI_ONNX_PREVIEW_TRAINING_DOMAIN

# What ONNX's Python and C++ code raise for a model that is malformed.
MALFORMED_MODEL_ERRORS = (
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def get_node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def get_node_label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {get_node_name(node)!r}"


def get_domain(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def get_opsets(model: onnx.ModelProto, min_opset: int) -> dict[str, int]:
    opsets = {get_domain(entry): entry.version for entry in model.opset_import}
    max_opset = onnx.defs.onnx_opset_version()
    if not min_opset <= opsets.get("", max_opset) <= max_opset:
        raise ValueError(
            f"The model has opset {opsets['']}; opsets {min_opset} to {max_opset} are supported. "
            "Export it again, or use onnx.version_converter.convert_version."
        )
    return opsets


def check_schema(proto: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
    context = onnx.checker.C.CheckerContext()
    # Other domains are omitted, as a file may list any number of them.
    context.opset_imports = {d: opsets[d] for d in ("", TRAINING_DOMAIN) if d in opsets}
    context.ir_version = onnx.IR_VERSION
    onnx.checker.check_node(proto, context)


def bind_node(proto: onnx.NodeProto, function: Operator, opsets: Mapping[str, int]) -> Node:
    """Pairs a node with `function`, which must take its inputs, attributes and outputs."""
    try:
        check_schema(proto, opsets)
        attributes = read_attributes(proto, opsets[proto.domain])
        if proto.op_type == "Split":
            attributes["num_outputs"] = len(proto.output)
        _check_signature(proto, function, attributes)
        _check_attribute_values(proto, attributes)
        if isinstance(function, OptimizerOperator):
            function.check_node(proto.input, proto.output, attributes)
    except MALFORMED_MODEL_ERRORS as error:
        raise ValueError(f"{get_node_label(proto)}: {error}") from error
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    return Node(get_node_label(proto), proto.op_type, function, inputs, outputs, attributes)


def bind_experimental_node(proto: onnx.NodeProto) -> Node:
    """Like `bind_node`, for an operator that has no schema."""
    function, attribute_types = EXPERIMENTAL[proto.op_type]
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    if (len(inputs), len(outputs)) != (1, 1) or "" in inputs + outputs:
        raise ValueError(f"it needs one input and one output; it has {inputs} and {outputs}.")
    for attribute in proto.attribute:
        if attribute_types.get(attribute.name) != attribute.type:
            expected = {
                name: attribute.AttributeType.Name(t) for name, t in attribute_types.items()
            }
            raise ValueError(f"the attribute {attribute.name!r} does not match {expected}.")
    attributes = {attribute.name: _decode_attribute(attribute) for attribute in proto.attribute}
    _check_signature(proto, function, attributes)
    return Node(get_node_label(proto), proto.op_type, function, inputs, outputs, attributes)


def read_attributes(node: onnx.NodeProto, opset: int) -> dict[str, object]:
    explicit = {attribute.name: _decode_attribute(attribute) for attribute in node.attribute}
    # ONNX's definition of Gelu would take any other value for "none".
    if explicit.get("approximate", "none") not in ("none", "tanh"):
        raise ValueError(f"approximate={explicit['approximate']!r} is not one of ('none', 'tanh').")
    return _get_default_attributes(node.op_type, node.domain, opset) | explicit


@functools.cache
def _get_default_attributes(op_type: str, domain: str, opset: int) -> dict[str, object]:
    # The newest schema supplies the attributes that were added after the model's opset.
    schemas = onnx.defs.get_schema(op_type, domain), onnx.defs.get_schema(op_type, opset, domain)
    return {
        name: _decode_attribute(entry.default_value)
        for schema in schemas
        for name, entry in schema.attributes.items()
        if entry.default_value.type != onnx.AttributeProto.UNDEFINED
    }


def _decode_attribute(attribute: onnx.AttributeProto) -> object:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


_get_signature = functools.cache(inspect.signature)


def _check_signature(
    node: onnx.NodeProto, function: Operator, attributes: Mapping[str, object]
) -> None:
    signature = _get_signature(function)
    signature.bind(*node.input, **attributes)
    annotations = {name: entry.annotation for name, entry in signature.parameters.items()}
    if node.op_type in ("GRU", "LSTM", "RNN"):
        annotations |= get_type_hints(RecurrentOptions)
    for name, annotation in annotations.items():
        if get_origin(annotation) is Literal and attributes[name] not in get_args(annotation):
            raise ValueError(f"{name}={attributes[name]!r} is not one of {get_args(annotation)}.")
    has_multiple_outputs = get_origin(signature.return_annotation) is tuple
    if node.op_type == "BatchNormalization":  # Before opset 14, outputs alone signal training.
        has_multiple_outputs = bool(attributes["training_mode"])
    if not has_multiple_outputs and (extra := list(filter(None, node.output[1:]))):
        raise ValueError(f"only the first output is supported. Export the model without {extra}.")


def _check_attribute_values(node: onnx.NodeProto, attributes: Mapping[str, object]) -> None:
    explicit = {attribute.name: attribute for attribute in node.attribute}
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" and any(
        explicit.get("pads", onnx.AttributeProto()).ints
    ):
        raise ValueError("auto_pad and pads exclude each other; keep one.")
    for name in explicit.get("activations", onnx.AttributeProto()).strings:
        if name.decode().lower() not in ACTIVATIONS:
            raise ValueError(f"the activation {name.decode()!r} is not one of {list(ACTIVATIONS)}.")
    if "num_outputs" in explicit and explicit["num_outputs"].i != len(node.output):
        raise ValueError(f"num_outputs is not the number of outputs, {len(node.output)}.")
