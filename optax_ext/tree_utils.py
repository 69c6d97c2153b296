"""The names of `optax.tree_utils`. Sums and moving averages of low-precision leaves are float32."""

import functools

import optax
from optax.tree_utils import (
    NamedTupleKey,
    tree_add,
    tree_add_scale,
    tree_allclose,
    tree_batch_shape,
    tree_bias_correction,
    tree_cast,
    tree_cast_like,
    tree_clip,
    tree_conj,
    tree_div,
    tree_dtype,
    tree_full_like,
    tree_get,
    tree_get_all_with_path,
    tree_max,
    tree_min,
    tree_mul,
    tree_ones_like,
    tree_random_like,
    tree_real,
    tree_scale,
    tree_set,
    tree_size,
    tree_split_key_like,
    tree_sub,
    tree_unwrap_random_key_data,
    tree_where,
    tree_zeros_like,
)

from optax_ext._wrappers.adapted_state import tree_map_params
from optax_ext._wrappers.factories import adapt_function

tree_norm = adapt_function(optax.tree_utils.tree_norm)
tree_sum = adapt_function(optax.tree_utils.tree_sum)
tree_update_infinity_moment = adapt_function(optax.tree_utils.tree_update_infinity_moment)
tree_update_moment = adapt_function(optax.tree_utils.tree_update_moment)
tree_update_moment_per_elem_norm = adapt_function(optax.tree_utils.tree_update_moment_per_elem_norm)
tree_vdot = adapt_function(optax.tree_utils.tree_vdot)

# Names that Optax has deprecated.
tree_add_scalar_mul = tree_add_scale
tree_l1_norm = functools.partial(tree_norm, ord=1)
tree_l2_norm = tree_norm
tree_linf_norm = functools.partial(tree_norm, ord="inf")
tree_scalar_mul = tree_scale

__all__ = [
    "NamedTupleKey",
    "tree_add",
    "tree_add_scalar_mul",
    "tree_add_scale",
    "tree_allclose",
    "tree_batch_shape",
    "tree_bias_correction",
    "tree_cast",
    "tree_cast_like",
    "tree_clip",
    "tree_conj",
    "tree_div",
    "tree_dtype",
    "tree_full_like",
    "tree_get",
    "tree_get_all_with_path",
    "tree_l1_norm",
    "tree_l2_norm",
    "tree_linf_norm",
    "tree_map_params",
    "tree_max",
    "tree_min",
    "tree_mul",
    "tree_norm",
    "tree_ones_like",
    "tree_random_like",
    "tree_real",
    "tree_scalar_mul",
    "tree_scale",
    "tree_set",
    "tree_size",
    "tree_split_key_like",
    "tree_sub",
    "tree_sum",
    "tree_unwrap_random_key_data",
    "tree_update_infinity_moment",
    "tree_update_moment",
    "tree_update_moment_per_elem_norm",
    "tree_vdot",
    "tree_where",
    "tree_zeros_like",
]
