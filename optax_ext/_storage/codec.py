"""The interface of a codec, which stores one or two state arrays in one field of the state."""

import abc
import dataclasses
import math
from typing import ClassVar

import numpy as np
from jax import Array

from optax_ext._storage.noise import Noise
from optax_ext._utils.matrix_axes import Axes, MatrixAxes
from optax_ext._utils.trees import Arrays


@dataclasses.dataclass(frozen=True)
class Codec(abc.ABC):
    """Checkpoints hold a codec's field names and bits, so changing either needs a migration.

    Attributes:
        field: The field of the state that holds the codes.
        names: The rule's names for the arrays that it stores.
        gradient_limit: Gradients are clamped to this, so that the arrays stay in the codec's range.
        is_stochastic: Whether `encode_arrays` uses its noise.
        scale_fields: The fields of the state that hold its scales.
    """

    field: str
    names: tuple[str, ...]
    gradient_limit: float = dataclasses.field(default=math.inf, kw_only=True)
    is_stochastic: bool = dataclasses.field(default=True, kw_only=True)
    scale_fields: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    code_dtype: ClassVar[type]

    def get_dtype(self, param_dtype: np.dtype) -> np.dtype:
        """The dtype of `field` for a trainable parameter of `param_dtype`."""
        return np.dtype(self.code_dtype)

    def get_scale_axes(self, matrix_axes: MatrixAxes) -> dict[str, Axes]:
        """For each of `scale_fields`, the axes along which elements share a scale."""
        return {}

    @abc.abstractmethod
    def decode_arrays(self, stored: Arrays, ratio_unit: Array | None) -> Arrays:
        """The arrays of `names`, from one parameter's fields. Only a pair uses `ratio_unit`."""

    @abc.abstractmethod
    def encode_arrays(
        self, arrays: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise
    ) -> Arrays:
        """New values for `field` and `scale_fields`, with the shapes and dtypes in `stored`."""
