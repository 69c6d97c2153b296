"""PyTorch and Paddle count steps for each parameter, and skip one that has no gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext import dialects
from tests.dialects.helpers import assert_close, get_factory, run_training, sample_problem
from tests.dialects.torch_helpers import NAMES, run_torch_optimizer

TORCH_RULES = [
    *((f"torch.{name}", {}) for name in ("Adam", "AdamW", "Adamax")),
    ("torch.SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("torch.Adagrad", {"lr_decay": 0.1}),
]
PADDLE_RULES = [(f"paddle.{name}", {}) for name in ("Adam", "AdamW", "Adamax", "Lamb")]


def freeze_bias(gradients):
    return [step | {"bias": None} for step in gradients]


@pytest.mark.parametrize(("name", "kwargs"), TORCH_RULES)
def test_an_always_frozen_leaf_matches_pytorch(name, kwargs):
    params, gradients = sample_problem(3)
    gradients, kwargs = freeze_bias(gradients), kwargs | {"weight_decay": 0.1}
    expected = run_torch_optimizer(name.removeprefix("torch."), kwargs, params, gradients)[2]
    assert_close(run_training(get_factory(name)(0.02, **kwargs), params, gradients)[0], expected)


@pytest.mark.parametrize(("name", "kwargs"), PADDLE_RULES)
def test_an_always_frozen_leaf_equals_an_omitted_leaf_in_paddle(name, kwargs):
    params, gradients = sample_problem(3)
    tx = get_factory(name)(0.02, **kwargs)
    kernel, _ = run_training(tx, params["kernel"], [step["kernel"] for step in gradients])
    assert_close(run_training(tx, params, freeze_bias(gradients))[0], params | {"kernel": kernel})


@pytest.mark.parametrize(("name", "kwargs"), TORCH_RULES + PADDLE_RULES)
def test_an_intermittent_gradient_raises_if_the_rule_reads_the_count(name, kwargs):
    params, (gradients,) = sample_problem(1)
    for absent in (None, np.zeros(3, jax.dtypes.float0)):
        for first, second in itertools.permutations([gradients, gradients | {"bias": absent}]):
            tx = get_factory(name)(0.1, **kwargs)
            state = tx.init(params)
            jax.eval_shape(tx.update, first, state, params)
            with pytest.raises(ValueError, match=r"\['bias'\] in some updates.*separate optimizer"):
                jax.eval_shape(tx.update, second, state, params)


def test_frozen_leaves_are_detected_without_params():
    params, (gradients,) = sample_problem(1)
    tx = dialects.torch.Adam()
    updates, state = tx.update(gradients | {"bias": None}, tx.init(params))
    assert updates["bias"].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match=r"\['bias'\] in some updates"):
        tx.update(gradients, state)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: optax.inject_hyperparams(dialects.torch.Adam, hyperparam_dtype="float32")(0.125),
        lambda: ox.apply_if_finite(dialects.torch.Adam(0.125, moments="16bit"), 3),
        lambda: dialects.paddle.Adam(0.125, moments="8bit", weights="stochastic"),
        lambda: dialects.torch.SGD(0.125, 0.9, 0.5, moments="8bit"),
        lambda: dialects.torch.SGD(0.125, 0.9, 0.5),
        lambda: dialects.torch.Adamax(0.125),
    ],
    ids=["injected", "16bit-wrapped", "8bit", "8bit-momentum", "momentum", "adamax"],
)
def test_a_frozen_leaf_has_finite_state_and_no_finite_step_after_a_restart(make_optimizer):
    ones = dict.fromkeys(NAMES, np.ones((2, 2), jnp.bfloat16))
    params, state = run_training(make_optimizer(), ones, freeze_bias([ones]))
    assert_close(ox.float32_params(params, state), {"bias": 1, "kernel": 0.875}, atol=0.01)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    params, _ = run_training(make_optimizer(), params, [ones], state)
    assert jnp.isnan(params["bias"]).all()
    assert jnp.isfinite(params["kernel"]).all()


@pytest.mark.parametrize(("name", "kwargs"), [("SGD", {"momentum": 0.9}), ("Adagrad", {})])
def test_other_rules_skip_the_leaf_as_pytorch_does(name, kwargs):
    params, gradients = sample_problem(4)
    gradients[::2] = [step | {"bias": None} for step in gradients[::2]]
    tx = get_factory(f"torch.{name}")(0.02, weight_decay=0.1, **kwargs)
    expected = run_torch_optimizer(name, kwargs | {"weight_decay": 0.1}, params, gradients)[2]
    assert_close(run_training(tx, params, gradients)[0], expected)


def test_a_frozen_leaf_matches_pytorch_in_a_partition():
    params, gradients = sample_problem(2)
    expected = run_torch_optimizer(
        "AdamW", {}, params, [step | {"bias": None} for step in gradients]
    )[2]
    tx = optax.partition({"bias": optax.set_to_zero(), "kernel": dialects.torch.AdamW(0.02)}, NAMES)
    zeros = [step | {"bias": np.zeros(3, np.float32)} for step in gradients]
    assert_close(run_training(tx, params, zeros)[0], expected)


@pytest.mark.parametrize("absent", [None, np.zeros((), jax.dtypes.float0)])
def test_an_integer_leaf_needs_no_gradient(absent):
    actual, _ = run_training(dialects.torch.Adam(0.5), [1.0, np.int32(7)], [[1.0, absent]])
    assert_close(actual, [0.5, 7])


def test_a_leaf_that_starts_late_matches_pytorch_in_a_separate_optimizer():
    late = optax.conditionally_mask(
        dialects.torch.Adam(1e-3), lambda _, active: active, forward_extra_args=True
    )
    tx = optax.partition({"bias": late, "kernel": dialects.torch.Adam(1e-3)}, NAMES)
    ones = dict.fromkeys(NAMES, np.ones(1, np.float32))
    params, state = run_training(tx, ones, [ones] * 2000, active=False)
    params, _ = run_training(tx, params, [ones] * 50, state, active=True)
    gradients = [ones | {"bias": None}] * 2000 + [ones] * 50
    expected = run_torch_optimizer("Adam", {"lr": 1e-3}, ones, gradients)[2]
    assert_close(params, expected, rtol=1e-4)
    assert_close(1 - params["bias"], 0.050, rtol=1e-3)
