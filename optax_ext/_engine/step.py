"""The inputs of `update_leaf`: what all leaves share at one step, and the arrays of one leaf."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.noise import NoiseClock
from optax_ext._storage.weight_formats import WeightFormat
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape
from optax_ext._utils.trees import Arrays, pytree_dataclass
from optax_ext._xla import REFERENCE, Backend
from optax_ext.rules import TrustRatio, UpdateRule, WeightDecay


class LeafInfo(NamedTuple):
    """The static description of a trainable parameter.

    Attributes:
        shape: The shape of the whole parameter.
        dtype: Its dtype.
        update_dtype: The dtype of its update.
        is_decayed: Whether weight decay applies to it.
        returns_param: Whether the result is the new parameter instead of an update.
        layer_axes: The axes along which it stacks independent layers.
        matrix_axes: The axes of its matrices, if the rule or the format needs them.
    """

    shape: Shape
    dtype: np.dtype
    update_dtype: np.dtype
    is_decayed: bool
    returns_param: bool
    layer_axes: Axes
    matrix_axes: MatrixAxes


@pytree_dataclass
class Leaf:
    """The arrays of one trainable parameter, or of a slice of it.

    Attributes:
        seed: The `uint32` seed of its rounding noise, if a format needs one.
        gradient: The gradient, as it was passed.
        stored: Its fields of the moment format.
        param: The parameter, or None if `update` was called without it.
        extension: Its master copy or its residual, if it has one.
        info: Its description.
        offsets: For a slice, its start along each sliced axis.
    """

    seed: Array | np.uint32 | None
    gradient: Array
    stored: Arrays
    param: Array | None
    extension: Array | None
    info: LeafInfo = dataclasses.field(metadata={"static": True})
    offsets: dict[int, Array] = dataclasses.field(default_factory=dict)


@pytree_dataclass
class Step:
    """What all leaves of one precision share at one step. Schedules have been evaluated.

    The first eight attributes are the arguments of `make_optimizer`.

    Attributes:
        count: The step number, as a float.
        is_elementwise: Whether a leaf may be reshaped, apart from any trust ratio.
        old_ratio_unit: The `ratio_unit` of the codes that are read.
        ratio_unit: That of the codes that are written.
        moment_clock: The clock of the moments' rounding noise.
        weight_clock: That of the weights' rounding noise.
        enabled: If given and false, the step changes nothing.
        backend: The workarounds for the platform that this trace is for.
    """

    rule: UpdateRule
    learning_rate: Array
    weight_decays: tuple[WeightDecay, ...]
    trust_ratio: TrustRatio | None
    maximize: bool
    skip_nonfinite: bool
    moment_format: MomentFormat
    weight_format: WeightFormat
    count: Array
    is_elementwise: bool
    old_ratio_unit: Array | None
    ratio_unit: Array | None
    moment_clock: NoiseClock | None
    weight_clock: NoiseClock | None
    enabled: Array | None
    backend: Backend = REFERENCE

    def get_independent_axes(self, info: LeafInfo) -> Axes:
        """The axes along which slices of a leaf can be updated separately."""
        rank = len(info.shape)
        is_local = self.rule.elementwise and self.trust_ratio is None
        axes = set(range(rank) if is_local else info.layer_axes)
        if self.moment_format.scale_fields:
            axes &= set(info.matrix_axes.get_batch_axes(rank))
        for x in jax.tree.leaves((self.rule, self.learning_rate)):
            axes -= {rank - np.ndim(x) + i for i, length in enumerate(np.shape(x)) if length > 1}
        return tuple(sorted(axes))
