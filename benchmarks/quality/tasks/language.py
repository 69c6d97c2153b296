"""Byte-level transformers trained from scratch: a small one, and one 17 times its size."""

from functools import partial

import jax

from benchmarks.quality import settings
from benchmarks.quality.configs import OPTAX_BFLOAT16, STOCHASTIC_8
from benchmarks.quality.task import Problem, Task, create_cosine_schedule
from examples import language_model

BATCH_SIZE = 8
VALIDATION_WINDOWS = 1024
WEIGHT_DECAY = 0.1

SMALL_STEPS = 3000
SMALL_PEAK_RATE = 3e-3
SMALL_RATE = create_cosine_schedule(SMALL_PEAK_RATE, SMALL_STEPS)
LARGE_STEPS = 1000
LARGE_RATE = create_cosine_schedule(1e-3, LARGE_STEPS)


def load_small() -> Problem:
    return _create_problem(language_model.Transformer(width=64, depth=2, heads=2, context=32))


def load_large() -> Problem:
    return _create_problem(language_model.Transformer(width=208, depth=4, heads=4, context=32))


def _create_problem(model: language_model.Transformer) -> Problem:
    training, validation = language_model.load_text()
    return Problem(
        init=jax.jit(partial(language_model.init_params, model)),
        batches=partial(language_model.sample_batches, training, BATCH_SIZE, model.context),
        loss=model.loss,
        validation=language_model.create_validation_batch(
            validation, VALIDATION_WINDOWS, model.context
        ),
    )


SMALL = Task(
    name="language",
    title="Language model, 135,000 parameters",
    load=load_small,
    steps=SMALL_STEPS,
    evaluations=6,
    optimizers={
        "adamw": settings.define_adamw(SMALL_RATE, WEIGHT_DECAY),
        "adamw-0.95": settings.define_adamw(SMALL_RATE, WEIGHT_DECAY, (STOCHASTIC_8,), b2=0.95),
        "muon": settings.define_muon(SMALL_RATE, WEIGHT_DECAY, max_change_from_adamw=0.0),
        **settings.define_adafactors(SMALL_RATE, WEIGHT_DECAY, max_change_from_adamw=0.01),
        **settings.define_adam_relatives(
            SMALL_RATE, SMALL_PEAK_RATE, SMALL_STEPS // 20, WEIGHT_DECAY
        ),
    },
)

LARGE = Task(
    name="language-2m",
    title="Language model, 2.2M parameters",
    load=load_large,
    steps=LARGE_STEPS,
    evaluations=4,
    optimizers={
        "adamw": settings.define_adamw(LARGE_RATE, WEIGHT_DECAY, (OPTAX_BFLOAT16, STOCHASTIC_8)),
        "muon": settings.define_muon(LARGE_RATE, WEIGHT_DECAY, max_change_from_adamw=0.0),
        **settings.define_adafactors(LARGE_RATE, WEIGHT_DECAY),
    },
    seeds=(0,),
)
