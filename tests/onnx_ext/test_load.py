"""The arguments that `load` and `apply` accept and reject."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from optax_ext.onnx import Model, decompose, export_step, load
from tests.helpers import assert_docstring_example_passes
from tests.onnx_ext.graphs import assert_all_close, make_linear_model, parse_model, sample_normal


def test_proto_is_left_unchanged():
    proto = make_linear_model()
    load(proto)
    assert proto == make_linear_model()


@pytest.mark.parametrize("weights", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("images", [jnp.float32, jnp.bfloat16])
def test_low_precision_weights_run_under_strict_promotion(weights, images):
    w, x = sample_normal(2, 1, 1), sample_normal(3, 1, 4)
    model = load(
        parse_model("(float[n,1,4] x) => (y) { a = Conv(x, w) y = Add(a, b) }", w=w, b=x[0, 0])
    )
    params = {name: value.astype(weights) for name, value in model.params.items()}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        (y,) = model.apply(params, x.astype(images))
    assert y.dtype == (weights if weights == images else jnp.float32)
    assert_all_close([y], [x * w[:, 0] + x[0, 0]], rtol=2e-2, atol=2e-2)


def test_unknown_operators_are_listed_at_once():
    proto = parse_model("""(float[2,2] x, bool go) => (y) {
        a = Det(x)
        [odd] b = acme.Relu(a)
        y = If(go) <then_branch = t () => (c) { c = Unique(b) }, else_branch = e () => (b) {}>
    }""")
    listed = r"Det \(node 'a'\), Unique \(node 'c'\), acme.Relu \(node 'odd'\)"
    with pytest.raises(ValueError, match=listed):
        load(proto)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = Add(x)", "input size 1"),
        ("y = Relu(x, x)", "input size 2"),
        ("y = Relu(nowhere)", "no earlier node"),
        ("x = Relu(x)", "a second time"),
        ("y = Relu<slope=1>(x)", "slope"),
        ('y = Gelu<approximate="fast">(x)', "'fast' is not one of"),
        ('y = RNN<direction="up">(x, x, x)', "'up' is not one of"),
        ('y = RNN<activations=["Sin"]>(x, x, x)', "'Sin' is not one of"),
        ("y, z = Split<axis=2, num_outputs=4>(x)", "number of outputs"),
        ('y = Conv<auto_pad="SAME">(x, x)', "'SAME' is not one of"),
        ('y = Conv<auto_pad="VALID", pads=[1,1]>(x, x)', "exclude each other"),
        ("y = MaxPool<kernel_shape=[2], strides=[0]>(x)", "strides"),
        ("y = MaxPool<kernel_shape=[2], pads=[1]>(x)", "pads"),
        ("y = Softmax<axis=3>(x)", "axis"),
        ("y = Affine(x, x)", "one input and one output"),
        ('y = Affine<alpha="two">(x)', "'alpha' does not match .*FLOAT"),
        ("y = Crop(x)", "border"),
        ('y = Constant<value_string="text">()', "value_string"),
        ("y, mean, var = BatchNormalization(x, x, x, x, x)", "only the first output"),
        ('y = train.Gradient<xs=["x"], y="x">(x, x)', "an input for each"),
        ('y = train.Gradient<xs=["x"], y="y">(x)', "no earlier node"),
    ],
)
def test_invalid_node_is_rejected_at_load_by_name(node, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        load(parse_model(f"(float[1,1,4] x) => (y) {{ [invalid_node] {node} }}", 20))
    assert "invalid_node" in str(caught.value)


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (parse_model("(float[2] x) => (x) {}", 999), "opset 999"),
        (parse_model("(float[2] x) => (y) {}"), r"outputs \['y'\]"),
        (parse_model("(string[2] x) => (x) {}"), "only numbers"),
        (parse_model("(double[2] x) => (x) {}"), "'x' is float64.*jax_enable_x64"),
        (parse_model("() => (w) {}", w=[0.1]), "'w' is float64.*jax_enable_x64"),
        (
            parse_model("(float[2] x) => (y) { y = Cast<to=11>(x) }"),
            "'y' is float64.*jax_enable_x64",
        ),
        (onnx.ModelProto(), "truncated or not a model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_model_is_rejected_at_load(proto, cause):
    with pytest.raises(ValueError, match=cause):
        load(proto)


def test_initializer_with_too_few_bytes_is_reported():
    proto = make_linear_model()
    proto.graph.initializer[0].raw_data = bytes(4)
    with pytest.raises(ValueError, match="'w' is corrupt"):
        load(proto)


@pytest.mark.parametrize(
    ("changes", "inputs", "error", "cause"),
    [
        ({}, [], TypeError, r"inputs \('x',\); got 0"),
        ({}, [sample_normal(3)], ValueError, r"'x' has shape \(3,\).*\['n', 3\]"),
        ({}, [sample_normal(1, 4)], ValueError, r"'x' has shape \(1, 4\)"),
        ({}, [np.ones((1, 3), np.uint8)], TypeError, "uint8; convert it to float32"),
        ({}, [np.full((1, 3), 2**40)], ValueError, "beyond int32"),
        ({"c": sample_normal(2)}, [sample_normal(1, 3)], ValueError, r"unknown: \['c'\]"),
        (
            {"b": sample_normal(1)},
            [sample_normal(1, 3)],
            ValueError,
            r"'b'\] has shape \(1,\), not \(2,\)",
        ),
        ({"b": np.arange(2)}, [sample_normal(1, 3)], TypeError, "convert it to a float"),
    ],
)
def test_invalid_arguments_are_reported(changes, inputs, error, cause):
    model = load(make_linear_model())
    with pytest.raises(error, match=cause):
        model.apply(model.params | changes, *inputs)


def test_node_that_fails_on_the_given_sizes_is_reported():
    model = load(parse_model("(float[n,2,3] x) => (y) { [fold] y = Reshape(x, to) }", to=[2, 3]))
    with pytest.raises(ValueError, match=r"Reshape node 'fold' failed.*\(4, 2, 3\)"):
        model.apply({}, sample_normal(4, 2, 3))


def test_sequence_longer_than_the_table_of_positions_is_rejected():
    graph = """(float[n] x) => (y) {
        length = Size(x) positions = Range(zero, length, one) [look] y = Gather(table, positions)
    }"""
    model = load(parse_model(graph, zero=0, one=1, table=sample_normal(4, 2)))
    with pytest.raises(ValueError, match=r"'look'.*0 to 4 exceed 4 rows"):
        jax.jit(model.apply)(model.params, sample_normal(5))


def test_shape_from_an_input_is_explained_under_jit():
    model = load(parse_model("(float[6] x, int64[2] to) => (y) { y = Reshape(x, to) }"))
    with pytest.raises(ValueError, match="Make that input an initializer"):
        jax.jit(model.apply)({}, sample_normal(6), np.array([2, 3]))


@pytest.mark.parametrize("function", [load, Model.apply, Model.save, decompose, export_step])
def test_docstring_example_passes(function):
    assert_docstring_example_passes(function)
