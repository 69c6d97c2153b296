"""The optimizers that the transformers compare. Each takes a schedule and decay as AdamW does."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import optax

from benchmarks.quality.configs import (
    MASTER_16,
    MASTER_32,
    OPTAX_BFLOAT16,
    RESIDUAL_8,
    STOCHASTIC_8,
    STOCHASTIC_32,
    Config,
)
from benchmarks.quality.task import Setting
from examples import language_model

EMBEDDINGS_AND_HEADS = (*language_model.EMBEDDINGS_AND_HEAD, "wte.weight", "wpe.weight")


def define_adamw(
    rate: optax.Schedule,
    weight_decay: float,
    configs: Sequence[Config] = (OPTAX_BFLOAT16, MASTER_32, MASTER_16, RESIDUAL_8, STOCHASTIC_8),
    **arguments: float,
) -> Setting:
    arguments = {"learning_rate": rate, "weight_decay": weight_decay, **arguments}
    return Setting(optax.adamw, arguments, configs)


def define_adam_relatives(
    rate: optax.Schedule, peak_rate: float, warmup_steps: int, weight_decay: float
) -> dict[str, Setting]:
    """The other optimizers with packed moments, each in its smallest format."""
    decayed = {"learning_rate": rate, "weight_decay": weight_decay}
    constant = decayed | {"learning_rate": peak_rate, "warmup_steps": warmup_steps}
    arguments_by_factory = {
        optax.adabelief: decayed,
        optax.radam: {"learning_rate": rate},
        optax.rmsprop: {"learning_rate": rate},
        optax.contrib.adopt: {"learning_rate": rate},
        optax.contrib.ademamix: decayed,
        optax.contrib.schedule_free_adamw: constant,
    }
    return {"nadamw": define_adamw(rate, weight_decay, (STOCHASTIC_8,), nesterov=True)} | {
        factory.__name__.replace("_", "-"): Setting(factory, arguments, (STOCHASTIC_8,))
        for factory, arguments in arguments_by_factory.items()
    }


def define_muon(
    rate: optax.Schedule, weight_decay: float, max_change_from_adamw: float | None = None
) -> Setting:
    """Muon in 3 bytes. `consistent_rms` scales its updates to the RMS of AdamW's."""
    arguments = {
        "learning_rate": rate,
        "weight_decay": weight_decay,
        "adam_weight_decay": weight_decay,
        "consistent_rms": 0.2,
        # The two libraries' defaults differ, so both get the leaves that Muon updates.
        "muon_weight_dimension_numbers": partial(
            language_model.muon_dimension_numbers, adamw_modules=EMBEDDINGS_AND_HEADS
        ),
    }
    return Setting(optax.contrib.muon, arguments, (STOCHASTIC_8,), max_change_from_adamw)


def define_muon_variant(
    variant: str, rate: optax.Schedule, weight_decay: float, **ox_arguments: Any
) -> Setting:
    """Returns a variant in 3 bytes, which must end within 0.5% of its own float32 loss."""
    ox_arguments = {"variant": variant, **ox_arguments}
    return replace(define_muon(rate, weight_decay), ox_arguments=ox_arguments, tolerance=0.005)


def define_adafactors(
    rate: optax.Schedule, weight_decay: float, max_change_from_adamw: float | None = None
) -> dict[str, Setting]:
    """Adafactor in 3 bytes, with momentum, and in 2, without."""
    arguments = {
        "learning_rate": rate,
        "multiply_by_parameter_scale": False,
        # The default of 128 would leave the smallest model's matrices unfactored.
        "min_dim_size_to_factor": 32,
        # Unlike AdamW, Adafactor does not multiply its decay by the learning rate.
        "weight_decay_rate": lambda count: weight_decay * rate(count),
    }
    return {
        "adafactor-momentum": Setting(
            optax.adafactor, {**arguments, "momentum": 0.9}, (STOCHASTIC_8,), max_change_from_adamw
        ),
        "adafactor": Setting(optax.adafactor, arguments, (STOCHASTIC_32,), max_change_from_adamw),
    }
