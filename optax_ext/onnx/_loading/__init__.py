"""Reads and checks an ONNX file, and decides which of its tensors train."""
