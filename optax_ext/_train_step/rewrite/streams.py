"""Finds the arrays that never need to be materialized.

A backward scan yields one layer of its parameters' gradients in each iteration. Such a stack is
*streamed* if every operation between it and the step's results can run on one layer, or reduces it
to a scalar such as a norm. Any other gradient is materialized, and its leaf is *late*.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from optax_ext._train_step.rewrite import opaque
from optax_ext._train_step.rewrite.graph import Graph, Node, Scan, Value
from optax_ext._train_step.rewrite.slice_rules import SliceSpec, get_slice_specs

type SlicedValue = tuple[Value, int]  # an array and its layer axis

_NOT_SCANNED = "no scan runs over its layers"
_TIED = "it is tied: its gradient has another term, from outside its scan"


@dataclasses.dataclass(frozen=True)
class Stream:
    """The scan that computes an array's layers, their axis, and the `ys` that they depend on."""

    scan: Scan
    axis: int
    sources: frozenset[Value]


class Streams:
    """The streamed part of a graph.

    Attributes:
        by_value: The stream of each streamed array.
        spec_by_node: How each node that reads a stream is sliced.
        scan_by_node: The scan in which each of those nodes runs.
    """

    def __init__(self, graph: Graph, results: Sequence[Value], gradients: Sequence[Value]) -> None:
        self.graph, self.gradients = graph, gradients
        self.scans = graph.find_scans()
        self.by_value: dict[Value, Stream] = {}
        self.spec_by_node: dict[Node, SliceSpec] = {}
        self.scan_by_node: dict[Node, Scan] = {}
        # New optimizer state is materialized anyway, so its consumers can run after the scan.
        # The inner optimizer of `MultiSteps` therefore needs no pass of its own.
        self._sinks = {x for x in results if x.producer and x.producer.name == opaque.update_p.name}
        self.get_recomputable = functools.cache(self._find_recomputable)
        self._materialized: dict[Value, str] = {}  # the `ys` that are not streamed, and why
        self.materialize_scans({})

    def materialize_scans(self, reasons: Mapping[Scan, str]) -> None:
        """Stops streaming from the scans in `reasons`, and iterates to a fixed point."""
        for scan, reason in reasons.items():
            self._materialized = dict.fromkeys(scan.ys, reason) | self._materialized
        while rejected := self._propagate_streams():
            self._materialized.update(rejected)

    def get_late_reasons(self) -> list[str | None]:
        """Returns why each gradient is materialized, or `None` if it is streamed or unused."""
        reasons = dict(self._materialized)
        for node in self.graph.nodes:
            if node.contains_scan:
                reason = f"its gradient comes from a scan inside `{node.name}`"
                reasons |= {x: reason for x in node.outputs if x not in self._materialized}
            elif node.name != "scan" and (causes := [x for x in node.inputs if x in reasons]):
                reasons |= dict.fromkeys(node.outputs, reasons[causes[0]])
        return [
            None if x in self.by_value or x not in self.graph.live else reasons.get(x, _NOT_SCANNED)
            for x in self.gradients
        ]

    def _find_recomputable(self, length: int) -> dict[SlicedValue, SliceSpec | None]:
        """Returns the arrays whose layers are available without a full-size temporary.

        Each maps to the spec with which its producer computes a layer, or to `None` if it is read.
        """
        specs: dict[SlicedValue, SliceSpec | None] = {}
        for value in self.graph.known:
            specs.update(((value, axis), None) for axis in range(len(value.shape)))
        for node in self.graph.nodes:
            for spec in get_slice_specs(node, length):
                if all(x in specs for x in select_sliced(node.inputs, spec.inputs)):
                    specs.update((x, spec) for x in select_sliced(node.outputs, spec.outputs))
            for value in node.outputs:
                if math.prod(value.shape) == length and length in value.shape:
                    specs[value, value.shape.index(length)] = None
        return specs

    def _is_propagated(self, value: Value) -> bool:
        return value in self.by_value and value not in self._sinks

    def _propagate_streams(self) -> dict[Value, str]:
        """Propagates the candidate `ys` through the graph, and returns some that are rejected."""
        candidates = {y: x for x in self.scans for y in x.ys if y not in self._materialized}
        self.by_value = {y: Stream(scan, 0, frozenset([y])) for y, scan in candidates.items()}
        self.spec_by_node, self.scan_by_node = {}, {}
        unsliceable: dict[Value, str] = {}
        tied: dict[Value, str] = {}
        for node in self.graph.nodes:
            inputs = enumerate(node.inputs)
            streams = {index: self.by_value[x] for index, x in inputs if self._is_propagated(x)}
            if not streams:
                continue
            first = next(iter(streams.values()))
            scan = first.scan
            sources = frozenset[Value]().union(*(stream.sources for stream in streams.values()))
            matching_specs = (
                spec
                for spec in get_slice_specs(node, scan.length)
                if all(spec.inputs[index] == stream.axis for index, stream in streams.items())
            )
            spec = next(matching_specs, None)
            if any(stream.scan is not scan for stream in streams.values()):
                tied.update(dict.fromkeys(sources, _TIED))
            elif spec is None:
                reason = _describe_unsliceable(node, first.axis)
                unsliceable = dict.fromkeys(sources, reason) | unsliceable
            elif reason := self._describe_full_size_operand(node, spec, scan):
                tied.update(dict.fromkeys(sources, reason))
            else:
                self.spec_by_node[node], self.scan_by_node[node] = spec, scan
                for value, axis in select_sliced(node.outputs, spec.outputs):
                    self.by_value[value] = Stream(scan, axis, sources)
        # Residuals are unsliceable. They are rejected first, or a gradient would appear tied.
        if unsliceable or tied:
            return unsliceable or tied
        used = {y for x in self.gradients if x in self.by_value for y in self.by_value[x].sources}
        return {y: _NOT_SCANNED for y in candidates if y not in used}

    def _describe_full_size_operand(self, node: Node, spec: SliceSpec, scan: Scan) -> str:
        """Returns why streaming saves nothing, if another operand of `node` is materialized."""
        for key in select_sliced(node.inputs, spec.inputs):
            if not self._is_propagated(key[0]) and key not in self.get_recomputable(scan.length):
                if node.name == "add_any":  # the sum of two terms of a gradient
                    return _TIED
                return "its gradient is combined with an array that cannot be computed by layers"
        return ""


def select_sliced(values: Sequence[Value], axes: Sequence[int | None]) -> list[SlicedValue]:
    """Returns the `values` that have a layer axis, each with that axis."""
    return [(x, axis) for x, axis in zip(values, axes, strict=True) if axis is not None]


def _describe_unsliceable(node: Node, axis: int) -> str:
    if node.name == opaque.update_p.name:
        return (
            f"its optimizer treats the layers along axis {axis} as one tensor;"
            " pass that axis as `layer_axes`, if the optimizer has that argument"
        )
    if node.name == "cond":
        return (
            "its gradient is an operand of a `cond`; if that is in an Optax wrapper,"
            " use the optax_ext wrapper of the same name"
        )
    return f"its gradient is an operand of `{node.name}`, which cannot run one layer at a time"
