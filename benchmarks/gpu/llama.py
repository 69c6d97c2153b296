"""A Llama-style model in plain JAX, with scanned and rematerialized layers."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

HEAD_SIZE = 128
LAYER_AXES = {"embedding": (), "layers": 0, "norm": (), "head": ()}
# None assigns a leaf to the AdamW part of Muon.
MUON_LAYER_AXES = {"embedding": None, "layers": 0, "norm": None, "head": None}


class ModelConfig(NamedTuple):
    depth: int
    width: int
    hidden_size: int
    head_count: int
    key_head_count: int
    vocabulary_size: int


LLAMA_2_7B = ModelConfig(32, 4096, 11008, 32, 32, 32000)
LLAMA_3_8B = ModelConfig(32, 4096, 14336, 32, 8, 128256)
QWEN_3_14B = ModelConfig(40, 5120, 17408, 40, 8, 151936)
MISTRAL_SMALL_24B = ModelConfig(40, 5120, 32768, 32, 8, 131072)
QWEN_3_32B = ModelConfig(64, 5120, 25600, 64, 8, 151936)


def create_abstract_params(config: ModelConfig) -> optax.Params:
    """Returns bfloat16 `ShapeDtypeStruct`s, with the layers stacked along axis 0."""
    width, hidden_size = config.width, config.hidden_size
    query_size, key_size = config.head_count * HEAD_SIZE, config.key_head_count * HEAD_SIZE
    layer = {"query": (width, query_size), "out": (query_size, width), "down": (hidden_size, width)}
    layer |= dict.fromkeys(("key", "value"), (width, key_size))
    layer |= dict.fromkeys(("gate", "up"), (width, hidden_size))
    layer |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
    create_leaf = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    return {
        "embedding": create_leaf((config.vocabulary_size, width)),
        "layers": {name: create_leaf((config.depth, *shape)) for name, shape in layer.items()},
        "norm": create_leaf((width,)),
        "head": create_leaf((width, config.vocabulary_size)),
    }


def apply_rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    x32 = x.astype(jnp.float32)
    return (x32 * jax.lax.rsqrt(jnp.mean(x32**2, -1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def apply_rotary_embedding(x: jax.Array) -> jax.Array:
    """The axes of `x` are batch, position, head and feature."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = 10_000.0 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def apply_layer(
    attention: str | None, x: jax.Array, weights: optax.Params
) -> tuple[jax.Array, None]:
    normalized = apply_rms_norm(x, weights["attention_norm"])
    query, key, value = (
        (normalized @ weights[name]).reshape(*x.shape[:2], -1, HEAD_SIZE)
        for name in ("query", "key", "value")
    )
    query, key = apply_rotary_embedding(query), apply_rotary_embedding(key)
    attended = jax.nn.dot_product_attention(
        query, key, value, is_causal=True, implementation=attention
    )
    x += attended.reshape(*x.shape[:2], -1) @ weights["out"]
    normalized = apply_rms_norm(x, weights["mlp_norm"])
    hidden = jax.nn.silu(normalized @ weights["gate"]) * (normalized @ weights["up"])
    return x + hidden @ weights["down"], None


def compute_loss(
    params: optax.Params, windows: jax.Array, attention: str | None = None
) -> jax.Array:
    """Returns the next-token cross-entropy on `windows` of shape (batch, length + 1).

    `attention` is the `implementation` of `jax.nn.dot_product_attention`.
    """
    layer = jax.checkpoint(functools.partial(apply_layer, attention))
    x, _ = jax.lax.scan(layer, params["embedding"][windows[:, :-1]], params["layers"])
    logits = (apply_rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
