"""Reads the `state_dict()` of a Paddle optimizer."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import optax

from optax_ext._conversion.get_moments import Moments
from optax_ext.dialects import _resume
from optax_ext.dialects._layout import (
    LeafMapping,
    Names,
    find_duplicates,
    list_source_names,
    raise_mismatches,
)
from optax_ext.dialects._settings import parse_decay_rate
from optax_ext.dialects._tensors import to_numpy

_SUPPORTED = "Adam, AdamW, Adamax, Lamb, Momentum, SGD or Adagrad"
_SLOT_LAYOUTS = (
    {"moment1": "mu", "moment2": "nu"},
    {"moment1": "mu", "moment2": "nu", "moment2_max": "raw_nu_max"},
    {"moment": "mu", "inf_norm": _resume.INFINITY_NORM},
    {"velocity": "trace"},
    {"moment": "sum_of_squares"},
)
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_SLOTS = "|".join([*(slot for slot_fields in _SLOT_LAYOUTS for slot in slot_fields), *_POWERS])
_NON_SLOT_KEYS = ("LR_Scheduler", "master_weights", "StructuredToParameterName@@")
_MAX_INFERRED_COUNT = 2**24


def _infer_count_from_power(power: float, beta: float) -> int | None:
    """Returns `n` such that repeated float32 multiplication gives `power` as `beta^(n+1)`."""
    if not (np.finfo(np.float32).tiny <= power < 1 and beta > 0):
        return None
    # A logarithm alone ignores the rounding of each product, and would accept any beta.
    length = min(int(1.01 * math.log(power) / math.log(beta)) + 2, _MAX_INFERRED_COUNT)
    powers = np.multiply.accumulate(np.full(length, beta, np.float32))
    indices = np.flatnonzero(powers == np.float32(power))
    return int(indices[0]) if len(indices) == 1 else None


def _pop_recorded_count(saved: _resume.SlotsByName, betas: tuple[float, float]) -> int | None:
    """Removes the powers of the betas from `saved`. Returns the count if they all agree on it."""
    counts = set()
    for slot, beta in zip(_POWERS, betas, strict=True):
        powers = {n: to_numpy(s.pop(slot)).item() for n, s in saved.items() if slot in s}
        power = _resume.get_common_step(powers, slot)
        if power is not None and power >= np.finfo(np.float32).tiny:
            counts.add(_infer_count_from_power(power, beta))
    return counts.pop() if len(counts) == 1 else None


def _group_slots_by_parameter(
    state_dict: Mapping[str, Any], name: str | None
) -> _resume.SlotsByName:
    infix = f"_{re.escape(name)}" if name else ""
    pattern = re.compile(rf"(.+?)(?:_fp32_master_\d+)?{infix}_({_SLOTS})_\d+")
    keys = [key for key in state_dict if key not in _NON_SLOT_KEYS]
    matches = {key: match for key in keys if (match := pattern.fullmatch(key))}
    raise_mismatches(
        ("no moment corresponds to the entry", [key for key in keys if key not in matches]),
        (
            "there are several entries for",
            find_duplicates(match.groups() for match in matches.values()),
        ),
        remedy=_resume.format_unsupported_remedy(_SUPPORTED),
    )
    saved: _resume.SlotsByName = {}
    for key, match in matches.items():
        saved.setdefault(match[1], {})[match[2]] = state_dict[key]
    return saved


def read_moments(
    state_dict: Mapping[str, Any],
    params: optax.Params,
    names: Names,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    name: str | None = None,
    count: int | None = None,
) -> Moments:
    """Reads the moments in a Paddle optimizer's `state_dict()`, for `optax_ext.set_moments`.

    Args:
        state_dict: The state of Adam, AdamW, Adamax, Lamb, Momentum, SGD or Adagrad.
        params: The JAX parameters, or their shapes.
        names: The leaf of each parameter's internal `name`, such as `linear_0.w_0`, as for
            `dialects.read_weights`.
        beta1: The optimizer's `beta1`. The count is inferred from the saved powers of the betas.
        beta2: The optimizer's `beta2`.
        name: The optimizer's `name`, if it was given one.
        count: The number of updates so far. Needed where there are no powers (Momentum, SGD,
            Adagrad), and late in a run, when they have underflowed.

    Returns:
        The step count and the moments, as trees like `params`.

    Examples:
        >>> import numpy as np
        >>> from optax_ext import dialects
        >>> saved = {"linear_0.b_0_velocity_0": np.array([0.5])}
        >>> params, names = {"b": np.zeros(1)}, {"linear_0.b_0": "b"}
        >>> moments = dialects.paddle.read_moments(saved, params, names, count=7)
        >>> print(moments.count, moments.trace["b"])
        7 [0.5]
    """
    saved = _group_slots_by_parameter(state_dict, name)
    named = set(list_source_names(names))
    prefixes = tuple(f"{parameter}_" for parameter in named)
    raise_mismatches(
        (
            "the optimizer's own name seems to follow the parameter's in",
            [key for key in saved if key not in named and str(key).startswith(prefixes)],
        ),
        remedy="Pass name=, as the optimizer was given it.",
    )
    betas = float(parse_decay_rate("beta1", beta1)), float(parse_decay_rate("beta2", beta2))
    missing_count_reason = (
        "Paddle saves no step count, and this state_dict has no powers of "
        f"beta1={beta1:g} and beta2={beta2:g} to infer it from: they are absent, have "
        "underflowed, or are those of other betas."
    )
    recorded = _pop_recorded_count(saved, betas)
    slot_fields = _resume.match_slot_fields(saved, _SLOT_LAYOUTS, _SUPPORTED)
    step_count = _resume.resolve_count(recorded, count, missing_count_reason)
    return _resume.build_moments(saved, slot_fields, step_count, params, names)


def read_master_weights(
    state_dict: Mapping[str, Any], params: optax.Params, names: Names
) -> optax.Params:
    """Reads the master weights in a Paddle `state_dict()`, for `set_moments(..., master=)`.

    Args:
        state_dict: The state of an optimizer with `multi_precision=True`.
        params: The JAX parameters, or their shapes.
        names: The leaf of each parameter's internal `name`, as for `read_moments`.

    Returns:
        A float32 tree like `params`, with None for a leaf that has no master copy.

    Examples:
        >>> import numpy as np
        >>> from optax_ext import dialects
        >>> saved = {"master_weights": {"linear_0.b_0": np.float32([1.001])}}
        >>> params, names = {"b": np.ones(1, np.float16)}, {"linear_0.b_0": "b"}
        >>> print(dialects.paddle.read_master_weights(saved, params, names)["b"])
        [1.001]
    """
    if not state_dict.get("master_weights"):
        raise ValueError("this state_dict has no master_weights. Call set_moments without master.")
    # A saved file holds each one as a pair of a name and an array.
    masters = {
        name: tensor[1] if isinstance(tensor, tuple) else tensor
        for name, tensor in state_dict["master_weights"].items()
    }
    named = set(list_source_names(names))
    raise_mismatches(
        ("names has no entry for", [name for name in masters if name not in named]),
        remedy="Give each master weight its leaf.",
    )
    return LeafMapping(params, names).build_tree("the master weight", masters)
