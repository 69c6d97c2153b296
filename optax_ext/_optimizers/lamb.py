"""LAMB (You et al., 2020): Adam's rule under a trust ratio."""

from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._optimizers.adam import Adam, parse_adam_arguments
from optax_ext._storage.moment_formats import MomentsName
from optax_ext._storage.weight_formats import WeightsName
from optax_ext.rules import TrustRatio


def lamb(
    learning_rate: ScalarOrSchedule | None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Prefix = None,
    *,
    layer_axes: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
) -> GradientTransformationExtraArgs:
    """AdamW with each layer's step in proportion to its norm. With the direction `d` of `adam`:

        u = d + weight_decay * p
        p = p - lr * r * u,   where r = norm(p) / norm(u), or 1 if either norm is zero

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020,
    arXiv:1904.00962.

    Args:
        layer_axes: For leaves that stack layers, as under `scan`: the axis or the tuple of axes
            that count them, and None for other leaves. Like `mask`, it is a prefix of the
            parameters or a function that makes one. Each layer then has norms of its own.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.lamb(0.1), jnp.ones(())
        >>> p, state = ox.make_step(tx)(p, tx.init(p), 3.0)
        >>> round(float(p), 4)
        0.9
    """
    return make_optimizer(
        Adam(*parse_adam_arguments(b1, b2, eps, eps_root)),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        layer_axes=layer_axes,
        trust_ratio=TrustRatio(),
        moments=moments,
        weights=weights,
        name="lamb",
    )
