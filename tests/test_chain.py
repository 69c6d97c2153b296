"""`ox.chain`: any members in any order, in float32, with one rounding and one master copy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from tests import helpers

PARAMS = jax.tree.map(lambda x: x / 4, helpers.sample_tree({"w": (48, 32), "b": (32,)}, "bfloat16"))
GRADIENTS = helpers.make_noisy_gradients(PARAMS, 20)
SCHEDULE = optax.linear_schedule(1e-3, 5e-4, 20)
MEMBERS = {
    "clip": lambda library: library.clip_by_global_norm(0.5),
    "scale_by_adam": lambda library: library.scale_by_adam(),
    "adamw": lambda library: library.adamw(1e-2, weight_decay=0.5),
    "decay": lambda library: optax.add_decayed_weights(0.01),
    "ema": lambda library: optax.ema(0.9),
    "MultiSteps": lambda library: library.MultiSteps(library.sgd(0.5), 2),
}


def build_adamw_chain(**options):
    adam = ox.scale_by_adam(moments="8bit")
    rest = optax.add_decayed_weights(0.1), optax.scale_by_schedule(SCHEDULE), optax.scale(-1)
    return ox.chain(ox.clip_by_global_norm(1.0), adam, *rest, **options)


def find_master_copies(state):
    return [x for path, x in jax.tree.leaves_with_path(state) if "master" in str(path)]


@settings(max_examples=5)
@given(st.lists(st.sampled_from(list(MEMBERS)), min_size=1, max_size=3), st.booleans())
def test_any_order_follows_float32_with_one_master_copy(names, rate_first):
    def list_members(library):
        selected, rate = [MEMBERS[name](library) for name in names], library.sgd(2e-3)
        return [rate, *selected, optax.scale(1e-2)] if rate_first else [*selected, rate]

    params, state = helpers.run_steps(ox.chain(*list_members(ox)), PARAMS, GRADIENTS, 20)
    float32_params = helpers.cast_tree(PARAMS, "float32")
    reference = optax.chain(*list_members(optax))
    expected, _ = helpers.run_steps(
        reference, float32_params, lambda t: helpers.cast_tree(GRADIENTS(t), "float32"), 20
    )
    # A step as large as its weight may lose 0.5%.
    assert helpers.compute_relative_error(ox.float32_params(params, state), expected, PARAMS) < 2e-3
    assert len(find_master_copies(state)) == len(PARAMS)


def test_before_an_optimizer_the_state_is_that_of_optax_chain():
    groups = {True: ox.adamw(1e-3, weights="stochastic"), False: ox.adamw(1e-3)}
    members = optax.clip_by_global_norm(1.0), optax.partition(groups, {"w": True, "b": False})
    actual, expected = (chain(*members).init(PARAMS) for chain in (ox.chain, optax.chain))
    chex.assert_trees_all_equal(actual, expected, strict=True)
    with pytest.raises(ValueError, match='weights="stochastic"'):
        ox.chain(*members, optax.scale(0.5)).init(PARAMS)


def test_stochastic_weights_of_a_member_apply_to_the_chain():
    tx = ox.chain(ox.adam(1e-3, weights="stochastic"), optax.scale(0.5))
    ones = jnp.ones(4096, "bfloat16")
    params, state = helpers.run_steps(tx, ones, ones, 400)
    assert find_master_copies(state) == []
    assert helpers.compute_mean(params) == pytest.approx(0.8, abs=1e-3)


@pytest.mark.parametrize("own_jit", [False, True])
def test_the_chain_of_parts_takes_four_bytes_in_place(own_jit):
    tx, params = (
        build_adamw_chain(weights="stochastic"),
        jax.ShapeDtypeStruct((1024, 1024), "bfloat16"),
    )
    state = jax.eval_shape(tx.init, params)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 2.001 * params.size
    assert helpers.measure_temporary_bytes(tx, params, own_jit) < 0.01


def test_observing_the_gradients_makes_no_float32_copy():
    tx = ox.chain(optax.snapshot("norm", ox.global_norm), ox.clip_by_global_norm(1.0), ox.adam(0.1))
    assert (
        helpers.measure_temporary_bytes(tx, jax.ShapeDtypeStruct((512, 512), "bfloat16"), True)
        < 0.01
    )


def test_the_chain_of_parts_is_adamw():
    adamw_chain = ox.chain(
        ox.clip_by_global_norm(1.0), ox.adamw(SCHEDULE, weight_decay=0.1, moments="8bit")
    )
    actual, expected = (
        ox.float32_params(*helpers.run_steps(tx, PARAMS, GRADIENTS, 20))
        for tx in (build_adamw_chain(), adamw_chain)
    )
    assert helpers.compute_relative_error(actual, expected, PARAMS) < 2e-3


@helpers.parametrize_weight_formats
def test_a_member_that_observes_sees_the_unrounded_step(weights):
    tx = ox.chain(ox.adam(1e-5, weights=weights), optax.snapshot("norm", ox.global_norm))
    ones = jnp.ones(10_000, "bfloat16")
    _, state = tx.update(ones, tx.init(ones), ones)
    assert optax.tree_utils.tree_get(state, "norm") == pytest.approx(1e-3, rel=1e-4)


@pytest.mark.parametrize("later_members", [[], [optax.scale(1.0)]])
def test_integer_frozen_and_float16_leaves(later_members):
    tx = ox.chain(ox.clip_by_global_norm(9.0), ox.adamw(0.25, weight_decay=0), *later_members)
    params = {"ids": jnp.arange(2), "frozen": jnp.ones(2), "half": jnp.ones(2, "float16")}
    gradients = {"ids": np.zeros(2, jax.dtypes.float0), "frozen": None, "half": params["half"]}
    with jax.numpy_dtype_promotion("strict"):
        updates, _ = tx.update(gradients, tx.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    assert helpers.flatten_tree(updates).tolist() == [0, 0, -0.25, -0.25, 0, 0]


def test_invalid_arguments():
    with pytest.raises(TypeError, match="expected an optimizer"):
        ox.chain(ox.adam)
    with pytest.raises(ox.MismatchError, match="this chain's init"):
        ox.chain(ox.adam(1e-3)).update(PARAMS, ox.adam(1e-3).init(PARAMS), PARAMS)
