"""Operators that read or write the elements at given indices.

A constant index that is out of range is an error. A traced index cannot raise, so an out-of-range
read gives NaN, and an out-of-range write is dropped.
"""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._utils.dtypes import upcast_low_precision
from optax_ext.onnx._operators.tensors import (
    Static,
    Tensor,
    get_namespace,
    is_float,
    make_axis_index,
    to_int,
    to_int_tuple,
)

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
IndexTuple = tuple[Tensor, ...]


def strided_slice(
    x: Tensor, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Tensor:
    first = to_int_tuple(starts)
    subscript = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        range(len(first)) if axes is None else to_int_tuple(axes),
        first,
        to_int_tuple(ends),
        [1] * len(first) if steps is None else to_int_tuple(steps),
        strict=True,
    ):
        # Python clamps as ONNX does, except that a backward slice may start before the array.
        length = x.shape[axis]
        start, end, step = slice(max(start, -length), end, step).indices(length)
        subscript[axis] = slice(start, None if end < 0 else end, step)
    return x[tuple(subscript)]


def _check_range(indices: Tensor, length: int) -> None:
    if isinstance(indices, np.ndarray) and np.any((indices < -length) | (indices >= length)):
        raise IndexError(f"Indices from {indices.min()} to {indices.max()} exceed {length} rows.")


def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    _check_range(indices, x.shape[axis])
    if isinstance(indices, np.ndarray) and indices.ndim == 0:
        return x[
            make_axis_index(axis, to_int(indices), x.ndim)
        ]  # A slice is cheaper than a gather.
    size = x.size // max(1, x.shape[axis]) * indices.size
    return _read_in_float32(
        lambda y: get_namespace(y, indices, size=size).take(y, indices, axis), x
    )


def _read_in_float32(read: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of a read is a scatter-add, which accumulates in the dtype that was read."""
    return read(upcast_low_precision(x)).astype(x.dtype) if isinstance(x, Array) else read(x)


def _read_elements(x: Tensor, index_tuple: IndexTuple) -> Tensor:
    for indices, length in zip(index_tuple, x.shape, strict=False):
        _check_range(indices, length)
    size = index_tuple[-1].size * math.prod(x.shape[len(index_tuple) :])
    if get_namespace(x, *index_tuple, size=size) is np:
        return x[index_tuple]
    return _read_in_float32(lambda y: jnp.asarray(y).at[index_tuple].get(mode="fill"), x)


def _write_elements(
    x: Tensor, index_tuple: IndexTuple, updates: Tensor, reduction: Reduction
) -> Tensor:
    for indices, length in zip(index_tuple, x.shape, strict=False):
        _check_range(indices, length)
    if reduction == "none" and get_namespace(x, updates, *index_tuple) is np:
        written = np.array(x)
        written[index_tuple] = updates
        return written
    base = jnp.asarray(x, jnp.result_type(x, updates))
    updates = updates.astype(base.dtype)
    if reduction == "mean" and not is_float(base):
        with jax.enable_x64(True):  # The sum can overflow a dtype that holds the mean.
            dtype = np.uint64 if base.dtype.kind == "u" else np.int64
            total = base.astype(dtype).at[index_tuple].add(updates.astype(dtype))
            counts = jnp.ones(base.shape, dtype).at[index_tuple].add(1)
            return (total // counts).astype(base.dtype)
    if reduction in ("none", "max", "min"):
        return getattr(base.at[index_tuple], "set" if reduction == "none" else reduction)(updates)
    at, updates = (
        jnp.asarray(upcast_low_precision(base)).at[index_tuple],
        upcast_low_precision(updates),
    )
    y = at.multiply(updates) if reduction == "mul" else at.add(updates)
    if reduction == "mean":
        y /= jnp.ones(base.shape, jnp.int32).at[index_tuple].add(1)
    return y.astype(base.dtype)


def _make_element_indices(indices: Tensor, axis: int) -> IndexTuple:
    index_tuple: list[Tensor] = list(np.indices(indices.shape, sparse=True))
    index_tuple[axis] = indices
    return tuple(index_tuple)


def _make_slice_indices(indices: Tensor, batch_dims: int = 0) -> IndexTuple:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batch, *(indices[..., axis] for axis in range(indices.shape[-1])))


def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return _read_elements(x, _make_element_indices(indices, axis))


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    return _read_elements(x, _make_slice_indices(indices, batch_dims))


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction
) -> Tensor:
    return _write_elements(x, _make_element_indices(indices, axis), updates, reduction)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction) -> Tensor:
    if indices.shape[-1] == 0:  # An empty index tuple addresses the whole tensor.
        return _write_elements(
            x[None], (np.zeros(indices.shape[:-1], np.int32),), updates, reduction
        )[0]
    return _write_elements(x, _make_slice_indices(indices), updates, reduction)


def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Array:
    classes, labels = to_int(depth), jnp.asarray(indices).astype(jnp.int32)
    is_hot = jnp.where(labels < 0, labels + classes, labels)[..., None] == jnp.arange(classes)
    return jnp.where(jnp.moveaxis(is_hot, -1, axis), values[1], values[0])


def non_zero(x: Tensor) -> np.ndarray:
    return np.argwhere(np.asarray(x)).T  # The result's shape depends on the values.
