"""Operators that combine or rank the elements along axes."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from optax_ext._utils.arithmetic import safe_sqrt
from optax_ext._utils.dtypes import upcast_low_precision
from optax_ext.onnx._operators.tensors import (
    Operator,
    Static,
    Tensor,
    get_dtype_limits,
    get_namespace,
    is_float,
    make_axis_index,
    promote_to_float32,
    to_int,
    to_int_tuple,
)

Axes = tuple[int, ...] | None


def _make_reduction(reduce: Callable[[Tensor, Axes], Tensor]) -> Operator:
    """Returns the operator for `reduce`, which must keep the axes that it reduces."""

    def apply_operator(
        x: Tensor, axes: Static | None = None, *, keepdims: int, noop_with_empty_axes: int
    ) -> Tensor:
        explicit_axes = () if axes is None else to_int_tuple(axes)
        target_axes = explicit_axes if explicit_axes or noop_with_empty_axes else None
        y = reduce(upcast_low_precision(x), target_axes).astype(x.dtype)
        return y if keepdims else y.squeeze(target_axes)

    return apply_operator


def _sum_axes(x: Tensor, axes: Axes) -> Tensor:
    return x.sum(axes, keepdims=True)


def _compute_l2_norm(x: Tensor, axes: Axes) -> Array:
    # The derivative of sqrt is infinite at 0, where PyTorch gives the norm a gradient of 0.
    return safe_sqrt(jnp.square(promote_to_float32(x)).sum(axes, keepdims=True))


REDUCTIONS = {
    "ReduceL1": _make_reduction(lambda x, axes: _sum_axes(x * jnp.sign(x), axes)),
    "ReduceL2": _make_reduction(_compute_l2_norm),
    "ReduceLogSum": _make_reduction(lambda x, axes: jnp.log(_sum_axes(x, axes))),
    "ReduceLogSumExp": _make_reduction(
        lambda x, axes: jax.nn.logsumexp(promote_to_float32(x), axes, keepdims=True)
    ),
    "ReduceMax": _make_reduction(
        lambda x, axes: get_namespace(x).max(
            x, axes, keepdims=True, initial=get_dtype_limits(x.dtype)[0]
        )
    ),
    "ReduceMean": _make_reduction(lambda x, axes: x.mean(axes, keepdims=True)),
    "ReduceMin": _make_reduction(
        lambda x, axes: get_namespace(x).min(
            x, axes, keepdims=True, initial=get_dtype_limits(x.dtype)[1]
        )
    ),
    "ReduceProd": _make_reduction(lambda x, axes: x.prod(axes, keepdims=True)),
    "ReduceSum": _make_reduction(_sum_axes),
    "ReduceSumSquare": _make_reduction(lambda x, axes: _sum_axes(x * x, axes)),
}


def make_index_reduction(name: Literal["argmax", "argmin"]) -> Operator:
    def apply_operator(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        xp = get_namespace(x)
        searched = xp.flip(x, axis) if select_last_index else x
        indices = getattr(xp, name)(searched, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - indices if select_last_index else indices

    return apply_operator


def make_cumulative(name: Literal["cumsum", "cumprod"]) -> Operator:
    def apply_operator(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        xp, target_axes = get_namespace(x), to_int(axis)
        y = xp.flip(x, target_axes) if reverse else x
        if exclusive:
            start = xp.full_like(
                y[make_axis_index(target_axes, slice(1), x.ndim)], name == "cumprod"
            )
            y = xp.concatenate(
                [start, y[make_axis_index(target_axes, slice(-1), x.ndim)]], target_axes
            )
        y = upcast_low_precision(y)
        y = getattr(xp, name)(y, target_axes, dtype=y.dtype).astype(x.dtype)
        return xp.flip(y, target_axes) if reverse else y

    return apply_operator


def top_k(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Array, Array]:
    del sorted  # A sorted result is valid in both cases.
    # Unlike negation, the complement reverses the order of unsigned integers too.
    keys = x if largest else -x if is_float(x) else ~x
    _, indices = jax.lax.top_k(keys, to_int(k), axis=axis)
    return jnp.take_along_axis(x, indices, axis), indices.astype(int)
