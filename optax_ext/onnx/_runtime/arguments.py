"""Checks the arrays that enter a model, so that JAX never downcasts or broadcasts one silently."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

_ENABLE_X64 = 'call jax.config.update("jax_enable_x64", True) first'


def check_float64_enabled(name: str, dtype: DTypeLike) -> None:
    """Checks the dtype of a tensor that JAX, and not only NumPy, will compute with."""
    if dtype == np.float64 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"Tensor {name!r} is float64, which JAX would round; {_ENABLE_X64}.")


def _check_integers_fit(name: str, value: np.ndarray) -> None:
    canonical_dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if jnp.issubdtype(canonical_dtype, jnp.integer) and np.any(
        value.astype(canonical_dtype) != value
    ):
        raise ValueError(f"Tensor {name!r} has values beyond {canonical_dtype}; {_ENABLE_X64}.")


def get_declared_dtype(declared: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)


def get_declared_shape(declared: onnx.ValueInfoProto) -> list[int | str]:
    return [dim.dim_value or dim.dim_param or "?" for dim in declared.type.tensor_type.shape.dim]


def convert_input(declared: onnx.ValueInfoProto, value: ArrayLike) -> Array:
    """Returns `value` as a JAX array. Accepts any batch size and any bit width of the dtype."""
    if not isinstance(value, Array):
        _check_integers_fit(declared.name, np.asarray(value))
    with jax.ensure_compile_time_eval():  # A constant stays concrete, so it can select a branch.
        array, dtype = jnp.asarray(value), get_declared_dtype(declared)
    if any(
        jnp.issubdtype(array.dtype, kind) != jnp.issubdtype(dtype, kind)
        for kind in (jnp.floating, jnp.integer)
    ):
        raise TypeError(f"Input {declared.name!r} is {array.dtype}; convert it to {dtype}.")
    dims = declared.type.tensor_type.shape.dim
    if declared.type.tensor_type.HasField("shape") and (
        len(dims) != array.ndim
        or any(0 < d.dim_value != n for d, n in zip(dims[1:], array.shape[1:], strict=True))
    ):
        raise ValueError(
            f"Input {declared.name!r} has shape {array.shape}, but the model takes "
            f"{get_declared_shape(declared)}, with any size on the first axis."
        )
    return array


def find_resized_inputs(
    declared: Sequence[onnx.ValueInfoProto], arrays: Mapping[str, Array]
) -> tuple[list[str], int]:
    """Returns the inputs whose batch size differs from the file's, and the file's batch size."""
    lengths = {
        value.name: (dims[0].dim_value, len(arrays[value.name]))
        for value in declared
        if (dims := value.type.tensor_type.shape.dim)
    }
    changes = {(old, new) for old, new in lengths.values() if 0 < old != new}
    if len(changes) > 1:
        raise ValueError(
            f"The inputs disagree on the batch size. Their first axes, in the file and as given, "
            f"are {lengths}. Give them one batch size."
        )
    if not changes:
        return [], 0
    ((exported_size, size),) = changes
    return [name for name, (old, new) in lengths.items() if old != new == size], exported_size


def check_params(params: Mapping[str, ArrayLike], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict like model.params, got {type(params).__name__}.")
    if params.keys() != shapes.keys():
        raise ValueError(
            f"params must have the keys of model.params. Missing: {sorted(shapes.keys() - params)}"
            f"; unknown: {sorted(params.keys() - shapes)}. For a subset, pass model.params | new."
        )
    for name, shape in shapes.items():
        if np.shape(params[name]) != shape:
            raise ValueError(f"params[{name!r}] has shape {np.shape(params[name])}, not {shape}.")
        if not jnp.issubdtype(dtype := jnp.result_type(params[name]), jnp.floating):
            raise TypeError(f"params[{name!r}] is {dtype}; convert it to a float type.")
