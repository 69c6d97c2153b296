import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext._xla import cpu_casts
from tests import helpers


def clip_gradients(gradients, max_norm):
    return ox.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())[0]


@given(scale=st.floats(-12, 25), excess=st.floats(-2, 12))
def test_matches_float64_at_any_scale(scale, excess):
    gradients = helpers.sample_tree({"large": (67, 131), "small": (3,), "scalar": ()})
    gradients = jax.tree.map(lambda g: g * np.float32(10.0**scale), gradients)
    float64_values = helpers.flatten_tree(gradients)
    max_norm = np.linalg.norm(float64_values) / 10**excess
    expected = float64_values * min(1, 10**-excess)
    np.testing.assert_allclose(
        helpers.flatten_tree(clip_gradients(gradients, max_norm)), expected, rtol=1e-5
    )


@pytest.mark.usefixtures("strict")
def test_each_gradient_keeps_its_dtype_and_float16_does_not_overflow():
    gradients = {
        dtype: jnp.full(10_000, 300, dtype) for dtype in ("float16", "bfloat16", "float32")
    }
    for dtype, gradient in clip_gradients(gradients, 1.0).items():
        assert gradient.dtype == dtype
        np.testing.assert_allclose(gradient.astype("float32"), 30_000**-0.5, rtol=2**-8)


@pytest.mark.parametrize("max_norm", [1e3, np.inf])
def test_gradients_within_the_limit_are_unchanged(max_norm):
    gradients = helpers.sample_tree({"w": (50,)}, "bfloat16") | {"zero": jnp.zeros(2), "none": None}
    np.testing.assert_array_equal(
        helpers.flatten_tree(clip_gradients(gradients, max_norm)), helpers.flatten_tree(gradients)
    )
    assert clip_gradients({}, max_norm) == {}


def test_complex_gradients_count_by_magnitude():
    np.testing.assert_allclose(clip_gradients(jnp.array([3 + 4j]), 1.0), [0.6 + 0.8j], rtol=1e-6)


def test_a_negative_limit_is_rejected():
    with pytest.raises(ValueError, match="max_norm must be in"):
        ox.clip_by_global_norm(-1.0)


def test_the_cast_to_bfloat16_equals_xla_bit_for_bit():
    upper_halves = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    values = (upper_halves | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(
        np.float32
    )
    values = jnp.asarray(values)
    actual, expected = cpu_casts.cast_array(values, jnp.bfloat16), values.astype(jnp.bfloat16)
    np.testing.assert_array_equal(actual.astype("float32"), expected.astype("float32"))
