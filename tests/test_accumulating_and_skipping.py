"""`MultiSteps`, `apply_if_finite` and `global_norm`: Optax's results, in place."""

import functools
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
from optax_ext.dialects import torch
from tests import helpers
from tests.helpers import FOUR_BYTES

PARAMS = helpers.sample_tree({"w": (6, 4), "b": (4,)})
BFLOAT16_PARAMS = helpers.cast_tree(PARAMS, "bfloat16")
STEPS = 12
GRADIENTS = helpers.make_noisy_gradients(PARAMS, STEPS)
WRAPPERS = {
    "mean": lambda lib, tx: lib.MultiSteps(tx, 3),
    "sum": lambda lib, tx: lib.MultiSteps(tx, lambda step: step + 1, use_grad_mean=False),
    "skip_fn": lambda lib, tx: lib.MultiSteps(tx, 2, should_skip_update_fn=optax.skip_not_finite),
    "finite": lambda lib, tx: lib.apply_if_finite(tx, 2),
    "finite outside": lambda lib, tx: lib.apply_if_finite(lib.MultiSteps(tx, 3), 2),
    "twice": lambda lib, tx: lib.MultiSteps(lib.MultiSteps(tx, 2), 2),
}
parametrize_step_functions = pytest.mark.parametrize("own_jit", [False, True])


def make_step_function(tx, own_jit):
    return jax.jit(functools.partial(helpers.apply_step, tx)) if own_jit else ox.make_step(tx)


def apply_gradients(tx, step, params, gradients):
    carry = jax.tree.map(jnp.copy, params), tx.init(params)
    for gradient in gradients:
        carry = step(*carry, gradient)
    return carry


def make_gradients(nonfinite_steps, dtype="float32", value=np.nan):
    batches = [helpers.cast_tree(GRADIENTS(t), dtype) for t in range(STEPS)]
    return [
        g | {"b": g["b"].at[0].set(value)} if t in nonfinite_steps else g
        for t, g in enumerate(batches)
    ]


@pytest.mark.parametrize("name", ["MultiSteps", "apply_if_finite"])
def test_arguments_match_optax(name):
    tested, reference = (
        inspect.signature(getattr(x, name)).parameters.values() for x in (ox, optax)
    )
    assert [(p.name, p.default) for p in tested] == [(p.name, p.default) for p in reference]


@functools.cache
def make_runs(wrapper, inner):
    def make_optimizer(outer, library):
        members = (
            library.clip_by_global_norm(5.0),
            library.adamw(optax.linear_schedule(0.1, 0.01, 5)),
        )
        return WRAPPERS[wrapper](outer, optax.chain(*members))

    tested, reference = make_optimizer(ox, inner), make_optimizer(optax, optax)
    return (
        (tested, make_step_function(tested, True)),
        (tested, make_step_function(tested, False)),
        (reference, make_step_function(reference, True)),
    )


@pytest.mark.parametrize(
    ("wrapper", "inner"),
    [(wrapper, ox) for wrapper in WRAPPERS]
    + [(wrapper, optax) for wrapper in ("sum", "skip_fn", "finite outside")],
)
@settings(max_examples=4)
@given(nonfinite_steps=st.sets(st.integers(0, STEPS - 1), max_size=2))
def test_float32_results_match_optax(wrapper, inner, nonfinite_steps):
    gradients = make_gradients(nonfinite_steps if "finite" in wrapper or "skip" in wrapper else ())
    *results, (expected, expected_state) = (
        apply_gradients(*x, PARAMS, gradients) for x in make_runs(wrapper, inner)
    )
    for actual, state in results:
        chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)
        chex.assert_trees_all_equal(state[:2], expected_state[:2])


def test_the_step_is_taken_after_max_consecutive_errors():
    tx, step = make_runs("finite", ox)[0]
    params, state = apply_gradients(tx, step, PARAMS, make_gradients({0, 1, 2}, value=np.inf)[:3])
    assert np.isnan(params["b"][0])
    assert (state.notfinite_count, state.total_notfinite, state.last_finite) == (3, 3, False)


def test_methods_of_multi_steps():
    inner = ox.sgd(1.0)
    tx = ox.MultiSteps(inner, 2)
    transformation, state, flags = tx.gradient_transformation(), tx.init(PARAMS), []
    for _ in range(4):
        flags.append(bool(tx.has_updated(state)))
        _, state = transformation.update(PARAMS, state)
    assert flags == [False, False, True, False]
    assert tx.inner_opt is inner


@parametrize_step_functions
@pytest.mark.parametrize("accumulator", ["float32", "bfloat16"])
def test_a_nan_does_not_affect_the_next_group(accumulator, own_jit):
    tx = ox.MultiSteps(ox.apply_if_finite(ox.sgd(0.125), 5), 3, accumulator_dtype=accumulator)
    params, state = apply_gradients(
        tx, make_step_function(tx, own_jit), PARAMS, make_gradients({4})
    )
    finite_gradients = [helpers.flatten_tree(GRADIENTS(t)) for t in range(STEPS) if t // 3 != 1]
    expected = helpers.flatten_tree(PARAMS) - 0.125 * sum(finite_gradients) / 3
    np.testing.assert_allclose(
        helpers.flatten_tree(params), expected, atol=1e-6 if "32" in accumulator else 5e-3
    )
    chex.assert_tree_all_finite(state)


INNER_OPTIMIZERS = {
    "master": ox.lamb(0.1),
    "4 bytes": optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(0.1, **FOUR_BYTES)),
    "by hand": ox.chain(ox.scale_by_adam(moments="8bit"), optax.ema(0.5), weights="stochastic"),
    "partition": ox.partition({0: ox.lion(0.1), 1: optax.adam(0.1)}, {"w": 0, "b": 1}),
    "dialect": torch.AdamW(0.1, moments="16bit"),
    "accumulating": ox.MultiSteps(ox.adam(0.1, **FOUR_BYTES), 2, accumulator_dtype="bfloat16"),
}


# Each step function runs with both weight formats.
@helpers.parametrize_each_value(inner=INNER_OPTIMIZERS, own_jit=[False, True])
def test_a_skipped_step_changes_no_bit(inner, own_jit):
    def to_bytes(params, state):
        return [np.asarray(x).tobytes() for x in jax.tree.leaves((params, state.inner_state))]

    tx = ox.apply_if_finite(INNER_OPTIMIZERS[inner], 5)
    gradients = make_gradients({3}, "bfloat16", -np.inf)
    step = make_step_function(tx, own_jit)
    params, state = apply_gradients(tx, step, BFLOAT16_PARAMS, gradients[:3])
    params["w"] = params["w"].at[0, 0].set(-0.0)
    before = to_bytes(params, state)
    params, state = step(params, state, gradients[3])
    assert to_bytes(params, state) == before
    assert to_bytes(*step(params, state, gradients[4])) != before


@pytest.mark.parametrize("wrapper", ["finite", "finite outside"])
def test_float32_weights_with_bfloat16_gradients(wrapper):
    gradients = make_gradients({2}, "bfloat16")
    tested, _, reference = make_runs(wrapper, ox)
    actual, _ = apply_gradients(*tested, PARAMS, gradients)
    expected, _ = apply_gradients(*reference, PARAMS, helpers.cast_tree(gradients, "float32"))
    assert helpers.compute_relative_error(actual, expected, PARAMS) < 2e-3


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("use_grad_mean", [True, False])
def test_a_bfloat16_accumulator_has_the_correct_mean(use_grad_mean):
    tx = ox.MultiSteps(ox.sgd(1.0), 1024, use_grad_mean, accumulator_dtype=jnp.bfloat16)
    zeros = jnp.zeros(2048)
    gradients = helpers.make_noisy_gradients(zeros, 1024)
    params, state = helpers.run_steps(tx, zeros, lambda t: gradients(t) + t / 1024, 1024)
    assert state.acc_grads.dtype == "bfloat16"
    assert -helpers.compute_mean(params) == pytest.approx(1 if use_grad_mean else 1024, rel=0.005)


def test_a_none_gradient_leaves_nothing_stale_in_the_accumulator():
    tx, ones = ox.MultiSteps(ox.sgd(1.0), 2), {"w": jnp.ones(2)}
    params, _ = apply_gradients(
        tx, make_step_function(tx, True), ones, [ones, ones, {"w": None}, ones]
    )
    assert helpers.compute_mean(params) == 1 - 1 - 0.5


@parametrize_step_functions
@pytest.mark.parametrize(
    "tx",
    [
        ox.apply_if_finite(INNER_OPTIMIZERS["4 bytes"], 5),
        ox.MultiSteps(ox.adamw(0.1), 4),
        ox.apply_if_finite(ox.MultiSteps(INNER_OPTIMIZERS["4 bytes"], 4), 5),
        ox.MultiSteps(
            ox.apply_if_finite(ox.sgd(0.1, 0.9, True), 5), 4, accumulator_dtype="bfloat16"
        ),
    ],
)
def test_no_copy_is_made(tx, own_jit):
    assert (
        helpers.measure_temporary_bytes(tx, jax.ShapeDtypeStruct((512, 512), "bfloat16"), own_jit)
        < 0.02
    )


def test_a_logged_norm_makes_no_copy():
    tx, params = INNER_OPTIMIZERS["4 bytes"], jax.ShapeDtypeStruct((512, 512), "bfloat16")
    step = jax.jit(
        lambda *x: (helpers.apply_step(tx, *x), ox.global_norm(x[2])), donate_argnums=(0, 1)
    )
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.02 * params.size


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_global_norm_matches_float64(dtype):
    tree = helpers.sample_like([jax.ShapeDtypeStruct(s, dtype) for s in [(99, 101), ()]], 0, 300)
    norm = ox.global_norm([*tree, None])
    assert norm.dtype == "float32"
    assert norm == pytest.approx(np.linalg.norm(helpers.flatten_tree(tree)), rel=1e-6)
    assert ox.global_norm({}) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda tx: ox.MultiSteps(tx, 0), "every_k_schedule must be"),
        (lambda tx: ox.MultiSteps(tx, 2, accumulator_dtype="float16"), "Use bfloat16"),
        (lambda tx: ox.apply_if_finite(tx, -1), "max_consecutive_errors must be"),
        (
            lambda tx: ox.apply_if_finite(tx, 1).update(PARAMS, tx.init(PARAMS)),
            "keeps a ApplyIfFiniteState",
        ),
        (
            lambda tx: (tx := ox.MultiSteps(tx, 2)).update(
                PARAMS | {"b": jnp.ones(1)}, tx.init(PARAMS)
            ),
            r"gradient of \['b'\] has shape \(1,\), but its moment acc_grads has \(4,\)",
        ),
    ],
)
def test_invalid_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(ox.sgd(1.0))
