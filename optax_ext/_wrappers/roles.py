"""Determines whether a transformation's output is a gradient, a step, or a rounded step."""

from collections.abc import Iterable

from optax_ext._engine.optimizer import Optimizer
from optax_ext._engine.transformation import AnyTransformation
from optax_ext._optax_compat import Role, UpdateFunction, inspect_update
from optax_ext._optimizers.muon_groups import ScaleByMuon
from optax_ext._storage.weight_formats import UNROUNDED

# Optax's wrappers whose output is a gradient if that of every member is.
_CONTAINERS = {
    *("MultiSteps", "apply_if_finite", "chain", "conditionally_mask", "conditionally_transform"),
    *("flatten", "masked", "named_chain", "partition", "split_real_and_imaginary"),
    "with_extra_args_support",
}


def get_role(update: UpdateFunction, parents: tuple[UpdateFunction, ...] = ()) -> Role:
    """The role of the transformation that has this `update`. An unknown one makes a step."""
    member = inspect_update(update)
    native = member.native.optimizer if isinstance(member.native, ScaleByMuon) else member.native
    if isinstance(native, Optimizer) and native.config.weight_format == UNROUNDED:
        return Role.PREPROCESSOR
    if native is not None:
        return native.role
    if member.is_preprocessor:
        return Role.PREPROCESSOR

    updates = [x for x in member.list_updates() if x not in parents]
    roles = [get_role(x, (*parents, update)) for x in updates]
    if member.factory in ("partition", "with_extra_args_support") and Role.OPTIMIZER in roles:
        pairs = zip(updates, roles, strict=True)
        if all(role is Role.OPTIMIZER or is_set_to_zero(x) for x, role in pairs):
            return Role.OPTIMIZER
    role = _combine_roles(roles)
    is_opaque = role is Role.PREPROCESSOR and member.factory not in _CONTAINERS
    return Role.UNROUNDED_STEP if is_opaque else role


def get_chain_role(members: Iterable[AnyTransformation]) -> Role:
    return _combine_roles([get_role(member.update) for member in members])


def _combine_roles(roles: list[Role]) -> Role:
    if Role.OPTIMIZER in roles or Role.CONTAINS_OPTIMIZER in roles:
        return Role.CONTAINS_OPTIMIZER
    return Role.UNROUNDED_STEP if Role.UNROUNDED_STEP in roles else Role.PREPROCESSOR


def is_set_to_zero(update: UpdateFunction) -> bool:
    member = inspect_update(update)
    if member.factory == "with_extra_args_support":
        return all(map(is_set_to_zero, member.list_updates()))
    return member.factory == "set_to_zero"
