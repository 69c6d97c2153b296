"""ONNX's own tests, for every operator that we support."""

import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from optax_ext.onnx import load
from optax_ext.onnx._loading.supported import SUPPORTED
from optax_ext.onnx._loading.traversal import iterate_nodes
from optax_ext.onnx._operators.experimental import EXPERIMENTAL
from tests.onnx_ext.graphs import assert_all_close, make_runtime_function

# The excluded cases, and the error that each raises at load.
EXCLUDED = {
    "test_maxpool_with_argmax": "only the first output",  # Indices, which only MaxUnpool uses.
    "test_training_dropout": "takes no random key",
    "test_(identity_(opt|sequence)|split_to_sequence)": "only tensors are supported",
    r"test_cast(like)?_.*(FLOAT[468]|INT[24])|test_equal_string": "only numbers are supported",
}
# This case counts a window's overhang as padding, which ONNX Runtime and PyTorch do not.
CEIL_MODE_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Here 1 + tanh(x) cancels in float32, which leaves an error of 4e-7 in a value of 1e-4.
CANCELLATION_CASE = "test_geglu_tanh"
SOFTMAX_IN_DOUBLE = "test_attention_local_window_gqa_rank4_mask"
OPERATORS = set().union(*SUPPORTED.values())


def get_operators(case):
    return {node.op_type for node in iterate_nodes(case.model.graph.node)}


def get_expected_error(case):
    return next((message for name, message in EXCLUDED.items() if re.match(name, case.name)), None)


def parametrize_cases(selected):
    return pytest.mark.parametrize("case", selected, ids=lambda case: case.name)


with warnings.catch_warnings(action="ignore"):  # The cases of Cast overflow on purpose.
    NODE_CASES = [
        case
        for case in load_model_tests(kind="node")
        # An expanded case is the decomposition of another operator.
        if get_operators(case) <= OPERATORS and "_expanded" not in case.name
    ]
INCLUDED = [
    case for case in NODE_CASES if not get_expected_error(case) and case.name != CEIL_MODE_CASE
]

# The inputs from these positions on are shapes, axes or counts, and must be known when tracing.
STATIC_FROM = {
    "ConstantOfShape": 0, "CumProd": 1, "CumSum": 1, "Expand": 1, "Loop": 0, "NonZero": 0,
    "OneHot": 1, "Pad": 1, "Range": 0, "Reshape": 1, "Resize": 1, "Slice": 1, "Split": 1,
    "Squeeze": 1, "Tile": 1, "TopK": 1, "Unsqueeze": 1,
} | {name: 1 for name in OPERATORS if name.startswith("Reduce")}  # fmt: skip


def as_arrays(tensors):
    return [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in tensors
    ]


def make_inputs_constant(proto, inputs, first):
    """`proto` with its inputs from position `first` on as initializers."""
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for value, array in zip(proto.graph.input[first:], inputs[first:], strict=True):
        proto.graph.initializer.append(numpy_helper.from_array(array, value.name))
    return proto


def needs_64_bits(case):
    arrays = as_arrays([x for tensors in case.data_sets[0] for x in tensors])
    return case.name == SOFTMAX_IN_DOUBLE or any(
        x.dtype in (np.float64, np.uint64) or (x.dtype == np.int64 and np.any(abs(x) >= 2**31))
        for x in arrays
    )


def assert_cases_pass(group):
    """Compiles the cases as one program, which takes half as long as one program for each."""
    models, arguments = [], []
    for case in group:
        inputs = as_arrays(case.data_sets[0][0])
        first = STATIC_FROM.get(case.model.graph.node[-1].op_type, len(inputs))
        models.append(load(make_inputs_constant(case.model, inputs, first), trainable=[]))
        arguments.append(inputs[:first])
    run = jax.jit(lambda xs: [m.apply({}, *x) for m, x in zip(models, xs, strict=True)])
    for case, actual in zip(group, run(arguments), strict=True):
        for actual_value, expected_value in zip(
            actual, as_arrays(case.data_sets[0][1]), strict=True
        ):
            assert actual_value.dtype in (
                expected_value.dtype,
                jax.dtypes.canonicalize_dtype(expected_value.dtype),
            )
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = 2**-6 if expected_value.dtype == jnp.bfloat16 else case.rtol
            atol = 1e-6 if case.name == CANCELLATION_CASE else case.atol
            assert_all_close([actual_value], [expected_value], rtol, atol, case.name)


@pytest.mark.parametrize("op_type", sorted({c.model.graph.node[-1].op_type for c in INCLUDED}))
def test_node_cases_pass(op_type):
    operator_cases = [case for case in INCLUDED if case.model.graph.node[-1].op_type == op_type]
    for enable_x64 in sorted(set(map(needs_64_bits, operator_cases))):
        with jax.enable_x64(enable_x64):
            assert_cases_pass(
                [case for case in operator_cases if needs_64_bits(case) == enable_x64]
            )


@parametrize_cases([case for case in NODE_CASES if get_expected_error(case)])
def test_excluded_case_is_rejected_at_load(case):
    with jax.enable_x64(True), pytest.raises(ValueError, match=get_expected_error(case)):
        load(case.model)


def test_disputed_case_matches_onnx_runtime():
    (case,) = [case for case in NODE_CASES if case.name == CEIL_MODE_CASE]
    ((inputs, _),) = case.data_sets
    actual = jax.jit(load(case.model).apply)({}, *inputs)
    assert_all_close(actual, make_runtime_function(case.model)(*inputs))


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    table = manual.split("| Kind | Operators |\n|---|---|\n")[1].split("\n\n")[0]
    assert {
        name for row in table.splitlines() for name in row[:-2].split(" | ")[1].split(", ")
    } == OPERATORS


def test_every_operator_has_a_node_case():
    tested_elsewhere = {"Gradient", "SequenceAt", "SplitToSequence", *EXPERIMENTAL}
    assert set().union(*map(get_operators, INCLUDED)) == OPERATORS - tested_elsewhere


@pytest.mark.parametrize("name", ["test_gradient_of_add", "test_gradient_of_add_and_mul"])
def test_gradient_case_passes(name):
    (directory,) = [Path(c.model_dir) for c in load_model_tests(kind="simple") if c.name == name]
    inputs, expected = (
        [numpy_helper.to_array(onnx.load_tensor(file)) for file in sorted(directory.glob(pattern))]
        for pattern in ("*/input_*.pb", "*/output_*.pb")
    )
    assert_all_close(load(directory / "model.onnx").apply({}, *inputs), expected)
