"""Small models for the tests, and ONNX Runtime to run them."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def parse_model(graph, opset=18, **initializers):
    """A model from ONNX's text syntax, in which `train.` abbreviates the training domain."""
    domain = "ai.onnx.preview.training"
    header = f'<ir_version: 10, opset_import: ["": {opset}, "{domain}": 1]>'
    model = onnx.parser.parse_model(f"{header} model {graph.replace('train.', domain + '.')}")
    for name, value in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def make_runtime_function(model):
    """ONNX Runtime's version of a model or file, as a function of its inputs in order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def sample_normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_all_close(actual, expected, rtol=1e-5, atol=1e-6, name=""):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert np.shape(actual_value) == np.shape(expected_value), name
        np.testing.assert_allclose(
            np.asarray(actual_value, np.float64),
            np.asarray(expected_value, np.float64),
            rtol,
            atol,
            err_msg=name,
        )


def make_linear_model(element="float", dtype=np.float32):
    """`x @ w + b`, from 3 features to 2."""
    graph = f"({element}[n,3] x) => ({element}[n,2] y) {{ y = Gemm(x, w, b) }}"
    return parse_model(
        graph, w=sample_normal(3, 2, dtype=dtype), b=sample_normal(2, seed=1, dtype=dtype)
    )
