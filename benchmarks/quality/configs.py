"""The storage formats of a run's weights and optimizer state."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Config:
    """One combination of storage formats.

    Attributes:
        name: Its name in the table and on the command line.
        dtype: The dtype of the model's weights, and so of the gradients.
        formats: The `moments` and `weights` arguments for optax_ext. If empty, Optax runs.
        reference: The Optax configuration that this one is compared with.
        tolerance: The largest mean paired change from the reference that passes.
    """

    name: str
    dtype: DTypeLike = jnp.bfloat16
    formats: dict[str, str] = field(default_factory=dict)
    reference: "Config | None" = None
    tolerance: float | None = None

    @property
    def uses_optax_ext(self) -> bool:
        return bool(self.formats)


OPTAX_FLOAT32 = Config("optax-float32", jnp.float32)
OPTAX_BFLOAT16 = Config("optax-bfloat16")
OPTAX_MASTER = Config("optax-master")
OX_FLOAT32 = Config("ox-float32", jnp.float32, {"moments": "32bit"})


def define_config(moments: str, weights: str) -> Config:
    """Returns a configuration of optax_ext with bfloat16 parameters."""
    # Unless the weights are stochastic, the model reads nearest values, as it does in Optax with a
    # master copy.
    is_stochastic = weights == "stochastic"
    reference, tolerance = (OPTAX_FLOAT32, 0.01) if is_stochastic else (OPTAX_MASTER, 0.005)
    formats = {"moments": moments, "weights": weights}
    return Config(f"{moments}-{weights}", jnp.bfloat16, formats, reference, tolerance)


MOMENTS = "32bit", "16bit", "8bit"
MASTER_32, MASTER_16, MASTER_8 = (define_config(x, "master") for x in MOMENTS)
STOCHASTIC_32, STOCHASTIC_16, STOCHASTIC_8 = (define_config(x, "stochastic") for x in MOMENTS)
RESIDUAL_8 = define_config("8bit", "residual")

OX_CONFIGS = (MASTER_32, MASTER_16, MASTER_8, STOCHASTIC_32, STOCHASTIC_16, STOCHASTIC_8)
REFERENCE_CONFIGS = (OPTAX_FLOAT32, OPTAX_BFLOAT16, OPTAX_MASTER, OX_FLOAT32)
