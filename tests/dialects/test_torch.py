"""The PyTorch dialect, against PyTorch."""

import functools
import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from examples import port_from_torch
from optax_ext.dialects import torch as torch_dialect
from tests.dialects.helpers import assert_close, run_training, sample_problem
from tests.dialects.torch_helpers import NAMES, apply_gradients, run_torch_optimizer

RUNS = [
    ("Adam", {"weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"betas": (0.8, 0.9), "amsgrad": True, "fused": True}),
    ("Adamax", {"foreach": True}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3}),
    ("SGD", {"dampening": 0.3}),
    ("Adagrad", {"lr_decay": 0.2}),
]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "SGD", "Adagrad"])
def test_arguments_and_defaults_match_pytorch(name):
    _, *reference = inspect.signature(getattr(torch.optim, name)).parameters.values()
    candidate = inspect.signature(getattr(torch_dialect, name)).parameters
    assert {p.name: candidate[p.name].default for p in reference} == {
        p.name: p.default for p in reference
    }
    positional = [p.name for p in candidate.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == [p.name for p in reference][: len(positional)]


@pytest.mark.parametrize(("name", "kwargs"), RUNS)
def test_resumes_from_a_state_dict_and_a_param_group_saved_as_json(name, kwargs):
    start, gradients = sample_problem()
    optimizer, tensors, params = run_torch_optimizer(name, kwargs, start, gradients[:3])
    tx = getattr(torch_dialect, name)(
        **json.loads(json.dumps(optimizer.param_groups[0], default=str))
    )
    count = 3 if name == "SGD" else None
    moments = torch_dialect.read_moments(optimizer.state_dict(), params, NAMES, count=count)
    expected = apply_gradients(optimizer, tensors, gradients[3:])
    state = ox.set_moments(tx.init(params), moments)
    assert_close(run_training(tx, params, gradients[3:], state)[0], expected)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("AdamW", {"lr": 0.125, "betas": (0.5, 0.75), "eps": 0.25, "weight_decay": 0.5}),
        ("SGD", {"momentum": 0.5, "dampening": 0.25, "weight_decay": 0.5}),
        ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.25, "weight_decay": 0.5}),
    ],
)
def test_any_number_may_be_a_tensor(name, numbers):
    params, gradients = sample_problem(2)
    tx = getattr(torch_dialect, name)(**{"lr": 0.02} | jax.tree.map(torch.tensor, numbers))
    assert_close(
        run_training(tx, params, gradients)[0],
        run_torch_optimizer(name, numbers, params, gradients)[2],
    )


def run_with_scheduler(name, kwargs, scheduler):
    """Returns the group at step 3, a function that runs steps 4-6 in JAX, and PyTorch's result."""
    start, gradients = sample_problem()
    optimizer, tensors, _ = run_torch_optimizer(name, kwargs, start, [])
    scheduler, trajectory = scheduler(optimizer), []
    for number, step in enumerate(gradients, 1):
        trajectory.append(apply_gradients(optimizer, tensors, [step]))
        scheduler.step()
        if number == 3:
            group = dict(optimizer.param_groups[0])
            moments = torch_dialect.read_moments(optimizer, start, NAMES, count=3)

    def resume_training(tx):
        state = ox.set_moments(tx.init(trajectory[2]), moments)
        return run_training(tx, trajectory[2], gradients[3:], state)[0]

    return group, resume_training, trajectory[-1]


def test_a_group_with_a_scheduler_requires_the_schedule():
    make_scheduler = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    group, resume_training, expected = run_with_scheduler("AdamW", {}, make_scheduler)
    with pytest.raises(ValueError, match=r"initial_lr.*Optax schedule"):
        torch_dialect.AdamW(**group)
    schedule = optax.exponential_decay(group["initial_lr"], 1, 0.5)
    assert_close(resume_training(torch_dialect.AdamW(**group | {"lr": schedule})), expected)


def test_a_scheduler_that_has_finished_may_be_dropped():
    warmup = functools.partial(torch.optim.lr_scheduler.LinearLR, total_iters=2)
    group, resume_training, expected = run_with_scheduler("Adamax", {}, warmup)
    assert_close(resume_training(torch_dialect.Adamax(**group | {"initial_lr": None})), expected)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_cycled_momentum_requires_its_schedule(name):
    def make_cyclic_scheduler(optimizer):
        return torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=10)

    group, resume_training, expected = run_with_scheduler(name, {}, make_cyclic_scheduler)
    group["lr"], momentum = (
        optax.linear_schedule(0.01, 0.1, 10),
        optax.linear_schedule(0.9, 0.8, 10),
    )
    factory = getattr(torch_dialect, name)
    with pytest.raises(ValueError, match=r"max_momentum.*inject_hyperparams"):
        factory(**group)
    if name == "SGD":
        group["momentum"] = momentum
    else:
        group["betas"] = lambda count: jnp.array([momentum(count), 0.999])
    assert_close(resume_training(optax.inject_hyperparams(factory)(**group)), expected)


@settings(max_examples=5)
@given(
    momentum=st.sampled_from([0.0, 0.5, 0.95]),
    dampening=st.floats(0, 1),
    weight_decay=st.floats(0, 0.5),
)
def test_injected_sgd_matches_pytorch(momentum, dampening, weight_decay):
    kwargs = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
    params, gradients = sample_problem()
    tx = optax.inject_hyperparams(torch_dialect.SGD)(0.02, **kwargs)
    assert_close(
        run_training(tx, params, gradients)[0],
        run_torch_optimizer("SGD", kwargs, params, gradients)[2],
    )


def test_reads_bfloat16_tensors_and_those_that_require_grad():
    params, gradients = sample_problem()
    optimizer, tensors, _ = run_torch_optimizer("Adam", {}, params, gradients, torch.bfloat16)
    parameter_state = optimizer.state[tensors["bias"]]
    parameter_state["exp_avg"].requires_grad_()
    moments = torch_dialect.read_moments(optimizer.state_dict(), params, NAMES)
    assert moments.mu["bias"].dtype == np.float32
    assert moments.mu["bias"].tolist() == parameter_state["exp_avg"].tolist()


def test_unnamed_parameters_are_matched_by_index_or_by_a_list():
    params, gradients = sample_problem()
    optimizer, tensors, _ = run_torch_optimizer("Adam", {}, params, gradients)
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["param_names"]
    expected = {key: optimizer.state[x]["exp_avg"].numpy() for key, x in tensors.items()}
    assert_close(torch_dialect.read_moments(saved, params, {1: "kernel", 0: "bias"}).mu, expected)
    assert_close(torch_dialect.read_moments(saved, params, NAMES, param_names=tensors).mu, expected)
    with pytest.raises(ValueError, match=r"only by index.*param_names"):
        torch_dialect.read_moments(saved, params, NAMES)
    with pytest.raises(ValueError, match="param_names has 1 names, but the optimizer has 2"):
        torch_dialect.read_moments(saved, params, NAMES, param_names=["bias"])


def test_unequal_steps_are_reported():
    params, gradients = sample_problem(2)
    optimizer, *_ = run_torch_optimizer(
        "Adam", {}, params, [{"bias": gradients[0]["bias"]}, gradients[1]]
    )
    with pytest.raises(ox.MismatchError, match="step 2 for 'bias'; step 1 for 'kernel'"):
        torch_dialect.read_moments(optimizer.state_dict(), params, NAMES)


@pytest.mark.parametrize(
    ("name", "kwargs", "keywords", "message"),
    [
        ("SGD", {"momentum": 0.9}, {}, "no step count.*Pass count="),
        ("Adam", {}, {"count": 5}, "count is 5, but the state has taken 6"),
        ("NAdam", {}, {}, "no moment corresponds to 'bias: mu_product'"),
        ("RMSprop", {}, {}, "'bias: square_avg'.*Only the whole state of one Adam"),
        ("RAdam", {}, {}, "not from PyTorch's Adam but.*RAdam"),
    ],
)
def test_a_state_that_cannot_be_resumed_reports_the_cause(name, kwargs, keywords, message):
    params, gradients = sample_problem()
    optimizer, *_ = run_torch_optimizer(name, kwargs, params, gradients)
    with pytest.raises(ValueError, match=message):
        torch_dialect.read_moments(optimizer.state_dict(), params, NAMES, **keywords)


def test_muons_momentum_is_not_read_as_sgds():
    params, gradients = sample_problem(1)
    params, gradients = {"kernel": params["kernel"]}, [{"kernel": gradients[0]["kernel"]}]
    optimizer, *_ = run_torch_optimizer("Muon", {}, params, gradients)
    with pytest.raises(ox.MismatchError, match=r"not from PyTorch's SGD but.*Muon"):
        torch_dialect.read_moments(optimizer, params, {"kernel": "kernel"}, count=1)


def test_adam_from_another_library_is_read_once_its_groups_have_amsgrad():
    params, gradients = sample_problem(1)
    saved = run_torch_optimizer("Adam", {}, params, gradients)[0].state_dict()
    del saved["param_groups"][0]["amsgrad"]
    with pytest.raises(ox.MismatchError, match="add 'amsgrad' to each group"):
        torch_dialect.read_moments(saved, params, NAMES)
    saved["param_groups"][0]["amsgrad"] = False
    mu = torch_dialect.read_moments(saved, params, NAMES).mu
    assert_close(mu, jax.tree.map(lambda g: 0.1 * g, gradients[0]))


def test_adamax_moments_are_rejected_by_adam():
    params, gradients = sample_problem()
    optimizer, *_ = run_torch_optimizer("Adamax", {}, params, gradients)
    moments = torch_dialect.read_moments(optimizer.state_dict(), params, NAMES)
    with pytest.raises(ox.MismatchError, match="Adamax"):
        ox.set_moments(torch_dialect.Adam().init(params), moments)


def test_a_frozen_parameter_is_omitted_with_none():
    params, gradients = sample_problem()
    optimizer, *_ = run_torch_optimizer(
        "Adam", {}, params, [{"bias": g["bias"]} for g in gradients]
    )
    saved = optimizer.state_dict()
    with pytest.raises(ox.MismatchError, match="state has no tensor for 'kernel'"):
        torch_dialect.read_moments(saved, params, NAMES)
    moments = torch_dialect.read_moments(saved, params | {"kernel": None}, {"bias": "bias"})
    groups = {"bias": torch_dialect.Adam(), "kernel": optax.set_to_zero()}
    state = ox.set_moments(optax.partition(groups, NAMES).init(params), moments)
    assert_close(jax.tree.leaves(ox.get_moments(state).mu), [saved["state"][0]["exp_avg"].numpy()])


def test_complex_leaves_raise_where_pytorch_would_split_them():
    with pytest.raises(ValueError, match=r"\['z'\] is complex"):
        torch_dialect.Adam().init({"z": jnp.ones(2, jnp.complex64)})


def test_the_example_continues_a_pytorch_run_in_flax():
    run = port_from_torch.compare_runs()
    assert len(run.before) == len(run.in_flax) == 50
    assert_close(run.in_flax, run.in_torch, rtol=1e-4)
    assert run.largest_weight_difference < 1e-4
    assert np.abs(run.in_flax_without_moments - run.in_torch).max() > 1e-2
