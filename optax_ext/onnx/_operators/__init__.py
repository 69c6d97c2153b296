"""ONNX's operators as JAX functions. `registry.py` lists them.

A function takes a node's inputs by position and its attributes by their ONNX names. Its
annotations are checked at load: a `Literal` lists the values that an attribute may have, and only
a function that returns a `tuple` may have several outputs.
"""
