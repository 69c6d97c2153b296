"""Moves a backward scan over layers outside the scan over micro-batches that encloses it.

    for batch:                            for batch: prologue
        prologue                          for layer:
        for layer: gradient[layer]   =>       for batch: total[layer] += gradient
        total += gradient                 for batch: epilogue
        epilogue

Each layer's total is then complete in one iteration of the outer loop, so it can be streamed. The
operations and the order of each sum do not change.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._train_step.rewrite.graph import ArrayFunction, Graph, Node, Scan, Value
from optax_ext._train_step.rewrite.slice_rules import SliceSpec, get_slice_specs

type Arrays = dict[Value, Array]


class _Accumulator(NamedTuple):
    """`carry[carry_index] += nodes(ys[y_index])`, where the carry has its layers along `axis`."""

    y_index: int
    carry_index: int
    axis: int
    nodes: list[tuple[Node, SliceSpec]]
    addition: Node


def interchange_scans(node: Node) -> ArrayFunction | None:
    """Returns a function equivalent to `node` with the loops interchanged, if that saves memory."""
    if node.name != "scan" or node.has_effects or not node.contains_scan:
        return None
    outer = Scan(node)
    body = Graph(outer.body)
    body.remove_dead_nodes(body.outputs)
    nests = (_LoopNest(outer, body, inner) for inner in reversed(body.find_scans()))
    return next((nest.run_interchanged for nest in nests if nest.is_profitable), None)


class _LoopNest:
    """The scan `inner` in the `body` of the scan `outer`, and the partition of that body."""

    def __init__(self, outer: Scan, body: Graph, inner: Scan) -> None:
        self._outer, self._body, self._inner = outer, body, inner
        const_count, carry_count = len(outer.consts), len(outer.init)
        self._consts, self._xs = body.inputs[:const_count], body.inputs[const_count + carry_count :]
        self._carry_in = body.inputs[const_count : const_count + carry_count]
        self._carry_out, self._ys = body.outputs[:carry_count], body.outputs[carry_count:]
        self._users = collections.defaultdict[Value, list[Node | None]](list)
        for node in body.nodes:
            for value in node.inputs:
                self._users[value].append(node)
        for value in body.outputs:
            self._users[value].append(None)
        matches = [self._match_accumulator(i) for i, y in enumerate(inner.ys) if y in body.live]
        self._accumulators = list(filter(None, matches))

        varying = self._find_dependents([*self._carry_in, *self._xs])
        dependent = self._find_dependents(inner.node.outputs)
        moved = {inner.node} | {x.addition for x in self._accumulators}
        moved.update(node for x in self._accumulators for node, _ in x.nodes)
        nodes = [node for node in body.nodes if node not in moved]
        self._epilogue = [x for x in nodes if not dependent.isdisjoint(x.inputs)]
        nodes = [x for x in nodes if dependent.isdisjoint(x.inputs)]
        self._prologue = [x for x in nodes if not varying.isdisjoint(x.inputs)]
        self._hoisted = [x for x in nodes if varying.isdisjoint(x.inputs)]
        self._prologue_carry = [i for i, x in enumerate(self._carry_in) if x not in dependent]
        excluded = {*self._prologue_carry, *(x.carry_index for x in self._accumulators)}
        self._epilogue_carry = [index for index in range(carry_count) if index not in excluded]
        # The prologue's results are now stored for all micro-batches at once.
        used = [x for node in (inner.node, *self._epilogue) for x in node.inputs] + self._ys
        computed = varying - dependent - set(self._xs)
        self._saved = [value for value in dict.fromkeys(used) if value in computed]

        added_bytes = outer.length * sum(x.byte_count for x in (*self._saved, *inner.carry))
        removed_bytes = sum(self._carry_in[x.carry_index].byte_count for x in self._accumulators)
        is_valid = all(matches) and dependent.isdisjoint(inner.node.inputs)
        self.is_profitable = is_valid and added_bytes < removed_bytes

    def _find_dependents(self, sources: Iterable[Value]) -> set[Value]:
        """Returns the values that depend on `sources`, in this iteration or a later one."""
        carried = list(zip(self._carry_out, self._carry_in, strict=True))
        dependents, pending = set[Value](), list(sources)
        while pending:
            if (value := pending.pop()) not in dependents:
                dependents.add(value)
                pending += [x for node in self._users[value] if node for x in node.outputs]
                pending += [carry_in for carry_out, carry_in in carried if carry_out is value]
        return dependents

    def _match_accumulator(self, y_index: int) -> _Accumulator | None:
        """Follows one of the inner `ys` through unary operations to a sum in the outer carry."""
        value, axis, length = self._inner.ys[y_index], 0, self._inner.length
        nodes: list[tuple[Node, SliceSpec]] = []
        while len(self._users[value]) == 1 and (node := self._users[value][0]):
            result = node.outputs[0]
            if node.name == "add_any" and result in self._carry_out:
                index = self._carry_out.index(result)
                users = self._users[self._carry_in[index]] + self._users[result]
                is_private = users == [node, None] and result.shape[axis] == length
                return _Accumulator(y_index, index, axis, nodes, node) if is_private else None
            spec = next((x for x in get_slice_specs(node, length) if x.inputs == (axis,)), None)
            if spec is None or len(spec.outputs) > 1 or spec.outputs[0] is None:
                break
            nodes.append((node, spec))
            value, axis = result, spec.outputs[0]
        return None

    def run_interchanged(self, *operands: Array) -> list[Array]:
        """Computes the outer scan's results from its operands."""
        arguments = dict(zip(self._body.inputs, operands, strict=True))
        invariant = self._body.known | {x: arguments[x] for x in self._consts}
        invariant = _run_nodes(self._hoisted, invariant)
        stacked = {x: arguments[x] for x in self._xs}
        carry = [arguments[x] for x in self._carry_in]

        def run_phase(nodes: list[Node], indices: list[int], outputs: list[Value]) -> list[Array]:
            def run_batch(old: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
                keys = *(self._carry_in[index] for index in indices), *stacked
                arrays = _run_nodes(nodes, invariant | dict(zip(keys, old + xs, strict=True)))
                return [arrays[self._carry_out[i]] for i in indices], [arrays[x] for x in outputs]

            init = [carry[index] for index in indices]
            final, ys = self._outer.run_loop(run_batch, init, list(stacked.values()))
            for index, array in zip(indices, final, strict=True):
                carry[index] = array
            return ys

        saved = run_phase(self._prologue, self._prologue_carry, self._saved)
        stacked.update(zip(self._saved, saved, strict=True))
        totals = [jnp.moveaxis(carry[x.carry_index], x.axis, 0) for x in self._accumulators]
        inner_carry, totals = self._run_layers(invariant, stacked, totals)
        stacked.update(zip(self._inner.carry, inner_carry, strict=True))
        for accumulator, total in zip(self._accumulators, totals, strict=True):
            carry[accumulator.carry_index] = jnp.moveaxis(total, 0, accumulator.axis)
        ys = run_phase(self._epilogue, self._epilogue_carry, self._ys)
        return carry + ys

    def _run_layers(
        self, invariant: Arrays, stacked: Arrays, totals: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Returns the inner scan's final carry for each micro-batch, and the new `totals`."""
        inner, batch_count = self._inner, self._outer.length
        shared_xs = [x for x in inner.xs if x not in stacked]

        def run_layer(carries: list[Array], xs: tuple) -> tuple[list[Array], list[Array]]:
            layer_index, shared_slices, totals = xs
            layer = dict(zip(shared_xs, shared_slices, strict=True))

            def run_batch(totals: list[Array], xs: tuple) -> tuple[list[Array], list[Array]]:
                batch_index, carry = xs
                consts = (
                    stacked[x][batch_index] if x in stacked else invariant[x] for x in inner.consts
                )
                slices = (
                    stacked[x][batch_index, layer_index] if x in stacked else layer[x]
                    for x in inner.xs
                )
                carry, ys = inner.run_body(*consts, *carry, *slices)
                pairs = zip(self._accumulators, totals, strict=True)
                return [_accumulate_layer(x, total, ys[x.y_index]) for x, total in pairs], carry

            indices = jnp.arange(batch_count)
            totals, carries = self._outer.run_loop(run_batch, totals, (indices, carries))
            return carries, totals

        init = [
            stacked[x] if x in stacked else lax.broadcast(invariant[x], [batch_count])
            for x in inner.init
        ]
        xs = jnp.arange(inner.length), [invariant[x] for x in shared_xs], totals
        return inner.run_loop(run_layer, init, xs)


def _accumulate_layer(accumulator: _Accumulator, total: Array, y: Array) -> Array:
    layer = lax.expand_dims(y, [0])
    for node, spec in accumulator.nodes:
        (layer,) = node.bind_primitive([layer], **spec.params)
    return total + lax.squeeze(layer, [accumulator.axis])


def _run_nodes(nodes: Sequence[Node], arrays: Arrays) -> Arrays:
    for node in nodes:
        results = node.bind_primitive([arrays[x] for x in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays
