"""The noise of stochastic rounding: a function of the step, the leaf and the element's index.

It costs a few integer operations an element, needs no random key, and is the same on any mesh.

From step to step, each element's noise is a Weyl sequence, which advances by an irrational fraction
of the range. That is more uniform than independent samples, so a slowly changing value accumulates
less error. A plain Weyl sequence would resonate with periodic data, so `NoiseClock` permutes it.
"""

import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from optax_ext._utils.arithmetic import use_instructions
from optax_ext._utils.matrix_axes import Shape

u32 = np.uint32
_HASH_MULTIPLIER = 0x85EB_CA6B
_STEPS_BETWEEN_JUMPS = 2**14  # A jump every 1,024 steps would add 5% to the noise of "8bit".
_MIN_QUADRATIC_ROW_LENGTH = 64

MOMENT_SHUFFLE_BITS = 6
WEIGHT_SHUFFLE_BITS = 4  # Weights change slowly, so they benefit from a more uniform sequence.


class Stream(enum.Enum):
    """The increments of a Weyl sequence per step and per element, as fractions of 2^32.

    Each is the fractional part of a different irrational, so that no two streams are correlated.
    """

    MAGNITUDE = (0x9E37_79B9, 0x6A09_E667)
    MOMENT = (0xA54F_F53B, 0x510E_527F)
    WEIGHT = (0xBB67_AE85, 0x9B05_688D)

    def __init__(self, step_increment: int, element_increment: int) -> None:
        self.step_increment, self.element_increment = u32(step_increment), u32(element_increment)


def hash_integer(x: Array) -> Array:
    x = (x + u32(_HASH_MULTIPLIER)) * u32(_HASH_MULTIPLIER)
    x = (x ^ x >> u32(15)) * u32(_HASH_MULTIPLIER)
    return x ^ x >> u32(13)


class NoiseClock(NamedTuple):
    """The two `uint32` scalars that determine all the noise of one step.

    Attributes:
        position: The index into the Weyl sequences.
        multiplier: A random odd number, negated at every second step.
    """

    position: Array
    multiplier: Array


def make_clock(count: Array, shuffle_bits: int) -> NoiseClock:
    """The clock at step `count`. Each block of 2^`shuffle_bits` steps has its own permutation.

    A value that changes within a block sees random samples, and a slower one the uniform sequence.
    The sequence also jumps to a random position periodically, so that no long period matches it.
    """
    count, block_mask = count.astype(u32), u32(2**shuffle_bits - 1)
    block_start = count & ~block_mask
    key, offset = hash_integer(block_start), count
    for shift in (0, 16):
        offset = (offset * (key >> u32(shift) | u32(1)) + (key >> u32(shift + 8))) & block_mask
        offset ^= offset >> u32(shuffle_bits // 2)
    jump = hash_integer(count | u32(_STEPS_BETWEEN_JUMPS - 1))
    multiplier = hash_integer(count >> u32(1)) | u32(1)
    multiplier = lax.select(count & u32(1) == 0, multiplier, -multiplier)
    return NoiseClock((block_start | offset) + jump, multiplier)


def make_seed(index: int) -> np.uint32:
    """The seed of the leaf at `index` in its tree, so that no two leaves are rounded alike."""
    return u32((index + 1) * _HASH_MULTIPLIER % 2**32)


def compute_phases(
    seed: Array | np.uint32, shape: Shape, leaf_shape: Shape, offsets: Mapping[int, Array] | None
) -> Array:
    """The `uint32` starting point of each element's sequences, from its flat index in the leaf.

    Args:
        seed: From `make_seed`.
        shape: The shape of the result: `leaf_shape`, a reshape of it, or a slice of it.
        leaf_shape: The shape of the whole leaf.
        offsets: For a slice, its start along each sliced axis. Pass None for a whole leaf on one
            device, whose index is then one `iota`. That needs no per-row vector, through which XLA
            would merge the kernels of all leaves with as many rows, but it cannot be sharded.
    """
    if offsets is None and use_instructions.value.has_flat_kernels:
        index = (lax.iota(u32, math.prod(shape)) + seed).reshape(shape)
    elif offsets is None:  # Adding the seed before the reshape slows a CPU's step by a quarter.
        index = lax.iota(u32, math.prod(shape)).reshape(shape) + seed
    else:
        index = lax.broadcast(seed, shape)
        for axis in range(len(shape)):
            axis_index = lax.broadcasted_iota(u32, shape, axis)
            axis_index += offsets[axis].astype(u32) if axis in offsets else u32(0)
            index += axis_index * u32(math.prod(leaf_shape[axis + 1 :]) % 2**32)
    lengths = [length for length in leaf_shape if length > 1]
    if len(lengths) < 2 or lengths[-1] < _MIN_QUADRATIC_ROW_LENGTH:
        return index
    # Phases that are linear in the index would give the noise of a matrix a low rank. Twice a
    # triangular number is quadratic, and takes every even value equally often.
    return index * index + index


class Noise(NamedTuple):
    """The noise of one leaf at one step. Samples are `uint32`, and uniform over that range."""

    clock: NoiseClock
    phases: Array

    def sample_weyl(self, stream: Stream) -> Array:
        """Samples that cover their range uniformly from step to step."""
        return self.phases * stream.element_increment + self.clock.position * stream.step_increment

    def sample_antithetic(self) -> Array:
        """Random samples, negated at every second step so that consecutive errors cancel.

        A Weyl sequence would cancel them too, but shortens the steps after a rare gradient by 5%.
        """
        return self.phases * self.clock.multiplier

    def select_substream(self, index: int) -> "Noise":
        """Noise for the state array at `index`, which is uncorrelated with that of the others."""
        multiplier = u32(pow(_HASH_MULTIPLIER, index, 2**32))
        return Noise(self.clock, self.phases * multiplier)
