"""A small Flax transformer, and real text to train it on that needs no download.

Usage:

    model = Transformer(width=64, depth=2)
    params = init_params(model, seed=0, dtype=jnp.bfloat16)
    training, validation = load_text()
    for windows in sample_batches(training, batch_size=8, context=model.context, seed=0):
        grads = jax.grad(model.loss)(params, windows)
"""

import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

HOLD_OUT_EVERY = 10
EMBEDDINGS_AND_HEAD = ("tokens", "positions", "head")


class Block(nn.Module):
    """Causal self-attention, then a perceptron, each on a normalized residual branch."""

    heads: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        projected = nn.Dense(3 * width, use_bias=False, dtype=self.dtype, name="attention_in")(
            nn.LayerNorm(dtype=self.dtype, name="attention_norm")(x)
        )
        x += nn.Dense(width, dtype=self.dtype, name="attention_out")(
            causal_attention(projected, self.heads)
        )
        hidden = nn.Dense(4 * width, dtype=self.dtype, name="mlp_in")(
            nn.LayerNorm(dtype=self.dtype, name="mlp_norm")(x)
        )
        return x + nn.Dense(width, dtype=self.dtype, name="mlp_out")(nn.gelu(hidden))


class Transformer(nn.Module):
    """A decoder that predicts the next token. It computes in `dtype`, whatever its weights'."""

    width: int = 128
    depth: int = 2
    heads: int = 4
    context: int = 64
    vocabulary: int = 256
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = jnp.arange(tokens.shape[-1])[None]
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype, name="tokens")(tokens)
        x += nn.Embed(self.context, self.width, dtype=self.dtype, name="positions")(positions)
        for index in range(self.depth):
            x = Block(self.heads, self.dtype, name=f"block_{index}")(x)
        x = nn.LayerNorm(dtype=self.dtype, name="final_norm")(x)
        return nn.Dense(self.vocabulary, dtype=self.dtype, name="head")(x)

    @nn.nowrap
    def loss(self, params: optax.Params, windows: jax.Array) -> jax.Array:
        """Returns the loss in nats a token on `windows` of shape (batch, context + 1)."""
        return next_token_loss(self.apply({"params": params}, windows[:, :-1]), windows)


def causal_attention(projected: jax.Array, heads: int) -> jax.Array:
    """Attends over queries, keys and values that are concatenated along the last axis."""
    batch, length, _ = projected.shape
    query, key, value = jnp.split(projected.reshape(batch, length, 3 * heads, -1), 3, axis=2)
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    return attended.reshape(batch, length, -1)


def next_token_loss(logits: jax.Array, windows: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy of every token of `windows` after the first."""
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def init_params(model: Transformer, seed: int, dtype: DTypeLike = jnp.float32) -> optax.Params:
    """Returns random weights, stored in `dtype`."""
    tokens = jnp.zeros((1, model.context), jnp.int32)
    return optax.tree.cast(model.init(jax.random.key(seed), tokens)["params"], dtype)


def muon_dimension_numbers(
    params: optax.Params, adamw_modules: Collection[str] = EMBEDDINGS_AND_HEAD
) -> optax.Params:
    """Marks the hidden matrices for Muon. AdamW updates the vectors and `adamw_modules`."""

    def get_dimension_numbers(path: jax.tree_util.KeyPath, leaf: jax.Array) -> object:
        is_hidden = leaf.ndim == 2 and path[0].key not in adamw_modules
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    return jax.tree.map_with_path(get_dimension_numbers, params)


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Returns training and validation bytes from the source of Python's standard library.

    Whole modules are held out, so no validation window continues a training one.
    """
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    held_out = paths[::HOLD_OUT_EVERY]
    return _read_bytes([path for path in paths if path not in held_out]), _read_bytes(held_out)


def sample_batches(
    tokens: np.ndarray, batch_size: int, context: int, seed: int
) -> Iterator[np.ndarray]:
    """Yields batches of shape (batch_size, context + 1) indefinitely."""
    rng = np.random.default_rng(seed)
    while True:
        yield _gather_windows(tokens, rng.integers(len(tokens) - context, size=batch_size), context)


def create_validation_batch(tokens: np.ndarray, batch_size: int, context: int) -> np.ndarray:
    """Returns one batch whose windows are spread evenly over `tokens`, for validation."""
    starts = np.linspace(0, len(tokens) - context - 1, batch_size, dtype=int)
    return _gather_windows(tokens, starts, context)


def _read_bytes(paths: list[Path]) -> np.ndarray:
    return np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)


def _gather_windows(tokens: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
    return tokens[starts[:, None] + np.arange(context + 1)].astype(np.int32)
