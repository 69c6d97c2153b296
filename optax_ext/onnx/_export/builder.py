"""Collects the nodes of an ONNX graph under unique names."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from jax.typing import DTypeLike
from onnx import helper, numpy_helper


def get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """Each method appends to `nodes` and returns an output name that is not in `reserved_names`."""

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._reserved_names = set(reserved_names)
        self._counter = itertools.count()
        self._constants: dict[bytes, str] = {}

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        names = (f"{op_type}_{index}" for index in self._counter)
        output = next(name for name in names if name not in self._reserved_names)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        tensor = numpy_helper.from_array(np.asarray(value, dtype))
        key = tensor.SerializeToString()
        if key not in self._constants:
            self._constants[key] = self.add_node("Constant", value=tensor)
        return self._constants[key]

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", x, to=get_element_type(dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        # The attribute needs opset 14, so it is omitted where possible.
        return self.add_node(
            "Reshape", x, self.add_constant(shape), allowzero=1 if 0 in shape else None
        )

    def add_alias(self, x: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [x], [name]))
