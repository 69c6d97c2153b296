"""Inside and around Optax's own wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers

PARAMS = helpers.cast_tree(
    jax.tree.map(lambda x: x / 4, helpers.sample_tree({"w": (48, 32), "b": (32,)})), "bfloat16"
)
STEPS = 60
GRADIENTS = helpers.make_noisy_gradients(PARAMS, STEPS)
IS_MATRIX = {"w": True, "b": False}


def select_matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


def assert_matches_float32(tx, reference, formats, **extra_args):
    """`tx` in bfloat16 moves as `reference` does in float32."""
    actual = ox.float32_params(*helpers.run_steps(tx, PARAMS, GRADIENTS, STEPS, **extra_args))
    weights32 = helpers.cast_tree(PARAMS, "float32")
    expected_params, _ = helpers.run_steps(
        reference,
        weights32,
        lambda t: helpers.cast_tree(GRADIENTS(t), "float32"),
        STEPS,
        **extra_args,
    )
    is_exact = formats["weights"] == "master" and formats.get("moments") != "8bit"
    assert helpers.compute_relative_error(actual, expected_params, PARAMS) < (
        0.005 if is_exact else 0.15
    )
    displacement, expected = (
        helpers.flatten_tree(x) - helpers.flatten_tree(PARAMS) for x in (actual, expected_params)
    )
    assert displacement @ expected / (expected @ expected) == pytest.approx(1, abs=0.02)


WRAPPERS = {
    "chain": lambda lib, **f: optax.chain(lib.clip_by_global_norm(20.0), lib.adamw(1e-3, **f)),
    "masked": lambda lib, **f: optax.chain(
        optax.masked(optax.set_to_zero(), {"w": False, "b": True}),
        optax.masked(lib.adamw(1e-3, **f), IS_MATRIX),
    ),
    "partition": lambda lib, **f: optax.partition(
        {True: lib.lamb(5e-3, **f), False: lib.adamw(1e-3, mask=IS_MATRIX, **f)}, IS_MATRIX
    ),
    "MultiSteps": lambda lib, **f: optax.MultiSteps(lib.adamw(2e-3, **f), 2),
    "apply_if_finite": lambda lib, **f: optax.apply_if_finite(lib.adamw(1e-3, **f), 3),
    "inject_hyperparams": lambda lib, **f: optax.inject_hyperparams(
        lib.adamw, static_args="mask", hyperparam_dtype=jnp.float32
    )(optax.linear_schedule(2e-3, 0, STEPS), weight_decay=1.0, mask=select_matrices, **f),
}


@helpers.parametrize_each_value(wrapper=WRAPPERS, moments=["32bit", "16bit"])
def test_wrapped_optimizer_with_a_master_copy_follows_float32(wrapper, moments):
    formats = {"moments": moments, "weights": "master"}
    assert_matches_float32(WRAPPERS[wrapper](ox, **formats), WRAPPERS[wrapper](optax), formats)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_optimizer_in_four_bytes_follows_float32(wrapper):
    formats = helpers.FOUR_BYTES
    assert_matches_float32(WRAPPERS[wrapper](ox, **formats), WRAPPERS[wrapper](optax), formats)


OPTAX_OPTIMIZERS = {
    "muon": lambda lib: optax.contrib.muon(5e-3),
    "adafactor": lambda lib: optax.adafactor(5e-3, min_dim_size_to_factor=8),
    "MultiSteps": lambda lib: optax.MultiSteps(lib.adam(2e-3), 2),
    "scale": lambda lib: optax.chain(lib.adam(1e-2), optax.scale(0.1)),
    "ema": lambda lib: optax.chain(lib.adam(1e-3), optax.ema(0.9)),
    "reduce_on_plateau": lambda lib: optax.chain(
        lib.adam(2e-3), optax.contrib.reduce_on_plateau(factor=0.5, patience=15)
    ),
}


@pytest.mark.parametrize(
    ("inner", "weights"),
    [(inner, "master") for inner in OPTAX_OPTIMIZERS]
    + [(inner, "stochastic") for inner in ("adafactor", "MultiSteps", "reduce_on_plateau")],
)
def test_mixed_precision_follows_float32(inner, weights):
    tx = ox.mixed_precision(OPTAX_OPTIMIZERS[inner](ox), weights)
    reference = optax.with_extra_args_support(OPTAX_OPTIMIZERS[inner](optax))
    assert_matches_float32(tx, reference, {"weights": weights}, value=1.0)


def test_mixed_precision_keeps_one_master_copy():
    state = ox.mixed_precision(ox.adam(1e-3)).init(PARAMS)
    assert state.inner_state.master is None
    chex.assert_trees_all_equal(state.master, helpers.cast_tree(PARAMS, "float32"), strict=True)


def test_stochastic_weights_inside_mixed_precision_are_not_ignored():
    inner = optax.chain(ox.adam(1e-3, weights="stochastic"), optax.scale(0.5))
    with pytest.raises(ValueError, match=r'mixed_precision\(..., weights="stochastic"\)'):
        ox.mixed_precision(inner).init(PARAMS)
    assert not hasattr(ox.mixed_precision(inner, "stochastic").init(PARAMS), "master")


@helpers.parametrize_sampled_formats
def test_apply_if_finite_skips_a_nonfinite_step(formats):
    tx = optax.apply_if_finite(ox.adamw(0.1, **formats), 3)
    params, state = helpers.apply_step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    skipped, after = helpers.apply_step(tx, params, state, PARAMS | {"b": PARAMS["b"] * jnp.nan})
    chex.assert_trees_all_equal((skipped, after.inner_state), (params, state.inner_state))


@helpers.parametrize_each_value(
    formats=helpers.SAMPLED_FORMATS * 2,
    dtype=["float32", "bfloat16"],
    wrapped=[False, False, False, True, True, True],
)
def test_tree_map_params_and_tree_get(formats, dtype, wrapped):
    params = {"w": PARAMS["w"].astype(dtype), "b": PARAMS["b"].astype("float32")}
    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(1e-3, **formats))
    if wrapped:
        tx = ox.mixed_precision(ox.adamw(1e-3, moments=formats["moments"]), formats["weights"])
    _, state = helpers.apply_step(tx, params, tx.init(params), params)
    ranks = optax.tree_map_params(
        tx, lambda _, p: p.ndim, state, params, transform_non_params=lambda _: 0
    )
    assert ranks == jax.tree.map(jnp.ndim, state)
    assert optax.tree_utils.tree_get(state, "count") == 1


@pytest.mark.parametrize("name", helpers.OPTIMIZER_NAMES)
def test_injected_bfloat16_hyperparameters_are_rejected(name):
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(getattr(ox, name))(1e-3).init(PARAMS)


@pytest.mark.parametrize(
    ("argument", "value"), [("mask", select_matrices), ("mu_dtype", jnp.bfloat16)]
)
def test_a_function_injected_as_a_schedule_is_rejected(argument, value):
    tx = optax.inject_hyperparams(ox.adamw)(1e-3, **{argument: value})
    with pytest.raises(ValueError, match=f'static_args="{argument}"'):
        tx.init(helpers.cast_tree(PARAMS, "float32"))


@pytest.mark.parametrize(
    "tx", [ox.adam(1e-3), ox.mixed_precision(optax.adam(1e-3))], ids=["adam", "mixed_precision"]
)
def test_parameters_that_were_replaced_override_the_master_copy(tx):
    params, state = helpers.run_steps(tx, PARAMS, GRADIENTS, 5)
    replaced = params | {"w": jnp.full_like(params["w"], 3).at[0].set(0)}
    weights32 = ox.float32_params(replaced, state)
    np.testing.assert_array_equal(weights32["w"], replaced["w"])
    assert (weights32["b"] != params["b"]).any()
    next_weights = ox.float32_params(*helpers.apply_step(tx, replaced, state, GRADIENTS(5)))
    assert 0 < abs(next_weights["w"] - weights32["w"]).max() < 2e-3


def test_float32_params_rejects_another_model():
    with pytest.raises(ox.MismatchError, match=r"\['w'\]"):
        ox.float32_params({"b": PARAMS["b"]}, ox.adam(1e-3).init(PARAMS))


def test_extra_arguments_reach_the_inside_of_multi_steps():
    inner = optax.chain(ox.adam(1e-3), optax.contrib.reduce_on_plateau())
    tx = ox.mixed_precision(optax.MultiSteps(inner, 1))
    _, state = helpers.apply_step(tx, PARAMS, tx.init(PARAMS), PARAMS, value=2.0)
    assert optax.tree_utils.tree_get(state, "best_value") == 2


def test_swapped_arguments_are_rejected():
    tx = ox.adam(1e-3)
    with pytest.raises(TypeError, match="a state first"):
        ox.float32_params(tx.init(PARAMS), PARAMS)
    with pytest.raises(TypeError, match="expected an optimizer"):
        ox.footprint(PARAMS, tx)
    with pytest.raises(ox.MismatchError, match="order of the arguments"):
        tx.update(PARAMS, PARAMS, tx.init(PARAMS))
