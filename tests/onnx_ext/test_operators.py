"""Forward operators against ONNX Runtime, and their gradients against PyTorch and closed forms."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from optax_ext.onnx import load
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_runtime_function,
    parse_model,
    sample_normal,
)


def assert_matches_runtime(proto, *inputs):
    model = load(proto)
    actual = jax.jit(model.apply)(model.params, *inputs)
    assert_all_close(actual, make_runtime_function(proto)(*inputs), atol=1e-5)


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 17, 18, 19, 22])
def test_operators_whose_schema_changed_match_the_models_opset(opset):
    def format_node(op, x, axes, input_since):
        return f"{op}({x}, {axes})" if opset >= input_since else f"{op}<axes=[1]>({x})"

    proto = parse_model(
        f"""(float[n,3,6,6] x) => (soft, log, mean, sum, flat, clipped) {{
            normed = BatchNormalization(x, scale, bias, mu, var)
            pooled = AveragePool<kernel_shape=[2,2], strides=[2,2]>(normed)
            dropped = Dropout(pooled)
            soft = Softmax(dropped)
            log = LogSoftmax<axis=2>(dropped)
            mean = {format_node("ReduceMean", "pooled", "one", 18)}
            total = {format_node("ReduceSum", "pooled", "one", 13)}
            sum = {format_node("Squeeze", "total", "one", 13)}
            dims = Shape(x)
            zero = Constant<value=int64[1] {{0}}>()
            first = Gather(dims, zero)
            target = Concat<axis=0>(first, rest)
            rows = Reshape(pooled, target)
            flat = {format_node("Unsqueeze", "rows", "one", 13)}
            clipped = Clip(x, "", top)
        }}""",
        opset,
        **dict(zip(["scale", "bias", "mu", "var"], np.abs(sample_normal(4, 3)), strict=True)),
        one=[1],
        rest=[-1],
        top=np.float32(0.5),
    )
    assert_matches_runtime(proto, sample_normal(2, 3, 6, 6))


@st.composite
def draw_window(draw):
    """The attributes of a window, in ONNX's text syntax, with its shape and an input's."""
    rank = draw(st.integers(1, 3))

    def draw_per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, dilations = draw_per_axis(2, 3), draw_per_axis(1, 2)
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad.startswith("SAME"):  # ONNX Runtime cannot dilate these.
        dilations = [1] * rank
    text = f"kernel_shape={kernel}, strides={draw_per_axis(1, 2)}, dilations={dilations}, "
    text += f'auto_pad="{auto_pad}"'
    if auto_pad == "NOTSET":
        text += f", pads={draw_per_axis(0, 1) + draw_per_axis(0, 1)}"
    return text, kernel, draw_per_axis(5, 8)


@settings(max_examples=20)
@example(("strides=[2,1], dilations=[1,2], pads=[1,0,0,2]", [3, 3], [7, 8]), 4, 4)  # Depthwise.
@given(draw_window(), st.sampled_from([1, 1, 2, 4]), st.sampled_from([4, 256]))
def test_any_convolution_matches_onnx_runtime(window, group, filters):
    text, kernel, sizes = window
    proto = parse_model(
        f"(float[] x) => (y) {{ y = Conv<{text}, group={group}>(x, w, b) }}",
        w=sample_normal(filters, 4 // group, *kernel) / 8,
        b=sample_normal(filters),
    )
    assert_matches_runtime(proto, sample_normal(2, 4, *sizes, seed=1))


@settings(max_examples=20)
@given(
    draw_window(),
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]),
    st.booleans(),
)
def test_any_pooling_matches_onnx_runtime(window, op, ceil_mode):
    text, _, sizes = window
    text += f", ceil_mode={int(ceil_mode and 'NOTSET' in text)}"
    proto = parse_model(f"(float[] x) => (y) {{ y = {op}{text}>(x) }}", 22)
    assert_matches_runtime(proto, sample_normal(2, 3, *sizes))


@pytest.mark.parametrize(
    ("op_type", "kernel_shape", "strides", "dilations", "pads", "multiplier"),
    [
        ("Conv", [5, 3], [1, 1], [1, 1], [2, 1], 1),
        ("Conv", [2, 3], [3, 2], [2, 1], [1, 0], 2),
        ("Conv", [4], [2], [2], [3], 1),
        ("Conv", [2, 1, 2], [1, 2, 2], [1, 1, 2], [0, 1, 1], 1),
        ("ConvTranspose", [3, 2], [2, 3], [1, 2], [3, 0], 2),
    ],
)
def test_depthwise_convolution_and_its_derivatives_match_pytorch(
    op_type, kernel_shape, strides, dilations, pads, multiplier
):
    is_transposed, rank = op_type == "ConvTranspose", len(kernel_shape)
    w = sample_normal(*((3, multiplier) if is_transposed else (3 * multiplier, 1)), *kernel_shape)
    x = sample_normal(2, 3, *(7, 6, 5)[:rank], seed=1)
    node = f"{op_type}<group=3, strides={strides}, dilations={dilations}, pads={pads * 2}>(x, w)"
    model = load(parse_model(f"(float[] x) => (y) {{ y = {node} }}", w=w))
    convolve = getattr(F, f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d")
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    y = convolve(*tensors, stride=strides, padding=pads, dilation=dilations, groups=3)
    cotangent = sample_normal(*y.shape, seed=2)
    expected = y.detach(), 3 * y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(cotangent))

    def apply_model(x, w):
        return model.apply({"w": w}, x)[0]

    def compute_derivatives(x, w):
        batched = jax.vmap(lambda example, w: apply_model(example[None], w)[0], (0, None))
        return *jax.jvp(apply_model, (x, w), (x, 2 * w)), *jax.vjp(batched, x, w)[1](cotangent)

    assert_all_close(jax.jit(compute_derivatives)(x, w), expected, atol=2e-5)


def test_depthwise_gradient_uses_no_xla_convolution_and_little_memory_on_a_cpu():
    graph = "(float[] x) => (y) { y = Conv<group=8, pads=[2,2,2,2]>(x, w) }"
    model = load(parse_model(graph, w=sample_normal(8, 1, 5, 5)))
    compute_gradients = jax.grad(lambda p, x: (model.apply(p, x)[0] ** 2).sum(), (0, 1))
    params, x = jax.device_put((model.params, sample_normal(4, 8, 32, 32)), jax.devices("cpu")[0])
    compiled = jax.jit(compute_gradients).lower(params, x).compile()
    assert " convolution(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * x.nbytes


@pytest.mark.skipif(jax.device_count() < 2, reason="Needs two devices.")
def test_depthwise_gradient_accepts_an_explicitly_sharded_batch():
    graph = "(float[] x) => (y) { y = Conv<group=2>(x, w) }"
    model, x = load(parse_model(graph, w=sample_normal(2, 1, 2))), sample_normal(2, 2, 5)
    compute_gradient = jax.jit(jax.grad(lambda params, x: model.apply(params, x)[0].sum()))
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        grads = compute_gradient(*jax.device_put((model.params, x), (jax.P(), jax.P("batch"))))
    expected = np.stack([x[..., :-1].sum((0, 2)), x[..., 1:].sum((0, 2))], 1)
    assert_all_close([grads["w"]], [expected[:, None]])


def test_dilated_convolution_pads_for_the_dilated_kernel():
    same, padded = (
        parse_model(
            f"(float[] x) => (y) {{ y = Conv<dilations=[3], {pad}>(x, w) }}",
            w=sample_normal(2, 1, 2),
        )
        for pad in ('auto_pad="SAME_LOWER"', "pads=[2,1]")
    )
    model, x = load(same), sample_normal(1, 1, 7)
    assert_all_close(model.apply(model.params, x), make_runtime_function(padded)(x))


def test_convolution_of_a_small_image_copies_no_kernel():
    model = load(
        parse_model("(float[] x) => (y) { y = Conv(x, w) }", w=sample_normal(128, 64, 3, 3))
    )
    compiled = jax.jit(model.apply).lower(model.params, sample_normal(1, 64, 5, 5)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < model.params["w"].nbytes / 2


def test_flatten_and_reshape_copy_nothing():
    proto = parse_model("(float[] x) => (y) { a = Flatten(x) y = Reshape(a, to) }", to=[0, 8, -1])
    step = jax.jit(load(proto).apply, donate_argnums=1)
    memory = step.lower({}, sample_normal(4, 16, 16)).compile().memory_analysis()
    assert memory.temp_size_in_bytes == 0
    assert memory.alias_size_in_bytes == 4 * 16 * 16 * 4


def test_gradient_through_dilated_pooling_and_tied_scores_is_pytorchs():
    model = load(
        parse_model("""(float[] x, int64[] labels) => (loss) {
            pooled = MaxPool<kernel_shape=[2], dilations=[2]>(x)
            loss = SoftmaxCrossEntropyLoss(pooled, labels)
        }""")
    )
    x, labels = sample_normal(2, 3, 5), np.array([[0, 1, 2], [2, 2, 1]])
    x[0, 1] = x[0, 0]
    tensor = torch.tensor(x, requires_grad=True)
    pooled = torch.nn.functional.max_pool1d(tensor, 2, stride=1, dilation=2)
    torch.nn.functional.cross_entropy(pooled, torch.tensor(labels)).backward()
    actual = jax.jit(jax.grad(lambda x: model.apply({}, x, labels)[0]))(x)
    assert_all_close([actual], [tensor.grad.numpy()])


@pytest.mark.parametrize("label", [-1, 3])
def test_label_that_is_out_of_range_gives_nan(label):
    model = load(parse_model("(float[] x, int64[] c) => (y) { y = SoftmaxCrossEntropyLoss(x, c) }"))
    assert jnp.isnan(model.apply({}, sample_normal(2, 3), np.array([0, label]))[0])


def test_gradient_node_differentiates_at_the_values_it_is_fed():
    model = load(
        parse_model("""(float[3] x, float[3] other_x) => (first, second, by_square) {
            square = Mul(x, x)
            cube = Mul(square, x)
            first = train.Gradient<xs=["x"], y="cube">(x)
            second = train.Gradient<xs=["x"], y="first">(other_x)
            "", by_square = train.Gradient<xs=["x", "square"], y="cube">(other_x, square)
        }""")
    )
    x, other_x = sample_normal(2, 3)
    actual = jax.jit(model.apply)({}, x, other_x)
    assert_all_close(actual, [3 * x**2, 6 * other_x, other_x])


@pytest.mark.parametrize("opset", [7, 9, 10])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opset_matches_onnx_runtime_and_is_saved_as_it_was(tmp_path, opset, mode):
    upsample_nodes = {
        7: f'Upsample<mode="{mode}", scales=[1.0, 1.0, 2.0, 3.0]>(padded)',
        9: f'Upsample<mode="{mode}">(padded, scales)',
        10: f'Resize<mode="{mode}">(padded, scales)',
    }
    slice_node = (
        "Slice(x, one, three, one)" if opset == 10 else "Slice<starts=[1], ends=[3], axes=[1]>(x)"
    )
    proto = parse_model(
        f"""(float[n,3,4,4] x) => (float[] y) {{
            cut = {slice_node}
            edges = Conv(cut, w)
            normed = BatchNormalization(edges, scale, scale, mu, mu)
            clipped = Clip<min=-1.0, max=2.0>(normed)
            padded = Pad<pads=[0,0,1,0,0,0,0,1], value=0.5>(clipped)
            large = {upsample_nodes[opset]}
            dropped = Dropout<ratio=0.3>(large)
            leaky = LeakyRelu(dropped)
            y = Softmax(leaky)
        }}""",
        opset,
        w=sample_normal(2, 2, 2, 2),
        scale=sample_normal(2),
        mu=np.float32([1, 2]),
        scales=np.float32([1, 1, 2, 3]),
        one=[1],
        three=[3],
    )
    assert_matches_runtime(proto, sample_normal(2, 3, 4, 4))
    model = load(proto)
    assert list(model.params) == ["w", "scale"]
    model.save(model.params, tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx") == proto


@pytest.mark.parametrize("scale", [0.6, 1.7])
def test_nearest_resize_of_opset_10_matches_onnx_runtime(scale):
    graph = "(float[1,1,7,7] x) => (y) { y = Resize(x, scales) }"
    assert_matches_runtime(
        parse_model(graph, 10, scales=np.float32([1, 1, scale, scale])), sample_normal(1, 1, 7, 7)
    )


def test_weights_that_pass_into_local_functions_train(tmp_path):
    proto = parse_model(
        """(float[n,3] x) => (float[n,3] y) {
            a = local.layer<slope=0.3>(x, w) y = local.layer<slope=0.6>(a, w)
        }
        <domain: "local", opset_import: ["": 18]>
        layer <slope> (x, w) => (y) { a = MatMul(x, w) y = LeakyRelu<alpha: float = @slope>(a) }""",
        w=sample_normal(3, 3),
    )
    proto.opset_import.add(domain="local", version=1)
    model, new, x = load(proto), {"w": sample_normal(3, 3, seed=1)}, sample_normal(2, 3)
    model.save(new, tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx").functions == proto.functions
    assert_all_close(
        jax.jit(model.apply)(new, x), make_runtime_function(tmp_path / "saved.onnx")(x)
    )


def test_shape_arithmetic_branches_loops_and_sequences_run_under_jit():
    proto = parse_model(
        """(float[n,m] x) => (tail, maybe, power, powers, piece) {
            tail = Slice(x, one, end, one)
            rows = Shape<end=1>(x)
            single = Equal(rows, one)
            maybe = If(single) <
                then_branch = t () => (float[] a) { a = Squeeze(x, zero) },
                else_branch = e () => (float[] b) { b = Mul(x, w) }
            >
            trips = Squeeze(rows)
            power, powers = Loop(trips, "", x) <
                body = l (int64 i, bool go, float[n,m] p) => (bool on, float[] q, float[] r) {
                    on = Identity(go) q = Mul(p, w) r = Identity(q)
                }
            >
            pieces = SplitToSequence<axis=1>(x, two)
            piece = SequenceAt(pieces, last)
        }""",
        w=sample_normal(5),
        zero=[0],
        one=[1],
        two=2,
        last=-1,
        end=[np.iinfo(np.int64).max],
    )
    assert list(load(proto).params) == ["w"]
    for rows in (1, 3):
        assert_matches_runtime(proto, sample_normal(rows, 5))


@given(st.data(), st.sampled_from(["LSTM", "GRU", "RNN"]), st.booleans())
def test_any_recurrent_layer_matches_onnx_runtime(data, op_type, flag):
    direction = data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    count, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    names = {"LSTM": ["HardSigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Relu"]}
    text = (
        f'hidden_size=2, direction="{direction}", activations={json.dumps(names[op_type] * count)}'
    )
    text += {"LSTM": f", input_forget={flag:d}", "GRU": f", linear_before_reset={flag:d}"}.get(
        op_type, ""
    )
    text += data.draw(st.sampled_from(["", ", clip=0.8"]))
    rest = ", h, p" if op_type == "LSTM" else ""
    proto = parse_model(
        f"""(float[4,3,5] x, int32[3] n) => (y, last) {{
            y, last = {op_type}<{text}>(x, w, r, b, n, h{rest})
        }}""",
        w=sample_normal(count, gates * 2, 5),
        r=sample_normal(count, gates * 2, 2, seed=1),
        b=sample_normal(count, gates * 4, seed=2),
        h=sample_normal(count, 3, 2, seed=3),
        p=sample_normal(count, 6, seed=4),
    )
    lengths = data.draw(st.lists(st.integers(1, 4), min_size=3, max_size=3))
    assert_matches_runtime(proto, sample_normal(4, 3, 5, seed=5), np.int32(lengths))


@given(draw_window(), st.sampled_from([1, 2]))
def test_any_transposed_convolution_matches_onnx_runtime(window, group):
    text, kernel, sizes = window
    proto = parse_model(
        f"(float[] x) => (y) {{ y = ConvTranspose<{text}, group={group}>(x, w, b) }}",
        w=sample_normal(4, 3, *kernel) / 8,
        b=sample_normal(3 * group),
    )
    assert_matches_runtime(proto, sample_normal(2, 4, *sizes, seed=1))


@pytest.mark.parametrize(
    "node", ["LayerNormalization(x, one)", "GroupNormalization<num_groups=1>(x, one, zero)"]
)
def test_normalization_keeps_its_precision_with_a_large_mean(node):
    proto = parse_model(
        f"(float[2,8] x) => (y) {{ y = {node} }}",
        21,
        one=sample_normal(8) ** 0,
        zero=sample_normal(8) * 0,
    )
    x = 4096 + np.round(8 * sample_normal(2, 8)) / 8
    centered = np.float64(x) - 4096
    expected = (centered - centered.mean(1, keepdims=True)) / np.sqrt(
        centered.var(1, keepdims=True) + 1e-5
    )
    assert_all_close(jax.jit(load(proto, trainable=[]).apply)({}, x), [expected], atol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Attention(x, x, x, mask)",
        "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) m = Add(s, mask) p = Softmax(m) "
        "bad = IsNaN(p) q = Where(bad, zero, p) y = MatMul(q, x)",
    ],
    ids=["operator", "spelled out"],
)
def test_attention_with_a_row_that_is_all_masked_has_pytorchs_gradient(nodes):
    mask, x = np.float32([[0, 0, -np.inf], [-np.inf] * 3, [0] * 3]), sample_normal(1, 1, 3, 1)
    model = load(
        parse_model(f"(float[1,1,3,1] x) => (y) {{ {nodes} }}", 23, mask=mask, zero=np.float32(0))
    )
    tensor = torch.tensor(x, requires_grad=True)
    F.scaled_dot_product_attention(tensor, tensor, tensor, torch.tensor(mask)).sum().backward()
    assert_all_close([jax.jit(jax.grad(lambda x: model.apply({}, x)[0].sum()))(x)], [tensor.grad])


# Rows of zeros, of large numbers, of tiny ones, and at the bounds of the clipping below.
EDGES = np.float32([[0, 0, 0], [-200, 200, 90], [1e-25, -1e-25, 3e-25], [-1, 2, 0.5]])
EDGE_CASES = {
    "Abs(x)": torch.abs,
    "Celu(x)": F.celu,
    "Clip(x, low, two)": lambda x: x.clamp(-1, 2),
    "Clip(x, low)": lambda x: F.threshold(x, -1, -1),
    "Elu(x)": F.elu,
    "Gelu(x)": F.gelu,
    'Gelu<approximate="tanh">(x)': lambda x: F.gelu(x, approximate="tanh"),
    "HardSwish(x)": F.hardswish,
    "LayerNormalization(x, ones)": lambda x: F.layer_norm(x, [3]),
    "LogSoftmax(x)": lambda x: x.log_softmax(-1),
    "Mish(x)": F.mish,
    "Pow(x, two)": lambda x: x**2,
    "RMSNormalization(x, ones)": lambda x: F.rms_norm(x, [3], eps=1e-5),
    "ReduceL1(x, last)": lambda x: x.norm(1, -1),
    "ReduceL2(x, last)": lambda x: x.norm(2, -1),
    "ReduceLogSumExp(x, last)": lambda x: x.logsumexp(-1),
    "ReduceMax(x, last)": lambda x: x.amax(-1),
    "ReduceProd(x, last)": lambda x: x.prod(-1),
    "Relu(x)": F.relu,
    "Selu(x)": F.selu,
    "Sigmoid(x)": torch.sigmoid,
    "Softplus(x)": F.softplus,
    "Softsign(x)": F.softsign,
    "Swish(x)": F.silu,
    "Div(tiny, x)": lambda x: 1e-25 / x,
}


@pytest.mark.parametrize("node", EDGE_CASES)
def test_gradient_at_edge_values_is_pytorchs_where_that_is_finite(node):
    constants = {"low": -1, "two": 2, "tiny": 1e-25, "ones": [1, 1, 1]}
    constants = {name: np.float32(value) for name, value in constants.items()}
    model = load(
        parse_model(f"(float[4,3] x) => (y) {{ y = {node} }}", 24, last=[-1], **constants),
        trainable=[],
    )
    tensor = torch.tensor(EDGES, requires_grad=True)
    y = EDGE_CASES[node](tensor)
    direction = sample_normal(y.numel())
    y.flatten().backward(torch.tensor(direction))
    actual = jax.jit(jax.grad(lambda x: model.apply({}, x)[0].ravel() @ direction))(EDGES)
    expected = tensor.grad.numpy()
    finite = np.isfinite(expected)
    assert_all_close([np.asarray(actual)[finite]], [expected[finite]], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("opset", [7, 9])
def test_experimental_operators_match_onnx_runtime(opset):
    graph = """(float[n,3,5,6] x) => (affine, trimmed, resized, softplus, scaled, tanh) {
        image = ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x)
        features = Conv(image, w)
        affine = Affine<alpha=2.0, beta=-1.0>(features)
        trimmed = Crop<border=[1, 2, 3, 1]>(features)
        resized = Crop<border=[2, 1, 0, 0], scale=[3, 2]>(features)
        softplus = ParametricSoftplus<alpha=2.0, beta=0.5>(features)
        scaled = Scale<scale=3.0>(features)
        tanh = ScaledTanh<alpha=2.0, beta=0.5>(features)
    }"""
    proto = parse_model(graph, opset, w=sample_normal(2, 3, 1, 1))
    assert list(load(proto).params) == ["w"]
    assert_matches_runtime(proto, sample_normal(2, 3, 5, 6))


def test_crop_outside_the_image_is_rejected():
    model = load(
        parse_model("(float[1,1,4,4] x) => (y) { y = Crop<border=[1,1,0,0], scale=[4,2]>(x) }")
    )
    with pytest.raises(ValueError, match="exceed the size 4 x 4"):
        model.apply({}, sample_normal(1, 1, 4, 4))


@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
@pytest.mark.parametrize(
    ("element", "dtype"), [("bfloat16", jnp.bfloat16), ("float16", np.float16)]
)
def test_scatter_reductions_accumulate_in_float32(op_type, element, dtype):
    reductions = ["add", "mean", "mul"]
    nodes = " ".join(f'{r} = {op_type}<reduction="{r}">(x, indices, updates)' for r in reductions)
    graph = f"({element}[2] x, {element}[] updates) => (add, mean, mul) {{ {nodes} }}"
    updates = (1 + sample_normal(4000) / 128).astype(dtype)
    indices = np.zeros((4000, 1) if op_type == "ScatterND" else 4000, np.int64)
    model = load(parse_model(graph, 29, indices=indices))
    actual = jax.jit(model.apply)({}, np.ones(2, dtype), updates)
    values = np.append(updates.astype(np.float64), 1)
    expected = [[values.sum(), 1], [values.mean(), 1], [values.prod(), 1]]
    assert {y.dtype for y in actual} == {np.dtype(dtype)}
    assert_all_close(actual, expected, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(("element", "value"), [("int8", -100), ("uint8", 200), ("int32", 2**30)])
def test_integer_scatter_mean_does_not_overflow(element, value):
    node = 'ScatterElements<reduction="mean">(x, i, u)'
    graph = f"({element}[1] x, {element}[3] u) => (y) {{ y = {node} }}"
    apply = jax.jit(load(parse_model(graph, 29, i=[0, 0, 0])).apply)
    (actual,) = apply({}, np.full(1, value - 1, element), np.full(3, value, element))
    assert (actual.dtype, actual.tolist()) == (element, [value - 1])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("CumSum(ones, zero)", np.arange(1, 601)),
        ("ReduceSum(ones)", [600]),
        ("ReduceMean(ones)", [1]),
        (f"Sum({', '.join(['ones'] * 260)})", np.full(600, 260)),
        (f"Mean({', '.join(['ones'] * 260)})", np.ones(600)),
    ],
    ids=["CumSum", "ReduceSum", "ReduceMean", "Sum", "Mean"],
)
def test_sums_of_bfloat16_constants_accumulate_in_float32(node, expected):
    proto = parse_model(f"() => (y) {{ y = {node} }}", 22, ones=np.ones(600, jnp.bfloat16), zero=0)
    assert_all_close(load(proto, trainable=[]).apply({}), [expected], rtol=2**-8)


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_gradient_of_a_repeated_index_accumulates_in_float32(op_type):
    model = load(
        parse_model(f"(int64[] i) => (y) {{ y = {op_type}(table, i) }}", table=sample_normal(2))
    )
    indices = np.zeros((1024, 1) if op_type == "GatherND" else 1024, np.int64)
    compute_gradient = jax.jit(jax.grad(lambda params: model.apply(params, indices)[0].sum()))
    assert compute_gradient({"table": jnp.ones(2, jnp.bfloat16)})["table"].tolist() == [1024, 0]


@pytest.mark.parametrize(
    ("index_shape", "reduction", "compute_expected"),
    [
        ((0,), "none", lambda x, updates: updates),
        ((1, 0), "none", lambda x, updates: updates[0]),
        ((4, 0), "add", lambda x, updates: x + updates.sum(0)),
        ((4, 0), "mean", lambda x, updates: (x + updates.sum(0)) / 5),
        ((0, 0), "max", lambda x, updates: x),
        ((0, 1), "none", lambda x, updates: x),
        ((0, 2), "mean", lambda x, updates: x),
    ],
)
def test_scatter_nd_accepts_empty_indices(index_shape, reduction, compute_expected):
    x, indices = sample_normal(2, 3), np.zeros(index_shape, np.int64)
    updates = sample_normal(*index_shape[:-1], *x.shape[index_shape[-1] :], seed=1)
    node = f'y = ScatterND<reduction="{reduction}">(x, i, u)'
    traced = load(parse_model(f"(float[] x, int64[] i, float[] u) => (y) {{ {node} }}", 29))
    constant = load(
        parse_model(f"() => (y) {{ {node} }}", 29, x=x, i=indices, u=updates), trainable=[]
    )
    actual = *jax.jit(traced.apply)({}, x, indices, updates), *constant.apply({})
    assert_all_close(actual, [compute_expected(x, updates)] * 2)


# As in Silero VAD, an input selects a branch, and each branch is valid for one input length only.
SAMPLE_RATE_MODEL = """(float[1,m] x, int64 rate) => (y) {
    real = Cast<to=1>(rate) positive = Relu(real) is_high = Greater(positive, threshold)
    y = If(always) <
        then_branch = outer () => (float[] c) {
            c = If(is_high) <
                then_branch = t () => (float[] a) { a = MatMul(x, high) },
                else_branch = e () => (float[] b) { b = MatMul(x, low) }
            >
        },
        else_branch = unused () => (float[] d) { d = Identity(x) }
    >
}"""


@pytest.mark.parametrize("convert", [int, np.asarray, jnp.asarray])
@pytest.mark.parametrize(("rate", "name"), [(16000, "high"), (8000, "low")])
def test_constant_input_selects_a_branch_under_jit(convert, rate, name):
    weights = {"high": sample_normal(4, 3), "low": sample_normal(2, 5)}
    model = load(
        parse_model(SAMPLE_RATE_MODEL, **weights, always=True, threshold=np.float32(10_000))
    )
    x, constant = sample_normal(1, len(weights[name])), convert(rate)
    with pytest.raises(ValueError, match="close over it, or list it in static_argnums"):
        jax.eval_shape(model.apply, model.params, x, constant)
    actual = jax.jit(lambda params, x: model.apply(params, x, constant))(model.params, x)
    assert_all_close(actual, [x @ weights[name]])
    grads = jax.jit(jax.grad(lambda p: model.apply(p, x, constant)[0].sum()))(model.params)
    assert_all_close([grads[name]], [np.broadcast_to(x.T, weights[name].shape)])
