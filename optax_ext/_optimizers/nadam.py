"""NAdam (Dozat, 2016): Adam's rule with Nesterov momentum."""

from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.adam import Adam, parse_adam_arguments
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName


def nadam(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """`adam` with `nesterov=True` as the default, and the same arguments and state.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.nadam(0.1), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.8526
    """
    rule = Adam(*parse_adam_arguments(b1, b2, eps, eps_root), nesterov)
    return make_optimizer(
        rule, learning_rate, mu_dtype=mu_dtype, moments=moments, weights=weights, name="nadam"
    )


def nadamw(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Prefix = None,
    *,
    nesterov: bool = True,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """`adamw` with `nesterov=True` as the default, and the same arguments and state.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.nadamw(0.1, weight_decay=0.5), jnp.ones(())
        >>> round(float(ox.make_step(tx)(p, tx.init(p), 3.0)[0]), 4)
        0.8026
    """
    return make_optimizer(
        Adam(*parse_adam_arguments(b1, b2, eps, eps_root), nesterov),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        mu_dtype=mu_dtype,
        moments=moments,
        weights=weights,
        name="nadamw",
    )
