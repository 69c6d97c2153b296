"""The symbol table of a graph: the types and constant values of the tensors in scope."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from optax_ext.onnx._loading import rewriting
from optax_ext.onnx._loading.types import (
    check_type,
    remove_axis_names,
)


@dataclass
class Scope:
    """A branch or a loop body has a child scope, which inherits the enclosing scopes."""

    upgrade: rewriting.OpsetConverter
    # The opsets of the nodes after `upgrade`.
    opsets: Mapping[str, int]
    types: ChainMap[str, onnx.TypeProto] = field(default_factory=ChainMap)
    constants: ChainMap[str, np.ndarray] = field(default_factory=ChainMap)
    # Whether a tensor is computed from constants and shapes alone.
    static: MutableMapping[str, bool] = field(default_factory=dict)
    # A branch may be invalid for the input sizes at which it is not taken.
    conditional: bool = False

    @classmethod
    def for_opsets(cls, opsets: dict[str, int]) -> "Scope":
        model_opset = opsets.get("", rewriting.MIN_NATIVE_OPSET)
        return cls(
            rewriting.OpsetConverter(model_opset),
            opsets | {"": max(model_opset, rewriting.MIN_NATIVE_OPSET)},
        )

    def define_tensor(self, name: str, tensor: onnx.TypeProto, *, static: bool) -> None:
        check_type(name, tensor, static=static)
        self.types[name], self.static[name] = remove_axis_names(tensor), static

    def store_constant(self, name: str, value: np.ndarray) -> None:
        self.define_tensor(name, rewriting.get_tensor_type(value), static=True)
        self.constants[name] = value

    def create_child(self) -> "Scope":
        static = ChainMap({}, self.static)
        types, constants = self.types.new_child(), self.constants.new_child()
        return Scope(self.upgrade, self.opsets, types, constants, static, conditional=True)
