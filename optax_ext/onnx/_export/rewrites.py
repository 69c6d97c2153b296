"""The JAX primitives that ONNX lacks, each as a JAX function of simpler primitives.

A rewrite takes the primitive's operands and parameters. It raises `NotImplementedError` for a
dtype that it does not cover.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from optax_ext.onnx._export import bits
from optax_ext.onnx._operators.tensors import get_dtype_limits

Rewrite = Callable[..., Array | Sequence[Array]]
BinaryFunction = Callable[[Array, Array], Array]
_LN_2 = float(np.log(2))


def _compute_log1p(x: Array, **_: Any) -> Array:
    # The quotient cancels the rounding error of 1 + x, which dominates for a small x.
    rounded = 1 + x
    corrected = jnp.log(rounded) * (x / (rounded - 1))
    return jnp.where((rounded == 1) | (x == np.inf), x, corrected)


def _compute_log2(x: Array, **_: Any) -> Array:
    # The result must be exact at a power of two, where a caller may take its floor.
    estimate = jnp.log(x) / _LN_2
    nearest = jnp.round(estimate)
    return jnp.where(jnp.exp2(nearest) == x, nearest, estimate)


def _compute_integer_power(x: Array, y: int) -> Array:
    product = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _compute_atan2(y: Array, x: Array) -> Array:
    # The quotients 0 / 0 and inf / inf are NaN, but their angles are defined.
    ratio = jnp.where(y == 0, 0, jnp.where(abs(y) == abs(x), 1, abs(y / x)))
    angle = jnp.where((x < 0) | (1 / x < 0), np.pi - jnp.arctan(ratio), jnp.arctan(ratio))
    return jnp.where(jnp.isnan(x), x, angle) * jnp.where((y < 0) | (1 / y < 0), -1, 1)


def _compute_sinpi(x: Array, **_: Any) -> Array:
    nearest = jnp.round(x)
    return jnp.sin(np.pi * (x - nearest)) * (1 - 2 * abs(jnp.fmod(nearest, 2)))


def _compute_cospi(x: Array, **_: Any) -> Array:
    return _compute_sinpi(0.5 - abs(x - 2 * jnp.round(x / 2)))


def _evaluate_polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


def _reduce_pairwise(
    combine: Callable[..., Sequence[Array]],
    operands: Sequence[Array],
    identities: Sequence[Array],
    axes: Sequence[int],
) -> Sequence[Array]:
    """Combines the two halves of the reduced axes until one row remains."""
    rank = len(axes)
    rows = [lax.collapse(jnp.moveaxis(x, axes, range(rank)), 0, rank) for x in operands]
    initial = [jnp.full(x.shape[1:], value) for x, value in zip(rows, identities, strict=True)]
    while half := len(rows[0]) // 2:
        pairs = jax.vmap(combine)(*(x[:half] for x in rows), *(x[half : 2 * half] for x in rows))
        rows = [jnp.concatenate([y, x[2 * half :]]) for x, y in zip(rows, pairs, strict=True)]
    return combine(*(x[0] for x in rows), *initial) if len(rows[0]) else initial


def _reduce_with_jaxpr(
    *arguments: Array, jaxpr: ClosedJaxpr, dimensions: Sequence[int], **_: Any
) -> Sequence[Array]:
    count, combine = len(arguments) // 2, jaxpr_as_fun(jaxpr)
    for _axis in range(arguments[0].ndim - len(dimensions)):
        combine = jax.vmap(combine)
    return _reduce_pairwise(combine, arguments[:count], arguments[count:], dimensions)


def _make_reduction(combine: BinaryFunction, get_identity: Callable[[np.dtype], Any]) -> Rewrite:
    def reduce_axes(x: Array, *, axes: Sequence[int], **_: Any) -> Sequence[Array]:
        identity = jnp.asarray(get_identity(x.dtype), x.dtype)
        return _reduce_pairwise(lambda a, b: [combine(a, b)], [x], [identity], axes)

    return reduce_axes


def _make_prefix_scan(combine: BinaryFunction) -> Rewrite:
    def scan_axis(x: Array, *, axis: int, reverse: bool) -> Array:
        y, offset = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0), 1
        while offset < len(y):
            y, offset = jnp.concatenate([y[:offset], combine(y[:-offset], y[offset:])]), 2 * offset
        return jnp.moveaxis(y[::-1] if reverse else y, 0, axis)

    return scan_axis


def _make_index_reduction(find_extremum: Callable[..., Array]) -> Rewrite:
    def find_index(x: Array, *, axes: Sequence[int], index_dtype: np.dtype) -> Array:
        (axis,), is_nan = axes, jnp.isnan(x)
        is_extremum = x == find_extremum(x, axis, keepdims=True)
        is_match = jnp.where(is_nan.any(axis, keepdims=True), is_nan, is_extremum)
        indices = lax.broadcasted_iota(index_dtype, x.shape, axis)
        return jnp.where(is_match, indices, x.shape[axis]).min(axis)

    return find_index


def _split_axis(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in bounds]


def _pad_axes(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (before, after, interior) in enumerate(padding_config):
        rows = jnp.moveaxis(x, axis, 0)
        count, shape = len(rows), rows.shape[1:]
        if interior and count:
            spaced = jnp.concatenate([rows[:, None], jnp.full((count, interior, *shape), fill)], 1)
            rows = lax.collapse(spaced, 0, 2)[:-interior]
        head, tail = (jnp.full((max(width, 0), *shape), fill) for width in (before, after))
        rows = jnp.concatenate([head, rows, tail])
        x = jnp.moveaxis(rows[max(-before, 0) : len(rows) + min(after, 0)], 0, axis)
    return x


REWRITES: dict[str, Rewrite] = {
    "acospi": lambda x, **_: jnp.arccos(x) / np.pi,
    "argmax": _make_index_reduction(jnp.max),
    "argmin": _make_index_reduction(jnp.min),
    "asinpi": lambda x, **_: jnp.arcsin(x) / np.pi,
    "atan2": _compute_atan2,
    "atan2pi": lambda y, x, **_: jnp.arctan2(y, x) / np.pi,
    "atanpi": lambda x, **_: jnp.arctan(x) / np.pi,
    "bitcast_convert_type": bits.reinterpret_bits,
    "cbrt": lambda x, **_: jnp.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "clz": bits.count_leading_zeros,
    "cospi": _compute_cospi,
    "cumlogsumexp": _make_prefix_scan(jnp.logaddexp),
    "cummax": _make_prefix_scan(lax.max),
    "cummin": _make_prefix_scan(lax.min),
    "cumprod": _make_prefix_scan(lax.mul),
    "cumsum": _make_prefix_scan(lax.add),
    "exp2": lambda x, **_: jnp.power(2, x),
    "exp2m1": lambda x, **_: jnp.where(abs(x) < 1, jnp.expm1(x * _LN_2), jnp.exp2(x) - 1),
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),  # No cancellation near zero.
    "fmuladd": lambda a, b, c: a * b + c,
    "ge": lambda a, b: (a > b) | (a == b),
    "integer_pow": _compute_integer_power,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "le": lambda a, b: (a < b) | (a == b),
    "log1p": _compute_log1p,
    "log2": _compute_log2,
    "log2p1": lambda x, **_: jnp.where(abs(x) < 0.5, jnp.log1p(x) / _LN_2, _compute_log2(1 + x)),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "ne": lambda a, b: ~(a == b),
    "nextafter": bits.find_next_float,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pad": _pad_axes,
    "polynomial": _evaluate_polynomial,
    "population_count": bits.count_set_bits,
    "reduce": _reduce_with_jaxpr,
    "reduce_precision": bits.reduce_precision,
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "shift_right_arithmetic": bits.shift_right_arithmetic,
    "sinpi": _compute_sinpi,
    "split": _split_axis,
    "square": lambda x: x * x,
    "tanpi": lambda x, **_: _compute_sinpi(x) / _compute_cospi(x),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}

# For integers and booleans. ONNX has no bitwise reductions, and it does not specify that an integer
# sum or product wraps around on overflow, as a checksum requires.
INTEGER_REWRITES: dict[str, Rewrite] = {
    "reduce_and": _make_reduction(lax.bitwise_and, lambda dtype: ~np.zeros((), dtype)),
    "reduce_max": _make_reduction(lax.max, lambda dtype: get_dtype_limits(dtype)[0]),
    "reduce_min": _make_reduction(lax.min, lambda dtype: get_dtype_limits(dtype)[1]),
    "reduce_or": _make_reduction(lax.bitwise_or, lambda _: 0),
    "reduce_prod": _make_reduction(lax.mul, lambda _: 1),
    "reduce_sum": _make_reduction(lax.add, lambda _: 0),
    "reduce_xor": _make_reduction(lax.bitwise_xor, lambda _: 0),
}
