"""Interprets an array of any rank as a batch of matrices."""

from typing import NamedTuple

import numpy as np

Axes = tuple[int, ...]
"""Indices of an array's axes."""

Shape = tuple[int, ...]
"""The length of each axis of an array."""


class MatrixAxes(NamedTuple):
    """The axes that index the rows and the columns of a matrix. All others are batch axes."""

    rows: Axes = ()
    columns: Axes = ()

    def get_batch_axes(self, rank: int) -> Axes:
        return tuple(axis for axis in range(rank) if axis not in self.rows + self.columns)


def reduce_shape(shape: Shape, axes: Axes) -> Shape:
    """The shape of a reduction over `axes` with `keepdims`."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def find_longest_axes(shape: Shape, layer_axes: Axes = ()) -> Axes:
    """The two longest axes that are not `layer_axes`, if there are two. The longest is last."""
    axes = [axis for axis in range(len(shape)) if axis not in layer_axes]
    return tuple(axes[i] for i in np.argsort([shape[axis] for axis in axes], kind="stable")[-2:])


def find_largest_matrix(shape: Shape, layer_axes: Axes) -> MatrixAxes:
    """The matrix that the two longest axes of a layer span. A vector is a single row."""
    axes = tuple(sorted(find_longest_axes(shape, layer_axes)))
    return MatrixAxes(axes[:-1], axes[-1:])
