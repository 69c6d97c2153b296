"""Detects generated tensors, such as masks and positional encodings, from their values."""

import numpy as np

# Models mask attention with this or less; BERT's original code has exactly -10,000.
_MASK_THRESHOLD = -1e4
# Enough rows to distinguish a sinusoid from weights, and few enough to lie in one row of a 2D grid.
_SAMPLED_ROW_COUNT = 6


def is_uniform(value: np.ndarray) -> bool:
    return bool(np.all(value == value.flat[0]))


def is_mask(value: np.ndarray) -> bool:
    """Whether `value` has masking entries, or is a matrix of zeros and one other number."""
    low, high = value.min(), value.max()
    if float(low) <= _MASK_THRESHOLD:
        return True
    is_matrix = sum(length > 1 for length in value.shape) > 1
    return (
        is_matrix
        and low != high
        and 0 in (low, high)
        and bool(np.all((value == low) | (value == high)))
    )


def is_positional_encoding(value: np.ndarray, *, sinusoids_only: bool) -> bool:
    """Whether each column is a sinusoid, as in sinusoidal and rotary tables, or a ramp.

    Such a column has x[n - 1] + x[n + 1] = c x[n], where c is twice the cosine of its frequency.
    """
    table = value.squeeze()
    if table.ndim < 2 or table.shape[-2] < 4:
        return False
    # The first row of a long table is skipped, as it may be that of a class token.
    first = int(table.shape[-2] > _SAMPLED_ROW_COUNT)
    rows = np.moveaxis(table, -2, 0)[first : first + _SAMPLED_ROW_COUNT].astype(np.float64)
    scale = np.abs(rows).max()
    if np.all(rows == rows[0]) or (sinusoids_only and not 0.5 < scale <= 1):
        return False
    middle, neighbor_sums = rows[1:-1], rows[:-2] + rows[2:]
    factor = (middle * neighbor_sums).sum(0) / np.maximum(np.square(middle).sum(0), 1e-30)
    tolerance = 2e-2 if value.itemsize == 2 else 1e-3
    return bool(np.abs(neighbor_sums - factor * middle).max() <= tolerance * scale)
