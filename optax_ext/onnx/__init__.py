"""Fine-tune ONNX models in JAX, and run optimizers in ONNX Runtime."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "optax_ext.onnx needs the onnx package: pip install onnx", name="onnx"
    ) from error

from optax_ext.onnx._export.decompose import decompose
from optax_ext.onnx._export.step import export_step
from optax_ext.onnx._model import Model, load

__all__ = ["Model", "decompose", "export_step", "load"]
