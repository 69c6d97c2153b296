"""AdamW, Muon and its variants on the small language model, each at its best learning rate.

The rates were chosen among factors of 2, in float32 and on a seed that no run here uses.
"""

from dataclasses import replace
from functools import partial

from benchmarks.quality import settings
from benchmarks.quality.task import Problem, Setting, Task, create_cosine_schedule
from benchmarks.quality.tasks import language
from examples import language_model

STEPS = 1000
WEIGHT_DECAY = language.WEIGHT_DECAY
ADAMW_RATE = create_cosine_schedule(6e-3, STEPS)
ADAMW = settings.define_adamw(ADAMW_RATE, WEIGHT_DECAY, ())
MUON = replace(settings.define_muon(ADAMW_RATE, WEIGHT_DECAY), tolerance=0.005)


def define_relative_variant(variant: str, peak_rate: float) -> Setting:
    """Returns a variant whose rate is a relative step, and whose matrices do not decay."""
    setting = settings.define_muon_variant(variant, ADAMW_RATE, WEIGHT_DECAY)
    arguments = {
        "learning_rate": create_cosine_schedule(peak_rate, STEPS),
        "adam_learning_rate": ADAMW_RATE,
        "weight_decay": 0.0,
        "consistent_rms": None,
    }
    return replace(setting, arguments={**setting.arguments, **arguments})


def load_small_batches() -> Problem:
    """A batch has 32 tokens, so that no gradient has more than half the full rank."""
    training, _ = language_model.load_text()
    batches = partial(language_model.sample_batches, training, 1, 32)
    return replace(language.load_small(), batches=batches)


VARIANTS = Task(
    name="muon-variants",
    title="Muon's variants at tuned rates, 135,000 parameters",
    load=language.load_small,
    steps=STEPS,
    evaluations=2,
    optimizers={
        "adamw": ADAMW,
        "muon": MUON,
        "normuon": settings.define_muon_variant("normuon", ADAMW_RATE, WEIGHT_DECAY),
        "hyperball": define_relative_variant("hyperball", 0.02),
        "angular": define_relative_variant("angular", 0.02),
    },
)

SMALL_BATCHES = replace(
    VARIANTS,
    name="muon-small-batches",
    title="Muon with gradients of low rank, 135,000 parameters",
    load=load_small_batches,
    optimizers={"adamw": ADAMW, "muon": MUON},
    seeds=(0,),
)
