"""The Newton-Schulz iteration, which takes every singular value of a matrix towards 1."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from optax_ext import _xla
from optax_ext._engine.arguments import parse_choice, parse_dtype, parse_number, require_static
from optax_ext._utils.arithmetic import Scalar, abs_square, make_nonzero, safe_sqrt, sum_squares
from optax_ext._utils.trees import pytree_dataclass
from optax_ext._xla import cpu_newton_schulz, float16_newton_schulz
from optax_ext._xla.gram_iteration import Polynomials

Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]
"""How Muon scales a matrix before the Newton-Schulz iteration."""

Preset = Literal["standard", "dion", "polar_express"]
"""The name of a published set of Newton-Schulz coefficients."""

Coefficients = Preset | Sequence[ArrayLike] | Sequence[Sequence[ArrayLike]] | Array
"""A preset, one `(a, b, c)` for all iterations, or one such row for each iteration."""

STANDARD = (3.4445, -4.7750, 2.0315)
# Ahn et al., "Dion: Distributed Orthonormalized Updates", 2025, as Optax has them.
DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., "The Polar Express", 2025, arXiv:2505.16932, Algorithm 1.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_POLAR_EXPRESS_LIMIT = (1.875, -1.25, 0.375)
_MAX_NORM = 2.0**24  # The norm of a Gram matrix sums fourth powers, which must not overflow.
_MIN_OPTIMIZED_LENGTH = 128  # With a shorter side, the products take a negligible time.


@pytree_dataclass
class NewtonSchulz:
    """The settings of the iteration.

    Attributes:
        polynomials: Each `(a, b, c)` takes every singular value `s` to `a s + b s^3 + c s^5`.
        repeat_count: If the number of iterations is traced, how often the one polynomial applies.
        preconditioning: How the matrix is scaled so that no singular value exceeds 1.
        eps: Keeps that scale finite.
        dtype: The dtype of the matrix products, if the user chose one.
        allows_float16: Whether an accelerator may use float16 if `dtype` is None.
    """

    polynomials: Polynomials = (STANDARD,) * 5
    repeat_count: Array | None = None
    preconditioning: Preconditioning = "frobenius"
    eps: Scalar = 1e-8
    dtype: np.dtype | None = dataclasses.field(default=None, metadata={"static": True})
    allows_float16: bool = False

    def orthogonalize_matrix(self, x: Array) -> Array:
        """Approximates `u @ v` for the singular value decomposition `u, s, v` of `x`."""
        x, norm = _limit_norm(x)
        scale = self._compute_scale(x, norm)
        x, norm = x * scale, norm * scale.max()
        if self.repeat_count is not None:
            return lax.fori_loop(0, self.repeat_count.astype(int), lambda _, x: self._iterate(x), x)
        is_real = not jnp.iscomplexobj(x)
        if is_real and self.dtype == np.float16:
            return float16_newton_schulz.apply_polynomials(x, norm, self.polynomials)
        is_cast = self.dtype is not None and self.dtype != x.dtype
        if not is_real or min(x.shape) < _MIN_OPTIMIZED_LENGTH or is_cast:
            return self._iterate(x)

        def run_backend(backend: _xla.Backend) -> Array:
            if backend is _xla.CPU:
                return cpu_newton_schulz.apply_polynomials(x, self.polynomials)
            if backend is _xla.GPU and self._defaults_to_float16():
                return float16_newton_schulz.apply_polynomials(x, norm, self.polynomials)
            return self._iterate(x)

        return _xla.run_on_backend(run_backend)

    def _defaults_to_float16(self) -> bool:
        if not self.allows_float16 or self.dtype is not None:
            return False
        gain = float16_newton_schulz.compute_gain(self.polynomials)
        return not isinstance(gain, Array) and abs(gain) <= float16_newton_schulz.MAX_GAIN

    def _compute_scale(self, x: Array, norm: Array) -> Array:
        """A factor that bounds the singular values of `x` by 1. `norm` is its Frobenius norm."""
        eps, is_tall = make_nonzero(self.eps, x), x.shape[0] > x.shape[1]
        if self.preconditioning == "frobenius":
            return 1 / (norm + eps)
        if self.preconditioning == "spectral":
            return 1 / (jnp.linalg.norm(x, ord=2) + eps)
        gram = _compute_gram(x.T if is_tall else x)
        if self.preconditioning == "schatten":
            return lax.rsqrt(jnp.maximum(safe_sqrt(sum_squares(gram)), eps))
        scales = lax.rsqrt(jnp.maximum(abs(gram).sum(1, keepdims=True), eps))
        return scales.T if is_tall else scales

    def _iterate(self, x: Array) -> Array:
        """The iteration as it is published."""
        if x.shape[0] > x.shape[1]:
            return self._iterate(x.T).T
        y = x if self.dtype is None or jnp.iscomplexobj(x) else x.astype(self.dtype)
        for polynomial in self.polynomials:
            a, b, c = (jnp.asarray(coefficient, y.dtype) for coefficient in polynomial)
            gram = _compute_gram(y)
            y = a * y + (b * gram + c * (gram @ gram)) @ y
        return y.astype(x.dtype)


def _sum_last_axes(arrays: list[Array]) -> list[Array]:
    """Sums each array along its last axis, as one reduction, which stores none of them."""
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), (arrays[0].ndim - 1,))


def _limit_norm(x: Array) -> tuple[Array, Array]:
    """`x`, scaled down if its Frobenius norm exceeds `_MAX_NORM`, and the norm of the result.

    One pass sums the squares at three scales, so that one of the sums neither overflows nor
    underflows: Blue, "A Portable Fortran Program to Find the Euclidean Norm of a Vector", 1978.
    """
    ratio = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 8)
    squares = [abs_square(x * scale) for scale in (1 / ratio, 1, ratio)]
    low, middle, high = _sum_last_axes(_sum_last_axes(squares))
    is_large, is_small = middle > ratio, middle < 1 / ratio
    scale = jnp.where(is_large, 1 / ratio, jnp.where(is_small, ratio, 1)).astype(low.dtype)
    scaled_norm = safe_sqrt(jnp.where(is_large, low, jnp.where(is_small, high, middle)))
    factor = lax.stop_gradient(jnp.minimum(_MAX_NORM * scale / scaled_norm, 1))
    return x * factor, scaled_norm * (factor / scale)


def _compute_gram(x: Array) -> Array:
    return x @ x.T.conj()


def get_polar_express(step_count: int) -> Polynomials:
    """The paper divides the input of each step by 1.01 for safety, and that of the first twice."""
    margins = (1.01**2, *[1.01] * (len(_POLAR_EXPRESS) - 1))
    scaled = [
        (a / margin, b / margin**3, c / margin**5)
        for (a, b, c), margin in zip(_POLAR_EXPRESS, margins, strict=True)
    ]
    return (*scaled, *[_POLAR_EXPRESS_LIMIT] * step_count)[:step_count]


def _parse_step_count(ns_steps: ArrayLike) -> int:
    if not isinstance(require_static("ns_steps", ns_steps), numbers.Integral) or ns_steps < 1:  # type: ignore[operator]
        raise ValueError(f"ns_steps must be a whole number of at least 1, but is {ns_steps!r}.")
    return int(ns_steps)  # type: ignore[arg-type]


def _parse_polynomials(
    ns_coeffs: Coefficients, ns_steps: ArrayLike
) -> tuple[Polynomials, Array | None]:
    """The `polynomials` and the `repeat_count` of `NewtonSchulz`."""
    if isinstance(ns_coeffs, str):
        if parse_choice("ns_coeffs", ns_coeffs, get_args(Preset)) == "polar_express":
            return get_polar_express(_parse_step_count(ns_steps)), None
        ns_coeffs = DION if ns_coeffs == "dion" else STANDARD
    shape = jax.eval_shape(jnp.asarray, ns_coeffs).shape
    if shape[-1:] != (3,) or len(shape) > 2:
        raise ValueError(f"ns_coeffs must be a preset or have shape (3,) or (n, 3), not {shape}.")
    is_table = len(shape) == 2
    rows: Polynomials = tuple(
        tuple(parse_number("each of ns_coeffs", x, -math.inf) for x in row)  # type: ignore[misc, union-attr]
        for row in (ns_coeffs if is_table else [ns_coeffs])
    )
    if isinstance(ns_steps, Array):
        return rows, None if is_table else ns_steps
    step_count = _parse_step_count(ns_steps)
    if len(rows) > step_count:
        raise ValueError(
            f"ns_coeffs has a row for each of {len(rows)} iterations, but ns_steps is {ns_steps}. "
            f"Set ns_steps={len(rows)}."
        )
    return rows if is_table else rows * step_count, None


def parse_newton_schulz_arguments(
    ns_coeffs: Coefficients,
    ns_steps: ArrayLike,
    preconditioning: Preconditioning,
    eps: ArrayLike,
    newton_schulz_dtype: DTypeLike | None,
) -> NewtonSchulz:
    return NewtonSchulz(
        *_parse_polynomials(ns_coeffs, ns_steps),
        parse_choice("preconditioning", preconditioning, get_args(Preconditioning)),
        parse_number("eps", eps),
        parse_dtype("newton_schulz_dtype", newton_schulz_dtype, "32bit"),
    )
