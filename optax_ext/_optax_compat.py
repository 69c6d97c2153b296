"""Everything that depends on Optax's internals: what encloses a call, and what a wrapper contains.

Optax does not tell a transformation what encloses it, so this module reads the call stack while
tracing. It relies on the public names of Optax's factories and of their parameters.

The update of a bfloat16 or float16 leaf is the exact distance to a neighbouring value, so any later
change loses the step, and earlier arithmetic in that dtype may lose the gradient. Every Optax name
has a correct form in `optax_ext`, so Optax's own chains and wrappers are only accepted or rejected.
"""

import enum
import gc
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import OptState, Params, Updates

from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Path, Tree

type UpdateFunction = Callable[..., Tree]

CONTAINER_STATES = (optax.MaskedState, optax.PartitionState, optax.InjectStatefulHyperparamsState)
"""The states of wrappers that pass their members' states through unchanged."""

_CHAINS = {"chain", "named_chain"}
_CONTAINERS = _CHAINS | {"masked", "partition", "with_extra_args_support"}
_UPDATE_PRESERVING = _CONTAINERS | {
    *("MultiSteps", "apply_if_finite", "conditionally_mask", "flatten", "inject_hyperparams"),
    "split_real_and_imaginary",
}
_WITHOUT_ARITHMETIC = {"clip", "identity", "set_to_zero", "zero_nans"}
# These round a sum over all leaves, or a sum of the gradient and a much smaller term.
_LOSSY_IN_BFLOAT16 = {
    *("add_decayed_weights", "clip_by_global_norm", "differentially_private_aggregate"),
    *("normalize", "normalize_by_update_norm"),
}
_PREPROCESSOR = re.compile(
    r"adaptive_grad_clip|add_.*|apply_every|centralize|clip.*|differentially_private_aggregate|ema"
    r"|identity|monitor|normalize|set_to_zero|snapshot|trace|zero_nans"
    r"|scale_by_(?!schedule|cocob|madgrad|.*linesearch).*"
)


class Role(enum.Enum):
    """What the output of a transformation is."""

    PREPROCESSOR = "a gradient or a direction, to which no learning rate has been applied"
    UNROUNDED_STEP = "a step that still has to be rounded onto the weight"
    CONTAINS_OPTIMIZER = "a step that an optimizer of this library rounds, for some leaves at least"
    OPTIMIZER = "a step that is rounded for every leaf"


class NativeTransformation:
    """The base class of this library's transformations."""

    @property
    def role(self) -> Role:
        return Role.OPTIMIZER

    @property
    def rounds_updates(self) -> bool:
        """Whether the updates of some low-precision parameters are rounded onto them."""
        return self.role in (Role.OPTIMIZER, Role.CONTAINS_OPTIMIZER)


def is_prefix_function(prefix: Tree) -> bool:
    """Whether `prefix` is a function that returns a tree. A module is a callable tree."""
    is_empty_entry = lambda node: node is None or (type(node) is tuple and not node)  # noqa: E731
    # The arguments of a `Partial` are an empty tuple too.
    is_partial = isinstance(prefix, jax.tree_util.Partial)
    leaves = [] if is_partial else jax.tree.leaves(prefix, is_leaf=is_empty_entry)
    return callable(prefix) and all(map(callable, leaves))


class Member(NamedTuple):
    """An `update` function, seen through `jit` and `partial`.

    Attributes:
        factory: The name of the Optax factory that made it, or "".
        native: The transformation of this library whose method it is, if any.
        variables: What it closes over, or the attributes of the object whose method it is.
        code: Its code, if it is a Python function.
    """

    factory: str
    native: NativeTransformation | None
    variables: Mapping[str, Any]
    code: CodeType | None

    @property
    def is_preprocessor(self) -> bool:
        """Whether this is one of Optax's transformations that apply no learning rate."""
        return bool(_PREPROCESSOR.fullmatch(self.factory))

    @property
    def is_optimizer(self) -> bool:
        return self.native is not None and self.native.rounds_updates

    def list_updates(self) -> list[UpdateFunction]:
        """The `update` of each transformation directly inside this one."""
        has_functions = self.factory == "chain"
        return [x for value in self.variables.values() for x in _find_updates(value, has_functions)]


def _find_updates(value: Any, has_functions: bool) -> list[UpdateFunction]:
    if isinstance(value, optax.GradientTransformation | optax.MultiSteps | NativeTransformation):
        return [value.update]  # type: ignore[union-attr]
    if type(value) in (tuple, list, dict):
        entries = value.values() if type(value) is dict else value
        return [x for entry in entries for x in _find_updates(entry, has_functions)]
    return [value] if has_functions and callable(value) else []


def inspect_update(update: Any) -> Member:
    owner = None
    while not isinstance(update, FunctionType):
        owner = getattr(update, "__self__", None)
        wrapped = (getattr(update, name, None) for name in ("__func__", "func", "__wrapped__"))
        if (update := next(filter(None, wrapped), None)) is None:
            return Member("", None, {}, None)
    code, is_optax = update.__code__, update.__globals__.get("__name__", "").startswith("optax.")
    cells = zip(code.co_freevars, update.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    variables = getattr(owner, "__dict__", closure)
    native = owner if isinstance(owner, NativeTransformation) else None
    return Member(code.co_qualname.partition(".")[0] if is_optax else "", native, variables, code)


class _Caller(NamedTuple):
    """A call in progress to a function of Optax.

    Attributes:
        member: That function.
        arguments: Its positional arguments.
        hyperparams: For `inject_hyperparams`, the injected values and schedules, as named pairs.
        inner_frames: The calls in progress inside it, and last its own.
    """

    member: Member
    arguments: list[Any]
    hyperparams: list[tuple[str, object]]
    inner_frames: list[FrameType]

    @property
    def qualified_name(self) -> str:
        return self.inner_frames[-1].f_code.co_qualname

    @property
    def is_helper(self) -> bool:
        """Whether this is a function or a generator inside a factory's `init` or `update`."""
        return self.qualified_name.count("<locals>") > 1

    def is_running(self, member: Member) -> bool:
        """Whether this call is inside `member`, and not another closure over the same code."""
        return any(
            all(frame.f_locals.get(x) is member.variables.get(x) for x in frame.f_code.co_freevars)
            for frame in self.inner_frames
            if frame.f_code is member.code
        )


def _list_callers() -> list[_Caller]:
    """The calls to Optax that are in progress, innermost first."""
    frame: Any = inspect.currentframe()
    frame, frames, callers = frame.f_back, [], []
    while frame := frame.f_back:
        frames.append(frame)
        code = frame.f_code
        if frame.f_globals.get("__name__", "").startswith("optax."):
            values, factory = dict(frame.f_locals), code.co_qualname.partition(".")[0]
            member = Member(factory, None, {x: values.get(x) for x in code.co_freevars}, code)
            names, _, keywords_name = inspect.getargs(code)
            arguments = [values.pop(name, None) for name in names]
            values.pop(keywords_name or "", None)
            tables = values.values() if factory == "inject_hyperparams" else ()
            hyperparams = [item for x in tables if type(x) is dict for item in x.items()]
            callers.append(_Caller(member, arguments, hyperparams, frames.copy()))
    return callers


def is_inside_chain() -> bool:
    """Whether the caller runs inside one of Optax's own chains."""
    return any(caller.member.factory in _CHAINS for caller in _list_callers())


def was_injected(argument: str) -> bool:
    """Whether an enclosing `inject_hyperparams` took `argument` for a schedule or a number."""
    return any(
        name == argument and isinstance(value, optax.schedules.StatefulSchedule | jax.Array)
        for caller in _list_callers()
        for name, value in caller.hyperparams
    )


def find_mapped_state() -> OptState:
    """The state given to `tree_map_params`, which is calling `init` to learn its structure."""
    callers = (x for x in _list_callers() if x.member.factory == "tree_map_params")
    return next((caller.arguments[2] for caller in callers), None)


def find_selectors(update: UpdateFunction) -> Iterator[Callable[[Params], Tree]]:
    """Every mask function and label function inside a transformation."""
    member = inspect_update(update)
    tables = [member.variables, *(x for x in member.variables.values() if type(x) is dict)]
    for name, value in (item for table in tables for item in table.items()):
        if re.fullmatch(r"(.*_)?mask|param_labels", str(name)) and is_prefix_function(value):
            yield value
    for inner_update in member.list_updates() if member.factory or member.native else ():
        yield from find_selectors(inner_update)


def validate_init(name: str, params: Params) -> None:
    """Rejects an enclosing Optax wrapper that is incorrect for a low-precision parameter."""
    for caller in _list_callers():
        if caller.member.factory == "flatten" and dtypes.has_low_precision(caller.arguments[0]):
            _raise_composition_error(name, caller, caller.arguments[0], "hides that dtype")
        _validate_wrapper(name, caller, params)
        # A jitted `update` that has been traced before runs no Python, so it is checked here.
        update = dtypes.has_low_precision(params) and _find_paired_update(caller)
        if update and _contains_jit(update):
            member, all_params = inspect_update(update), caller.arguments[-1]
            _validate_multi_steps(name, caller, params)
            if member.factory in _CHAINS:
                caller = caller._replace(member=member, arguments=[all_params, (), all_params])
                _validate_members(name, caller, params, params)


def _find_paired_update(caller: _Caller) -> UpdateFunction | None:
    """The `update` that belongs to the `init` of `caller`. For a chain, this scans the heap."""
    if caller.member.factory not in _CHAINS or caller.is_helper:
        return next((x.update for x in caller.arguments if isinstance(x, optax.MultiSteps)), None)
    functions = (x for x in gc.get_referrers(caller.member.code) if isinstance(x, FunctionType))
    owners = gc.get_referrers(*(x for x in functions if caller.is_running(inspect_update(x))))
    return next((x.update for x in owners if isinstance(x, optax.GradientTransformation)), None)


def _contains_jit(update: UpdateFunction) -> bool:
    member = inspect_update(update)
    updates = member.list_updates() if member.factory else []
    return hasattr(update, "lower") or any(map(_contains_jit, updates))


def validate_update(name: str, params: Params | None, gradients: Updates) -> None:
    """Rejects any enclosing Optax code that is incorrect for a low-precision parameter."""
    for caller in _list_callers():
        _validate_wrapper(name, caller, params)
        if caller.member.factory == "MultiSteps":
            _validate_multi_steps(name, caller, _select_low_precision(params, gradients))
        if caller.member.factory in (*_CHAINS, "partition") and not caller.is_helper:
            _validate_members(name, caller, params, gradients)


def _raise_composition_error(name: str, caller: _Caller, params: Params, fault: str) -> None:
    """Raises an error for the first low-precision leaf of `params`, if there is one."""
    factory = caller.member.factory
    public_name = factory if hasattr(optax, factory) else f"contrib.{factory}"
    for path, leaf in trees.flatten_by_path(params).items():
        if dtypes.has_low_precision(leaf):
            raise ValueError(
                f"{trees.format_path(path)} is {leaf.dtype}, and {name} is inside "
                f"optax.{public_name}, which {fault}. Write optax_ext.{public_name} for "
                f"optax.{public_name}, or use `import optax_ext as optax`."
            )


def _validate_wrapper(name: str, caller: _Caller, params: Params) -> None:
    # Functions such as `microbatch` also call user code, but are not transformations.
    is_wrapper = re.search("init|update", caller.qualified_name)
    if is_wrapper and caller.member.factory not in _UPDATE_PRESERVING:
        _raise_composition_error(name, caller, params, "may change the rounded updates")
    # In this library's `inject_hyperparams`, only an explicit `hyperparam_dtype` rounds them.
    is_native = hasattr(caller.member.variables.get("inner_factory"), "upcasts_arguments")
    if not is_native and dtypes.has_low_precision([value for _, value in caller.hyperparams]):
        fault = "rounds the hyperparameters to that dtype without hyperparam_dtype=jnp.float32"
        _raise_composition_error(name, caller, params, fault)


def _keep_paths(params: Params, paths: set[Path]) -> Params:
    others = trees.flatten_by_path(params).keys() - paths
    return trees.replace_leaves(params, dict.fromkeys(others))


def _select_low_precision(params: Params, gradients: Updates) -> Params:
    """The parameters whose gradients have, or were upcast from, a low-precision dtype."""
    leaves = trees.flatten_by_path(trees.filter_arrays(params))
    paths = {
        path
        for path, gradient in trees.flatten_by_path(gradients).items()
        if dtypes.has_low_precision(leaves.get(path))
        and hasattr(gradient, "dtype")
        and dtypes.get_update_dtype(gradient, leaves[path].dtype) in dtypes.LOW_PRECISION
    }
    return _keep_paths(params, paths)


def _validate_multi_steps(name: str, caller: _Caller, params: Params) -> None:
    for wrapper in (x for x in caller.arguments[:1] if isinstance(x, optax.MultiSteps)):
        dtype, skip_function = wrapper._accumulator_dtype, wrapper._should_skip_update_fn
        if dtype is None or dtype in dtypes.LOW_PRECISION:
            _raise_composition_error(name, caller, params, "accumulates in that dtype")
        has_sums = inspect_update(skip_function).factory not in ("MultiSteps", "skip_not_finite")
        if has_sums or not wrapper._use_grad_mean:
            float16 = jax.tree.map(lambda x: x if x.dtype == jnp.float16 else None, params)
            _raise_composition_error(name, caller, float16, "has sums that may overflow it")


def _flatten_members(member: Member, params: Params) -> Iterator[tuple[Member, Params]]:
    """The innermost members in order of execution, each with the parameters that it receives."""
    variables, updates = member.variables, member.list_updates()
    selections = [params] * len(updates)
    if member.factory in ("masked", "partition"):
        labels = variables["mask" if member.factory == "masked" else "param_labels"]
        labels = labels(params) if is_prefix_function(labels) else labels
        selections = [
            jax.tree.map(lambda x, p, y=label: p if x == y else optax.MaskedNode(), labels, params)
            for label in variables.get("transforms", [True])
        ]
    if member.factory == "inject_hyperparams":
        yield member._replace(factory=inspect_update(variables["inner_factory"]).factory), params
    elif member.is_optimizer or not updates or not (member.factory or member.native):
        yield member, params
    else:
        for update, selection in zip(updates, selections, strict=True):
            yield from _flatten_members(inspect_update(update), selection)


def _validate_members(name: str, caller: _Caller, params: Params, gradients: Updates) -> None:
    """Follows each low-precision leaf through the members of a chain or a partition."""
    _, state, all_params = caller.arguments[:3]
    leaves = trees.flatten_by_path(all_params)
    if not dtypes.has_low_precision(all_params):
        return

    def reject_paths(paths: set[Path], fault: str) -> None:
        _raise_composition_error(name, caller, _keep_paths(all_params, paths), fault)

    # The paths of the leaves whose update has each property so far.
    rounded, unrounded, frozen, lossy = (set[Path]() for _ in range(4))
    for member, selection in _flatten_members(caller.member, all_params):
        paths = trees.flatten_by_path(selection).keys() - frozen
        if member.factory not in ("identity", "set_to_zero"):
            reject_paths(paths & rounded, "has a later member that changes the rounded update")
        if member.factory == "set_to_zero":
            frozen |= paths
        elif member.is_optimizer or (not member.native and caller.is_running(member)):
            rounded |= paths
        elif member.factory not in _WITHOUT_ARITHMETIC and not member.native:
            is_lossy = member.factory in _LOSSY_IN_BFLOAT16
            lossy |= {p for p in paths if is_lossy or jnp.result_type(leaves[p]) == jnp.float16}
            unrounded |= paths if member.factory and not member.is_preprocessor else set()
    reject_paths(unrounded - rounded - frozen, "has an Optax optimizer that loses small steps")
    if caller.member.factory not in _CHAINS:
        return

    states = list(state.values() if isinstance(state, Mapping) else state)[:-1]
    if dtypes.has_low_precision(jax.tree.map(_remove_safe_state, states, is_leaf=_is_safe_state)):
        reject_paths(rounded, "has a member whose state has that dtype")
    lossy &= trees.flatten_by_path(params).keys()
    if dtypes.has_low_precision([leaves[path] for path in lossy]):
        # A float32 gradient is safe, unless a member would make one from a low-precision gradient.
        probe = _probe_gradients(caller.member, states, all_params)
        safe = set(trees.flatten_by_path(_select_low_precision(params, probe)))
        safe -= trees.flatten_by_path(_select_low_precision(params, gradients)).keys()
        reject_paths(lossy - safe, "has a member that loses part of a gradient in that dtype")


def _probe_gradients(chain: Member, states: list[OptState], params: Params) -> Updates:
    """The abstract gradients that reach a chain's optimizer if they enter in `params`' dtypes."""

    def is_preprocessing(update: UpdateFunction) -> bool:
        return not any(x.is_optimizer for x, _ in _flatten_members(inspect_update(update), params))

    def run_members(params: Params, states: list[OptState]) -> Updates:
        gradients, updates = (
            params,
            itertools.takewhile(is_preprocessing, chain.list_updates()[:-1]),
        )
        for update, state in zip(updates, states, strict=False):
            gradients, _ = update(gradients, state, params)
        return gradients

    try:
        return jax.eval_shape(run_members, trees.filter_arrays(params), states)
    except (TypeError, ValueError):  # A member needs extra arguments, so nothing is known.
        return None


def _is_safe_state(node: object) -> bool:
    """Whether `node` is this library's, or a measurement that each step replaces."""
    return hasattr(node, "_layout") or type(node) in (optax.SnapshotState, optax.MonitorState)


def _remove_safe_state(node: OptState) -> OptState:
    return getattr(node, "measure_states", None) if _is_safe_state(node) else node
