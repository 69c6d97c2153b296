"""Maps each entry of a PyTorch optimizer's state to the name of its parameter.

An optimizer indexes unnamed parameters in the order that it received them, which may differ from
the model's order. Assuming the model's order could swap the moments of parameters of equal shape.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from optax_ext.dialects._layout import MismatchError, Name, find_duplicates, raise_mismatches
from optax_ext.dialects._resume import SlotsByName
from optax_ext.dialects._tensors import Tensor

Group = Mapping[str, Any]
ParamNames = Iterable[str] | Mapping[str, Tensor]
"""Parameter names in the optimizer's order, or a mapping from each name to its parameter."""

_PARAMETER_SHAPED_SLOTS = ("exp_avg", "momentum_buffer", "sum")
_ORDER_REMEDY = (
    "Pass the optimizer itself instead of its state_dict, with "
    "param_names=dict(model.named_parameters()). Or pass param_names as a list, in the order "
    "that the optimizer was given the parameters, group after group."
)


def _concatenate_groups(groups: Sequence[Group], key: str) -> list[Any]:
    return [entry for group in groups for entry in group.get(key, ())]


def match_names_by_identity(groups: Sequence[Group], tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the tensors in an optimizer's `groups`, in the optimizer's order."""
    name_of = {id(tensor): name for name, tensor in tensors.items()}
    parameters = _concatenate_groups(groups, "params")
    raise_mismatches(
        (
            "param_names does not hold the optimizer's parameter at index",
            [index for index, tensor in enumerate(parameters) if id(tensor) not in name_of],
        ),
        remedy="Pass dict(model.named_parameters()) of the model instance that it trains. "
        "model.state_dict() holds other tensors.",
    )
    return [name_of[id(tensor)] for tensor in parameters]


def _validate_model_order(
    groups: Sequence[Group], state: SlotsByName, param_names: ParamNames
) -> None:
    """Raises unless the shapes prove that `param_names` is in the optimizer's order."""
    keys = _concatenate_groups(groups, "params")
    name_of = dict(zip(keys, param_names, strict=True))
    shapes = {
        name_of[key]: tuple(np.shape(tensor))
        for key, slots in state.items()
        for slot, tensor in slots.items()
        if slot in _PARAMETER_SHAPED_SLOTS
    }
    if isinstance(param_names, Mapping):
        model_shapes = {n: tuple(x.shape) for n, x in param_names.items() if hasattr(x, "shape")}
        mismatched = [
            name for name, shape in shapes.items() if model_shapes.get(name, shape) != shape
        ]
        raise_mismatches(
            ("the optimizer's order is not that of param_names: the shapes differ for", mismatched),
            remedy=_ORDER_REMEDY,
        )
    duplicate_shapes = set(find_duplicates(shapes.values()))
    raise_mismatches(
        (
            "state_dict does not record the order of its parameters, and shapes do not distinguish",
            [name for name, shape in shapes.items() if shape in duplicate_shapes],
        ),
        remedy=_ORDER_REMEDY,
    )


def match_names_by_key(
    groups: Sequence[Group],
    state: SlotsByName,
    param_names: ParamNames | None,
    requested_names: set[Name],
) -> dict[Name, Name]:
    """Returns the name for each key of `state`. `requested_names` are the keys of `names`."""
    keys, recorded = (
        _concatenate_groups(groups, "params"),
        _concatenate_groups(groups, "param_names"),
    )
    if param_names is None and all(isinstance(name, int) for name in requested_names):
        return {}
    ordered = None if param_names is None else list(param_names)
    # `get_optimizer_state_dict` puts names where `state_dict` has indices.
    candidates = [
        x for x in (recorded, keys) if len(x) == len(keys) and all(type(n) is str for n in x)
    ]
    best = max(candidates, key=lambda names: len(requested_names.intersection(names)), default=None)
    if best is not None and (ordered is None or requested_names.issubset(best)):
        ordered = best
    elif ordered is None:
        raise ValueError(
            f"this state_dict identifies its parameters only by index. {_ORDER_REMEDY} "
            "Or use the indices as the keys of names."
        )
    elif len(ordered) != len(keys):
        raise MismatchError(
            f"param_names has {len(ordered)} names, but the optimizer has {len(keys)} "
            f"parameters. {_ORDER_REMEDY}"
        )
    elif isinstance(param_names, Mapping | Set):
        _validate_model_order(groups, state, param_names)
    raise_mismatches(
        ("several parameters are named", find_duplicates(ordered)), remedy="Give them unique names."
    )
    return dict(zip(keys, ordered, strict=True))
