"""One step for one parameter. `_run_stages` is its definition."""

import dataclasses
import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._engine import rule_calls
from optax_ext._engine.step import Leaf, Step
from optax_ext._storage import rounding
from optax_ext._storage.noise import Noise, NoiseClock, compute_phases
from optax_ext._storage.weight_formats import UNROUNDED
from optax_ext._utils import dtypes, sharding
from optax_ext._utils.arithmetic import (
    Scalar,
    clamp_magnitude,
    is_zero,
    safe_sqrt,
    sum_squares,
    use_instructions,
)
from optax_ext._utils.trees import Arrays, SplitTree
from optax_ext.rules import DecayMode, UpdateRule

_WEIGHT_DECAYS: tuple[DecayMode, ...] = ("before", "after", "shrink")


class _Change(NamedTuple):
    """The weight moves by `scale * direction`. `stored` has the fields that changed with it."""

    scale: Array
    direction: Array
    stored: Arrays


class LeafResult(NamedTuple):
    """`output` is the update, or the new parameter if `LeafInfo.returns_param` says so."""

    output: Array
    stored: Arrays
    extension: Array | None


@jax.jit
def update_leaf(split_step: SplitTree, leaf: Leaf) -> LeafResult:
    """Runs `_run_stages`, in the form that the back end compiles best."""
    step: Step = split_step.merge_leaves()
    backend, is_packed = step.backend, step.moment_format.is_packed or step.weight_clock
    instructions = backend.packed_instructions if is_packed else use_instructions.value
    with jax.numpy_dtype_promotion("standard"), use_instructions(instructions):
        if backend.separate_passes or step.trust_ratio is not None:
            return _run_stages_in_passes(step, leaf)
        if step.is_elementwise or step.rule.uses_matrix_products:
            return _run_stages(step, leaf)
        return backend.make_reduction_runner()(functools.partial(_run_stages, step), leaf)


def _run_stages(step: Step, leaf: Leaf) -> LeafResult:
    stored, state = _update_state(step, leaf.stored, leaf)
    change = _compute_change(step, leaf, state)
    output, extension = _apply_change(step, leaf, change)
    return LeafResult(output, stored | change.stored, extension)


def _run_stages_in_passes(step: Step, leaf: Leaf) -> LeafResult:
    """The same stages, arranged so that each pass overwrites arrays in place."""
    backend, moment_format, old_leaf = step.backend, step.moment_format, leaf
    is_elementwise = step.is_elementwise and not leaf.offsets
    run_state = run_change = operator.call
    if moment_format.scale_fields or not step.rule.elementwise:
        run_state = run_change = backend.make_reduction_runner()
    elif step.trust_ratio is not None:
        run_change = backend.make_reduction_runner()
    run_change = operator.call if step.rule.uses_matrix_products else run_change

    # Packed or coupled fields would share a float32 temporary, so each has a pass of its own. The
    # last is written first, because it may be computed from the old values of those before it.
    has_field_passes = moment_format.is_packed or step.rule.has_coupled_state
    groups = [(x.field, *x.scale_fields) for x in moment_format.codecs[:0:-1] if has_field_passes]
    stored, pending = Arrays(), dict(leaf.stored)
    while pending:
        old = {field: pending.pop(field) for field in (groups.pop(0) if groups else [*pending])}
        old, inputs, write_fields = backend.begin_pass(old, leaf, is_elementwise)
        stored |= write_fields(run_state(functools.partial(_update_state, step), old, inputs)[0])
        if pending:
            stored, pending = backend.fence_arrays((stored, pending))
            leaf = dataclasses.replace(leaf, stored=leaf.stored | pending)
    leaf = old_leaf if step.rule.uses_previous_state else dataclasses.replace(leaf, stored=stored)
    if stored and "l2" in _get_decays(step, leaf):
        leaf = dataclasses.replace(leaf, gradient=backend.prevent_sharing(leaf.gradient))

    compute_change = functools.partial(run_change, functools.partial(_compute_change, step))
    is_elementwise &= not leaf.info.layer_axes or step.trust_ratio is None
    if leaf.extension is not None and leaf.extension.dtype == np.float32:
        master, inputs, write_master = backend.begin_pass(leaf.extension, leaf, is_elementwise)
        inputs = dataclasses.replace(inputs, extension=master)
        change = compute_change(inputs)
        target = change.scale * change.direction + _decode_weight(step, inputs)
        master = write_master(select_if(step.enabled, target, master))
        return LeafResult(_round_target(step, leaf, master)[0], stored | change.stored, master)
    if leaf.extension is not None and step.rule.elementwise and backend.separate_passes:
        # A residual and its parameter each depend on both old values, so one needs a temporary.
        # The residual is the smaller, and recomputing the change avoids another in float32.
        residual, inputs, write_residual = backend.begin_pass(leaf.extension, leaf, is_elementwise)
        inputs = dataclasses.replace(inputs, extension=residual)
        change = compute_change(inputs)
        residual = write_residual(_apply_change(step, inputs, change)[1])  # type: ignore[arg-type]
        seed, residual = backend.fence_arrays((leaf.seed, residual))
        leaf = backend.prevent_sharing(dataclasses.replace(leaf, seed=seed))
        change = compute_change(leaf)._replace(scale=change.scale)
        return LeafResult(_apply_change(step, leaf, change)[0], stored, residual)
    if leaf.info.returns_param and leaf.extension is None and is_elementwise:
        param, inputs, write_param = backend.begin_pass(leaf.param, leaf, True)
        inputs = dataclasses.replace(inputs, param=param)
        output, _ = _apply_change(step, inputs, compute_change(inputs))
        return LeafResult(write_param(output), stored, None)  # type: ignore[arg-type]
    # An update overwrites nothing, and is fused into the caller's loop.
    change = compute_change(leaf)
    output, extension = _apply_change(step, leaf, change)
    return LeafResult(output, stored | change.stored, extension)


def _decode_weight(step: Step, leaf: Leaf) -> Array:
    """The weight in float32 or wider. It is None if `update` was called without the parameters."""
    if leaf.param is None:
        return None  # type: ignore[return-value]
    return step.weight_format.decode_weight(leaf.param, leaf.extension)


def _get_decays(step: Step, leaf: Leaf) -> dict[DecayMode, Scalar]:
    decays = step.weight_decays if leaf.info.is_decayed else ()
    return {x.mode: x.coefficient for x in decays if not is_zero(x.coefficient)}


def _prepare_gradient(step: Step, leaf: Leaf, keep_nan: bool) -> Array:
    """The gradient, clamped so that the state stays finite.

    With `keep_nan`, an infinite gradient becomes NaN. That takes an operation on two arrays, which
    a CPU would not repeat in a second loop, so only one user of the gradient should ask for it.
    """
    gradient = leaf.gradient.astype(dtypes.get_compute_dtype(leaf.info.dtype))
    gradient = -gradient if step.maximize else gradient
    if (l2 := _get_decays(step, leaf).get("l2")) is not None:
        gradient += l2 * _decode_weight(step, leaf)
    limits = [codec.gradient_limit for codec in step.moment_format.codecs]
    if step.rule.squares_gradient:
        limits.append(2.0 ** (jnp.finfo(step.count.dtype).maxexp // 2 - 1))
    clamped = clamp_magnitude(gradient, min(limits, default=math.inf))
    return 0.0 * gradient + clamped if keep_nan or step.skip_nonfinite else clamped


def _update_state(step: Step, stored: Arrays, leaf: Leaf) -> tuple[Arrays, Arrays]:
    """New values for the fields in `stored`, and the state for the rule's `compute_direction`."""
    leaf = dataclasses.replace(leaf, stored=leaf.stored | stored)
    moment_format = step.moment_format
    old = moment_format.decode_state(leaf.stored, step.old_ratio_unit, leaf.info.dtype)
    has_first_field = not moment_format.fields or moment_format.fields[0] in stored
    gradient = _prepare_gradient(step, leaf, keep_nan=has_first_field)
    update_state = rule_calls.get_method(step, leaf.info, "update_state", step.count)
    new = update_state(old, old, gradient, _decode_weight(step, leaf))
    if step.skip_nonfinite:
        new = {name: jnp.where(jnp.isfinite(gradient), x, old[name]) for name, x in new.items()}
    noise = _make_noise(step.moment_clock, leaf)
    encoded = moment_format.encode_state(new, stored, step.ratio_unit, noise)
    encoded = {field: select_if(step.enabled, x, stored[field]) for field, x in encoded.items()}
    return encoded, old if step.rule.uses_previous_state else new


def _compute_change(step: Step, leaf: Leaf, state: Arrays | None = None) -> _Change:
    """How far the weight moves. Without `state`, it is decoded from the leaf."""
    is_old = step.rule.uses_previous_state
    if state is None:
        ratio_unit = step.old_ratio_unit if is_old else step.ratio_unit
        state = step.moment_format.decode_state(leaf.stored, ratio_unit, leaf.info.dtype)
    gradient = _prepare_gradient(step, leaf, keep_nan=is_old or not step.moment_format.codecs)
    weight, decays = _decode_weight(step, leaf), _get_decays(step, leaf)
    learning_rate = step.learning_rate

    compute_direction = rule_calls.get_method(step, leaf.info, "compute_direction", step.count)
    direction, arrays = compute_direction(gradient, state, gradient, weight)
    if "cautious" in decays:
        direction += jnp.where((direction * weight.conj()).real < 0, 0, decays["cautious"] * weight)
    if "decoupled" in decays:
        direction = decays["decoupled"] * weight + direction
    if step.skip_nonfinite:
        is_finite = jnp.isfinite(gradient + direction)
        direction = jnp.where(is_finite, direction, 0)
    scale = -learning_rate
    if step.trust_ratio is not None and (decays or not step.trust_ratio.only_if_decayed):
        scale *= _compute_trust_ratio(step, leaf, weight, direction)

    if type(step.rule).apply_direction is not UpdateRule.apply_direction:
        apply_direction = rule_calls.get_method(step, leaf.info, "apply_direction", -scale)
        target, more_arrays = apply_direction(gradient, state | arrays, direction, weight)
        scale, direction, arrays = jnp.ones_like(step.count), target - weight, arrays | more_arrays
    stored = {name: select_if(step.enabled, x, leaf.stored[name]) for name, x in arrays.items()}
    if not step.skip_nonfinite and decays.keys().isdisjoint(_WEIGHT_DECAYS):
        return _Change(scale, direction, stored)

    change = scale * direction
    if "before" in decays:
        change -= learning_rate * decays["before"] * weight
    if "after" in decays:
        change -= learning_rate * decays["after"] * (weight + change)
    if "shrink" in decays:
        change -= decays["shrink"] * (weight + change)
    if step.skip_nonfinite:
        change = jnp.where(jnp.isfinite(weight + change), change, 0)
    return _Change(jnp.ones_like(step.count), change, stored)


def _compute_trust_ratio(step: Step, leaf: Leaf, weight: Array, direction: Array) -> Array:
    bounds, decays = step.trust_ratio, _get_decays(step, leaf)
    assert bounds is not None
    weight_norm = safe_sqrt(sum_squares(weight, leaf.info.layer_axes))
    direction_norm = safe_sqrt(sum_squares(direction, leaf.info.layer_axes))
    if "before" in decays:
        weight_norm *= abs(1 - step.learning_rate * decays["before"])
    is_unscaled = (weight_norm == 0) | (direction_norm == 0)
    if bounds.only_if_decayed:
        is_unscaled |= sum(decays.values()) == 0
    ratio = weight_norm / jnp.where(is_unscaled, 1, direction_norm)
    return jnp.where(is_unscaled, 1, jnp.clip(ratio, bounds.minimum, bounds.maximum))


def _apply_change(step: Step, leaf: Leaf, change: _Change) -> tuple[Array, Array | None]:
    """The output that moves the parameter by `change`, and its new extension."""
    update = change.scale * change.direction
    if leaf.info.dtype in dtypes.LOW_PRECISION and step.weight_format != UNROUNDED:
        return _round_target(step, leaf, update + _decode_weight(step, leaf))
    if leaf.info.returns_param:
        new_param = (update + _decode_weight(step, leaf)).astype(leaf.info.dtype)
        return select_if(step.enabled, new_param, leaf.param), None
    return select_if(step.enabled, update.astype(leaf.info.update_dtype)), None


def _round_target(step: Step, leaf: Leaf, target: Array) -> tuple[Array, Array | None]:
    """The output that takes a low-precision parameter to `target`, and its new extension."""
    assert leaf.param is not None
    dtype, noise = leaf.info.dtype, _make_noise(step.weight_clock, leaf)
    rounded, extension = step.weight_format.encode_weight(target, dtype, noise)  # type: ignore[arg-type]
    if extension is not None:
        extension = select_if(step.enabled, extension, leaf.extension)
    if leaf.info.returns_param:
        new_param = rounding.downcast_rounded(dtype, rounded, target)
        return select_if(step.enabled, new_param, leaf.param), extension
    update = rounding.compute_update(dtype, rounded, target, dtypes.upcast(leaf.param))
    update = select_if(step.enabled, update)
    if leaf.info.update_dtype != dtype:
        # Optax's wrappers expect the gradient's dtype. A weak type keeps `param + update` in the
        # dtype of the parameter.
        update = dtypes.to_weak_type(update.astype(leaf.info.update_dtype))
    return update, extension


def _make_noise(clock: NoiseClock | None, leaf: Leaf) -> Noise | None:
    if clock is None or leaf.seed is None:
        return None
    is_whole = not leaf.offsets and sharding.is_on_one_device(leaf.gradient)
    offsets = None if is_whole else leaf.offsets
    return Noise(clock, compute_phases(leaf.seed, leaf.gradient.shape, leaf.info.shape, offsets))


def select_if(enabled: Array | None, new: Array, old: Array | None = None) -> Array:
    """`new`, unless `enabled` is false: then `old`, or else an update that changes no bit."""
    if enabled is None or new.dtype == jax.dtypes.float0:
        return new
    # Adding 0 would turn a weight of -0 into 0. Adding -0 changes neither.
    return jnp.where(enabled, new, np.array(-0.0).astype(new.dtype) if old is None else old)
