"""Converts an ONNX graph into an executable one, validating each node and its types.

The types are inferred one node at a time, so that the limits stop a graph whose tensors keep
doubling before the next node is processed. ONNX's whole-graph inference has no such limit.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from optax_ext.onnx._loading import limits, rewriting
from optax_ext.onnx._loading.nodes import (
    MALFORMED_MODEL_ERRORS,
    TRAINING_DOMAIN,
    bind_experimental_node,
    bind_node,
    check_schema,
    get_node_label,
    read_attributes,
)
from optax_ext.onnx._loading.scope import Scope
from optax_ext.onnx._loading.stored import get_constant_storage, iterate_local_tensors, read_tensors
from optax_ext.onnx._loading.supported import check_operators
from optax_ext.onnx._loading.types import (
    add_declared_rank,
    check_type,
    infer_experimental_output,
    infer_outputs,
    remove_axis_sizes,
)
from optax_ext.onnx._operators.experimental import EXPERIMENTAL
from optax_ext.onnx._operators.registry import BEFORE_OPSET_13, NATIVE_OPERATORS
from optax_ext.onnx._operators.tensors import Operator
from optax_ext.onnx._operators.training import OPTIMIZERS
from optax_ext.onnx._runtime import subgraphs
from optax_ext.onnx._runtime.graph import Graph, Node, compute_gradient, mark_control_dependencies
from optax_ext.onnx._runtime.integers import OVERFLOWING_OPERATORS

_INT64_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.UINT64)


def bind_model(model: onnx.ModelProto, stored: Mapping[str, np.ndarray]) -> Graph:
    """Returns the graph of a skeleton model. Its constants include the `stored` tensors."""
    scope = Scope.for_opsets({entry.domain: entry.version for entry in model.opset_import})
    for name, value in stored.items():
        scope.store_constant(name, value)
    binder = _Binder(sum(value.size for value in stored.values()))
    graph = binder.bind_graph(model.graph, scope, [value.type for value in model.graph.input])
    for name in graph.outputs:
        check_type(name, scope.types[name], static=False, sequence=False)
    return graph


class _Binder:
    """Binds the graphs of one model, which share the limits and the expanded functions."""

    def __init__(self, stored_elements: int) -> None:
        self._max_computed_elements = max(limits.MAX_COMPUTED_ELEMENTS, stored_elements)
        self._added_nodes = 0
        self._bodies: dict[tuple[bytes, bool], Graph] = {}

    def bind_graph(
        self,
        proto: onnx.GraphProto,
        scope: Scope,
        input_types: Sequence[onnx.TypeProto],
        *,
        static: bool = False,
    ) -> Graph:
        for value, tensor in zip(proto.input, input_types, strict=True):
            check_type(value.name, tensor, static=static, sequence=False)
            scope.define_tensor(value.name, tensor, static=static)
        for name, constant in read_tensors(iterate_local_tensors(proto)).items():
            scope.store_constant(name, constant)
        declared = {value.name: value.type for value in proto.value_info}
        nodes = []
        for entry in proto.node:
            if get_constant_storage(entry) is None:
                _check_defined(get_node_label(entry), entry.input, scope)
                nodes += [
                    self._bind_node(n, scope, declared) for n in self._upgrade_node(entry, scope)
                ]
        outputs = tuple(value.name for value in proto.output)
        if missing := [name for name in outputs if name not in scope.types]:
            raise ValueError(f"No node computes the model's outputs {missing}.")
        used = dict.fromkeys([*(name for node in nodes for name in node.inputs), *outputs])
        graph = Graph(
            [node for node in nodes if node.op_type != "Constant"],
            scope.constants.maps[0],
            tuple(value.name for value in proto.input),
            outputs,
            tuple(name for name in used if name and name not in scope.types.maps[0]),
        )
        return mark_control_dependencies(graph)

    @staticmethod
    def _upgrade_node(proto: onnx.NodeProto, scope: Scope) -> list[onnx.NodeProto]:
        try:
            return scope.upgrade(proto, scope.types)
        except MALFORMED_MODEL_ERRORS as error:
            raise ValueError(f"{get_node_label(proto)}: {error}") from error

    def _bind_node(
        self, proto: onnx.NodeProto, scope: Scope, declared: Mapping[str, onnx.TypeProto]
    ) -> Node:
        label = get_node_label(proto)
        if repeated := [name for name in proto.output if name and name in scope.types.maps[0]]:
            raise ValueError(f"{label} computes {repeated} a second time.")
        function = self._get_native_function(proto, scope)
        node = None if function is None else bind_node(proto, function, scope.opsets)
        try:
            if proto.op_type in EXPERIMENTAL:
                node = bind_experimental_node(proto)
                types = [infer_experimental_output(proto, scope.types)]
            elif node is None:
                node, types = self._bind_composite(proto, scope)
            else:
                types = infer_outputs(
                    proto, scope.types, scope.constants, scope.opsets, scope.conditional
                )
            if node.op_type == "Constant":
                scope.store_constant(node.outputs[0], np.asarray(node.function(**node.attributes)))
                return node
            if node.op_type == "Dropout":
                _check_dropout_mode(node, scope.constants)
            self._define_outputs(node, types, scope, declared)
        except MALFORMED_MODEL_ERRORS as error:
            raise ValueError(f"{label}: {error}") from error
        return node._replace(needs_int64=_needs_int64(node, scope))

    def _define_outputs(
        self,
        node: Node,
        types: Sequence[onnx.TypeProto],
        scope: Scope,
        declared: Mapping[str, onnx.TypeProto],
    ) -> None:
        static = node.op_type in ("Shape", "Size") or all(scope.static[x] for x in node.inputs if x)
        for name, tensor in zip(node.outputs, types, strict=True):
            if not name:
                continue
            if static and (size := limits.get_known_size(tensor)) > self._max_computed_elements:
                raise ValueError(
                    f"{name!r} would have {size} elements computed from constants and shapes "
                    f"alone; the limit is {self._max_computed_elements}."
                )
            scope.define_tensor(name, add_declared_rank(declared.get(name), tensor), static=static)

    @staticmethod
    def _get_native_function(proto: onnx.NodeProto, scope: Scope) -> Operator | None:
        if proto.domain == TRAINING_DOMAIN:
            return OPTIMIZERS.get(proto.op_type)
        if scope.opsets[""] < 13 and proto.op_type in BEFORE_OPSET_13:
            return BEFORE_OPSET_13[proto.op_type]
        return NATIVE_OPERATORS.get(proto.op_type)

    def _bind_composite(
        self, proto: onnx.NodeProto, scope: Scope
    ) -> tuple[Node, list[onnx.TypeProto]]:
        """Binds a node that runs other nodes, and returns the types of its outputs with it."""
        node = Node(
            get_node_label(proto),
            proto.op_type,
            subgraphs.call_graph,
            (*proto.input,),
            (*proto.output,),
            {},
        )
        graphs = {attribute.name: attribute.g for attribute in proto.attribute}
        match proto.op_type:
            case "If":
                return self._bind_branches(node, graphs, scope)
            case "Loop":
                return self._bind_loop(node, graphs["body"], scope)
        check_schema(proto, scope.opsets)
        attributes = read_attributes(proto, scope.opsets[proto.domain])
        if proto.op_type == "Gradient":
            node = node._replace(function=compute_gradient, attributes=attributes)
            _check_gradient(node, scope)
            # ONNX infers nothing for a derivative, which has the type of its variable.
            return node, [scope.types[name] for name in node.inputs[: len(node.outputs)]]
        types = infer_outputs(proto, scope.types, scope.constants, scope.opsets, scope.conditional)
        body = self._bind_function_body(proto, scope)
        present = [(name, t) for name, t in zip(node.outputs, types, strict=True) if name]
        return node._replace(
            function=subgraphs.call_expanded_function,
            outputs=tuple(name for name, _ in present),
            attributes=attributes | {"body": body},
        ), [tensor for _, tensor in present]

    def _bind_function_body(self, proto: onnx.NodeProto, scope: Scope) -> Graph:
        """Expands a node. Those that differ only in their names and sizes share one body."""
        types = [remove_axis_sizes(scope.types.get(name, onnx.TypeProto())) for name in proto.input]
        opset = max(scope.opsets[""], rewriting.MIN_FUNCTION_OPSET)
        call = rewriting.isolate_node(proto, types, opset)
        static = all(scope.static[name] for name in proto.input if name)
        if (key := (call.SerializeToString(), static)) not in self._bodies:
            model = rewriting.expand_function(call)
            check_operators(model)
            self._added_nodes += len(model.graph.node)
            limits.check_added_nodes(self._added_nodes)
            inner = Scope.for_opsets({"": opset})
            input_types = [value.type for value in model.graph.input]
            self._bodies[key] = self.bind_graph(model.graph, inner, input_types, static=static)
        return self._bodies[key]

    def _bind_subgraph(
        self, proto: onnx.GraphProto, scope: Scope, input_types: Sequence[onnx.TypeProto]
    ) -> tuple[Graph, list[onnx.TypeProto]]:
        inner = scope.create_child()
        graph = self.bind_graph(proto, inner, input_types)
        for name in graph.outputs:
            check_type(name, inner.types[name], static=True, sequence=False)
        elements = [inner.types[name].tensor_type.elem_type for name in graph.outputs]
        return graph, [helper.make_tensor_type_proto(element, None) for element in elements]

    def _bind_branches(
        self, node: Node, graphs: Mapping[str, onnx.GraphProto], scope: Scope
    ) -> tuple[Node, list[onnx.TypeProto]]:
        then_graph, types = self._bind_subgraph(graphs["then_branch"], scope, [])
        else_graph, else_types = self._bind_subgraph(graphs["else_branch"], scope, [])
        if types != else_types or len(node.inputs) != 1:
            raise ValueError("it needs one condition, and branches with outputs of equal types.")
        return node._replace(
            function=subgraphs.run_if,
            inputs=(*node.inputs, *then_graph.captured, *else_graph.captured),
            attributes={"then_branch": then_graph, "else_branch": else_graph},
        ), types

    def _bind_loop(
        self, node: Node, proto: onnx.GraphProto, scope: Scope
    ) -> tuple[Node, list[onnx.TypeProto]]:
        counter, condition = (rewriting.get_tensor_type(np.asarray(x)) for x in (np.int64(0), True))
        carried = [scope.types[name] for name in node.inputs[2:]]
        body, types = self._bind_subgraph(proto, scope, [counter, condition, *carried])
        return node._replace(
            function=subgraphs.run_loop,
            inputs=(*(*node.inputs, "")[: len(body.inputs)], *body.captured),
            attributes={"body": body},
        ), types[1:]


def _needs_int64(node: Node, scope: Scope) -> bool:
    if node.op_type not in OVERFLOWING_OPERATORS:
        return False
    source, result = (scope.types[x[0]].tensor_type.elem_type for x in (node.inputs, node.outputs))
    if node.op_type == "Cast":  # A cast between integers cannot increase the value.
        return result in _INT64_TYPES and not _is_integer(source)
    if node.op_type == "CastLike":  # Its integer operand is a value, not an index.
        return result in _INT64_TYPES or (source in _INT64_TYPES and not _is_integer(result))
    return result in _INT64_TYPES


def _is_integer(element: int) -> bool:
    return helper.tensor_dtype_to_np_dtype(element).kind in "biu"


def _check_defined(label: str, names: Sequence[str], scope: Scope) -> None:
    if missing := [name for name in names if name and name not in scope.types]:
        raise ValueError(f"{label} needs {missing}, which no earlier node computes.")


def _check_gradient(node: Node, scope: Scope) -> None:
    xs, zs = node.attributes["xs"], node.attributes.get("zs", ())
    if len(node.inputs) != len(xs) + len(zs) or len(node.outputs) > len(xs):
        raise ValueError(
            f"it needs an input for each of xs={xs} and zs={zs}, and an output for each of xs; "
            f"it has {len(node.inputs)} inputs and {len(node.outputs)} outputs."
        )
    _check_defined("it", [*xs, *zs, node.attributes["y"]], scope)


def _check_dropout_mode(node: Node, constants: Mapping[str, np.ndarray]) -> None:
    if any(training and constants.get(training, True) for training in node.inputs[2:]):
        raise ValueError(
            "it may run in training mode, and apply takes no random key. Export the model in "
            "inference mode."
        )
