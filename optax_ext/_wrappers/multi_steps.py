"""Accumulating the gradients of several micro-batches for each step."""

import dataclasses
import functools
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from optax import OptState, Params, Updates

from optax_ext._engine import arguments, validation
from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    run_transformation,
    select_state,
)
from optax_ext._engine.tree_update import OptimizerConfig, update_tree
from optax_ext._optax_compat import Role
from optax_ext._storage.float_codecs import FloatCodec
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import UNROUNDED
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.trees import Arrays
from optax_ext._wrappers.adapter import adapt_member
from optax_ext._wrappers.roles import get_role
from optax_ext.rules import UpdateRule


@dataclasses.dataclass(frozen=True)
class _Accumulation(UpdateRule):
    """The mean or the sum of a group's gradients, of which `previous_count` have been added."""

    previous_count: Array
    is_mean: bool

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        old, weight = state["acc_grads"], 1 / (self.previous_count.astype(count.dtype) + 1)
        new = old + (grad - old) * weight if self.is_mean else old + grad
        # A group starts by overwriting the previous one, so no NaN carries over. Clearing it at its
        # end, while the optimizer reads it, would need a copy.
        return {"acc_grads": jnp.where(self.previous_count == 0, grad, new)}

    def compute_direction(self, state: Arrays, grad: Array, param: Array, count: Array) -> Array:
        return jnp.zeros_like(grad)


class MultiSteps(Transformation):
    """Takes one step of `opt` for every few micro-batches, as `optax.MultiSteps` does.

    Around this library's optimizers it works in place. The state is Optax's `MultiStepsState`, but
    `acc_grads` keeps a finished group's gradient until the next group starts.

    Args:
        opt: Any transformation. It sees the accumulated gradient without rounding. An Optax
            optimizer is made correct in low precision.
        every_k_schedule: The micro-batches in a group, or a function of the steps taken so far.
        use_grad_mean: Whether `opt` gets the mean of the gradients, or their sum.
        should_skip_update_fn: Leaves a micro-batch out, as `optax.skip_not_finite` does.
        accumulator_dtype: float32, or bfloat16 for half the memory, rounded stochastically.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, p = ox.MultiSteps(ox.sgd(1.0), 2), jnp.zeros(())
        >>> state, step = tx.init(p), ox.make_step(tx)
        >>> for gradient in (1.0, 3.0):
        ...     p, state = step(p, state, gradient)
        ...     print(p, tx.has_updated(state))
        0.0 False
        -2.0 True
    """

    def __init__(
        self,
        opt: AnyTransformation,
        every_k_schedule: int | Callable[[Array], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: optax.ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike | None = jnp.float32,
    ) -> None:
        is_count = isinstance(every_k_schedule, numbers.Integral) and every_k_schedule >= 1
        if not (is_count or callable(every_k_schedule)):
            raise ValueError(
                "every_k_schedule must be a whole number of at least 1, or a function that "
                f"returns one, but is {every_k_schedule!r}."
            )
        dtype = arguments.parse_dtype("accumulator_dtype", accumulator_dtype, "32bit")
        if dtype == np.float16:
            raise ValueError("accumulator_dtype=float16 has too little range. Use bfloat16.")
        codec = FloatCodec(
            "acc_grads", ("acc_grads",), True, dtype, is_stochastic=dtype in dtypes.LOW_PRECISION
        )
        self._opt = adapt_member("MultiSteps", opt)
        self._every_k = every_k_schedule
        self._use_grad_mean = bool(use_grad_mean)
        self._should_skip = should_skip_update_fn
        self._format = MomentFormat("32bit", (codec,))

    @property
    def role(self) -> Role:
        return get_role(self._opt.update)

    @property
    def inner_opt(self) -> AnyTransformation:
        """The transformation that takes the steps."""
        return self._opt

    def has_updated(self, state: optax.MultiStepsState) -> Array:
        """Whether the last micro-batch ended a group."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
        """The same transformation, in Optax's own type."""
        return self.to_optax()

    def init(self, params: Params) -> optax.MultiStepsState:
        """The state before the first micro-batch."""
        inner_state, params = self._opt.init(params), trees.to_arrays(params)
        (codec,) = self._format.codecs
        zeros = jax.tree.map(lambda x: sharding.fill_like(x, 0, codec.get_dtype(x.dtype)), params)
        counters = sharding.colocate_scalars([jnp.zeros((), jnp.int32)] * 2, params)
        _, skip_state = self._evaluate_skip(zeros, counters[1], params)
        return optax.MultiStepsState(*counters, inner_state, zeros, skip_state)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        validation.validate_state_class("MultiSteps", state, optax.MultiStepsState)
        gradients = trees.to_arrays(gradients)
        skip, skip_state = self._evaluate_skip(gradients, state.gradient_step, params)
        step_options = options if skip is None else options.add_condition(~skip)
        accumulated = self._accumulate_gradients(gradients, state, step_options.enabled)

        k = self._every_k(state.gradient_step) if callable(self._every_k) else self._every_k
        is_last = state.mini_step + 1 >= jnp.asarray(k, jnp.int32)
        steps = jnp.where(is_last, optax.safe_increment(state.gradient_step), state.gradient_step)
        counters = jnp.where(is_last, 0, state.mini_step + 1), steps
        counters = select_state(step_options.enabled, counters, tuple(state[:2]))

        get_total = functools.partial(_match_gradients, accumulated, gradients)
        inner_options = step_options.add_condition(is_last)
        output, inner_state = self._run_inner(
            get_total, state.inner_opt_state, params, inner_options
        )
        skip_state = select_state(options.enabled, skip_state, state.skip_state)
        return output, optax.MultiStepsState(*counters, inner_state, accumulated, skip_state)

    def _evaluate_skip(
        self, gradients: Updates, step: Array, params: Params | None
    ) -> tuple[Array | None, OptState]:
        if self._should_skip is None:
            return None, ()
        upcast = jax.tree.map(dtypes.upcast_low_precision, gradients)
        skip, skip_state = self._should_skip(upcast, step, params)
        if (jnp.result_type(skip), jnp.shape(skip)) != (jnp.bool_, ()):
            raise ValueError(f"should_skip_update_fn must return one boolean first, not {skip!r}.")
        return jnp.asarray(skip), skip_state

    def _accumulate_gradients(
        self, gradients: Updates, state: OptState, enabled: Array | None
    ) -> Updates:
        accumulators = trees.flatten_by_path(state.acc_grads)
        aligned = validation.align_gradients(gradients, "accumulator", accumulators).items()
        dense = {
            path: jnp.zeros_like(accumulators[path]) if g is None else g for path, g in aligned
        }
        rule = _Accumulation(state.mini_step, self._use_grad_mean)
        config = OptimizerConfig(rule, 0.0, self._format, UNROUNDED, enabled=enabled)
        # This count only drives the rounding noise, which should differ from group to group.
        fields = {
            "count": (state.gradient_step << 16) + state.mini_step,
            "acc_grads": state.acc_grads,
        }
        _, fields = update_tree(
            trees.split_static_leaves(config),
            trees.replace_leaves(state.acc_grads, dense),
            fields,
            None,
        )
        return fields["acc_grads"]

    def _run_inner(
        self,
        get_gradients: Callable[[], Updates],
        state: OptState,
        params: Params | None,
        options: UpdateOptions,
    ) -> tuple[Updates, OptState]:
        if not options.returns_params:
            # Updates that came out of a branch would have to be stored.
            return run_transformation(self._opt, get_gradients(), state, params, options)

        def take_step(params: Params, state: OptState) -> tuple[Params, OptState]:
            params, new = run_transformation(
                self._opt, get_gradients(), state, params, options._replace(enabled=None)
            )
            return params, select_state(None, new, state)

        return lax.cond(options.enabled, take_step, lambda *unchanged: unchanged, params, state)


def _match_gradients(accumulated: Updates, gradients: Updates) -> Updates:
    """The accumulated gradients, with the structure and the update dtypes of `gradients`."""
    total = trees.flatten_by_path(accumulated)
    matched = {
        path: total[path]
        if total[path].dtype == gradient.dtype
        else dtypes.keep_update_dtype(
            gradient, total[path].astype(dtypes.get_compute_dtype(gradient.dtype))
        )
        for path, gradient in trees.flatten_by_path(gradients).items()
        if dtypes.is_trainable(gradient.dtype)
    }
    return trees.replace_leaves(gradients, matched)
