"""Parses a framework's arguments into the hyperparameters of the shared update rules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
import optax

from optax_ext._engine import arguments
from optax_ext._utils.arithmetic import Scalar, is_zero
from optax_ext.dialects._tensors import unwrap_scalar
from optax_ext.rules import DecayMode, WeightDecay

Factory = TypeVar("Factory", bound=Callable[..., Any])


def inherit_keywords(shared: Callable[..., Any]) -> Callable[[Factory], Factory]:
    """Replaces `**` in a factory's signature with the keyword-only parameters of `shared`.

    `optax.inject_hyperparams` binds arguments by signature, and passes a `**` parameter
    incorrectly.
    """

    def decorate_factory(factory: Factory) -> Factory:
        signature = inspect.signature(factory)
        explicit = {name: p for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
        keywords = inspect.signature(shared).parameters.values()
        added = [p for p in keywords if p.kind == p.KEYWORD_ONLY and p.name not in explicit]
        signature = signature.replace(parameters=[*explicit.values(), *added])

        @functools.wraps(factory)
        def call_factory(*args: Any, **kwargs: Any) -> Any:
            if unknown := sorted(kwargs.keys() - signature.parameters.keys()):
                raise TypeError(
                    f"{factory.__name__} has no argument {', '.join(unknown)}. "
                    f"It takes {', '.join(signature.parameters)}."
                )
            return factory(*args, **kwargs)

        call_factory.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Factory, call_factory)

    return decorate_factory


def parse_number(name: str, value: object, minimum: float = 0.0) -> Scalar:
    """Validates a scalar, which may be the framework's own tensor."""
    return arguments.parse_number(name, unwrap_scalar(value), minimum)


def parse_decay_rate(name: str, value: object) -> Scalar:
    """Validates the decay rate of a moving average, which may be the framework's own tensor."""
    return arguments.parse_decay_rate(name, unwrap_scalar(value))


def parse_schedule(name: str, value: object) -> optax.ScalarOrSchedule:
    return arguments.parse_schedule(name, unwrap_scalar(value))


def parse_weight_decay(mode: DecayMode, name: str, coefficient: object) -> tuple[WeightDecay, ...]:
    """Returns an empty tuple for no decay, so that `update` does not require `params`."""
    if coefficient is None:
        return ()
    coefficient = parse_schedule(name, coefficient)
    return () if is_zero(coefficient) else (WeightDecay(coefficient, mode),)


def parse_flag(name: str, value: object) -> bool:
    """Validates a boolean, which may be given as 0 or 1."""
    return bool(arguments.parse_choice(name, value, (0, 1)))


def parse_step_number(name: str, value: object, minimum: int = 0) -> int | jax.Array:
    checked = parse_number(name, value, minimum)
    if isinstance(checked, jax.Array):
        return checked
    if checked % 1:
        raise ValueError(f"{name} counts steps and must be an integer, but is {checked:g}.")
    return int(checked)


def parse_float32_decay_rate(name: str, value: object) -> Scalar:
    """Rounds a decay rate to float32, as an ONNX attribute does. This affects `1 - beta`."""
    value = unwrap_scalar(value)
    return parse_decay_rate(name, np.float32(value) if isinstance(value, float) else value)


def raise_if_set(name: str, value: object, remedy: str) -> None:
    """Raises if the unsupported argument `name`, which would change the update, is set."""
    if value is not None and value is not False:
        raise ValueError(f"{name} changes the update and is not supported. {remedy}")
