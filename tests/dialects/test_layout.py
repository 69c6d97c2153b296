"""Names, paths and layouts."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext import dialects
from tests.dialects.helpers import assert_close

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
PARAMS = {"layers": [{"kernel": np.zeros((3, 2), np.float32)}], "steps": np.int32(7)}


@pytest.mark.parametrize("layout", ["kernel", (1, 0), [1, 0], np.transpose])
def test_a_layout_may_be_a_string_a_permutation_or_a_function(layout):
    actual = dialects.read_weights({"w": WEIGHT}, PARAMS, {"w": ("layers/0/kernel", layout)})
    assert_close(actual, {"layers": [{"kernel": WEIGHT.T}], "steps": 7})


def test_one_tensor_may_fill_several_leaves():
    names = {"fused": [("q", lambda x: x[0]), ("k", lambda x: x[1])]}
    actual = dialects.read_weights({"fused": WEIGHT}, {"q": np.zeros(3), "k": np.zeros(3)}, names)
    assert_close(actual, {"q": WEIGHT[0], "k": WEIGHT[1]})


@given(order=st.permutations(range(12)))
def test_a_tuple_of_names_stacks_in_its_own_order_in_every_dialect(order):
    tensors = {f"layers.{i}.w": WEIGHT + i for i in range(12)}
    names = {tuple(f"layers.{i}.w" for i in order): ("w", "kernel")}
    expected = {"w": np.stack([WEIGHT.T + i for i in order])}
    from_torch = {
        "state": {name: {"sum": x} for name, x in tensors.items()},
        "param_groups": [{"params": list(tensors)}],
    }
    from_keras = {f"adagrad/{name}_accumulator": x for name, x in tensors.items()}
    from_paddle = {f"{name}_moment_0": x for name, x in tensors.items()}
    for dialect, saved in [("torch", from_torch), ("keras", from_keras), ("paddle", from_paddle)]:
        moments = getattr(dialects, dialect).read_moments(saved, expected, names, count=1)
        assert_close(moments.sum_of_squares, expected)
    assert_close(dialects.read_weights(tensors, expected, names), expected)
    masters = dialects.paddle.read_master_weights({"master_weights": tensors}, expected, names)
    assert_close(masters, expected)


def test_a_partial_stack_raises():
    saved, names = {"master_weights": {"a": WEIGHT}}, {("a", "b"): "w"}
    with pytest.raises(ox.MismatchError, match="master weight is missing for 'b'"):
        dialects.paddle.read_master_weights(saved, {"w": np.zeros((2, 2, 3))}, names)


def test_a_sparse_tensor_is_read_densely():
    actual = dialects.read_weights({"w": torch.tensor(WEIGHT).to_sparse()}, [WEIGHT], {"w": "0"})
    assert_close(actual, [WEIGHT])


def test_paddles_bfloat16_bit_patterns_are_read_as_numbers():
    bits = np.array([0x3F80, 0xC000], np.uint16)
    assert dialects.read_weights({"w": bits}, [np.zeros(2)], {"w": "0"})[0].tolist() == [1, -2]


@pytest.mark.parametrize(
    ("tensors", "names", "message"),
    [
        (
            ["w"],
            {"w": "layers/0/kernel"},
            r"'w' has shape \(2, 3\).*'layers/0/kernel' requires \(3, 2\)",
        ),
        (["w"], {"w": "kernel"}, "no leaf 'kernel'; names has no entry for the leaf 'layers/0/"),
        (["w"], {"v": "layers/0/kernel"}, "no tensor for 'v'; names has no entry for 'w'"),
        (["v", "w"], dict.fromkeys("vw", "layers/0/kernel"), "several entries for the leaf"),
        (["w"], {"w": ("layers/0/kernel", (2, 0, 1))}, r"layout \(2, 0, 1\) does not fit"),
        (["v", "w"], {("v", "w"): "layers/0/kernel"}, r"stacks 2 tensors.*shape \(3, 2\)"),
        (["w"], {("w", "w", "w"): "layers/0/kernel"}, "stacks twice 'w'"),
        (["v", "w"], {("u", "v", "w"): "layers/0/kernel"}, "no tensor for 'u'"),
        (["w"], {"w": ("layers", 0, "kernel")}, r"names\['w'\] must be a path"),
    ],
)
def test_missing_extra_and_wrongly_shaped_entries_are_reported(tensors, names, message):
    with pytest.raises(ValueError, match=message):
        dialects.read_weights(dict.fromkeys(tensors, WEIGHT), PARAMS, names)


def test_a_pytorch_run_resumes_in_an_nnx_optimizer():
    torch.manual_seed(0)
    source, x = torch.nn.Linear(3, 3), np.array([[1, -2, 3]], np.float32)
    reference = torch.optim.Adam(source.named_parameters(), 0.1)
    names = {"weight": ("kernel", "kernel"), "bias": "bias"}

    def apply_torch_step():
        reference.zero_grad()
        source(torch.tensor(x)).square().sum().backward()
        reference.step()
        return dialects.read_weights(source.state_dict(), nnx.state(model, nnx.Param), names)

    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    params = apply_torch_step()
    nnx.update(model, params)
    candidate = nnx.Optimizer(model, optax.chain(dialects.torch.Adam(0.1)), wrt=nnx.Param)
    moments = dialects.torch.read_moments(reference.state_dict(), params, names)
    candidate.opt_state = ox.set_moments(candidate.opt_state, moments)
    candidate.update(model, nnx.grad(lambda model: jnp.square(model(x)).sum())(model))
    assert_close(nnx.state(model, nnx.Param), apply_torch_step())
