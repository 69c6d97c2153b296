"""What importing the package does in a new process."""

import json
import subprocess
import sys

import pytest

from tests import helpers

SCRIPT = """
import json, os, sys
os.environ["JAX_PLATFORMS"] = "nonexistent"  # Any attempt to start a back end now fails.
import jax, optax
initial_environment = dict(os.environ)
import optax_ext, optax_ext.dialects
optax_ext.adamw(1e-3, moments="8bit")
optax_ext.dialects.keras
assert dict(os.environ) == initial_environment
result = {"modules": list(sys.modules)}
sys.modules["onnx"] = None
try:
    import optax_ext.onnx
except ImportError as error:
    result["onnx_error"] = str(error)
print(json.dumps(result))
"""


@pytest.fixture(scope="module")
def import_result():
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=helpers.ROOT))


def test_import_loads_no_extra_and_starts_no_back_end(import_result):
    extras = {"flax", "onnx", "onnxruntime", "torch", "keras", "paddle", "matplotlib", "tqdm"}
    assert "optax_ext.dialects.paddle" in import_result["modules"]
    assert not extras & {name.partition(".")[0] for name in import_result["modules"]}


def test_import_without_onnx_says_how_to_install_it(import_result):
    assert "pip install onnx" in import_result["onnx_error"]
