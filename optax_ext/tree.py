"""The names of `optax.tree`, which are those of `tree_utils` without the prefix."""

from optax.tree import (
    add,
    add_scale,
    allclose,
    batch_shape,
    bias_correction,
    cast,
    cast_like,
    clip,
    conj,
    div,
    dtype,
    full_like,
    get,
    get_all_with_path,
    max,
    min,
    mul,
    ones_like,
    random_like,
    real,
    scale,
    set,
    size,
    split_key_like,
    sub,
    unwrap_random_key_data,
    where,
    zeros_like,
)

from optax_ext.tree_utils import tree_map_params as map_params
from optax_ext.tree_utils import tree_norm as norm
from optax_ext.tree_utils import tree_sum as sum
from optax_ext.tree_utils import tree_update_infinity_moment as update_infinity_moment
from optax_ext.tree_utils import tree_update_moment as update_moment
from optax_ext.tree_utils import tree_update_moment_per_elem_norm as update_moment_per_elem_norm
from optax_ext.tree_utils import tree_vdot as vdot

__all__ = [
    "add",
    "add_scale",
    "allclose",
    "batch_shape",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "dtype",
    "full_like",
    "get",
    "get_all_with_path",
    "map_params",
    "max",
    "min",
    "mul",
    "norm",
    "ones_like",
    "random_like",
    "real",
    "scale",
    "set",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "unwrap_random_key_data",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]
