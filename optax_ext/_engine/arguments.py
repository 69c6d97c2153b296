"""Validates the arguments of a factory when the optimizer is built."""

import contextlib
import math
import numbers
from collections.abc import Collection, Sequence
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_ext import _optax_compat
from optax_ext._engine.transformation import AnyTransformation, Transformation
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import WEIGHT_FORMATS, WeightFormat
from optax_ext._utils import dtypes
from optax_ext._utils.arithmetic import Scalar
from optax_ext.rules import DecayMode, StateKind, StateSpec, UpdateRule, WeightDecay

_RESERVED_NAMES = ("count", "ratio_unit", "master", "residual", "dither_count", "narrow")


def _validate_precision(name: str, value: object) -> None:
    if (dtype := getattr(value, "dtype", None)) in dtypes.LOW_PRECISION:
        raise ValueError(
            f"{name} arrived as {dtype}, which is too coarse for it: 0.999 rounds to 1 in "
            "bfloat16. Pass hyperparam_dtype=jnp.float32 to optax.inject_hyperparams, or give "
            f"{name} as a float32 or a Python number."
        )


def parse_number(
    name: str, value: object, minimum: float = 0.0, limit: float | None = math.inf
) -> Scalar:
    """`value` as a float or a scalar array. Unless traced, it must be in [`minimum`, `limit`)."""
    if not isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array) or jnp.ndim(value):  # type: ignore[arg-type]
        hint = " To schedule it, use optax.inject_hyperparams." if callable(value) else ""
        raise ValueError(f"{name} must be a single number, but is {value!r}.{hint}")
    _validate_precision(name, value)
    number = None if isinstance(value, jax.core.Tracer) else float(value)
    if number is not None and not (minimum <= number and (limit is None or number < limit)):
        end = "inf]" if limit is None else f"{limit:g})"
        raise ValueError(f"{name} must be in [{minimum:g}, {end}, but is {number:g}.")
    return value if isinstance(value, jax.Array) else float(value)


def parse_decay_rate(name: str, value: object) -> Scalar:
    """The decay rate of a moving average, in [0, 1)."""
    return parse_number(name, value, limit=1.0)


def parse_schedule(name: str, value: object, minimum: float = 0.0) -> optax.ScalarOrSchedule:
    """A schedule or a number."""
    return value if callable(value) else parse_number(name, value, minimum)


def parse_weight_decays(value: object) -> tuple[WeightDecay, ...]:
    values = () if value is None else value if isinstance(value, Sequence) else [value]
    decays = [x if isinstance(x, WeightDecay) else WeightDecay(x) for x in values]
    modes = [parse_choice("the mode of a WeightDecay", x.mode, get_args(DecayMode)) for x in decays]
    if len(set(modes)) < len(modes):
        raise ValueError(f"weight_decay repeats a mode: {modes}. Add up those coefficients.")
    return tuple(WeightDecay(parse_schedule("weight_decay", x.coefficient), x.mode) for x in decays)


def parse_learning_rate(value: object) -> optax.ScalarOrSchedule:
    """As in Optax, None leaves the direction unchanged, and an array broadcasts."""
    if isinstance(value, np.ndarray | jax.Array) and value.ndim:
        _validate_precision("the learning rate", value)
        return value
    return -1.0 if value is None else parse_schedule("the learning rate", value, -math.inf)


def require_static[T](name: str, value: T) -> T:
    """`value`, which selects code and therefore must reach the factory as the user passed it."""
    if isinstance(value, jax.core.Tracer) or _optax_compat.was_injected(name):
        raise ValueError(
            f"{name} cannot change from step to step, but it was traced or called as a schedule. "
            f'Pass static_args="{name}" to optax.inject_hyperparams.'
        )
    return value


def parse_choice[T](name: str, value: T, choices: Collection[object]) -> T:
    if require_static(name, value) not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def parse_transformation(tx: AnyTransformation) -> AnyTransformation:
    """`tx`, with an `update` that takes extra arguments."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"expected an optimizer such as optax_ext.adamw(1e-3), but got a {type(tx).__name__}."
        )
    # `MultiSteps` forwards extra arguments, but Optax's adapter would drop them.
    forwards_arguments = isinstance(tx, optax.MultiSteps | Transformation)
    return tx if forwards_arguments else optax.with_extra_args_support(tx)


def parse_weight_format(value: str) -> WeightFormat:
    return WEIGHT_FORMATS[parse_choice("weights", value, WEIGHT_FORMATS)]


def parse_dtype(name: str, value: DTypeLike | None, moments: str) -> np.dtype | None:
    """The dtype of a first moment, which only the `"32bit"` format lets the user choose."""
    if require_static(name, value) is None:
        return None
    if moments != "32bit":
        raise ValueError(
            f"{name} cannot be combined with moments={moments!r}, which determines how the moments "
            f'are stored. Omit {name}, or use moments="32bit".'
        )
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(value, jnp.complexfloating):  # type: ignore[arg-type]
            return None  # The moment of a complex leaf is complex by default.
        if jnp.issubdtype(value, jnp.floating) and jnp.dtype(value).itemsize >= 2:  # type: ignore[arg-type]
            return np.dtype(jax.dtypes.canonicalize_dtype(value))
    raise ValueError(
        f"{name} must be bfloat16, float16, float32, float64 or complex, not {value!r}."
    )


def validate_rule(rule: UpdateRule) -> None:
    if not isinstance(rule, UpdateRule):
        raise TypeError(f"rule must be an instance of a subclass of UpdateRule, not {rule!r}.")
    specs = rule.state_specs
    for name, spec in specs.items():
        if not (isinstance(spec, StateSpec) and spec.kind in get_args(StateKind)):
            fault = f"must be a StateSpec with a kind in {get_args(StateKind)}, not {spec!r}"
        elif not name.isidentifier() or name.startswith("_") or name in _RESERVED_NAMES:
            fault = f"must have a public identifier as its name, and none of {_RESERVED_NAMES}"
        elif spec.shape is not None and (spec.kind != "float32" or rule.elementwise):
            fault = (
                'has a shape, so it needs the kind "float32" and a rule with elementwise = False'
            )
        else:
            continue
        raise ValueError(f"{type(rule).__name__}.state_specs[{name!r}] {fault}.")
    if rule.moment_pair is not None and not {"mu", "nu"} <= specs.keys():
        raise ValueError(f'{type(rule).__name__}.moment_pair needs state arrays "mu" and "nu".')


def validate_format_limits(name: str, rule: UpdateRule, moment_format: MomentFormat) -> None:
    """Rejects constant hyperparameters that the format cannot follow. The step checks the rest."""
    if moment_format.pair_codec is None:
        return
    # NaN exceeds no limit, so only the limits that depend on constants alone are checked here.
    rule = jax.tree.map(
        lambda x: math.nan if callable(x) or isinstance(x, jax.core.Tracer) else x, rule
    )
    rule = jax.tree.map(lambda x: float(x) if isinstance(x, jax.Array) and not x.ndim else x, rule)
    assert rule.moment_pair is not None
    for limit in moment_format.pair_codec.list_limits(rule.moment_pair):
        if limit.is_exceeded:
            raise ValueError(
                f'{name} cannot use moments="{moment_format.name}" '
                f'{limit.reason.format(rule.moment_pair)}. Use moments="{limit.alternative}".'
            )
