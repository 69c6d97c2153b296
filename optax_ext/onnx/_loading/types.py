"""The dtypes and shapes of tensors, as far as they are known at load."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from optax_ext.onnx._loading import limits
from optax_ext.onnx._loading.rewriting import get_small_tensors
from optax_ext.onnx._runtime.arguments import check_float64_enabled

_SUPPORTED_ELEMENT_TYPES = frozenset({
    TensorProto.BOOL, TensorProto.BFLOAT16, TensorProto.FLOAT16, TensorProto.FLOAT,
    TensorProto.DOUBLE, TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64,
    TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64,
})  # fmt: skip
# The input of each of these is a shape, whose length becomes the rank of the output.
_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}


def check_type(name: str, tensor: onnx.TypeProto, *, static: bool, sequence: bool = True) -> None:
    """Validates a type. `static` allows NumPy's float64, and `sequence` allows a sequence."""
    if sequence and tensor.HasField("sequence_type"):
        tensor = tensor.sequence_type.elem_type
    if not (element := tensor.tensor_type.elem_type):
        raise ValueError(f"{name!r} is not a tensor of a known type; only tensors are supported.")
    if element not in _SUPPORTED_ELEMENT_TYPES:
        raise ValueError(
            f"Tensor {name!r} holds {TensorProto.DataType.Name(element)} values; only numbers "
            "are supported: booleans, integers of 8 bits or more, and floats of 16 or more."
        )
    limits.check_rank(name, len(tensor.tensor_type.shape.dim))
    if not static:
        check_float64_enabled(name, helper.tensor_dtype_to_np_dtype(element))


def remove_axis_names(tensor: onnx.TypeProto) -> onnx.TypeProto:
    """Drops the names of axes, since a long one would be copied into every later tensor."""
    if not tensor.tensor_type.HasField("shape"):
        return tensor
    dims = [d.dim_value if d.dim_value > 0 else None for d in tensor.tensor_type.shape.dim]
    return helper.make_tensor_type_proto(tensor.tensor_type.elem_type, dims)


def remove_axis_sizes(tensor: onnx.TypeProto) -> onnx.TypeProto:
    """Returns `tensor` with its dtype and rank only."""
    if not tensor.tensor_type.HasField("shape"):
        return tensor
    rank = len(tensor.tensor_type.shape.dim)
    return helper.make_tensor_type_proto(tensor.tensor_type.elem_type, [None] * rank)


def add_declared_rank(declared: onnx.TypeProto | None, inferred: onnx.TypeProto) -> onnx.TypeProto:
    """Adds a rank that only the exporter knew, since some definitions of functions need it."""
    element, has_shape = inferred.tensor_type.elem_type, inferred.tensor_type.HasField("shape")
    if has_shape or not element or declared is None or not declared.tensor_type.HasField("shape"):
        return inferred
    return helper.make_tensor_type_proto(element, [None] * len(declared.tensor_type.shape.dim))


def infer_outputs(
    node: onnx.NodeProto,
    types: Mapping[str, onnx.TypeProto],
    constants: Mapping[str, np.ndarray],
    opsets: Mapping[str, int],
    ignore_sizes: bool,
) -> list[onnx.TypeProto]:
    """Returns the type of each output. Raises if the inputs do not match the operator's schema."""
    inputs = {name: types[name] for name in node.input if name}
    if node.op_type in _SHAPE_INPUT:
        limits.check_rank(
            node.output[0], limits.get_known_size(inputs[node.input[_SHAPE_INPUT[node.op_type]]])
        )
    if ignore_sizes:
        inputs = {
            name: t if name in constants else remove_axis_sizes(t) for name, t in inputs.items()
        }
    # ONNX allows a Pad's axes to be int32, and then fails to read them.
    readable = node.input[:3] if node.op_type == "Pad" else node.input
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain),
        node,
        inputs,
        get_small_tensors(readable, constants),
        opset_imports=[helper.make_opsetid(node.domain, opsets[node.domain])],
    )
    return [inferred.get(name, onnx.TypeProto()) for name in node.output]


def infer_experimental_output(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]
) -> onnx.TypeProto:
    """Returns the output type of an experimental operator, which keeps its input's float dtype."""
    tensor = types[node.input[0]]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.tensor_type.elem_type)
    if dtype.kind in "biu":
        raise ValueError(f"its input must be a float tensor, not {dtype}.")
    return remove_axis_sizes(tensor) if node.op_type == "Crop" else tensor
