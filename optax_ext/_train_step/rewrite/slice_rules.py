"""Rules for running an operation on one layer index a time.

An array is split into `length` equal layers along an axis. A layer keeps that axis, usually with
length 1, so only the parameters that contain a shape change.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from optax_ext._train_step.rewrite import opaque
from optax_ext._train_step.rewrite.graph import Node, Value

Combine = Callable[[jax.Array], jax.Array]
_REDUCTIONS: dict[str, Combine] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.bitwise_and.reduce,
    "reduce_or": jnp.bitwise_or.reduce,
}


@dataclasses.dataclass(frozen=True)
class SliceSpec:
    """One way to run an operation on a single layer.

    Attributes:
        inputs: Each input's layer axis, or `None` if every layer needs the whole input.
        outputs: The same for each output.
        params: The operation's parameters that differ for a layer.
        combine: For a reduction of all layers to a scalar, reduces the vector of partial results.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    params: Mapping[str, object] = dataclasses.field(default_factory=dict)
    combine: Combine | None = None


def make_unsliced_spec(node: Node) -> SliceSpec:
    """Returns the spec that runs `node` on whole arrays."""
    return SliceSpec((None,) * len(node.inputs), (None,) * len(node.outputs))


def get_slice_specs(node: Node, length: int) -> list[SliceSpec]:
    """Returns the valid ways to run `node` on one of `length` layers."""
    rule = _RULES.get(node.name, _slice_if_elementwise)
    if node.has_effects or not node.outputs:
        return []
    values = (*node.inputs, *node.outputs)
    return [
        spec
        for spec in rule(node, length)
        if all(
            axis is None or _is_divisible(value, axis, length)
            for value, axis in zip(values, (*spec.inputs, *spec.outputs), strict=True)
        )
    ]


def _is_divisible(value: Value, axis: int, length: int) -> bool:
    # On a mesh with explicit axes, one layer of a sharded axis would have no valid type.
    size = value.shape[axis]
    return size > 0 and size % length == 0 and value.aval.sharding.spec.partitions[axis] is None


def _get_layer_shape(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return tuple(size // length if index == axis else size for index, size in enumerate(shape))


def _get_output_axes(node: Node) -> range:
    return range(len(node.outputs[0].shape))


def _slice_along_axis(node: Node, axis: int, **params: object) -> SliceSpec:
    """Slices all arrays along `axis`, except the inputs that are broadcast along it."""
    inputs = (axis if x.shape and x.shape[axis] != 1 else None for x in node.inputs)
    return SliceSpec(tuple(inputs), (axis,) * len(node.outputs), params)


def _slice_elementwise(node: Node, length: int) -> Iterator[SliceSpec]:
    if all(len(x.shape) in (0, len(_get_output_axes(node))) for x in node.inputs):
        yield from (_slice_along_axis(node, axis) for axis in _get_output_axes(node))


def _slice_if_elementwise(node: Node, length: int) -> Iterator[SliceSpec]:
    """The rule for every primitive that has none of its own."""
    # Under `vmap`, a primitive on PRNG keys may generate different bits.
    dtypes = tuple(getattr(x.aval, "dtype", jax.dtypes.extended) for x in node.inputs)
    has_keys = any(jnp.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes)
    if (
        not dtypes
        or has_keys
        or not _get_output_axes(node)
        or any(core.jaxprs_in_params(dict(node.params)))
    ):
        return
    if _is_elementwise(node.equation.primitive, dtypes, tuple(node.params.items())):
        yield from _slice_elementwise(node, length)


@functools.lru_cache(maxsize=1024)
def _is_elementwise(
    primitive: core.Primitive, dtypes: tuple[jnp.dtype, ...], params: tuple[tuple[str, object], ...]
) -> bool:
    """Whether `vmap` of the primitive on scalars is the same equation on vectors.

    This uses JAX's batching rules, so it also holds for primitives that later releases add.
    """
    vectors = [jax.ShapeDtypeStruct((2,), dtype) for dtype in dtypes]
    try:
        jaxpr = jax.make_jaxpr(jax.vmap(lambda *xs: primitive.bind(*xs, **dict(params))))(*vectors)
    except Exception:  # The primitive rejects scalars, or has no batching rule.
        return False
    is_unchanged = [(x.primitive, x.params) for x in jaxpr.eqns] == [(primitive, dict(params))]
    return is_unchanged and all(aval.shape == (2,) for aval in jaxpr.out_avals)


def _slice_equal_shapes(node: Node, length: int) -> Iterator[SliceSpec]:
    if len({value.shape for value in (*node.inputs, *node.outputs)}) == 1:
        yield from _slice_elementwise(node, length)


def _slice_sharding_constraint(node: Node, length: int) -> Iterator[SliceSpec]:
    sharding = node.params["sharding"]
    if isinstance(sharding, NamedSharding):
        for axis in _get_output_axes(node):
            spec = (None if index == axis else names for index, names in enumerate(sharding.spec))
            overrides = {"sharding": sharding.update(spec=PartitionSpec(*spec))}
            if unconstrained := node.params.get("unconstrained_dims"):  # before JAX 0.12
                overrides["unconstrained_dims"] = frozenset(unconstrained) - {axis}  # type: ignore[assignment]
            yield _slice_along_axis(node, axis, **overrides)


def _slice_transpose(node: Node, length: int) -> Iterator[SliceSpec]:
    return (SliceSpec((source,), (axis,)) for axis, source in enumerate(node.params["permutation"]))


def _slice_broadcast(node: Node, length: int) -> Iterator[SliceSpec]:
    shape, targets = node.outputs[0].shape, node.params["broadcast_dimensions"]
    sources = {
        axis: index for index, axis in enumerate(targets) if node.inputs[0].shape[index] != 1
    }
    for axis in _get_output_axes(node):
        yield SliceSpec(
            (sources.get(axis),), (axis,), {"shape": _get_layer_shape(shape, axis, length)}
        )


def _slice_reshape(node: Node, length: int) -> Iterator[SliceSpec]:
    """Two axes partition the elements identically if the axes before them have equal size."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if node.params.get("dimensions") is None:
        for source in range(len(old)):
            for axis in _get_output_axes(node):
                if math.prod(old[:source]) == math.prod(new[:axis]):
                    yield SliceSpec(
                        (source,), (axis,), {"new_sizes": _get_layer_shape(new, axis, length)}
                    )


def _slice_remaining_axes(node: Node, removed: Sequence[int]) -> Iterator[SliceSpec]:
    remaining = (source for source in range(len(node.inputs[0].shape)) if source not in removed)
    return (SliceSpec((source,), (axis,)) for axis, source in enumerate(remaining))


def _slice_squeeze(node: Node, length: int) -> Iterator[SliceSpec]:
    return _slice_remaining_axes(node, node.params["dimensions"])


def _slice_reduction(node: Node, length: int) -> Iterator[SliceSpec]:
    yield from _slice_remaining_axes(node, node.params["axes"])
    if math.prod(node.outputs[0].shape) == 1:
        for axis in node.params["axes"]:
            yield SliceSpec((axis,), (None,), combine=_REDUCTIONS[node.name])


def _slice_norm(node: Node, length: int) -> Iterator[SliceSpec]:
    for axis in range(len(node.inputs[0].shape)):
        yield SliceSpec((axis, None), (None,), combine=opaque.combine_norms)


def _slice_dot_general(node: Node, length: int) -> Iterator[SliceSpec]:
    contracted, batch = node.params["dimension_numbers"]
    left, right = (
        [index for index in range(len(x.shape)) if index not in (*contracted[side], *batch[side])]
        for side, x in enumerate(node.inputs)
    )
    sources = [*zip(*batch, strict=True), *((index, None) for index in left)]
    sources += [(None, index) for index in right]
    yield from (SliceSpec(pair, (axis,)) for axis, pair in enumerate(sources))
    if math.prod(node.outputs[0].shape) == 1:
        overrides = {"preferred_element_type": get_partial_dtype(node)}
        yield from (
            SliceSpec(pair, (None,), overrides, jnp.sum) for pair in zip(*contracted, strict=True)
        )


def _slice_concatenate_or_split(node: Node, length: int) -> Iterator[SliceSpec]:
    joined = node.params["dimension" if node.name == "concatenate" else "axis"]
    return (_slice_along_axis(node, axis) for axis in _get_output_axes(node) if axis != joined)


def _slice_pad(node: Node, length: int) -> Iterator[SliceSpec]:
    padding = node.params["padding_config"]
    return (
        _slice_along_axis(node, axis) for axis in _get_output_axes(node) if not any(padding[axis])
    )


def _slice_static_slice(node: Node, length: int) -> Iterator[SliceSpec]:
    limits = node.params["limit_indices"]
    for axis in _get_output_axes(node):
        if node.inputs[0].shape[axis] == node.outputs[0].shape[axis]:
            yield _slice_along_axis(
                node, axis, limit_indices=_get_layer_shape(limits, axis, length)
            )


def _slice_leaf_update(node: Node, length: int) -> Iterator[SliceSpec]:
    call: opaque.LeafUpdate = node.params["call"]
    count = call.step_operand_count
    for axis in call.axes:
        inputs = (axis if value.shape else None for value in node.inputs[count:])
        yield SliceSpec((None,) * count + tuple(inputs), (axis,) * len(node.outputs))


def get_partial_dtype(node: Node) -> jnp.dtype:
    """Returns the dtype of a reduction's partial results, which is at least 32 bits wide."""
    dtype = node.outputs[0].aval.dtype
    is_low_precision = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_low_precision else dtype


_RULES: dict[str, Callable[[Node, int], Iterator[SliceSpec]]] = {
    **dict.fromkeys(_REDUCTIONS, _slice_reduction),
    "bitcast_convert_type": _slice_equal_shapes,
    "broadcast_in_dim": _slice_broadcast,
    "concatenate": _slice_concatenate_or_split,
    "convert_element_type": _slice_elementwise,
    "device_put": lambda *_: iter(()),  # Its sharding or memory space is the whole array's.
    "dot_general": _slice_dot_general,
    "optimization_barrier": _slice_equal_shapes,
    "pad": _slice_pad,
    "pvary": _slice_elementwise,
    "reshape": _slice_reshape,
    "reshard": _slice_elementwise,
    "sharding_constraint": _slice_sharding_constraint,
    "slice": _slice_static_slice,
    "split": _slice_concatenate_or_split,
    "squeeze": _slice_squeeze,
    "transpose": _slice_transpose,
    opaque.elementwise_p.name: _slice_elementwise,
    opaque.norm_p.name: _slice_norm,
    opaque.update_p.name: _slice_leaf_update,
}
