"""The SmolLM2 example, on a tiny random checkpoint."""

import dataclasses
import json
import shutil
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import expit, softmax

from examples import finetune_smollm2, smollm2

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100,
    "tie_word_embeddings": True,
}
LAYER_SHAPES = {
    "input_layernorm": (16,),
    "self_attn.q_proj": (16, 16),
    "self_attn.k_proj": (8, 16),
    "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "post_attention_layernorm": (16,),
    "mlp.gate_proj": (24, 16),
    "mlp.up_proj": (24, 16),
    "mlp.down_proj": (16, 24),
}


@pytest.fixture
def model_directory(tmp_path):
    shapes = {"embed_tokens": (26, 16), "norm": (16,)}
    shapes |= {f"layers.{i}.{name}": x for i in range(2) for name, x in LAYER_SHAPES.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    vocabulary = {letter: index for index, letter in enumerate(string.ascii_lowercase)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text.txt").write_text(string.ascii_lowercase * 8)
    return tmp_path


def compute_reference_logits(tensors, tokens):
    """Llama in float64, with one head at a time and rotations as complex products."""

    def get_weight(name):
        return tensors[f"model.{name}.weight"].astype(np.float64)

    def normalize_rows(x, name):
        return x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-2) * get_weight(name)

    def rotate_head(x):
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(len(x)), [1, 0.1]))

    x = get_weight("embed_tokens")[tokens]
    for layer in ("layers.0", "layers.1"):
        hidden = normalize_rows(x, f"{layer}.input_layernorm")
        queries, keys, values = (
            get_weight(f"{layer}.self_attn.{name}_proj").reshape(-1, 4, 16) @ hidden.T
            for name in "qkv"
        )
        heads = []
        for index, query in enumerate(queries):
            scores = (rotate_head(query.T) @ rotate_head(keys[index // 2].T).conj().T).real / 2
            heads.append(
                softmax(np.where(np.tri(len(x)), scores, -np.inf), 1) @ values[index // 2].T
            )
        x = x + np.hstack(heads) @ get_weight(f"{layer}.self_attn.o_proj").T
        hidden = normalize_rows(x, f"{layer}.post_attention_layernorm")
        gate, up = (hidden @ get_weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate * expit(gate) * up) @ get_weight(f"{layer}.mlp.down_proj").T
    return normalize_rows(x, "norm") @ get_weight("embed_tokens").T


def test_logits_match_float64_reference(model_directory):
    tokens = np.array([3, 1, 4, 1, 5, 9, 25])
    model = smollm2.load_model(model_directory, compute_dtype=jnp.float32)
    actual = jax.jit(lambda model: model(tokens[None]))(model)[0]
    expected = compute_reference_logits(load_file(model_directory / "model.safetensors"), tokens)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_export_reproduces_the_checkpoint(model_directory):
    output_directory = model_directory / "exported"
    smollm2.export_model(smollm2.load_model(model_directory), model_directory, output_directory)
    actual, expected = (
        {name: (x.dtype, x.shape, x.tobytes()) for name, x in load_file(path).items()}
        for path in (output_directory / "model.safetensors", model_directory / "model.safetensors")
    )
    assert actual == expected
    assert json.loads((output_directory / "config.json").read_text()) == CONFIG


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_scaling": {"factor": 8}}, "rope_scaling="),
        ({"num_hidden_layers": 1}, r"Unexpected tensors: \['model.layers.1"),
    ],
)
def test_unsupported_checkpoint_raises(model_directory, fields, message):
    (model_directory / "config.json").write_text(json.dumps(CONFIG | fields))
    with pytest.raises(ValueError, match=message):
        smollm2.load_model(model_directory)


def test_finetuning_reduces_the_loss_and_resumes_exactly(model_directory, monkeypatch):
    settings = finetune_smollm2.Settings(str(model_directory), 10, 2, 8, learning_rate=1e-2)
    save_checkpoint = finetune_smollm2.save_checkpoint

    def save_and_copy_checkpoint(manager, step_count, *trees):
        save_checkpoint(manager, step_count, *trees)
        if step_count == 5 and not (model_directory / "resumed").exists():
            shutil.copytree(model_directory / "complete", model_directory / "resumed")

    def run_example(directory_name, settings=settings):
        return finetune_smollm2.finetune_model(
            "optax_ext",
            settings,
            model_directory / directory_name,
            model_directory / "text.txt",
            checkpoint_interval=5,
        )

    monkeypatch.setattr(finetune_smollm2, "save_checkpoint", save_and_copy_checkpoint)
    result = run_example("complete")
    assert result.final_loss < result.initial_loss - 0.5
    assert result.bytes_per_parameter == pytest.approx(5, abs=0.1)

    # A resume that restarted from the source's weights would now produce another model.
    tensors = load_file(model_directory / "model.safetensors")
    save_file({name: -x for name, x in tensors.items()}, model_directory / "model.safetensors")
    run_example("resumed")
    complete, resumed = (
        (model_directory / name / "model/model.safetensors").read_bytes()
        for name in ("complete", "resumed")
    )
    assert resumed == complete

    with pytest.raises(ValueError, match="has steps=10, but this run has 20"):
        run_example("resumed", dataclasses.replace(settings, steps=20))
    with pytest.raises(ValueError, match="has 208 tokens, but sequence_length=20 requires 210"):
        run_example("short", dataclasses.replace(settings, sequence_length=20))
