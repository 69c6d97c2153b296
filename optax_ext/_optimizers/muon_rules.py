"""The update rules of Muon (Jordan et al., 2024) and of its variants.

In `matrix_axes`, `rows` are the input axes of a layer and `columns` its output axes. A neuron is
the vector of weights of one output.
"""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._optimizers.newton_schulz import NewtonSchulz
from optax_ext._utils.arithmetic import Scalar, make_nonzero
from optax_ext._utils.dtypes import LOW_PRECISION
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape, reduce_shape
from optax_ext._utils.trees import Arrays
from optax_ext._xla.matrix_sharding import map_matrices
from optax_ext.rules import (
    StateSpec,
    UpdateRule,
    abs_square,
    compute_bias_correction,
    safe_sqrt,
    update_average,
)

_MIN_NORM = 1e-7
_DEFAULT_NEURON_NORM = (
    0.33**0.5
)  # For zero weights, which have no norm to keep. As in AngularMuown.


def _compute_norm(x: Array, axes: Axes) -> Array:
    return safe_sqrt(abs_square(x).sum(axes, keepdims=True))


def _rescale_to_norm(x: Array, norm: Array, axes: Axes) -> Array:
    """`x`, scaled to have `norm` along `axes`. Zeros stay zeros."""
    old_norm = _compute_norm(x, axes)
    return x * (norm / jnp.where(old_norm == 0, 1, old_norm))


@dataclasses.dataclass(frozen=True)
class Muon(UpdateRule):
    """Without `scales_by_shape`, the direction is the orthogonalized momentum itself."""

    newton_schulz: NewtonSchulz = NewtonSchulz()  # noqa: RUF009
    beta: Scalar = 0.95
    nesterov: bool = True
    adaptive: bool = False
    consistent_rms: Scalar | None = None
    scales_by_shape: bool = True
    layer_axes: Axes = ()
    matrix_axes: MatrixAxes = MatrixAxes()  # noqa: RUF009

    elementwise = False
    uses_matrix_products = True

    @property
    def state_specs(self) -> dict[str, StateSpec]:
        return {"mu": StateSpec("signed")}

    def bind_axes(self, layer_axes: Axes, matrix_axes: MatrixAxes) -> Self:
        return dataclasses.replace(self, layer_axes=layer_axes, matrix_axes=matrix_axes)

    def adapt_to_dtype(self, param_dtype: np.dtype) -> Self:
        settings = dataclasses.replace(
            self.newton_schulz, allows_float16=param_dtype in LOW_PRECISION
        )
        return dataclasses.replace(self, newton_schulz=settings)

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        return state | {"mu": update_average(state["mu"], grad, self.beta)}

    def compute_direction(
        self, state: Arrays, grad: Array, param: Array, count: Array
    ) -> Array | tuple[Array, Arrays]:
        return self._orthogonalize_momentum(state, grad, count) * self._get_scale(grad.shape)

    def _orthogonalize_momentum(self, state: Arrays, grad: Array, count: Array) -> Array:
        bias = compute_bias_correction(self.beta, count)
        if self.nesterov:
            next_bias = compute_bias_correction(self.beta, count + 1)
            momentum = self.beta / next_bias * state["mu"] + (1 - self.beta) / bias * grad
        else:
            momentum = 1 / bias * state["mu"]
        result = map_matrices(self.newton_schulz.orthogonalize_matrix, momentum, self.matrix_axes)
        if self.adaptive:
            summed_axes = [axis for axis in range(grad.ndim) if axis not in self.layer_axes]
            result *= (momentum.conj() * result).sum(summed_axes, keepdims=True)
        return result

    def _get_fans(self, shape: Shape) -> list[int]:
        """The numbers of inputs and of outputs."""
        return [math.prod(shape[axis] for axis in axes) for axes in self.matrix_axes]

    def _get_scale(self, shape: Shape) -> Scalar:
        fan_in, fan_out = self._get_fans(shape)
        if self.consistent_rms is not None:
            return self.consistent_rms * max(fan_in, fan_out) ** 0.5
        return max(1, fan_out / max(fan_in, 1)) ** 0.5 if self.scales_by_shape else 1.0

    def _get_neuron_shape(self, shape: Shape) -> Shape:
        return reduce_shape(shape, self.matrix_axes.rows)

    @property
    def _element_axes(self) -> Axes:
        """The axes that index the elements of one matrix."""
        return self.matrix_axes.rows + self.matrix_axes.columns


@dataclasses.dataclass(frozen=True)
class NorMuon(Muon):
    """Li et al., "NorMuon: Making Muon more efficient and scalable", 2025, arXiv:2510.05491."""

    beta2: Scalar = 0.95

    @property
    def state_specs(self) -> dict[str, StateSpec]:
        return super().state_specs | {"neuron_nu": StateSpec("float32", self._get_neuron_shape)}

    def compute_direction(
        self, state: Arrays, grad: Array, param: Array, count: Array
    ) -> tuple[Array, Arrays]:
        direction = self._orthogonalize_momentum(state, grad, count)
        fan_in, _ = self._get_fans(grad.shape)
        squares = abs_square(direction).sum(self.matrix_axes.rows, keepdims=True)
        nu = update_average(state["neuron_nu"], squares / fan_in, self.beta2)
        factors = 1 / (safe_sqrt(nu) + 1e-10)
        # Both norms follow from the neurons' sums of squares, without another pass over the matrix.
        old_norm, new_norm = (
            safe_sqrt(x.sum(self.matrix_axes.columns, keepdims=True))
            for x in (squares, squares * factors**2)
        )
        factors *= old_norm / (new_norm + 1e-10) * self._get_scale(grad.shape)
        return direction * factors, {"neuron_nu": nu}


@dataclasses.dataclass(frozen=True)
class HyperballMuon(Muon):
    """Wen et al., "Fantastic Pretraining Optimizers and Where to Find Them 2.1", 2025."""

    @property
    def state_specs(self) -> dict[str, StateSpec]:
        radius = StateSpec(
            "float32", lambda shape: reduce_shape(shape, self._element_axes), self._compute_radius
        )
        return super().state_specs | {"radius": radius}

    def _compute_radius(self, param: Array) -> Array:
        norm, (_, fan_out) = _compute_norm(param, self._element_axes), self._get_fans(param.shape)
        return jnp.where(norm <= _MIN_NORM, _DEFAULT_NEURON_NORM * fan_out**0.5, norm)

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        direction = self._orthogonalize_momentum(state, grad, count)
        return _rescale_to_norm(direction, state["radius"], self._element_axes)

    def apply_direction(
        self, state: Arrays, direction: Array, param: Array, learning_rate: Array
    ) -> Array:
        moved = param - learning_rate * direction
        return _rescale_to_norm(moved, state["radius"], self._element_axes)


@dataclasses.dataclass(frozen=True)
class AngularMuon(Muon):
    """AngularMuown, from "Muown Implicitly Performs Angular Step-size Decay", arXiv:2606.23637.

    `gain_mu` and `gain_nu` are Adam's moments of the gains, with their bias corrected.
    """

    beta1: Scalar = 0.9
    beta2: Scalar = 0.95
    gain_eps: Scalar = 1e-8
    angular_decay: Scalar = 1e-3

    @property
    def state_specs(self) -> dict[str, StateSpec]:
        moment = StateSpec("float32", self._get_neuron_shape)
        gain = StateSpec("float32", self._get_neuron_shape, self._compute_initial_gain)
        return super().state_specs | {"gain": gain, "gain_mu": moment, "gain_nu": moment}

    def _compute_initial_gain(self, param: Array) -> Array:
        norm = _compute_norm(param, self.matrix_axes.rows)
        return jnp.where(norm <= _MIN_NORM, _DEFAULT_NEURON_NORM, norm)

    def _split_gradient(self, gain: Array, grad: Array, param: Array) -> tuple[Array, Array]:
        """The gradients of the gains and of the unit vectors. The latter is tangent to them."""
        gain_grad = (grad * param.conj()).real.sum(self.matrix_axes.rows, keepdims=True) / gain
        return gain_grad, gain * grad - gain_grad * param

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        gain_grad, unit_grad = self._split_gradient(state["gain"], grad, param)
        weight1, weight2 = (
            (1 - beta) / compute_bias_correction(beta, count) for beta in (self.beta1, self.beta2)
        )
        square = jnp.minimum(gain_grad**2, jnp.finfo(gain_grad.dtype).max / 2)
        return super().update_state(state, unit_grad, param, count) | {
            "gain_mu": update_average(state["gain_mu"], gain_grad, 1 - weight1),
            "gain_nu": update_average(state["gain_nu"], square, 1 - weight2),
        }

    @property
    def squares_gradient(self) -> bool:
        return True

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        _, unit_grad = self._split_gradient(state["gain"], grad, param)
        scale = self._get_scale(grad.shape) / (1 + self.angular_decay * (count - 1))
        return self._orthogonalize_momentum(state, unit_grad, count) * scale

    def apply_direction(
        self, state: Arrays, direction: Array, param: Array, learning_rate: Array
    ) -> tuple[Array, Arrays]:
        divisor = safe_sqrt(state["gain_nu"]) + make_nonzero(self.gain_eps, state["gain_nu"])
        gain = state["gain"] - learning_rate * state["gain_mu"] / divisor
        gain = jnp.copysign(jnp.maximum(abs(gain), _MIN_NORM), gain)
        moved = param * (1 / state["gain"]) - learning_rate * direction
        return _rescale_to_norm(moved, gain, self.matrix_axes.rows), {"gain": gain}
