"""Orders a step's operations, and determines how many times each backward scan runs.

An update that depends on a reduction over all layers, such as the global norm, cannot run in the
pass that computes the reduction. Its scan then runs again.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from optax_ext._train_step.rewrite import opaque
from optax_ext._train_step.rewrite.graph import Node, Scan, Value
from optax_ext._train_step.rewrite.slice_rules import SliceSpec
from optax_ext._train_step.rewrite.streams import SlicedValue, Streams, select_sliced


@dataclasses.dataclass
class LayerProgram:
    """Computes one layer of some arrays: the slices to read, and the nodes to run on them."""

    reads: list[SlicedValue]
    nodes: list[tuple[Node, SliceSpec]]

    @property
    def required_values(self) -> set[Value]:
        """The arrays that must be materialized before the loop starts."""
        values = {value for value, _ in self.reads}
        for node, spec in self.nodes:
            pairs = zip(node.inputs, spec.inputs, strict=True)
            values.update(value for value, axis in pairs if axis is None)
        return values


@dataclasses.dataclass
class Pass:
    """One execution of a scan.

    Attributes:
        prologue: Computes a layer of the scan's `xs`.
        epilogue: Computes a layer of `writes`, and its term of each reduction, from the `ys`.
        materialized: The scan's own results that are needed whole.
        writes: The streamed results of the step. Each iteration writes one layer.
        predecessors: Results of the step that must be complete before the loop starts.
    """

    scan: Scan
    prologue: LayerProgram
    epilogue: LayerProgram
    materialized: list[Value]
    writes: list[SlicedValue]
    predecessors: list[Value] = dataclasses.field(default_factory=list)

    @property
    def scalar_reductions(self) -> list[tuple[Node, SliceSpec]]:
        return [(node, spec) for node, spec in self.epilogue.nodes if spec.combine]

    @property
    def inputs(self) -> set[Value]:
        required = self.prologue.required_values | self.epilogue.required_values
        return {*self.scan.consts, *self.scan.init} | required

    @property
    def outputs(self) -> list[Value]:
        scalars = (node.outputs[0] for node, _ in self.scalar_reductions)
        return [*self.materialized, *scalars, *(value for value, _ in self.writes)]


type Task = Node | Pass


def schedule_tasks(streams: Streams, results: Sequence[Value], minimize_memory: bool) -> list[Task]:
    """Returns the tasks that compute `results`. Only `minimize_memory` lets them repeat work."""
    slower_scans = [
        scan
        for node, scan in streams.scan_by_node.items()
        if node.name == opaque.update_p.name and node.params["call"].divides_layers
    ]
    if slower_scans and not minimize_memory:
        reason = "it fits in `memory_limit`, and the devices can then divide its layers among them"
        streams.materialize_scans(dict.fromkeys(slower_scans, reason))
    while True:
        tasks, unfinished = _Scheduler(streams, results).order_tasks()
        rejected = dict.fromkeys(unfinished, "its scan's updates depend on that scan's own results")
        for scan, count in count_passes(tasks).items():
            if count > 1 and scan.node.has_effects:
                rejected[scan] = "its scan has side effects, which a second pass would repeat"
            elif count > 2:
                rejected[scan] = f"its scan's updates would need {count} backward passes"
            elif count > 1 and not minimize_memory:
                rejected[scan] = "one backward pass fits in `memory_limit`, and is faster than two"
        if not rejected:
            return tasks
        streams.materialize_scans(rejected)


def count_passes(tasks: Iterable[Task]) -> collections.Counter[Scan]:
    return collections.Counter(task.scan for task in tasks if isinstance(task, Pass))


class _Scheduler:
    def __init__(self, streams: Streams, results: Sequence[Value]) -> None:
        self._streams, self._results = streams, list(dict.fromkeys(results))
        graph, streamed = streams.graph, streams.by_value
        self._index_by_node = {node: index for index, node in enumerate(graph.nodes)}
        effectful = [node for node in graph.nodes if node.has_effects]
        self._previous_effect = dict(zip(effectful[1:], effectful, strict=False))
        self._available, self._tasks = set(graph.known), list[Task]()
        self._scheduled: set[Node | None] = {None}

        self._pending_outputs: dict[Scan, list[Value]] = {}
        reductions = [node for node, spec in streams.spec_by_node.items() if spec.combine]
        for scan in self._find_scans_to_rewrite():
            self._pending_outputs[scan] = [
                *(x for x in scan.node.outputs if x in graph.live and x not in streamed),
                *(node.outputs[0] for node in reductions if streams.scan_by_node[node] is scan),
                *(x for x in self._results if x in streamed and streamed[x].scan is scan),
            ]
        in_loops = {*streams.spec_by_node, *(scan.node for scan in self._pending_outputs)}
        self._pending_nodes = [node for node in graph.nodes if node not in in_loops]

    def order_tasks(self) -> tuple[list[Task], list[Scan]]:
        """Returns the tasks in execution order, and the scans that could not be completed."""
        # Updates are deferred so that they are batched. A partial pass has the lowest priority,
        # because other tasks may allow its scan to complete in one pass.
        while (
            self._add_ready_nodes(updates=False)
            or self._add_ready_pass(final=True)
            or self._add_ready_nodes(updates=True)
            or self._add_ready_pass(final=False)
        ):
            pass
        return self._remove_dead_tasks(), list(self._pending_outputs)

    def _find_scans_to_rewrite(self) -> list[Scan]:
        """Returns the scans that stream, and the forward scans that read the same stacks.

        A forward scan would otherwise transpose or cast whole stacks before it starts.
        """
        scans = self._streams.scans
        streaming = {stream.scan for stream in self._streams.by_value.values()}
        reads = {
            scan: {x for x, _ in self._build_prologue(scan).reads if x.producer is None}
            for scan in scans
        }
        stacks = set[Value]().union(*(reads[scan] for scan in streaming))
        return [scan for scan in scans if scan in streaming or reads[scan] & stacks]

    def _is_ready(self, node: Node, inputs: Iterable[Value]) -> bool:
        is_ordered = self._previous_effect.get(node) in self._scheduled
        return is_ordered and self._available.issuperset(inputs)

    def _add_task(self, task: Task, node: Node) -> None:
        self._tasks.append(task)
        self._available.update(task.outputs)
        self._scheduled.add(node)

    def _add_ready_nodes(self, *, updates: bool) -> bool:
        initial_count = len(self._pending_nodes)
        for node in self._pending_nodes:
            if (node.name == opaque.update_p.name) == updates and self._is_ready(node, node.inputs):
                self._add_task(node, node)
        self._pending_nodes = [node for node in self._pending_nodes if node not in self._scheduled]
        return len(self._pending_nodes) < initial_count

    def _add_ready_pass(self, *, final: bool) -> bool:
        for scan, pending in self._pending_outputs.items():
            if not self._is_ready(scan.node, self._build_pass(scan, []).inputs):
                continue
            outputs = pending
            if not final:  # Only the final pass may overwrite the stacks that the others read.
                outputs = [
                    x
                    for x in pending
                    if x not in self._streams.by_value
                    and self._available >= self._build_epilogue(scan, [x]).required_values
                ]
            task = self._build_pass(scan, outputs)
            makes_progress = final or outputs or scan.node not in self._scheduled
            if makes_progress and self._available >= task.inputs:
                if task.writes:
                    task.predecessors = self._complete_ready_results()
                self._add_task(task, scan.node)
                self._pending_outputs[scan] = [x for x in pending if x not in self._available]
                if final:
                    del self._pending_outputs[scan]
                return True
        return False

    def _complete_ready_results(self) -> list[Value]:
        """Schedules all ready updates, and returns the step's results that are then computed.

        A pass that writes starts after them, for two reasons. The gradient of a leaf such as the
        head is then freed before the loop. And under `remat`, nothing else orders the forward pass
        that computes the loss before the loop, so XLA would copy the stacks that both read.
        """
        while self._add_ready_nodes(updates=True) | self._add_ready_nodes(updates=False):
            pass
        computed = (x for x in self._results if x.producer and x in self._available)
        return [x for x in computed if x not in self._streams.by_value]

    def _build_pass(self, scan: Scan, outputs: Sequence[Value]) -> Pass:
        streamed = self._streams.by_value
        materialized = [x for x in outputs if x.producer is scan.node and x not in streamed]
        writes = [(x, streamed[x].axis) for x in outputs if x in streamed]
        prologue, epilogue = self._build_prologue(scan), self._build_epilogue(scan, outputs)
        return Pass(scan, prologue, epilogue, materialized, writes)

    def _build_prologue(self, scan: Scan) -> LayerProgram:
        return self._build_program(scan, [(x, 0) for x in scan.xs])

    def _build_epilogue(self, scan: Scan, outputs: Sequence[Value]) -> LayerProgram:
        return self._build_program(scan, [(x, 0) for x in outputs if x.producer is not scan.node])

    def _build_program(self, scan: Scan, targets: list[SlicedValue]) -> LayerProgram:
        """Traverses the graph from `targets` back to the scan's `ys` and to readable arrays."""
        recomputable = self._streams.get_recomputable(scan.length)
        reads: dict[SlicedValue, None] = {}
        specs: dict[tuple[Node, tuple[int | None, ...]], SliceSpec] = {}
        while targets:
            value, axis = targets.pop()
            node = value.producer
            if node is scan.node:
                continue
            spec = recomputable.get((value, axis))
            if node is not None and self._streams.scan_by_node.get(node) is scan:
                spec = self._streams.spec_by_node[node]
            if node is None or spec is None:
                reads[value, axis] = None
            elif (node, spec.outputs) not in specs:
                specs[node, spec.outputs] = spec
                targets += select_sliced(node.inputs, spec.inputs)
        ordered = sorted(specs.items(), key=lambda item: self._index_by_node[item[0][0]])
        return LayerProgram(list(reads), [(node, spec) for (node, _), spec in ordered])

    def _remove_dead_tasks(self) -> list[Task]:
        """Removes the whole-array operations whose results the loops now compute by layers."""
        live, live_tasks = set(self._results), []
        for task in reversed(self._tasks):
            if isinstance(task, Pass) or task.has_effects or not live.isdisjoint(task.outputs):
                live.update(task.inputs)
                live_tasks.append(task)
        return live_tasks[::-1]
