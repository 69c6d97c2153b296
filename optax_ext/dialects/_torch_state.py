"""Reads the `state_dict()` of a PyTorch optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import optax

from optax_ext._conversion.get_moments import Moments
from optax_ext.dialects import _resume
from optax_ext.dialects._layout import MismatchError, Names, list_source_names
from optax_ext.dialects._tensors import to_numpy
from optax_ext.dialects._torch_names import (
    Group,
    ParamNames,
    match_names_by_identity,
    match_names_by_key,
)

_SUPPORTED = "Adam, AdamW, Adamax, SGD or Adagrad"
_SLOT_LAYOUTS = (
    {"exp_avg": "mu", "exp_avg_sq": "nu"},
    {"exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "raw_nu_max"},
    {"exp_avg": "mu", "exp_inf": _resume.INFINITY_NORM},
    {"momentum_buffer": "trace"},
    {"sum": "sum_of_squares"},
)
# Other optimizers have the same slots as Adam and SGD. Their parameter groups have the first key
# listed here, but not the second.
_AMBIGUOUS_SLOTS = {
    "exp_avg_sq": ("betas", "amsgrad", "Adam", "RAdam or SparseAdam"),
    "momentum_buffer": ("momentum", "dampening", "SGD", "Muon"),
}


class Optimizer(Protocol):
    """The attributes of `torch.optim.Optimizer` that `read_moments` uses."""

    param_groups: list[dict[str, Any]]

    def state_dict(self) -> dict[str, Any]: ...


def _validate_optimizer_class(slot_fields: _resume.SlotFields, groups: Sequence[Group]) -> None:
    for slot, (common_key, unique_key, expected_class, other_classes) in _AMBIGUOUS_SLOTS.items():
        if slot in slot_fields and any(
            common_key in group and unique_key not in group for group in groups
        ):
            raise MismatchError(
                f"a param group has no {unique_key!r}, so this state is not from PyTorch's "
                f"{expected_class} but from an optimizer with the same slots, such as "
                f"{other_classes}. {_resume.format_unsupported_remedy(_SUPPORTED)} If its rule is "
                f"{expected_class}'s, add {unique_key!r} to each group."
            )


def read_moments(
    state_dict: Mapping[str, Any] | Optimizer,
    params: optax.Params,
    names: Names,
    *,
    param_names: ParamNames | None = None,
    count: int | None = None,
) -> Moments:
    """Reads the moments of a PyTorch optimizer, for `optax_ext.set_moments`.

    Args:
        state_dict: An Adam, AdamW, Adamax, SGD or Adagrad, its `state_dict()`, or the result of
            `get_optimizer_state_dict`. `DTensor`s are gathered, so all processes must call this.
        params: The JAX parameters, or their shapes.
        names: The leaf of each parameter name or index, as for `dialects.read_weights`.
        param_names: Needed if the state has no names. With the optimizer itself, pass
            `dict(model.named_parameters())`. With a `state_dict()`, list the names in the order
            that the optimizer was given the parameters, group after group.
        count: The number of updates so far. Needed for SGD, which does not record it.

    Returns:
        The step count and the moments, as trees like `params`.

    Examples:
        >>> import numpy as np, torch
        >>> from optax_ext import dialects
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.Adam(model.named_parameters(), betas=(0.5, 0.75))
        >>> model(torch.tensor([4.0])).backward()
        >>> optimizer.step()
        >>> params, names = {"w": np.zeros((1, 1))}, {"weight": ("w", "kernel")}
        >>> moments = dialects.torch.read_moments(optimizer.state_dict(), params, names)
        >>> print(moments.count, moments.mu["w"], moments.nu["w"])
        1 [[2.]] [[4.]]
    """
    if not isinstance(state_dict, Mapping) and hasattr(state_dict, "param_groups"):
        if isinstance(param_names, Mapping):
            param_names = match_names_by_identity(state_dict.param_groups, param_names)
        state_dict = state_dict.state_dict()
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            'state_dict must have the keys "state" and "param_groups". Pass the optimizer or its '
            "state_dict(), not the model's, a whole checkpoint or a flattened one."
        )
    groups = state_dict["param_groups"]
    state = {
        key: {slot: x for slot, x in slots.items() if x is not None}
        for key, slots in state_dict["state"].items()
    }
    name_of = match_names_by_key(groups, state, param_names, set(list_source_names(names)))
    saved = {name_of.get(key, key): slots for key, slots in state.items()}
    steps = {name: int(to_numpy(x.pop("step")).item()) for name, x in saved.items() if "step" in x}
    slot_fields = _resume.match_slot_fields(saved, _SLOT_LAYOUTS, _SUPPORTED)
    _validate_optimizer_class(slot_fields, groups)
    missing_count_reason = (
        "this state_dict holds no step count: it is SGD's, or from before the first step."
    )
    step_count = _resume.resolve_count(_resume.get_common_step(steps), count, missing_count_reason)
    return _resume.build_moments(saved, slot_fields, step_count, params, names)
