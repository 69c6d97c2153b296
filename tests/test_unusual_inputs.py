"""Valid inputs that are easy to mishandle give the right result, or an error with a remedy."""

import dataclasses

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import optax_ext as ox
from optax_ext import _xla
from tests import helpers

ONES = jnp.ones(2048, "bfloat16")
WRAPPED = {
    "adam": ox.adam(0.125),
    "chain": ox.chain(ox.clip_by_global_norm(1.0), ox.adam(0.125)),
    "MultiSteps": ox.MultiSteps(ox.adam(0.125), 1),
    "mixed_precision": ox.mixed_precision(optax.adam(0.125)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_float32_gradients_leave_low_precision_weights_in_their_dtype(name):
    tx = WRAPPED[name]
    for update in (tx.update, jax.jit(tx.update)):
        updates, _ = update(jnp.ones(2048), tx.init(ONES), ONES)
        chex.assert_trees_all_equal(eqx.apply_updates(ONES, updates), 0.875 * ONES, strict=True)


def test_shapes_are_checked_with_chex_asserts_disabled():
    tx, param = ox.sgd(1.0), jnp.ones((4, 4))
    chex.disable_asserts()
    try:
        with pytest.raises(ox.MismatchError, match=r"\(4,\).*\(4, 4\)"):
            tx.update(jnp.ones(4), tx.init(param), param)
    finally:
        chex.enable_asserts()


@pytest.mark.parametrize("backend", [_xla.CPU, _xla.GPU], ids=["cpu", "gpu"])
def test_a_step_larger_than_the_weight_ends_at_the_nearest_value(backend):
    rng = np.random.default_rng(0)
    params = jnp.array([0.0043, *rng.uniform(0, 0.01, 999)], "bfloat16")
    gradients = jnp.array([-0.127, *rng.uniform(-0.2, -0.1, 999)], "bfloat16")
    exact, tx = np.float64(params) - np.float64(gradients), ox.sgd(1.0)
    with _xla.use_backend(backend):
        eager, _ = helpers.apply_step(tx, params, tx.init(params), gradients)
        fused, _ = ox.make_step(tx)(params + 0, tx.init(params), gradients)
    assert float(eager[0]) == pytest.approx(0.13086, abs=1e-5)
    np.testing.assert_array_equal(fused, eager)
    np.testing.assert_array_equal(eager, exact.astype(jnp.bfloat16))


def test_a_new_state_every_five_steps_does_not_repeat_the_noise():
    tx = ox.sgd(1e-4, weights="stochastic")
    params = jax.lax.fori_loop(0, 200, lambda _, x: helpers.run_steps(tx, x, ONES, 5)[0], ONES)
    assert np.float64(params).mean() == pytest.approx(0.9, abs=1e-3)
    # Independent rounding errors would add up to a standard deviation of 0.02.
    assert np.float64(params).std() < 0.022
    assert params.max() < 0.98


def test_float32_params_rejects_a_state_without_classes():
    model = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ox.sgd(1e-4), wrt=nnx.Param)
    initial = np.float32(model.kernel[...])
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    params = nnx.state(model)
    with pytest.raises(TypeError, match=r"optimizer\.opt_state"):
        ox.float32_params(params, nnx.state(optimizer))
    weights = ox.float32_params(params, optimizer.opt_state)
    np.testing.assert_allclose(weights["kernel"][...], initial - 1e-4, rtol=1e-6)

    tx = ox.chain(ox.clip_by_global_norm(100.0), ox.sgd(1e-4))
    param, state = helpers.run_steps(tx, ONES, ONES, 1)
    checkpoint = flax.serialization.to_state_dict(state)
    with pytest.raises(TypeError, match=r"tx\.init\(params\) as its target"):
        ox.float32_params(param, checkpoint)
    restored = flax.serialization.from_state_dict(tx.init(param), checkpoint)
    np.testing.assert_allclose(ox.float32_params(param, restored), 0.9999, rtol=1e-6)


def test_float32_params_survive_a_donating_step():
    tx, params = ox.sgd(0.5), {"float32": jnp.ones(4), "bfloat16": jnp.ones(4, "bfloat16")}
    state = tx.init(params)
    snapshot = ox.float32_params(params, state)
    ox.make_step(tx)(params, state, jax.tree.map(jnp.ones_like, params))
    np.testing.assert_array_equal(helpers.flatten_tree(snapshot), 1)


def test_set_moments_keeps_injected_values_and_the_plateau_scale():
    def create_optimizer(**options):
        adam = optax.inject_hyperparams(ox.adam)(1e-3, **options)
        return optax.chain(adam, optax.contrib.reduce_on_plateau(factor=0.5, patience=1))

    param = jnp.ones(4)
    _, old = helpers.run_steps(create_optimizer(), param, param, 2, value=1.0)
    old[0].hyperparams["learning_rate"] = jnp.float32(0.25)
    tx = create_optimizer(moments="16bit")
    state = ox.set_moments(tx.init(param), ox.get_moments(old))
    assert (state[0].hyperparams["learning_rate"], state[1].scale) == (0.25, 0.5)
    np.testing.assert_allclose(tx.update(param, state, param, value=0.5)[0], -0.125, rtol=0.01)


@pytest.mark.parametrize("scale", [1e-6, 1e-2])
def test_optax_states_of_adam_and_adamax_are_told_apart(scale):
    params = helpers.sample_tree({"w": (64,)})
    gradients = helpers.make_noisy_gradients(params, 20)
    for name, other in (("adamax", "adam"), ("adam", "adamax")):
        reference = getattr(optax, name)(1e-3)
        _, state = helpers.run_steps(
            reference, params, lambda t: optax.tree.scale(scale, gradients(t)), 20
        )
        moments, other_state = ox.get_moments(state), getattr(ox, other)(1e-3).init(params)
        assert ox.set_moments(getattr(ox, name)(1e-3).init(params), moments).count == 20
        with pytest.raises(ox.MismatchError, match="infinity_norm"):
            ox.set_moments(other_state, moments)
        overridden = dataclasses.replace(moments, infinity_norm=other == "adamax")
        np.testing.assert_array_equal(
            ox.set_moments(other_state, overridden).nu["w"], moments.nu["w"]
        )


@pytest.mark.parametrize("name", WRAPPED)
def test_references_as_parameters(name):
    tx, params = WRAPPED[name], {"w": jax.new_ref(ONES)}
    updates, state = tx.update({"w": ONES}, tx.init(params), params)
    assert ox.apply_updates(params, updates)["w"] is params["w"]
    np.testing.assert_array_equal(params["w"][...], 0.875)
    np.testing.assert_allclose(ox.float32_params(params, state)["w"], 0.875, rtol=1e-5)
    with pytest.raises(TypeError, match="apply_updates in your own jit"):
        ox.make_step(tx)(params, state, {"w": ONES})


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
def test_unreduced_gradients_are_summed():
    tx = ox.chain(ox.clip_by_global_norm(100.0), ox.sgd(0.125))

    @jax.jit
    def train_step(param, batch):
        gradient = jax.grad(lambda param: (batch @ param).sum())(param)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"x"}
        return helpers.apply_step(tx, param, tx.init(param), gradient)[0]

    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        ones = jnp.ones((2, 2), "bfloat16")
        param = jax.reshard(ones, PartitionSpec(reduced={"x"}))
        actual = train_step(param, jax.reshard(ones, PartitionSpec("x")))
    assert jax.typeof(actual) == jax.typeof(param)
    np.testing.assert_array_equal(actual, 0.75)


def test_a_stateless_optimizer_accepts_an_unfiltered_model():
    model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    tx, gradients = ox.sgd(0.5), jax.tree.map(jnp.ones_like, eqx.filter(model, eqx.is_array))
    updates, _ = tx.update(gradients, tx.init(model))
    np.testing.assert_array_equal(helpers.flatten_tree(updates), -0.5)


@pytest.mark.parametrize("scale", [1.0, 100.0])
def test_optax_adam_with_large_gradients_is_not_taken_for_adamax(scale):
    params = helpers.sample_tree({"w": (64,)})
    gradients = helpers.make_noisy_gradients(params, 200)
    tx = optax.chain(optax.scale(scale), optax.adam(1e-3, b2=0.95))
    moments = ox.get_moments(helpers.run_steps(tx, params, gradients, 200)[1])
    assert ox.set_moments(ox.adam(1e-3).init(params), moments).count == 200
