"""distilgpt2 (Hugging Face, Apache 2.0), all 82M weights fine-tuned on Python source."""

from functools import partial

import jax
import numpy as np
import optax

from benchmarks.quality import settings
from benchmarks.quality.task import Problem, Task
from examples import language_model

REPOSITORY = "distilbert/distilgpt2"
DEPTH = 6
HEADS = 12
NORM_EPSILON = 1e-5

STEPS = 80
RATE = optax.constant_schedule(2e-5)
WEIGHT_DECAY = 0.01
BATCH_SIZE = 2
CONTEXT = 32
VALIDATION_WINDOWS = 48

Weights = dict[str, jax.Array]


def load_weights() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {
        name.removeprefix("transformer."): tensor
        for name, tensor in tensors.items()
        if not name.endswith(".attn.bias")  # The causal mask, stored as if it were a weight.
    }


def compute_logits(weights: Weights, tokens: jax.Array) -> jax.Array:
    """GPT-2's forward pass, without dropout."""

    def apply_dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def apply_layer_norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=NORM_EPSILON, algorithm="stable")
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{index}" for index in range(DEPTH)):
        projected = apply_dense(f"{block}.attn.c_attn", apply_layer_norm(f"{block}.ln_1", x))
        x += apply_dense(f"{block}.attn.c_proj", language_model.causal_attention(projected, HEADS))
        hidden = apply_dense(f"{block}.mlp.c_fc", apply_layer_norm(f"{block}.ln_2", x))
        x += apply_dense(f"{block}.mlp.c_proj", jax.nn.gelu(hidden))
    return apply_layer_norm("ln_f", x) @ weights["wte.weight"].T


def compute_loss(weights: Weights, windows: jax.Array) -> jax.Array:
    return language_model.next_token_loss(compute_logits(weights, windows[:, :-1]), windows)


def load_problem() -> Problem:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    training, validation = (
        np.array(tokenizer.encode(text.tobytes().decode(errors="replace")).ids)
        for text in language_model.load_text()
    )
    weights = load_weights()
    return Problem(
        init=lambda seed: weights,
        batches=partial(language_model.sample_batches, training, BATCH_SIZE, CONTEXT),
        loss=compute_loss,
        validation=language_model.create_validation_batch(validation, VALIDATION_WINDOWS, CONTEXT),
    )


TASK = Task(
    name="distilgpt2",
    title="distilgpt2, fine-tuned at 2e-5",
    load=load_problem,
    steps=STEPS,
    evaluations=4,
    optimizers={
        "adamw": settings.define_adamw(RATE, WEIGHT_DECAY),
        "muon": settings.define_muon(RATE, WEIGHT_DECAY),
        **settings.define_adafactors(RATE, WEIGHT_DECAY, max_change_from_adamw=0.01),
    },
    seeds=(0,),
)
