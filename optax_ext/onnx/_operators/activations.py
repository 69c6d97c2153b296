"""The activations whose definitions in ONNX overflow, or have another gradient than PyTorch's."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext.onnx._operators.tensors import Operator, Tensor, promote_to_float32


def selu(x: Tensor, *, alpha: float, gamma: float) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _compute_softmax(x: Tensor, axis: int) -> Array:
    return jax.nn.softmax(x, axis)


@_compute_softmax.defjvp
def _differentiate_softmax(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Attention masks a whole row with -inf, and then replaces the row's NaN with 0. The usual
    # rule would multiply that row's zero gradient by NaN, and make every weight's gradient NaN.
    y = _compute_softmax(primals[0], axis)
    p = jnp.where(jnp.isnan(y), 0, y)
    return y, p * (tangents[0] - (p * tangents[0]).sum(axis, keepdims=True))


def softmax(x: Tensor, *, axis: int) -> Array:
    return _compute_softmax(x, axis)


def log_softmax(x: Tensor, *, axis: int) -> Array:
    """Excludes the maximum's term of 1 from the sum, so that a small loss does not round to 0."""
    shifted = promote_to_float32(x) - lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    # XLA may compute `shifted` twice and round it differently, so `shifted == 0` is not reliable.
    is_maximum = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim) == x.argmax(
        axis, keepdims=True
    )
    others = jnp.where(is_maximum, jnp.expm1(shifted), jnp.exp(shifted)).sum(axis, keepdims=True)
    return (shifted - jnp.log1p(others)).astype(x.dtype)


def flatten_trailing_axes(normalize: Operator) -> Operator:
    """Before opset 13, a softmax covers `axis` and every axis after it."""

    def normalize_flattened(x: Tensor, *, axis: int) -> Array:
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return jnp.asarray(normalize(rows, axis=-1)).reshape(x.shape)

    return normalize_flattened
