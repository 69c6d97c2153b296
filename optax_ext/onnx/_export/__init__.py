"""Writes JAX computations, such as an optimizer's step, as standard ONNX operators."""
