"""Normalization layers.

ONNX defines layer and group normalization as functions, but with the variance as E[x²] - E[x]².
In float32 that is negative, and the result NaN, once the mean is about 1,000 standard deviations.
"""

import jax.numpy as jnp
from jax import Array, lax

from optax_ext.onnx._operators.tensors import Tensor, promote_to_float32, reshape_per_channel


def _standardize_axes(x: Tensor, first_axis: int, epsilon: float) -> tuple[Array, Array, Array]:
    """Returns `x` standardized over the axes from `first_axis` on, its mean and 1 / deviation."""
    promoted, axes = promote_to_float32(x), tuple(range(x.ndim)[first_axis:])
    mean = promoted.mean(axes, keepdims=True)
    centered = promoted - mean
    inverse_std = lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + epsilon)
    return centered * inverse_std, mean, inverse_std


def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Array, Array, Array]:
    del stash_type  # The statistics are in float32 at least.
    y, mean, inverse_std = _standardize_axes(x, axis, epsilon)
    y = y * scale if bias is None else y * scale + bias
    return y.astype(x.dtype), mean, inverse_std


def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int
) -> Array:
    del stash_type  # The statistics are in float32 at least.
    y, _, _ = _standardize_axes(x.reshape(len(x), num_groups, -1), 2, epsilon)
    return (
        y.reshape(x.shape) * reshape_per_channel(scale, x) + reshape_per_channel(bias, x)
    ).astype(x.dtype)


def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Array:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon, stash_type=1)


def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Tensor, ...]:
    promoted = promote_to_float32(x)
    running: list[Tensor] = []
    if training_mode:
        axes = (0, *range(2, x.ndim))
        stored, (mean, var) = (mean, var), (jnp.mean(promoted, axes), jnp.var(promoted, axes))
        for old, new in zip(stored, (mean, var), strict=True):
            running.append((momentum * old + (1 - momentum) * new).astype(old.dtype))
    gain = scale * lax.rsqrt(var.astype(promoted.dtype) + epsilon)
    y = (promoted - reshape_per_channel(mean, x)) * reshape_per_channel(
        gain, x
    ) + reshape_per_channel(bias, x)
    return y.astype(x.dtype), *running


def local_response_normalization(
    x: Tensor, *, alpha: float, beta: float, bias: float, size: int
) -> Tensor:
    padding = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = jnp.pad(jnp.square(promote_to_float32(x)), padding)
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return (x * jnp.power(bias + alpha / size * total, -beta)).astype(x.dtype)


def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    powers = (jnp.abs(promote_to_float32(x)) ** p).sum(axis, keepdims=True)
    return (x * jnp.where(powers == 0, 1, powers) ** (-1 / p)).astype(x.dtype)
