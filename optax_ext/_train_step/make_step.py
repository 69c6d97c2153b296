"""One jitted optimizer step that updates its buffers in place."""

from collections.abc import Callable, Mapping

from optax import OptState, Params, Updates

from optax_ext._engine import arguments
from optax_ext._engine.transformation import AnyTransformation, UpdateOptions, run_transformation
from optax_ext._train_step.donation import DonatingStep


def call_with_loss_value[T](function: Callable[..., T], value: object) -> T:
    """Returns `function(value=value)`, or `function()` if the optimizer rejects that keyword.

    Some optimizers, such as `optax.contrib.sam`, declare support for extra arguments but accept
    none. A wrapper hides their signature, so only the call can detect that.
    """
    try:
        return function(value=value)
    except TypeError as error:
        if "unexpected keyword argument 'value'" not in str(error):
            raise
    return function()


def make_step_with_constants(
    tx: AnyTransformation, constant_args: Mapping[str, object]
) -> DonatingStep:
    """Returns `make_step(tx)`, with extra arguments that are not passed through `jit`."""
    tx = arguments.parse_transformation(tx)

    def apply_gradients(
        params: Params, state: OptState, gradients: Updates, **extra_args: object
    ) -> tuple[Params, OptState]:
        return run_transformation(
            tx,
            gradients,
            state,
            params,
            UpdateOptions({**extra_args, **constant_args}, returns_params=True),
        )

    return DonatingStep(apply_gradients, takes_gradients=True)


def make_step(tx: AnyTransformation) -> DonatingStep:
    """Builds a jitted function that applies gradients to the parameters in place.

    The step donates `params` and `state`: their buffers are overwritten, and the old arrays must
    not be used again. Gradients are only read. A call that raises an error for its arguments, such
    as a shape mismatch, donates nothing.

    Args:
        tx: Any optimizer.

    Returns:
        `step(params, state, gradients, **extra_args) -> (params, state)`, which passes
        `extra_args` to `tx.update`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx, params = ox.sgd(0.25), {"w": jnp.ones(2)}
        >>> params, state = ox.make_step(tx)(params, tx.init(params), {"w": jnp.array([1.0, 2.0])})
        >>> params["w"].tolist()
        [0.75, 0.5]
    """
    return make_step_with_constants(tx, {})
