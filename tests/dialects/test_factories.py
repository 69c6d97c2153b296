"""Behavior that all the dialects' factories share."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from optax_ext import dialects
from tests.dialects.helpers import (
    MODULES,
    REQUIRED,
    assert_close,
    get_factory,
    list_factory_names,
    run_training,
    sample_problem,
)
from tests.helpers import assert_docstring_example_passes, count_bytes

DECAYS = {"onnx": "norm_coefficient", "paddle.Lamb": "lamb_weight_decay"}
DECAYS |= dict.fromkeys(["onnxruntime.AdamOptimizer", "onnxruntime.LambOptimizer"], "lambda_")


def make_arguments(name, decay):
    keyword = DECAYS.get(name, DECAYS.get(name.split(".")[0], "weight_decay"))
    return REQUIRED.get(name, {}) | {keyword: decay}


def test_every_public_function_has_an_example_that_passes():
    modules = [getattr(dialects, name) for name in MODULES]
    functions = [getattr(module, name) for module in modules for name in module.__all__]
    for function in [dialects.read_weights, *functions]:
        assert_docstring_example_passes(function)


@pytest.mark.parametrize("name", list_factory_names())
def test_injected_hyperparameters_give_the_same_steps(name):
    params, gradients = sample_problem(3)
    params, gradients = params["bias"], [g["bias"] for g in gradients]
    schedule, kwargs = optax.linear_schedule(0.1, 0.01, 3), make_arguments(name, 0.1)
    injected, _ = run_training(
        optax.inject_hyperparams(get_factory(name))(schedule, **kwargs), params, gradients
    )
    assert_close(
        injected, run_training(get_factory(name)(schedule, **kwargs), params, gradients)[0]
    )


@pytest.mark.parametrize("name", list_factory_names())
def test_formats_set_the_state_size(name):
    params = jax.ShapeDtypeStruct((1000,), jnp.bfloat16)

    def count_bytes_per_parameter(**formats):
        state = jax.eval_shape(
            get_factory(name)(0.1, **REQUIRED.get(name, {}), **formats).init, params
        )
        return count_bytes(state) // 1000

    assert (
        count_bytes_per_parameter()
        == 2 * count_bytes_per_parameter(moments="16bit", weights="stochastic") + 4
    )


@pytest.mark.parametrize("name", list_factory_names())
def test_the_mask_selects_the_decayed_leaves(name):
    params = {"decayed": jnp.ones(()), "masked": jnp.ones(())}
    tx = get_factory(name)(
        0.1, **make_arguments(name, 0.5), mask={"decayed": True, "masked": False}
    )
    actual, _ = run_training(tx, params, [optax.tree.zeros_like(params)])
    assert actual["decayed"] < 0.96
    assert actual["masked"] == 1


@pytest.mark.parametrize("name", ["torch.AdamW", "keras.SGD", "paddle.Lamb", "onnx.Adagrad"])
def test_params_are_not_needed_without_decay(name):
    tx, ones = get_factory(name)(0.1, **make_arguments(name, 0)), jnp.ones(2)
    assert_close(tx.update(ones, tx.init(ones))[0], -0.1)


@pytest.mark.usefixtures("optimized", "cpu_backend")
def test_a_dialect_compiles_to_the_arithmetic_of_the_core():
    params, (gradients,) = sample_problem(1)

    def measure_cost(tx):
        compiled = ox.make_step(tx).lower(params, tx.init(params), gradients).compile()
        return [compiled.cost_analysis()[key] for key in ("flops", "bytes accessed")]

    assert measure_cost(dialects.onnxruntime.AdamOptimizer(0.1, lambda_=1e-4)) == measure_cost(
        ox.adamw(0.1)
    )


def make_stub(class_name, **attributes):
    return type(class_name, (), {"__call__": lambda self: None, **attributes})()


def test_paddles_l2_regularizer_is_a_coefficient():
    tx = dialects.paddle.SGD(0.1, weight_decay=make_stub("L2Decay", _coeff=0.5))
    assert_close(run_training(tx, jnp.ones(2), [jnp.zeros(2)])[0], 0.95)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("torch.Adam", {"lr": -1}, "^lr must be"),
        ("torch.Adam", {"lr": "1e-3"}, "^lr must be a single number"),
        ("torch.Adam", {"betas": [0.9, 1]}, r"^betas\[1\] must be in \[0, 1\)"),
        ("torch.Adam", {"betas": 0.9}, "^betas must be a pair"),
        ("torch.Adam", {"amsgrad": "false"}, "^amsgrad must be"),
        ("torch.AdamW", {"decoupled_weight_decay": False}, "^decoupled_weight_decay"),
        ("torch.SGD", {"nesterov": True}, "^nesterov needs"),
        ("torch.SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "^nesterov needs"),
        ("keras.Adam", {"beta_2": 1}, "^beta_2 must be"),
        ("keras.Adam", {"use_ema": True}, "^use_ema"),
        ("keras.Lamb", {"loss_scale_factor": 128.0}, "^loss_scale_factor"),
        ("keras.SGD", {"gradient_accumulation_steps": 4}, "^gradient_accumulation_steps"),
        ("keras.SGD", {"clipnorm": 1.0, "clipvalue": 1.0}, "^clipnorm and clipvalue"),
        ("paddle.Adam", {"epsilon": -1}, "^epsilon must be"),
        ("paddle.Adam", {"lazy_mode": True}, "^lazy_mode"),
        ("paddle.Adam", {"grad_clip": object()}, "^grad_clip.*clip_by_global_norm"),
        ("paddle.Adam", {"parameters": [{"params": []}]}, "^parameters.*partition"),
        ("paddle.Adam", {"weight_decay": make_stub("L1Decay")}, "L1Decay"),
        ("paddle.Adam", {"learning_rate": make_stub("StepDecay", get_lr=None)}, "LRScheduler"),
        ("paddle.AdamW", {"lr_ratio": abs}, "^lr_ratio"),
        ("paddle.AdamW", {"use_lowprecision_moment": True}, "^use_lowprecision_moment"),
        ("paddle.AdamW", {"apply_decay_param_fun": bool}, "^apply_decay_param_fun.*mask"),
        ("paddle.Lamb", {"exclude_from_weight_decay_fn": bool}, "^exclude_from.*mask"),
        ("onnx.Adam", {"R": 0.1, "T": 1.5}, "^T counts steps"),
        ("onnx.Momentum", {"R": 0.1, **REQUIRED["onnx.Momentum"], "mode": "fast"}, "^mode must"),
        ("onnxruntime.AdamOptimizer", {"R": 0.1, "weight_decay_mode": 2}, "^weight_decay_mode"),
        ("onnxruntime.AdamWOptimizer", {"lr": 0.1, "step": 0}, "^step must be"),
        ("onnxruntime.AdamWOptimizer", {"lr": 0.1, "correct_bias": 0}, "needs adam_mode=1"),
        ("onnxruntime.LambOptimizer", {"R": 0.1, "ratio_min": 2, "ratio_max": 1}, "^ratio_min"),
        ("onnxruntime.LambOptimizer", {"R": 0.1, "alpha": [0.9, 1.0]}, "^alpha must be"),
    ],
)
def test_invalid_arguments_raise_under_the_frameworks_name(name, kwargs, message):
    with pytest.raises(ValueError, match=message):
        get_factory(name)(**kwargs)


def test_an_unknown_argument_is_reported_with_the_factory():
    with pytest.raises(TypeError, match=r"Adam has no argument b1\. It takes lr, betas"):
        dialects.torch.Adam(b1=0.9)
