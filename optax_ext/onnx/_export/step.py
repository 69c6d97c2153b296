"""One optimizer step as a model in standard ONNX operators."""

from typing import Any

import jax
import onnx
import optax
from onnx import helper

from optax_ext.onnx._export.builder import GraphBuilder, get_element_type
from optax_ext.onnx._export.translate import DTYPES, translate_function

OPSET = 18


def export_step(tx: optax.GradientTransformation, params: optax.Params) -> onnx.ModelProto:
    """Exports `tx.update` followed by `optax.apply_updates`, for stock ONNX Runtime.

    The model's inputs are the leaves of `(params, state, grads)` and its outputs those of the new
    `(params, state)`, in `jax.tree.leaves` order. They are named by key path: `params['w']`,
    `state.mu['w']`, `grads['w']`, `new_params['w']`, `new_state.mu['w']`. Start from
    `tx.init(params)`, and feed each step's outputs to the next.

    Args:
        tx: An optimizer or a chain of transformations. Schedules are exported too.
        params: A tree of float32 arrays or `jax.ShapeDtypeStruct`s. Their values are not read.

    Returns:
        A model of opset 18.

    Raises:
        ValueError: A leaf's dtype or an operation cannot be exported. The message names it.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from optax_ext.onnx import export_step
        >>> model = export_step(optax.sgd(0.1), {'w': jnp.zeros(3)})
        >>> [value.name for value in model.graph.input]
        ["params['w']", "grads['w']"]
    """

    def take_step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.eval_shape(lambda params: (params, tx.init(params)), params)
    inputs = _declare_values(params=params, state=state, grads=params)
    graph = GraphBuilder()
    results = translate_function(
        graph, take_step, (params, state, params), [value.name for value in inputs]
    )
    new_params, new_state = jax.eval_shape(take_step, params, state, params)
    outputs = _declare_values(new_params=new_params, new_state=new_state)
    for result, output in zip(results, outputs, strict=True):
        graph.add_alias(result, output.name)
    return helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "optimizer_step", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="optax_ext",
    )


def _declare_values(**trees: Any) -> list[onnx.ValueInfoProto]:
    values = []
    for root, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = root + jax.tree_util.keystr(path)
            if leaf.dtype not in DTYPES:
                raise ValueError(
                    f"Cannot export {name}, which is {leaf.dtype}. Export with float32 parameters "
                    "and no transformation that stores a random key or a 16-bit float."
                )
            values.append(
                helper.make_tensor_value_info(name, get_element_type(leaf.dtype), leaf.shape)
            )
    return values
