"""Stochastic rounding stays unbiased under periodic data, skipped steps and restarts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers

pytestmark = pytest.mark.usefixtures("optimized")
ONES = jnp.ones(2048, "bfloat16")
# Round numbers, and the denominators of the best rational approximations of the noise sequences'
# increments, with which an unshuffled sequence would resonate.
PERIODS = np.array([2, 3, 15, 16, 34, 41, 56, 64, 89, 153, 209, 233, 571, 780, 987, 1024, 2000])


def make_periodic_noise(elements):
    """Returns a function of the step, with a row of zero-mean unit noise for each period."""
    noise = np.random.default_rng(0).standard_normal((PERIODS.max(), elements), np.float32)
    means = np.stack([noise[:period].mean(0) for period in PERIODS])
    return lambda t: jnp.asarray(noise)[t % PERIODS] - means


def test_weights_under_periodic_data():
    tx, noise = ox.sgd(1e-3, weights="stochastic"), make_periodic_noise(256)

    def run_iteration(t, carry):
        gradient = 0.02 * (carry[0].astype("float32") - 1.5) + noise(t)
        return helpers.apply_step(tx, *carry, gradient)

    start = jnp.full((len(PERIODS), 256), 1.5, "bfloat16")
    params, _ = jax.lax.fori_loop(0, 30_000, run_iteration, (start, tx.init(start)))
    # Independent random rounding gives 0.3.
    assert np.sqrt(np.mean((np.float64(params) - 1.5) ** 2, axis=1)).max() < 0.35


def test_moments_under_periodic_data():
    noise, zeros = make_periodic_noise(256), jnp.zeros((len(PERIODS), 256))
    actual, expected = (
        ox.get_moments(
            helpers.run_steps(ox.adam(1e-3, moments=x), zeros, lambda t: noise(t) + 1, 8000)[1]
        ).nu
        for x in ("8bit", "32bit")
    )
    # Noise that does not repeat gives 0.28.
    assert np.log(actual / expected).std(axis=1).max() < 0.35


@pytest.mark.parametrize("k", [56, 64])
def test_steps_that_are_a_fixed_number_of_updates_apart(k):
    tx = ox.mixed_precision(optax.MultiSteps(optax.adam(1e-3), k), "stochastic")
    params = np.float64(helpers.run_steps(tx, ONES, ONES, 100 * k)[0])
    assert params.mean() == pytest.approx(0.9, abs=1e-3)
    assert params.std() < 0.007


def test_a_new_state_every_few_steps_continues_the_noise():
    tx = ox.sgd(1e-4, weights="stochastic")

    def run_round(index, params):
        state = optax.tree_utils.tree_set(tx.init(params), dither_count=jnp.uint32(5 * index))
        return helpers.run_steps(tx, params, ONES, 5, state)[0]

    params = np.float64(jax.lax.fori_loop(0, 200, run_round, ONES))
    assert params.mean() == pytest.approx(0.9, abs=1e-3)
    assert params.max() < 0.92


def test_a_count_that_has_saturated_does_not_stop_the_noise():
    tx, ones = ox.adam(1e-3, moments="8bit"), jnp.ones(2048)
    _, state = helpers.run_steps(tx, ones, ones, 5000)
    runs = [
        helpers.run_steps(tx, 0 * ones, ones, 2000, state._replace(count=jnp.int32(count)))
        for count in (10**6, 2**31 - 1)
    ]
    assert runs[1][0].std() < 1.3 * runs[0][0].std()
    assert runs[1][1].count == 2**31 - 1


@pytest.mark.parametrize("b2", [0.999, 0.95])
def test_8bit_adamax_under_constant_gradients(b2):
    gradients = jnp.repeat(jnp.logspace(-3, 0, 64)[:, None], 16, axis=1)
    params, _ = helpers.run_steps(
        ox.adamax(1e-3, b2=b2, moments="8bit"), 0 * gradients, gradients, 400
    )
    np.testing.assert_allclose(params.mean(axis=1), -0.4, rtol=0.02)
