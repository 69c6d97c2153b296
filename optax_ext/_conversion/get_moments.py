"""Reads the moments out of a state of any format."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from optax import OptState, Params

from optax_ext._conversion import state_nodes
from optax_ext._engine.validation import MismatchError
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Arrays, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """What an optimizer remembers, in float32 and without bias correction.

    Each moment is a tree like the parameters, or None if the optimizer has no such moment.

    Attributes:
        count: The number of updates so far; 0 if the state does not record it.
        mu: The first moment of Adam, Adamax, LAMB, Lion and Muon.
        nu: The second moment, or Adamax's infinity norm.
        nu_max: The largest bias-corrected `nu`, of `amsgrad`.
        raw_nu_max: The largest uncorrected `nu`, of the dialects' AMSGrad.
        trace: The momentum of SGD.
        velocity: The momentum of Keras's SGD, which includes the rate and its sign.
        sum_of_squares: Adagrad's accumulator.
        ema: Adafactor's momentum, which includes the rate.
        v_row: Adafactor's mean squares along the longest axis of each factored leaf. This is a
            dict, by `jax.tree_util.keystr` of the leaf's path, of arrays with no axis of length 1.
        v_col: The same along the second longest axis.
        v: The same for each element of the leaves that are not factored.
        infinity_norm: Whether `nu` is Adamax's; None if unknown. For Optax's state it is
            inferred from the values.
        wrappers: How far each wrapper and schedule around the optimizer has come, by the name of
            its state's type. A counter of steps is given as its lead over `count`.
        other_arrays: The arrays of other rules, by name. Each is also an attribute.
    """

    count: ArrayLike
    mu: Params | None = None
    nu: Params | None = None
    nu_max: Params | None = None
    raw_nu_max: Params | None = None
    trace: Params | None = None
    velocity: Params | None = None
    sum_of_squares: Params | None = None
    infinity_norm: bool | None = dataclasses.field(default=None, metadata={"static": True})
    wrappers: dict[str, list[dict[str, Tree]]] = dataclasses.field(default_factory=dict)
    ema: Params | None = None
    v_row: dict[str, Array] | None = None
    v_col: dict[str, Array] | None = None
    v: dict[str, Array] | None = None
    other_arrays: dict[str, Tree] = dataclasses.field(default_factory=dict)

    def __getattr__(self, name: str) -> Tree:
        if name in vars(self).get("other_arrays", ()):
            return self.other_arrays[name]
        raise AttributeError(f"these moments have no array called {name!r}")


_BUILT_IN_ARRAYS = [
    field.name
    for field in dataclasses.fields(Moments)
    if field.name not in ("count", "infinity_norm", "wrappers", "other_arrays")
]


def get_named_arrays(moments: Moments) -> dict[str, Tree]:
    """Every tree of arrays in `moments`, by the name that its rule gives it."""
    named = {name: getattr(moments, name) for name in _BUILT_IN_ARRAYS} | moments.other_arrays
    return {name: tree for name, tree in named.items() if tree is not None}


def _is_absent(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _merge_trees(first: Tree, second: Tree) -> Tree:
    """Two trees from one `optax.partition`, each of which has the leaves that the other lacks."""
    if first is None:
        return second
    return jax.tree.map(lambda a, b: b if _is_absent(a) else a, first, second, is_leaf=_is_absent)


@functools.partial(jax.jit, static_argnums=0)
def _decode_leaf(moment_format: MomentFormat, stored: Arrays, ratio_unit: Array | None) -> Arrays:
    return jax.tree.map(jnp.copy, moment_format.decode_state(stored, ratio_unit))


def _raise_duplicate(leaf_name: str, array_name: str) -> None:
    raise MismatchError(
        f"{leaf_name} has {array_name} in two optimizers of this state. "
        "Call get_moments on the state of the one you mean."
    )


def _read_arrays(state: OptState) -> dict[str, Tree]:
    arrays: dict[str, Tree] = {}
    for node, moment_format in state_nodes.find_optimizers(state):
        ratio_unit = state_nodes.unbox_scalar(getattr(node, "ratio_unit", None))
        stored = state_nodes.read_stored_arrays(node, moment_format)
        decoded = {path: _decode_leaf(moment_format, x, ratio_unit) for path, x in stored.items()}
        for codec in moment_format.codecs:
            tree = getattr(node, codec.field)
            for name in codec.names:
                for path in decoded.keys() & trees.flatten_by_path(arrays.get(name)).keys():
                    _raise_duplicate(trees.format_path(path), name)
                values = {p: decoded.get(p, {}).get(name) for p in trees.flatten_by_path(tree)}
                arrays[name] = _merge_trees(arrays.get(name), trees.replace_leaves(tree, values))
        # Optax drops an averaged axis and this library keeps it, so both lose all axes of length 1.
        for name in moment_format.shaped_arrays:
            for key, (_, x) in state_nodes.read_shaped_arrays(node, name).items():
                if key in arrays.setdefault(name, {}):
                    _raise_duplicate(key, name)
                arrays[name][key] = jnp.copy(dtypes.upcast(x).squeeze())
    return arrays


def _read_count(state: OptState) -> Array:
    nodes = trees.find_nodes(state, state_nodes.has_count)
    nodes = list(filter(state_nodes.is_optimizer, nodes)) or nodes
    counts = jax.tree.leaves([node.count for node in nodes]) or [0]
    concrete = sorted({int(count) for count in counts if not isinstance(count, jax.core.Tracer)})
    if len(concrete) > 1:
        raise MismatchError(
            f"the optimizers in this state have taken different numbers of steps: {concrete}. "
            "Call get_moments on each one's own state."
        )
    return jnp.array(counts[0], jnp.int32)


def _read_wrappers(state: OptState, count: Array) -> dict[str, list[dict[str, Tree]]]:
    wrappers: dict[str, list[dict[str, Tree]]] = {}
    for node in trees.find_nodes(state, state_nodes.is_wrapper):
        class_name = type(node).__name__
        fields = state_nodes.PROGRESS_FIELDS.get(class_name, ())
        progress = {field: jax.tree.map(jnp.copy, getattr(node, field)) for field in fields}
        if field := state_nodes.STEP_FIELDS.get(class_name):
            progress[field] = jnp.asarray(state_nodes.unbox_scalar(getattr(node, field))) - count
        wrappers.setdefault(class_name, []).append(progress)
    return wrappers


def get_moments(state: OptState) -> Moments:
    """Reads the count and the float32 moments from an optimizer state.

    Moments from `"8bit"` include its noise, about a quarter of `nu` for one element.

    Args:
        state: The state of an optimizer of this library or of its Optax namesake. It may be nested,
            for instance in a chain. The groups of a partition are merged into whole trees.

    Returns:
        `Moments` that share no buffer with `state`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.adam(1e-3, b1=0.5), jnp.ones(2)
        >>> moments = ox.get_moments(tx.update(p, tx.init(p))[1])
        >>> int(moments.count), moments.mu.tolist()
        (1, [0.5, 0.5])
    """
    optimizers = state_nodes.find_optimizers(state)
    if not optimizers and not trees.find_nodes(state, state_nodes.has_count):
        raise ValueError(
            f"get_moments found no optimizer that it knows in this {type(state).__name__}. Pass "
            "the state of an optax_ext optimizer or of its Optax namesake; restore a checkpoint "
            "into that optimizer's init(params) first."
        )
    arrays, count = _read_arrays(state), _read_count(state)
    built_in = {name: arrays.pop(name) for name in _BUILT_IN_ARRAYS if name in arrays}
    norms = {state_nodes.has_infinity_norm(node) for node, x in optimizers if "nu" in x.array_names}
    return Moments(
        count,
        **built_in,
        infinity_norm=norms.pop() if len(norms) == 1 else None,
        wrappers=_read_wrappers(state, count),
        other_arrays=arrays,
    )
