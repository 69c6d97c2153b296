"""Other frameworks' optimizers, with their argument names, defaults and update rules.

No dialect imports its framework.
"""

from optax_ext.dialects import keras, onnx, onnxruntime, paddle, torch
from optax_ext.dialects._layout import read_weights

__all__ = ["keras", "onnx", "onnxruntime", "paddle", "read_weights", "torch"]
