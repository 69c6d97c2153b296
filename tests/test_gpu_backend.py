"""The GPU back end gives the reference results. It is ordinary JAX, so a CPU can run it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext import _xla
from optax_ext._xla import gpu, gpu_maps
from optax_ext.dialects import keras, torch
from tests import helpers
from tests.helpers import FOUR_BYTES

OPTIMIZERS = {
    "adamw": ox.adamw(0.05, weight_decay=0.1, **FOUR_BYTES),
    "16bit": ox.adamw(0.05, moments="16bit"),
    "nesterov": ox.adam(0.05, nesterov=True, **FOUR_BYTES),
    "amsgrad": ox.amsgrad(0.05, moments="16bit"),
    "adamax": ox.adamax(0.05, **FOUR_BYTES),
    "adamax with eps on the divisor": keras.Adamax(0.05, moments="16bit"),
    "l2": torch.Adam(0.05, weight_decay=0.1, **FOUR_BYTES),
    "accumulated": ox.MultiSteps(ox.adamw(0.05, **FOUR_BYTES), 2),
}


@pytest.fixture
def maps(monkeypatch):
    """Lowers to maps on any platform, as on CUDA."""
    monkeypatch.setattr(gpu, "_bind_call", gpu_maps.rewrite_call)
    yield
    jax.clear_caches()


def run_with_backend(backend, tx, params, gradients):
    with jax.numpy_dtype_promotion("strict"), _xla.use_backend(backend):
        return helpers.run_steps(tx, params, gradients, 3)


@pytest.mark.usefixtures("maps")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_numbers_are_those_of_the_reference(name):
    tx, like = OPTIMIZERS[name], jax.ShapeDtypeStruct((96, 128), "bfloat16")
    params, gradients = (helpers.sample_like(like, seed=seed) for seed in (0, 1))
    # A step as large as its weight has no exact update, and the back ends break ties differently.
    params = 2 + abs(params)
    actual, expected = (
        run_with_backend(x, tx, params, gradients) for x in (_xla.GPU, _xla.REFERENCE)
    )
    helpers.assert_same_decoded_values(actual, expected, params)


@pytest.mark.usefixtures("maps")
@pytest.mark.parametrize("backend", ["GPU", "CPU", "REFERENCE"])
@pytest.mark.parametrize("moments", ["8bit", "16bit"])
def test_extreme_values_have_closed_form_results(backend, moments):
    tx = ox.adam(0.125, moments=moments, weights="stochastic")
    gradients = jnp.array([0, 1e-30, -3e38, 3e38, np.inf, np.nan, 1, 1, 1], jnp.bfloat16)
    params = jnp.array([1, 1, 1, 1, 1, 1, np.inf, -np.inf, np.nan], jnp.bfloat16)
    actual, _ = run_with_backend(getattr(_xla, backend), tx, params, gradients)
    # Three steps of 0.125, none where the gradient is far below `eps`, and NaN for a bad one.
    expected = [1, 1, 1.375, 0.625, np.nan, np.nan, np.inf, -np.inf, np.nan]
    np.testing.assert_allclose(np.float32(actual), expected, atol=0.025)
    np.testing.assert_array_equal(np.float32(actual[:2]), 1)


@pytest.mark.parametrize(
    "tx", [ox.lamb(0.05, **FOUR_BYTES), ox.lion(0.05, **FOUR_BYTES), ox.adam(0.05)]
)
def test_batches_of_small_leaves(tx):
    params = helpers.sample_like([jax.ShapeDtypeStruct((16, 64), "bfloat16")] * 5, seed=0)
    params, gradients = [2 + abs(x) for x in params], params
    actual, expected = (
        run_with_backend(x, tx, params, gradients) for x in (_xla.GPU, _xla.REFERENCE)
    )
    helpers.assert_same_decoded_values(actual, expected, params)


@pytest.mark.usefixtures("maps")
@pytest.mark.parametrize(
    "tx", [ox.sgd(0.05, 0.9, **FOUR_BYTES), ox.adafactor(0.01), ox.lamb(0.01, **FOUR_BYTES)]
)
def test_recomputed_reductions(tx, monkeypatch):
    monkeypatch.setattr(gpu, "_MIN_SPLIT_SIZE", 0)
    gradients = helpers.sample_like(jax.ShapeDtypeStruct((128, 160), "bfloat16"), seed=0)
    params = 2 + abs(gradients[::-1])
    actual, expected = (
        run_with_backend(x, tx, params, gradients) for x in (_xla.GPU, _xla.REFERENCE)
    )
    helpers.assert_same_decoded_values(actual, expected, params)


def test_a_step_can_be_differentiated():
    tx, param = ox.sgd(0.5, 0.9, nesterov=True, weights="stochastic"), jnp.ones(4, "bfloat16")
    with _xla.use_backend(_xla.GPU):
        derivative = jax.grad(lambda g: tx.update(g, tx.init(param), param)[0].sum())(param)
    np.testing.assert_allclose(np.float32(derivative), -0.95, rtol=2**-7)


@pytest.mark.parametrize(("platform", "map_count"), [("cuda", 2), ("tpu", 0)])
@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_only_cuda_gets_a_map_for_each_output(platform, map_count, batch_shape):
    tx, param = OPTIMIZERS["adamw"], jax.ShapeDtypeStruct((*batch_shape, 8, 128), "bfloat16")
    init, update = (jax.vmap(x) if batch_shape else x for x in (tx.init, tx.update))
    traced = jax.jit(update).trace(param, jax.eval_shape(init, param), param)
    with jax.checking_leaks():
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.map") == map_count


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="A mesh then gets no maps.")
@pytest.mark.usefixtures("maps")
def test_maps_are_partitioned_without_communication():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    param = jax.device_put(np.ones((8, 128), jnp.bfloat16), jax.NamedSharding(mesh, jax.P("x")))
    tx = OPTIMIZERS["adamw"]
    with _xla.use_backend(_xla.GPU):
        lowered = jax.jit(tx.update).lower(param, tx.init(param), param)
    assert "stablehlo.map" in lowered.as_text()
    assert "all-gather" not in lowered.compile().as_text()


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [("Auto", (None, "x", "y")), ("Explicit", (None, "x", "y")), ("Explicit", ("y", "x", None))],
)
def test_recomputed_reductions_on_a_mesh(axis_type, spec):
    tx = ox.sgd(0.05, 0.9, **FOUR_BYTES)
    gradients = helpers.sample_like(jax.ShapeDtypeStruct((2, 128, 64), "bfloat16"), seed=0)
    params = 2 + abs(gradients[::-1])
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType[axis_type],) * 2)
    with jax.set_mesh(mesh):
        actual = run_with_backend(_xla.GPU, tx, *jax.device_put((params, gradients), jax.P(*spec)))
    expected = run_with_backend(_xla.REFERENCE, tx, params, gradients)
    helpers.assert_same_decoded_values(jax.device_get(actual), expected, params)


class NoisySgd(ox.UpdateRule):
    """Has operands that a map cannot treat as scalars: a key, a constant array and single bytes."""

    def compute_direction(self, state, grad, param, count):
        noise = jax.random.normal(jax.random.split(jax.random.key(0))[1], grad.shape)
        top_byte = jax.lax.bitcast_convert_type(grad, np.uint8)
        for _ in range(8):
            top_byte = top_byte ^ np.uint8(1)
            noise = noise * np.full((1, 1), 0.5, np.float32) + grad
        return noise + top_byte[..., 3].astype(np.float32)


@pytest.mark.usefixtures("maps")
def test_maps_accept_any_operation_in_a_rule():
    tx, param = ox.make_optimizer(NoisySgd(), 0.1), jnp.arange(8.0).reshape(2, 4)
    actual, expected = (
        run_with_backend(x, tx, param, param)[0] for x in (_xla.GPU, _xla.REFERENCE)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
