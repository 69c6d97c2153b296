"""Products of matrices."""

import jax.numpy as jnp
from jax import Array

from optax_ext.onnx._operators.tensors import Tensor


def matmul(a: Tensor, b: Tensor) -> Array:
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # With several batch axes, XLA's CPU back end copies both operands of the weight's gradient.
        return jnp.matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    return jnp.matmul(a, b)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    product = jnp.matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = _scale_tensor(product, alpha)
    return (y if c is None or beta == 0 else y + _scale_tensor(c, beta)).astype(product.dtype)


def _scale_tensor(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else jnp.multiply(x, factor)  # Keeps integers exact.


def einsum(*operands: Tensor, equation: str) -> Array:
    return jnp.einsum(equation, *operands)
