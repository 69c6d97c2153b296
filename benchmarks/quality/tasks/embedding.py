"""An embedding table whose rows are drawn by Zipf's law, scored on its rarer half alone.

The data is synthetic: each row has a hidden vector that sets its label distribution. A rare row
gets a gradient once in hundreds of steps, and its moments must stay accurate in between.
"""

from collections.abc import Iterator

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks.quality.configs import OPTAX_BFLOAT16, OX_CONFIGS
from benchmarks.quality.task import DATA_SEED, Problem, Setting, Task, create_cosine_schedule

STEPS = 4000
BATCH_SIZE = 128
ROWS = 8192
WIDTH = 16
CLASSES = 32
HIDDEN_WIDTH = 4
LOGIT_SCALE = 3.0
VALIDATION_SAMPLES_PER_ROW = 8

MODEL = nn.Sequential([nn.Embed(ROWS, WIDTH), nn.Dense(CLASSES)])

Examples = tuple[np.ndarray, np.ndarray]


def compute_loss(params: optax.Params, examples: Examples) -> jax.Array:
    rows, labels = examples
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, rows), labels).mean()


def load_problem() -> Problem:
    data_rng = np.random.default_rng(DATA_SEED)
    hidden = data_rng.normal(size=(ROWS, HIDDEN_WIDTH))
    true_logits = LOGIT_SCALE * hidden @ data_rng.normal(size=(HIDDEN_WIDTH, CLASSES))
    cumulative_weights = np.cumsum(1 / np.arange(1, ROWS + 1))

    def sample_labels(rows: np.ndarray, rng: np.random.Generator) -> Examples:
        return rows, np.argmax(true_logits[rows] + rng.gumbel(size=(len(rows), CLASSES)), axis=-1)

    def generate_batches(seed: int) -> Iterator[Examples]:
        rng = np.random.default_rng(seed)
        while True:
            rows = np.searchsorted(
                cumulative_weights, rng.uniform(0, cumulative_weights[-1], BATCH_SIZE)
            )
            yield sample_labels(rows, rng)

    rare_rows = np.arange(ROWS // 2, ROWS)
    return Problem(
        init=jax.jit(lambda seed: MODEL.init(jax.random.key(seed), rare_rows)),
        batches=generate_batches,
        loss=compute_loss,
        validation=sample_labels(np.repeat(rare_rows, VALIDATION_SAMPLES_PER_ROW), data_rng),
    )


TASK = Task(
    name="embedding",
    title="Embedding, rare rows",
    load=load_problem,
    steps=STEPS,
    evaluations=20,
    optimizers={
        "adamw": Setting(
            optax.adamw,
            {"learning_rate": create_cosine_schedule(3e-2, STEPS), "weight_decay": 0.01},
            (OPTAX_BFLOAT16, *OX_CONFIGS),
        )
    },
)
