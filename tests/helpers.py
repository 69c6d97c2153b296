"""The optimizers and formats under test, and functions that run and compare them."""

import contextlib
import doctest
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox

ROOT = pathlib.Path(__file__).parent.parent
MOMENT_FORMATS = ("32bit", "16bit", "8bit")
WEIGHT_FORMATS = ("master", "stochastic")
NAMES_WITH_8BIT = ("adam", "adamw", "adamax", "adamaxw", "lamb")
OPTIMIZER_NAMES = (*NAMES_WITH_8BIT, "amsgrad", "lion", "sgd", "adagrad")
FOUR_BYTES = {"moments": "8bit", "weights": "stochastic"}
FORMATS = [{"moments": m, "weights": w} for m in MOMENT_FORMATS for w in WEIGHT_FORMATS]
OPTIMIZERS = [
    (n, m) for n in OPTIMIZER_NAMES for m in MOMENT_FORMATS if m != "8bit" or n in NAMES_WITH_8BIT
]
# The moment format and the weight format are independent, so most tests need each, not every pair.
SAMPLED_FORMATS = [FORMATS[0], FORMATS[2], FORMATS[5]]
# Each optimizer once, and each pair of formats at least once.
SAMPLED_CASES = [
    ("adam", "32bit", "master"),
    ("adamw", "8bit", "stochastic"),
    ("adamax", "8bit", "master"),
    ("adamaxw", "16bit", "stochastic"),
    ("lamb", "16bit", "master"),
    ("amsgrad", "16bit", "stochastic"),
    ("lion", "16bit", "master"),
    ("sgd", "32bit", "stochastic"),
    ("adagrad", "16bit", "stochastic"),
]
# Each rule in each moment format and each weight format. `adam` and `adamw` share a rule, as do
# `adamax` and `adamaxw`.
CASES = [
    *SAMPLED_CASES,
    ("adam", "16bit", "master"),
    ("adamax", "32bit", "master"),
    ("lamb", "32bit", "master"),
    ("lamb", "8bit", "stochastic"),
    ("amsgrad", "32bit", "master"),
    ("lion", "32bit", "stochastic"),
    ("sgd", "16bit", "master"),
    ("adagrad", "32bit", "master"),
]
# test_contract.py runs these in their smallest format. Their own tests cover the others.
MATRIX_RULES = [("muon", "8bit", "stochastic"), ("adafactor", "8bit", "stochastic")]


def _get_parameter_id(value):
    is_formats = isinstance(value, dict) and value.keys() == {"moments", "weights"}
    return "-".join(value.values()) if is_formats else None


def parametrize_each_value(**axes):
    """Runs a test with each value of each independent axis, instead of their Cartesian product.

    Case `i` has value `i` of every axis, and the shorter axes repeat.
    """
    count = max(map(len, axes.values()))
    cases = [[list(x)[i % len(x)] for x in axes.values()] for i in range(count)]
    return pytest.mark.parametrize(list(axes), cases, ids=_get_parameter_id)


parametrize_all_formats = parametrize_each_value(formats=FORMATS)
parametrize_sampled_formats = parametrize_each_value(formats=SAMPLED_FORMATS)
parametrize_moment_formats = pytest.mark.parametrize("moments", MOMENT_FORMATS)
parametrize_weight_formats = pytest.mark.parametrize("weights", WEIGHT_FORMATS)
parametrize_optimizers = pytest.mark.parametrize(("name", "moments"), OPTIMIZERS)
parametrize_cases = pytest.mark.parametrize(("name", "moments", "weights"), CASES)
parametrize_sampled_cases = pytest.mark.parametrize(("name", "moments", "weights"), SAMPLED_CASES)


def _get_dimension_numbers(params):
    numbers = optax.contrib.MuonDimensionNumbers(0, -1)
    return jax.tree.map(lambda x: numbers if x.ndim > 1 and x.size else None, params)


DEFAULT_SETTINGS = {
    "sgd": {"momentum": 0.9},
    "muon": {"muon_weight_dimension_numbers": _get_dimension_numbers},
    "adafactor": {"momentum": 0.9, "min_dim_size_to_factor": 2},
}


def make_optimizer(name, learning_rate=1e-3, library=ox, **settings):
    """Returns the optimizer `name` from `library`, with settings under which it has moments."""
    library = optax.contrib if (library, name) == (optax, "muon") else library
    return getattr(library, name)(learning_rate, **DEFAULT_SETTINGS.get(name, {}) | settings)


def apply_step(tx, params, state, gradients, **extra_args):
    updates, state = tx.update(gradients, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


def run_steps(tx, params, gradients, steps, state=None, **extra_args):
    """Runs `steps` steps. `gradients` is a tree, or a function from the step index to a tree."""

    def run_iteration(t, carry):
        step_gradients = gradients(t) if callable(gradients) else gradients
        return apply_step(tx, *carry, step_gradients, **extra_args)

    state = tx.init(params) if state is None else state
    return jax.jit(functools.partial(jax.lax.fori_loop, 0, steps, run_iteration))((params, state))


def sample_like(tree, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jnp.asarray((scale * rng.standard_normal(x.shape)).astype(x.dtype)), tree
    )


def sample_tree(shapes, dtype="float32", seed=0):
    shapes = {key: jax.ShapeDtypeStruct(shape, dtype) for key, shape in shapes.items()}
    return sample_like(shapes, seed)


def make_noisy_gradients(params, steps, seed=1):
    """Returns a function from the step index to normal gradients with a mean of 0.5."""
    stacked = jax.tree.map(lambda p: jax.ShapeDtypeStruct((steps, *p.shape), p.dtype), params)
    noise = sample_like(stacked, seed)
    return lambda t: jax.tree.map(lambda x: x[t] + 0.5, noise)


def cast_tree(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def flatten_tree(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def count_bytes(tree):
    """Returns the total size of the arrays or `ShapeDtypeStruct`s in `tree`."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compute_mean(tree):
    return flatten_tree(tree).mean()


def compute_relative_error(actual, expected, start):
    """Returns `norm(actual - expected) / norm(expected - start)`."""
    actual, expected, start = map(flatten_tree, (actual, expected, start))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - start)


def assert_same_decoded_values(actual, expected, initial_params):
    """Compares two pairs of parameters and state by their float32 weights and moments.

    A difference in the last bits of a float32 may change one rounding in a thousand.
    """
    weights = [ox.float32_params(*pair) for pair in (actual, expected)]
    moments = [ox.get_moments(state) for _, state in (actual, expected)]
    for x, y in zip(*map(jax.tree.leaves, zip(weights, moments, strict=True)), strict=True):
        x, y = flatten_tree(x), flatten_tree(y)
        is_close = np.isclose(x, y, rtol=1e-5, atol=2e-7 * abs(y).max(initial=0))
        assert (~is_close).sum() <= 1e-3 * y.size
    assert compute_relative_error(*weights, initial_params) < 2e-3


def assert_docstring_example_passes(function):
    (examples,) = doctest.DocTestFinder(recurse=False).find(function, globs={})
    results = doctest.DocTestRunner(verbose=False).run(examples)
    assert results.attempted
    assert not results.failed


def use_cpu_backend():
    """Returns a context in which uncommitted arrays and `jit` use the CPU, on any host."""
    is_default = jax.default_backend() == "cpu"  # A default device would invalidate jit caches.
    return contextlib.nullcontext() if is_default else jax.default_device(jax.devices("cpu")[0])


def measure_temporary_bytes(tx, params, own_jit):
    """Returns the CPU's temporary bytes per parameter, in `make_step` or a user's own `jit`."""
    jitted = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    jitted = jitted if own_jit else ox.make_step(tx)
    with use_cpu_backend():
        compiled = jitted.lower(params, jax.eval_shape(tx.init, params), params).compile()
    element_count = sum(x.size for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / element_count
