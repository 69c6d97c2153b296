"""Executes a schedule under the trace of the step's `jit`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._train_step.rewrite import opaque
from optax_ext._train_step.rewrite.graph import Node, Value
from optax_ext._train_step.rewrite.scheduler import LayerProgram, Pass, Task
from optax_ext._train_step.rewrite.slice_rules import (
    SliceSpec,
    get_partial_dtype,
    make_unsliced_spec,
)
from optax_ext._xla import stacks

type Arrays = list[Array]
type SlicedNodes = Sequence[tuple[Node, SliceSpec]]


def execute_tasks(
    tasks: Sequence[Task], known: Mapping[Value, Array], overwritten: Mapping[Value, Value]
) -> dict[Value, Array]:
    """Returns the arrays that `tasks` compute. `overwritten` maps results to their old values."""
    scope = _Scope(dict(known))
    for group in (list(group) for _, group in itertools.groupby(tasks, type)):
        scope.run_nodes([(x, make_unsliced_spec(x)) for x in group if isinstance(x, Node)])
        for task in group:
            if isinstance(task, Pass):
                scope.arrays.update(_run_pass(task, scope.arrays, overwritten))
    return scope.arrays


class _Scope:
    """The whole arrays computed so far and, inside a loop, the layers of iteration `index`."""

    def __init__(self, arrays: dict[Value, Array], index: Array | None = None) -> None:
        self.arrays, self._index = arrays, index
        self._layers: dict[tuple[Value, int], Array] = {}

    def __getitem__(self, key: tuple[Value, int | None]) -> Array:
        value, axis = key
        return self.arrays[value] if axis is None else self._layers[value, axis]

    def __setitem__(self, key: tuple[Value, int | None], array: Array) -> None:
        value, axis = key
        if axis is None:
            self.arrays[value] = array
        else:
            self._layers[value, axis] = array

    def run_program(self, program: LayerProgram, length: int) -> None:
        assert self._index is not None
        for value, axis in program.reads:
            if (value, axis) not in self._layers:
                stack = jnp.asarray(self.arrays[value])
                self[value, axis] = stacks.read_layer(stack, axis, self._index, length)
        self.run_nodes(program.nodes)

    def run_nodes(self, nodes: SlicedNodes) -> None:
        for group in _group_updates(nodes):
            operands = [
                [self[key] for key in zip(node.inputs, spec.inputs, strict=True)]
                for node, spec in group
            ]
            if group[0][0].name == opaque.update_p.name:
                calls = [node.params["call"] for node, _ in group]
                offsets = list(map(self._get_offsets, (spec for _, spec in group), operands))
                results = opaque.run_updates(calls, operands, offsets)
            elif self._index is None and group[0][0].name == "scatter-add":
                results = [self._run_scatter_add(group[0][0], *operands[0])]
            else:
                results = [_run_node(*group[0], operands[0])]
            for (node, spec), outputs in zip(group, results, strict=True):
                for value, axis, array in zip(node.outputs, spec.outputs, outputs, strict=True):
                    self[value, axis] = array

    def _run_scatter_add(self, node: Node, target: Array, indices: Array, updates: Array) -> Arrays:
        """Runs the scatter of an embedding's gradient, and allocates its zeros no earlier.

        XLA's scheduler would otherwise keep the zeros live during the whole backward scan.
        """
        fill = node.inputs[0].producer
        if fill and fill.name == "broadcast_in_dim" and fill.inputs[0].producer is None:
            scalar, _ = lax.optimization_barrier((self.arrays[fill.inputs[0]], updates))
            (target,) = fill.bind_primitive([scalar])
        return node.bind_primitive([target, indices, updates])

    def _get_offsets(self, spec: SliceSpec, operands: Arrays) -> dict[int, Array]:
        """Returns the start index of this iteration's layer in its leaf, by axis."""
        if self._index is None:
            return {}
        pairs = zip(spec.inputs, operands, strict=True)
        axis, layer = next((axis, x) for axis, x in pairs if axis is not None)
        return {axis: self._index * layer.shape[axis]}


def _group_updates(nodes: SlicedNodes) -> Iterator[SlicedNodes]:
    """Groups consecutive leaf updates of one optimizer call. Any other node is its own group."""

    def get_key(pair: tuple[Node, SliceSpec]) -> object:
        node = pair[0]
        if node.name != opaque.update_p.name:
            return object()
        call: opaque.LeafUpdate = node.params["call"]
        return id(call.step), node.inputs[: call.step_operand_count]

    return (list(group) for _, group in itertools.groupby(nodes, get_key))


def _run_node(node: Node, spec: SliceSpec, operands: Arrays) -> Arrays:
    if node.name in opaque.NAMES:
        return node.params["call"](*operands)
    if spec.combine and node.name == "reduce_sum":
        operands = [operands[0].astype(get_partial_dtype(node))]
    return node.bind_primitive(operands, **spec.params)


def _run_pass(
    task: Pass, arrays: Mapping[Value, Array], overwritten: Mapping[Value, Value]
) -> dict[Value, Array]:
    """Runs a scan with the stacks that it updates in its carry.

    As the scan's `ys`, the new stacks would need separate buffers.
    """
    scan, writes = task.scan, task.writes
    scalars = [node.outputs[0] for node, _ in task.scalar_reductions]
    dtypes = [value.aval.dtype for value, _ in writes]
    carry_dtypes = list(map(stacks.get_carry_dtype, dtypes))

    def run_iteration(
        state: tuple[Arrays, Arrays], index: Array
    ) -> tuple[tuple[Arrays, Arrays], tuple[Arrays, Arrays]]:
        buffers, carry = state
        scope = _Scope(dict(arrays), index)
        for (value, axis), stack in zip(writes, buffers, strict=True):
            if value in overwritten:
                old = stacks.match_layout(stacks.read_layer(stack, axis, index, scan.length), stack)
                scope[overwritten[value], axis] = stacks.bitcast_array(old, value.aval.dtype)

        scope.run_program(task.prologue, scan.length)
        xs = [lax.squeeze(scope[x, 0], [0]) for x in scan.xs]
        xs = [
            stacks.force_rounding(x) if v.producer else x for v, x in zip(scan.xs, xs, strict=True)
        ]
        carry, ys = scan.run_body(*(arrays[x] for x in scan.consts), *carry, *xs)
        for value, y in zip(scan.ys, ys, strict=True):
            scope[value, 0] = lax.expand_dims(stacks.force_rounding(y), [0])
        scope.run_program(task.epilogue, scan.length)

        ys = [y for value, y in zip(scan.ys, ys, strict=True) if value in task.materialized]
        partials = [scope[scalar, None] for scalar in scalars]
        layers = list(map(stacks.bitcast_array, (scope[key] for key in writes), carry_dtypes))
        if layers:
            carry, ys, partials, layers = stacks.materialize_arrays((carry, ys, partials, layers))
        buffers = [
            stacks.write_layer(stack, layer, axis, index)
            for stack, layer, (_, axis) in zip(buffers, layers, writes, strict=True)
        ]
        return (buffers, carry), (ys, partials)

    buffers = [
        arrays[overwritten[x]] if x in overwritten else jnp.zeros_like(x.aval) for x, _ in writes
    ]
    carry, completed = [arrays[x] for x in scan.init], [arrays[x] for x in task.predecessors]
    if completed:
        carry, completed = stacks.materialize_arrays((carry, completed))
    init = stacks.bitcast_stacks(buffers, carry_dtypes, carry, largest_first=True)
    indices = jnp.arange(scan.length, dtype=jnp.int32)
    (buffers, carry), (ys, partials) = scan.run_loop(run_iteration, init, indices)
    buffers, _ = stacks.bitcast_stacks(buffers, dtypes, (), largest_first=False)

    results = dict(zip((value for value, _ in writes), buffers, strict=True))
    results.update(zip(scan.carry, carry, strict=True))
    results.update(zip((y for y in scan.ys if y in task.materialized), ys, strict=True))
    for (_, spec), scalar, terms in zip(task.scalar_reductions, scalars, partials, strict=True):
        assert spec.combine is not None
        total = spec.combine(terms.ravel())
        results[scalar] = total.astype(scalar.aval.dtype).reshape(scalar.shape)
    outputs = {value: results[value] for value in task.outputs}
    return outputs | dict(zip(task.predecessors, completed, strict=True))
