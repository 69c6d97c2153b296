"""Convolution and pooling: the operators that slide a window over the spatial axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext.onnx._operators.depthwise import convolve_depthwise
from optax_ext.onnx._operators.tensors import (
    get_dtype_limits,
    promote_to_float32,
    reshape_per_channel,
)

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = Sequence[int] | None


class WindowOptions(TypedDict, total=False):
    """The attributes that position a window, apart from its size and automatic padding."""

    pads: Ints
    strides: Ints
    dilations: Ints
    ceil_mode: int


class WindowAxis(NamedTuple):
    """The window geometry along one axis. `ceil_padding` is the extra padding of `ceil_mode`."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_padding: int
    output_size: int

    @property
    def span(self) -> int:
        """The length of the input range that one tap, or kernel element, reads."""
        return (self.output_size - 1) * self.stride + 1


def _get_window_axes(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    auto_pad: AutoPad,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> list[WindowAxis]:
    rank, window_axes = len(sizes), []
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    axes = zip(
        sizes, kernel_shape, strides or ones, dilations or ones, pads[:rank], pads[rank:],
        strict=True,
    )  # fmt: skip
    for size, taps, stride, dilation, before, after in axes:
        extent = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = max(0, (size - 1) // stride * stride + extent - size)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        step_count, remainder = divmod(before + size + after - extent, stride)
        ceil_padding = 0
        if (
            ceil_mode
            and auto_pad == "NOTSET"
            and remainder
            and (step_count + 1) * stride < before + size
        ):
            step_count, ceil_padding = step_count + 1, stride - remainder
        if step_count < 0:
            raise ValueError(f"A window of {extent} does not fit in an axis of {size}.")
        window_axes.append(
            WindowAxis(taps, stride, dilation, before, after, ceil_padding, step_count + 1)
        )
    return window_axes


def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    **window: Unpack[WindowOptions],
) -> Array:
    window_axes = _get_window_axes(x.shape[2:], kernel_shape or w.shape[2:], auto_pad, **window)
    x, w = (operand.astype(jnp.result_type(x, w)) for operand in (x, w))
    if group == 1 and len(x) * math.prod(
        window_axis.output_size for window_axis in window_axes
    ) <= len(w):
        y = _multiply_patches(x, w, window_axes)
    else:
        strides, dilations = [s.stride for s in window_axes], [s.dilation for s in window_axes]
        padding = [(s.before, s.after) for s in window_axes]
        y = _convolve_groups(x, w, group, strides, padding, [1] * len(window_axes), dilations)
    return y if b is None else y + reshape_per_channel(b, y)


def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Array:
    """Convolves the input, dilated by `strides`, with the flipped kernel."""
    del kernel_shape  # It equals the spatial shape of `w`.
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        extent, extra = (taps - 1) * dilations[axis], output_padding[axis] if output_padding else 0
        before, after = (pads[axis], pads[axis + rank]) if pads else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            output_size = output_shape[axis - rank] if output_shape else size * strides[axis]
            total = (size - 1) * strides[axis] + extra + extent + 1 - output_size
            before = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
            after = total - before
        padding.append((extent - before, extent - after + extra))
    x, w = (operand.astype(jnp.result_type(x, w)) for operand in (x, w))
    kernel = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(kernel.reshape(-1, *kernel.shape[2:]), tuple(range(2, w.ndim)))
    y = _convolve_groups(x, kernel, group, [1] * rank, padding, strides, dilations)
    return y if b is None else y + reshape_per_channel(b, y)


def _multiply_patches(x: Array, w: Array, window_axes: list[WindowAxis]) -> Array:
    """XLA's convolution transposes the kernel on every call; a few patches cost less to copy."""
    patches = _reduce_windows(
        x, window_axes, lambda taps: jnp.stack(taps, -len(window_axes) - 1), 0
    )
    columns = jnp.moveaxis(patches, 0, w.ndim - 1)  # Channel, taps, batch, positions.
    return jnp.tensordot(w, columns, w.ndim - 1).swapaxes(0, 1)


def _convolve_groups(x: Array, w: Array, group: int, *window: Sequence[Any]) -> Array:
    """`window` has the strides, the padding, the input dilations and the kernel dilations."""
    arguments: list[Any] = [tuple(values) for values in window]

    def convolve_with_xla(x: Array, w: Array) -> Array:
        strides, padding, input_dilations, dilations = arguments
        return lax.conv_general_dilated(
            x, w, strides, padding, input_dilations, dilations, feature_group_count=group
        )

    if group == 1 or group != x.shape[1] or not x.size:
        return convolve_with_xla(x, w)
    return lax.platform_dependent(
        x, w, cpu=lambda x, w: convolve_depthwise(x, w, *arguments), default=convolve_with_xla
    )


def _reduce_windows(
    x: Array, window_axes: list[WindowAxis], combine: Callable[[list[Array]], Array], fill: float
) -> Array:
    """Combines each tap's slice, one axis at a time. A dilated `reduce_window` has no gradient."""
    padding = [(0, 0), (0, 0), *((s.before, s.after + s.ceil_padding) for s in window_axes)]
    x = jnp.pad(x, padding, constant_values=fill)
    for axis, window_axis in enumerate(window_axes, start=-len(window_axes)):
        starts = range(0, window_axis.taps * window_axis.dilation, window_axis.dilation)
        x = combine(
            [
                lax.slice_in_dim(x, i, i + window_axis.span, window_axis.stride, x.ndim + axis)
                for i in starts
            ]
        )
    return x


def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad,
    storage_order: int,
    **window: Unpack[WindowOptions],
) -> Array:
    del storage_order  # Concerns only the output of indices, which is rejected.
    window_axes = _get_window_axes(x.shape[2:], kernel_shape, auto_pad, **window)
    minimum, _ = get_dtype_limits(x.dtype)
    return _reduce_windows(
        x, window_axes, lambda taps: functools.reduce(jnp.maximum, taps), minimum
    )


def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad,
    count_include_pad: int,
    **window: Unpack[WindowOptions],
) -> Array:
    window_axes = _get_window_axes(x.shape[2:], kernel_shape, auto_pad, **window)
    counts = []
    for size, s in zip(x.shape[2:], window_axes, strict=True):
        taps = np.add.outer(np.arange(s.output_size) * s.stride, np.arange(s.taps) * s.dilation)
        is_included = np.pad(np.ones(size), (s.before, s.after), constant_values=count_include_pad)
        counts.append(np.pad(is_included, (0, s.ceil_padding))[taps].sum(axis=1))
    total = _reduce_windows(
        promote_to_float32(x), window_axes, lambda taps: functools.reduce(jnp.add, taps), 0
    )
    count = functools.reduce(np.multiply.outer, counts).astype(total.dtype)
    return (total / count).astype(x.dtype)


def global_average_pool(x: Array) -> Array:
    return jnp.mean(x, tuple(range(2, x.ndim)), keepdims=True)


def global_max_pool(x: Array) -> Array:
    return jnp.max(x, tuple(range(2, x.ndim)), keepdims=True)
