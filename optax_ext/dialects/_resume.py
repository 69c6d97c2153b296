"""Builds a `Moments` from slots, a framework's state tensors. Every `read_moments` uses this."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._conversion.get_moments import Moments
from optax_ext.dialects._layout import (
    LeafMapping,
    MismatchError,
    Name,
    Names,
    format_names,
    raise_mismatches,
)
from optax_ext.dialects._settings import parse_step_number
from optax_ext.dialects._tensors import Tensor

SlotsByName = dict[Name, dict[str, Tensor]]
"""The tensors of each parameter, by the framework's names for the parameter and the slot."""

SlotFields = Mapping[str, str]
"""One optimizer's slots: the framework's names, and the fields of `Moments` that they fill."""

INFINITY_NORM = "infinity_norm"
"""The field name in `SlotFields` for Adamax's `nu`."""


def get_common_step[Step: (int, float)](
    steps: Mapping[Name, Step], label: str = "step"
) -> Step | None:
    """Returns the value that all parameters share, or None if `steps` is empty."""
    names_by_step: dict[Step, list[Name]] = {}
    for name, step in steps.items():
        names_by_step.setdefault(step, []).append(name)
    if len(names_by_step) > 1:
        summary = "; ".join(
            f"{label} {step} for {format_names(names, 4)}" for step, names in names_by_step.items()
        )
        raise MismatchError(
            f"the parameters have taken different numbers of steps: {summary}. A dialect "
            "has one count for all leaves. Remove the other parameters from the saved state "
            "and from names, and read each group separately, for a separate optimizer."
        )
    return next(iter(names_by_step), None)


def resolve_count(recorded: int | None, given: int | None, missing_reason: str) -> int | jax.Array:
    if given is None:
        if recorded is None:
            raise ValueError(f"{missing_reason} Pass count=, the number of updates so far.")
        return recorded
    count = parse_step_number("count", given)
    if recorded is not None and recorded != count:
        raise MismatchError(
            f"count is {count}, but the state has taken {recorded} steps. Omit count."
        )
    return count


def match_slot_fields(
    saved: SlotsByName, candidates: Sequence[SlotFields], supported: str
) -> SlotFields:
    """Returns the candidate that matches every parameter's slots, or `{}` if there are none."""
    slots = {slot for tensors in saved.values() for slot in tensors}
    if not slots:
        return {}
    slot_fields = min(candidates, key=lambda slot_fields: len(slots ^ slot_fields.keys()))
    raise_mismatches(
        ("the state lacks", [f"{n}: {s}" for n in saved for s in slot_fields if s not in saved[n]]),
        (
            "no moment corresponds to",
            [f"{n}: {s}" for n in saved for s in saved[n] if s not in slot_fields],
        ),
        remedy=format_unsupported_remedy(supported),
    )
    return slot_fields


def format_unsupported_remedy(supported: str) -> str:
    """Returns the remedy for the state of an optimizer that has no dialect."""
    return (
        f"Only the whole state of one {supported} can be resumed. For any other optimizer, move "
        "the weights with read_weights and start from a new state."
    )


def build_moments(
    saved: SlotsByName,
    slot_fields: SlotFields,
    count: int | jax.Array,
    params: optax.Params,
    names: Names,
) -> Moments:
    mapping, count = LeafMapping(params, names), jnp.asarray(count, jnp.int32)
    if not slot_fields:
        return Moments(count)
    mapping.validate_names("the optimizer's state", saved)
    trees = {
        field: mapping.build_tree(slot, {name: tensors[slot] for name, tensors in saved.items()})
        for slot, field in slot_fields.items()
    }
    if INFINITY_NORM in trees:
        return Moments(count, trees["mu"], trees[INFINITY_NORM], infinity_norm=True)
    return Moments(count, **trees, infinity_norm=False if "nu" in trees else None)
