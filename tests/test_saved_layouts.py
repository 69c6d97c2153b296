"""States saved in format version 1 still load, and decode as `docs/checkpoints.md` specifies.

No `data/states_v1*.msgpack` may be rewritten. A new layout gets a migration and a new file.
"""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext._engine.state import find_states
from optax_ext.dialects import keras, torch
from tests import helpers
from tests import released_compositions as released

PARAMS = {"narrow": jnp.linspace(-1, 1, 6, dtype="bfloat16").reshape(2, 3), "wide": jnp.ones(3)}
GRADIENTS = {"narrow": jnp.array([[1e-6, -2e-3, 0], [0.5, -7, 3e4]]), "wide": jnp.arange(-1.0, 2)}
FAMILIES = {
    "adam": lambda **f: ox.adam(0.01, **f),
    "adamax": lambda **f: ox.adamax(0.01, **f),
    "amsgrad": lambda **f: ox.amsgrad(0.01, **f),
    "raw_amsgrad": lambda **f: torch.Adam(0.01, amsgrad=True, **f),
    "lion": lambda **f: ox.lion(0.01, **f),
    "momentum": lambda **f: ox.sgd(1e-6, 0.9, **f),
    "velocity": lambda **f: keras.SGD(1e-6, 0.9, **f),
    "adagrad": lambda **f: ox.adagrad(0.01, **f),
    "sgd": lambda **f: ox.sgd(1e-6, **f),
}
OPTIMIZERS = {
    f"{family} {' '.join(formats.values())}": factory(**formats)
    for family, factory in FAMILIES.items()
    for formats in helpers.FORMATS
    if formats["moments"] != "8bit" or family in ("adam", "adamax")
}
OPTIMIZERS |= {f"scale_by_adam {m}": ox.scale_by_adam(moments=m) for m in helpers.MOMENT_FORMATS}
OPTIMIZERS |= {
    f"scale_by_adamax {m}": ox.scale_by_adamax(moments=m) for m in helpers.MOMENT_FORMATS
}
OPTIMIZERS |= {
    f"mixed {w}": ox.mixed_precision(optax.sgd(1e-6, 0.9), w) for w in helpers.WEIGHT_FORMATS
}

# These have side fields or were released with them, and are stored in a second file.
SIDE_FIELD_FAMILIES = {
    "muon": lambda **f: ox.muon(0.01, **f),
    "adafactor": lambda **f: ox.adafactor(0.01, 2, **f),
    "adafactor_momentum": lambda **f: ox.adafactor(0.01, 2, momentum=0.9, **f),
}
SECOND_FILE_OPTIMIZERS = {
    f"{family} {' '.join(formats.values())}": factory(**formats)
    for family, factory in (FAMILIES | SIDE_FIELD_FAMILIES).items()
    for formats in helpers.FORMATS
    if family in SIDE_FIELD_FAMILIES
    or (formats["moments"] == "8bit" and family in ("lion", "momentum", "sgd"))
}
OPTIMIZERS |= SECOND_FILE_OPTIMIZERS


def make_snapshot(tx):
    """Returns the fixture file's entry for `tx`."""
    state = helpers.run_steps(tx, PARAMS, GRADIENTS, 3)[1]
    return {"state": state, "moments": jax.tree.leaves(ox.get_moments(state))}


@pytest.fixture(scope="module")
def saved_states():
    files = (helpers.ROOT / "tests/data").glob("states_v1*.msgpack")
    contents = (flax.serialization.msgpack_restore(file.read_bytes()) for file in files)
    return {name: entry for content in contents for name, entry in content.items()}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_saved_state_loads_and_decodes_to_the_same_moments(name, saved_states):
    template = jax.eval_shape(OPTIMIZERS[name].init, PARAMS)
    state = flax.serialization.from_state_dict(template, saved_states[name]["state"])
    assert jax.eval_shape(lambda: state) == template
    decoded = jax.tree.leaves(ox.get_moments(state))
    for actual, expected in zip(decoded, saved_states[name]["moments"].values(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_pickles_of_earlier_releases_resolve_their_class_names():
    """Such a pickle holds the class as `optax_ext._state.<name>`, and then the fields."""
    states = [jax.eval_shape(tx.init, PARAMS) for tx in OPTIMIZERS.values()]
    classes = {type(node) for node, _ in find_states(states)}
    assert len(classes) == 72
    for state_class in classes:
        reference = f"coptax_ext._state\n{state_class.__name__}\n.".encode()
        assert pickle.loads(reference) is state_class


@pytest.mark.parametrize(
    ("name", "size_bits", "ratio_bits", "floor"),
    [
        ("adam 8bit", (6, 3), (3, 3), -34),
        ("adamax 8bit", (6, 3), (3, 3), -34),
        ("adam 16bit", (7, 12), (3, 9), -63),
        ("adamax 16bit", (7, 11), (5, 8), -63),
    ],
)
def test_words_match_the_documented_layout(name, size_bits, ratio_bits, floor, saved_states):
    def extract_float_field(word, exponent_bits, mantissa_bits):
        rest, mantissa = divmod(word, 2**mantissa_bits)
        rest, exponent = divmod(rest, 2**exponent_bits)
        return rest, 2.0**exponent * (1 + mantissa / 2**mantissa_bits)

    state = saved_states[f"{name} master"]["state"]
    rest, ratio = extract_float_field(
        state[name.replace(" ", "_")]["narrow"].astype(np.int64), *ratio_bits
    )
    sign, size = extract_float_field(rest, *size_bits)
    size *= 2.0**floor
    _, mu, _, nu, _ = saved_states[f"{name} master"]["moments"].values()
    np.testing.assert_allclose(
        mu, (-1) ** sign * 2 * (ratio - 1) * state["ratio_unit"] * size, 1e-5
    )
    np.testing.assert_allclose(nu, size if "adamax" in name else size**2, 1e-6)
    np.testing.assert_allclose(mu[1], (1 - 0.9**3) * GRADIENTS["narrow"][1], rtol=0.15)


def test_half_words_match_the_documented_layout(saved_states):
    for name, field, shift in [("lion", "mu_16bit", 16), ("adagrad", "sum_of_squares_16bit", 15)]:
        entry = saved_states[f"{name} 16bit master"]
        bits = entry["state"][field]["narrow"].astype(np.uint32) << shift
        np.testing.assert_array_equal(bits.view(np.float32), entry["moments"]["1"])


def test_scaled_bytes_match_the_documented_layout(saved_states):
    entry = saved_states["lion 8bit master"]
    code = entry["state"]["mu_8bit"]["narrow"].astype(np.float64)
    rows, columns = (entry["state"][f"mu_{x}_scale"]["['narrow']"] for x in ("row", "column"))
    mu = entry["moments"]["1"]
    np.testing.assert_allclose(mu, np.minimum(rows, columns) * code * abs(code) / 127**2, 1e-6)
    np.testing.assert_allclose(rows, abs(mu).max(1, keepdims=True), 1e-6)
    np.testing.assert_allclose(mu[1], (1 - 0.99**3) * GRADIENTS["narrow"][1], rtol=1e-5)


def test_statistics_match_the_documented_layout(saved_states):
    state, squares = saved_states["adafactor 32bit master"]["state"], GRADIENTS["narrow"] ** 2
    np.testing.assert_allclose(state["v_row"]["['narrow']"], squares.mean(1, keepdims=True), 1e-5)
    np.testing.assert_allclose(state["v_col"]["['narrow']"], squares.mean(0, keepdims=True), 1e-5)
    np.testing.assert_allclose(state["v"]["['wide']"], [1, 1e-30, 1], 1e-5)


@pytest.mark.parametrize(
    ("tx", "fields"),
    [
        (ox.chain(optax.clip(1), ox.sgd(1, weights="stochastic")), "[1].count [1].dither_count"),
        (ox.chain(optax.trace(1), weights="stochastic"), ".inner_state[0].trace .dither_count"),
        (
            ox.MultiSteps(optax.identity(), 2),
            ".mini_step .gradient_step .acc_grads",
        ),
        (ox.apply_if_finite(optax.identity(), 2), ".notfinite_count .last_finite .total_notfinite"),
    ],
)
def test_wrappers_keep_the_documented_fields(tx, fields):
    state = jax.eval_shape(tx.init, PARAMS["narrow"])
    assert [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(state)] == fields.split()


def test_a_muon_state_with_the_default_labels_of_release_0_2_opens():
    """Follows the upgrade step in the changelog, for leaves whose default label or axes differ."""
    matrix = jnp.linspace(-1, 1, 12, dtype="bfloat16").reshape(3, 4)
    params = {
        "shared": matrix,
        "image_classifier": {"mlp": {"kernel": matrix}},
        "block.weight": matrix,
    }
    numbers = optax.contrib.MuonDimensionNumbers(0, 1)
    labels = {"shared": numbers, "image_classifier": None, "block.weight": numbers}
    tx = ox.muon(0.01, moments="8bit", muon_weight_dimension_numbers=labels)
    checkpoint = (helpers.ROOT / "tests/data/muon_labels_v2.msgpack").read_bytes()
    state = flax.serialization.from_bytes(tx.init(params), checkpoint)
    mu = ox.get_moments(tx.update(params, state, params)[1]).mu
    for name in ("shared", "block.weight"):
        np.testing.assert_allclose(mu[name], (1 - 0.95**2) * np.float32(matrix), atol=2e-3)
    actual = mu["image_classifier"]["mlp"]["kernel"]
    np.testing.assert_allclose(actual, (1 - 0.9**2) * np.float32(matrix), rtol=0.2)


def restore_composition(name, tx):
    """The saved state, which must have exactly the fields and dtypes of `tx.init`."""
    checkpoint = (helpers.ROOT / "tests/data/compositions_v2.msgpack").read_bytes()
    saved = flax.serialization.msgpack_restore(checkpoint)[name]
    target = jax.eval_shape(tx.init, released.PARAMS)
    assert jax.eval_shape(lambda: saved) == flax.serialization.to_state_dict(target)
    return flax.serialization.from_state_dict(target, saved)


@pytest.mark.parametrize("name", released.UNCHANGED)
def test_a_released_composition_continues_unchanged(name):
    tx, params = released.UNCHANGED[name], released.PARAMS
    _, state = jax.jit(tx.update)(params, restore_composition(name, tx), params)
    np.testing.assert_array_equal(ox.float32_params(params, state), 1 - (1 + 1.5) * 2**-12)


@pytest.mark.parametrize("name", released.UPGRADED)
def test_a_released_composition_continues_after_upgrade_state(name):
    (tx, released_tx), params = released.UPGRADED[name], released.PARAMS
    state = ox.upgrade_state(restore_composition(name, released_tx), tx.init(params))
    assert jax.eval_shape(lambda: state) == jax.eval_shape(tx.init, params)
    moments = ox.get_moments(jax.jit(tx.update)(params, state, params)[1])
    actual, expected = (moments.trace, 1.5) if moments.mu is None else (moments.mu, 0.75)
    np.testing.assert_array_equal(actual, expected)
