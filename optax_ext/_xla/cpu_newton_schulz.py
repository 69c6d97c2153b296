"""The Newton-Schulz iteration with half the multiplications, for a CPU.

It uses the Gram matrix, and computes only the lower blocks of each symmetric product.
"""

import jax.numpy as jnp
from jax import Array

from optax_ext._xla.cpu import BranchSequence
from optax_ext._xla.gram_iteration import Polynomials, compute_factor, split_segments

_MIN_BLOCK_LENGTH = 128
_MAX_BLOCK_COUNT = 4


def _multiply_symmetric(a: Array, b: Array) -> Array:
    """`a @ b.T`, which is known to be symmetric, from the blocks on and below its diagonal."""
    count = max(min(len(a) // _MIN_BLOCK_LENGTH, _MAX_BLOCK_COUNT), 1)
    parts = [slice(len(a) * i // count, len(a) * (i + 1) // count) for i in range(count)]
    lower = {(i, j): a[parts[i]] @ b[parts[j]].T for i in range(count) for j in range(i + 1)}
    return jnp.block(
        [[lower[i, j] if j <= i else lower[j, i].T for j in range(count)] for i in range(count)]
    )


def _iterate_on_gram_matrix(x: Array, polynomials: Polynomials) -> Array:
    if x.shape[0] > x.shape[1]:
        return _iterate_on_gram_matrix(x.T, polynomials).T
    for segment in split_segments(polynomials, x.shape):
        x = compute_factor(_multiply_symmetric(x, x), segment, _multiply_symmetric) @ x
    return x


def apply_polynomials(x: Array, polynomials: Polynomials) -> Array:
    """Applies each polynomial to the singular values of the real matrix `x`."""
    # Outside a branch, XLA would interleave the leaves, each with scratch memory of its own.
    return BranchSequence().run_branch(lambda: _iterate_on_gram_matrix(x, polynomials))
