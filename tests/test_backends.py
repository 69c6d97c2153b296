"""The CPU's back end gives the reference results, in place, however it regroups the leaves."""

import os
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext import _xla
from optax_ext._xla import cpu
from optax_ext._xla.batching import BatchLimits
from optax_ext.dialects import onnxruntime, torch
from tests import helpers
from tests.helpers import FOUR_BYTES

pytestmark = pytest.mark.usefixtures("optimized", "cpu_backend")


class ReferenceInPasses(_xla.Backend):
    """No workaround, but like the CPU it computes the direction from the stored state."""

    separate_passes = True


REFERENCE_IN_PASSES = ReferenceInPasses()


def sample_leaves(count, shape, dtype="bfloat16"):
    return helpers.sample_like([jax.ShapeDtypeStruct(shape, dtype)] * count, seed=count)


@pytest.fixture
def set_limits(monkeypatch):
    def set_values(**values):
        for name, value in values.items():
            monkeypatch.setattr(cpu, name, value)
        jax.clear_caches()

    yield set_values
    jax.clear_caches()


def run_two_steps(tx, params, **compiler_options):
    """The final parameters and state, and the step's scratch space."""
    carry, gradients = (jax.tree.map(jnp.copy, params), tx.init(params)), params
    step = ox.make_step(tx).lower(*carry, gradients).compile(compiler_options)
    addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(carry)]
    carry = step(*step(*carry, gradients), gradients)
    assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(carry)] == addresses
    return carry, step.memory_analysis().temp_size_in_bytes


def assert_matches_reference(tx, params):
    """Returns the size of the scratch memory."""
    actual, temporaries = run_two_steps(tx, params)
    with jax.numpy_dtype_promotion("strict"), _xla.use_backend(REFERENCE_IN_PASSES):
        expected, _ = run_two_steps(tx, params, xla_backend_optimization_level=0)
    helpers.assert_same_decoded_values(actual, expected, params)
    return temporaries


LAMB_FORMATS = [*helpers.SAMPLED_FORMATS, {"moments": "32bit", "weights": "stochastic"}]


@pytest.mark.parametrize(
    "tx",
    [
        *(ox.chain(ox.clip_by_global_norm(1.0), ox.lamb(0.05, **f)) for f in LAMB_FORMATS),
        ox.adam(0.05, mu_dtype="bfloat16", nesterov=True),
        torch.Adagrad(0.05, weight_decay=0.1),
        onnxruntime.LambOptimizer(0.05, lambda_=0.1),
        ox.MultiSteps(ox.lamb(0.05, layer_axes=0), 2, accumulator_dtype="bfloat16"),
    ],
)
def test_large_and_small_leaves(tx):
    assert_matches_reference(
        tx, sample_leaves(1, (2, 128, 257)) + sample_leaves(1, (5,), "float16")
    )


@pytest.mark.parametrize(
    "tx",
    [
        ox.adamw(0.1, weight_decay=0.5, mask={"decayed": True, "plain": False}, **FOUR_BYTES),
        ox.lamb(0.1),
        ox.amsgrad(0.1, moments="16bit"),
        ox.mixed_precision(optax.sgd(0.125, 0.5), weights="stochastic"),
    ],
    ids=["adamw", "lamb", "amsgrad", "mixed_precision"],
)
def test_stacked_leaves(tx, set_limits):
    params = {
        "decayed": sample_leaves(5, (4, 8)) + sample_leaves(4, ()),
        "plain": sample_leaves(4, (4, 8), "float16"),
    }
    small = BatchLimits(4, 4, 100, 2**18)
    set_limits(_PACKED_BATCH_LIMITS=small, _LOW_PRECISION_BATCH_LIMITS=small)
    assert_matches_reference(tx, params)


def test_leaves_in_separate_branches(set_limits):
    set_limits(_MAX_INLINE_PACKED_LEAVES=1)
    assert_matches_reference(
        ox.lamb(0.1, **FOUR_BYTES), sample_leaves(2, (9, 8)) + sample_leaves(1, (5,))
    )


class UnitRows(ox.UpdateRule):
    """Steps along each row's momentum, at a length of 1."""

    state_specs: ClassVar = {"trace": ox.StateSpec("signed")}
    elementwise = False

    def update_state(self, state, grad, param, count):
        return {"trace": 0.5 * state["trace"] + grad}

    def compute_direction(self, state, grad, param, count):
        return state["trace"] / jnp.linalg.norm(state["trace"], axis=-1, keepdims=True)


def test_a_rule_that_is_not_elementwise_sees_the_original_shape():
    (param,) = sample_leaves(1, (16384, 24))
    tx = ox.make_optimizer(UnitRows(), 1.0)
    new_params = ox.float32_params(*helpers.run_steps(tx, param, param, 1))
    weight = np.float64(param)
    expected = weight - weight / np.linalg.norm(weight, axis=-1, keepdims=True)
    assert np.median(abs(new_params - expected)) < 1e-6
    np.testing.assert_allclose(new_params, expected, atol=4e-3)


def test_equal_leaves_of_a_stack_round_differently():
    params = [jnp.ones(512, "bfloat16")] * 8
    new_params, _ = helpers.run_steps(ox.adam(1e-3, **FOUR_BYTES), params, params, 1)
    assert len({np.asarray(leaf).tobytes() for leaf in new_params}) == 8


def test_regrouped_leaves_can_be_differentiated():
    params, tx = sample_leaves(24, (3,)) + sample_leaves(1, (262_149,)), ox.sgd(0.5, momentum=0.9)

    def sum_updates(gradients):
        return sum(update.sum() for update in tx.update(gradients, tx.init(params), params)[0])

    np.testing.assert_array_equal(helpers.flatten_tree(jax.grad(sum_updates)(params)), -0.5)


def test_many_packed_leaves_take_fewer_operations_than_optax_and_little_scratch_space(set_limits):
    def compile_step(tx, dtype):
        params = [jax.ShapeDtypeStruct((32, 32), dtype)] * 160
        return ox.make_step(tx).lower(params, jax.eval_shape(tx.init, params), params).compile()

    set_limits(_PACKED_BATCH_LIMITS=BatchLimits(6, 16, 2**14, 2**18))
    packed = compile_step(ox.adamw(1e-3, **FOUR_BYTES), "bfloat16")
    reference = compile_step(optax.adamw(1e-3), "bfloat16")
    assert packed.as_text().count(" = ") < reference.as_text().count(" = ")
    assert packed.memory_analysis().temp_size_in_bytes < 3 * 160 * 32 * 32


SHORT_ROWS = [(87_383, 3), (262_149,), (262_149, 1), (128, 256, 3, 3), (3, 17_477, 5)]


@pytest.mark.parametrize("shape", SHORT_ROWS, ids=str)
@pytest.mark.parametrize("tx", [ox.adamw(0.1, **FOUR_BYTES), ox.lamb(0.1)], ids=["adamw", "lamb"])
def test_short_rows(tx, shape, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert assert_matches_reference(tx, sample_leaves(1, shape)) < 0.5 * np.prod(shape)


@pytest.mark.parametrize("name", ["adamw", "amsgrad"])
def test_short_rows_need_no_temporary_after_clipping(name):
    tx = optax.chain(ox.clip_by_global_norm(1.0), getattr(ox, name)(0.1))
    params = sample_leaves(1, (128, 256, 3, 3))
    assert ox.footprint(tx, params).temporaries < 0.5 * params[0].size


@pytest.mark.parametrize("shape", [(128, 256, 3, 3), (8192, 50)], ids=str)
def test_short_rows_round_without_bias_in_any_column(shape):
    ones = [jnp.ones(shape, "bfloat16")]
    (new_params,), _ = helpers.run_steps(ox.sgd(2**-10, weights="stochastic"), ones, ones, 1)
    columns = np.asarray(new_params, np.float64).reshape(-1, shape[-1]).mean(0)
    np.testing.assert_allclose(1 - columns, 2**-10, rtol=0.02)


@pytest.mark.parametrize("size", [2**18 - 1, 2**18, 2**18 + 256, 2**18 + 300])
def test_lamb_norm_counts_every_element_once(size):
    params, gradients = jnp.ones(size), jnp.zeros(size).at[np.arange(-1, -size, -97)].set(1)
    tx = ox.lamb(1.0)
    update, _ = tx.update(gradients, tx.init(params), params)
    assert np.linalg.norm(np.float64(update)) == pytest.approx(size**0.5, rel=1e-5)
