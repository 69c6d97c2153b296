"""No small file makes `load` slow or large, and a corrupt one raises only ValueError."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optax_ext.onnx import load
from optax_ext.onnx._loading import limits
from tests.onnx_ext.graphs import make_linear_model, parse_model, sample_normal
from tests.onnx_ext.oversized_models import make_chain, make_nested_functions, make_oversized_models


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_small_files_that_request_large_allocations_are_rejected_under_a_memory_limit(tmp_path):
    models = make_oversized_models(tmp_path)
    for name, (proto, _) in models.items():
        (tmp_path / f"{name}.onnx").write_bytes(proto.SerializeToString())
    command = [sys.executable, "-m", "tests.onnx_ext.oversized_models", *tmp_path.glob("*.onnx")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout)
    for name, (_, message) in models.items():
        assert message in errors[name], name


def test_onnxs_own_functions_count_towards_the_added_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ADDED_NODES", 100)
    assert load(make_chain("Relu(x)", "LeakyRelu({0})", 50)).output_names == ("v50",)
    with pytest.raises(ValueError, match="more than 100 nodes"):
        load(make_chain("Relu(x)", "LeakyRelu<alpha={1}.0>({0})", 50))


def test_only_different_nodes_count_towards_the_conversions(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONVERSIONS", 5)
    assert load(make_chain("Relu(x)", "Clip<min=0.0>({0})", 50, opset=9)).output_names == ("v50",)
    with pytest.raises(ValueError, match="More than 5 different nodes"):
        load(make_chain("Relu(x)", "Clip<min={1}.0>({0})", 50, opset=9))


VALID = {
    "linear": make_linear_model(),
    "functions": make_nested_functions(2, 2),
    "old": parse_model(
        """(float[1,1,4,4] x) => (y) {
            a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) b = Upsample(a, scales)
            c = Slice<starts=[0], ends=[2], axes=[2]>(b) y = Clip<min=0.0>(c)
        }""",
        9,
        w=sample_normal(2, 1, 2, 2),
        scales=sample_normal(4) ** 0,
    ),
    "new": parse_model(
        """(int64[n,2] i, bool go) => (y) {
            to = Constant<value=int64[4] {0, 1, 2, 2}>()
            a = Gather(w, i) b = Reshape(a, to) c = Attention<is_causal=1>(b, b, b)
            d, e = Split<axis=2, num_outputs=2>(c)
            y = If(go) <then_branch = t () => (f) { f = Gelu(d) }, else_branch = u () => (e) {}>
        }""",
        23,
        w=sample_normal(3, 2),
    ),
}


@pytest.mark.parametrize("name", VALID)
def test_corrupt_file_loads_or_is_rejected_by_name(tmp_path, name):
    path, serialized = tmp_path / "model.onnx", VALID[name].SerializeToString()
    assert load(VALID[name]).output_names == ("y",)

    @settings(max_examples=150)
    @given(
        st.lists(
            st.tuples(st.sampled_from(range(len(serialized))), st.integers(1, 255)),
            min_size=1,
            max_size=3,
        )
    )
    def check_load(flips):
        corrupted = bytearray(serialized)
        for index, bits in flips:
            corrupted[index] ^= bits
        path.write_bytes(corrupted)
        try:
            outcome = str(load(path))
        except ValueError as error:
            outcome = f"{type(error).__name__}: {error}"
        assert outcome.startswith("ONNX model") or (
            outcome.startswith("ValueError") and "model.onnx" in outcome
        )

    check_load()


@pytest.mark.parametrize("name", [b"Gemm", b"\n\x01x", b"B\x01w"])
def test_name_that_is_not_utf8_is_rejected(tmp_path, name):
    serialized = make_linear_model().SerializeToString()
    (tmp_path / "model.onnx").write_bytes(serialized.replace(name, name[:-1] + b"\xff", 1))
    with pytest.raises(ValueError, match=r"model\.onnx is corrupt: the name"):
        load(tmp_path / "model.onnx")
