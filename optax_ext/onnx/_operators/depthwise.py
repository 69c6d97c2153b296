"""Depthwise convolution for XLA's CPU back end. Each input channel has its own kernels.

XLA's own grouped convolution and its gradients are tens of times slower on a CPU than a sum of
shifted slices. Automatic differentiation of that sum is slow too: it emits one padding and one full
reduction for each kernel element. So the derivative is written here in a form whose transpose is
fast. It is a JVP rule, so that forward mode and higher derivatives still work.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from optax_ext.onnx._operators.tensors import promote_to_float32, reshape_per_channel

Ints = tuple[int, ...]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def convolve_depthwise(
    x: Array,
    w: Array,
    strides: Ints,
    padding: tuple[tuple[int, int], ...],
    input_dilations: Ints,
    dilations: Ints,
) -> Array:
    """`lax.conv_general_dilated` with one group for each channel of `x`, in float32 at least."""
    widths = [(*pair, step - 1) for pair, step in zip(padding, input_dilations, strict=True)]
    padded = _pad_spatial_axes(jnp.repeat(promote_to_float32(x), len(w) // x.shape[1], 1), widths)
    y = _correlate(padded, promote_to_float32(w[:, 0]), strides, dilations)
    # Without the barrier XLA fuses the sum into each consumer, and computes it several times.
    return lax.optimization_barrier(y).astype(x.dtype)


def _pad_spatial_axes(x: Array, widths: Sequence[tuple[int, int, int]]) -> Array:
    # Without the barrier XLA recomputes the padding and its producers for each kernel element.
    padded = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *widths])
    return lax.optimization_barrier(padded)


def _get_output_shape(x: Array, kernel: Array, strides: Ints, dilations: Ints) -> Ints:
    axes = zip(x.shape[2:], kernel.shape[1:], strides, dilations, strict=True)
    return *x.shape[:2], *((n - (k - 1) * d - 1) // stride + 1 for n, k, stride, d in axes)


def _get_window(offsets: Ints, sizes: Ints, strides: Ints, dilations: Ints) -> list[slice]:
    """Returns the input positions that the kernel element at `offsets` multiplies."""
    axes = zip(offsets, sizes, strides, dilations, strict=True)
    return [slice(i * d, i * d + (size - 1) * stride + 1, stride) for i, size, stride, d in axes]


def _sum_shifted_slices(x: Array, kernel: Array, strides: Ints, dilations: Ints) -> Array:
    sizes = _get_output_shape(x, kernel, strides, dilations)[2:]
    terms = [
        x[:, :, *_get_window(offsets, sizes, strides, dilations)]
        * reshape_per_channel(kernel[:, *offsets], x)[None]
        for offsets in np.ndindex(*kernel.shape[1:])
    ]
    return functools.reduce(jnp.add, terms)


_correlate = jax.custom_jvp(_sum_shifted_slices, nondiff_argnums=(2, 3))


@functools.partial(_correlate.defjvp, symbolic_zeros=True)
def _differentiate_correlation(
    strides: Ints, dilations: Ints, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, kernel), (x_tangent, kernel_tangent) = primals, tangents
    y, terms = _correlate(x, kernel, strides, dilations), []

    def compute_input_gradient(cotangent: Array) -> Array:
        return _compute_input_gradient(cotangent, kernel, x.shape[2:], strides, dilations)

    if not isinstance(x_tangent, SymbolicZero):
        # Reverse mode transposes this again, which gives `compute_input_gradient` as written.
        terms += jax.linear_transpose(compute_input_gradient, y)(x_tangent)
    if not isinstance(kernel_tangent, SymbolicZero):
        # A loop cannot iterate over an explicitly sharded axis.
        is_sharded = any(jax.typeof(x).sharding.spec)
        correlate = _sum_shifted_slices if is_sharded else _correlate_by_rows
        terms.append(correlate(x, kernel_tangent, strides, dilations))
    return y, functools.reduce(jnp.add, terms)


def _compute_input_gradient(
    cotangent: Array, kernel: Array, input_sizes: Ints, strides: Ints, dilations: Ints
) -> Array:
    """Computes each phase, the input positions with equal index modulo `strides`, separately.

    Inserting zeros into `cotangent` instead would multiply the work by the product of `strides`.
    """
    sizes = tuple(-(-size // stride) for size, stride in zip(input_sizes, strides, strict=True))
    margins = (np.array(kernel.shape[1:]) - 1) * dilations // strides
    axes = zip(margins.tolist(), sizes, cotangent.shape[2:], strict=True)
    padded = _pad_spatial_axes(cotangent, [(margin, n - m, 0) for margin, n, m in axes])
    ones = (1,) * len(sizes)
    phases: dict[Ints, Array] = {}
    for offsets in np.ndindex(*kernel.shape[1:]):
        shifts, phase = np.divmod(np.multiply(offsets, dilations), strides)
        window = _get_window((margins - shifts).tolist(), sizes, ones, ones)
        term = padded[:, :, *window] * reshape_per_channel(kernel[:, *offsets], padded)[None]
        key = tuple(phase.tolist())
        phases[key] = phases[key] + term if key in phases else term
    phases = lax.optimization_barrier(phases)
    blocks = [phases.get(phase, jnp.zeros_like(term)) for phase in np.ndindex(*strides)]
    for axis in reversed(range(len(sizes))):
        stride = strides[axis]
        groups = [
            jnp.stack(blocks[i : i + stride], axis + 3) for i in range(0, len(blocks), stride)
        ]
        blocks = [lax.collapse(group, axis + 2, axis + 4) for group in groups]
    return blocks[0][:, :, *map(slice, input_sizes)]


def _correlate_by_rows(x: Array, kernel: Array, strides: Ints, dilations: Ints) -> Array:
    """Equals `_sum_shifted_slices`, as a loop over output rows with the channel axis last.

    Its transpose adds each row's products to an accumulator that fits in the cache, and reduces
    only that accumulator.
    """
    batch_size, channel_count, row_count, *sizes = _get_output_shape(x, kernel, strides, dilations)
    height, *widths = kernel.shape[1:]
    x, kernel = jnp.moveaxis(x, 1, -1), jnp.moveaxis(kernel, 0, -1)
    columns = {
        offsets: lax.broadcast_in_dim(
            kernel[:, *offsets], (height, *sizes, channel_count), (0, len(sizes) + 1)
        )
        for offsets in np.ndindex(*widths)
    }
    flat, span = lax.collapse(x, 0, 2), (height - 1) * dilations[0] + 1

    # Without the checkpoint, reverse mode would store every slice of `x` for every row.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def compute_row(start: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(flat, start, span)[:: dilations[0]]
        terms = [
            rows[:, *_get_window(offsets, tuple(sizes), strides[1:], dilations[1:])] * column
            for offsets, column in columns.items()
        ]
        return functools.reduce(jnp.add, terms).sum(0)

    starts = np.add.outer(np.arange(batch_size) * x.shape[1], np.arange(row_count) * strides[0])
    y = lax.map(compute_row, starts.ravel())
    return jnp.moveaxis(y.reshape(batch_size, row_count, *sizes, channel_count), -1, 1)
