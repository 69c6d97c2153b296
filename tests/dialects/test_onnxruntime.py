"""ONNX Runtime's LAMB, which has no CPU kernel to record, and the inputs of its updates."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext.dialects import onnxruntime as ort_dialect
from tests.dialects.helpers import assert_close, make_step_function, run_training, sample_problem

# LambOptimizerTestExternalBaseline in ONNX Runtime: p, g, m, v, then the new p, m and v.
BASELINE = """
     0.01379026 -6.048543   -5.9078765   42.659229    0.02979828 -6.0344763   36.645618
     0.15308191 10.569487    9.673933   114.38165     0.13677707 10.479931   111.74072
    -0.24356517 -9.207029   -8.731428    93.179581   -0.22708717 -9.15947     84.853485
    -0.21798165 -0.57407373 -0.6227454    0.47399229 -0.20361158 -0.57894087   0.33100498
    -0.13770047  5.884985    5.284312    34.129276   -0.15338624  5.824918    34.62801
     0.09694599 -0.21047728 -0.27138948   0.090019435 0.1081504  -0.2165685    0.044757873
    -0.02223516  3.539946    3.443532    14.493006   -0.03804127  3.5303047   12.550836
     0.2664228  -5.957566   -5.681713    39.455612    0.28198114 -5.9299808   35.532223
    -0.01177993 -9.343748   -8.72421     93.025581    0.00430069 -9.281795    87.362823
     0.06832688  1.1502024   1.1441823    1.6000764   0.05319814  1.1496004    1.3257366
"""


def run_reference_lamb(p, gradients, *, alpha=0.9, lambda_=0.0, bounds=(0, np.inf), divisor=1.0):
    """One tensor in float64, at a rate of 0.1, with a beta of 0.5 and an epsilon of 0.01."""
    p, m, v = p.astype(np.float64), 0.0, 0.0
    for t, g in enumerate(gradients, 1):
        g = g.astype(np.float64) / divisor
        m, v = alpha * m + (1 - alpha) * g, (v + g * g) / 2
        d = m / (1 - alpha**t) / (np.sqrt(v / (1 - 0.5**t)) + 0.01) + lambda_ * p
        p = p - 0.1 * np.clip(np.linalg.norm(p) / np.linalg.norm(d), *bounds) * d
    return p


def make_lamb(**attributes):
    return ort_dialect.LambOptimizer(0.1, beta=0.5, epsilon=0.01, **attributes)


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("uncorrected", [{"step": None}, {"step": 0}, {"do_bias_correction": 0}])
def test_lamb_matches_onnx_runtimes_test_vector(uncorrected, wrap):
    p, g, m, v, *expected = np.array(BASELINE.split(), np.float32).reshape(10, 7).T.reshape(7, 2, 5)
    tx = ort_dialect.LambOptimizer(
        0.1, alpha=0.1, beta=0.01, lambda_=0.1, epsilon=0.1, **uncorrected
    )
    p, state = wrap(make_step_function(tx))(p, ox.set_moments(tx.init(p), ox.Moments(0, m, v)), g)
    moments = ox.get_moments(state)
    assert_close([p, moments.mu, moments.nu], expected)


@settings(max_examples=5)
@given(
    minimum=st.floats(0, 2),
    width=st.floats(0, 2),
    loss_scale=st.sampled_from([1.0, 1024.0]),
    norm=st.floats(0.1, 10),
)
def test_lamb_clamps_unscales_and_clips(minimum, width, loss_scale, norm):
    params, gradients = sample_problem()
    bounds = minimum, minimum + width
    tx = make_lamb(lambda_=0.2, max_norm_clip=2.0, ratio_min=bounds[0], ratio_max=bounds[1])
    scaled = jax.tree.map(lambda g: g * np.float32(loss_scale), gradients)
    actual, _ = run_training(
        tx, params, scaled, loss_scale=loss_scale, gradient_norm=norm * loss_scale
    )
    for key, p in params.items():
        leaf_gradients, divisor = [g[key] for g in gradients], max(1, norm / 2)
        expected = run_reference_lamb(
            p, leaf_gradients, lambda_=0.2, bounds=bounds, divisor=divisor
        )
        assert_close(actual[key], expected, atol=1e-5)


def test_nothing_is_clipped_without_gradient_norm():
    params, gradients = sample_problem()
    leaf_gradients = [g["bias"] for g in gradients]
    actual, _ = run_training(
        make_lamb(max_norm_clip=1e-3), params["bias"], leaf_gradients, loss_scale=4.0
    )
    assert_close(actual, run_reference_lamb(params["bias"], leaf_gradients, divisor=4.0))


def test_the_clamp_is_skipped_when_a_norm_is_zero():
    actual, _ = run_training(make_lamb(ratio_min=3.0, ratio_max=4.0), jnp.zeros(2), [jnp.ones(2)])
    assert_close(actual, -0.1 / 1.01)


def test_attributes_may_differ_by_tensor():
    params, gradients = sample_problem()
    tx = make_lamb(alpha=[0.5, 0.9], lambda_=np.array([0.0, 0.3]), max_norm_clip=(1.0, 100.0))
    actual, state = run_training(tx, params, gradients, gradient_norm=50.0)
    bias, kernel = ([g[key] for g in gradients] for key in params)
    assert_close(actual["bias"], run_reference_lamb(params["bias"], bias, alpha=0.5, divisor=50.0))
    assert_close(actual["kernel"], run_reference_lamb(params["kernel"], kernel, lambda_=0.3))
    assert ox.get_moments(state).count == len(gradients)
    zeroed = optax.tree_map_params(tx, jnp.zeros_like, state)
    assert_close(ox.get_moments(zeroed).mu, optax.tree.zeros_like(params))
    with pytest.raises(ox.MismatchError, match="alpha has 2 entries, but the parameters have 1"):
        tx.init(params["bias"])


def test_equal_entries_keep_the_plain_state():
    params, _ = sample_problem()
    chex.assert_trees_all_equal_structs(
        make_lamb(alpha=[0.9] * 1024).init(params), make_lamb().init(params)
    )


@pytest.mark.usefixtures("optimized")
def test_an_element_that_is_not_finite_keeps_its_weight_and_moments():
    before, old = run_training(make_lamb(lambda_=0.1), jnp.ones(3), [jnp.ones(3)])
    after, new = run_training(
        make_lamb(lambda_=0.1), before, [jnp.array([jnp.nan, jnp.inf, 2])], old
    )
    old, new = ox.get_moments(old), ox.get_moments(new)
    for old_value, new_value in ((before, after), (old.mu, new.mu), (old.nu, new.nu)):
        assert (old_value == new_value).tolist() == [True, True, False]
    assert jnp.isfinite(after[2])


@pytest.mark.parametrize("name", ort_dialect.__all__)
@pytest.mark.parametrize("weights", ["master", "stochastic"])
def test_a_false_update_signal_changes_nothing(name, weights):
    tx, ones = getattr(ort_dialect, name)(0.1, weights=weights), jnp.ones(3, jnp.bfloat16)
    step = jax.jit(make_step_function(tx))
    new_params = step(ones, tx.init(ones), ones, update_signal=True)
    assert_close(new_params[0].astype(np.float32), 0.9, atol=1e-2)
    chex.assert_trees_all_equal(step(*new_params, ones * jnp.nan, update_signal=False), new_params)


@pytest.mark.parametrize("name", ["AdamOptimizer", "LambOptimizer"])
def test_float16_gradients_are_unscaled_in_float32(name):
    tx, p = getattr(ort_dialect, name)(0.1), jnp.ones(2, jnp.float16)
    updates, state = tx.update(p * 2.0**-12, tx.init(p), p, loss_scale=2.0**16)
    assert updates.dtype == jnp.float16
    assert_close(ox.get_moments(state).mu, 0.1 * 2.0**-28, atol=0)


def test_an_injected_switch_must_be_static():
    params, gradients = sample_problem()
    attributes = {"lambda_": 0.3, "weight_decay_mode": 1}
    tx = optax.inject_hyperparams(ort_dialect.AdamOptimizer)(0.1, **attributes)
    with pytest.raises(ValueError, match='static_args="weight_decay_mode"'):
        run_training(tx, params, gradients)
    tx = optax.inject_hyperparams(ort_dialect.AdamOptimizer, "weight_decay_mode")(0.1, **attributes)
    expected, _ = run_training(ort_dialect.AdamOptimizer(0.1, **attributes), params, gradients)
    assert_close(run_training(tx, params, gradients)[0], expected)
