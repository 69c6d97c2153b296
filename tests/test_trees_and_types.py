"""Mismatched inputs raise errors that name the leaf, and untrainable leaves are unchanged."""

import copy
import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers
from tests.helpers import (
    apply_step,
    make_optimizer,
    parametrize_optimizers,
    parametrize_sampled_formats,
)


def make_params(shape=(3, 1), dtype="float32"):
    return {"dense": {"kernel": jnp.ones(shape, dtype), "bias": jnp.ones(2, dtype)}}


def expect_mismatch(*parts):
    return pytest.raises(ox.MismatchError, match=".*".join(map(re.escape, parts)))


KERNEL = "['dense']['kernel']"
WRAPPED = ox.mixed_precision(optax.adam(1e-3))


def test_the_message_names_the_leaf_and_both_shapes():
    tx = ox.adam(1e-3)
    with pytest.raises(AssertionError) as error:
        tx.update(make_params((3,)), tx.init(make_params()), make_params())
    assert str(error.value) == (
        "gradient of ['dense']['kernel'] has shape (3,), but its moment mu has (3, 1)"
    )


@parametrize_optimizers
@pytest.mark.parametrize("shape", [(3,), ()])
def test_a_gradient_is_never_broadcast(name, moments, shape):
    tx = make_optimizer(name, moments=moments)
    with expect_mismatch(KERNEL, str(shape), "(3, 1)"):
        tx.update(make_params(shape), tx.init(make_params()), make_params())


@pytest.mark.parametrize("tx", [ox.sgd(1e-3), WRAPPED], ids=["sgd", "mixed_precision"])
def test_a_gradient_is_compared_with_its_parameter(tx):
    with expect_mismatch(KERNEL, "(3,)", "parameter", "(3, 1)"):
        tx.update(make_params((3,)), tx.init(make_params()), make_params())


@parametrize_sampled_formats
def test_state_of_another_model(formats):
    tx = ox.adam(1e-3, **formats)
    with expect_mismatch(KERNEL, "(3, 1)", "moment", "(3, 3)"):
        tx.update(make_params(), tx.init(make_params((3, 3))), make_params())
    with expect_mismatch("['other']"):
        tx.update(make_params(), tx.init({"other": jnp.ones(1)}), make_params())


def test_every_state_field_is_checked():
    tx, params = ox.amsgrad(1e-3), make_params(dtype="bfloat16")
    state = tx.init(params)
    for field, description in [
        ("nu", "moment nu"),
        ("nu_max", "moment nu_max"),
        ("master", "master copy"),
    ]:
        with expect_mismatch(KERNEL, "(3, 1)", description, "(1,)"):
            tx.update(params, state._replace(**{field: make_params((1,))}), params)
        with expect_mismatch(description, "['dense']['bias']", "float16", "float32"):
            tx.update(params, state._replace(**{field: make_params(dtype="float16")}), params)


@pytest.mark.parametrize("other", [ox.adam(1e-3), optax.adam(1e-3)], ids=["optax_ext", "optax"])
def test_state_of_another_format(other):
    with expect_mismatch(
        "mu of ['dense']['bias'] as float32", "adam_8bit", "uint16", "set_moments"
    ):
        ox.adam(1e-3, moments="8bit").update(
            make_params(), other.init(make_params()), make_params()
        )


@parametrize_sampled_formats
def test_parameters_cast_after_init(formats):
    tx, bfloat16_params = ox.adam(1e-3, **formats), make_params(dtype="bfloat16")
    with expect_mismatch("['dense']['bias']", "bfloat16", "float32"):
        tx.update(bfloat16_params, tx.init(make_params()), bfloat16_params)


@pytest.mark.parametrize("tx", [ox.adam(1e-3), ox.sgd(1e-3), WRAPPED])
def test_a_missing_or_extra_gradient_is_reported(tx):
    state = tx.init(make_params())
    with expect_mismatch(KERNEL, "not in the gradients"):
        tx.update({"dense": {"bias": jnp.ones(2)}}, state, make_params())
    with expect_mismatch("['extra'] is in the gradients"):
        tx.update(make_params() | {"extra": jnp.ones(2)}, state, make_params())
    with expect_mismatch("['extra'] is in the parameters"):
        tx.update(make_params(), state, make_params() | {"extra": jnp.ones(2)})


def test_a_rejected_step_leaves_its_arguments_usable():
    tx, params = ox.adam(1e-3), make_params()
    state, donating_step = tx.init(params), ox.make_step(tx)
    with expect_mismatch(KERNEL):
        donating_step(params, state, make_params((3,)))
    assert helpers.compute_mean(donating_step(params, state, make_params())[0]) == pytest.approx(
        0.999
    )


def assert_integer_leaves_unchanged(tx):
    params = {"w": jnp.ones(2, jnp.bfloat16), "ids": jnp.array([5, 100], jnp.int16)}
    float0 = jax.grad(lambda p: p["w"].sum().astype("float32"), allow_int=True)(params)
    for gradients in (float0, params):
        updates, state = tx.update(gradients, tx.init(params), params)
        chex.assert_trees_all_equal(updates["ids"], jnp.zeros(2, jnp.int16), strict=True)
        assert (updates["w"] < 0).all()
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))


@parametrize_sampled_formats
def test_integer_leaves_are_unchanged(formats):
    assert_integer_leaves_unchanged(
        optax.chain(ox.clip_by_global_norm(9.0), ox.adamw(0.1, **formats))
    )


@helpers.parametrize_weight_formats
def test_integer_leaves_are_unchanged_under_a_third_party_optimizer(weights):
    assert_integer_leaves_unchanged(ox.mixed_precision(optax.adamw(0.1), weights))


@pytest.mark.parametrize("tx", [ox.adam(1e-3), WRAPPED])
@pytest.mark.parametrize(
    ("leaf", "kind"),
    [(jax.random.key(0), "random key"), (jnp.ones(2, jnp.float8_e4m3fn), "float8"), (len, "array")],
)
def test_a_leaf_that_cannot_train_is_reported(tx, leaf, kind):
    with expect_mismatch("['odd']", kind):
        tx.init({"w": jnp.ones(2), "odd": leaf})


@parametrize_sampled_formats
@pytest.mark.parametrize("wrapped", [False, True])
def test_none_as_a_gradient_freezes_the_leaf_and_its_state(formats, wrapped):
    tx, params = ox.adamw(0.1, **formats), make_params(dtype="bfloat16") | {"head": jnp.ones(2)}
    if wrapped:
        tx = ox.mixed_precision(ox.adamw(0.1, moments=formats["moments"]), formats["weights"])
    params, state = apply_step(tx, params, tx.init(params), params)
    new_params, new_state = apply_step(tx, params, state, {"dense": None, "head": jnp.ones(2)})
    assert (new_params["head"] < params["head"]).all()

    def select_dense_leaves(tree):
        return [x for path, x in jax.tree.leaves_with_path(tree) if "dense" in str(path)]

    chex.assert_trees_all_equal(
        select_dense_leaves((new_params, new_state)), select_dense_leaves((params, state))
    )


def test_none_that_a_third_party_optimizer_mishandles_is_reported():
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    with expect_mismatch("['a']", "None"):
        WRAPPED.update(params | {"a": None}, WRAPPED.init(params), params)


@parametrize_sampled_formats
def test_types_are_stable_and_the_step_is_traced_once(formats):
    tx = ox.adam(1e-3, **formats)
    params = {"w": jnp.ones(2, jnp.bfloat16), "weak": jnp.asarray(1.0)}
    gradients = {"w": jnp.ones(2), "weak": 1.0}
    state, traces = tx.init(params), []
    types = jax.tree.map(jax.typeof, (params, state))

    def update_and_count(*args):
        traces.append(1)
        return tx.update(*args)

    donating_step = ox.make_step(optax.GradientTransformation(tx.init, update_and_count))
    for _ in range(3):
        params, state = donating_step(params, state, gradients)
    assert jax.tree.map(jax.typeof, (params, state)) == types
    assert len(traces) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [jax.checking_leaks, jax.disable_jit])
def test_python_scalars_and_numpy_arrays_train_in_debugging_modes(mode):
    params = {"scalar": 1.0, "array": np.ones(2)}
    clipped = optax.chain(ox.clip_by_global_norm(9), ox.adamw(0.1, weight_decay=0))
    for tx in (clipped, ox.mixed_precision(optax.adam(0.1))):
        with mode():
            assert helpers.compute_mean(
                apply_step(tx, params, tx.init(params), params)[0]
            ) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adam", {"b2": 1}, "b2 must be in [0, 1)"),
        ("adamax", {"b1": 1.5}, "b1 must be in [0, 1)"),
        ("lamb", {"eps": -1}, "eps must be in [0, inf)"),
        ("adam", {"b1": float("nan")}, "b1 must be in"),
        ("adam", {"b1": optax.constant_schedule(0.9)}, "inject_hyperparams"),
        ("adam", {"learning_rate": "1e-3"}, "learning rate must be a single number"),
        ("adamw", {"weight_decay": -0.1}, "weight_decay must be in [0, inf)"),
        ("lion", {"b2": 1}, "b2 must be in [0, 1)"),
        ("sgd", {"momentum": 1.5}, "momentum must be in [0, 1"),
        ("adam", {"moments": "4bit"}, "'32bit', '16bit', '8bit'"),
        ("adam", {"weights": "kahan"}, "'master', 'stochastic'"),
        ("adam", {"mu_dtype": jnp.int8}, "mu_dtype must be"),
        ("adam", {"mu_dtype": jnp.bfloat16, "moments": "8bit"}, "mu_dtype cannot be combined"),
        *[(name, {"moments": "8bit"}, f"{name} cannot use") for name in ("amsgrad", "adagrad")],
    ],
)
def test_invalid_arguments_raise_at_construction(name, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_optimizer(name, **arguments)


def test_complex_leaves_need_32bit_moments():
    with pytest.raises(ValueError, match=r"\['z'\] is complex.*32bit"):
        ox.adam(1e-3, moments="16bit").init({"z": jnp.ones(2, jnp.complex64)})
    with expect_mismatch("complex64", "real"):
        ox.sgd(1e-3).update(jnp.ones(2, jnp.complex64), ox.sgd(1e-3).init(jnp.ones(2)), jnp.ones(2))


def test_a_mask_must_cover_every_leaf():
    tx = ox.adamw(1e-3, mask={"dense": {"bias": False}})
    with expect_mismatch("mask", KERNEL):
        tx.update(make_params(), tx.init(make_params()), make_params())


@pytest.mark.parametrize(
    ("tx", "dtype", "message"),
    [
        (ox.adamw(1e-3), "float32", "adamw needs .* decays"),
        (ox.lamb(1e-3), "float32", "lamb needs .* trust ratio"),
        (ox.adam(1e-3), "bfloat16", "adam needs .* bfloat16"),
        (ox.sgd(1e-3, weights="stochastic"), "float16", "sgd needs .* float16"),
        (WRAPPED, "bfloat16", "mixed_precision needs"),
    ],
)
def test_missing_params_name_the_optimizer_and_the_reason(tx, dtype, message):
    with pytest.raises(ValueError, match=message):
        tx.update(make_params(), tx.init(make_params(dtype=dtype)))


@parametrize_sampled_formats
def test_params_are_optional_where_optax_makes_them_optional(formats):
    tx, gradients = ox.adam(1e-3, **formats), make_params(dtype="float16")
    state = tx.init(make_params())
    chex.assert_trees_all_equal(
        tx.update(gradients, state), tx.update(gradients, state, make_params()), strict=True
    )


@parametrize_sampled_formats
def test_state_can_be_copied_and_pickled(formats):
    state = ox.adam(1e-3, **formats).init(make_params())
    assert type(copy.deepcopy(state)) is type(pickle.loads(pickle.dumps(state))) is type(state)
