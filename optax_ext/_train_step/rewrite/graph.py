"""A jaxpr as one flat list of operations.

All code that depends on the layout of a jaxpr, or on the parameters of `scan`, is in this file.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.core import AbstractValue, ShapedArray
from jax.extend import core, source_info_util

from optax_ext._xla.recomputation import bind_equation

type ArrayFunction = Callable[..., list[jax.Array]]

# Calls whose other parameters have no effect once the step has been differentiated.
_CALLS_WITH_PARAMETERS = {
    core.primitives.jit_p,
    core.primitives.custom_jvp_call_p,
    core.primitives.custom_vjp_call_p,
}


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a graph. Inputs and constants have no `producer`."""

    aval: ShapedArray
    producer: "Node | None" = dataclasses.field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.aval.dtype.itemsize


class Node:
    """One operation. Unlike a jaxpr's equation, it belongs to a single call of its function."""

    def __init__(self, equation: core.JaxprEqn, inputs: list[Value]) -> None:
        self.equation, self.inputs = equation, inputs
        self.outputs = [Value(cast(ShapedArray, x.aval), self) for x in equation.outvars]
        self.name: str = equation.primitive.name
        self.params: Mapping[str, Any] = equation.params
        self.has_effects = bool(equation.effects)

    @functools.cached_property
    def contains_scan(self) -> bool:
        """Whether a `scan` is nested in a jaxpr of this operation."""
        return _contains_scan(self.equation)

    def bind_primitive(self, operands: Sequence[jax.Array], **overrides: object) -> list[jax.Array]:
        """Applies the operation to `operands`, with `overrides` replacing some parameters."""
        source = self.equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names):
            return bind_equation(self.equation, operands, **overrides)


class Scan:
    """The operands and results of a `scan` node, under the names that `lax.scan` uses."""

    def __init__(self, node: Node) -> None:
        if "ft_in" in node.params:  # JAX 0.12 describes the three groups of operands as trees.
            const_count, carry_count, _ = map(len, node.params["ft_in"].unpack())
        else:
            const_count, carry_count = node.params["num_consts"], node.params["num_carry"]
        self.node = node
        self.consts = node.inputs[:const_count]
        self.init = node.inputs[const_count : const_count + carry_count]
        self.xs = node.inputs[const_count + carry_count :]
        self.carry = node.outputs[:carry_count]
        self.ys = node.outputs[carry_count:]
        self.length: int = node.params["length"]
        self.body: core.ClosedJaxpr = node.params["jaxpr"]

    def run_body(self, *operands: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        """Maps the constants, the carry and a slice of each of `xs` to the carry and `ys`."""
        results = core.jaxpr_as_fun(self.body)(*operands)
        return results[: len(self.carry)], results[len(self.carry) :]

    def run_loop(self, body: Callable[..., Any], init: Any, xs: Any) -> tuple[Any, Any]:
        """Calls `lax.scan` with this scan's length, direction and unrolling."""
        options = {name: self.node.params[name] for name in ("length", "reverse", "unroll")}
        return lax.scan(body, init, xs, **options)


class Graph:
    """A jaxpr with its nested calls inlined.

    Args:
        jaxpr: The traced function.
        arrays: Its arguments, if they are available.
        get_replacement: Returns a function to inline instead of a node, or `None`.

    Attributes:
        known: The array of each constant, and of each input in `arrays`.
        live: The values that are still needed after `remove_dead_nodes`.
    """

    def __init__(
        self,
        jaxpr: core.ClosedJaxpr,
        arrays: Sequence[jax.Array] = (),
        get_replacement: Callable[[Node], ArrayFunction | None] = lambda _: None,
    ) -> None:
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.nodes: list[Node] = []
        self.live: set[Value] = set()
        self.known: dict[Value, jax.Array] = dict(zip(self.inputs, arrays, strict=False))
        self._literals: dict[tuple[AbstractValue, bytes], Value] = {}
        self._get_replacement = get_replacement
        self.outputs = self._inline_jaxpr(jaxpr, self.inputs)

    def remove_dead_nodes(self, results: Iterable[Value]) -> None:
        """Removes the nodes that have no effects and that `results` do not depend on."""
        self.live, live_nodes = set(results), []
        for node in reversed(self.nodes):
            if node.has_effects or not self.live.isdisjoint(node.outputs):
                self.live.update(node.inputs)
                live_nodes.append(node)
        self.nodes = live_nodes[::-1]

    def find_scans(self) -> list[Scan]:
        """Returns the scans that have several iterations and only arrays as `xs`."""
        scans = (Scan(node) for node in self.nodes if node.name == "scan")
        return [
            scan
            for scan in scans
            if scan.length > 1 and all(isinstance(x.aval, ShapedArray) for x in scan.xs)
        ]

    def _add_constant(self, aval: AbstractValue, array: jax.Array) -> Value:
        value = Value(cast(ShapedArray, aval))
        self.known[value] = array
        return value

    def _intern_literal(self, literal: core.Literal) -> Value:
        """Maps equal literals to one value, so that nodes' inputs can be compared by identity."""
        key = literal.aval, np.asarray(literal.val).tobytes()
        if key not in self._literals:
            self._literals[key] = self._add_constant(literal.aval, literal.val)
        return self._literals[key]

    def _inline_jaxpr(self, closed: core.ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, array in zip(jaxpr.constvars, closed.consts, strict=True):
            values[variable] = self._add_constant(variable.aval, array)

        def read_atom(atom: core.Var | core.Literal) -> Value:
            return self._intern_literal(atom) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._add_node(Node(equation, list(map(read_atom, equation.invars))))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _inline_function(self, function: ArrayFunction, operands: list[Value]) -> list[Value]:
        return self._inline_jaxpr(jax.make_jaxpr(function)(*(x.aval for x in operands)), operands)

    def _add_node(self, node: Node) -> list[Value]:
        if callee := _get_callee(node):
            return self._inline_jaxpr(callee, node.inputs)
        if node.equation.primitive is core.primitives.remat_p and node.contains_scan:
            callee = core.ClosedJaxpr(node.params["jaxpr"], ())
            return self._inline_jaxpr(callee, self._add_remat_barrier(node.inputs))
        if replacement := self._get_replacement(node):
            return self._inline_function(replacement, node.inputs)
        self.nodes.append(node)
        return node.outputs

    def _add_remat_barrier(self, operands: list[Value]) -> list[Value]:
        """Adds the barrier with which `remat` prevents common subexpression elimination.

        The graph's inputs bypass it, so that parameters keep their identity.
        """
        computed = [value for value in operands if value.producer is not None]
        outputs = self._inline_function(lambda *xs: lax.optimization_barrier(list(xs)), computed)
        replacements = dict(zip(computed, outputs, strict=True))
        return [replacements.get(value, value) for value in operands]


def _get_callee(node: Node) -> core.ClosedJaxpr | None:
    """Returns the jaxpr that can replace `node`, if `node` only calls it.

    An unknown primitive is a call if its only parameter is a jaxpr with the node's own signature.
    """
    if len(node.params) > 1 and node.equation.primitive not in _CALLS_WITH_PARAMETERS:
        return None
    shardings = (*node.params.get("in_shardings", ()), *node.params.get("out_shardings", ()))
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None  # Inlining would discard them.
    callee = next((x for x in node.params.values() if isinstance(x, core.ClosedJaxpr)), None)
    if callee is None:
        return None
    shapes = [getattr(aval, "shape", ()) for aval in (*callee.in_avals, *callee.out_avals)]
    return callee if shapes == [x.shape for x in (*node.inputs, *node.outputs)] else None


def _contains_scan(equation: core.JaxprEqn) -> bool:
    return any(
        inner.primitive.name == "scan" or _contains_scan(inner)
        for jaxpr in core.jaxprs_in_params(equation.params)
        for inner in jaxpr.eqns
    )
