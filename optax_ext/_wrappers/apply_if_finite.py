"""Skipping a step whose gradients are not finite."""

import dataclasses

import jax.numpy as jnp
import optax
from optax import OptState, Params, Updates

from optax_ext._engine import arguments
from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    run_transformation,
    select_state,
)
from optax_ext._engine.validation import validate_state_class
from optax_ext._optax_compat import Role
from optax_ext._utils import sharding, trees
from optax_ext._utils.arithmetic import Scalar
from optax_ext._wrappers.adapter import adapt_member
from optax_ext._wrappers.clipping import compute_scaled_norm
from optax_ext._wrappers.roles import get_role


@dataclasses.dataclass(eq=False, repr=False)
class ApplyIfFinite(Transformation):
    inner: AnyTransformation
    max_consecutive_errors: Scalar

    @property
    def role(self) -> Role:
        return get_role(self.inner.update)

    def init(self, params: Params) -> optax.ApplyIfFiniteState:
        counters = jnp.zeros((), jnp.int32), jnp.array(True), jnp.zeros((), jnp.int32)
        counters = sharding.colocate_scalars(counters, trees.to_arrays(params))
        return optax.ApplyIfFiniteState(*counters, self.inner.init(params))

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        validate_state_class("apply_if_finite", state, optax.ApplyIfFiniteState)
        # Zero times a gradient is zero, unless that gradient is infinite or NaN.
        is_finite = compute_scaled_norm(gradients, 0.0) == 0
        consecutive_count = jnp.where(is_finite, 0, optax.safe_increment(state.notfinite_count))
        total_count = jnp.where(
            is_finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        exceeds_limit = consecutive_count.astype(float) > self.max_consecutive_errors

        inner_options = options.add_condition(is_finite | exceeds_limit)
        output, inner_state = run_transformation(
            self.inner, gradients, state.inner_state, params, inner_options
        )
        counters = select_state(
            options.enabled, (consecutive_count, is_finite, total_count), tuple(state[:3])
        )
        return output, optax.ApplyIfFiniteState(*counters, inner_state)


def apply_if_finite(
    inner: AnyTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """Skips a step whose gradients hold a NaN or an infinity, as `optax.apply_if_finite` does.

    A skipped step changes no bit of the weights or of the inner state. Around this library's
    optimizers it needs no copy of either. The gradients may have another dtype than the parameters.

    Args:
        inner: Any transformation. An Optax optimizer is made correct in low precision.
        max_consecutive_errors: After this many skipped steps in a row, the next one is taken, so
            that a run that has diverged shows it.

    Returns:
        A transformation with Optax's `ApplyIfFiniteState`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.apply_if_finite(ox.adam(0.1), 10), jnp.ones(2)
        >>> p, state = ox.make_step(tx)(p, tx.init(p), jnp.array([1.0, jnp.nan]))
        >>> p.tolist(), int(state.total_notfinite)
        ([1.0, 1.0], 1)
    """
    limit = arguments.parse_number("max_consecutive_errors", max_consecutive_errors, limit=None)
    return ApplyIfFinite(adapt_member("apply_if_finite", inner), limit).to_optax()
