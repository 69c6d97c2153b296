"""The Paddle dialect, against what `record_paddle.py` recorded."""

import inspect
import json
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext import dialects
from optax_ext.dialects import paddle as paddle_dialect
from tests.dialects.helpers import assert_close, run_training, sample_problem
from tests.trajectories import to_arrays

RECORDING = json.loads(pathlib.Path(__file__).with_name("paddle.json").read_text())
RUNS = {f"{run['optimizer']}-{run['count']}-{i}": run for i, run in enumerate(RECORDING["runs"])}
SHAPES = {"w": np.zeros((3, 2), np.float32), "b": np.zeros(2, np.float32)}


def get_saved_run(optimizer, count, **kwargs):
    candidates = (run for run in RUNS.values() if run["kwargs"].items() >= kwargs.items())
    run = next(run for run in candidates if (run["optimizer"], run["count"]) == (optimizer, count))
    return to_arrays(run["state_dict"]), dict(zip(run["saved"], SHAPES, strict=True))


@pytest.mark.parametrize("name", RECORDING["defaults"])
def test_arguments_and_defaults_match_paddle(name):
    reference = RECORDING["defaults"][name]
    candidate = inspect.signature(getattr(paddle_dialect, name)).parameters.values()
    defaults = {p.name: "required" if p.default is p.empty else p.default for p in candidate}
    assert defaults.items() >= reference.items()
    positional = [p.name for p in candidate if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == list(reference)[: len(positional)]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_resumes_from_a_state_dict(run):
    names = dict(zip(run["saved"], SHAPES, strict=True))
    params = dialects.read_weights(to_arrays(run["saved"]), SHAPES, names)
    keywords = {key: x for key, x in run["kwargs"].items() if key in ("beta1", "beta2", "name")}
    if run["optimizer"] in ("Momentum", "SGD", "Adagrad") or run["count"] == 1200:
        with pytest.raises(ValueError, match="Pass count="):
            paddle_dialect.read_moments(to_arrays(run["state_dict"]), params, names)
        keywords["count"] = run["count"]
    moments = paddle_dialect.read_moments(to_arrays(run["state_dict"]), params, names, **keywords)
    assert moments.count == run["count"]
    tx = getattr(paddle_dialect, run["optimizer"])(0.02, **run["kwargs"])
    gradients = [to_arrays(dict(zip(SHAPES, g, strict=True))) for g in RECORDING["later_gradients"]]
    actual, _ = run_training(tx, params, gradients, ox.set_moments(tx.init(params), moments))
    assert_close(actual, dialects.read_weights(to_arrays(run["resumed"]), SHAPES, names))


def test_powers_of_other_betas_give_no_count():
    saved, names = get_saved_run("Adam", 4, name="tuned")
    with pytest.raises(ValueError, match=r"beta1=0\.9 and beta2=0\.999.*Pass count="):
        paddle_dialect.read_moments(saved, SHAPES, names, name="tuned")


def test_a_custom_optimizer_name_is_required():
    saved, names = get_saved_run("Adam", 4, name="tuned")
    with pytest.raises(ox.MismatchError, match=r"_tuned'.*Pass name="):
        paddle_dialect.read_moments(saved, SHAPES, names, beta1=0.8, beta2=0.9)


def test_unequal_powers_and_unknown_entries_are_reported():
    saved, names = get_saved_run("Adam", 3000)
    mismatched_power = {"linear_8.b_0_beta2_pow_acc_0": np.float32([0.5])}
    with pytest.raises(ox.MismatchError, match=r"beta2_pow_acc 0\.5 for 'linear_8\.b_0'"):
        paddle_dialect.read_moments(saved | mismatched_power, SHAPES, names, count=3000)
    with pytest.raises(ox.MismatchError, match=r"linear_8\.b_0_mean_square_0"):
        paddle_dialect.read_moments(saved | {"linear_8.b_0_mean_square_0": 0}, SHAPES, names)
    del saved["linear_8.b_0_moment2_0"]
    with pytest.raises(ox.MismatchError, match=r"lacks 'linear_8\.b_0: moment2'"):
        paddle_dialect.read_moments(saved, SHAPES, names)


def test_resumes_with_master_weights():
    saved, names = get_saved_run("Adam", 4)
    expected = paddle_dialect.read_moments(saved, SHAPES, names)
    saved = {key.replace("w_0", "w_0_fp32_master_0"): x for key, x in saved.items()}
    master = np.full((3, 2), 1.001, np.float32)
    saved |= {"master_weights": {"linear_0.w_0": ("copy", master)}, "LR_Scheduler": {}}
    params = SHAPES | {"w": jnp.asarray(master, jnp.bfloat16)}
    state = ox.set_moments(
        paddle_dialect.Adam().init(params),
        paddle_dialect.read_moments(saved, params, names),
        master=paddle_dialect.read_master_weights(saved, params, names),
    )
    np.testing.assert_array_equal(ox.float32_params(params, state)["w"], master)
    assert_close(ox.get_moments(state), expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.usefixtures("optimized")
def test_adamax_steps_its_master_weights(dtype):
    # Each step is the rate, less than half the gap below 1 in either dtype.
    ones = jnp.ones(3, dtype)
    params, state = run_training(paddle_dialect.Adamax(1e-4), ones, [ones] * 625)
    assert params.dtype == dtype
    assert params.tolist() == [0.9375] * 3
    assert_close(ox.float32_params(params, state), 0.9375, rtol=5e-5)


def test_rescale_grad_precedes_the_decay():
    params, gradients = sample_problem(1)
    tx = paddle_dialect.Momentum(0.1, rescale_grad=0.25, weight_decay=0.5)
    expected = {key: p - 0.1 * (0.25 * gradients[0][key] + 0.5 * p) for key, p in params.items()}
    assert_close(run_training(tx, params, gradients)[0], expected)


def test_a_leaf_that_lamb_does_not_decay_takes_adams_step():
    params, gradients = sample_problem()
    masked, _ = run_training(
        paddle_dialect.Lamb(0.1, mask={"bias": False, "kernel": True}), params, gradients
    )
    assert_close(masked["bias"], run_training(ox.adam(0.1, eps=1e-6), params, gradients)[0]["bias"])
    decayed, _ = run_training(ox.lamb(0.1, weight_decay=0.01), params, gradients)
    assert_close(masked["kernel"], decayed["kernel"])
