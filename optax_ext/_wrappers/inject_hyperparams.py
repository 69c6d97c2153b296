"""`inject_hyperparams` that keeps hyperparameters in float32 for low-precision parameters."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from optax import OptState, Params, Updates

from optax_ext._engine.transformation import (
    AnyTransformation,
    Transformation,
    UpdateOptions,
    run_transformation,
)
from optax_ext._optax_compat import Role
from optax_ext._utils import dtypes
from optax_ext._wrappers.adapter import adapt_member, upcast_tree
from optax_ext._wrappers.roles import get_role

type Factory = Callable[..., AnyTransformation]
"""A function that returns a transformation, such as `adamw`."""


@dataclasses.dataclass(eq=False, repr=False)
class InjectHyperparams(Transformation):
    factory: Factory
    static_args: str | Iterable[str]
    hyperparam_dtype: DTypeLike | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def _inject_arguments(self, wrap: Callable[[AnyTransformation], Any], params: Params) -> Any:
        """Optax's `inject_hyperparams`, with `wrap` applied to each result of the factory."""
        dtype = self.hyperparam_dtype
        if dtype is None and dtypes.has_low_precision(params):
            dtype = jnp.float32

        @functools.wraps(self.factory)
        def call_factory(**kwargs: Any) -> Any:
            # An explicit `hyperparam_dtype` applies to the stored values, not to the arithmetic.
            numbers = {
                name: upcast_tree(x) for name, x in kwargs.items() if isinstance(x, jax.Array)
            }
            return wrap(self.factory(**kwargs | numbers))

        call_factory.upcasts_arguments = True  # type: ignore[attr-defined]
        return optax.inject_hyperparams(call_factory, self.static_args, dtype)(
            *self.args, **self.kwargs
        )

    def _adapt_factory(self, params: Params) -> AnyTransformation:
        return self._inject_arguments(functools.partial(adapt_member, "inject_hyperparams"), params)

    @functools.cached_property
    def role(self) -> Role:
        roles = []

        def record_role(tx: AnyTransformation) -> AnyTransformation:
            roles.append(get_role(adapt_member("inject_hyperparams", tx).update))
            return optax.identity()

        jax.eval_shape(self._inject_arguments(record_role, None).init, None)
        return roles[0]

    def init(self, params: Params) -> OptState:
        return self._adapt_factory(params).init(params)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        return run_transformation(self._adapt_factory(params), gradients, state, params, options)


def inject_hyperparams(
    inner_factory: Factory,
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: DTypeLike | None = None,
) -> Callable[..., optax.GradientTransformationExtraArgs]:
    """Keeps a factory's numeric arguments in the state, where they can be scheduled and edited.

    Args:
        inner_factory: A function that returns a transformation, such as `adamw`.
        static_args: The names of arguments to pass on unchanged, such as a `mask` function.
        hyperparam_dtype: The dtype of the stored floats. By default it is float32 if a parameter is
            bfloat16 or float16, and otherwise the widest dtype of the parameters.

    Returns:
        A function with the parameters of `inner_factory`, each of which may be a schedule. The
        state of its result is Optax's, with the current values in `hyperparams`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.inject_hyperparams(ox.adam)(learning_rate=1e-3)
        >>> print(tx.init(jnp.ones(2, jnp.bfloat16)).hyperparams["b2"])
        0.999
    """
    static_args = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    validate_arguments = optax.inject_hyperparams(inner_factory, static_args)

    @functools.wraps(inner_factory)
    def build_transformation(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        validate_arguments(*args, **kwargs)
        return InjectHyperparams(
            inner_factory, static_args, hyperparam_dtype, args, kwargs
        ).to_optax()

    return build_transformation


def inject_stateful_hyperparams(
    inner_factory: Factory,
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: DTypeLike | None = None,
) -> Callable[..., optax.GradientTransformationExtraArgs]:
    """The name for `inject_hyperparams` that Optax has deprecated."""
    message = "inject_stateful_hyperparams is deprecated. Use inject_hyperparams."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    return inject_hyperparams(inner_factory, static_args, hyperparam_dtype)
