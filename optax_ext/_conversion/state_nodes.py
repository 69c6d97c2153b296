"""Finds the nodes of a state, this library's or Optax's, that hold moments or count steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from optax import OptState

from optax_ext._engine import side_fields
from optax_ext._engine.state import get_layout
from optax_ext._optimizers.adafactor import Adafactor
from optax_ext._optimizers.adagrad import Adagrad
from optax_ext._optimizers.adam import Adam, Amsgrad
from optax_ext._optimizers.lion import Lion
from optax_ext._optimizers.muon_rules import Muon
from optax_ext._optimizers.rmsprop import RmsProp
from optax_ext._optimizers.sgd import Momentum
from optax_ext._storage.float_codecs import FloatCodec
from optax_ext._storage.moment_formats import MomentFormat, make_moment_format
from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Arrays, Path, Tree


def _define_format(*shaped_arrays: str, **fields: str) -> MomentFormat:
    """The format of an Optax state. `fields` maps a rule's name for an array to Optax's."""
    codecs = (FloatCodec(x, (k,), k != "nu", is_stochastic=False) for k, x in fields.items())
    return MomentFormat("32bit", tuple(codecs), shaped_arrays)


_OPTAX_FORMATS = {
    state_class: make_moment_format(rule, "32bit")
    for state_class, rule in {
        optax.ScaleByAdamState: Adam(),
        optax.ScaleByAmsgradState: Amsgrad(),
        optax.ScaleByLionState: Lion(),
        optax.TraceState: Momentum(),
        optax.ScaleByRssState: Adagrad(),
        optax.FactoredState: Adafactor(),
        optax.contrib.MuonState: Muon(),
        optax.ScaleByBeliefState: Adam(),
        optax.ScaleByRmsState: RmsProp(),
        optax.ScaleByRStdDevState: RmsProp(centered=True),
    }.items()
} | {
    optax.contrib.ScaleByAdemamixState: _define_format(mu="m1", nu="nu", m2="m2"),
    optax.contrib.ScheduleFreeState: _define_format("b1", "weight_sum", "max_lr", z="z"),
}
_EMA_FORMAT = MomentFormat("32bit", make_moment_format(Adafactor(momentum=0.9), "32bit").codecs)

# Optax exports only some of these classes, so they are identified by name.
_WITHOUT_COUNT = {
    "ScaleByRmsWithCountState": optax.ScaleByRmsState,
    "ScaleByRStdDevWithCountState": optax.ScaleByRStdDevState,
}
_SCHEDULE_STATES = {
    "ScaleByScheduleState",
    "WeightDecaySchedule",
    "WrappedScheduleState",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
}
STEP_FIELDS = dict.fromkeys(_SCHEDULE_STATES, "count") | {
    "MultiStepsState": "gradient_step",
    "ScaleByAdemamixState": "count_m2",
    "ScheduleFreeState": "step_count",
    "ConditionallyMaskState": "step",
    "ConditionallyTransformState": "step",
}
"""The field in which a wrapper or a schedule counts the steps of the run."""

INITIAL_STEPS = {"ScheduleFreeState": 1}
"""The value of that field before the first step, if it is not 0."""

PROGRESS_FIELDS = {
    "MultiStepsState": ("mini_step", "acc_grads"),
    "ApplyIfFiniteState": ("notfinite_count", "last_finite", "total_notfinite"),
    "LookaheadState": ("steps_since_sync",),
    "ApplyEvery": ("count", "grad_acc"),
    "ReduceLROnPlateauState": optax.contrib.ReduceLROnPlateauState._fields,
    "InjectHyperparamsState": ("hyperparams",),
    "InjectStatefulHyperparamsState": ("hyperparams",),
}
"""The other fields of a wrapper that change during a run."""


def _get_moment_format(node: OptState) -> MomentFormat | None:
    layout = get_layout(node)
    node_class = _WITHOUT_COUNT.get(type(node).__name__, type(node))
    return layout.moment_format if layout else _OPTAX_FORMATS.get(node_class)


def is_optimizer(node: OptState) -> bool:
    return _get_moment_format(node) is not None


def find_optimizers(state: OptState) -> list[tuple[OptState, MomentFormat]]:
    """Each node that holds moments, with their format."""
    nodes = trees.find_nodes(state, is_optimizer)
    found = [(node, moment_format) for node in nodes if (moment_format := _get_moment_format(node))]
    # An `EmaState` is a momentum only in the chain that `optax.adafactor` builds.
    chains = filter(_is_optax_adafactor, jax.tree.leaves(state, _is_optax_adafactor))
    return found + [
        (x, _EMA_FORMAT) for chain in chains for x in chain if type(x) is optax.EmaState
    ]


def _is_optax_adafactor(node: object) -> bool:
    return type(node) is tuple and bool(node) and type(node[0]) is optax.FactoredState


def has_count(node: OptState) -> bool:
    is_known = is_optimizer(node) or type(node).__name__ in _SCHEDULE_STATES
    return is_known and "count" in node._fields


def is_wrapper(node: OptState) -> bool:
    return type(node).__name__ in STEP_FIELDS.keys() | PROGRESS_FIELDS.keys()


def unbox_scalar(scalar: Tree) -> Array | None:
    """A scalar of the state, which Flax NNX keeps in a box."""
    return next(iter(jax.tree.leaves(scalar)), None)


def read_stored_arrays(node: OptState, moment_format: MomentFormat) -> dict[Path, Arrays]:
    """The codes and scales of each trainable leaf."""
    stored: dict[Path, Arrays] = {}
    for field in moment_format.fields:
        for path, array in trees.flatten_by_path(getattr(node, field)).items():
            stored.setdefault(path, {})[field] = array
    return {
        path: arrays | side_fields.read_arrays(moment_format.scale_fields, node._asdict(), path)
        for path, arrays in stored.items()
        if moment_format.holds_moments(arrays)
    }


def read_shaped_arrays(node: OptState, name: str) -> dict[str, tuple[Path, Array]]:
    """By the key of each leaf that has the side array `name`, its path and its value."""
    arrays = trees.flatten_by_path(getattr(node, name))
    if type(node) is optax.contrib.ScheduleFreeState:  # All leaves share each of its scalars.
        paths = trees.get_float_leaves(node.z)
        return {side_fields.get_key(path): ((), arrays[()]) for path in paths}
    if type(node) is not optax.FactoredState:
        keys = {side_fields.get_entry_path(key): key for key in getattr(node, name)}
        return {keys[path]: (path, x) for path, x in arrays.items()}
    # Optax stores one zero in each field that a leaf does not use.
    rows, columns = trees.flatten_by_path(node.v_row), trees.flatten_by_path(node.v_col)
    return {
        side_fields.get_key(path): (path, x)
        for path, x in arrays.items()
        if dtypes.is_trainable(x.dtype)
        and (rows[path].shape == columns[path].shape == (1,)) == (name == "v")
    }


@jax.jit
def _compute_max_ratios(mu: Array, nu: Array) -> Array:
    """The largest `|mu| / nu` and the largest `|mu| / sqrt(nu)`."""
    mu, nu = (abs(x).astype(np.float32) for x in (mu, nu))
    return jnp.stack([jnp.where(mu == 0, 0, mu / x).max(initial=0) for x in (nu, jnp.sqrt(nu))])


@jax.jit
def _compute_adam_log_probability(ratio: float, mu: Array, nu: Array) -> Array:
    """A bound on the log probability that every element of Adam's state has `|mu| <= ratio * nu`.

    `|mu| / sqrt(nu)` has a density below 4 there, unless `mu` has decayed towards zero.
    """
    mu, nu = (abs(x).astype(np.float32) for x in (mu, nu))
    return jnp.log(jnp.where(mu > nu / 50, jnp.minimum(4 * ratio * jnp.sqrt(nu), 1), 1)).sum()


def has_infinity_norm(node: OptState) -> bool | None:
    """Whether `nu` is Adamax's, or None if Optax's state, one class for both, does not show it."""
    if type(node) is not optax.ScaleByAdamState:
        return (layout := get_layout(node)) is not None and layout.name == "Adamax"
    arrays = [trees.get_float_leaves(tree).values() for tree in (node.mu, node.nu)]
    ratios = list(map(_compute_max_ratios, *arrays))
    if not ratios or any(isinstance(x, jax.core.Tracer) for x in ratios):
        return None
    # Adamax bounds `|mu| / nu` by about 1, and Adam bounds `|mu| / sqrt(nu)` by about 7.
    ratio, root_ratio = map(float, np.max(ratios, axis=0))
    if not ratio <= 2:
        return False if ratio > 20 else None
    compute_term = functools.partial(_compute_adam_log_probability, max(ratio, 0.5))
    return True if root_ratio > 100 or sum(map(compute_term, *arrays)) < -20 else None
