"""`weights="residual"`: one more byte for each bfloat16 or float16 weight."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers
from tests.train_step import helpers as train_helpers

parametrize_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
RATE = 2e-5  # Rounding to nearest would lose most such steps in bfloat16.


def create_params(dtype, shape=(16, 16)):
    return helpers.sample_like({"w": jax.ShapeDtypeStruct(shape, dtype)}, seed=0, scale=0.02)


def list_values(dtype):
    """Every finite value of `dtype` in increasing order, without bfloat16's extremes."""
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).astype(np.float32)
    is_included = abs(values) < (65504 if dtype == "float16" else 1e38)
    return np.unique(values[is_included & ((abs(values) > 1e-30) | (dtype == "float16"))])


def create_sgd_state(params, codes):
    tx = ox.sgd(1.0, weights="residual")
    return tx, tx.init(params)._replace(residual=jnp.asarray(codes, jnp.int8))


@functools.cache
def compute_float32_weights(name, dtype, **settings):
    params = create_params(dtype)
    tx = helpers.make_optimizer(name, RATE, **settings)
    return ox.float32_params(
        *helpers.run_steps(tx, params, helpers.make_noisy_gradients(params, 60), 60)
    )


@parametrize_dtypes
def test_adamw_at_a_rate_of_2e_6_follows_the_master_copy(dtype):
    params = create_params(dtype, (64, 64))
    noise = helpers.sample_tree({"w": (200, 64, 64)}, dtype, seed=1)["w"]
    actual, expected = (
        ox.float32_params(*helpers.run_steps(tx, params, lambda t: {"w": noise[t]}, 200))
        for tx in (ox.adamw(2e-6, weights="residual"), ox.adamw(2e-6))
    )
    assert helpers.compute_relative_error(actual, expected, params) < 0.15


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sgd", "float16"),
        ("lion", "bfloat16"),
        ("adagrad", "float16"),
        ("lamb", "float16"),
        ("adafactor", "float16"),
        ("muon", "bfloat16"),
    ],
)
def test_each_kind_of_rule_follows_the_master_copy(name, dtype):
    params, tx = create_params(dtype), helpers.make_optimizer(name, RATE, weights="residual")
    actual = ox.float32_params(
        *helpers.run_steps(tx, params, helpers.make_noisy_gradients(params, 60), 60)
    )
    assert (
        helpers.compute_relative_error(actual, compute_float32_weights(name, dtype), params) < 0.05
    )


WRAPPERS = {
    "chain": lambda: ox.chain(ox.clip_by_global_norm(1e3), ox.adam(RATE, weights="residual")),
    "chain of parts": lambda: ox.chain(ox.scale_by_adam(), optax.scale(-RATE), weights="residual"),
    "mixed_precision": lambda: ox.mixed_precision(optax.adam(RATE), "residual"),
    "apply_if_finite": lambda: ox.apply_if_finite(ox.adam(RATE, weights="residual"), 3),
    "MultiSteps": lambda: ox.MultiSteps(ox.adam(RATE, weights="residual"), 2),
    "inner MultiSteps": lambda: ox.mixed_precision(
        optax.MultiSteps(optax.adam(RATE), 2), "residual"
    ),
}


@pytest.mark.parametrize(
    ("wrapper", "dtype"), [(x, ("bfloat16", "float16")[i % 2]) for i, x in enumerate(WRAPPERS)]
)
def test_wrappers_follow_the_master_copy_through_make_step(wrapper, dtype):
    tx, start = WRAPPERS[wrapper](), create_params(dtype)
    gradients, period = helpers.make_noisy_gradients(start, 60), 2 if "MultiSteps" in wrapper else 1
    step = ox.make_step(tx)
    params, state = jax.lax.fori_loop(
        0, 60 * period, lambda t, x: step(*x, gradients(t // period)), (start, tx.init(start))
    )
    actual = ox.float32_params(params, state)
    assert (
        helpers.compute_relative_error(actual, compute_float32_weights("adam", dtype), start) < 0.01
    )
    assert not any(
        x.dtype == np.float32 for x in jax.tree.leaves(optax.tree.get(state, "residual"))
    )


def test_a_skipped_step_changes_no_weight():
    tx, params = WRAPPERS["apply_if_finite"](), create_params("bfloat16")
    params, state = helpers.run_steps(tx, params, params, 3)
    new_params, new_state = helpers.run_steps(tx, params, {"w": params["w"] * np.nan}, 1, state)
    assert np.any(state.inner_state.residual["w"])
    chex.assert_trees_all_equal((new_params, new_state.inner_state), (params, state.inner_state))


@pytest.mark.parametrize(("dtype", "is_clipped"), [("bfloat16", True), ("float16", False)])
def test_make_train_step_equals_the_ordinary_step(dtype, is_clipped):
    tx = ox.adamw(1e-4, moments="8bit", weights="residual")
    tx = ox.chain(ox.clip_by_global_norm(1e3), tx) if is_clipped else tx
    train_helpers.compare_steps(train_helpers.loss, tx, train_helpers.create_random_params(dtype))


@parametrize_dtypes
def test_every_value_decodes_to_a_fraction_of_the_way_to_its_neighbour(dtype):
    values = list_values(dtype).astype(np.float64)
    codes = np.random.default_rng(0).integers(-128, 128, values.size - 2)
    directions = np.sign(codes * values[1:-1] if dtype == "bfloat16" else codes)
    neighbours = np.where(directions > 0, values[2:], values[:-2])
    expected = values[1:-1] + abs(codes) / 256 * (neighbours - values[1:-1])
    params = jnp.asarray(values[1:-1].astype(jnp.dtype(dtype)))
    tx, state = create_sgd_state(params, codes)
    is_checked = (abs(expected) > 1e-29) | (dtype == "float16")
    actual = np.asarray(ox.float32_params(params, state))
    np.testing.assert_array_equal(actual[is_checked], expected[is_checked])

    # Neither the update nor the new parameter of a zero step may change any bit.
    for step in (functools.partial(helpers.apply_step, tx), ox.make_step(tx)):
        new_params, new_state = step(*jax.tree.map(jnp.copy, (params, state)), params * 0)
        np.testing.assert_array_equal(new_params, params)
        np.testing.assert_array_equal(new_state.residual, codes)


@parametrize_dtypes
def test_steps_far_below_one_code_accumulate_without_bias(dtype):
    """The weights cross a power of two, and in float16 zero and the smallest normal."""
    starts = [1.0, -1.0] if dtype == "bfloat16" else [1.0, -1.0, 0.0, 2.0**-14]
    starts = np.repeat(np.array(starts)[:, None], 512, axis=1)
    info = jnp.finfo(dtype)
    steps = np.maximum(abs(starts), float(info.tiny)) * float(info.eps) / 2048
    params = jnp.asarray(starts, dtype)
    result = helpers.run_steps(ox.sgd(1.0, weights="residual"), params, jnp.float32(steps), 3000)
    change = (starts - ox.float32_params(*result)) / (3000 * steps)
    np.testing.assert_allclose(change.mean(axis=1), 1, atol=0.01)


@parametrize_dtypes
def test_an_edited_parameter_is_not_corrupted_by_its_old_residual(dtype):
    params = jnp.array([0.0, -0.0, np.inf, -np.inf, np.nan] * 2, dtype)
    tx, state = create_sgd_state(params, [-128] * 5 + [127] * 5)
    np.testing.assert_allclose(
        ox.float32_params(params, state), helpers.flatten_tree(params), atol=3e-8
    )
    new_params, _ = helpers.apply_step(tx, params, state, jnp.zeros_like(params))
    np.testing.assert_array_equal(helpers.flatten_tree(new_params), helpers.flatten_tree(params))


@parametrize_dtypes
def test_conversion_to_a_master_copy_and_back_is_exact(dtype):
    params = create_params(dtype, (256,))["w"]
    tx, state = create_sgd_state(params, np.arange(-128, 128))
    weights, moments = ox.float32_params(params, state), ox.get_moments(state)
    master_state = ox.set_moments(ox.sgd(1.0).init(params), moments, master=weights)
    np.testing.assert_array_equal(ox.float32_params(params, master_state), weights)
    restored = ox.set_moments(tx.init(params), moments, master=weights, params=params)
    np.testing.assert_array_equal(restored.residual, state.residual)
    with pytest.raises(ValueError, match="params=params"):
        ox.set_moments(tx.init(params), moments, master=weights)


@parametrize_dtypes
def test_conversion_from_float32_and_to_stochastic_weights(dtype):
    weights = helpers.sample_tree({"w": (256,), "norm": (3,)})
    params = weights | {"w": weights["w"].astype(dtype)}
    moments = ox.get_moments(helpers.run_steps(optax.adam(RATE), weights, weights, 2)[1])
    state = ox.adam(RATE, weights="residual").init(params)
    state = ox.set_moments(state, moments, master=weights, params=params)
    rtol = float(jnp.finfo(dtype).eps) / 256
    chex.assert_trees_all_close(ox.float32_params(params, state), weights, rtol=rtol)
    stochastic = ox.adam(RATE, weights="stochastic").init(params)
    stochastic = ox.set_moments(stochastic, ox.get_moments(state))
    chex.assert_trees_all_equal(ox.get_moments(stochastic).mu, moments.mu)
    assert stochastic.dither_count == 2


def test_a_step_is_differentiable():
    def compute_weight(params, learning_rate):
        tx = ox.sgd(learning_rate, weights="residual")
        return ox.make_step(tx)(params, tx.init(params), 3.0)[0].astype(jnp.float32)

    derivatives = jax.grad(compute_weight, (0, 1))(jnp.ones((), jnp.bfloat16), 0.1)
    assert helpers.flatten_tree(derivatives).tolist() == [1, -3]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="This checks the CPU's back end.")
@pytest.mark.parametrize("own_jit", [False, True])
@pytest.mark.parametrize("factory", [ox.adamw, ox.lamb])
def test_a_cpu_needs_one_temporary_byte_for_each_parameter(factory, own_jit):
    params = jax.ShapeDtypeStruct((512, 1024), jnp.bfloat16)
    tx = factory(RATE, weight_decay=0.1, moments="8bit", weights="residual")
    assert helpers.measure_temporary_bytes(tx, params, own_jit) < 1.1
