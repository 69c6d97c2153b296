"""NAdam, AdaBelief, RAdam, RMSProp, ADOPT, AdEMAMix and schedule-free AdamW, against Optax."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from benchmarks import streams
from tests import helpers
from tests.train_step import helpers as train_helpers

PARAMS = helpers.sample_tree({"w": (4, 6)})
STEP_COUNT = 12
GRADIENTS = 0.1 * (0.5 + helpers.sample_tree({"w": (2 * STEP_COUNT, 4, 6)}, seed=1)["w"])
SCHEDULE = optax.linear_schedule(0.05, 0.01, 8)
BYTES = {
    "nadam": 4,
    "nadamw": 4,
    "adabelief": 4,
    "radam": 4,
    "rmsprop": 3,
    "adopt": 4,
    "ademamix": 6,
    "schedule_free_adamw": 7,
}
CASES = [
    *((name, {}) for name in BYTES),
    ("adabelief", {"nesterov": True, "eps_root": 0.01, "eps": 0.1, "weight_decay": SCHEDULE}),
    ("radam", {"nesterov": True, "b2": 0.9, "threshold": 7.0, "eps_root": 0.1, "eps": 0.1}),
    ("rmsprop", {"momentum": 0.8, "initial_scale": 0.5, "eps_in_sqrt": False, "eps": 0.1}),
    ("rmsprop", {"momentum": 0.8, "nesterov": True, "bias_correction": True}),
    ("rmsprop", {"centered": True, "bias_correction": True, "initial_scale": 0.5}),
    ("rmsprop", {"centered": True}),
    ("adopt", {"nesterov": True, "use_clipping": False, "b2": 0.9, "eps": 0.05}),
    ("adopt", {"clip_value_fn": lambda count: 0.1 * count}),
    ("ademamix", {"b3": optax.linear_schedule(0.9, 0.99, 8), "alpha": lambda count: 0.5 * count}),
    ("ademamix", {"weight_decay": 0.1, "eps_root": 0.1}),
    ("schedule_free_adamw", {"learning_rate": 0.05, "warmup_steps": 5, "weight_decay": 0.1}),
    ("schedule_free_adamw", {"b1": 0.5, "weight_lr_power": 1.0, "state_dtype": jnp.float32}),
]


def get_gradients(step):
    return {"w": GRADIENTS[step]}


def create_optimizer(library, name, learning_rate=SCHEDULE, **settings):
    module = library if hasattr(library, name) else library.contrib
    return getattr(module, name)(learning_rate, **settings)


@pytest.mark.parametrize(
    ("name", "settings"), CASES, ids=lambda x: x if isinstance(x, str) else "-".join(x)
)
def test_run_equals_optax_and_continues_in_the_other_library(name, settings):
    txs = [create_optimizer(library, name, **settings) for library in (ox, optax)]

    @functools.partial(jax.jit, static_argnums=0)
    def run_steps(index, params, state, start):
        return helpers.run_steps(
            txs[index], params, lambda t: get_gradients(start + t), STEP_COUNT, state
        )

    runs = [run_steps(index, PARAMS, tx.init(PARAMS), 0) for index, tx in enumerate(txs)]
    assert helpers.compute_relative_error(runs[0][0], runs[1][0], PARAMS) < 3e-5
    for source, target in ((0, 1), (1, 0)):
        params, state = runs[source]
        converted = ox.set_moments(txs[target].init(params), ox.get_moments(state))
        actual = run_steps(target, params, converted, STEP_COUNT)[0]
        expected = run_steps(source, params, state, STEP_COUNT)[0]
        assert helpers.compute_relative_error(actual, expected, params) < 1e-4


@pytest.mark.parametrize(("name", "expected_bytes"), BYTES.items())
def test_bytes_per_parameter(name, expected_bytes):
    params = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    tx = create_optimizer(ox, name, moments="8bit", weights="stochastic")
    byte_count = helpers.count_bytes((params, jax.eval_shape(tx.init, params)))
    assert byte_count / params.size == pytest.approx(expected_bytes, abs=0.01)


@pytest.mark.parametrize("name", ["adabelief", "rmsprop", "adopt", "ademamix"])
def test_8bit_follows_float32_on_gradient_streams(name, optimized):
    txs = streams.create_optimizers(name, "8bit")
    for stream in ("drop", "outlier", "sparse", "drift"):
        result = streams.compare_optimizers(*txs, streams.STREAMS[stream], streams.MATRIX_SHAPE)
        assert result.distance < 0.2, stream
        assert result.largest_step < 2, stream
        assert result.mean_distance == pytest.approx(1, abs=0.05), stream


@pytest.mark.parametrize(("name", "settings"), streams.RULES[2:], ids=str)
def test_extreme_gradients_in_8_bits(name, settings, strict):
    """Zero and huge gradients give finite steps, and an infinite gradient gives NaN."""
    tx = create_optimizer(ox, name, 0.01, moments="8bit", weights="stochastic", **settings)
    params, step = jnp.ones(3, jnp.bfloat16), ox.make_step(tx)
    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state, jnp.array([0, 1e30, -1e-30], jnp.bfloat16))
    np.testing.assert_allclose(helpers.flatten_tree(params), 1, atol=0.3)
    params, _ = step(params, state, jnp.array([0, 0, np.inf], jnp.bfloat16))
    assert np.isnan(params[2])


@pytest.mark.parametrize("name", ["radam", "adopt", "ademamix", "schedule_free_adamw"])
def test_hyperparameters_may_be_traced(name):
    module = ox if hasattr(ox, name) else ox.contrib
    static_args = ["clip_value_fn"] if name == "adopt" else []
    injected = ox.inject_hyperparams(getattr(module, name), static_args)(0.01)
    actual = helpers.run_steps(injected, PARAMS, get_gradients, 8)[0]
    expected = helpers.run_steps(create_optimizer(optax, name, 0.01), PARAMS, get_gradients, 8)[0]
    assert helpers.compute_relative_error(actual, expected, PARAMS) < 1e-3


@pytest.mark.parametrize("weights", ["master", "residual"])
def test_schedule_free_evaluation_weights(weights):
    params = {"w": helpers.cast_tree(PARAMS["w"], "bfloat16"), "count": jnp.arange(2)}
    start, gradient = helpers.cast_tree(params["w"], "float32"), jnp.ones((4, 6), jnp.bfloat16)
    reference = optax.contrib.schedule_free_adamw(1e-3, b1=0.5)
    last, state = helpers.run_steps(reference, start, gradient.astype("float32"), 50)
    expected = optax.contrib.schedule_free_eval_params(state, last)

    optimizer = ox.contrib.schedule_free_adamw(1e-3, b1=0.5, weights=weights)
    tx = ox.chain(ox.clip_by_global_norm(100.0), optimizer)
    params, state = helpers.run_steps(tx, params, {"w": gradient, "count": None}, 50)
    actual = ox.contrib.schedule_free_eval_params(state, params)
    chex.assert_trees_all_equal_dtypes(actual, params)
    np.testing.assert_allclose(
        helpers.flatten_tree(actual["w"]), helpers.flatten_tree(expected), 2**-8, 3e-4
    )
    actual = ox.contrib.schedule_free_eval_params(state, ox.float32_params(params, state))
    assert helpers.compute_relative_error(actual["w"], expected, start) < 0.01


def test_schedule_free_updates_a_stack_inside_the_backward_scan():
    tx = ox.contrib.schedule_free_adamw(layer_axes={"w": 0, "head": None}, weights="residual")
    params = train_helpers.create_random_params("bfloat16")
    assert "['w']" not in train_helpers.compare_steps(train_helpers.loss, tx, params).late
    averages = ox.contrib.schedule_free_eval_params(tx.init(params), params)
    chex.assert_trees_all_equal(averages, params)


def test_mu_dtype_leaves_the_slow_average_in_float32():
    state = jax.eval_shape(ox.contrib.ademamix(1e-3, mu_dtype="bfloat16").init, PARAMS["w"])
    assert (state.mu.dtype, state.m2.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("schedule_free_adamw", {"b1": 0.0}, "b1 must be in"),
        ("schedule_free_adamw", {"state_dtype": "bfloat16", "moments": "8bit"}, "state_dtype"),
        ("ademamix", {"b3": 1.0}, "b3 must be in"),
        ("ademamix", {"b3": SCHEDULE, "eps": 1e-12, "moments": "8bit"}, "eps=1e-12"),
        ("rmsprop", {"decay": 1.5}, "decay must be in"),
    ],
)
def test_invalid_arguments_are_rejected(name, settings, message):
    with pytest.raises(ValueError, match=message):
        create_optimizer(ox, name, **settings)
