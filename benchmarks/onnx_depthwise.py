"""Times the forward and backward pass of depthwise convolutions, beside PyTorch.

From the repository root: python -m benchmarks.onnx_depthwise [--batch 8] [--rounds 10]
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import torch
from torch import nn

from benchmarks.timing import time_interleaved
from optax_ext.onnx import load
from tests.onnx_ext.resnet import export_module

# The channel count, image size, kernel size and stride of each layer.
LAYERS = [(144, 28, 3, 1), (96, 56, 3, 2), (240, 14, 5, 1), (192, 14, 7, 1)]
# One forward and backward pass, which returns the gradients of the input and of the parameters.
GradientFunction = Callable[[], object]


def make_jax_gradient(module: nn.Module, images: np.ndarray) -> GradientFunction:
    with tempfile.TemporaryDirectory() as directory:
        model = load(export_module(module, images, Path(directory, "model.onnx"), dynamo=False))

    def compute_loss(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return (model.apply(params, x)[0] ** 2).mean()

    compute_gradients, x = jax.jit(jax.grad(compute_loss, (0, 1))), jax.device_put(images)
    return lambda: compute_gradients(model.params, x)


def make_pytorch_gradient(module: nn.Module, images: np.ndarray) -> GradientFunction:
    x = torch.tensor(images, requires_grad=True)
    return lambda: torch.autograd.grad(module(x).square().mean(), [*module.parameters(), x])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    torch.set_num_threads(os.cpu_count() or 1)
    rng = np.random.default_rng(0)
    for channels, size, kernel_size, stride in LAYERS:
        module = nn.Conv2d(channels, channels, kernel_size, stride, kernel_size // 2, 1, channels)
        images = rng.standard_normal((args.batch, channels, size, size), np.float32)
        functions = {
            "optax_ext": make_jax_gradient(module, images),
            "PyTorch": make_pytorch_gradient(module, images),
        }
        times = time_interleaved(functions, args.rounds + 1)  # The first round compiles.
        medians = ", ".join(f"{name} {np.median(ms[1:]):.1f} ms" for name, ms in times.items())
        print(f"{images.shape}, kernel {kernel_size}, stride {stride}: {medians}")


if __name__ == "__main__":
    main()
