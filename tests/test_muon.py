"""Muon against Optax's and against a singular value decomposition."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import optax_ext as ox
from optax_ext import _xla
from optax_ext._optimizers.newton_schulz import DION, get_polar_express
from tests import helpers
from tests.helpers import compute_relative_error, run_steps

PARAMS = helpers.sample_tree({"wide": (4, 6), "conv": (3, 2, 2, 4), "bias": (3,)})
GRADIENTS = helpers.make_noisy_gradients(PARAMS, 6)
NUMBERS = {
    "wide": MuonDimensionNumbers(),
    "conv": MuonDimensionNumbers((0, 2), -1),
    "bias": None,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.1, "adam_weight_decay": 0.3, "adam_learning_rate": 0.01},
        {"ns_coeffs": "dion", "nesterov": False, "adaptive": True, "preconditioning": "aol"},
        {"ns_steps": 2, "consistent_rms": 0.2, "preconditioning": "schatten", "beta": 0.5},
    ],
    ids=["decay", "dion", "schatten"],
)
def test_follows_optax(settings):
    settings = settings | {"muon_weight_dimension_numbers": NUMBERS}
    actual, expected = (
        run_steps(x.muon(0.02, **settings), PARAMS, GRADIENTS, 6) for x in (ox, optax.contrib)
    )
    for name, start in PARAMS.items():
        assert compute_relative_error(actual[0][name], expected[0][name], start) < 1e-4
    moments, expected_moments = ox.get_moments(actual[1]), ox.get_moments(expected[1])
    chex.assert_trees_all_close(
        (moments.mu, moments.nu), (expected_moments.mu, expected_moments.nu), atol=1e-5
    )


@pytest.mark.parametrize(
    ("factory", "reference"),
    [
        (ox.muon, optax.contrib.muon),
        (ox.scale_by_muon, optax.contrib.scale_by_muon),
        (ox.adafactor, optax.adafactor),
    ],
)
def test_takes_the_arguments_of_optax(factory, reference):
    actual_parameters, expected_parameters = (
        list(inspect.signature(f).parameters.values()) for f in (factory, reference)
    )
    for actual, expected in zip(actual_parameters, expected_parameters, strict=False):
        assert (actual.name, actual.kind) == (expected.name, expected.kind)
        assert actual.default == expected.default or actual.name == "dtype_momentum"
    added = actual_parameters[len(expected_parameters) :]
    assert {"layer_axes", "moments"} <= {x.name for x in added}
    assert all(x.kind == x.KEYWORD_ONLY for x in added)


def test_polar_express_finds_the_polar_factor_at_any_scale(strict):
    gradient = np.asarray(PARAMS["wide"].T)
    u, _, v = np.linalg.svd(gradient.astype(np.float64), full_matrices=False)
    tx = ox.muon(1.0, "polar_express", 9, eps=0.0, preconditioning="spectral")
    state = tx.init(gradient)
    for scale in (1e-30, 1e-13, 1e-9, 1.0, 1e9, 1e13, 1e30, 1e37):
        update, _ = tx.update(gradient * np.float32(scale), state, gradient)
        np.testing.assert_allclose(update, -u @ v, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"newton_schulz_dtype": jnp.int8}, "newton_schulz_dtype must be"),
        ({"adam_eps": -1}, "adam_eps must be"),
        ({"muon_weight_dimension_numbers": MuonDimensionNumbers()}, r"\['bias'\].*\(3,\)"),
        ({"muon_weight_dimension_numbers": NUMBERS, "layer_axes": 0}, r"\['conv'\].*layer axes"),
        ({"ns_coeffs": "dion", "ns_steps": 3}, "ns_steps=5"),
        ({"ns_coeffs": (1.0, 2.0)}, r"shape \(3,\) or \(n, 3\)"),
        ({"ns_coeffs": "fast"}, "polar_express"),
        ({"ns_steps": 0}, "at least 1"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        ox.muon(0.1, **settings).init(PARAMS)


def test_injected_settings_masks_and_missing_gradients():
    params = {"a": jnp.eye(2), "b": jnp.eye(2), "frozen": jnp.eye(2), "ids": jnp.arange(2)}
    mask = {"a": True, "b": False, "frozen": True, "ids": False}
    tx = optax.inject_hyperparams(ox.muon)(
        0.1, ns_steps=3, weight_decay=0.5, weight_decay_mask=mask
    )
    updates, _ = jax.jit(tx.update)(params | {"frozen": None, "ids": None}, tx.init(params), params)
    value = 0.5**0.5
    for _ in range(3):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    expected = {"a": -0.1 * (value + 0.5), "b": -0.1 * value, "frozen": 0}
    for name, size in expected.items():
        np.testing.assert_allclose(updates[name], size * np.eye(2), atol=1e-5)


def test_scale_by_muon_follows_optax():
    params = {name: PARAMS[name] for name in ("wide", "conv")}
    numbers = {name: NUMBERS[name] for name in params}
    libraries = ox, optax.contrib
    transformations = [x.scale_by_muon(weight_dimension_numbers=numbers) for x in libraries]
    actual, expected = (jax.jit(tx.update)(params, tx.init(params))[0] for tx in transformations)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
    with pytest.raises(ox.MismatchError, match=r"\['bias'\].*use muon"):
        ox.scale_by_muon().init(PARAMS)


def test_beta_schedule_cautious_decay_and_adam_eps():
    params = {"w": jnp.array([[2.0, 0.0], [0.0, -2.0]]), "bias": jnp.zeros(1)}
    gradients = {"w": jnp.eye(2), "bias": jnp.ones(1)}
    tx = ox.muon(
        0.1,
        "polar_express",
        8,
        beta=optax.linear_schedule(0.5, 0.9, 1),
        weight_decay=ox.WeightDecay(0.5, "cautious"),
        nesterov=False,
        adam_eps=3.0,
    )
    actual, state = run_steps(tx, params, gradients, 2)
    np.testing.assert_allclose(ox.get_moments(state).mu["w"], 0.55 * np.eye(2), rtol=1e-6)
    # Only the weight that the step moves towards 0 decays.
    np.testing.assert_allclose(actual["w"], np.diag([1.61, -2.2]), atol=1e-3)
    np.testing.assert_allclose(actual["bias"], -2 * 0.1 / (1 + 3), rtol=1e-4)


def create_gradient(shape, rank, decay=0.0):
    """A matrix whose singular values fall as a power law, up to `rank`."""
    rng = np.random.default_rng(rank)
    left, right = (rng.standard_normal((length, rank)) for length in shape)
    return ((left * np.arange(1, rank + 1) ** -decay) @ right.T).astype(np.float32)


def compile_orthogonalization(shape, dtype, backend, **settings):
    """Returns a function from a float32 gradient to its direction, for a parameter of `dtype`."""
    tx, param = ox.scale_by_muon(nesterov=False, **settings), jnp.zeros(shape, dtype)
    with _xla.use_backend(backend):
        lowered = jax.jit(lambda x: tx.update(x, tx.init(param), param)[0]).lower(jnp.zeros(shape))
    return lowered.compile({"xla_allow_excess_precision": False}), "xf16>" in lowered.as_text()


def compute_exact_direction(gradient, polynomials):
    gradient = gradient.astype(np.float64)
    u, values, v = np.linalg.svd(gradient / (np.linalg.norm(gradient) + 1e-8), False)
    for a, b, c in polynomials:
        values = a * values + b * values**3 + c * values**5
    return u * values @ v


STANDARD = [(3.4445, -4.775, 2.0315)] * 5


@pytest.mark.parametrize(
    ("shape", "polynomials"),
    [((384, 128), STANDARD), ((128, 128), STANDARD), ((128, 256), DION)],
    ids=["tall", "square", "dion"],
)
def test_float16_default_is_accurate_at_any_rank_and_scale(shape, polynomials):
    orthogonalize, uses_float16 = compile_orthogonalization(
        shape, "bfloat16", _xla.GPU, ns_coeffs=polynomials
    )
    assert uses_float16
    gradients = [create_gradient(shape, rank) for rank in (1, 8, 128)]
    gradients += [create_gradient(shape, 128, 1.0), np.ones(shape), np.eye(*shape)[:, ::-1]]
    for gradient in gradients:
        for scale in (1e-20, 1e-13, 1.0, 1e30):
            scaled = (gradient * scale).astype(np.float32)
            expected = compute_exact_direction(scaled, polynomials)
            assert compute_relative_error(orthogonalize(scaled), expected, 0) < 0.04, scale


@pytest.mark.parametrize(
    ("dtype", "backend", "settings", "expects_float16", "tolerance"),
    [
        ("float32", _xla.CPU, {"ns_coeffs": get_polar_express(5)}, False, 2e-4),
        ("float32", _xla.GPU, {}, False, 2e-4),
        ("bfloat16", _xla.CPU, {}, False, 2e-4),
        ("bfloat16", _xla.GPU, {"newton_schulz_dtype": jnp.float32}, False, 2e-4),
        ("bfloat16", _xla.GPU, {"ns_coeffs": get_polar_express(5)}, False, 2e-4),
        ("float32", _xla.CPU, {"newton_schulz_dtype": jnp.float16}, True, 0.04),
        ("float32", _xla.GPU, {"newton_schulz_dtype": jnp.bfloat16}, False, 0.3),
    ],
)
def test_precision_of_the_iteration(dtype, backend, settings, expects_float16, tolerance):
    gradient = create_gradient((257, 400), 257, 2.0)
    with jax.default_matmul_precision("highest"):
        orthogonalize, uses_float16 = compile_orthogonalization(
            gradient.shape, dtype, backend, **settings
        )
    assert uses_float16 == expects_float16
    expected = compute_exact_direction(gradient, settings.get("ns_coeffs", STANDARD))
    assert compute_relative_error(orthogonalize(gradient), expected, 0) < tolerance


def test_rounding_noise_of_a_low_rank_momentum_has_the_documented_size():
    """The iteration amplifies the noise too. The step along the gradient must stay the same."""
    gradient = create_gradient((128, 256), 8)
    expected = compute_exact_direction(gradient, STANDARD)
    for moments, max_norm_ratio in {"16bit": 1.25, "8bit": 1.75}.items():
        tx = ox.scale_by_muon(moments=moments)
        actual = np.asarray(run_steps(tx, jnp.zeros_like(gradient), gradient, 10)[0]) / 10
        assert np.sum(actual * expected) / np.sum(expected**2) == pytest.approx(1, abs=0.02)
        assert np.linalg.norm(actual) < max_norm_ratio * np.linalg.norm(expected)
