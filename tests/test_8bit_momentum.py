"""The precision, range and NaN propagation of a single momentum in 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from benchmarks import momentum_streams, streams
from optax_ext import _xla
from tests import helpers

SGD = ox.sgd(1.0, 0.9, moments="8bit")
SHAPE = (259, 263)  # This is large enough for the CPU's own reductions, and leaves remainders.
NORMAL = np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32)
INITIAL_STATE = SGD.init(NORMAL)


@pytest.mark.parametrize(
    ("name", "limit"), [("muon", 0.05), ("adafactor", 0.03), ("lion", 0.1), ("sgd", 0.03)]
)
def test_matches_float32_on_the_streams(name, limit):
    txs = momentum_streams.create_optimizers(name, "8bit")
    for label, stream in streams.STREAMS.items():
        short = stream._replace(steps=min(stream.steps, 150), drop_at=stream.drop_at / 20)
        assert streams.compare_optimizers(*txs, short).distance < limit, label


@given(exponent=st.floats(-9, 8), row=st.floats(-6, 6), column=st.floats(-6, 6))
def test_a_row_or_a_column_of_any_magnitude_keeps_its_precision(exponent, row, column):
    for index, size in ((np.s_[3], row), (np.s_[:, 5], column)):
        gradient = NORMAL * np.float32(10.0**exponent)
        gradient[index] *= 10.0**size
        actual = -np.asarray(SGD.update(gradient, INITIAL_STATE)[0])
        is_other = np.ones(SHAPE, bool)
        is_other[index] = False
        assert helpers.compute_relative_error(actual[index], gradient[index], 0) < 0.02
        assert helpers.compute_relative_error(actual[is_other], gradient[is_other], 0) < 0.02


def test_values_below_the_first_code_are_unbiased():
    gradient = np.full(SHAPE, -1e-5, np.float32)
    gradient[0] = gradient[:, 0] = 1
    actual = -np.asarray(SGD.update(gradient, INITIAL_STATE)[0])
    np.testing.assert_allclose(np.unique(actual), [-(127.0**-2), 0, 1], rtol=1e-6)
    assert actual[1:, 1:].mean() == pytest.approx(-1e-5, rel=0.03)


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_a_nonfinite_gradient_never_becomes_a_finite_step(nonfinite_value):
    small = NORMAL[:3, :4]
    for tx, finite_gradient in ((SGD, NORMAL), (ox.lion(1.0, moments="8bit"), small)):
        gradient = finite_gradient.copy()
        gradient[1, 2] = nonfinite_value
        update, state = tx.update(gradient, tx.init(finite_gradient), finite_gradient)
        assert np.isnan(update[1, 2])
        assert np.isnan(tx.update(finite_gradient, state, finite_gradient)[0][1, 2])


def test_a_vector_is_exact():
    vector = jnp.array([1e-9, -3.0, 0.0, 1e8])
    state = ox.set_moments(SGD.init(vector), ox.Moments(1, trace=vector))
    np.testing.assert_allclose(ox.get_moments(state).trace, vector, rtol=1e-6)


def test_a_skipped_step_changes_no_code_and_no_scale():
    tx, finite_gradient = ox.apply_if_finite(SGD, 5), NORMAL[:3, :4]
    update = jax.jit(tx.update)
    _, state = update(finite_gradient, tx.init(finite_gradient))
    skipped, new_state = update(finite_gradient * np.nan, state)
    np.testing.assert_array_equal(optax.apply_updates(finite_gradient, skipped), finite_gradient)
    np.testing.assert_array_equal(
        helpers.flatten_tree(new_state.inner_state), helpers.flatten_tree(state.inner_state)
    )


@pytest.mark.parametrize("backend", ["CPU", "GPU"])
def test_scales_of_an_odd_row_length_are_the_maxima_and_hold_nan(backend):
    gradient = np.random.default_rng(0).standard_normal((131, 127), np.float32)
    gradient[[0, 1, 2], [0, 63, 126]] = -9, 8, 7
    gradient[5, 64] = np.nan
    tx = ox.sgd(0.1, momentum=0.9, moments="8bit")
    with _xla.use_backend(getattr(_xla, backend)):
        _, state = jax.jit(tx.update)(gradient, tx.init(np.zeros_like(gradient)))
    rows, columns = (abs(gradient).max(axis, keepdims=True) for axis in (1, 0))
    np.testing.assert_array_equal(state.trace_row_scale["root"], rows)
    np.testing.assert_array_equal(state.trace_column_scale["root"], columns)
    np.testing.assert_array_equal(np.isnan(ox.get_moments(state).trace), np.isnan(rows + columns))
