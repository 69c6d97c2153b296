"""Lowers each long elementwise expression to one `stablehlo.map` of a scalar function, for CUDA.

XLA's fusion pass takes time that is quadratic in the number of operations in a kernel, and for a
packed format that is most of the compile time. It treats a map as one operation, and emits the same
machine code for it. The rewrite happens during lowering, after all of JAX's transformations.
"""

from collections import Counter

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from optax_ext._utils.trees import Tree
from optax_ext._xla.recomputation import (
    DeferredValue,
    Recomputer,
    Scope,
    StoredValue,
    bind_equation,
)

_MIN_OPERATION_COUNT = 8  # XLA can fold a shorter expression into a matrix product.
_HAS_FMA = hasattr(lax, "fma")  # It is new in JAX 0.12.
# XLA emulates most operations on 16-bit floats, and a map would hide them from that pass.
_DTYPES = set(
    map(np.dtype, ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float32"])
)
_ELEMENTWISE = {
    *("abs", "add", "and", "bitcast_convert_type", "clamp", "convert_element_type", "div", "eq"),
    *("floor", "ge", "gt", "integer_pow", "is_finite", "le", "lt", "max", "min", "mul", "ne"),
    *("neg", "not", "or", "round", "rsqrt", "select_n", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "sign", "sqrt", "square", "sub", "xor"),
}


def _get_name(value: Tree) -> str | None:
    return value.equation.primitive.name if isinstance(value, DeferredValue) else None


class _Expression:
    """The elementwise operations of one shape that compute `root`, and the arrays they read."""

    def __init__(self, root: DeferredValue) -> None:
        self.aval: Tree = root.equation.outvars[0].aval
        self.operations: dict[DeferredValue, None] = {}
        self.inputs: dict[int, Tree] = {}
        self._use_counts = Counter[int]()
        self._visit_value(root)

    def _is_operation(self, value: Tree) -> bool:
        if (name := _get_name(value)) not in _ELEMENTWISE and name != "broadcast_in_dim":
            return False
        *inputs, output = (x.aval for x in (*value.equation.invars, *value.equation.outvars))
        ranks = (0,) if name == "broadcast_in_dim" else (0, output.ndim)
        return (
            output.shape == self.aval.shape
            and all(x.ndim in ranks and x.dtype in _DTYPES for x in inputs)
            and output.dtype in _DTYPES
        )

    def _visit_value(self, value: Tree) -> None:
        self._use_counts[id(value)] += 1
        if self._is_operation(value):
            if value not in self.operations:
                for operand in value.operands:
                    self._visit_value(operand)
                self.operations[value] = None
        elif isinstance(value, Array | DeferredValue | StoredValue) or np.ndim(value):
            self.inputs[id(value)] = value

    def evaluate_scalars(self, *inputs: Array) -> Array:
        """One element of the result. Products are contracted with sums, as XLA would not do."""
        scalars = dict(zip(self.inputs, inputs, strict=True))

        def get_operands(value: DeferredValue) -> list[Tree]:
            return [scalars.get(id(x), x) for x in value.operands]

        for value in self.operations:
            name, operands = _get_name(value), get_operands(value)
            products = [
                index
                for index, x in enumerate(value.operands)
                if _get_name(x) == "mul" and x in self.operations and self._use_counts[id(x)] == 1
            ]
            if name == "broadcast_in_dim":
                result = operands[0]
            elif _HAS_FMA and name in ("add", "sub") and products and operands[0].dtype.kind == "f":
                index = products[0]
                (a, b), c = get_operands(value.operands[index]), operands[1 - index]
                if name == "sub":
                    a, c = (-a, c) if index else (a, -c)
                result = lax.fma(a, b, c)
            else:
                params = {
                    key: None if "sharding" in key else x
                    for key, x in value.equation.params.items()
                }
                result = value.equation.primitive.bind(*operands, **params)
            scalars[id(value)] = result
        return result


def _lower_map(
    context: mlir.LoweringRuleContext, *operands: Tree, function: core.ClosedJaxpr, aval: Tree
) -> Tree:
    def make_type(shape: tuple[int, ...], element: Tree) -> ir.Type:
        return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(element.dtype))

    arrays = [
        stablehlo.broadcast_in_dim(make_type(aval.shape, element), x, list(range(x.type.rank)))
        for x, element in zip(operands, function.in_avals, strict=True)
    ]
    operation = stablehlo.MapOp(make_type(aval.shape, aval), arrays, list(range(aval.ndim)))
    block = operation.computation.blocks.append(*(make_type((), x) for x in function.in_avals))
    scalar_context = context.replace(avals_in=function.in_avals, avals_out=function.out_avals)
    with ir.InsertionPoint(block):
        results = mlir.lower_fun(core.jaxpr_as_fun(function))(scalar_context, *block.arguments)
        stablehlo.return_(list(results))
    return operation.results


_map_p = core.Primitive("optax_ext_map")
_map_p.def_abstract_eval(lambda *_, function, aval: aval)
mlir.register_lowering(_map_p, _lower_map)


class _MapScope(Scope):
    def compute_value(self, value: DeferredValue) -> Array:
        expression = _Expression(value)
        if len(expression.operations) < _MIN_OPERATION_COUNT or not expression.inputs:
            return super().compute_value(value)
        inputs = list(map(self.evaluate_value, expression.inputs.values()))
        scalars = (jax.ShapeDtypeStruct((), x.dtype) for x in inputs)
        function = jax.make_jaxpr(expression.evaluate_scalars)(*scalars)
        return _map_p.bind(*inputs, function=function, aval=expression.aval)


class _MapRewriter(Recomputer):
    min_size = 2
    inlined_calls = ("jit", "custom_jvp_call")

    def __init__(self) -> None:
        super().__init__()
        self._scope = _MapScope(lambda value: value.array)

    def get_scope(self) -> Scope:
        return self._scope

    def reduce_value(self, equation: core.JaxprEqn, operand: Tree) -> Array:
        return bind_equation(equation, [self._scope.evaluate_value(operand)])[0]


def rewrite_call(*arrays: Array, call_jaxpr: core.ClosedJaxpr) -> list[Array]:
    """Evaluates `call_jaxpr` with maps, which can be lowered but not transformed."""
    return _MapRewriter().run_function(core.jaxpr_as_fun(call_jaxpr), *arrays)


def _lower_call(context: mlir.LoweringRuleContext, *operands: Tree, call_jaxpr: Tree) -> Tree:
    module = context.module_context
    # An older partitioner gathers the operands of a map, and an exported program may meet one.
    is_one_device = getattr(module.axis_context, "num_devices", None) == 1
    supports_maps = is_one_device or jax.__version_info__ >= (0, 12, 1)
    if tuple(module.platforms) == ("cuda",) and supports_maps and not context.is_forward_compat():
        return mlir.lower_fun(rewrite_call)(context, *operands, call_jaxpr=call_jaxpr)
    return mlir.lower_fun(core.jaxpr_as_fun(call_jaxpr))(context, *operands)


call_p = core.Primitive("optax_ext_maps")
"""Calls its parameter `call_jaxpr`, with maps on CUDA."""
core.register_call_primitive_rules(call_p)
mlir.register_lowering(call_p, _lower_call)
