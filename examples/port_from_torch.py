"""Starts a training run in PyTorch, moves it to Flax, and continues it in both.

python -m examples.port_from_torch
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import torch

import optax_ext as ox
from optax_ext import dialects

Batch = tuple[np.ndarray, np.ndarray]
IMAGE_SHAPE = (8, 8, 3)
CHANNELS, HIDDEN, CLASSES = 8, 16, 3

NAMES: dict[str, str | tuple[str, Literal["kernel"]]] = {
    "conv.weight": ("conv/kernel", "kernel"),
    "conv.bias": "conv/bias",
    "hidden.weight": ("hidden/kernel", "kernel"),
    "hidden.bias": "hidden/bias",
    "head.weight": ("head/kernel", "kernel"),
    "head.bias": "head/bias",
}
"""Each PyTorch parameter's leaf in Flax, which keeps a kernel's axes in another order."""


class TorchNetwork(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(IMAGE_SHAPE[-1], CHANNELS, 3, padding="same")
        self.hidden = torch.nn.Linear(CHANNELS, HIDDEN)
        self.head = torch.nn.Linear(HIDDEN, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.conv(images.permute(0, 3, 1, 2)).tanh().mean((2, 3))
        return self.head(self.hidden(features).tanh())


class FlaxNetwork(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        features = nn.tanh(nn.Conv(CHANNELS, (3, 3), name="conv")(images)).mean((1, 2))
        return nn.Dense(CLASSES, name="head")(nn.tanh(nn.Dense(HIDDEN, name="hidden")(features)))


class Comparison(NamedTuple):
    """The losses of one run, and the final difference between its two continuations."""

    before: np.ndarray
    in_torch: np.ndarray
    in_flax: np.ndarray
    in_flax_without_moments: np.ndarray
    largest_weight_difference: float


def make_batches(count: int, size: int = 32, seed: int = 0) -> list[Batch]:
    """Noisy images, each with a small offset in the channel whose index is its label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=(count, size))
    offsets = 0.25 * np.eye(CLASSES)[labels][:, :, None, None, :]
    images = (rng.normal(size=(count, size, *IMAGE_SHAPE)) + offsets).astype(np.float32)
    return list(zip(images, labels, strict=True))


def train_in_torch(
    model: TorchNetwork, optimizer: torch.optim.Optimizer, batches: Sequence[Batch]
) -> np.ndarray:
    losses = []
    for images, labels in batches:
        optimizer.zero_grad()
        logits = model(torch.from_numpy(images))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def convert_to_flax(
    model: TorchNetwork, optimizer: torch.optim.AdamW
) -> tuple[optax.Params, optax.GradientTransformation, optax.OptState]:
    """Returns the run as Flax parameters, an Optax optimizer and its state."""
    image = np.zeros((1, *IMAGE_SHAPE), np.float32)
    shapes = jax.eval_shape(FlaxNetwork().init, jax.random.key(0), image)["params"]
    params = dialects.read_weights(dict(model.named_parameters()), shapes, NAMES)
    tx = dialects.torch.AdamW(**optimizer.param_groups[0])
    moments = dialects.torch.read_moments(optimizer.state_dict(), params, NAMES)
    return params, tx, ox.set_moments(tx.init(params), moments)


def train_in_flax(
    params: optax.Params,
    tx: optax.GradientTransformation,
    state: optax.OptState,
    batches: Sequence[Batch],
) -> tuple[optax.Params, np.ndarray]:
    def compute_loss(params: optax.Params, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = FlaxNetwork().apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def apply_step(
        params: optax.Params, state: optax.OptState, batch: Batch
    ) -> tuple[optax.Params, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(params, *batch)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    losses = []
    # An accelerator would otherwise multiply in less than PyTorch's float32 on the CPU.
    with jax.default_matmul_precision("highest"):
        for batch in batches:
            params, state, loss = apply_step(params, state, batch)
            losses.append(loss)
    return params, np.array(losses)


def compare_runs(steps: int = 50, seed: int = 0) -> Comparison:
    """Takes `steps` steps in PyTorch, then as many again on each side."""
    torch.manual_seed(seed)
    model, batches = TorchNetwork(), make_batches(2 * steps, seed=seed)
    optimizer = torch.optim.AdamW(model.named_parameters(), 1e-2, (0.9, 0.95), amsgrad=True)
    before = train_in_torch(model, optimizer, batches[:steps])

    params, tx, state = convert_to_flax(model, optimizer)
    in_torch = train_in_torch(model, optimizer, batches[steps:])
    trained, in_flax = train_in_flax(params, tx, state, batches[steps:])
    _, without_moments = train_in_flax(params, tx, tx.init(params), batches[steps:])

    expected = dialects.read_weights(dict(model.named_parameters()), params, NAMES)
    differences = jax.tree.map(lambda a, b: float(np.abs(a - b).max()), trained, expected)
    return Comparison(before, in_torch, in_flax, without_moments, max(jax.tree.leaves(differences)))


def main() -> None:
    run = compare_runs()
    steps = len(run.before)
    print(f"PyTorch, steps 1 to {steps}: loss {run.before[0]:.4f} to {run.before[-1]:.4f}\n")
    print("step   PyTorch      Flax  Flax without the moments")
    for index in (0, 1, *range(9, steps, 10)):
        losses = f"{run.in_torch[index]:9.6f} {run.in_flax[index]:9.6f}"
        print(f"{steps + index + 1:4} {losses} {run.in_flax_without_moments[index]:9.6f}")
    difference = np.abs(run.in_flax - run.in_torch).max()
    difference_without = np.abs(run.in_flax_without_moments - run.in_torch).max()
    print(
        f"\nLargest difference in loss: {difference:.1e},"
        f" or {difference_without:.1e} without the moments"
    )
    print(f"Largest difference in a final weight: {run.largest_weight_difference:.1e}")


if __name__ == "__main__":
    main()
