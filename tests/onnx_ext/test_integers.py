"""Arithmetic on int64 is exact without `jax_enable_x64`."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optax_ext.onnx import load
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_runtime_function,
    parse_model,
    sample_normal,
)

HASH = parse_model(
    """(int64[2] a) => (square, total, hashed, real, like, large, row) {
        square = Mul(a, a)
        total = CumSum(square, zero)
        hashed = Mod(total, prime)
        real = Cast<to=1>(square)
        like = CastLike(square, table)
        large = Greater(square, huge)
        index = Mod(hashed, three)
        row = Gather(table, index)
    }""",
    zero=0,
    three=3,
    prime=1_000_003,
    huge=2**33,
    table=sample_normal(3, 2),
)


def test_product_of_inputs_is_onnx_runtimes():
    model, session = load(HASH), make_runtime_function(HASH)
    apply = jax.jit(model.apply)

    @settings(max_examples=30)
    @given(st.lists(st.integers(-(2**30), 2**30), min_size=2, max_size=2))
    def check_outputs(numbers):
        a = np.array(numbers)
        for actual, expected in zip(apply(model.params, a), session(a), strict=True):
            np.testing.assert_array_equal(np.asarray(actual), expected)

    check_outputs()


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"]
)
def test_int64_values_are_preserved_by_grad_and_vmap(wrap):
    model, a = load(HASH), np.array([[100_000, 100_000]])

    def compute_loss(params):
        square, *_, row = jax.vmap(wrap(model.apply), (None, 0))(params, a)
        return row.sum(), square

    grads, square = jax.jit(jax.grad(compute_loss, has_aux=True))(model.params)
    assert square.tolist() == [[10**10, 10**10]]
    counts = np.bincount([n * 10**10 % 1_000_003 % 3 for n in (1, 2)], minlength=3)
    assert_all_close([grads["table"]], [np.stack([counts, counts], 1)])


def test_one_constant_is_shared_by_int32_and_int64_arithmetic():
    graph = "(int64[2] a) => (same, next) { same = Equal(a, one) next = Add(a, one) }"
    same, incremented = jax.jit(load(parse_model(graph, one=[1, 1])).apply)(
        {}, np.array([1, 2**31 - 1])
    )
    assert (same.tolist(), incremented.tolist()) == ([True, False], [2, 2**31])


def test_product_of_constants_is_exact():
    model = load(parse_model("() => (y) { y = Mul(a, a) }", a=[100_000]))
    assert model.apply({})[0].tolist() == jax.jit(model.apply)({})[0].tolist() == [10**10]


def test_index_beyond_32_bits_does_not_wrap_into_range():
    graph = "(int64[1] a) => (y) { i = Mul(a, a) y = Gather(table, i) }"
    model = load(parse_model(graph, table=sample_normal(3)))
    assert np.isnan(jax.jit(model.apply)(model.params, np.array([2**16]))[0]).all()
