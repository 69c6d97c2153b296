"""SmolLM2, a Llama decoder, as a scanned Flax NNX model that reads and writes safetensors.

The weights keep Hugging Face's (outputs, inputs) layout. Those of the layers are stacked along a
new leading axis, so that `make_train_step` can update one layer at a time.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

WEIGHTS_FILE = "model.safetensors"
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
# The name in the checkpoint of each attribute of `DecoderLayer`, and of `SmolLM2`.
LAYER_TENSORS = {
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
}
MODEL_TENSORS = {"embedding": "model.embed_tokens.weight", "final_norm": "model.norm.weight"}


class Config(NamedTuple):
    layer_count: int
    head_size: int
    norm_epsilon: float
    rope_theta: float
    compute_dtype: DTypeLike


def apply_linear(x: jax.Array, weight: nnx.Param) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight[...].astype(x.dtype))


def apply_rms_norm(x: jax.Array, scale: nnx.Param, epsilon: float) -> jax.Array:
    upcast = x.astype(jnp.float32)
    normalized = upcast * jax.lax.rsqrt(jnp.mean(upcast**2, -1, keepdims=True) + epsilon)
    return (normalized * scale[...]).astype(x.dtype)


def apply_rotary_embedding(x: jax.Array, theta: float) -> jax.Array:
    """Rotates the feature pairs (i, i + head_size / 2) of (batch, position, head, feature)."""
    _, length, _, head_size = x.shape
    frequencies = theta ** (-np.arange(0, head_size, 2) / head_size)
    angles = np.arange(length)[:, None, None] * frequencies
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class DecoderLayer(nnx.Module):
    """Grouped-query attention and a gated MLP, each on a normalized residual branch."""

    def __init__(self, weights: dict[str, jax.Array]) -> None:
        for attribute, weight in weights.items():
            setattr(self, attribute, nnx.Param(weight))

    def __call__(self, x: jax.Array, config: Config) -> jax.Array:
        hidden = apply_rms_norm(x, self.attention_norm, config.norm_epsilon)
        query, key, value = (
            apply_linear(hidden, weight).reshape(*x.shape[:2], -1, config.head_size)
            for weight in (self.query, self.key, self.value)
        )
        query, key = (apply_rotary_embedding(y, config.rope_theta) for y in (query, key))
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += apply_linear(attended.reshape(*x.shape[:2], -1), self.output)

        hidden = apply_rms_norm(x, self.mlp_norm, config.norm_epsilon)
        gated = jax.nn.silu(apply_linear(hidden, self.gate)) * apply_linear(hidden, self.up)
        return x + apply_linear(gated, self.down)


class SmolLM2(nnx.Module):
    """Maps tokens of shape (batch, position) to float32 logits. The head is the embedding."""

    def __init__(
        self, config: Config, layers: DecoderLayer, embedding: jax.Array, final_norm: jax.Array
    ) -> None:
        self.config = nnx.static(config)
        self.layers = layers
        self.embedding = nnx.Param(embedding)
        self.final_norm = nnx.Param(final_norm)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        @jax.checkpoint
        def apply_layer(x: jax.Array, layer: DecoderLayer) -> tuple[jax.Array, None]:
            return layer(x, self.config), None

        embedding = self.embedding[...].astype(self.config.compute_dtype)
        x, _ = jax.lax.scan(apply_layer, embedding[tokens], self.layers)
        x = apply_rms_norm(x, self.final_norm, self.config.norm_epsilon)
        return jnp.einsum("...i,oi->...o", x, embedding, preferred_element_type=jnp.float32)


def resolve_model_directory(model_name: str) -> Path:
    """Returns `model_name` if it is a directory, and otherwise downloads it from Hugging Face."""
    if Path(model_name).is_dir():
        return Path(model_name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_name, allow_patterns=[WEIGHTS_FILE, *METADATA_FILES]))


def read_config(directory: Path, compute_dtype: DTypeLike) -> Config:
    """Reads `config.json`, and rejects a variant of Llama that `SmolLM2` does not implement."""
    fields = json.loads((directory / "config.json").read_text())
    rope = fields.get("rope_parameters") or {}  # Transformers 5 writes this field.
    for name, actual, expected in [
        ("model_type", fields.get("model_type"), "llama"),
        ("hidden_act", fields.get("hidden_act", "silu"), "silu"),
        ("tie_word_embeddings", fields.get("tie_word_embeddings", False), True),
        ("rope_scaling", fields.get("rope_scaling"), None),
        ("rope_type", rope.get("rope_type", "default"), "default"),
    ]:
        if actual != expected:
            raise ValueError(
                f"{directory / 'config.json'} has {name}={actual!r}, but only {expected!r} is "
                "implemented. Use a SmolLM2 checkpoint."
            )
    return Config(
        layer_count=fields["num_hidden_layers"],
        head_size=fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"],
        norm_epsilon=fields["rms_norm_eps"],
        rope_theta=rope.get("rope_theta") or fields["rope_theta"],
        compute_dtype=compute_dtype,
    )


def load_model(
    directory: Path, dtype: DTypeLike = jnp.bfloat16, compute_dtype: DTypeLike | None = None
) -> SmolLM2:
    """Loads the checkpoint in `directory`, with weights in `dtype`.

    By default the activations are float32 on a CPU, and bfloat16 on an accelerator.
    """
    if compute_dtype is None:
        compute_dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    config = read_config(directory, compute_dtype)
    layer_names = {
        attribute: [pattern.format(index) for index in range(config.layer_count)]
        for attribute, pattern in LAYER_TENSORS.items()
    }
    with safetensors.safe_open(directory / WEIGHTS_FILE, framework="numpy") as file:
        expected, actual = set(MODEL_TENSORS.values()).union(*layer_names.values()), {*file.keys()}
        if actual != expected:
            raise ValueError(
                f"{directory / WEIGHTS_FILE} is not a SmolLM2 checkpoint. Missing tensors: "
                f"{sorted(expected - actual)}. Unexpected tensors: {sorted(actual - expected)}."
            )
        stacks = {
            attribute: jnp.array(np.stack([file.get_tensor(name) for name in names]), dtype)
            for attribute, names in layer_names.items()
        }
        weights = {
            attribute: jnp.array(file.get_tensor(name), dtype)
            for attribute, name in MODEL_TENSORS.items()
        }
    return SmolLM2(config, DecoderLayer(stacks), **weights)


def export_model(model: SmolLM2, source_directory: Path, output_directory: Path) -> None:
    """Writes `model` in bfloat16, with the tensor names and metadata of `source_directory`."""

    def read_weight(module: nnx.Module, attribute: str) -> np.ndarray:
        return np.ascontiguousarray(getattr(module, attribute)[...], jnp.bfloat16)

    tensors = {name: read_weight(model, attribute) for attribute, name in MODEL_TENSORS.items()}
    for attribute, pattern in LAYER_TENSORS.items():
        for index, weight in enumerate(read_weight(model.layers, attribute)):
            tensors[pattern.format(index)] = weight
    output_directory.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, output_directory / WEIGHTS_FILE, {"format": "pt"})
    for name in METADATA_FILES:
        if (source_directory / name).exists():
            shutil.copyfile(source_directory / name, output_directory / name)
