"""Classifies dtypes, and chooses the dtypes of arithmetic and of updates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

PLACEHOLDER = np.dtype(np.uint8)
"""The dtype of a state array for a parameter that needs no such array."""

LOW_PRECISION = (np.dtype(jnp.bfloat16), np.dtype(np.float16))


def is_trainable(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def has_low_precision(tree: object) -> bool:
    """Whether `tree`, which may be a single array, has a bfloat16 or float16 leaf."""
    return any(getattr(leaf, "dtype", None) in LOW_PRECISION for leaf in jax.tree.leaves(tree))


def promote_dtypes(first: np.dtype, second: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(first, second)


def get_compute_dtype(dtype: np.dtype, *, real: bool = False) -> np.dtype:
    """float32, unless `dtype` is wider. With `real`, a complex dtype becomes that of its parts."""
    dtype = np.dtype(dtype if dtype.kind in "fc" and dtype.itemsize >= 4 else np.float32)
    return np.finfo(dtype).dtype if real else dtype


def upcast(x: Array) -> Array:
    return x.astype(get_compute_dtype(x.dtype))


def upcast_low_precision[T: Array | np.ndarray](x: T) -> T:
    return x.astype(np.float32) if has_low_precision(x) else x  # type: ignore[return-value]


def to_weak_type(x: Array) -> Array:
    """`x` with the same value, but promoted like a Python number: to the other operand's dtype."""
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def keep_update_dtype(gradient: Array, result: Array) -> Array:
    """`result`, a float32 function of `gradient`, typed to give the same `get_update_dtype`."""
    is_weak = gradient.dtype in LOW_PRECISION or jax.typeof(gradient).weak_type
    return to_weak_type(result) if is_weak and result.dtype == np.float32 else result


def get_update_dtype(gradient: Array | None, param_dtype: np.dtype) -> np.dtype:
    """The update dtype that both `optax.apply_updates` and `optax.apply_if_finite` expect."""
    if gradient is None or not (is_trainable(gradient.dtype) and is_trainable(param_dtype)):
        return param_dtype
    is_weak = jax.typeof(gradient).weak_type
    return (
        param_dtype
        if is_weak or gradient.dtype == param_dtype
        else promote_dtypes(gradient.dtype, param_dtype)
    )
