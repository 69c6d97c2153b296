"""Inputs that lose accuracy in low precision. Stochastic results are compared by their mean."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext._storage import rounding
from tests import helpers
from tests.helpers import (
    compute_mean,
    make_optimizer,
    parametrize_all_formats,
    parametrize_moment_formats,
    parametrize_sampled_formats,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("optimized")
NANS = np.array([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0xFF800000], np.uint32)

# `approx_for_format` is wider in 8 bits, so each weight format also runs with 32-bit moments.
parametrize_four_formats = helpers.parametrize_each_value(
    formats=[*helpers.SAMPLED_FORMATS, {"moments": "32bit", "weights": "stochastic"}]
)


def make_constant(value, dtype, size=2048):
    return jnp.full(size, value, dtype)


def compute_first_update(tx, params, gradients):
    return tx.update(gradients, tx.init(params), params)[0]


def approx_for_format(value, formats):
    return pytest.approx(value, rel=0.02 if formats["moments"] == "8bit" else 0.005)


@parametrize_all_formats
def test_small_steps_accumulate_in_bfloat16(formats):
    ones = make_constant(1, "bfloat16")
    assert compute_mean(
        run_steps(ox.adam(1e-3, **formats), ones, ones, 500)[0]
    ) == approx_for_format(0.5, formats)


@helpers.parametrize_each_value(name=helpers.OPTIMIZER_NAMES, weights=helpers.WEIGHT_FORMATS)
def test_small_steps_accumulate_in_every_optimizer(name, weights):
    ones = make_constant(1, "bfloat16")
    actual = ox.float32_params(
        *run_steps(make_optimizer(name, 1e-4, weights=weights), ones, ones, 300)
    )
    expected = run_steps(
        make_optimizer(name, 1e-4, optax),
        make_constant(1, "float32"),
        make_constant(1, "float32"),
        300,
    )[0]
    assert 1 - compute_mean(actual) == pytest.approx(1 - compute_mean(expected), rel=0.02)


@parametrize_sampled_formats
def test_decay_adds_up_in_bfloat16(formats):
    tx = ox.adamw(1e-3, weight_decay=0.1, **formats)
    params, _ = run_steps(tx, make_constant(1, "bfloat16"), make_constant(0, "bfloat16"), 5000)
    assert compute_mean(params) == pytest.approx((1 - 1e-4) ** 5000, rel=0.005)


@parametrize_sampled_formats
def test_second_moment_decays_in_bfloat16(formats):
    tx = ox.adam(1e-3, **formats)
    zeros, large, small = (make_constant(value, "bfloat16") for value in (0, 1, 0.01))
    _, state = run_steps(tx, zeros, lambda t: jnp.where(t < 1000, large, small), 11_000)
    update, _ = tx.update(small, state, zeros)
    assert compute_mean(update) == pytest.approx(
        -8.8e-4, rel=0.05 if formats["moments"] == "8bit" else 0.005
    )


@parametrize_four_formats
@pytest.mark.parametrize(
    ("dtype", "gradient", "expected"),
    [
        ("float32", 1e-3, -1e-3),
        ("float32", 300, -1e-3),
        ("float16", 1e-3, -1e-3),
        ("float16", 0, 0),
    ],
)
def test_float16_gradients(formats, dtype, gradient, expected):
    update = compute_first_update(
        ox.adam(1e-3, **formats), make_constant(0, dtype), make_constant(gradient, "float16")
    )
    assert update.dtype == dtype
    assert compute_mean(update) == approx_for_format(expected, formats)


@parametrize_four_formats
def test_float16_below_its_smallest_normal(formats):
    tiny = make_constant(3e-5, "float16")
    np.testing.assert_array_equal(run_steps(ox.adam(1e-3, **formats), tiny, 0 * tiny, 50)[0], tiny)
    signs = np.repeat(np.float16([[1], [-1]]), tiny.size, axis=1)
    params, _ = run_steps(ox.adam(1e-8, **formats), np.zeros_like(signs), -signs, 1000)
    assert np.float64(params).mean(axis=1) == approx_for_format([1e-5, -1e-5], formats)


@parametrize_sampled_formats
def test_lamb_norms_do_not_overflow_float16(formats):
    params = make_constant(2, "float16", 20_000)
    update = compute_first_update(ox.lamb(1e-3, **formats), params, params / 2)
    assert compute_mean(update) == pytest.approx(-2e-3, rel=0.03)


@parametrize_moment_formats
@pytest.mark.parametrize("name", ["adam", "adamax"])
def test_bias_correction_with_b2_near_one(name, moments):
    tx = make_optimizer(name, b2=0.999999, moments=moments)
    tolerance = {"32bit": 1e-6, "16bit": 1e-4, "8bit": 0.01}[moments]
    update = compute_first_update(tx, make_constant(0, "float32"), make_constant(1, "float32"))
    assert compute_mean(update) == pytest.approx(-1e-3, rel=tolerance)


@pytest.mark.parametrize(("name", "moments"), [case[:2] for case in helpers.CASES])
def test_huge_gradients_leave_a_finite_state_and_a_bounded_step(name, moments):
    params, huge = jnp.ones(4), jnp.array([1e20, -1e20, 1e30, 1.0])
    new_params, state = run_steps(make_optimizer(name, moments=moments), params, huge, 10)
    chex.assert_tree_all_finite((new_params, ox.get_moments(state)))
    assert (np.sign(params - new_params) == np.sign(huge)).all()
    assert name == "sgd" or abs(new_params - params).max() < 0.02


@pytest.mark.parametrize("name", helpers.OPTIMIZER_NAMES)
def test_derivative_of_the_update_is_finite_at_zero(name):
    tx = optax.chain(ox.clip_by_global_norm(1.0), make_optimizer(name))
    params = jnp.ones(2**13)

    def sum_update(gradient):
        return compute_first_update(tx, params, gradient).sum()

    value, derivative = jax.jit(jax.value_and_grad(sum_update))(0 * params)
    chex.assert_tree_all_finite(derivative)
    assert value == pytest.approx(
        compute_first_update(make_optimizer(name, library=optax), params, 0 * params).sum()
    )


def test_derivative_of_the_update_matches_optax():
    params = helpers.sample_tree({"w": (2**13,)})["w"]

    def compute_derivative(library):
        tx = optax.chain(library.clip_by_global_norm(1.0), library.lamb(1.0, eps=0.01))

        def project_update(gradient):
            return (compute_first_update(tx, params, gradient) * params[::-1]).sum()

        return jax.jit(jax.grad(project_update))(params)

    np.testing.assert_allclose(
        compute_derivative(ox), compute_derivative(optax), rtol=1e-3, atol=1e-4
    )


@helpers.parametrize_cases
def test_a_nonfinite_gradient_makes_its_own_weight_nan_and_no_other(name, moments, weights):
    tx = make_optimizer(name, 0.1, moments=moments, weights=weights)
    params = {dtype: make_constant(1, dtype, 10) for dtype in ("float32", "bfloat16", "float16")}
    finite = dict.fromkeys(params, np.ones(10, np.float32))
    nonfinite = dict.fromkeys(
        params, np.concatenate([NANS.view(np.float32), np.ones(5, np.float32)])
    )
    new_params, state = helpers.apply_step(tx, params, tx.init(params), nonfinite)
    expected, _ = helpers.apply_step(tx, params, tx.init(params), finite)
    for dtype in params:
        assert np.isnan(new_params[dtype][:5]).all()
        assert name == "lamb" or (new_params[dtype][5:] == expected[dtype][5:]).all()
        assert np.isnan(tx.update(finite, state, params)[0][dtype][:5]).all()


@helpers.parametrize_sampled_cases
def test_an_element_without_gradient_is_unchanged(name, moments, weights):
    no_decay = {"weight_decay": 0.0} if name in ("adamw", "adamaxw", "lion") else {}
    params = helpers.sample_tree({"w": (512,)}, "bfloat16")["w"]
    gradient = jnp.arange(512, dtype="bfloat16") % 2
    tx = make_optimizer(name, 0.01, moments=moments, weights=weights, **no_decay)
    new_params = ox.float32_params(*run_steps(tx, params, gradient, 200))
    has_zero_gradient = np.asarray(gradient == 0)
    np.testing.assert_array_equal(new_params[has_zero_gradient], params[has_zero_gradient])
    assert (new_params[~has_zero_gradient] != params[~has_zero_gradient]).any()


@parametrize_sampled_formats
def test_an_infinite_weight_stays_infinite(formats):
    mask = np.array([-np.inf, np.inf])
    params = {dtype: jnp.array(mask, dtype) for dtype in ("float32", "bfloat16", "float16")}
    new_params, _ = run_steps(
        ox.adam(0.1, **formats), params, dict.fromkeys(params, jnp.arange(2.0)), 3
    )
    np.testing.assert_array_equal(helpers.flatten_tree(new_params), np.tile(mask, 3))


def test_rounding_to_float16_matches_numpy():
    grid = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    actual = jax.jit(rounding.round_to_nearest, static_argnums=1)(values, jnp.float16)
    np.testing.assert_array_equal(actual, values.astype(np.float16))


@pytest.mark.parametrize("name", ["adam", "amsgrad", "adamax", "lamb", "adagrad"])
def test_zero_eps_does_not_divide_zero_by_zero(name):
    update = compute_first_update(make_optimizer(name, eps=0.0), jnp.ones(2), jnp.array([0.0, 1.0]))
    assert update[0] == 0
    assert update[1] < 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["adam", "adagrad"])
def test_packed_moments_of_float64_leaves_stay_finite(name):
    with jax.enable_x64():
        new_params, state = run_steps(
            make_optimizer(name, moments="16bit"), jnp.ones(2), jnp.array([1e100, 1.0]), 10
        )
        chex.assert_tree_all_finite(ox.get_moments(state))
        assert new_params.dtype == "float64"
        assert (new_params < 1).all()


@pytest.mark.parametrize("settings", [{"eps": 1e-15}, {"b1": 0.999}])
def test_traced_settings_that_a_format_does_not_support_give_nan(settings):
    tx = optax.inject_hyperparams(ox.adam)(1e-3, moments="8bit", **settings)
    assert np.isnan(
        jax.jit(compute_first_update, static_argnums=0)(tx, jnp.ones(2), jnp.ones(2))
    ).all()


@pytest.mark.parametrize(
    "tx", [ox.adam(1e-3, mu_dtype="float16"), ox.sgd(1e-9, 0.9, accumulator_dtype="float16")]
)
def test_a_float16_first_moment_stays_finite(tx):
    params, state = run_steps(tx, jnp.ones(2), jnp.full(2, 1e5), 50)
    chex.assert_tree_all_finite(state)
    assert 0.94 < compute_mean(params) < 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.usefixtures("cpu_backend")
def test_master_weights_train_under_fast_math(dtype):
    ones = make_constant(1, dtype, 64)
    options = {"xla_cpu_enable_fast_math": True}
    params, _ = jax.jit(lambda p: run_steps(ox.adam(1e-4), p, p, 400), compiler_options=options)(
        ones
    )
    assert compute_mean(params) == pytest.approx(0.96, abs=2e-3)
