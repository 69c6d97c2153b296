"""Workarounds for XLA's code generation, by back end. None changes the mathematics of a step."""

import functools
from collections.abc import Callable

from jax import lax

from optax_ext._xla.backend import REFERENCE, Backend, use_backend
from optax_ext._xla.cpu import CpuBackend
from optax_ext._xla.gpu import GpuBackend

__all__ = [
    "CPU",
    "GPU",
    "PLATFORM_BACKENDS",
    "REFERENCE",
    "Backend",
    "run_on_backend",
    "use_backend",
]

CPU, GPU = CpuBackend(), GpuBackend()
PLATFORM_BACKENDS = {"cpu": CPU, "default": GPU}
"""Both are traced, and only one is lowered. A TPU gets the GPU's, which avoids a third trace."""


def run_on_backend[T](function: Callable[[Backend], T]) -> T:
    """`function` of the back end for the platform that the program is compiled for."""
    if use_backend.value is not None:
        return function(use_backend.value)
    branches = {name: functools.partial(function, x) for name, x in PLATFORM_BACKENDS.items()}
    return lax.platform_dependent(**branches)
