"""Invariants of every optimizer in every format."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers
from tests.helpers import apply_step, make_optimizer

CASES = helpers.CASES + helpers.MATRIX_RULES
SAMPLED_CASES = helpers.SAMPLED_CASES + helpers.MATRIX_RULES
parametrize_sampled_cases = pytest.mark.parametrize(("name", "moments", "weights"), SAMPLED_CASES)


def sample_edge_case_tree(seed):
    shapes = {
        "scalar": jax.ShapeDtypeStruct((), jnp.float32),
        "empty": jax.ShapeDtypeStruct((0, 3), jnp.float16),
        "odd": jax.ShapeDtypeStruct((7, 1, 3), jnp.bfloat16),
        "half": jax.ShapeDtypeStruct((33,), jnp.float16),
    }
    return helpers.sample_like(shapes, seed)


PARAMS, GRADIENTS = sample_edge_case_tree(0), sample_edge_case_tree(1)


@functools.cache
def run_two_eager_steps(name, moments, weights):
    """Returns the optimizer, and its parameters after two eager steps."""
    tx = make_optimizer(name, 0.05, moments=moments, weights=weights)
    return tx, apply_step(tx, *apply_step(tx, PARAMS, tx.init(PARAMS), GRADIENTS), GRADIENTS)[0]


@functools.cache
def run_reference_steps(name):
    """Returns Optax's float32 parameters after three steps."""
    params, gradients = helpers.cast_tree((PARAMS, GRADIENTS), "float32")
    return helpers.run_steps(make_optimizer(name, 0.05, optax), params, gradients, 3)[0]


def assert_same_weights(actual, expected):
    # Fusion may change a float32 by one ulp, and therefore a low-precision weight by one ulp.
    np.testing.assert_allclose(
        helpers.flatten_tree(actual), helpers.flatten_tree(expected), rtol=2**-7, atol=1e-4
    )


def assert_within_formats(actual, expected, start, moments, weights):
    """Bounds each element's error after three steps by the rounding errors of its formats."""
    dtype, (actual, expected, start) = (
        start.dtype,
        (helpers.flatten_tree(x) for x in (actual, expected, start)),
    )
    # The relative error of a step, for a moment with a mantissa of 23, 7 or 3 bits.
    relative_error = {"32bit": 1e-4, "16bit": 2**-7, "8bit": 2**-3}[moments]
    tolerance = relative_error * abs(expected - start).max(initial=0)
    if dtype != jnp.float32:
        # A stochastic step may be off by one ulp. With a master copy, the update is still rounded.
        size = np.maximum(abs(expected), abs(start)) if weights == "stochastic" else 0.0
        tolerance += float(jnp.finfo(dtype).eps) * (3 * size + abs(expected - start) / 2)
    np.testing.assert_array_less(abs(actual - expected), tolerance + 2e-7)


@pytest.mark.parametrize(
    ("name", "moments", "weights", "is_jitted"),
    # The sampled cases run under `jit` in the next test.
    [(*case, False) for case in SAMPLED_CASES]
    + [(*case, True) for case in CASES if case not in SAMPLED_CASES],
)
def test_matches_float32_optax_and_keeps_its_types(name, moments, weights, is_jitted):
    tx = make_optimizer(name, 0.05, moments=moments, weights=weights)
    update = jax.jit(tx.update) if is_jitted else tx.update
    params, state = PARAMS, (initial_state := tx.init(PARAMS))
    for _ in range(3):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            updates, state = update(GRADIENTS, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
        params = optax.apply_updates(params, updates)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, initial_state)
    assert ox.get_moments(state).count == 3
    actual, expected = ox.float32_params(params, state), run_reference_steps(name)
    for key, start in PARAMS.items():
        assert_within_formats(actual[key], expected[key], start, moments, weights)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_the_first_step_is_the_learning_rate(self):
        tx, param = ox.adam(0.125, **helpers.FOUR_BYTES), jnp.ones(8, jnp.bfloat16)
        update, _ = self.variant(tx.update)(param, tx.init(param), param)
        np.testing.assert_allclose(np.float32(update), -0.125, atol=0.02)


@parametrize_sampled_cases
def test_scan_under_vmap_equals_eager_steps(name, moments, weights):
    tx, expected = run_two_eager_steps(name, moments, weights)

    def run_training(params, gradients):
        def run_iteration(carry, _):
            return apply_step(tx, *carry, gradients), None

        return jax.lax.scan(run_iteration, (params, tx.init(params)), length=2)[0][0]

    params, gradients = (
        jax.tree.map(lambda *leaves: np.stack(leaves), sample_edge_case_tree(2), second)
        for second in (PARAMS, GRADIENTS)
    )
    batch = jax.jit(jax.vmap(run_training))(params, gradients)
    assert_same_weights(jax.tree.map(lambda x: x[1], batch), expected)


@pytest.mark.parametrize(("name", "moments", "weights"), CASES)
def test_lowers_for_accelerators(name, moments, weights):
    tx = optax.chain(
        ox.clip_by_global_norm(1.0), make_optimizer(name, moments=moments, weights=weights)
    )
    arguments = PARAMS, jax.eval_shape(tx.init, PARAMS), GRADIENTS
    exported = jax.export.export(ox.make_step(tx), platforms=["cuda", "tpu"])(*arguments)
    assert exported.platforms == ("cuda", "tpu")
    # Only the CPU back end may emit these operations.
    assert not re.search("custom_call|while", exported.mlir_module())


@helpers.parametrize_each_value(
    name=["scale_by_adam", "scale_by_adam", "scale_by_adamax"], moments=helpers.MOMENT_FORMATS
)
def test_scale_by_is_the_optimizer_without_its_rate(name, moments):
    chain = optax.chain(getattr(ox, name)(moments=moments), optax.scale(-0.05))
    actual = helpers.run_steps(ox.mixed_precision(chain), PARAMS, GRADIENTS, 2)[0]
    assert_same_weights(
        actual, run_two_eager_steps(name.removeprefix("scale_by_"), moments, "master")[1]
    )


@helpers.parametrize_all_formats
def test_init_takes_shapes_and_empty_trees(formats):
    tx = ox.adamw(1e-3, **formats)
    shapes = jax.eval_shape(lambda: PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(tx.init(shapes), tx.init(PARAMS))
    updates, state = tx.update({}, tx.init({}), {})
    assert (updates, state.count) == ({}, 1)


@helpers.parametrize_sampled_formats
def test_rate_and_step_never_recompile(formats):
    injected = optax.inject_hyperparams(ox.adamw, hyperparam_dtype=jnp.float32)(0.1, **formats)
    scheduled = ox.adamw(optax.linear_schedule(0.1, 0.0, 2), **formats)
    params = {"w": jnp.ones(8, jnp.bfloat16)}

    @jax.jit
    @chex.assert_max_traces(n=1)
    def compute_updates(rate, injected_state, state):
        traced = ox.adamw(rate, **formats).update(params, state, params)[0]
        from_injected, injected_state = injected.update(params, injected_state, params)
        from_schedule, state = scheduled.update(params, state, params)
        return (traced, from_injected, from_schedule), injected_state, state

    chex.clear_trace_counter()
    injected_state, state = injected.init(params), scheduled.init(params)
    for rate in (0.1, 0.05, 0.0):
        injected_state.hyperparams["learning_rate"] = jnp.float32(rate)
        updates, injected_state, state = compute_updates(rate, injected_state, state)
        np.testing.assert_allclose(
            list(map(helpers.compute_mean, updates)), -rate, rtol=0.1, atol=5e-3
        )
