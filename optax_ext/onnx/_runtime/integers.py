"""Keeps ONNX's int64 arithmetic exact, although JAX downcasts integers to 32 bits by default.

Most integers in a model are indices, and stay 32-bit. An operator that can overflow,
such as a product, runs under `jax.enable_x64`, and so does integer arithmetic on its result.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.onnx._operators.tensors import Tensor, is_float

# The operators whose integer result can be larger than their operands.
OVERFLOWING_OPERATORS = frozenset({
    "Add", "BitShift", "BitwiseNot", "Cast", "CastLike", "CumProd", "CumSum", "Einsum", "Gemm",
    "MatMul", "Mul", "Pow", "ReduceL1", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum",
    "ReduceSumSquare", "ScatterElements", "ScatterND", "Sub", "Sum",
})  # fmt: skip


def needs_64_bits(x: object) -> bool:
    """Whether `x` holds 64-bit integers that JAX would truncate to 32 bits."""
    if not isinstance(x, Tensor) or x.dtype not in (np.int64, np.uint64):
        return False
    if (canonical_dtype := jax.dtypes.canonicalize_dtype(x.dtype)) == x.dtype:
        return False
    return isinstance(x, jax.Array) or bool(np.any(x.astype(canonical_dtype) != x))


def convert_to_jax(x: Tensor) -> jax.Array:
    if not needs_64_bits(x):
        return jnp.asarray(x)
    with jax.enable_x64(True):
        return jnp.asarray(_copy_constant(x))


def call_with_exact_integers[Result](
    function: Callable[..., Result], operands: Sequence[Tensor | None], may_overflow: bool
) -> Result:
    if not may_overflow and not any(map(needs_64_bits, operands)):
        return function(*operands)
    floats = [x for x in operands if isinstance(x, Tensor) and is_float(x)]
    if floats and not may_overflow:
        # An integer operand of a float operator is an index, so saturation keeps it out of range.
        return function(
            *jax.tree.map(lambda x: _saturate_integers(x) if needs_64_bits(x) else x, operands)
        )
    with jax.enable_x64(True):
        return function(
            *jax.tree.map(_upcast_integers if may_overflow else _copy_constant, operands)
        )


def _copy_constant(x: Tensor) -> Tensor:
    # A trace caches a NumPy constant by identity, with the dtype of its first use.
    return x.copy() if isinstance(x, np.ndarray) else x


def _upcast_integers(x: Tensor) -> Tensor:
    dtype = {np.dtype(np.int32): np.int64, np.dtype(np.uint32): np.uint64}.get(x.dtype)
    return _copy_constant(x) if dtype is None else x.astype(dtype)


def _saturate_integers(x: Tensor) -> Tensor:
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
    with jax.enable_x64(True):
        return x.clip(limits.min, limits.max).astype(limits.dtype)
