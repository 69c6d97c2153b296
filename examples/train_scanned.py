"""Trains a scanned Flax transformer, updating each layer during the backward pass.

    python -m examples.train_scanned
    python -m examples.train_scanned --compare --width 1920 --depth 24 --batch 1 --steps 3

The second command trains a billion parameters for a few steps, once with `make_train_step` and
once with the ordinary step, and reports the peak memory of each process.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import sys
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

import optax_ext as ox
from examples.language_model import Block, load_text, next_token_loss, sample_batches

HEAD_WIDTH = 32


class Layer(nn.Module):
    """A block with the signature that `nn.scan` requires."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        return Block(x.shape[-1] // HEAD_WIDTH, self.dtype)(x), None


class ScannedTransformer(nn.Module):
    """An ordinary `nn.scan` over `nn.remat`: the model is independent of the optimizer."""

    width: int
    depth: int
    context: int
    dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = jnp.arange(tokens.shape[-1])[None]
        x = nn.Embed(256, self.width, dtype=self.dtype, name="tokens")(tokens)
        x += nn.Embed(self.context, self.width, dtype=self.dtype, name="positions")(positions)
        layers = nn.scan(
            nn.remat(Layer),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.depth,
        )
        x, _ = layers(self.dtype, name="layers")(x)
        x = nn.LayerNorm(dtype=self.dtype, name="final_norm")(x)
        return nn.Dense(256, dtype=self.dtype, name="head")(x)

    @nn.nowrap
    def loss(self, params: optax.Params, windows: jax.Array) -> jax.Array:
        return next_token_loss(self.apply({"params": params}, windows[:, :-1]), windows)

    @nn.nowrap
    def init_bfloat16_params(self) -> optax.Params:
        """Samples the weights by layer, so that no float32 stack sets the peak memory."""
        one_layer_model, tokens = self.clone(depth=1), jnp.zeros((1, 1), jnp.int32)

        @jax.jit
        def sample_params(seed: int) -> optax.Params:
            params = one_layer_model.init(jax.random.key(seed), tokens)["params"]
            return optax.tree.cast(params, jnp.bfloat16)

        layers = [sample_params(seed)["layers"] for seed in range(self.depth)]
        return sample_params(0) | {"layers": jax.tree.map(lambda *xs: jnp.concatenate(xs), *layers)}


def make_ordinary_step(loss: Callable, tx: optax.GradientTransformation) -> Callable:
    """The step that `ox.make_train_step(loss, tx)` replaces."""

    @jax.jit(donate_argnums=(0, 1))
    def apply_step(params, state, *args):
        value, gradients = jax.value_and_grad(loss)(params, *args)
        updates, state = tx.update(gradients, state, params)
        return ox.apply_updates(params, updates), state, value

    return apply_step


STEPS = {"make_train_step": ox.make_train_step, "ordinary step": make_ordinary_step}


def train_model(name: str, options: argparse.Namespace) -> str:
    """Trains with the step called `name`, and returns a line about the result."""
    from tqdm import tqdm  # The benchmarks import the model, and need no progress bar.

    model = ScannedTransformer(options.width, options.depth, options.context)
    params = model.init_bfloat16_params()
    warmup = optax.linear_schedule(0.003 / options.width, 0.3 / options.width, 100)
    tx = ox.adamw(warmup, moments="8bit", weights="stochastic")
    state = tx.init(params)
    step = STEPS[name](model.loss, tx)

    batches = sample_batches(load_text()[0], options.batch, options.context, seed=0)
    with tqdm(range(options.steps), desc=name, unit="step") as progress:
        for _ in progress:
            params, state, loss = step(params, state, next(batches))
            progress.set_postfix(loss=f"{loss:.3f}")

    count = optax.tree.size(params)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{name:<16} {count:,} parameters, loss {loss:.4f},"
        f" peak memory of the process {peak / 2**30:.2f} GiB"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, default in {"width": 64, "depth": 4, "context": 32, "batch": 8, "steps": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--compare", action="store_true", help="run the ordinary step too")
    options = parser.parse_args(arguments)
    if options.width % HEAD_WIDTH or min(options.steps, options.depth, options.width) < 1:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_WIDTH}")

    if not options.compare:
        print(train_model("make_train_step", options))
        return
    for name in STEPS:  # Peak memory is recorded per process, so each step runs in a new one.
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            print(process.submit(train_model, name, options).result(), flush=True)


if __name__ == "__main__":
    main()
