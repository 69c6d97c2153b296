"""In float32, each optimizer matches the Optax optimizer of the same name."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import (
    OPTIMIZER_NAMES,
    apply_step,
    make_noisy_gradients,
    make_optimizer,
    run_steps,
    sample_tree,
)
from tests.trajectories import RECORDING, assert_matches_recording, get_keyword_arguments

CASES = [case for case in RECORDING["cases"] if case["framework"] == "optax"]
TRANSFORMS = (*OPTIMIZER_NAMES, "scale_by_adam", "scale_by_adamax")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_trajectory(case):
    tx = getattr(ox, case["optimizer"])(**get_keyword_arguments(case))
    assert_matches_recording(case, tx, is_jitted=False)


@pytest.mark.parametrize("name", [*TRANSFORMS, "clip_by_global_norm"])
def test_arguments_and_defaults(name):
    def describe_signature(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    candidate = [
        p for p in describe_signature(ox) if p[0] not in ("moments", "weights", "layer_axes")
    ]
    assert candidate == describe_signature(optax)


def make_scalar_or_schedule_strategy(highest):
    numbers = st.floats(highest / 100, highest)
    return numbers | numbers.map(lambda x: optax.linear_schedule(x, x / 10, 5))


SETTINGS = {
    "learning_rate": make_scalar_or_schedule_strategy(0.05),
    "b1": st.floats(0, 0.95),
    "b2": st.floats(0.5, 0.999),
    "eps": st.sampled_from([1e-8, 1e-5, 0.1]),
    "eps_root": st.sampled_from([0.0, 1e-3]),
    "weight_decay": make_scalar_or_schedule_strategy(0.5),
    "mask": st.sampled_from([None, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)]),
    "nesterov": st.booleans(),
    "bias_correction_mu": st.booleans(),
    "bias_correction_nu": st.booleans(),
    "momentum": st.none() | st.floats(0, 0.95),
    "initial_accumulator_value": st.floats(0, 1),
}
# With few shapes, all examples share the compiled operations of the eager reference.
SHAPES = st.dictionaries(
    st.sampled_from("ab"), st.sampled_from([(3, 4), (), (5,), (2, 1, 3)]), min_size=1
)


@pytest.mark.parametrize("name", TRANSFORMS)
@settings(max_examples=5)
@given(shapes=SHAPES, data=st.data())
def test_random_trees_and_settings(name, shapes, data):
    accepted = inspect.signature(getattr(optax, name)).parameters
    kwargs = {
        key: data.draw(values, label=key) for key, values in SETTINGS.items() if key in accepted
    }
    params = sample_tree(shapes)
    gradients = make_noisy_gradients(params, 8)
    actual, _ = run_steps(getattr(ox, name)(**kwargs), params, gradients, 8)
    reference = getattr(optax, name)(**kwargs)
    expected, state = params, reference.init(params)
    for step in range(8):
        expected, state = apply_step(reference, expected, state, gradients(step))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("complex64", 1e-5), ("float64", 1e-12)])
def test_float64_and_complex_leaves_keep_their_dtype(name, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        unit = 0.6 + 0.8j if dtype == "complex64" else 1
        params = {"w": jnp.asarray([1, -2 * unit, 0.5], dtype)}
        gradients = [{"w": jnp.asarray([unit**t, 0.3, -unit * t], dtype)} for t in range(1, 5)]
        results = []
        for tx in (make_optimizer(name, 0.1), make_optimizer(name, 0.1, optax)):
            new_params, state = params, tx.init(params)
            for gradient in gradients:
                new_params, state = apply_step(tx, new_params, state, gradient)
            results.append((new_params, state))
        (actual, state), (expected, _) = results
        chex.assert_trees_all_close(actual, expected, rtol=tolerance)
        if hasattr(state, "nu"):
            assert state.mu["w"].dtype == dtype
            assert state.nu["w"].dtype == np.finfo(dtype).dtype


def test_float32_stays_float32_with_x64_enabled():
    with jax.enable_x64():
        params = sample_tree({"w": (4,)})
        tx = optax.chain(ox.clip_by_global_norm(1.0), ox.lamb(optax.linear_schedule(1, 0, 9)))
        updates, state = tx.update(params, tx.init(params), params)
        chex.assert_trees_all_equal_dtypes((updates, state), (params, tx.init(params)))


@pytest.mark.parametrize(
    ("name", "argument", "field"),
    [
        ("adamw", "mu_dtype", "mu"),
        ("lion", "mu_dtype", "mu"),
        ("sgd", "accumulator_dtype", "trace"),
    ],
)
def test_chosen_dtype_of_the_first_moment(name, argument, field):
    params = sample_tree({"w": (64,)})
    (actual, state), (expected, _) = (
        run_steps(
            make_optimizer(name, library=library, **{argument: jnp.bfloat16}), params, params, 5
        )
        for library in (ox, optax)
    )
    assert getattr(state, field)["w"].dtype == jnp.bfloat16
    np.testing.assert_allclose(actual["w"] - params["w"], expected["w"] - params["w"], rtol=0.02)


@pytest.mark.parametrize("mask", [{"a": True, "b": False}, False])
def test_mask_may_be_a_prefix(mask):
    params = {"a": sample_tree({"x": (2,), "y": (3,)}), "b": sample_tree({"x": (2,)})}
    actual, expected = (
        run_steps(library.adamw(0.1, weight_decay=0.5, mask=mask), params, params, 3)[0]
        for library in (ox, optax)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 5), (128, 128), (3, 3001), (9001,)])
def test_lamb_on_leaves_of_any_size(shape):
    params = sample_tree({"w": shape})
    gradients = make_noisy_gradients(params, 3)
    actual, expected = (
        run_steps(lib.lamb(0.1, weight_decay=0.1), params, gradients, 3)[0] for lib in (ox, optax)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "rate", "arguments"),
    [
        ("adamw", None, {}),
        ("lamb", np.array([[0.1], [0.01]]), {}),
        ("adam", lambda step: jnp.array([[0.1], [0.01]]) / (step + 1), {}),
        ("lion", 0.1, {"b2": 0.0}),
        ("lion", 0.1, {"b2": 1e-7}),
    ],
)
def test_unusual_rates_and_betas(name, rate, arguments):
    params = sample_tree({"layers": (2, 5)})
    gradients = make_noisy_gradients(params, 4)
    if callable(rate):  # Optax's own schedules may return one number only.
        reference = optax.inject_hyperparams(optax.adam)(rate)
    else:
        reference = make_optimizer(name, rate, optax, **arguments)
    actual, expected = (
        run_steps(tx, params, gradients, 4)[0]
        for tx in (make_optimizer(name, rate, **arguments), reference)
    )
    np.testing.assert_allclose(actual["layers"], expected["layers"], rtol=1e-4, atol=1e-5)


def test_an_array_of_rates_must_fit_every_leaf():
    tx, params = ox.adam(jnp.ones((2, 1))), {"layers": jnp.ones((2, 5)), "head": jnp.ones(5)}
    with pytest.raises(ox.MismatchError, match=r"\(2, 1\).*\['head'\]"):
        tx.update(params, tx.init(params))
