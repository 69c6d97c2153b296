"""Calls a rule's methods on one layer at a time, and validates what they return."""

from collections.abc import Callable, Mapping

import jax
from jax import Array

from optax_ext._engine.step import LeafInfo, Step
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape
from optax_ext._utils.trees import Arrays, Tree
from optax_ext.rules import StateSpec, UpdateRule


def get_layer_shape(shape: Shape, layer_axes: Axes) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in layer_axes)


def get_array_shape(spec: StateSpec, layer_shape: Shape) -> Shape | None:
    """The shape of a state array as the rule sees it, or None if such a layer has none."""
    shape = spec.shape(layer_shape) if callable(spec.shape) else spec.shape
    return layer_shape if spec.shape is None else None if shape is None else tuple(shape)


def map_layers[T: Callable[..., Tree]](function: T, layer_axes: Axes) -> T:
    """`function` of one layer, mapped over `layer_axes` of all its arguments and results."""
    for axis in layer_axes:
        function = jax.vmap(function, axis, axis)
    return function


def bind_rule(
    rule: UpdateRule, layer_axes: Axes, matrix_axes: MatrixAxes
) -> tuple[UpdateRule, Axes]:
    """The rule for one leaf, and the layer axes that it does not process itself."""
    bound_rule = None if rule.elementwise else rule.bind_axes(layer_axes, matrix_axes)
    return (rule, layer_axes) if bound_rule is None else (bound_rule, ())


def get_method(step: Step, info: LeafInfo, method: str, scalar: Array) -> Callable[..., Tree]:
    """A function of `(expected, state, array, param)` that calls `method` with those and `scalar`.

    The rule's result must be typed like `expected`. If that is an array, the function returns a
    pair: the result, and any state arrays that came with it.
    """
    rule, layer_axes = step.rule.adapt_to_dtype(info.dtype), Axes()
    if not rule.elementwise:
        rule, layer_axes = bind_rule(rule, info.layer_axes, info.matrix_axes)
    description = f"{type(rule).__name__}.{method}"

    def call_on_layer(expected: Tree, state: Arrays, array: Array, param: Array | None) -> Tree:
        # The state pads the shape of an array with ones, up to the rank of its parameter.
        stored_shapes = {x: state[x].shape for x in step.moment_format.shaped_arrays if x in state}
        state = state | {
            name: state[name].reshape(get_array_shape(rule.state_specs[name], array.shape))
            for name in stored_shapes
        }
        try:
            result = getattr(rule, method)(state, array, param, scalar)
        except (TypeError, AttributeError, ValueError) as error:
            if param is not None or "None" not in str(error):
                raise
            raise ValueError(
                f"{description} needs the parameters. Call update(gradients, state, params)."
            ) from error
        if not isinstance(expected, Array):
            _validate_arrays(description, state, result)
            return {
                **result,
                **{name: result[name].reshape(x) for name, x in stored_shapes.items()},
            }
        result, arrays = result if isinstance(result, tuple) else (result, {})
        _validate_arrays(description, {"result": expected}, {"result": result})
        _validate_arrays(description, {x: state[x] for x in stored_shapes if x in arrays}, arrays)
        return result, {name: x.reshape(stored_shapes[name]) for name, x in arrays.items()}

    return map_layers(call_on_layer, layer_axes) if layer_axes else call_on_layer


def _validate_arrays(description: str, expected: Arrays, actual: object) -> None:
    if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
        keys = f"the keys {list(actual)}" if isinstance(actual, Mapping) else type(actual).__name__
        raise TypeError(
            f"{description} returned {keys}, but must return a dict with the keys "
            f"{list(expected)}, as declared in state_specs."
        )
    for name, x in expected.items():
        if not isinstance(result := actual[name], Array):
            actual_type = f"a {type(result).__name__}"
        elif (result.shape, result.dtype) != (x.shape, x.dtype):
            actual_type = f"shape {result.shape} and dtype {result.dtype}"
        else:
            continue
        raise TypeError(
            f"{description} returned {actual_type} for {name!r}, but must return a JAX array of "
            f"shape {x.shape} and dtype {x.dtype}."
        )
