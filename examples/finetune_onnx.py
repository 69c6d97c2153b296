"""Fine-tunes an ONNX digit classifier in JAX, and scores the saved file in ONNX Runtime.

    pip install onnx onnxruntime scikit-learn
    python -m examples.finetune_onnx [--out DIRECTORY]

The data is the 1,797 handwritten digits that ship with scikit-learn. So that nothing is
downloaded, the classifier to start from is made here, from the first 50 of them.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime
import optax
from sklearn.datasets import load_digits

import optax_ext as ox
from optax_ext.onnx import load

CLASSIFIER = """
<ir_version: 8, opset_import: ["": 18]>
classifier (float[batch, 1, 8, 8] images) => (float[batch, 10] scores) {
    edges = Conv<pads=[1, 1, 1, 1]>(images, conv_weight, conv_bias)
    active = Relu(edges)
    pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(active)
    features = Flatten(pooled)
    scores = Gemm(features, head_weight, head_bias)
}
"""
SHAPES = {
    "conv_weight": (32, 1, 3, 3),
    "conv_bias": (32,),
    "head_weight": (512, 10),
    "head_bias": (10,),
}


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def split_digits() -> tuple[Digits, Digits, Digits]:
    """Returns disjoint sets to pretrain on, to fine-tune on and to test on."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    pretraining, tuning, test = (
        Digits(images[part], digits.target[part])
        for part in (slice(50), slice(50, 1400), slice(1400, None))
    )
    return pretraining, tuning, test


def make_untrained_classifier() -> onnx.ModelProto:
    proto, rng = onnx.parser.parse_model(CLASSIFIER), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = 0.1 * rng.standard_normal(shape, np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return proto


def finetune(source: Path | onnx.ModelProto, target: Path, data: Digits, steps: int) -> None:
    """Trains the classifier in `source` on `data`, and saves it as `target`."""
    model = load(source)
    tx = ox.adamw(optax.cosine_decay_schedule(1e-2, steps))

    def compute_loss(params: dict[str, jax.Array], batch: Digits) -> jax.Array:
        (scores,) = model.apply(params, batch.images)
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch.labels).mean()

    compute_gradient, step = jax.jit(jax.grad(compute_loss)), ox.make_step(tx)
    params, state = model.params, tx.init(model.params)
    for rows in np.random.default_rng(0).integers(len(data.labels), size=(steps, 64)):
        grads = compute_gradient(params, Digits(data.images[rows], data.labels[rows]))
        params, state = step(params, state, grads)
    model.save(params, target)


def measure_runtime_accuracy(path: Path, data: Digits) -> float:
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"images": data.images})
    return float(np.mean(scores.argmax(axis=1) == data.labels))


def run_example(output_directory: Path) -> tuple[float, float]:
    """Saves both models, and returns the test accuracy before and after fine-tuning."""
    pretraining, tuning, test = split_digits()
    before, after = output_directory / "digits.onnx", output_directory / "digits-finetuned.onnx"
    finetune(make_untrained_classifier(), before, pretraining, steps=100)
    finetune(before, after, tuning, steps=500)
    return measure_runtime_accuracy(before, test), measure_runtime_accuracy(after, test)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="output directory for the two models")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = out or Path(temporary_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        before, after = run_example(output_directory)
    print(f"Test accuracy in ONNX Runtime: {before:.1%} before fine-tuning, {after:.1%} after")


if __name__ == "__main__":
    main()
