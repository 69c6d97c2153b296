"""Small files that request large allocations. As a script, loads them under a memory limit."""

import json
import os
import resource
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from optax_ext.onnx import load
from tests.onnx_ext.graphs import make_linear_model, parse_model

MEMORY_LIMIT_BYTES, CPU_LIMIT_SECONDS = 2**30, 30


def make_chain(first, step, count, inputs="float[2,3] x", opset=18):
    steps = " ".join(f"v{i + 1} = {step.format(f'v{i}', i)}" for i in range(count))
    return parse_model(f"({inputs}) => (v{count}) {{ v0 = {first} {steps} }}", opset)


def make_nested_functions(depth, calls, innermost="Relu(x)", argument="x"):
    proto = parse_model(f"(float[2] {argument}) => (y) {{ y = local.f{depth}({argument}) }}")
    proto.opset_import.add(domain="local", version=1)
    for level in range(depth + 1):
        parts = " ".join(f"p{i} = local.f{level - 1}(x)" for i in range(calls))
        body = f"{parts} y = Identity(p0)" if level else f"y = {innermost}"
        header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
        proto.functions.append(
            onnx.parser.parse_function(f"{header} f{level} (x) => (y) {{ {body} }}")
        )
    return proto


def make_shared_data_model(directory):
    (directory / "data").write_bytes(bytes(2**20))
    proto = make_linear_model()
    for index in range(4000):
        tensor = proto.graph.initializer.add(name=f"t{index}", data_type=1, dims=[2**18])
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="data")
    return proto


def make_oversized_tensor_model():
    proto = make_linear_model()
    proto.graph.initializer[0].dims[:] = [2**20, 2**20]
    return proto


def make_long_axis_name_model():
    proto = make_chain("Relu(x)", "Relu({0})", 3000)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n" * 2**20
    proto.graph.node.append(helper.make_node("Relu", ["nowhere"], ["last"]))
    return proto


def make_oversized_models(directory):
    """Returns each model with a substring of its expected error."""
    return {
        "doubled shape": (
            make_chain("Shape(x)", "Concat<axis=0>({0}, {0})", 27),
            "limit is 67108864",
        ),
        "doubled rank": (
            make_chain("Identity(x)", "Gather({0}, {0})", 30, "int64[1,1] x"),
            "limit is 32",
        ),
        "long shape": (
            make_chain("Identity(x)", "Reshape({0}, {0})", 1, "int64[999999999] x"),
            "limit is 32",
        ),
        "large constant": (
            parse_model("() => (y) { y = ConstantOfShape(to) }", to=np.full(2, 2**20)),
            "limit is 67108864",
        ),
        "doubled calls": (make_nested_functions(40, 2), "more than 50000 nodes"),
        "recursion": (make_nested_functions(1, 1, "local.f1(x)"), "call themselves"),
        "long argument": (make_nested_functions(2, 100, argument="x" * 2**18), "256 MiB"),
        "old doubled rank": (
            make_chain("Identity(x)", "Gather({0}, {0})", 30, "int64[1,1] x", opset=9),
            "limit is 32",
        ),
        "shared data": (make_shared_data_model(directory), "4 times the data"),
        "claimed size": (make_oversized_tensor_model(), "'w' is corrupt"),
        "long axis name": (make_long_axis_name_model(), "no earlier node"),
    }


def collect_errors(paths):
    """Yields the error of each file. The kernel kills the process if it exceeds a limit."""
    load(make_linear_model())  # JAX reserves its threads' memory on first use.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_LIMIT_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + CPU_LIMIT_SECONDS,) * 2)
    for path in paths:
        try:
            load(path)
        except ValueError as error:
            yield Path(path).stem, str(error)[:1000]


if __name__ == "__main__":
    print(json.dumps(dict(collect_errors(sys.argv[1:]))))
