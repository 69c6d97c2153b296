"""The optimizer operators match `onnx.reference`, and their decompositions match JAX."""

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from optax_ext.onnx import decompose, load
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_runtime_function,
    parse_model,
    sample_normal,
)

MOMENTUM = "Momentum<alpha=0.9, beta=0.7, norm_coefficient=0.02, mode="
NODES = [
    "Adam",
    "Adam<alpha=0.8, beta=0.95, epsilon=0.01, norm_coefficient=0.02, norm_coefficient_post=0.03>",
    MOMENTUM + '"standard">',
    MOMENTUM + '"nesterov">',
    "Adagrad",
    "Adagrad<decay_factor=0.1, epsilon=0.01, norm_coefficient=0.02>",
]
SHAPES = [(2, 3), (4,)]


def make_optimizer_model(node, opset=18, element="float"):
    """A model of one node over two tensors of any size, and its initial weights and state."""
    state_names = "vh" if node.startswith("Adam") else "v"

    def format_names(roles, typed=False):
        types = [f"{element}[m,n] ", f"{element}[k] "] if typed else ["", ""]
        return ", ".join(f"{types[i]}{role}{i}" for role in roles for i in range(2))

    inputs, outputs = "xg" + state_names, "X" + state_names.upper()
    typed_inputs, typed_outputs = format_names(inputs, True), format_names(outputs, True)
    graph = f"""(float r, int64 t, {typed_inputs}) => ({typed_outputs}) {{
        {format_names(outputs)} = train.{node}(r, t, {format_names(inputs)})
    }}"""
    dtype = np.float32 if element == "float" else np.float64
    initial_tensors = [
        sample_normal(*shape, seed=i, dtype=dtype) for i in range(len(outputs)) for shape in SHAPES
    ]
    return parse_model(graph, opset), initial_tensors[:2] + [
        np.abs(state) for state in initial_tensors[2:]
    ]


def run_steps(step, tensors, first_step=0, steps=20):
    for t in range(first_step, first_step + steps):
        grads = [sample_normal(*shape, seed=t + 9, dtype=tensors[0].dtype) for shape in SHAPES]
        rate = np.array(0.1 / (1 + t % 7), np.float32)
        tensors = step(rate, np.array(t), *tensors[:2], *grads, *tensors[2:])
        yield from tensors


def make_jax_step(proto):
    step = jax.jit(load(proto).apply)
    return lambda *inputs: step({}, *inputs)


def make_reference_step(proto):
    evaluator = ReferenceEvaluator(proto)
    return lambda *inputs: evaluator.run(
        None, dict(zip(evaluator.input_names, inputs, strict=True))
    )


@pytest.mark.parametrize("node", NODES)
def test_operator_matches_the_reference_from_any_step(node):
    proto, initial_tensors = make_optimizer_model(node)
    jax_step, reference = make_jax_step(proto), make_reference_step(proto)

    @given(st.integers(0, 3) | st.integers(0, 10**6))
    def check_trajectory(first_step):
        assert_all_close(
            *(run_steps(step, initial_tensors, first_step, 5) for step in (jax_step, reference))
        )

    check_trajectory()


@pytest.mark.parametrize("opset", [11, 22])
@pytest.mark.parametrize("node", NODES)
def test_decomposed_node_matches_jax_in_onnx_runtime(node, opset):
    proto, initial_tensors = make_optimizer_model(node, opset)
    standard = decompose(proto)
    onnx.checker.check_model(standard, full_check=True)
    assert [(entry.domain, entry.version) for entry in standard.opset_import] == [("", opset)]
    types = onnx.shape_inference.infer_shapes(standard).graph.value_info
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in types}
    assert proto == make_optimizer_model(node, opset)[0]
    assert_all_close(
        run_steps(make_runtime_function(standard), initial_tensors),
        run_steps(make_jax_step(proto), initial_tensors),
    )


@pytest.mark.parametrize("node", NODES[1::2])
def test_decomposed_double_keeps_its_precision(node):
    proto, initial_tensors = make_optimizer_model(node, element="double")
    actual = list(run_steps(make_runtime_function(decompose(proto)), initial_tensors))
    with jax.enable_x64(True):
        assert_all_close(
            actual, run_steps(make_jax_step(proto), initial_tensors), rtol=1e-12, atol=1e-12
        )


def test_decomposed_model_without_standard_operators_gets_an_opset():
    proto, initial_tensors = make_optimizer_model("Adam")
    del proto.opset_import[0]
    standard = make_runtime_function(decompose(proto))
    assert_all_close(
        run_steps(standard, initial_tensors), run_steps(make_reference_step(proto), initial_tensors)
    )


def test_decompose_reaches_into_branches_and_keeps_other_nodes_and_names():
    proto = parse_model(
        """(float[3] x, float[3] Constant_0, bool go) => (float[3] y, float[3] z) {
            g = Sin(Constant_0)
            z, "" = train.Adagrad<epsilon=0.0>(r, t, x, g, h)
            y = If(go) <
                then_branch = step () => (float[3] a) {
                    a, unused = train.Adagrad<epsilon=0.0>(r, t, z, g, h)
                },
                else_branch = stay () => (float[3] b) { b = Identity(z) }
            >
        }""",
        r=np.float32(0.5),
        t=0,
        h=np.zeros(3, np.float32),
    )
    standard, (x, angle) = decompose(proto), sample_normal(2, 3)
    onnx.checker.check_model(standard, full_check=True)
    step = 0.5 * np.sign(np.sin(angle))
    assert_all_close(make_runtime_function(standard)(x, angle, True), [x - 2 * step, x - step])


def test_gradient_feeds_an_optimizer_whose_state_is_no_parameter():
    proto = parse_model(
        """(float[3] x) => (float[3] new_w, float[3] new_v) {
            y = Mul(w, x)
            g = train.Gradient<xs=["w"], zs=["x"], y="y">(w, x)
            new_w, new_v = train.Momentum<alpha=0.5, beta=1.0, norm_coefficient=0.0,
                mode="standard">(r, t, w, g, v)
        }""",
        w=sample_normal(3),
        v=sample_normal(3, seed=1),
        r=np.float32(0.1),
        t=1,
    )
    model, x = load(proto), sample_normal(3, seed=2)
    assert list(model.params) == ["w"]
    trace = 0.5 * sample_normal(3, seed=1) + x
    assert_all_close(model.apply(model.params, x), [sample_normal(3) - 0.1 * trace, trace])
    standard = decompose(proto)
    onnx.checker.check_model(standard)
    assert [node.op_type for node in standard.graph.node if node.domain] == ["Gradient"]


def test_operands_broadcast():
    proto = parse_model("""(float r, int64 t, float[3] x, float g, float[1] h) => (y, new_h) {
        y, new_h = train.Adagrad(r, t, x, g, h)
    }""")
    inputs = (
        np.array(0.1, np.float32),
        np.array(2),
        sample_normal(3),
        sample_normal(),
        np.ones(1, np.float32),
    )
    assert_all_close(make_jax_step(proto)(*inputs), make_reference_step(proto)(*inputs))


@pytest.mark.parametrize("read", [load, decompose])
@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y, a, b = train.Adam(r, t, x, x, x)", "4 inputs and 3 outputs for each tensor"),
        ("y = train.Adagrad(r, t, x, x, x)", "3 inputs and 2 outputs for each tensor"),
        ("y, a = train.Momentum(r, t, x, x, x)", "Required attribute"),
        (f'y, a = train.{MOMENTUM}"Nesterov">(r, t, x, x, x)', "not 'Nesterov'"),
        ("y, a, b = train.Adam<beta=1.0>(r, t, x, x, x, x)", r"beta must be in \[0, 1\)"),
    ],
)
def test_invalid_optimizer_node_is_rejected_by_name(read, node, cause):
    with pytest.raises(ValueError, match=f"(?s)invalid_node.*{cause}"):
        read(parse_model(f"(float r, int64 t, float[2] x) => (y) {{ [invalid_node] {node} }}"))


def test_decompose_rejects_what_it_cannot_type_or_reach():
    proto = parse_model("""(float r, int64 t, float[2] x) => (y) {
        g = acme.Slope(x)
        y, h = train.Adagrad(r, t, x, g, x)
    }""")
    proto.opset_import.add(domain="acme", version=1)
    with pytest.raises(ValueError, match=r"types of \['g'\] are unknown"):
        decompose(proto)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("g", 1, [2]))
    assert {node.domain for node in decompose(proto).graph.node} == {"", "acme"}
    proto.training_info.add().algorithm.CopyFrom(proto.graph)
    with pytest.raises(ValueError, match="node 'y' is in a function or in training_info"):
        decompose(proto)
