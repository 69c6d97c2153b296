"""An exported step in ONNX Runtime matches the same step in JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import optax_ext as ox
from optax_ext import _xla, dialects
from optax_ext.onnx import export_step
from tests.helpers import apply_step
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_runtime_function,
    sample_normal,
)

PARAMS = {"w": sample_normal(3, 4), "zero": np.zeros(3, np.float32), "scalar": sample_normal()}
SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 0.05, warmup_steps=4, decay_steps=16)


def generate_gradients(params):
    """20 steps, some large enough to be clipped, some tiny and one all zero."""
    rng = np.random.default_rng(0)
    for scale in [1, 0.1, 1e-6, 10, 0] + [0.1, 1, 1e-3] * 5:
        yield jax.tree.map(lambda p, s=scale: np.float32(s * rng.normal(size=p.shape)), params)


def make_reference_step(tx):
    return jax.jit(functools.partial(apply_step, tx))


def assert_runtime_matches_jax(tx, params=PARAMS):
    model = export_step(tx, params)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    step = make_reference_step(tx)
    exported, expected = make_runtime_function(model), (params, tx.init(params))
    actual = jax.tree.leaves(expected)
    for grads in generate_gradients(params):
        expected, actual = step(*expected, grads), exported(*actual, *jax.tree.leaves(grads))
        assert_all_close(actual, jax.tree.leaves(expected))
    assert not np.allclose(expected[0]["w"], params["w"], atol=1e-4)


OPTIMIZERS = {
    name: getattr(ox, name)
    for name in ["adam", "adamw", "amsgrad", "adamax", "adamaxw", "lamb", "lion", "sgd", "adagrad"]
} | {
    "nadam": lambda rate: ox.adam(rate, nesterov=True),
    "nesterov": lambda rate: ox.sgd(rate, momentum=0.9, nesterov=True),
    "masked decay": lambda rate: ox.adamw(rate, mask={"w": True, "zero": False, "scalar": False}),
    "by hand": lambda rate: optax.chain(ox.scale_by_adam(), optax.scale_by_learning_rate(rate)),
    "mixed precision": lambda rate: ox.mixed_precision(optax.rmsprop(rate)),
    "injected": lambda rate: optax.inject_hyperparams(ox.adamw)(rate),
    "optax's lamb": optax.lamb,
    "accumulated": lambda rate: optax.MultiSteps(ox.adam(rate), 2).gradient_transformation(),
    "if finite": lambda rate: optax.apply_if_finite(ox.adam(rate), 3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_with_clipping_and_a_schedule_matches_jax(name):
    assert_runtime_matches_jax(optax.chain(ox.clip_by_global_norm(1.0), OPTIMIZERS[name](SCHEDULE)))


FACTORIES = [
    f"{dialect}.{name}"
    for dialect in ["torch", "keras", "paddle", "onnx", "onnxruntime"]
    for name in getattr(dialects, dialect).__all__
    if name[0].isupper()
]
# The options that add arithmetic to a dialect's step, and those that it requires.
OPTIONS = {
    "torch.Adam": {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    "torch.SGD": {"momentum": 0.9, "dampening": 0.3},
    "torch.Adagrad": {"lr_decay": 0.1},
    "keras.Adam": {"amsgrad": True, "clipnorm": 0.5},
    "keras.Adamax": {"clipvalue": 0.1},
    "keras.Lamb": {"weight_decay": 0.1, "global_clipnorm": 0.5},
    "keras.SGD": {"momentum": 0.9, "nesterov": True},
    "paddle.Momentum": {"use_nesterov": True, "rescale_grad": 0.5},
    "onnx.Adam": {"T": 0, "norm_coefficient": 0.1, "norm_coefficient_post": 0.01},
    "onnx.Momentum": {"alpha": 0.9, "beta": 0.5, "mode": "nesterov", "norm_coefficient": 0.1},
    "onnxruntime.AdamOptimizer": {"lambda_": 0.1, "weight_decay_mode": 1},
    "onnxruntime.LambOptimizer": {"lambda_": [0.1, 0, 0.1], "ratio_min": 0.5, "ratio_max": 2},
}


@pytest.mark.parametrize("name", FACTORIES)
def test_dialect_with_a_schedule_matches_jax(name):
    tx = operator.attrgetter(name)(dialects)(SCHEDULE, **OPTIONS.get(name, {}))
    assert_runtime_matches_jax(tx)


SCHEDULE_ARGUMENTS = {
    "constant_schedule": (0.1,),
    "cosine_decay_schedule": (0.1, 12, 0.1, 2.0),
    "cosine_onecycle_schedule": (16, 0.1),
    "exponential_decay": (0.1, 3, 0.5, 2, True, 0.01),
    "linear_onecycle_schedule": (16, 0.1),
    "linear_schedule": (0.1, 0.01, 10, 2),
    "piecewise_constant_schedule": (0.1, {3: 0.5, 9: 0.1}),
    "piecewise_interpolate_schedule": ("cosine", 0.1, {3: 0.5, 9: 0.1}),
    "polynomial_schedule": (0.1, 0.01, 1.5, 8),
    "sgdr_schedule": (
        [{"init_value": 0.0, "peak_value": 0.1, "warmup_steps": 2, "decay_steps": 8}] * 2,
    ),
    "warmup_constant_schedule": (0.0, 0.1, 4),
    "warmup_cosine_decay_schedule": (0.0, 0.1, 4, 16),
    "warmup_exponential_decay_schedule": (0.0, 0.1, 4, 3, 0.5),
}


@pytest.mark.parametrize("name", SCHEDULE_ARGUMENTS)
def test_optax_schedule_matches_jax(name):
    schedule = getattr(optax.schedules, name)(*SCHEDULE_ARGUMENTS[name])
    assert_runtime_matches_jax(optax.sgd(schedule), {"w": sample_normal(3)})


def test_optax_clipping_and_a_large_matrix_match_jax():
    tx = optax.chain(optax.clip_by_global_norm(1.0), ox.lamb(SCHEDULE))
    assert_runtime_matches_jax(tx, {"w": sample_normal(256, 768), "empty": sample_normal(0, 2)})


def test_integer_parameter_is_unchanged():
    tx, params = ox.adam(0.1), {"index": np.int32([2**30 + 1, -7]), "w": sample_normal(2)}
    leaves = jax.tree.leaves((params, tx.init(params), params))
    index, w, *_ = make_runtime_function(export_step(tx, params))(*leaves)
    np.testing.assert_array_equal(index, params["index"], strict=True)
    assert_all_close([w], [params["w"] - 0.1 * np.sign(params["w"])])


def test_packed_moments_give_the_weights_of_jax():
    # Only the weights are compared, since a rounding difference can change a packed integer.
    tx, params = ox.adam(0.05, moments="8bit"), {"w": sample_normal(3, 4)}
    exported, step = (
        make_runtime_function(export_step(tx, params)),
        make_reference_step(tx),
    )
    expected = params, tx.init(params)
    actual = jax.tree.leaves(expected)
    for grads in generate_gradients(params):
        # Like a GPU, the exported step takes its direction from the moments before rounding.
        with _xla.use_backend(_xla.REFERENCE):
            actual, expected = exported(*actual, grads["w"]), step(*expected, grads)
        assert_all_close(actual[:1], [expected[0]["w"]], atol=1e-3)


def test_shapes_alone_give_a_model_named_by_key_path():
    params = {"layer": [jax.ShapeDtypeStruct((2,), jnp.float32)]}
    graph = export_step(optax.trace(0.9), params).graph
    leaf = "['layer'][0]"
    assert [x.name for x in graph.input] == [f"params{leaf}", f"state.trace{leaf}", f"grads{leaf}"]
    assert [x.name for x in graph.output] == [f"new_params{leaf}", f"new_state.trace{leaf}"]


@pytest.mark.parametrize(
    ("tx", "dtype", "cause"),
    [
        (ox.adam(1e-3), jnp.bfloat16, r"params\['w'\], which is bfloat16"),
        (optax.add_noise(0.1, 0.5, key=0), jnp.float32, "state.rng_key"),
    ],
)
def test_leaf_that_cannot_be_exported_is_reported(tx, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        export_step(tx, {"w": jnp.ones(3, dtype)})
