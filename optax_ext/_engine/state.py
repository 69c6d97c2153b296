"""The state classes: a named tuple for each rule name, moment format and weight format.

The fields are `count`, those of the moment format, and those of the weight format. A checkpoint
stores field names but not classes, and Orbax casts what it restores. Each format therefore has its
own field names, so that restoring into the wrong format fails.
"""

import collections
import functools
from typing import NamedTuple

import jax
from jax import Array
from optax import OptState, Params

from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import WeightFormat
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.trees import Leaves

MIXED_PRECISION = "MixedPrecision"


class StateLayout(NamedTuple):
    """All that is needed to decode a state. `moment_format` is None for `mixed_precision`."""

    name: str
    moment_format: MomentFormat | None
    weight_format: WeightFormat


@functools.cache
def get_state_class(layout: StateLayout) -> type:
    name, moment_format, weight_format = layout
    fields = ["inner_state"]
    if moment_format is not None:
        name += moment_format.name
        unit = ["ratio_unit"] if moment_format.pair_codec else []
        fields = ["count", *moment_format.fields, *moment_format.side_fields, *unit]
    class_name = f"{name}{weight_format.name.capitalize()}State"
    state_class = collections.namedtuple(class_name, [*fields, *weight_format.fields])  # type: ignore[misc]
    state_class._layout = layout  # type: ignore[attr-defined]
    state_class.__reduce__ = lambda self: (restore_state, (layout, tuple(self)))  # type: ignore[method-assign, arg-type]
    return state_class


def restore_state(layout: StateLayout, values: tuple[object, ...]) -> OptState:
    """Rebuilds a pickled state. Pickles store the name of this function."""
    return get_state_class(layout)(*values)


def get_layout(node: object) -> StateLayout | None:
    """The layout of `node`, if it is the state of an optimizer or of `mixed_precision`."""
    layout = getattr(type(node), "_layout", None)
    return layout if isinstance(layout, StateLayout) else None


def find_states(state: OptState) -> list[tuple[OptState, StateLayout]]:
    """Every node of `state` that has a layout, with that layout."""
    nodes = trees.find_nodes(state, lambda node: get_layout(node) is not None)
    return [(node, type(node)._layout) for node in nodes]


def decode_weights(params: Params, state: OptState) -> Params:
    """`params` with each low-precision leaf in float32, using any extension of it in `state`."""
    leaves = trees.flatten_by_path(params)
    leaves |= trees.to_arrays({p: x for p, x in leaves.items() if isinstance(x, jax.Ref | Array)})
    weights: Leaves = {}
    for node, (_, _, weight_format) in find_states(state):
        field = weight_format.extension_field
        for path, extension in trees.flatten_by_path(field and getattr(node, field)).items():
            if dtypes.has_low_precision(leaves[path]):
                arrays = sharding.to_device_memory((leaves[path], extension))
                weights[path] = weight_format.decode_weight(*arrays)
    for path, param in leaves.items():
        if path not in weights and dtypes.has_low_precision(param):
            weights[path] = dtypes.upcast(sharding.to_device_memory(param))
    return sharding.match_memory_space(trees.replace_leaves(params, leaves | weights), params)
