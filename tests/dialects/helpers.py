"""Small problems, and loops that run an optimizer over them."""

import functools

import jax
import numpy as np

from optax_ext import dialects
from tests import helpers

MODULES = ("torch", "keras", "paddle", "onnx", "onnxruntime")
SHAPES = {"bias": (3,), "kernel": (4, 3)}
REQUIRED = {
    "onnx.Momentum": {"alpha": 0.9, "beta": 0.5, "mode": "nesterov", "norm_coefficient": 0.0}
}


def sample_problem(steps=6, seed=0):
    """Returns random parameters, and a gradient tree for each step."""
    rng = np.random.default_rng(seed)
    params, *gradients = (
        {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
        for _ in range(steps + 1)
    )
    return params, gradients


def get_factory(name):
    module, optimizer = name.split(".")
    return getattr(getattr(dialects, module), optimizer)


def list_factory_names():
    return [f"{m}.{name}" for m in MODULES for name in getattr(dialects, m).__all__ if name < "a"]


def make_step_function(tx):
    return functools.partial(helpers.apply_step, tx)


def run_training(tx, params, gradients, state=None, **extra_args):
    """Returns the parameters and the state after a jitted step for each gradient."""
    step, state = jax.jit(make_step_function(tx)), tx.init(params) if state is None else state
    for gradient in gradients:
        params, state = step(params, state, gradient, **extra_args)
    return params, state


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False), actual, expected
    )
