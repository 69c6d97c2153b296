"""A denoising autoencoder of handwritten digits, annealed to convergence.

The images are the UCI optical digits of E. Alpaydin and C. Kaynak, as scikit-learn ships them.
"""

from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks.quality.configs import (
    MASTER_32,
    OPTAX_BFLOAT16,
    STOCHASTIC_8,
    STOCHASTIC_16,
    Config,
)
from benchmarks.quality.task import DATA_SEED, Problem, Setting, Task, create_cosine_schedule

STEPS = 5000
BATCH_SIZE = 64
HOLD_OUT_EVERY = 5
MAX_PIXEL_VALUE = 16
NOISE = 0.25
VALIDATION_SAMPLES_PER_IMAGE = 16
HIDDEN_SIZE = 64
LATENT_SIZE = 32
PIXEL_COUNT = 64

MODEL = nn.Sequential(
    [
        nn.Dense(HIDDEN_SIZE),
        nn.gelu,
        nn.Dense(LATENT_SIZE),
        nn.Dense(HIDDEN_SIZE),
        nn.gelu,
        nn.Dense(PIXEL_COUNT),
    ]
)


Pairs = tuple[np.ndarray, np.ndarray]


def add_noise(images: np.ndarray, rng: np.random.Generator) -> Pairs:
    return images + NOISE * rng.standard_normal(images.shape, np.float32), images


def compute_loss(params: optax.Params, pairs: Pairs) -> jax.Array:
    """Returns the squared error of an image, summed over its pixels."""
    noisy, clean = pairs
    return optax.squared_error(MODEL.apply(params, noisy), clean).sum(axis=-1).mean()


def load_problem() -> Problem:
    from sklearn.datasets import load_digits

    images = (load_digits().data / MAX_PIXEL_VALUE).astype(np.float32)
    held_out = np.arange(len(images)) % HOLD_OUT_EVERY == 0
    training = images[~held_out]
    validation = np.repeat(images[held_out], VALIDATION_SAMPLES_PER_IMAGE, axis=0)

    def generate_batches(seed: int) -> Iterator[Pairs]:
        rng = np.random.default_rng(seed)
        while True:
            yield add_noise(training[rng.integers(len(training), size=BATCH_SIZE)], rng)

    return Problem(
        init=jax.jit(lambda seed: MODEL.init(jax.random.key(seed), training[:1])),
        batches=generate_batches,
        loss=compute_loss,
        validation=add_noise(validation, np.random.default_rng(DATA_SEED)),
    )


def _define_setting(
    factory: Callable[..., optax.GradientTransformation],
    peak_rate: float,
    *configs: Config,
    **arguments: float,
) -> Setting:
    arguments = {"learning_rate": create_cosine_schedule(peak_rate, STEPS), **arguments}
    return Setting(factory, arguments, (OPTAX_BFLOAT16, *configs))


TASK = Task(
    name="image",
    title="Image denoiser",
    load=load_problem,
    steps=STEPS,
    evaluations=20,
    optimizers={
        "adamw": _define_setting(optax.adamw, 3e-2, MASTER_32, STOCHASTIC_8, weight_decay=0.01),
        "amsgrad": _define_setting(optax.amsgrad, 3e-2, STOCHASTIC_16),
        "adamaxw": _define_setting(optax.adamaxw, 1e-1, STOCHASTIC_8, weight_decay=0.01),
        # At 3e-2 LAMB diverges on one or two seeds in a hundred, in float32 as well.
        "lamb": _define_setting(optax.lamb, 2e-2, STOCHASTIC_8, weight_decay=0.01),
        "lion": _define_setting(optax.lion, 3e-4, STOCHASTIC_16, STOCHASTIC_8),
        "sgd": _define_setting(optax.sgd, 1e-1, STOCHASTIC_16, STOCHASTIC_8, momentum=0.9),
        "adagrad": _define_setting(optax.adagrad, 3e-1, STOCHASTIC_16),
    },
)
