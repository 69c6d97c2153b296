"""Fine-tunes the published MiniLM sentence encoder, an ONNX file, in 4 bytes a parameter.

    pip install onnx onnxruntime huggingface_hub "tokenizers>=1"
    python -m examples.finetune_minilm [--out FILE] [--steps 100]

The encoder mostly ignores who does what to whom. It finds "The dog chased the cat" closer to "The
dog was chased by the cat" than to "The cat was chased by the dog". This teaches it the difference,
from sentences made of the word lists below, and ONNX Runtime scores the saved file on sentences
whose nouns and verbs it did not train on. Only the model, 90 MB, is downloaded.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax

import optax_ext as ox
from optax_ext.onnx import load

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SEQUENCE_LENGTH, BATCH_SIZE = 12, 16

NOUNS = [
    "dog",
    "cat",
    "horse",
    "fox",
    "wolf",
    "bear",
    "rabbit",
    "mouse",
    "lion",
    "tiger",
    "farmer",
    "doctor",
    "teacher",
    "student",
    "lawyer",
    "judge",
    "nurse",
    "pilot",
    "driver",
    "singer",
    "dancer",
    "painter",
    "soldier",
    "sailor",
    "king",
    "queen",
    "child",
    "baby",
    "boy",
    "girl",
    "chef",
    "waiter",
    "guard",
    "thief",
    "priest",
    "writer",
    "actor",
    "coach",
    "player",
    "clerk",
    "goat",
    "monkey",
    "sheep",
    "eagle",
    "captain",
    "artist",
    "mayor",
    "hunter",
]
VERBS = [
    "chased",
    "followed",
    "watched",
    "helped",
    "pushed",
    "pulled",
    "called",
    "visited",
    "thanked",
    "blamed",
    "warned",
    "greeted",
    "kicked",
    "carried",
    "praised",
    "attacked",
    "ignored",
    "invited",
    "rescued",
    "surprised",
    "hugged",
    "stopped",
    "trusted",
    "admired",
]

# Turns sentences into the model's inputs: token ids, attention mask and token types.
Tokenize = Callable[[Sequence[str]], list[np.ndarray]]


def make_sentences(count: int, *, held_out: bool, seed: int) -> list[str]:
    """For each of `count` events: a sentence, its paraphrase, and one with the roles swapped."""
    nouns, verbs = (
        [word for i, word in enumerate(words) if (i % 4 == 0) == held_out]
        for words in (NOUNS, VERBS)
    )
    rng, sentences = np.random.default_rng(seed), []
    for _ in range(count):
        (a, b), verb = rng.choice(nouns, 2, replace=False), rng.choice(verbs)
        sentences += [
            f"The {a} {verb} the {b}.",
            f"The {b} was {verb} by the {a}.",
            f"The {a} was {verb} by the {b}.",
        ]
    return sentences


def compute_similarities(tokens: jax.Array, mask: np.ndarray) -> jax.Array:
    """The cosine of each sentence with its paraphrase, and with the swapped one."""
    pooled = (tokens * mask[..., None]).sum(1)
    units = (pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)).reshape(
        -1, 3, pooled.shape[1]
    )
    return (units[:, :1] * units[:, 1:]).sum(2)


def finetune_encoder(
    source: Path, target: Path, tokenize_sentences: Tokenize, steps: int, learning_rate: float
) -> None:
    model = load(source)
    params = {name: weights.astype(jnp.bfloat16) for name, weights in model.params.items()}
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 10, steps)
    tx = ox.adamw(schedule, moments="8bit", weights="stochastic")

    def compute_loss(params: dict[str, jax.Array], inputs: list[np.ndarray]) -> jax.Array:
        (tokens,) = model.apply(params, *inputs)
        return -jax.nn.log_softmax(20 * compute_similarities(tokens, inputs[1]))[:, 0].mean()

    compute_gradient, step, state = (
        jax.jit(jax.grad(compute_loss)),
        ox.make_step(tx),
        tx.init(params),
    )
    size = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    count = sum(weights.size for weights in params.values())
    print(f"Training {count:,} parameters in {size / count:.2f} bytes each")
    for seed in range(steps):
        inputs = tokenize_sentences(make_sentences(BATCH_SIZE, held_out=False, seed=seed))
        params, state = step(params, state, compute_gradient(params, inputs))
    model.save(params, target)


def measure_runtime_accuracy(path: Path, tokenize_sentences: Tokenize) -> float:
    """Returns the fraction of held-out sentences that are closer to their paraphrase."""
    inputs = tokenize_sentences(make_sentences(300, held_out=True, seed=0))
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    (tokens,) = session.run(None, dict(zip(names, inputs, strict=True)))
    paraphrase, swapped = compute_similarities(tokens, inputs[1]).T
    return float(np.mean(paraphrase > swapped))


def download_model() -> tuple[Path, Tokenize]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer

    specification = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    specification.padding = Padding(length=SEQUENCE_LENGTH)
    tokenizer = specification.compile()

    def tokenize_sentences(sentences: Sequence[str]) -> list[np.ndarray]:
        rows = [(e.ids, e.attention_mask, e.type_ids) for e in tokenizer.encode_batch(sentences)]
        return list(np.array(rows, np.int64).swapaxes(0, 1))

    return Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), tokenize_sentences


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="output path of the fine-tuned model")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    source, tokenize_sentences = download_model()
    with tempfile.TemporaryDirectory() as temporary_directory:
        target = args.out or Path(temporary_directory, "minilm.onnx")
        finetune_encoder(source, target, tokenize_sentences, args.steps, learning_rate=1e-4)
        before, after = (
            measure_runtime_accuracy(path, tokenize_sentences) for path in (source, target)
        )
    print(f"Held-out accuracy in ONNX Runtime: {before:.1%} before fine-tuning, {after:.1%} after")


if __name__ == "__main__":
    main()
