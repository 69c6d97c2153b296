"""Arithmetic, comparison, logic and conversion, one element at a time."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from onnx import helper

from optax_ext._utils.dtypes import has_low_precision, upcast_low_precision
from optax_ext.onnx._operators.tensors import (
    Operator,
    Tensor,
    get_broadcast_namespace,
    get_namespace,
    is_float,
    promote_to_float32,
)


def make_ufunc(name: str) -> Operator:
    """Returns the function that NumPy and `jax.numpy` both have under `name`."""

    def apply_operator(*operands: Tensor) -> Tensor:
        return getattr(get_broadcast_namespace(*operands), name)(*operands)

    return apply_operator


def make_variadic(name: str) -> Operator:
    def apply_operator(*operands: Tensor) -> Tensor:
        return functools.reduce(getattr(get_broadcast_namespace(*operands), name), operands)

    return apply_operator


def mean(*operands: Tensor) -> Tensor:
    total = functools.reduce(jnp.add, map(promote_to_float32, operands))
    return (total / len(operands)).astype(jnp.result_type(*operands))


def sum_operands(*operands: Tensor) -> Tensor:
    total = functools.reduce(
        get_broadcast_namespace(*operands).add, map(upcast_low_precision, operands)
    )
    if all(map(has_low_precision, operands)):
        return total.astype(jnp.result_type(*operands))
    return total


def absolute(x: Tensor) -> Tensor:
    xp = get_namespace(x)
    return xp.where(x == 0, xp.zeros_like(x), xp.abs(x))  # At 0, PyTorch's gradient is 0, JAX's 1.


@jax.custom_jvp
def _divide_floats(a: Tensor, b: Tensor) -> Array:
    return jnp.divide(a, b)


@_divide_floats.defjvp
def _differentiate_division(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # JAX's own rule multiplies by b ** -2, which overflows long before the derivative does.
    (a, b), (da, db) = primals, tangents
    quotient = _divide_floats(a, b)
    return quotient, (da - quotient * db) / b


def div(a: Tensor, b: Tensor) -> Tensor:
    xp = get_broadcast_namespace(a, b)
    if not is_float(a):
        return (a - xp.fmod(a, b)) // b  # ONNX rounds towards zero, and `//` rounds down.
    return _divide_floats(a, b) if isinstance(b, Array) else xp.divide(a, b)


def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    xp = get_broadcast_namespace(a, b)
    if fmod:
        return xp.fmod(a, b)
    return xp.copysign(xp.mod(a, b), b) if is_float(a) else xp.mod(a, b)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(base, Array) and isinstance(exponent, np.ndarray) and exponent.size == 1:
        exponent_value = float(exponent.item())
        if exponent_value.is_integer() and 0 <= exponent_value <= 8 and exponent.ndim <= base.ndim:
            return lax.integer_pow(
                base, int(exponent_value)
            )  # Products are much faster than `pow`.
    return get_broadcast_namespace(base, exponent).power(base, exponent).astype(base.dtype)


def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    # At a bound the gradient of `x` is 0, the subgradient of least norm, as for Relu and for
    # PyTorch's `clamp` and `hardtanh`. `jnp.clip` would give 0.5.
    xp, y = get_namespace(x, low, high), x
    if low is not None:
        y = xp.where(y <= low, low.reshape(()), y)
    if high is not None:
        y = xp.where(y >= high, high.reshape(()), y)
    return y.astype(x.dtype)


def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


def bit_shift(x: Tensor, bits: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    xp = get_broadcast_namespace(x, bits)
    return (xp.left_shift if direction == "LEFT" else xp.right_shift)(x, bits)


def cast(x: Tensor, *, to: int, **float8_options: int | str) -> Tensor:
    return _convert_dtype(x, helper.tensor_dtype_to_np_dtype(to))


def cast_like(x: Tensor, like: Tensor, **float8_options: int | str) -> Tensor:
    return _convert_dtype(x, like.dtype)


def _convert_dtype(x: Tensor, dtype: np.dtype) -> Tensor:
    return x.astype(jax.dtypes.canonicalize_dtype(dtype) if isinstance(x, Array) else dtype)
