"""Emitters, which write one JAX primitive each as standard ONNX operators.

Elementwise arithmetic is valid in every opset from 11 on, so `decompose` can write it into any
model that loads. Bit operations and operations on shapes need opset 18.
"""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from optax_ext.onnx._export.builder import GraphBuilder

Emitter = Callable[..., str]

DIRECT_OPERATORS = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "ceil": "Ceil", "cos": "Cos",
    "eq": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor", "gt": "Greater", "log": "Log",
    "lt": "Less", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "sign": "Sign",
    "sin": "Sin", "sqrt": "Sqrt", "sub": "Sub", "tanh": "Tanh", "acos": "Acos", "acosh": "Acosh",
    "asin": "Asin", "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh", "cosh": "Cosh",
    "sinh": "Sinh", "tan": "Tan", "and": "BitwiseAnd", "not": "BitwiseNot", "or": "BitwiseOr",
    "xor": "BitwiseXor",
}  # fmt: skip
BOOLEAN_OPERATORS = {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}
# ONNX Runtime lacks many kernels for these dtypes, so their values are computed as int64.
PROMOTED_DTYPES = tuple(map(np.dtype, ("int8", "int16", "uint8", "uint16", "uint32")))


def _get_output_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _get_operand_type(eqn: JaxprEqn, index: int = 0) -> Any:
    return eqn.invars[index].aval


def emit_selection(graph: GraphBuilder, index: str, cases: list[str], dtype: np.dtype) -> str:
    if dtype in (np.bool_, *PROMOTED_DTYPES):  # ONNX Runtime has no Where for these.
        promoted = [graph.cast(case, np.int64) for case in cases]
        return graph.cast(emit_selection(graph, index, promoted, np.dtype(np.int64)), dtype)
    selected = cases[0]
    for case_index, case in enumerate(cases[1:], start=1):
        is_case = graph.add_node(
            "Equal", graph.cast(index, np.int64), graph.add_constant(case_index)
        )
        selected = graph.add_node("Where", is_case, case, selected)
    return selected


def _emit_select_n(graph: GraphBuilder, eqn: JaxprEqn, index: str, *cases: str) -> str:
    if _get_operand_type(eqn).dtype == np.bool_ and _get_output_type(eqn).dtype != np.bool_:
        return graph.add_node("Where", index, cases[-1], cases[0])
    return emit_selection(graph, index, list(cases), _get_output_type(eqn).dtype)


def emit_primitive(graph: GraphBuilder, eqn: JaxprEqn, inputs: list[str]) -> str:
    """Writes an equation that has one output. Raises `NotImplementedError` if it has no emitter."""
    name, dtypes = eqn.primitive.name, [_get_operand_type(eqn, i).dtype for i in range(len(inputs))]
    is_boolean = set(dtypes) == {np.dtype(np.bool_)}
    if name == "convert_element_type":
        return _emit_conversion(graph, eqn, *inputs)
    if name in BOOLEAN_OPERATORS and is_boolean:
        return graph.add_node(BOOLEAN_OPERATORS[name], *inputs)
    operands = [
        graph.cast(x, np.int64) if is_boolean or dtype in PROMOTED_DTYPES else x
        for x, dtype in zip(inputs, dtypes, strict=True)
    ]
    if name in DIRECT_OPERATORS:
        output = graph.add_node(DIRECT_OPERATORS[name], *operands)
    elif name in EMITTERS:
        output = EMITTERS[name](graph, eqn, *operands)
    else:
        raise NotImplementedError
    # A cast to a smaller integer dtype discards the high bits, so overflow wraps as in JAX.
    return output if operands == inputs else graph.cast(output, _get_output_type(eqn).dtype)


def _emit_conversion(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    source, target = _get_operand_type(eqn).dtype, _get_output_type(eqn).dtype
    if source.kind != "f" or target.kind not in "iu":
        return x if source == target else graph.cast(x, target)
    # XLA saturates a float that is out of range and converts NaN to 0. ONNX defines neither.
    limits = np.iinfo(target)
    is_above_min = graph.add_node("Greater", x, graph.add_constant(limits.min, source))
    is_below_max = graph.add_node("Less", x, graph.add_constant(limits.max, source))
    y = graph.add_node(
        "Where", is_below_max, graph.cast(x, np.int64), graph.add_constant(limits.max)
    )
    y = graph.add_node("Where", is_above_min, y, graph.add_constant(limits.min))
    return graph.cast(
        graph.add_node("Where", graph.add_node("IsNaN", x), graph.add_constant(0), y), target
    )


def _emit_power(graph: GraphBuilder, eqn: JaxprEqn, base: str, exponent: str) -> str:
    return graph.add_node("Pow", base, graph.cast(exponent, _get_output_type(eqn).dtype))


def _emit_division(graph: GraphBuilder, eqn: JaxprEqn, a: str, b: str) -> str:
    dtype, is_quotient = _get_output_type(eqn).dtype, eqn.primitive.name == "div"
    if dtype.kind == "f":
        return graph.add_node("Div", a, b) if is_quotient else graph.add_node("Mod", a, b, fmod=1)
    # ONNX Runtime fails on an integer divisor of 0, where XLA gives a quotient of -1.
    a, b = graph.cast(a, np.int64), graph.cast(b, np.int64)
    is_zero = graph.add_node("Equal", b, graph.add_constant(0))
    quotient = graph.add_node("Div", a, graph.add_node("Where", is_zero, graph.add_constant(1), b))
    quotient = graph.add_node("Where", is_zero, graph.add_constant(-1), quotient)
    y = quotient if is_quotient else graph.add_node("Sub", a, graph.add_node("Mul", quotient, b))
    return graph.cast(y, dtype)


def _emit_fma(graph: GraphBuilder, eqn: JaxprEqn, *operands: str) -> str:
    if _get_output_type(eqn).dtype != np.float32:
        raise NotImplementedError
    a, b, c = (graph.cast(x, np.float64) for x in operands)  # The product is exact in float64.
    return graph.cast(graph.add_node("Add", graph.add_node("Mul", a, b), c), np.float32)


def _emit_round(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    nearest_even = graph.add_node("Round", x)
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even
    half = graph.add_constant(0.5, _get_output_type(eqn).dtype)
    is_tie = graph.add_node(
        "Equal", graph.add_node("Abs", graph.add_node("Sub", x, nearest_even)), half
    )
    away_from_zero = graph.add_node(
        "Add", x, graph.add_node("Mul", graph.add_node("Sign", x), half)
    )
    return graph.add_node("Where", is_tie, away_from_zero, nearest_even)


def _emit_shift(graph: GraphBuilder, eqn: JaxprEqn, *operands: str) -> str:
    """BitShift takes unsigned integers, and is undefined for a shift of the full width or more."""
    dtype = _get_output_type(eqn).dtype
    width, direction = 8 * dtype.itemsize, "LEFT" if "left" in eqn.primitive.name else "RIGHT"
    x, shift = (graph.cast(graph.cast(x, f"uint{width}"), np.uint64) for x in operands)
    y = graph.cast(graph.add_node("BitShift", x, shift, direction=direction), np.int64)
    high_bits = graph.add_node(
        "BitwiseAnd", graph.cast(shift, np.int64), graph.add_constant(-width)
    )
    is_in_range = graph.add_node("Equal", high_bits, graph.add_constant(0))
    return graph.cast(graph.add_node("Where", is_in_range, y, graph.add_constant(0)), dtype)


def _emit_mulhi(graph: GraphBuilder, eqn: JaxprEqn, *operands: str) -> str:
    dtype = _get_output_type(eqn).dtype
    if dtype == np.int64:
        raise NotImplementedError
    product = graph.cast(
        graph.add_node("Mul", *(graph.cast(x, np.int64) for x in operands)), np.uint64
    )
    width = graph.add_constant(8 * dtype.itemsize, np.uint64)
    return graph.cast(graph.add_node("BitShift", product, width, direction="RIGHT"), dtype)


def _emit_iota(graph: GraphBuilder, eqn: JaxprEqn) -> str:
    shape, axis = _get_output_type(eqn).shape, eqn.params["dimension"]
    indices = graph.add_node("Range", *map(graph.add_constant, (0, shape[axis], 1)))
    indices = graph.reshape(indices, [size if i == axis else 1 for i, size in enumerate(shape)])
    return graph.cast(
        graph.add_node("Expand", indices, graph.add_constant(shape)), _get_output_type(eqn).dtype
    )


def _emit_reverse(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    for axis in eqn.params["dimensions"]:
        arguments = [-1], [np.iinfo(np.int64).min], [axis], [-1]
        x = graph.add_node("Slice", x, *map(graph.add_constant, arguments))
    return x


def _emit_tile(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    return graph.add_node("Tile", x, graph.add_constant(eqn.params["reps"]))


def _emit_dynamic_slice(graph: GraphBuilder, eqn: JaxprEqn, x: str, *starts: str) -> str:
    for axis, (start, size) in enumerate(zip(starts, _get_output_type(eqn).shape, strict=True)):
        bounds = (
            graph.add_constant(0),
            graph.add_constant(_get_operand_type(eqn).shape[axis] - size),
        )
        start = graph.reshape(graph.add_node("Clip", graph.cast(start, np.int64), *bounds), [1])
        end = graph.add_node("Add", start, graph.add_constant(size))
        x = graph.add_node("Slice", x, start, end, graph.add_constant([axis]))
    return x


def _emit_reshape(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"]:
        x = graph.add_node("Transpose", x, perm=eqn.params["dimensions"])
    return graph.reshape(x, _get_output_type(eqn).shape)


def _emit_transpose(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    return graph.add_node("Transpose", x, perm=eqn.params["permutation"])


def _emit_broadcast(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    shape = _get_output_type(eqn).shape
    if sizes := dict(
        zip(eqn.params["broadcast_dimensions"], _get_operand_type(eqn).shape, strict=True)
    ):
        x = graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return graph.add_node("Expand", x, graph.add_constant(shape)) if shape else x


def _emit_concatenate(graph: GraphBuilder, eqn: JaxprEqn, *parts: str) -> str:
    return graph.add_node("Concat", *parts, axis=eqn.params["dimension"])


def _emit_stack(graph: GraphBuilder, eqn: JaxprEqn, *parts: str) -> str:
    axis = eqn.params["axis"]
    expanded = [graph.add_node("Unsqueeze", part, graph.add_constant([axis])) for part in parts]
    return graph.add_node("Concat", *expanded, axis=axis)


def _emit_slice(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
    starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
    steps = eqn.params["strides"] or [1] * len(starts)
    return graph.add_node(
        "Slice", x, *map(graph.add_constant, (starts, ends, range(len(starts)), steps))
    )


def _make_reduction_emitter(op_type: str) -> Emitter:
    def reduce_axes(graph: GraphBuilder, eqn: JaxprEqn, x: str) -> str:
        axes = eqn.params["axes"]
        return graph.add_node(op_type, x, graph.add_constant(axes), keepdims=0) if axes else x

    return reduce_axes


def _emit_dot_general(graph: GraphBuilder, eqn: JaxprEqn, *operands: str) -> str:
    dtype = _get_output_type(eqn).dtype
    compute_dtype = np.int64 if dtype in (np.bool_, *PROMOTED_DTYPES) else dtype
    a, b = (graph.cast(operand, compute_dtype) for operand in operands)
    if not (_get_operand_type(eqn, 0).ndim and _get_operand_type(eqn, 1).ndim):
        return graph.add_node("Mul", a, b)
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in _get_operand_type(eqn, side).shape] for side in (0, 1))
    contracted, batched = eqn.params["dimension_numbers"]
    for i, j in (*zip(*contracted, strict=True), *zip(*batched, strict=True)):
        right[j] = left[i]
    result = [left[i] for i in batched[0]] + [
        x for x in left + right if (x in left) != (x in right)
    ]
    return graph.add_node("Einsum", a, b, equation="".join([*left, ",", *right, "->", *result]))


EMITTERS: dict[str, Emitter] = {
    "broadcast_in_dim": _emit_broadcast,
    "concatenate": _emit_concatenate,
    "div": _emit_division,
    "dot_general": _emit_dot_general,
    "dynamic_slice": _emit_dynamic_slice,
    "fma": _emit_fma,
    "iota": _emit_iota,
    "mulhi": _emit_mulhi,
    "pow": _emit_power,
    "reduce_max": _make_reduction_emitter("ReduceMax"),
    "reduce_min": _make_reduction_emitter("ReduceMin"),
    "reduce_prod": _make_reduction_emitter("ReduceProd"),
    "reduce_sum": _make_reduction_emitter("ReduceSum"),
    "rem": _emit_division,
    "reshape": _emit_reshape,
    "rev": _emit_reverse,
    "round": _emit_round,
    "select_n": _emit_select_n,
    "shift_left": _emit_shift,
    "shift_right_logical": _emit_shift,
    "slice": _emit_slice,
    "squeeze": _emit_reshape,
    "stack": _emit_stack,
    "tile": _emit_tile,
    "transpose": _emit_transpose,
}
