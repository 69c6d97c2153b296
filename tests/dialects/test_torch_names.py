"""Each PyTorch parameter gets its own moments, whatever order the optimizer holds them in."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import optax_ext as ox
from optax_ext import dialects
from optax_ext.dialects.torch import read_moments
from tests.dialects.helpers import assert_close

LAYERS = ("backbone", "neck", "head")
NAMES = {name: name for name in LAYERS}


def run_one_step(groups, sizes=(2, 2, 2), named=False):
    """A model, its Adam after one step, and the first moments, which differ for each layer."""
    model = torch.nn.ParameterDict(list(zip(LAYERS, map(torch.zeros, sizes), strict=True)))
    optimizer = torch.optim.Adam(
        {"params": [(name, model[name]) if named else model[name] for name in group]}
        for group in groups
    )
    for number, parameter in enumerate(model.values(), 1):
        parameter.grad = torch.full_like(parameter, 10 * number)
    optimizer.step()
    return model, optimizer, {name: x.grad.numpy() / 10 for name, x in model.items()}


@given(order=st.permutations(LAYERS), split_index=st.integers(1, 3), named=st.booleans())
def test_every_way_to_name_the_parameters_gives_each_its_own_moments(order, split_index, named):
    model, optimizer, mu = run_one_step(
        filter(None, [order[:split_index], order[split_index:]]), named=named
    )
    tensors, by_name = dict(model.named_parameters()), get_optimizer_state_dict(model, optimizer)
    sources = [(optimizer, tensors), (optimizer.state_dict(), order)]
    sources += [(by_name, None), (by_name, tensors)]
    sources += (
        [(optimizer.state_dict(), tensors), (optimizer.state_dict(), LAYERS)] if named else []
    )
    for source, param_names in sources:
        assert_close(read_moments(source, mu, NAMES, param_names=param_names).mu, mu)


@pytest.mark.parametrize("view", [dict, dict.keys, set])
@pytest.mark.parametrize(
    ("groups", "sizes"),
    [
        ([["head"], ["backbone", "neck"]], (2, 2, 2)),
        ([LAYERS[::-1]], (2, 2, 2)),
        ([LAYERS[::-1]], (2, 3, 2)),
    ],
)
def test_the_models_order_is_rejected_if_shapes_are_equal(groups, sizes, view):
    model, optimizer, mu = run_one_step(groups, sizes)
    tensors, saved = dict(model.named_parameters()), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ox.MismatchError, match=r"does not record the order.*Pass the optimizer"):
        read_moments(saved, mu, NAMES, param_names=view(tensors))
    assert_close(read_moments(optimizer, mu, NAMES, param_names=tensors).mu, mu)


@pytest.mark.parametrize("groups", [[LAYERS], [LAYERS[:1], LAYERS[1:]]])
def test_the_models_order_is_accepted_if_shapes_are_distinct(groups):
    model, optimizer, mu = run_one_step(groups, (1, 2, 3))
    tensors = dict(model.named_parameters())
    assert_close(read_moments(optimizer.state_dict(), mu, NAMES, param_names=tensors).mu, mu)


def test_a_wrong_order_is_not_reported_as_a_layout_error():
    model, optimizer, mu = run_one_step([LAYERS[::-1]], (1, 2, 3))
    with pytest.raises(ox.MismatchError, match="order is not that of param_names"):
        read_moments(optimizer.state_dict(), mu, NAMES, param_names=dict(model.named_parameters()))


def test_the_tensors_must_be_the_optimizers_own():
    model, optimizer, mu = run_one_step([LAYERS])
    with pytest.raises(ox.MismatchError, match="the model instance that it trains"):
        read_moments(optimizer, mu, NAMES, param_names=model.state_dict())


def test_a_flattened_state_is_reported():
    model, optimizer, mu = run_one_step([LAYERS])
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    with pytest.raises(ValueError, match="a flattened one"):
        read_moments(get_optimizer_state_dict(model, optimizer, options=options), mu, NAMES)


@pytest.fixture
def mesh():
    """The first of two processes. The other is simulated, and holds the same shards."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_dtensors_are_gathered(mesh):
    def make_dtensor(*values):
        return DTensor.from_local(torch.tensor(values), mesh, [Shard(0)])

    model = torch.nn.ParameterDict({"w": torch.nn.Parameter(make_dtensor(1.0, 2.0))})
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    model["w"].grad = make_dtensor(10.0, -20.0)
    optimizer.step()
    params = dialects.read_weights(dict(model.named_parameters()), [np.zeros(4)], {"w": "0"})
    moments = read_moments(get_optimizer_state_dict(model, optimizer), params, {"w": "0"})
    assert_close(params[0], [0.5, 2.5, 0.5, 2.5])
    assert_close(moments.mu[0], [1, -2, 1, -2])
    assert moments.count == 1
