"""The layouts that came after release 0.2.0 still open, and mean what `docs/checkpoints.md` says.

`data/states_v1_rules.msgpack` must never be rewritten. A new layout gets a new file.
"""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext.dialects import keras
from tests import helpers

FIXTURE = helpers.ROOT / "tests/data/states_v1_rules.msgpack"
PARAMS = {
    "w": jnp.array([[-1, -0.3, 0.02], [0.7, 1, 3]], "bfloat16"),
    "half": jnp.array([-1, 0.02, 1e-5], "float16"),
}
GRADIENTS = {"w": jnp.array([[1e-3, -2e-3, 0.1], [0.5, -7, 30]]), "half": jnp.array([1, -2, 3e-3])}
STEP_COUNT = 3
RATE = 1e-4
FACTORIES = {
    "adabelief": lambda **f: ox.adabelief(RATE, **f),
    "radam": lambda **f: ox.radam(RATE, **f),
    "rmsprop": lambda **f: ox.rmsprop(RATE, **f),
    "rmsprop_centered": lambda **f: ox.rmsprop(RATE, centered=True, momentum=0.9, **f),
    "adopt": lambda **f: ox.contrib.adopt(RATE, **f),
    "ademamix": lambda **f: ox.contrib.ademamix(RATE, **f),
    "schedule_free_adamw": lambda **f: ox.contrib.schedule_free_adamw(RATE, **f),
}
OPTIMIZERS = {
    f"{name} {moments} {weights}": factory(moments=moments, weights=weights)
    for name, factory in FACTORIES.items()
    for moments, weights in (("32bit", "master"), ("16bit", "stochastic"), ("8bit", "residual"))
} | {
    "velocity 8bit stochastic": keras.SGD(RATE, 0.9, moments="8bit", weights="stochastic"),
    "adam 8bit residual": ox.adam(RATE, moments="8bit", weights="residual"),
    "sgd 32bit residual": ox.sgd(RATE, weights="residual"),
    "mixed residual": ox.mixed_precision(optax.sgd(RATE, 0.9), "residual"),
}


def decode_state(params, state):
    values = ox.get_moments(state), ox.float32_params(params, state)
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(values)}


def make_fixture_entry(tx):
    """What the file holds for an optimizer."""
    params, state = helpers.run_steps(tx, PARAMS, GRADIENTS, STEP_COUNT)
    return {"params": params, "state": state, "decoded": decode_state(params, state)}


@pytest.fixture(scope="module")
def saved_states():
    return flax.serialization.msgpack_restore(FIXTURE.read_bytes())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_saved_state_opens_and_decodes_to_the_same_values(name, saved_states):
    expected_types = jax.eval_shape(OPTIMIZERS[name].init, PARAMS)
    state = flax.serialization.from_state_dict(expected_types, saved_states[name]["state"])
    assert jax.eval_shape(lambda: state) == expected_types
    actual = decode_state(saved_states[name]["params"], state)
    assert actual.keys() == saved_states[name]["decoded"].keys()
    for key, expected in saved_states[name]["decoded"].items():
        np.testing.assert_allclose(actual[key], expected, rtol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("adabelief", "mu_8bit nu_8bit mu_row_scale mu_column_scale"),
        ("radam", "adam_8bit ratio_unit"),
        ("rmsprop", "nu_8bit"),
        ("rmsprop_centered", "nu_16bit mu_16bit trace_8bit trace_row_scale"),
        ("adopt", "nu_8bit mu_8bit mu_row_scale"),
        ("ademamix", "adam_8bit m2_16bit ratio_unit"),
        ("schedule_free_adamw", "nu_8bit z b1 weight_sum max_lr"),
    ],
)
def test_fields_have_the_documented_order(name, fields):
    state = jax.eval_shape(OPTIMIZERS[f"{name} 8bit residual"].init, PARAMS)
    assert state._fields == ("count", *fields.split(), "residual", "dither_count")


def test_8bit_roots_follow_the_documented_layout(saved_states):
    entry = saved_states["rmsprop 8bit residual"]
    exponent, mantissa = divmod(entry["state"]["nu_8bit"]["w"].astype(np.int64), 4)
    root = 2.0 ** (exponent - 34) * (1 + mantissa / 4)
    np.testing.assert_allclose(entry["decoded"]["[0].nu['w']"], root**2, rtol=1e-6)
    np.testing.assert_allclose(root, (1 - 0.9**STEP_COUNT) ** 0.5 * abs(GRADIENTS["w"]), rtol=0.3)


def test_8bit_velocity_follows_the_documented_layout(saved_states):
    entry = saved_states["velocity 8bit stochastic"]
    code = entry["state"]["velocity_8bit"]["w"].astype(np.float64)
    rows, columns = (entry["state"][f"velocity_{x}_scale"]["['w']"] for x in ("row", "column"))
    velocity = np.minimum(rows, columns) * code * abs(code) / 127**2
    np.testing.assert_allclose(entry["decoded"]["[0].velocity['w']"], velocity, rtol=1e-6)
    np.testing.assert_allclose(velocity[1], -RATE * 2.71 * GRADIENTS["w"][1], rtol=1e-5)


def test_slow_average_follows_the_documented_layout(saved_states):
    bits = saved_states["ademamix 8bit residual"]["state"]["m2_16bit"]["w"].astype(np.uint32) << 16
    expected = (1 - 0.9999**STEP_COUNT) * GRADIENTS["w"]
    np.testing.assert_allclose(bits.view(np.float32), expected, rtol=0.02)


def test_schedule_free_scalars_follow_the_documented_layout(saved_states):
    state = saved_states["schedule_free_adamw 32bit master"]["state"]
    for field, expected in {"b1": 0.9, "weight_sum": STEP_COUNT * RATE**2, "max_lr": RATE}.items():
        np.testing.assert_allclose(state[field]["['w']"], [[expected]], rtol=1e-5)
    change = state["z"]["w"] - np.float32(PARAMS["w"])
    np.testing.assert_allclose(change, -STEP_COUNT * RATE * np.sign(GRADIENTS["w"]), rtol=5e-3)


@pytest.mark.parametrize("key", PARAMS)
def test_residuals_follow_the_documented_layout(key, saved_states):
    entry = saved_states["sgd 32bit residual"]
    param, code = entry["params"][key], entry["state"]["residual"][key].astype(np.float64)
    assert np.any(code < 0)
    assert np.any(code > 0)
    is_upward = (code * np.float64(param) if key == "w" else code) > 0
    neighbour = np.nextafter(param, np.where(is_upward, np.inf, -np.inf).astype(param.dtype))
    spacing = np.float64(neighbour) - np.float64(param)
    weight = np.float64(param) + abs(code) / 256 * spacing
    np.testing.assert_array_equal(entry["decoded"][f"[1]['{key}']"], weight)
    expected = np.float64(PARAMS[key]) - STEP_COUNT * RATE * np.float64(GRADIENTS[key])
    np.testing.assert_array_less(abs(weight - expected), STEP_COUNT * abs(spacing) / 128)
