"""`get_moments` and `set_moments` convert a state between formats, and to and from Optax."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from tests import helpers
from tests.helpers import make_optimizer, parametrize_moment_formats, run_steps

PARAMS = helpers.sample_tree({"kernel": (32, 32), "bias": (32,), "embedding": (16, 32)})
GRADIENTS = helpers.make_noisy_gradients(PARAMS, 60)
SCHEDULE = optax.linear_schedule(1e-2, 1e-3, 60)
TOLERANCE = {"32bit": 1e-4, "16bit": 0.01, "8bit": 0.1}


@functools.partial(jax.jit, static_argnums=0)
def run_segment(tx, params, state, first_step, step_count):
    """Compiles once for each `tx`, whichever steps it runs."""

    def get_gradients(t):
        return helpers.cast_tree(GRADIENTS(first_step + t), params["bias"].dtype)

    return run_steps(tx, params, get_gradients, step_count, state)


def run_with_conversions(*txs, params=PARAMS):
    """Divides 60 steps among `txs`, and converts the state from each one to the next."""
    state, steps = None, 60 // len(txs)
    for index, tx in enumerate(txs):
        old_state, state = state, tx.init(params)
        if index:
            state = ox.set_moments(state, ox.get_moments(old_state))
        params, state = run_segment(tx, params, state, index * steps, steps)
    return params, state


@functools.cache
def run_reference(name):
    tx = optax.chain(optax.clip_by_global_norm(9.0), make_optimizer(name, SCHEDULE, optax))
    return tx, run_with_conversions(tx)[0]


# Adding decay or a trust ratio changes nothing in how the moments are stored.
parametrize_families = pytest.mark.parametrize(
    ("name", "moments"), [x for x in helpers.OPTIMIZERS if x[0] not in ("adam", "adamaxw", "lamb")]
)


@parametrize_families
def test_from_optax_and_back_under_a_schedule(name, moments):
    reference, expected = run_reference(name)
    candidate = optax.chain(
        ox.clip_by_global_norm(9.0), make_optimizer(name, SCHEDULE, moments=moments)
    )
    actual, _ = run_with_conversions(reference, candidate, reference)
    assert helpers.compute_relative_error(actual, expected, PARAMS) < TOLERANCE[moments]


def test_moments_are_the_uncorrected_averages():
    ones = jax.tree.map(jnp.ones_like, PARAMS)
    moments = ox.get_moments(
        run_steps(ox.adam(1e-3), helpers.cast_tree(PARAMS, "bfloat16"), ones, 3)[1]
    )
    assert moments.count == 3
    np.testing.assert_allclose(helpers.flatten_tree(moments.mu), 1 - 0.9**3, rtol=1e-6)
    np.testing.assert_allclose(helpers.flatten_tree(moments.nu), 1 - 0.999**3, rtol=1e-6)


def test_stochastic_run_continues_with_master_weights():
    start = helpers.cast_tree(PARAMS, "bfloat16")
    packed = ox.adamw(SCHEDULE, moments="8bit", weights="stochastic")
    actual = ox.float32_params(*run_with_conversions(packed, ox.adamw(SCHEDULE), params=start))
    expected, _ = run_with_conversions(
        optax.adamw(SCHEDULE), params=helpers.cast_tree(start, "float32")
    )
    assert helpers.compute_relative_error(actual, expected, start) < 0.1


def test_master_copies_are_transferred():
    params, old = run_with_conversions(ox.adamw(1e-3), params=helpers.cast_tree(PARAMS, "bfloat16"))
    float32_params = ox.float32_params(params, old)
    tx = ox.mixed_precision(ox.adamw(1e-3, moments="16bit"))
    state = ox.set_moments(tx.init(params), ox.get_moments(old), master=float32_params)
    chex.assert_trees_all_equal(ox.float32_params(params, state), float32_params)


def test_across_a_partition_that_packs_only_the_matrices():
    labels = {"kernel": "packed", "bias": "wide", "embedding": "wide"}
    groups = {"packed": ox.adamw(SCHEDULE, moments="8bit"), "wide": ox.adamw(SCHEDULE)}
    reference = optax.adamw(SCHEDULE)
    actual, expected = (
        run_with_conversions(reference, optax.partition(groups, labels), reference)[0],
        run_with_conversions(reference)[0],
    )
    assert (
        1e-3
        < helpers.compute_relative_error(actual["kernel"], expected["kernel"], PARAMS["kernel"])
        < 0.1
    )
    np.testing.assert_allclose(actual["embedding"], expected["embedding"], atol=1e-5)


@pytest.mark.parametrize("factory", [optax.inject_hyperparams(ox.adamw), optax.adamw])
def test_schedules_of_rate_and_decay_continue(factory):
    schedules = {"learning_rate": SCHEDULE, "weight_decay": optax.linear_schedule(1, 0, 60)}
    candidate = ox.adamw(**schedules)
    actual, expected = (
        run_with_conversions(candidate, factory(**schedules))[0],
        run_with_conversions(candidate)[0],
    )
    assert helpers.compute_relative_error(actual, expected, PARAMS) < 1e-4


@parametrize_families
def test_moments_round_trip_exactly(name, moments):
    tx = make_optimizer(name, moments=moments)
    _, state = run_steps(tx, PARAMS, GRADIENTS, 5)
    decoded = ox.get_moments(state)
    round_tripped = ox.get_moments(ox.set_moments(tx.init(PARAMS), decoded))
    chex.assert_trees_all_close(round_tripped, decoded, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("moments", "error"), [("16bit", 2**-8), ("8bit", 2**-3)])
@given(exponent=st.floats(-9, 8), ratio=st.floats(-7, 7))
def test_packing_is_close_for_each_element_and_unbiased(moments, error, exponent, ratio):
    size, ones = 10.0**exponent, jnp.ones(4096)
    written = ox.Moments(1, mu=ratio * size * ones, nu=size**2 * ones)
    decoded = ox.get_moments(ox.set_moments(ox.adam(1e-3, moments=moments).init(ones), written))
    np.testing.assert_allclose(np.sqrt(decoded.nu), size, rtol=error)
    np.testing.assert_allclose(decoded.mu / size, ratio, rtol=error, atol=error / 20)
    assert np.sqrt(decoded.nu).mean() == pytest.approx(size, rel=error / 20)
    assert decoded.mu.mean() / size == pytest.approx(ratio, rel=error / 20, abs=error / 200)


@parametrize_moment_formats
def test_conversion_shares_no_buffer_and_keeps_integer_leaves(moments):
    params = {"w": jnp.ones(4), "ids": jnp.arange(3)}
    source, tx = ox.adam(0.1).init(params), ox.adam(0.1, moments=moments)
    decoded = ox.get_moments(source)
    state = ox.set_moments(tx.init(params), decoded)
    new_params, _ = ox.make_step(tx)(jax.tree.map(jnp.copy, params), state, params)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((source, decoded)))
    np.testing.assert_array_equal(new_params["ids"], params["ids"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mu": PARAMS | {"bias": jnp.ones(3)}}, r"\['bias'\] has shape \(3,\).*\(32,\)"),
        ({"nu": {"bias": PARAMS["bias"]}}, r"\['kernel'\].* not in the given nu"),
        ({"mu": PARAMS | {"extra": jnp.ones(1)}}, r"\['extra'\] is in the given mu"),
        ({"nu_max": PARAMS}, r"\['kernel'\].* given nu_max"),
        ({"infinity_norm": True}, r"\['bias'\].*Adamax"),
    ],
)
def test_a_mismatch_names_the_leaf(change, message):
    state = ox.adam(1e-3).init(PARAMS)
    with pytest.raises(ox.MismatchError, match=message):
        ox.set_moments(state, dataclasses.replace(ox.get_moments(state), **change))


def test_ambiguous_states_raise():
    with pytest.raises(ox.MismatchError, match=r"mu in two optimizers"):
        ox.get_moments(optax.chain(ox.scale_by_adam(), ox.lion(1e-3)).init(PARAMS))
    with pytest.raises(ValueError, match="no optimizer that it knows"):
        ox.get_moments(optax.adadelta(1e-3).init(PARAMS))
    states = ox.adam(1e-3).init({}), run_steps(ox.adam(1e-3), {}, {}, 2)[1]
    with pytest.raises(ox.MismatchError, match=r"different numbers of steps: \[0, 2\]"):
        ox.get_moments(states)


def test_moments_accumulated_under_other_betas_keep_their_ratio():
    _, state = run_steps(ox.adam(1e-3), PARAMS, GRADIENTS, 5)

    def continue_run(tx):
        converted_state = ox.set_moments(tx.init(PARAMS), ox.get_moments(state))
        return run_steps(tx, PARAMS, lambda t: GRADIENTS(t + 5), 20, converted_state)[0]

    actual, expected = (continue_run(ox.adam(1e-3, b2=0.95, moments=x)) for x in ("16bit", "32bit"))
    assert helpers.compute_relative_error(actual, expected, PARAMS) < 0.01


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.conditionally_mask(tx, lambda step: step % 7 > 2),
        lambda tx: optax.MultiSteps(tx, lambda step: step + 1),
        lambda tx: ox.MultiSteps(tx, lambda step: step + 1),
        lambda tx: optax.chain(optax.MultiSteps(tx, 4), optax.scale_by_schedule(SCHEDULE)),
    ],
)
def test_wrapper_states_survive_conversion(wrap):
    tx = wrap(ox.adam(1e-2))
    chex.assert_trees_all_close(run_with_conversions(tx, tx), run_with_conversions(tx), rtol=1e-6)


@pytest.mark.parametrize("name", ["adam", "adamax"])
def test_optax_moments_that_fit_both_kinds_convert_to_their_own(name):
    gradient = jnp.array([1.0, -2.0])
    moments = ox.get_moments(run_steps(getattr(optax, name)(0.1), gradient, gradient, 200)[1])
    assert moments.infinity_norm is None
    assert ox.set_moments(getattr(ox, name)(0.1).init(gradient), moments).count == 200
