"""The nodes that run another graph: the body of a function, a branch or a loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.onnx._operators.tensors import Tensor, get_namespace, to_int
from optax_ext.onnx._runtime.graph import Graph, evaluate_graph

# A loop is unrolled while tracing, so its compile time grows with its length.
MAX_ITERATIONS = 10_000


def call_graph(*operands: Tensor | None, body: Graph) -> tuple[Tensor, ...]:
    bindings = zip((*body.inputs, *body.captured), operands, strict=True)
    return tuple(
        evaluate_graph(body, {name: value for name, value in bindings if value is not None})
    )


def call_expanded_function(
    *operands: Tensor | None, body: Graph, **_: object
) -> tuple[Tensor, ...]:
    """Runs ONNX's definition of an operator, which has the attributes built in."""
    return call_graph(*(operand for operand in operands if operand is not None), body=body)


def run_if(
    condition: Tensor, *captured: Tensor, then_branch: Graph, else_branch: Graph
) -> tuple[Tensor, ...]:
    """The `If` operator. `captured` has the tensors of one branch, and then those of the other."""
    count = len(then_branch.captured)

    def run_then_branch() -> tuple[Tensor, ...]:
        return call_graph(*captured[:count], body=then_branch)

    def run_else_branch() -> tuple[Tensor, ...]:
        return call_graph(*captured[count:], body=else_branch)

    if isinstance(condition, jax.core.Tracer):
        try:
            return jax.lax.cond(jnp.reshape(condition, ()), run_then_branch, run_else_branch)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "Its condition is traced, so both branches must be valid and return equal shapes. "
                "Pass the input that selects the branch as a constant: close over it, or list it "
                f"in static_argnums. {error}"
            ) from error
    return run_then_branch() if condition.item() else run_else_branch()


def run_loop(
    trip_count: Tensor | None, condition: Tensor | None, *operands: Tensor, body: Graph
) -> tuple[Tensor, ...]:
    """The `Loop` operator. `operands` has the carried values, and then the captured ones."""
    count = len(body.inputs) - 2
    carried, captured = operands[:count], operands[count:]
    should_continue: Tensor = np.asarray(True) if condition is None else condition
    scan_outputs = []
    for iteration in itertools.count() if trip_count is None else range(to_int(trip_count)):
        if condition is not None and not to_int(should_continue):
            break
        if iteration == MAX_ITERATIONS:
            raise ValueError(f"At most {MAX_ITERATIONS} iterations are supported.")
        results = call_graph(np.asarray(iteration), should_continue, *carried, *captured, body=body)
        should_continue, carried = results[0], results[1 : count + 1]
        scan_outputs.append(results[count + 1 :])
    if not scan_outputs and len(body.outputs) > count + 1:
        raise ValueError("The loop never runs, so the outputs that it stacks have no shape.")
    return *carried, *(
        get_namespace(*column).stack(column) for column in zip(*scan_outputs, strict=True)
    )
