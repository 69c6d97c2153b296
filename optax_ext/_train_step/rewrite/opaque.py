"""A back end that defers its computations, and traces one opaque primitive for each leaf.

The platform's back end is called later, on whole leaves or on one layer. Slicing its jaxpr would
break its XLA workarounds and its rounding noise, which depends on each element's index.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from optax_ext import _xla
from optax_ext._engine.leaf_update import LeafResult
from optax_ext._engine.tree_update import update_leaves
from optax_ext._train_step.rewrite.graph import ArrayFunction
from optax_ext._utils import sharding
from optax_ext._utils.trees import Tree, split_static_leaves


def _define_primitive(name: str) -> Primitive:
    """Returns a primitive that applies its parameter `call` to its operands.

    It is lowered only inside a jaxpr that the rewrite does not inline, such as a branch of `cond`.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, call, avals: avals)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda *xs, call, avals: call(*xs)))
    return primitive


update_p = _define_primitive("optax_ext_update")
elementwise_p = _define_primitive("optax_ext_elementwise")
norm_p = _define_primitive("optax_ext_norm")
NAMES = {primitive.name for primitive in (update_p, elementwise_p, norm_p)}


def _bind_call(primitive: Primitive, call: ArrayFunction, *operands: Array) -> list[Array]:
    with _xla.use_backend(_xla.REFERENCE):
        avals: list[ShapedArray] = jax.make_jaxpr(call)(*operands).out_avals
    return primitive.bind(*operands, call=call, avals=tuple(avals))


@dataclasses.dataclass(frozen=True, eq=False)
class LeafUpdate:
    """The update of one leaf, as a function of the step's arrays and then the leaf's.

    Attributes:
        step: The step's pytree structure. The leaves of one call share this object.
        leaf: The leaf's pytree structure.
        axes: The axes along which the leaf can be sliced.
        divides_layers: Whether the devices of a mesh would each take some of the leaf's layers.
            If it is updated one layer at a time, they all repeat that layer's work instead.
    """

    step: jax.tree_util.PyTreeDef
    leaf: jax.tree_util.PyTreeDef
    axes: tuple[int, ...]
    divides_layers: bool

    @property
    def step_operand_count(self) -> int:
        """The number of leading operands that belong to the step."""
        return self.step.num_leaves

    def __call__(self, *operands: Array) -> list[Array]:
        return run_updates([self], [operands], [{}])[0]


def run_updates(
    calls: Sequence[LeafUpdate],
    operands: Sequence[Sequence[Array]],
    offsets: Sequence[dict[int, Array]],
) -> list[list[Array]]:
    """Runs updates that share a step, in one call so that the back end can batch them."""
    split_index = calls[0].step_operand_count
    # A jaxpr's literals are NumPy arrays, which the back end would treat as static values.
    operands = [list(map(jnp.asarray, arrays)) for arrays in operands]
    step = calls[0].step.unflatten(operands[0][:split_index]).merge_leaves()
    leaves = [
        dataclasses.replace(
            call.leaf.unflatten(arrays[split_index:]).merge_leaves(), offsets=starts
        )
        for call, arrays, starts in zip(calls, operands, offsets, strict=True)
    ]
    return [jax.tree.leaves(result) for result in update_leaves(step, leaves)]


def combine_norms(norms: Array) -> Array:
    """Returns the joint norm of several arrays, from the vector of their norms."""
    return _xla.run_on_backend(
        lambda backend: backend.compute_norm([norms], jnp.ones((), norms.dtype))
    )


def _compute_norm(x: Array, scale: Array) -> list[Array]:
    return [_xla.run_on_backend(lambda backend: backend.compute_norm([x], scale))]


def _add_update(param: Array, update: Array) -> list[Array]:
    return _xla.run_on_backend(lambda backend: backend.add_updates([param], [update]))


def _cast_array(dtype: np.dtype, x: Array) -> list[Array]:
    return _xla.run_on_backend(lambda backend: backend.cast_arrays([x], [dtype]))


class OpaqueBackend(_xla.Backend):
    loops_over_layers = False

    def map_leaves(
        self, update_leaf: Callable[..., Tree], split_step: Tree, leaves: Sequence[Tree]
    ) -> list[Tree]:
        step = split_step.merge_leaves()
        shared, step_structure = jax.tree.flatten(split_step)
        results = []
        for leaf in leaves:
            arrays, structure = jax.tree.flatten(split_static_leaves(leaf))
            axes = tuple(
                axis
                for axis in step.get_independent_axes(leaf.info)
                if all(x.shape[axis] == leaf.info.shape[axis] for x in arrays if x.ndim)
            )
            is_on_mesh = any(sharding.count_devices(x) > 1 for x in arrays)
            divides_layers = step.rule.uses_matrix_products and is_on_mesh
            call = LeafUpdate(step_structure, structure, axes, divides_layers)
            outputs = _bind_call(update_p, call, *shared, *arrays)
            template = LeafResult(leaf.gradient, leaf.stored, leaf.extension)
            results.append(jax.tree.unflatten(jax.tree.structure(template), outputs))
        return results

    def compute_norm(self, arrays: Sequence[Array], scale: Array) -> Array:
        norms = jnp.array([_bind_call(norm_p, _compute_norm, x, scale)[0] for x in arrays])
        with _xla.use_backend(_xla.REFERENCE):
            return combine_norms(norms)

    def add_updates(self, params: Sequence[Array], updates: Sequence[Array]) -> list[Array]:
        return [
            _bind_call(elementwise_p, _add_update, *pair)[0]
            for pair in zip(params, updates, strict=True)
        ]

    def cast_arrays(self, arrays: Sequence[Array], to: Sequence[np.dtype]) -> list[Array]:
        pairs = zip(arrays, to, strict=True)
        return [
            _bind_call(elementwise_p, functools.partial(_cast_array, dtype), x)[0]
            for x, dtype in pairs
        ]


BACKEND = OpaqueBackend()
