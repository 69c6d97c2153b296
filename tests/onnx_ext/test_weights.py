"""Which tensors train, how the caller changes that, and what printing a model shows."""

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from optax_ext.onnx import load
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_linear_model,
    make_runtime_function,
    parse_model,
    sample_normal,
)


def test_params_are_the_weights_alone():
    vectors = {name: np.ones(2, np.float32) for name in ["scale", "bias", "mean", "var", "unused"]}
    proto = parse_model(
        """(float[n,2] x, int64[n] labels, float[2,2] w) => (loss, score) {
            a = MatMul(x, w)
            b = MatMul(a, w)
            alias = Identity(var)
            c = BatchNormalization(b, scale, bias, mean, alias)
            d = Mul(c, half)
            e = Add(d, offset)
            f = Reshape(e, shape)
            loss = SoftmaxCrossEntropyLoss(f, labels, class_weights)
            score = Gemm(f, column, one_bias)
        }""",
        w=sample_normal(2, 2),
        **vectors,
        half=np.float32([0.5]),
        offset=np.float32(1),
        shape=[-1, 2],
        class_weights=np.float32([1, 2]),
        column=sample_normal(2, 1),
        one_bias=sample_normal(1),
    )
    model = load(proto)
    assert list(model.params) == ["w", "scale", "bias", "column", "one_bias"]
    assert model.input_names == ("x", "labels")


def test_shared_weight_gets_the_sum_of_its_gradients():
    graph = "(float[2] x) => (y) { v = Identity(w) a = Mul(x, w) y = Mul(a, v) }"
    x, w = sample_normal(2, 2)
    model = load(parse_model(graph, w=w))
    grads = jax.grad(lambda params: model.apply(params, x)[0].sum())(model.params)
    assert_all_close(grads.values(), [2 * x * w])


def move_to_constant_nodes(proto):
    """`proto` as Paddle2ONNX would write it."""
    graph = proto.graph
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    graph.CopyFrom(helper.make_graph([*nodes, *graph.node], "model", graph.input, graph.output))
    return proto


def make_sinusoidal_table(rows, columns, base=10_000):
    angles = np.arange(rows)[:, None] / base ** np.linspace(0, 1, columns // 2)
    return np.float32(np.concatenate([np.sin(angles), np.cos(angles)], 1))


UPPER_TRIANGLE = np.triu(np.ones((6, 6), np.float32), 1)


@pytest.mark.parametrize(
    ("op_type", "table", "reason"),
    [
        ("Add", np.where(UPPER_TRIANGLE, -np.inf, 0), "not finite"),
        ("Add", UPPER_TRIANGLE * np.finfo(np.float32).min, "a mask"),
        ("Add", UPPER_TRIANGLE * -1e4, "a mask"),
        ("Mul", 1 - UPPER_TRIANGLE, "a mask"),
        ("Add", make_sinusoidal_table(6, 6), "a table of positions"),
        ("Mul", make_sinusoidal_table(6, 6)[None], "a table of positions"),
        ("Add", np.subtract.outer(range(6), range(6)) / 8, "a table of positions"),
    ],
    ids=["-inf", "lowest", "-10000", "zeros and ones", "sines", "rotary", "ALiBi"],
)
def test_mask_or_table_is_fixed_and_saved_as_it_was(tmp_path, op_type, table, reason):
    graph = f"(float[6,6] x) => (y) {{ a = MatMul(x, w) b = {op_type}(a, table) y = Softmax(b) }}"
    proto = parse_model(graph, w=sample_normal(6, 6), table=np.float32(table))
    model = load(proto)
    assert list(model.params) == ["w"]
    assert reason in repr(model)
    model.save(model.params, tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx") == proto


@settings(max_examples=40)
@given(st.integers(4, 40), st.integers(2, 16), st.integers(10, 10_000), st.integers(0, 99))
def test_learned_table_trains_and_sinusoidal_one_does_not(rows, pairs, base, seed):
    learned = sample_normal(rows, 2 * pairs, seed=seed) / 4
    learned[0] = 0  # As the row of a padding token is.
    graph = "(int64[n] i) => (y) { a = Gather(learned, i) b = Gather(waves, i) y = Add(a, b) }"
    model = load(
        parse_model(graph, learned=learned, waves=make_sinusoidal_table(rows, 2 * pairs, base))
    )
    assert list(model.params) == ["learned"]


def test_rotary_frequencies_are_fixed_and_a_weight_under_a_sine_trains():
    graph = """(int64[n,1] positions, float[n,1] x) => (rotary, siren) {
        p = Cast<to=1>(positions) angles = MatMul(p, frequencies) rotary = Cos(angles)
        a = MatMul(x, w) siren = Sin(a)
    }"""
    assert list(
        load(parse_model(graph, frequencies=sample_normal(1, 4), w=sample_normal(1, 4))).params
    ) == ["w"]


@pytest.mark.parametrize("scale", ["Div", "Mul"])
def test_mean_and_deviation_of_an_input_are_fixed(scale):
    graph = f"(float[n,3] x) => (y) {{ a = Sub(x, mean) b = {scale}(a, spread) y = Gemm(b, w) }}"
    model = load(
        parse_model(
            graph, mean=sample_normal(3), spread=sample_normal(3, seed=1), w=sample_normal(3, 2)
        )
    )
    assert list(model.params) == ["w"]


def test_weights_in_constant_nodes_train_and_are_saved(tmp_path):
    graph = """(float[n,3] x) => (float[n,1] y) {
        gain = Constant<value_floats=[1.0, 2.0]>()
        a = MatMul(x, w) b = Mul(a, gain) c = Add(b, epsilon) d = MatMul(c, v) y = Add(d, bias)
    }"""
    tensors = {
        "w": sample_normal(3, 2),
        "epsilon": np.float32([0.5]),
        "v": sample_normal(2, 1),
        "bias": sample_normal(1),
    }
    model = load(move_to_constant_nodes(parse_model(graph, **tensors)))
    assert list(model.params) == ["w", "v", "bias", "gain"]
    new = {name: sample_normal(*value.shape, seed=5) for name, value in model.params.items()}
    model.save(new, tmp_path / "saved.onnx")
    x = sample_normal(4, 3)
    expected = (x @ new["w"] * new["gain"] + 0.5) @ new["v"] + new["bias"]
    assert_all_close(make_runtime_function(tmp_path / "saved.onnx")(x), [expected])
    assert_all_close(jax.jit(model.apply)(new, x), [expected])


def test_paddles_named_gain_trains_and_an_epsilon_does_not():
    graph = """(float[n,3] x) => (y) {
        a = MatMul(x, w) b = Mul(a, "block_0.w_0") c = Add(b, epsilon) y = Sqrt(c)
    }"""
    tensors = {
        "w": sample_normal(3, 2),
        "block_0.w_0": sample_normal(1),
        "epsilon": np.float32([1e-6]),
    }
    for proto in (
        parse_model(graph, **tensors),
        move_to_constant_nodes(parse_model(graph, **tensors)),
    ):
        assert list(load(proto).params) == ["w", "block_0.w_0"]


def test_weights_inside_branches_train_and_are_saved(tmp_path):
    proto = parse_model("""(float[n,2] x, bool go) => (y) {
        y = If(go) <
            then_branch = t () => (float[] a) <float[2,1] w = {1, 2}> { a = MatMul(x, w) },
            else_branch = e () => (float[] b) {
                v = Constant<value=float[2,1] {3, 4}>() b = MatMul(x, v)
            }
        >
    }""")
    model, x = load(proto), sample_normal(3, 2)
    new = {"w": sample_normal(2, 1, seed=1), "v": sample_normal(2, 1, seed=2)}
    model.save(new, tmp_path / "saved.onnx")
    for go, name in [(True, "w"), (False, "v")]:
        assert_all_close(make_runtime_function(tmp_path / "saved.onnx")(x, go), [x @ new[name]])
        assert_all_close(jax.jit(model.apply)(new, x, go), [x @ new[name]])


TIED = "(int64[n] i) => (float[n,5] y) { a = Gather(words, i) y = MatMul(a, head) }"


def test_head_that_is_the_transposed_embedding_stays_tied(tmp_path):
    model = load(parse_model(TIED, words=sample_normal(5, 3), head=sample_normal(5, 3).T))
    assert list(model.params) == ["words"]
    assert "tied to head" in repr(model)
    new, tokens = sample_normal(5, 3, seed=1), np.array([4, 0])
    model.save({"words": new}, tmp_path / "saved.onnx")
    assert_all_close(make_runtime_function(tmp_path / "saved.onnx")(tokens), [new[tokens] @ new.T])


def test_head_is_untied_if_it_differs_or_is_reported():
    head = sample_normal(5, 3).T.copy()
    named = load(parse_model(TIED, words=sample_normal(5, 3), head=head), trainable={"head": True})
    head[0, 0] += 1
    different = load(parse_model(TIED, words=sample_normal(5, 3), head=head))
    assert list(named.params) == list(different.params) == ["words", "head"]


def make_two_layer_model():
    return parse_model(
        """(float[n,2] x) => (float[n,2] y) {
            a = Gemm(x, first_w, first_b) b = Mul(a, gain) c = Gemm(b, last_w) y = Add(c, mask)
        }""",
        first_w=sample_normal(2, 2),
        first_b=sample_normal(2),
        gain=np.float32(2),
        last_w=sample_normal(2, 2, seed=1),
        mask=np.float32([0, -np.inf]),
    )


@pytest.mark.parametrize(
    ("trainable", "names"),
    [
        (None, ["first_w", "first_b", "last_w"]),
        (["gain", "last_w"], ["gain", "last_w"]),
        (["*"], ["first_w", "first_b", "last_w"]),
        ({"first_*": False, "gain": True}, ["gain", "last_w"]),
        ([], []),
    ],
)
def test_trainable_selects_by_name(tmp_path, trainable, names):
    proto, x = make_two_layer_model(), sample_normal(3, 2)
    model = load(proto, trainable=trainable)
    assert list(model.params) == names
    new = {name: np.asarray(value) + 1 for name, value in model.params.items()}
    model.save(new, tmp_path / "saved.onnx")
    for tensor in proto.graph.initializer:
        if tensor.name in new:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(new[tensor.name]), tensor.name))
    assert onnx.load(tmp_path / "saved.onnx") == proto
    assert_all_close(jax.jit(model.apply)(new, x), make_runtime_function(proto)(x))


@pytest.mark.parametrize(
    ("trainable", "error", "cause"),
    [
        (["frist_w"], ValueError, "'frist_w', which is no float tensor"),
        (["mask"], ValueError, "'mask' is not finite"),
        ("gain", TypeError, "as a list"),
    ],
)
def test_invalid_choice_is_reported(trainable, error, cause):
    with pytest.raises(error, match=cause):
        load(make_two_layer_model(), trainable=trainable)


def test_printing_shows_inputs_and_what_trains_and_what_is_fixed():
    assert str(load(make_two_layer_model())).splitlines() == [
        "ONNX model",
        "Inputs:",
        "  x  float32['n', 2]",
        "Outputs:",
        "  y",
        "Trains 10 numbers:",
        "  first_w  [2, 2]  Gemm node 'a'",
        "  first_b  [2]     Gemm node 'a'",
        "  last_w   [2, 2]  Gemm node 'c'",
        "Fixed:",
        "  gain  []   a single number",
        "  mask  [2]  not finite",
    ]


def test_model_with_nothing_to_train_warns(recwarn):
    load(make_linear_model())
    assert not recwarn
    with pytest.warns(UserWarning, match="nothing to train.*trainable="):
        model = load(parse_model("(float[2] x) => (y) { y = Relu(x) }"))
    assert "nothing to train" in str(model)
