"""A model with a fixed batch size is correct at another one, or rejects it."""

import jax
import numpy as np
import pytest

from optax_ext.onnx import load
from tests.onnx_ext.graphs import assert_all_close, parse_model, sample_normal


def compute_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def make_cases(b):
    """Nodes as an exporter writes them at batch size `b`, their constants and a reference."""
    fold = "f = Reshape(x, rows) m = ReduceMean<keepdims=0>(f, one) z = Reshape(m, back)"
    folded = {"rows": [b * 3, -1], "back": [b, 3]}
    return {
        "flatten": ("y = Reshape(x, to)", {"to": [b, -1]}, lambda x: x.reshape(len(x), -1)),
        "fold": (fold + " y = Identity(z)", folded, lambda x: x.mean(2)),
        "fold, then softmax over the batch": (
            fold + " y = Softmax<axis=0>(z)", folded, lambda x: compute_softmax(x.mean(2), 0)
        ),
        "fold, then center": (
            fold + " c = ReduceMean(z, zero) y = Sub(z, c)",
            folded,
            lambda x: x.mean(2) - x.mean((0, 2)),
        ),
        "center": ("c = ReduceMean(x, zero) y = Sub(x, c)", {}, lambda x: x - x.mean(0)),
        "mean by a sum": (
            "s = ReduceSum(x, zero) y = Div(s, count)",
            {"count": np.float32(b)},
            lambda x: x.mean(0, keepdims=True),
        ),
        "time first": (
            "t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, rows) s = Softmax(r) "
            "u = Reshape(s, back) y = Transpose<perm=[1,0,2]>(u)",
            {"rows": [3 * b, 4], "back": [3, b, 4]},
            lambda x: compute_softmax(x, 2),
        ),
        "index by example": (
            "y = GatherND(x, where)",
            {"where": [[i, 2] for i in range(b)]},
            lambda x: x[:, 2],
        ),
        "class token": (
            "y = Concat<axis=1>(token, x)",
            {"token": np.ones((b, 1, 4), np.float32)},
            lambda x: np.concatenate([np.ones((len(x), 1, 4)), x], 1),
        ),
        "all pairs": (
            "f = Flatten(x) y = Gemm<transB=1>(f, f)",
            {},
            lambda x: np.einsum("aij,bij->ab", x, x),
        ),
    }  # fmt: skip


REJECTED = {
    1: {"fold, then softmax over the batch", "fold, then center", "mean by a sum"},
    2: make_cases(2).keys() - {"flatten", "center", "all pairs"},
}


@pytest.mark.parametrize("name", make_cases(1))
@pytest.mark.parametrize(("exported_size", "size"), [(1, 6), (1, 3), (2, 1), (2, 6)])
def test_another_batch_size_is_right_or_rejected(name, exported_size, size):
    nodes, constants, reference = make_cases(exported_size)[name]
    proto = parse_model(
        f"(float[{exported_size},3,4] x) => (y) {{ {nodes} }}", zero=[0], one=[1], **constants
    )
    apply, x = jax.jit(load(proto, trainable=[]).apply), sample_normal(size, 3, 4)
    if name in REJECTED[exported_size]:
        with pytest.raises(ValueError, match=f"Pass batches of {exported_size}, or export it with"):
            apply({}, x)
        x = sample_normal(exported_size, 3, 4)
    assert_all_close(apply({}, x), [reference(x)])


def test_only_a_reshape_that_keeps_the_batch_axis_matches_the_batch():
    graph = "(float[1,2,3] x) => (y) { a = Reshape(x, flat) b = Reshape(w, row) y = Add(a, b) }"
    w, x = sample_normal(2, 3), sample_normal(5, 2, 3, seed=1)
    model = load(parse_model(graph, flat=[1, -1], row=[1, 6], w=w))
    assert_all_close(model.apply(model.params, x), [(x + w).reshape(5, 6)])


def test_loss_and_its_gradient_node_cover_the_whole_batch():
    graph = """(float[1,2,2] x, int64[1] labels) => (loss, gradient) {
        scores = Reshape(x, flat)
        loss = SoftmaxCrossEntropyLoss(scores, labels)
        gradient = train.Gradient<xs=["x"], zs=["labels"], y="loss">(x, labels)
    }"""
    model, x, labels = (
        load(parse_model(graph, flat=[1, 4])),
        sample_normal(3, 2, 2),
        np.array([0, 3, 1]),
    )
    p = compute_softmax(x.reshape(3, 4), 1)
    expected = -np.log(p[range(3), labels]).mean(), ((p - np.eye(4)[labels]) / 3).reshape(x.shape)
    assert_all_close(jax.jit(model.apply)({}, x, labels), expected)
    with pytest.raises(ValueError, match="disagree on the batch size"):
        jax.eval_shape(model.apply, {}, x, labels[:2])
