"""The generic adapters: state structure, weight formats, nesting and saved states."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers

ONES = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16)}
FLOAT32 = helpers.cast_tree(ONES, "float32")
IS_A = {"a": True, "b": False}
PROGRAMS = {
    "optimizer": lambda lib: lib.yogi(1e-3),
    "chain by hand": lambda lib: lib.chain(lib.scale_by_rms(), lib.scale(-1e-3)),
    "plateau": lambda lib: lib.chain(lib.yogi(1e-3), lib.contrib.reduce_on_plateau(patience=5)),
    "clipped injection": lambda lib: lib.chain(
        lib.clip_by_global_norm(1.0), lib.inject_hyperparams(lib.yogi)(lambda step: 1e-3)
    ),
    "injected scale": lambda lib: lib.chain(
        lib.scale_by_yogi(), lib.inject_hyperparams(lib.scale)(-1e-3)
    ),
    "injected last preprocessor": lambda lib: lib.chain(
        lib.scale(-1e-2), lib.inject_hyperparams(lib.clip)(1e-3)
    ),
    "nested": lambda lib: lib.apply_if_finite(
        lib.MultiSteps(
            lib.partition({True: lib.flatten(lib.adan(1e-3)), False: lib.scale(-1e-3)}, IS_A), 2
        ),
        3,
    ),
}


def train_weights(tx, params, step_count=400, **extra_args):
    return ox.float32_params(*helpers.run_steps(tx, params, params, step_count, **extra_args))


@pytest.mark.parametrize("make_optimizer", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_has_optax_state_in_float32_and_its_results_in_bfloat16(make_optimizer):
    tx, reference = make_optimizer(ox), make_optimizer(optax)
    chex.assert_trees_all_equal(tx.init(FLOAT32), reference.init(FLOAT32))
    expected = train_weights(reference, FLOAT32, 40, value=1.0)
    assert (
        helpers.compute_relative_error(train_weights(tx, ONES, 40, value=1.0), expected, ONES)
        < 1e-3
    )

    params, state, step = jax.tree.map(jnp.copy, ONES), tx.init(ONES), ox.make_step(tx)
    for _ in range(40):
        params, state = step(params, state, ONES, value=1.0)
    assert helpers.compute_relative_error(ox.float32_params(params, state), expected, ONES) < 1e-3


@pytest.mark.parametrize(
    ("tx", "step_count"),
    [(ox.MultiSteps(optax.adam(1e-3), 2), 800), (ox.apply_if_finite(optax.adam(1e-3), 3), 400)],
)
def test_an_optax_optimizer_inside_a_wrapper_keeps_its_steps(tx, step_count):
    np.testing.assert_allclose(
        helpers.flatten_tree(train_weights(tx, ONES, step_count)), 0.6, atol=1e-4
    )


WEIGHT_REQUESTS = {
    "optimizer": lambda **weights: ox.sign_sgd(1e-3, **weights),
    "member": lambda **weights: ox.chain(ox.sign_sgd(2e-3, **weights), ox.scale(0.5)),
    "wrapper": lambda **weights: ox.flatten(ox.sgd(1e-3), **weights),
    "inside a wrapper": lambda **weights: ox.flatten(ox.sgd(1e-3, **weights)),
    "selector": lambda **weights: ox.masked(optax.sgd(1e-3), True, **weights),
    "injected": lambda **weights: ox.inject_hyperparams(ox.sign_sgd)(1e-3, **weights),
}


@pytest.mark.parametrize(("weights", "byte_count"), [("stochastic", 0), ("residual", 1)])
@pytest.mark.parametrize("make_optimizer", WEIGHT_REQUESTS.values(), ids=WEIGHT_REQUESTS)
def test_weight_formats(make_optimizer, weights, byte_count):
    tx, ones = make_optimizer(weights=weights), jnp.ones(1024, "bfloat16")
    params, state = helpers.run_steps(tx, ones, ones, 100)
    assert sum(x.nbytes for x in jax.tree.leaves(state)) // ones.size == byte_count
    assert helpers.compute_mean(ox.float32_params(params, state)) == pytest.approx(0.9, abs=2e-3)


@pytest.mark.parametrize(
    "tx",
    [
        ox.chain(ox.clip_by_global_norm(1), optax.zero_nans()),
        ox.chain(optax.clip(1), ox.chain(optax.zero_nans())),
        ox.chain(ox.clip_by_block_rms(1), ox.ema(0.9)),
        ox.chain(ox.inject_hyperparams(ox.clip)(1.0), ox.zero_nans()),
        ox.named_chain(("clip", ox.clip(1))),
        ox.flatten(ox.clip_by_global_norm(1)),
        ox.masked(optax.clip_by_global_norm(1), IS_A),
        ox.apply_if_finite(optax.clip(1), 1),
    ],
)
def test_a_preprocessor_returns_gradients_without_rounding_them_onto_the_weights(tx):
    gradients = ox.tree.full_like(ONES, 1e-3)
    for params in (ONES, None):
        updates, _ = tx.update(gradients, tx.init(ONES), params)
        chex.assert_trees_all_equal(updates, gradients, strict=True)


def test_a_nested_chain_of_preprocessors_rounds_the_step_before_it():
    tx = ox.chain(optax.scale(-1e-3), ox.chain(optax.clip(1), ox.chain(optax.zero_nans())))
    assert helpers.compute_mean(train_weights(tx, ONES)) == pytest.approx(0.6, abs=1e-4)


def test_a_custom_transformation_is_taken_to_make_steps():
    descend = ox.stateless_with_tree_map(lambda gradient, _: -1e-3 * gradient)
    for tx in (ox.chain(ox.clip(1), descend), ox.masked(descend, True)):
        assert helpers.compute_mean(train_weights(tx, ONES)) == pytest.approx(0.6, abs=1e-4)


def test_a_moving_average_of_bfloat16_weights_keeps_small_increments():
    tx = ox.ema(0.999, debias=False)
    state = jax.lax.fori_loop(0, 2000, lambda _, state: tx.update(ONES, state)[1], tx.init(ONES))
    assert helpers.compute_mean(state.ema) == pytest.approx(1 - 0.999**2000, rel=1e-4)


def test_injected_hyperparameters_stay_float32_and_can_be_edited():
    tx = ox.chain(ox.clip_by_global_norm(9.0), ox.inject_hyperparams(ox.adam)(learning_rate=0.0))
    state = tx.init(ONES)
    state[1].hyperparams["learning_rate"] = jnp.float32(1e-3)
    weights = ox.float32_params(*helpers.run_steps(tx, ONES, ONES, 400, state))
    assert helpers.compute_mean(weights) == pytest.approx(0.6, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_moments_survive_a_wrapper_that_selects_by_multiplication(dtype):
    def train(library, params, **options):
        tx = library.contrib.sam(library.adam(1e-3, **options), library.sgd(1e-3))
        return train_weights(tx, params, 40)

    actual = train(ox, helpers.cast_tree(ONES, dtype), moments="16bit")
    assert helpers.compute_relative_error(actual, train(optax, FLOAT32), ONES) < 0.01


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: ox.chain(ox.clip(1), tx)])
def test_schedule_free_weights_for_evaluation(wrap):
    reference = optax.contrib.schedule_free_sgd(1e-3)
    params, state = helpers.run_steps(reference, FLOAT32, FLOAT32, 400)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    params, state = helpers.run_steps(wrap(ox.contrib.schedule_free_sgd(1e-3)), ONES, ONES, 400)
    actual = ox.contrib.schedule_free_eval_params(state, params)
    chex.assert_trees_all_equal(actual, helpers.cast_tree(expected, "bfloat16"), strict=True)
    actual = ox.contrib.schedule_free_eval_params(state, ox.float32_params(params, state))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)


def test_lbfgs_reuses_the_gradient_of_its_line_search():
    def compute_loss(x):
        return jnp.sum(jnp.array([1.0, 9.0]) * (x - 1.001) ** 2)

    def take_step(_, carry):
        value, grad = ox.value_and_grad_from_state(compute_loss)(carry[0], state=carry[1])
        return helpers.apply_step(tx, *carry, grad, value=value, grad=grad, value_fn=compute_loss)

    tx, params = ox.lbfgs(), jnp.full(2, 1.5, "bfloat16")
    carry = jax.lax.fori_loop(0, 8, take_step, (params, tx.init(params)))
    np.testing.assert_allclose(ox.float32_params(*carry), 1.001, rtol=1e-5)


@pytest.mark.parametrize("dtypes", [("float32",) * 2, ("bfloat16",) * 2, ("float32", "bfloat16")])
def test_tree_map_params_reaches_every_array_of_a_parameter(dtypes):
    params = {"a": jnp.ones(2, dtypes[0]), "b": jnp.ones((2, 2), dtypes[1])}
    tx = ox.chain(ox.clip(1), ox.partition({True: ox.yogi(1e-3), False: ox.yogi(1e-3)}, IS_A))
    state = tx.init(params)
    ranks = ox.tree_map_params(tx, jnp.ndim, state, transform_non_params=lambda _: 0)
    assert ranks == jax.tree.map(jnp.ndim, state)


def test_sums_over_a_tree_are_float32():
    tree = [jnp.ones(256, "bfloat16"), *[jnp.full(1, 0.75, "bfloat16")] * 40]
    assert ox.tree.sum(tree) == 286
    assert ox.tree.vdot(tree, tree) == ox.tree.norm(tree, squared=True) == 278.5
    projected = ox.projections.projection_l2_ball(tree)
    chex.assert_trees_all_equal_dtypes(projected, tree)
    assert np.linalg.norm(helpers.flatten_tree(projected)) == pytest.approx(1, abs=2**-8)


@pytest.mark.parametrize("inner", [optax.adam(1e-3), optax.rmsprop(1e-3)], ids=["adam", "rmsprop"])
@pytest.mark.parametrize(("name", "argument"), [("MultiSteps", 2), ("apply_if_finite", 3)])
def test_a_state_of_release_0_2_0_around_an_optax_optimizer_opens(name, argument, inner):
    """That release kept the state of Optax's wrapper, with the inner state in bfloat16."""
    old, tx = (getattr(library, name)(inner, argument) for library in (optax, ox))
    chex.assert_trees_all_equal(tx.init(FLOAT32), old.init(FLOAT32), strict=True)

    saved = flax.serialization.to_bytes(helpers.run_steps(old, ONES, ONES, 5)[1])
    restored = flax.serialization.from_bytes(old.init(ONES), saved)
    with pytest.raises(ox.MismatchError, match=r"upgrade_state\(saved_state, tx.init\(params\)\)"):
        tx.update(ONES, restored, ONES)
    state = ox.upgrade_state(restored, tx.init(ONES))
    actual = ox.float32_params(*helpers.run_steps(tx, ONES, ONES, 20, state))
    float32_state = ox.tree.cast_like(restored, old.init(FLOAT32))
    expected, _ = helpers.run_steps(old, FLOAT32, FLOAT32, 20, float32_state)
    assert helpers.compute_relative_error(actual, expected, ONES) < 1e-3


def test_upgrade_state_rejects_another_optimizer_or_model():
    initial_state = ox.yogi(1e-3).init(ONES)
    for saved in (optax.adan(1e-3).init(ONES), optax.yogi(1e-3).init(ONES | {"a": jnp.ones(3)})):
        with pytest.raises(ox.MismatchError, match="same transformation and the same parameters"):
            ox.upgrade_state(saved, initial_state)


def make_preprocessor():
    return ox.chain(ox.clip_by_global_norm(1), optax.trace(0.9))


RELEASED_LAYOUTS = [
    (ox.chain(optax.trace(0.9), optax.scale(-1)), ".inner_state[0].trace .master"),
    (
        ox.chain(optax.clip(1), ox.MultiSteps(optax.sgd(1), 2)),
        ".inner_state[1].mini_step .inner_state[1].gradient_step .inner_state[1].acc_grads .master",
    ),
    (
        ox.chain(make_preprocessor(), ox.sgd(1)),
        ".inner_state[0].inner_state[1].trace .inner_state[1].count .master",
    ),
    (ox.chain(optax.scale(-1), make_preprocessor()), "[1].inner_state[1].trace [1].master"),
    (
        ox.MultiSteps(optax.chain(optax.clip(1), ox.sgd(1)), 2),
        ".mini_step .gradient_step .inner_opt_state[1].count .inner_opt_state[1].master .acc_grads",
    ),
    (
        ox.chain(optax.clip(1), optax.partition({0: ox.sgd(1), 1: optax.set_to_zero()}, 0)),
        "[1].inner_states[0].inner_state.count [1].inner_states[0].inner_state.master",
    ),
]
ADAPTER_LAYOUTS = [
    (ox.signum(1), ".inner_state[0].count .inner_state[0].ema .master"),
    (ox.flatten(ox.sgd(1), weights="stochastic"), ".inner_state.count .dither_count"),
    (ox.chain(ox.trace(0.9), ox.scale(-1)), ".inner_state[0].trace .master"),
    (ox.chain(ox.clip(1), ox.trace(0.9)), "[1].trace"),
    (ox.masked(optax.sgd(1), True), ".inner_state.master"),
]


@pytest.mark.parametrize(("tx", "paths"), RELEASED_LAYOUTS + ADAPTER_LAYOUTS)
def test_state_layout_for_a_bfloat16_parameter(tx, paths):
    leaves = jax.tree.leaves_with_path(jax.eval_shape(tx.init, ONES["a"]))
    assert [jax.tree_util.keystr(path) for path, _ in leaves] == paths.split()


def test_a_hidden_optax_optimizer_after_preprocessors_keeps_its_steps():
    tx = ox.apply_if_finite(optax.chain(ox.chain(optax.clip(1)), optax.sgd(1e-3)), 1)
    assert helpers.compute_mean(train_weights(tx, ONES)) == pytest.approx(0.6, abs=1e-4)


@pytest.mark.parametrize(
    "tx", [ox.scale(-1e-3), ox.scale_by_learning_rate(1e-3), ox.scale_by_schedule(lambda _: -1e-3)]
)
def test_a_learning_rate_alone_keeps_its_steps(tx):
    assert helpers.compute_mean(train_weights(tx, ONES)) == pytest.approx(0.6, abs=1e-4)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(ONES, tx.init(ONES))


def test_a_scale_in_optax_chain_does_not_round_the_gradient_of_a_later_optimizer():
    with pytest.raises(ValueError, match=r"Write optax_ext\.chain"):
        train_weights(optax.chain(ox.scale(1e-3), ox.adam(1e-3)), ONES)


@pytest.mark.parametrize(
    ("update_average", "expected"),
    [
        (lambda x: ox.incremental_update(ox.tree.zeros_like(ONES), x, 2**-10), 1 - 2**-10),
        (lambda x: ox.update_moment(ox.tree.zeros_like(ONES), x, 0.999, 1), 0.999),
        (lambda x: ox.tree.update_moment_per_elem_norm(ox.tree.zeros_like(x), x, 0.999, 2), 0.999),
        (lambda x: ox.update_infinity_moment(ox.tree.zeros_like(ONES), x, 0.999, 0), 0.999),
    ],
)
def test_a_moving_average_function_keeps_small_increments(update_average, expected):
    assert helpers.compute_mean(update_average(update_average(ONES))) == pytest.approx(expected**2)


def test_a_complex_moment_dtype_is_accepted():
    params = jnp.array([1 + 2j, -3j])
    actual, expected = (
        helpers.run_steps(library.adam(0.1, mu_dtype="complex64"), params, params, 2)[0]
        for library in (ox, optax)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_hyperparameters_can_be_stored_in_bfloat16_on_request():
    tx = ox.inject_hyperparams(ox.sgd, hyperparam_dtype=jnp.bfloat16)(2**-12, momentum=0.5)
    params, state = helpers.run_steps(tx, ONES, ONES, 2)
    assert state.hyperparams["momentum"].dtype == jnp.bfloat16
    assert helpers.compute_mean(ox.float32_params(params, state)) == 1 - 2.5 * 2**-12


def test_a_direction_needs_no_parameters_outside_optax_chain():
    tx = ox.scale_by_adam()
    np.testing.assert_allclose(helpers.flatten_tree(tx.update(ONES, tx.init(ONES))[0]), 1, 1e-6)
    tx = optax.chain(tx, optax.scale(-1e-3))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(ONES, tx.init(ONES))


def test_contrib_muon_selects_the_leaves_that_optax_selects():
    params = helpers.sample_tree({"embedding": (3, 2), "stack": (2, 3, 2)})
    actual, expected = (
        helpers.run_steps(library.contrib.muon(0.1), params, params, 1)[0]
        for library in (ox, optax)
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
