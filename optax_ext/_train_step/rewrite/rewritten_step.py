"""The entry point of the rewrite: a function on pytrees, scheduled to run one layer at a time."""

from collections.abc import Callable

import jax

from optax_ext._train_step.rewrite.executor import execute_tasks
from optax_ext._train_step.rewrite.graph import Graph
from optax_ext._train_step.rewrite.loop_interchange import interchange_scans
from optax_ext._train_step.rewrite.scheduler import count_passes, schedule_tasks
from optax_ext._train_step.rewrite.streams import Streams
from optax_ext._utils.trees import Tree


class RewrittenStep:
    """`step(*trees) -> (results, gradients)`, traced and scheduled.

    A result overwrites the array that has the same key path in `trees`. With `minimize_memory`, a
    gradient is streamed even if that takes a second pass, or repeats work on each device.

    Attributes:
        streams_gradients: Whether any gradient is consumed one layer at a time.
        late_reasons: For each gradient, why it is materialized, or `None` if it is not.
        pass_count: The largest number of times that a backward scan runs.
    """

    def __init__(
        self, step: Callable[..., tuple[Tree, Tree]], trees: tuple[Tree, ...], minimize_memory: bool
    ) -> None:
        jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(*trees)
        graph = Graph(jaxpr, jax.tree.leaves(trees), interchange_scans)
        self._known = graph.known
        self._results, gradients = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
        results = jax.tree.leaves(self._results)
        graph.remove_dead_nodes(results)
        streams = Streams(graph, results, gradients)
        self._tasks = schedule_tasks(streams, results, minimize_memory)

        paths = (path for path, _ in jax.tree.leaves_with_path(trees))
        inputs = dict(zip(paths, graph.inputs, strict=True))
        self._overwritten = {
            result: inputs[path]
            for path, result in jax.tree.leaves_with_path(self._results)
            if path in inputs and inputs[path].aval == result.aval
        }
        self.streams_gradients = bool(streams.by_value)
        self.late_reasons = streams.get_late_reasons()
        self.pass_count = max(count_passes(self._tasks).values(), default=1)

    def execute_tasks(self) -> Tree:
        """Returns the step's results, computed under the current trace."""
        arrays = execute_tasks(self._tasks, self._known, self._overwritten)
        return jax.tree.map(arrays.__getitem__, self._results)
