"""Muon's variants against float64 implementations of their papers, on (output, input) matrices."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax.contrib import MuonDimensionNumbers

import optax_ext as ox
from optax_ext import _xla
from tests import helpers

VARIANTS = ("normuon", "hyperball", "angular")
STEP_COUNT, RATE = 6, 0.1


def orthogonalize_matrix(matrix):
    u, values, v = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5 * (u * values) @ v


def compute_row_norms(matrix):
    return np.linalg.norm(matrix, axis=1, keepdims=True)


def run_normuon(weight, gradients, weight_decay=0.0):
    momentum = mean_squares = 0
    for gradient in gradients:
        momentum = 0.95 * momentum + 0.05 * gradient
        direction = orthogonalize_matrix(momentum)
        mean_squares = 0.8 * mean_squares + 0.2 * np.mean(direction**2, axis=1, keepdims=True)
        normalized = direction / np.sqrt(mean_squares)
        normalized *= np.linalg.norm(direction) / np.linalg.norm(normalized)
        weight = weight - RATE * (normalized + weight_decay * weight)
    return weight


def run_hyperball(weight, gradients):
    momentum, radius = 0, np.linalg.norm(weight)
    for gradient in gradients:
        momentum = 0.95 * momentum + 0.05 * gradient
        direction = orthogonalize_matrix(momentum)
        weight = weight - RATE * radius * direction / np.linalg.norm(direction)
        weight *= radius / np.linalg.norm(weight)
    return weight


def run_angular(weight, gradients):
    gains = compute_row_norms(weight)
    units, momentum, mu, nu = weight / gains, 0, 0, 0
    for step, gradient in enumerate(gradients, 1):
        radial = np.sum(gradient * units, axis=1, keepdims=True)
        momentum = 0.95 * momentum + gains * (gradient - radial * units)
        units = units - RATE / (1 + 0.2 * (step - 1)) * orthogonalize_matrix(momentum)
        units /= compute_row_norms(units)
        mu, nu = 0.9 * mu + 0.1 * radial, 0.8 * nu + 0.2 * radial**2
        gains = gains - RATE * mu / (1 - 0.9**step) / (np.sqrt(nu / (1 - 0.8**step)) + 1e-8)
    return gains * units


REFERENCES = {"normuon": run_normuon, "hyperball": run_hyperball, "angular": run_angular}
# Two layers with inputs along axes 1 and 2, and two separate layers with their outputs first.
SHAPES = {"stack": (2, 2, 3, 8), "a": (4, 6), "b": (4, 6)}
NUMBERS = {"stack": MuonDimensionNumbers((1, 2), 3)} | dict.fromkeys(
    "ab", MuonDimensionNumbers(1, 0)
)


def make_variant(variant, **settings):
    settings = {"beta2": 0.8, "angular_decay": 0.2, "nesterov": False, "ns_steps": 2} | settings
    return ox.muon(RATE, variant=variant, muon_weight_dimension_numbers=NUMBERS, **settings)


def list_matrices(tree):
    stack, a, b = (np.asarray(tree[name], np.float64) for name in SHAPES)
    return [*stack.reshape(2, 6, 8).transpose(0, 2, 1), a, b]


def assert_follows_reference(variant, dtype, tolerance, formats, **settings):
    # The weights are small enough for some gains of "angular" to change sign.
    params = jax.tree.map(lambda x: x / 8, jax.device_get(helpers.sample_tree(SHAPES, dtype)))
    shapes = {name: (STEP_COUNT, *shape) for name, shape in SHAPES.items()}
    gradient_stacks = jax.device_get(helpers.sample_tree(shapes, dtype, seed=1))

    def get_gradients(step):
        return {name: stack[step] for name, stack in gradient_stacks.items()}

    tx = make_variant(variant, **formats, **settings)
    take_step, actual, state = ox.make_step(tx), jax.tree.map(jnp.array, params), tx.init(params)
    for step in range(STEP_COUNT):
        actual, state = take_step(actual, state, get_gradients(step))
    actual = list_matrices(jax.jit(ox.float32_params)(actual, state))
    initial = list_matrices(params)
    gradients = zip(*(list_matrices(get_gradients(t)) for t in range(STEP_COUNT)), strict=True)
    expected = [REFERENCES[variant](*x, **settings) for x in zip(initial, gradients, strict=True)]
    assert max(map(helpers.compute_relative_error, actual, expected, initial)) < tolerance


@pytest.mark.parametrize(
    ("variant", "dtype", "moments", "weights", "backend", "tolerance"),
    [
        *((variant, "float32", "32bit", "master", _xla.GPU, 1e-4) for variant in VARIANTS),
        *((variant, "bfloat16", "32bit", "master", None, 1e-4) for variant in VARIANTS),
        ("normuon", "bfloat16", "8bit", "stochastic", None, 0.05),
        ("hyperball", "float16", "16bit", "residual", None, 0.01),
        ("angular", "bfloat16", "8bit", "stochastic", None, 0.05),
    ],
)
def test_variant_follows_its_paper(variant, dtype, moments, weights, backend, tolerance):
    with _xla.use_backend(backend), jax.default_matmul_precision("highest"):
        formats = {"moments": moments, "weights": weights}
        assert_follows_reference(variant, dtype, tolerance, formats)


def test_normuon_decays_after_it_normalizes():
    with jax.default_matmul_precision("highest"):
        assert_follows_reference("normuon", "float32", 1e-4, {}, weight_decay=0.5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_zero_weights_train_and_skipped_steps_change_nothing(variant):
    params = jnp.zeros((4, 4))
    tx = ox.apply_if_finite(ox.muon(RATE, ns_steps=1, variant=variant), 5)
    step = jax.jit(lambda *arguments: helpers.apply_step(tx, *arguments))
    params, state = step(params, tx.init(params), jnp.zeros((4, 4)))
    np.testing.assert_array_equal(params, 0)
    params, state = step(params, state, jnp.eye(4))
    assert np.all(np.diagonal(params) < 0)
    skipped_params, skipped_state = step(params, state, jnp.full((4, 4), jnp.nan))
    chex.assert_trees_all_equal(
        (skipped_params, skipped_state.inner_state), (params, state.inner_state)
    )


@pytest.mark.parametrize("variant", ["hyperball", "angular"])
def test_weight_decay_is_rejected_where_the_norm_is_fixed(variant):
    with pytest.raises(ValueError, match="Omit weight_decay"):
        ox.muon(RATE, variant=variant, weight_decay=0.1)


def test_unknown_variant_is_rejected():
    with pytest.raises(ValueError, match="'normuon', 'hyperball', 'angular'"):
        ox.muon(RATE, variant="soap")


def make_snapshot_optimizer(variant, moments):
    return ox.muon(RATE, variant=variant, moments=moments, weights="stochastic", layer_axes=0)


SNAPSHOT_PARAMS = helpers.sample_tree({"w": (2, 3, 4)}, "bfloat16")


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_state_opens_and_converts_to_another_format(variant):
    """The file holds each state after two steps, and the moments of the last."""
    file = helpers.ROOT / "tests/data/muon_variants.msgpack"
    saved = flax.serialization.msgpack_restore(file.read_bytes())[variant]
    for moments in helpers.MOMENT_FORMATS:
        template = jax.eval_shape(make_snapshot_optimizer(variant, moments).init, SNAPSHOT_PARAMS)
        state = flax.serialization.from_state_dict(template, saved[moments]["state"])
        assert jax.eval_shape(lambda state=state: state) == template
    converted = make_snapshot_optimizer(variant, "32bit").init(SNAPSHOT_PARAMS)
    converted = ox.set_moments(converted, ox.get_moments(state))
    expected = list(saved["8bit"]["moments"].values())
    chex.assert_trees_all_close(jax.tree.leaves(ox.get_moments(converted)), expected, rtol=1e-5)
