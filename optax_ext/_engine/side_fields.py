"""The fields of a state whose arrays are not shaped like the parameters: scales and statistics.

Flax applies a parameter's partition spec to every array at its path, which suits no array of
another shape. A side field is therefore a plain dict, keyed by the path of a leaf as a string, and
has entries only for the leaves that need one. Its arrays have at least the rank of the parameter.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._engine import rule_calls
from optax_ext._engine.validation import MismatchError
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._utils import sharding, trees
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape, reduce_shape
from optax_ext._utils.trees import Arrays, Path, Tree
from optax_ext.rules import UpdateRule


def get_key(path: Path) -> str:
    """The key of a leaf, as `jax.tree_util.keystr` formats it. Checkpoints hold these keys."""
    return "".join(path) or "root"


def get_entry_path(key: str) -> Path:
    """The path of `key` within its side field."""
    return (str(jax.tree_util.DictKey(key)),)


def read_arrays(fields: Iterable[str], state: dict[str, Tree], path: Path) -> Arrays:
    """The arrays of one leaf in `fields`, taken out of any Flax NNX boxes."""
    boxes = {field: state[field].get(get_key(path)) for field in fields}
    return {field: x for field, box in boxes.items() for x in jax.tree.leaves(box)}


def replace_arrays(side_field: Tree, arrays: dict[Path, Array]) -> Tree:
    """`side_field` with the arrays of the leaves at the paths of `arrays` replaced."""
    new = {get_entry_path(get_key(path)): x for path, x in arrays.items()}
    old = trees.flatten_by_path(side_field)
    new = {path: sharding.match_sharding(x, old[path]) for path, x in new.items()}
    return trees.replace_leaves(side_field, new)


def get_shapes(
    moment_format: MomentFormat,
    rule: UpdateRule,
    shape: Shape,
    layer_axes: Axes,
    matrix_axes: MatrixAxes,
) -> dict[str, Shape]:
    """The shape of each side array of a parameter of `shape`."""
    shapes = {
        field: reduce_shape(shape, axes)
        for codec in moment_format.codecs
        for field, axes in codec.get_scale_axes(matrix_axes).items()
    }
    rule, layer_axes = rule_calls.bind_rule(rule, layer_axes, matrix_axes)
    layer_shape = rule_calls.get_layer_shape(shape, layer_axes)
    for name in moment_format.shaped_arrays:
        array_shape = rule_calls.get_array_shape(rule.state_specs[name], layer_shape)
        if array_shape is not None:
            lengths = [1] * (len(layer_shape) - len(array_shape)) + list(array_shape)
            for axis in layer_axes:
                lengths.insert(axis, shape[axis])
            shapes[name] = tuple(lengths)
    return shapes


def validate_arrays(path: Path, arrays: Arrays, expected: dict[str, Shape]) -> None:
    if (actual := {field: x.shape for field, x in arrays.items()}) != expected:
        raise MismatchError(
            f"for {trees.format_path(path)}, the state holds {actual or 'nothing'}, but this "
            f"optimizer keeps {expected}. The state comes from another model, or from other "
            "settings for this leaf's axes. Use the state from this optimizer's init."
        )


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def make_zeros(param: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Zeros of `shape`, sharded like `param` if that is its shape with some axes reduced."""
    if len(shape) != param.ndim or any(n not in (1, m) for n, m in zip(shape, param.shape)):  # noqa: B905
        return jnp.zeros(shape, dtype)
    axes = [axis for axis, length in enumerate(shape) if length != param.shape[axis]]
    return sharding.fill_like(param, 0, dtype).sum(axes, keepdims=True)
