"""The experimental operators of ONNX's early releases, which ONNX Runtime still runs.

The `onnx` package has no schemas for them, so their attribute types and defaults are given here.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from onnx import AttributeProto

from optax_ext.onnx._operators.tensors import (
    Operator,
    Tensor,
    promote_to_float32,
    reshape_per_channel,
)


def apply_affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return (alpha * promote_to_float32(x) + beta).astype(x.dtype)


def crop_image(x: Tensor, *, border: Sequence[int], scale: Sequence[int] | None = None) -> Tensor:
    """`border` is (left, top, right, bottom), and `scale` is the output's (height, width)."""
    (left, top, right, bottom), (_, _, height, width) = border, x.shape
    if scale is not None:
        output_height, output_width = scale
        bottom, right = height - top - output_height, width - left - output_width
    if min(left, top, right, bottom, height - top - bottom, width - left - right) < 0:
        raise ValueError(f"border={border} and scale={scale} exceed the size {height} x {width}.")
    return x[:, :, top : height - bottom, left : width - right]


def scale_image(x: Tensor, *, bias: Sequence[float] | None = None, scale: float = 1.0) -> Tensor:
    if bias is not None and len(bias) != x.shape[1]:
        raise ValueError(f"bias has {len(bias)} values for {x.shape[1]} channels.")
    offsets = reshape_per_channel(np.asarray(bias or [0], np.float32), x)
    return (scale * promote_to_float32(x) + offsets).astype(x.dtype)


def apply_parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * jax.nn.softplus(beta * jnp.asarray(x))


def apply_scale(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return apply_affine(x, alpha=scale)


def apply_scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * jnp.tanh(beta * jnp.asarray(x))


_ALPHA_AND_BETA = {"alpha": AttributeProto.FLOAT, "beta": AttributeProto.FLOAT}
# The function of each operator, and the type of each of its attributes.
EXPERIMENTAL: dict[str, tuple[Operator, dict[str, AttributeProto.AttributeType]]] = {
    "Affine": (apply_affine, _ALPHA_AND_BETA),
    "Crop": (crop_image, {"border": AttributeProto.INTS, "scale": AttributeProto.INTS}),
    "ImageScaler": (scale_image, {"bias": AttributeProto.FLOATS, "scale": AttributeProto.FLOAT}),
    "ParametricSoftplus": (apply_parametric_softplus, _ALPHA_AND_BETA),
    "Scale": (apply_scale, {"scale": AttributeProto.FLOAT}),
    "ScaledTanh": (apply_scaled_tanh, _ALPHA_AND_BETA),
}
