"""Trace-time assertions that the parameters, the gradients and the state match."""

import inspect
from collections.abc import Callable, Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import OptState, Params, Updates

from optax_ext import _optax_compat
from optax_ext._storage.moment_formats import MomentFormat
from optax_ext._storage.weight_formats import UNROUNDED, WeightFormat
from optax_ext._utils import dtypes, trees
from optax_ext._utils.trees import Arrays, Leaves, Path, Tree, format_path

_CONVERSION_REMEDY = (
    "Use the state from this optimizer's init, and transfer a run with "
    "optax_ext.set_moments(tx.init(params), optax_ext.get_moments(old_state))."
)

# Without its decorator, this assertion also runs after `chex.disable_asserts()`.
_assert_equal_shape = inspect.unwrap(chex.assert_equal_shape)


class MismatchError(ValueError, AssertionError):
    """Parameters, gradients and optimizer state disagree at the leaf that the message names.

    It is a `ValueError`, and an `AssertionError` like every failed chex assertion.
    """


def _describe_missing(paths: list[Path], present_in: str, absent_from: str) -> str:
    names = ", ".join(map(format_path, paths[:5]))
    names += f" and {len(paths) - 5} more" if paths[5:] else ""
    return f"{names} is in the {present_in}, but not in the {absent_from}"


def assert_same_paths(
    name: str, actual: Mapping[Path, object], expected_name: str, expected: Mapping[Path, object]
) -> None:
    if actual.keys() != expected.keys():
        missing = [path for path in expected if path not in actual]
        extra = [path for path in actual if path not in expected]
        faults = [(missing, expected_name, name), (extra, name, expected_name)]
        message = "; ".join(_describe_missing(*fault) for fault in faults if fault[0])
        raise MismatchError(f"{message}. They must come from the same model.")


def assert_same_shape(
    path: Path, name: str, actual: Array | jax.ShapeDtypeStruct, expected_name: str, expected: Array
) -> None:
    try:
        _assert_equal_shape([actual, expected])
    except AssertionError as error:
        raise MismatchError(
            f"{name} of {format_path(path)} has shape {actual.shape}, but its {expected_name} has "
            f"{expected.shape}"
        ) from error


def _raise_dtype_mismatch(path: Path, name: str, actual: Array, expected: np.dtype) -> None:
    raise MismatchError(
        f"{name} of {format_path(path)} has dtype {actual.dtype}, but this optimizer keeps "
        f"{expected} for that parameter. {_CONVERSION_REMEDY}"
    )


def validate_params(params: Params) -> None:
    """Rejects a leaf that can be neither trained nor left unchanged."""
    for path, leaf in trees.flatten_by_path(params).items():
        if isinstance(leaf, int | float | complex):
            continue
        dtype = getattr(leaf, "dtype", None)
        if dtype is None:
            kind = f"a {type(leaf).__name__}, not an array"
        elif jnp.issubdtype(dtype, jax.dtypes.prng_key):
            kind = "a random key"
        elif dtypes.is_trainable(dtype) and dtype.itemsize < 2:
            kind = f"{dtype}, which has too few bits to train"
        else:
            continue
        raise MismatchError(
            f"parameter {format_path(path)} is {kind}. Keep it out of the tree that the optimizer "
            "is given, or exclude it with optax.masked."
        )


def validate_gradient_dtype(path: Path, gradient: Array, param_dtype: np.dtype) -> None:
    if dtypes.is_complex(gradient.dtype) and not dtypes.is_complex(param_dtype):
        raise MismatchError(
            f"gradient of {format_path(path)} has dtype {gradient.dtype}, but its parameter is "
            f"real ({param_dtype}). Take the gradient's real part."
        )


def _describe_state(state: OptState) -> str:
    while type(state) is tuple and state:
        state = state[0]
    arrays = [
        f"{field} of {format_path(path)} as {leaf.dtype}"
        for field, tree in getattr(state, "_asdict", dict)().items()
        for path, leaf in list(trees.flatten_by_path(tree).items())[:1]
        if field not in ("count", "ratio_unit", "dither_count", "narrow") and hasattr(leaf, "dtype")
    ]
    return f"{type(state).__name__} ({', '.join(arrays)})" if arrays else type(state).__name__


def validate_state_class(
    name: str, state: OptState, expected: type, make_state: Callable[[], OptState] | None = None
) -> None:
    """Checks the class of `state`. `make_state` builds a correct one for the error message."""
    if isinstance(state, expected):
        return
    if make_state is None or isinstance(state, Mapping):
        raise MismatchError(
            f"{name} was given a {type(state).__name__} as its state, where it keeps a "
            f"{expected.__name__}. Check the order of the arguments, and restore a checkpoint with "
            "init(params) as its target."
        )
    raise MismatchError(
        f"{name} was given a state of another format: {_describe_state(state)}, where it keeps "
        f"{_describe_state(jax.eval_shape(make_state))}. {_CONVERSION_REMEDY}"
    )


def validate_params_are_optional(
    name: str, state: OptState, weight_format: WeightFormat, reason: str | None = None
) -> None:
    """Rejects a call without the parameters if there is a `reason` to need them."""
    # A direction is not rounded. It needs them only for the check of an enclosing Optax chain.
    is_checked = weight_format != UNROUNDED or _optax_compat.is_inside_chain()
    if reason is None and is_checked and weight_format.has_fields(state):
        reason = "some are bfloat16 or float16"
    if reason:
        raise ValueError(
            f"{name} needs the parameters, because {reason}. Call update(gradients, state, params)."
        )


def read_extensions(weight_format: WeightFormat, state: dict[str, Tree], params: Leaves) -> Leaves:
    """The master copy or the residual of each low-precision parameter, checked against it."""
    low_precision = {path: x for path, x in params.items() if x.dtype in dtypes.LOW_PRECISION}
    field = weight_format.fields[0]
    for path, param in low_precision.items() if state[field] is None else ():
        raise MismatchError(
            f"parameter {format_path(path)} has dtype {param.dtype}, but the state was made for "
            f"float32 and has no {field}. Cast before calling init. {_CONVERSION_REMEDY}"
        )
    if state[field] is None or weight_format.extension_field is None:
        return {}
    extensions, name = trees.flatten_by_path(state[field]), f"{field} copy"
    assert_same_paths(f"{field} copies", extensions, "parameters", params)
    for path, param in params.items():
        assert_same_shape(path, "parameter", param, name, extensions[path])
        dtype = weight_format.extension_dtype if path in low_precision else dtypes.PLACEHOLDER
        if extensions[path].dtype != dtype:
            _raise_dtype_mismatch(path, name, extensions[path], dtype)
    return {path: extensions[path] for path in low_precision}


def validate_format_supports(path: Path, moment_format: MomentFormat, dtype: np.dtype) -> None:
    if dtypes.is_complex(dtype) and moment_format.name != "32bit":
        raise ValueError(
            f"parameter {format_path(path)} is complex, which "
            f'moments="{moment_format.name}" cannot store. Use moments="32bit" for it.'
        )


def validate_leaf(
    path: Path,
    moment_format: MomentFormat,
    param_dtype: np.dtype,
    gradient: Array | None,
    stored: Arrays,
    param: Array | None,
) -> None:
    """Checks the gradient, the parameter and the stored moments of one leaf against each other."""
    if param_dtype.kind == "c":
        validate_format_supports(path, moment_format, param_dtype)
    arrays = [x for x in (("gradient", gradient), ("parameter", param)) if x[1] is not None]
    for field, dtype in moment_format.get_dtypes(param_dtype).items():
        for name, array in arrays[:1]:
            assert_same_shape(path, name, array, f"moment {field}", stored[field])  # type: ignore[arg-type]
        if stored[field].dtype != dtype:
            _raise_dtype_mismatch(path, f"moment {field}", stored[field], dtype)
    if gradient is not None and param is not None:
        assert_same_shape(path, "gradient", gradient, "parameter", param)
    if gradient is not None and gradient.dtype != param_dtype:
        validate_gradient_dtype(path, gradient, param_dtype)


def validate_learning_rate(path: Path, learning_rate: Array, shape: tuple[int, ...]) -> None:
    lengths = zip(reversed(learning_rate.shape), reversed(shape), strict=False)
    if learning_rate.ndim > len(shape) or any(n not in (1, length) for n, length in lengths):
        raise MismatchError(
            f"the learning rate has shape {learning_rate.shape}, which does not broadcast to "
            f"{shape}, the shape of {format_path(path)}. Give such leaves rates of their own with "
            "optax.partition."
        )


def _find_none_paths(gradients: Updates) -> dict[Path, None]:
    nodes = trees.flatten_by_path(gradients, is_leaf=lambda node: node is None)
    return {path: None for path, node in nodes.items() if node is None}


def align_gradients(gradients: Updates, name: str, paths: Leaves) -> dict[Path, Array | None]:
    """The gradient at each of `paths`, or None if it is `float0` or under a None."""
    leaves = trees.flatten_by_path(gradients)
    if leaves.keys() != paths.keys():
        none_paths = _find_none_paths(gradients)
        leaves |= {path: None for path in paths if trees.find_prefix(none_paths, path) is not None}
    assert_same_paths("gradients", leaves, name, paths)
    return {
        path: None if (x := leaves[path]) is None or x.dtype == jax.dtypes.float0 else x
        for path in paths
    }


def align_params(params: Params, gradients: Updates, name: str, paths: Leaves) -> Leaves:
    """The parameter at each of `paths`. There may be others where the gradient is None."""
    none_paths = _find_none_paths(gradients)
    leaves = {
        path: param
        for path, param in trees.flatten_by_path(params).items()
        if path in paths or trees.find_prefix(none_paths, path) is None
    }
    assert_same_paths("parameters", leaves, name, paths)
    return leaves
