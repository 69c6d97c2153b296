"""Times a training step of MiniLM: its ONNX file in `optax_ext.onnx`, and the model in PyTorch.

From the repository root: python -m benchmarks.onnx_minilm [--batch 32] [--length 64] [--rounds 10]
It downloads both models, and needs `huggingface_hub`, `torch` and `transformers`.
"""

import argparse
import os
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel

import optax_ext as ox
from benchmarks.timing import time_interleaved
from optax_ext.onnx import load

LEARNING_RATE = 1e-5
# One training step, which returns the loss before it.
Step = Callable[[], float]


def make_jax_step(
    path: str,
    tx: optax.GradientTransformation,
    dtype: jax.typing.DTypeLike,
    inputs: list[np.ndarray],
    target: np.ndarray,
) -> Step:
    model = load(path)
    params = {name: weights.astype(dtype) for name, weights in model.params.items()}
    state, update = tx.init(params), ox.make_step(tx)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(params: dict[str, jax.Array], inputs: list[np.ndarray]) -> jax.Array:
        return jnp.square(model.apply(params, *inputs)[0].mean(1) - target).mean()

    def take_step() -> float:
        nonlocal params, state
        value, grads = compute_loss(params, inputs)
        params, state = jax.block_until_ready(update(params, state, grads))
        return float(value)

    return take_step


def make_pytorch_step(inputs: list[np.ndarray], target: np.ndarray) -> Step:
    torch.set_num_threads(os.cpu_count() or 1)
    # In inference mode, since the ONNX file has no dropout either.
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    tensors = [torch.tensor(array) for array in inputs]

    def take_step() -> float:
        loss = (model(*tensors)[0].mean(1) - torch.tensor(target)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return take_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 30_000, (args.batch, args.length))
    mask = np.arange(args.length) < rng.integers(args.length // 2, args.length + 1, (args.batch, 1))
    data = [ids, mask.astype(np.int64), np.zeros_like(ids)], rng.random((args.batch, 384), "f")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    packed_adamw = ox.adamw(LEARNING_RATE, moments="8bit", weights="stochastic")
    builders: dict[str, Callable[[], Step]] = {
        "optax_ext, 4 bytes": lambda: make_jax_step(path, packed_adamw, jnp.bfloat16, *data),
        "optax_ext, float32": lambda: make_jax_step(
            path, ox.adamw(LEARNING_RATE), jnp.float32, *data
        ),
        "PyTorch, float32": lambda: make_pytorch_step(*data),
    }
    steps, notes = {}, {}
    for name, build in builders.items():
        jax.clear_caches()
        start = time.perf_counter()
        steps[name] = build()
        loss = steps[name]()
        notes[name] = f"load, compile and first step {time.perf_counter() - start:4.1f} s"
        notes[name] += f", first loss {loss:.5f}"
    times = time_interleaved(steps, args.rounds)
    print(f"batch {args.batch}, length {args.length}")
    for name, ms in times.items():
        ratio = np.median(times["PyTorch, float32"] / ms)
        print(f"{name:<20}{np.median(ms):7.0f} ms  {ratio:.2f}x PyTorch's speed  {notes[name]}")


if __name__ == "__main__":
    main()
