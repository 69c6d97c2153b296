"""Writes a JAX function into an ONNX graph, by translating its jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from optax_ext import _xla
from optax_ext.onnx._export.builder import GraphBuilder
from optax_ext.onnx._export.primitives import PROMOTED_DTYPES, emit_primitive, emit_selection
from optax_ext.onnx._export.rewrites import INTEGER_REWRITES, REWRITES

# The dtypes that export. ONNX Runtime has no general arithmetic for 16-bit floats on a CPU.
DTYPES = (*map(np.dtype, ("float32", "float64", "int32", "int64", "bool")), *PROMOTED_DTYPES)

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALL_PRIMITIVES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "remat2": "jaxpr",
}
# The primitives that instruct the compiler and return their operands.
_IDENTITY_PRIMITIVES = {
    "copy", "device_put", "optimization_barrier", "name", "reshard", "sharding_constraint", "stage",
    "stop_gradient",
}  # fmt: skip


def translate_function(
    graph: GraphBuilder, function: Callable[..., Any], types: Sequence[Any], inputs: Sequence[str]
) -> list[str]:
    """Adds `function(*types)` to `graph`. `inputs` and the result name the leaves, in order."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        with _xla.use_backend(_xla.REFERENCE):  # ONNX has no use for XLA's work-arounds.
            jaxpr = jax.make_jaxpr(function)(*types)
        return _translate_jaxpr(graph, jaxpr, inputs)


def _translate_jaxpr(graph: GraphBuilder, closed: ClosedJaxpr, inputs: Sequence[str]) -> list[str]:
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    names = dict(zip(jaxpr.invars, inputs, strict=True))
    constants: dict[Any, Any] = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def get_name(atom: Any) -> str:
        literal = isinstance(atom, Literal)
        if literal or atom in constants:
            return graph.add_constant(atom.val if literal else constants[atom], atom.aval.dtype)
        return names[atom]

    for eqn in jaxpr.eqns:
        for atom in (*eqn.invars, *eqn.outvars):
            if (dtype := getattr(atom.aval, "dtype", None)) not in DTYPES:
                raise _make_unsupported_error(eqn, f" on {dtype}")
        try:
            outputs = _translate_equation(graph, eqn, [get_name(atom) for atom in eqn.invars])
        except NotImplementedError:
            raise _make_unsupported_error(eqn) from None
        names.update(zip(eqn.outvars, outputs, strict=True))
    return [get_name(atom) for atom in jaxpr.outvars]


def _translate_equation(graph: GraphBuilder, eqn: JaxprEqn, inputs: list[str]) -> list[str]:
    name, params = eqn.primitive.name, eqn.params
    types: list[Any] = [atom.aval for atom in eqn.invars]
    results: list[Any] = [atom.aval for atom in eqn.outvars]
    if name in _CALL_PRIMITIVES:
        body = params[_CALL_PRIMITIVES[name]]
        closed = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
        return _translate_jaxpr(graph, closed, inputs)
    if name == "cond":  # The branches have no effects, so running them all changes nothing.
        branches = [_translate_jaxpr(graph, branch, inputs[1:]) for branch in params["branches"]]
        return [
            emit_selection(graph, inputs[0], cases, result.dtype)
            for result, *cases in zip(results, *branches, strict=True)
        ]
    if name in _IDENTITY_PRIMITIVES:
        return inputs
    is_one = name == "div" and isinstance(eqn.invars[0], Literal) and eqn.invars[0].val == 1
    if is_one and results[0].dtype.kind == "f":
        # ONNX Runtime fuses `y * (1 / x)` into an invalid graph if `y` is also an output.
        return [graph.add_node("Reciprocal", inputs[1])]
    rewrite = REWRITES.get(name)
    if name in INTEGER_REWRITES and types[0].dtype.kind != "f":
        rewrite = INTEGER_REWRITES[name]
    if rewrite is not None:
        return translate_function(graph, lambda *xs: rewrite(*xs, **params), types, inputs)
    if len(results) != 1:
        raise NotImplementedError
    return [emit_primitive(graph, eqn, inputs)]


def _make_unsupported_error(eqn: JaxprEqn, detail: str = "") -> ValueError:
    return ValueError(
        f"Cannot export JAX's {eqn.primitive.name!r}{detail} to ONNX. Remove the transformation "
        "that uses it: random keys, loops, callbacks, sorting and 16-bit floats do not export."
    )
