"""Reads the variables of a Keras optimizer."""

import re
from collections.abc import Iterable, Mapping
from typing import Protocol, cast

import optax

from optax_ext._conversion.get_moments import Moments
from optax_ext.dialects import _resume
from optax_ext.dialects._layout import (
    MismatchError,
    Names,
    find_duplicates,
    format_names,
    list_source_names,
    raise_mismatches,
)
from optax_ext.dialects._settings import parse_step_number
from optax_ext.dialects._tensors import Tensor, to_numpy

_CLASSES = ("Adam", "AdamW", "Adamax", "Lamb", "SGD", "Adagrad")
_UNSUPPORTED_CLASSES = (
    "Adadelta",
    "Adafactor",
    "Ftrl",
    "Lion",
    "Muon",
    "Nadam",
    "RMSprop",
    "ScheduleFreeAdamW",
)
_SUPPORTED = f"{', '.join(_CLASSES[:-1])} or {_CLASSES[-1]}"
_SLOT_LAYOUTS = (
    {"momentum": "mu", "velocity": "nu"},
    {"momentum": "mu", "velocity": "nu", "velocity_hat": "raw_nu_max"},
    {"momentum": "mu", "norm": _resume.INFINITY_NORM},
    {"momentum": "velocity"},
    {"accumulator": "sum_of_squares"},
)
_SLOT = re.compile(
    f"(.+)_({'|'.join(slot for slot_fields in _SLOT_LAYOUTS for slot in slot_fields)})"
)
# Lion has the slots of SGD. RMSprop, Muon and ScheduleFreeAdamW can have those of Adam.
_AMBIGUOUS_SLOTS = ({"momentum"}, {"momentum", "velocity"})


class Variable(Protocol):
    """A Keras variable. Its path is the optimizer's name, a slash and its own name."""

    path: str

    def numpy(self) -> Tensor: ...


def _get_path_and_value(variable: Variable) -> tuple[str, Tensor]:
    if not hasattr(variable, "path"):
        raise ValueError(
            f"a {type(variable).__name__} has no path to identify its slot. Pass "
            "optimizer.variables, or a dict from their paths to their values."
        )
    return variable.path, cast(Tensor, variable)


def _select_optimizer_variables(
    by_path: Iterable[tuple[str, Tensor]],
) -> tuple[str, dict[str, Tensor]]:
    """Returns the optimizer's name, and its variables by the last component of their paths."""
    split = [(f"/{path}".split("/"), value) for path, value in by_path]
    entries = [(parts[-2], parts[-1], value) for parts, value in split]
    # A LossScaleOptimizer passes on unscaled gradients, so its own variables hold no moments.
    wrappers = {optimizer_name for optimizer_name, key, _ in entries if key == "dynamic_scale"}
    entries = [entry for entry in entries if entry[0] not in wrappers]
    optimizer_names = list(
        dict.fromkeys(optimizer_name for optimizer_name, _, _ in entries if optimizer_name)
    )
    if len(optimizer_names) > 1:
        raise MismatchError(
            f"these are the variables of several optimizers, {format_names(optimizer_names)}. "
            "Read each optimizer's variables separately."
        )
    used_keys = [key for _, key, _ in entries if key == "iteration" or _SLOT.fullmatch(key)]
    raise_mismatches(
        ("several variables are named", find_duplicates(used_keys)),
        remedy="Give the layers unique names.",
    )
    return "".join(optimizer_names), {key: value for _, key, value in entries}


def _infer_class_name(optimizer_name: str) -> str | None:
    """Returns the class with this default instance name: `lion` and `lion_1` give `Lion`."""
    normalized_name = re.sub(r"_\d+$|_", "", optimizer_name).lower()
    return next(
        (name for name in _CLASSES + _UNSUPPORTED_CLASSES if name.lower() == normalized_name), None
    )


def _pop_update_count(values: dict[str, Tensor], count: int | None) -> int | None:
    """Removes the counter and gradient accumulators from `values`. Returns the update count."""
    iteration = int(to_numpy(values.pop("iteration")).item()) if "iteration" in values else None
    accumulators = [key for key in values if key.endswith("_gradient_accumulator")]
    if not accumulators:
        return iteration
    raise_mismatches(
        (
            "the run stopped between two updates of gradient_accumulation_steps, with gradients in",
            [key for key in accumulators if to_numpy(values.pop(key)).any()],
        ),
        remedy="Train in Keras up to the next update, and read the variables then.",
    )
    updates = None if count is None else int(parse_step_number("count", count))
    if updates is None or (iteration and (not 0 < updates < iteration or iteration % updates)):
        raise MismatchError(
            f"with gradient_accumulation_steps, the iteration of {iteration} counts batches, a "
            "fixed number for each update. Right after an update, pass "
            "count=int(optimizer.iterations), and resume under optax.MultiSteps."
        )
    return updates


def _group_slots_by_parameter(values: Mapping[str, Tensor], names: Names) -> _resume.SlotsByName:
    # Keras names a slot after its variable's path, with underscores for the slashes.
    flattened = {name: str(name).replace("/", "_") for name in list_source_names(names)}
    raise_mismatches(
        ("several variables are named", find_duplicates(flattened.values())),
        remedy="Give the layers unique names.",
    )
    raise_mismatches(
        (
            "use_ema keeps averages of the weights, which are not moments:",
            [key for key in values if key.endswith("_average")],
        ),
        remedy='Omit the variables whose path ends in "_average". To keep averaging, move '
        "them with read_weights and update them with optax.incremental_update.",
    )
    matches = {key: match for key in values if (match := _SLOT.fullmatch(key))}
    raise_mismatches(
        ("no moment corresponds to the variable", [key for key in values if key not in matches]),
        remedy=_resume.format_unsupported_remedy(_SUPPORTED),
    )
    name_of = {flat: name for name, flat in flattened.items()}
    saved: _resume.SlotsByName = {}
    for key, match in matches.items():
        saved.setdefault(name_of.get(match[1], match[1]), {})[match[2]] = values[key]
    return saved


def read_moments(
    variables: Iterable[Variable] | Mapping[str, Tensor],
    params: optax.Params,
    names: Names,
    *,
    count: int | None = None,
    class_name: str | None = None,
) -> Moments:
    """Reads the moments in a Keras optimizer's variables, for `optax_ext.set_moments`.

    Args:
        variables: `optimizer.variables`, or their values by path. Of a `LossScaleOptimizer`, the
            inner optimizer is read.
        params: The JAX parameters, or their shapes.
        names: The leaf of each model variable's `path`, as for `dialects.read_weights`.
        count: The number of updates so far, `int(optimizer.iterations)`. Needed with
            `gradient_accumulation_steps`, or if `iteration` is not among the variables.
        class_name: Such as `"SGD"`. Needed if the optimizer was given a `name` of its own, since
            Lion's variables then look like SGD's, and RMSprop's like Adam's.

    Returns:
        The step count and the moments, as trees like `params`.

    Examples:
        >>> import numpy as np
        >>> from optax_ext import dialects
        >>> variables = {"SGD/iteration": 7, "SGD/dense_bias_momentum": np.array([-0.5])}
        >>> params, names = {"b": np.zeros(1)}, {"dense/bias": "b"}
        >>> moments = dialects.keras.read_moments(variables, params, names)
        >>> print(moments.count, moments.velocity["b"])
        7 [-0.5]
    """
    if not isinstance(variables, Iterable):
        raise ValueError(f"Pass optimizer.variables, not a {type(variables).__name__}.")
    by_path = (
        variables.items() if isinstance(variables, Mapping) else map(_get_path_and_value, variables)
    )
    optimizer_name, values = _select_optimizer_variables(by_path)
    class_name = class_name or _infer_class_name(optimizer_name)
    if class_name is not None and class_name not in _CLASSES:
        raise MismatchError(
            f"these are the variables of Keras's {class_name}. "
            f"{_resume.format_unsupported_remedy(_SUPPORTED)}"
        )
    values.pop("learning_rate", None)
    recorded = _pop_update_count(values, count)
    saved = _group_slots_by_parameter(values, names)
    slot_fields = _resume.match_slot_fields(saved, _SLOT_LAYOUTS, _SUPPORTED)
    if class_name is None and set(slot_fields) in _AMBIGUOUS_SLOTS:
        raise MismatchError(
            f"several Keras optimizers have the slots {format_names(slot_fields)}, and the name "
            f"{optimizer_name!r} does not identify the class. Pass "
            "class_name=type(optimizer).__name__."
        )
    step_count = _resume.resolve_count(recorded, count, "iteration is not among the variables.")
    return _resume.build_moments(saved, slot_fields, step_count, params, names)
