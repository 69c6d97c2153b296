"""Times a ResNet-18 from PyTorch's exporter in `optax_ext.onnx` and in ONNX Runtime.

From the repository root: python -m benchmarks.onnx_resnet [--batch 1] [--rounds 30]
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import onnxruntime

from benchmarks.timing import time_interleaved
from optax_ext.onnx import load
from tests.onnx_ext.resnet import export_module, make_resnet18


def measure_median_ms(functions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return {name: np.median(times) for name, times in time_interleaved(functions, rounds).items()}


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Idle threads that spin would use the cores while JAX is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def compare_runtimes(path: Path, images: np.ndarray, rounds: int) -> None:
    model, session = load(path), open_session(path)
    feed = {model.input_names[0]: images}

    def compile_uncached() -> jax.stages.Compiled:
        jax.clear_caches()
        return jax.jit(model.apply).lower(model.params, images).compile()

    forward = compile_uncached()
    error = np.abs(forward(model.params, images)[0] - session.run(None, feed)[0]).max()
    setup = {
        "load, optax_ext": lambda: load(path).params,
        "load, ONNX Runtime": lambda: open_session(path),
        "compile, optax_ext": compile_uncached,
    }
    passes = {
        "forward, optax_ext": lambda: forward(model.params, images),
        "forward, ONNX Runtime": lambda: session.run(None, feed),
    }
    print(f"batch {len(images)}, largest difference {error:.1e}")
    for name, ms in (measure_median_ms(setup, 5) | measure_median_ms(passes, rounds)).items():
        print(f"{name:<24}{ms:8.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    images = np.random.default_rng(0).standard_normal((args.batch, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as directory:
        path = export_module(make_resnet18(), images, Path(directory, "resnet18.onnx"))
        compare_runtimes(path, images, args.rounds)


if __name__ == "__main__":
    main()
