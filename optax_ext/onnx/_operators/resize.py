"""Resize, as one weighted sum of neighbours along each axis in turn.

`jax.image.resize` has only one of ONNX's six ways to map coordinates, and another cubic kernel.
The neighbours and their weights depend on shapes alone, so NumPy computes them while tracing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from optax_ext.onnx._operators.tensors import Tensor, is_float, promote_to_float32, to_int_tuple

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
# The last is our name for the rule of opset 10, which rounds down to enlarge and up to shrink.
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "opset_10"]
AspectRatio = Literal["stretch", "not_larger", "not_smaller"]

_ROUND: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Coordinates,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    keep_aspect_ratio_policy: AspectRatio,
    mode: Literal["nearest", "linear", "cubic"],
    nearest_mode: Rounding,
) -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    lengths = np.array([x.shape[axis] for axis in axes])
    factors, counts = _get_output_sizes(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.asarray(roi if crops else np.repeat([0, 1], len(axes)), float).reshape(2, -1).T
    y, outside = x if mode == "nearest" else promote_to_float32(x), np.zeros((), bool)
    for axis, length, factor, count, region in zip(
        axes, lengths.tolist(), factors, counts, regions, strict=True
    ):
        source = _get_source_coordinates(
            coordinate_transformation_mode, length, factor, count, *region
        )
        if np.array_equal(source, np.arange(length)):
            continue
        broadcast_shape = (-1,) + (1,) * (x.ndim - axis - 1)
        if mode == "nearest":
            rounding = _ROUND.get(nearest_mode, np.ceil if factor < 1 else np.floor)
            y = _take_clamped(y, rounding(source), axis)
        else:
            kernel_scale = max(1, 1 / factor) if antialias else 1
            taps, weights = _get_interpolation_taps(
                source, kernel_scale, cubic_coeff_a if mode == "cubic" else None
            )
            if exclude_outside:
                weights *= (taps >= 0) & (taps < length)
            weights = (weights / weights.sum(0)).astype(y.dtype)
            terms = [
                _take_clamped(y, t, axis) * w.reshape(broadcast_shape)
                for t, w in zip(taps, weights, strict=True)
            ]
            y = sum(terms[1:], terms[0])
        outside = outside | ((source < 0) | (source > length - 1)).reshape(broadcast_shape)
    if crops:
        y = jnp.where(outside, extrapolation_value, y)
    return (y if is_float(x) else jnp.round(y)).astype(x.dtype)


def _get_output_sizes(
    lengths: np.ndarray, scales: Tensor | None, sizes: Tensor | None, policy: AspectRatio
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale factor and the output length of each resized axis."""
    if sizes is None or not sizes.size:
        factors = np.asarray(scales, np.float32)
        return factors.astype(np.float64), (factors * lengths.astype(np.float32)).astype(np.int64)
    counts = np.array(to_int_tuple(sizes))
    factors = counts / lengths
    if policy == "stretch":
        return factors, counts
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return factors, (factors * lengths + 0.5).astype(np.int64)


def _get_source_coordinates(
    mode: Coordinates, length: int, factor: float, count: int, start: float, end: float
) -> np.ndarray:
    """Returns the input coordinate of each output element."""
    position = np.arange(count, dtype=np.float64)
    centered = (position + 0.5) / factor - 0.5
    match mode:
        case "half_pixel":
            source = centered
        case "half_pixel_symmetric":
            source = centered + (length - count / factor) / 2
        case "pytorch_half_pixel":
            source = centered if count > 1 else position
        case "align_corners":
            source = position * (length - 1) / max(1, count - 1)
        case "asymmetric":
            source = position / factor
        case "tf_half_pixel_for_nn":
            source = centered + 0.5
        case "tf_crop_and_resize":
            fraction = position / (count - 1) if count > 1 else position + 0.5
            source = (start + fraction * (end - start)) * (length - 1)
    return source.round(9)  # Rounding error just below an integer would select the wrong pixel.


def _get_interpolation_taps(
    source: np.ndarray, kernel_scale: float, cubic: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and weights, one row per tap, of a linear or of Keys' cubic kernel."""
    radius = math.ceil(kernel_scale * (1 if cubic is None else 2))
    taps = np.floor(source) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(taps - source) / kernel_scale
    if cubic is None:
        return taps, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return taps, np.select([d <= 1, d < 2], [near, far])


def _take_clamped(x: Tensor, positions: np.ndarray, axis: int) -> Tensor:
    """Returns the elements at `positions`, which are clamped to the axis."""
    length = x.shape[axis]
    indices, repeats = positions.clip(0, length - 1).astype(np.int32), len(positions) // length
    if np.array_equal(indices, np.arange(length).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)  # Its gradient is a sum, and not a slow scatter.
    return jnp.take(x, indices, axis, mode="clip")
