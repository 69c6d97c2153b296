"""Turns Optax's factories and functions into the ones of the same names in `optax_ext`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast, overload

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformationExtraArgs

from optax_ext._engine import arguments
from optax_ext._engine.transformation import AnyTransformation
from optax_ext._optax_compat import Role
from optax_ext._storage.weight_formats import WeightsName
from optax_ext._wrappers.adapter import (
    Float32Adapter,
    StepAdapter,
    adapt_member,
    downcast_like,
    make_optimizer_adapter,
    upcast_tree,
)
from optax_ext._wrappers.roles import get_role

_WEIGHTS_NOTE = (
    'It is correct for bfloat16 and float16 parameters. The keyword `weights` is `"master"` (the '
    'default), `"stochastic"` or `"residual"`, as for `optax_ext.adam`.'
)
_FLOAT32_NOTE = "It computes in float32 if it is given bfloat16 or float16 arrays."
_STEP_NOTE = (
    "Outside a chain it is an optimizer: for bfloat16 and float16 parameters it keeps a master "
    "copy, and `update` needs the parameters."
)


class OptimizerFactory[**P](Protocol):
    """A factory with the parameters of Optax's, and the keyword `weights`."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> GradientTransformationExtraArgs: ...

    @overload
    def __call__(
        self, *args: Any, weights: WeightsName, **kwargs: Any
    ) -> GradientTransformationExtraArgs: ...


def _find_public_name(original: Callable[..., object]) -> tuple[str, str]:
    """The submodule, such as ".contrib", and the name under which Optax exports `original`."""
    for submodule in ("", "contrib", "tree_utils", "projections"):
        exports = vars(getattr(optax, submodule) if submodule else optax)
        if names := [name for name, value in exports.items() if value is original]:
            own_name = getattr(original, "__name__", "")
            return submodule and f".{submodule}", own_name if own_name in names else names[0]
    raise ValueError(f"{original!r} is not a public name of Optax.")


def _copy_metadata(function: Any, original: Callable[..., object], note: str) -> Any:
    """Gives `function` the name, signature and docstring of `original`, plus its own `weights`."""
    own_parameters, signature = inspect.signature(function).parameters, inspect.signature(original)
    submodule, name = _find_public_name(original)
    function.__module__ = f"optax_ext{submodule}"
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`optax{submodule}.{name}`. {note}\n\n{inspect.getdoc(original) or ''}"
    function.__wrapped__ = original
    if "weights" in own_parameters:
        parameters = [*signature.parameters.values(), own_parameters["weights"]]
        function.__signature__ = signature.replace(parameters=parameters)
    return function


def adapt_optimizer[**P](factory: Callable[P, AnyTransformation]) -> OptimizerFactory[P]:
    """For an optimizer, or a wrapper that changes its members' steps or parameters.

    The whole result runs in float32. Its output is rounded onto the weights, unless the factory
    only wraps preprocessors.
    """
    _, name = _find_public_name(factory)

    def build_transformation(
        *args: Any, weights: WeightsName = "master", **kwargs: Any
    ) -> AnyTransformation:
        tx = arguments.parse_transformation(factory(*args, **kwargs))
        if is_wrapper and weights == "master" and get_role(tx.update) is Role.PREPROCESSOR:
            return Float32Adapter(name, tx).to_optax()
        return make_optimizer_adapter(name, tx, weights).to_optax()

    is_wrapper = next(iter(inspect.signature(factory).parameters)) in ("inner", "args")
    return _copy_metadata(build_transformation, factory, _WEIGHTS_NOTE)


def adapt_selector[**P](factory: Callable[P, AnyTransformation]) -> OptimizerFactory[P]:
    """For a wrapper that selects leaves for the transformations in its first argument.

    Each of those is adapted separately, so that the groups may have different weight formats.
    """
    _, name = _find_public_name(factory)

    def build_transformation(
        *args: Any, weights: WeightsName = "master", **kwargs: Any
    ) -> AnyTransformation:
        if weights != "master":
            return make_optimizer_adapter(name, factory(*args, **kwargs), weights).to_optax()
        bound = inspect.signature(factory).bind(*args, **kwargs)
        parameter, value = next(iter(bound.arguments.items()))
        adapt = functools.partial(adapt_member, name)
        bound.arguments[parameter] = (
            {label: adapt(tx) for label, tx in value.items()}
            if isinstance(value, Mapping)
            else adapt(value)
        )
        return factory(*bound.args, **bound.kwargs)

    return _copy_metadata(build_transformation, factory, _WEIGHTS_NOTE)


def adapt_transformation[**P](
    factory: Callable[P, AnyTransformation], *, makes_steps: bool = False
) -> Callable[P, GradientTransformationExtraArgs]:
    """For a member of a chain. With `makes_steps`, it is an optimizer when it is used alone."""
    _, name = _find_public_name(factory)

    def build_transformation(*args: P.args, **kwargs: P.kwargs) -> GradientTransformationExtraArgs:
        tx = arguments.parse_transformation(factory(*args, **kwargs))
        if makes_steps and get_role(tx.update) is Role.UNROUNDED_STEP:
            return StepAdapter(name, tx, None).to_optax()
        return Float32Adapter(name, tx).to_optax()

    return _copy_metadata(
        build_transformation, factory, _STEP_NOTE if makes_steps else _FLOAT32_NOTE
    )


def adapt_function[**P, Result](
    function: Callable[P, Result], *, keeps_dtypes: bool = False
) -> Callable[P, Result]:
    """For a function that sums over a tree, or updates a moving average.

    The result is float32, unless `keeps_dtypes` says that it is a tree like the first argument.
    """
    first_name = next(iter(inspect.signature(function).parameters))

    def call_in_float32(*args: P.args, **kwargs: P.kwargs) -> Result:
        float32_args, float32_kwargs = upcast_tree((args, kwargs))
        result = function(*float32_args, **float32_kwargs)
        return (
            downcast_like(result, args[0] if args else kwargs[first_name])
            if keeps_dtypes
            else result
        )

    return _copy_metadata(call_in_float32, function, _FLOAT32_NOTE)


def with_optax_labels[Factory: Callable[..., AnyTransformation]](muon: Factory) -> Factory:
    """`muon` with Optax's default: it takes every leaf of rank 2, and AdamW takes the others."""

    def select_matrices(params: optax.Params) -> optax.Params:
        numbers = optax.contrib.MuonDimensionNumbers()
        return jax.tree.map(lambda x: numbers if jnp.ndim(x) == 2 else None, params)

    @functools.wraps(muon)
    def build_transformation(*args: Any, **kwargs: Any) -> AnyTransformation:
        if all(kwargs.get(x) is None for x in ("muon_weight_dimension_numbers", "layer_axes")):
            kwargs["muon_weight_dimension_numbers"] = select_matrices
        return muon(*args, **kwargs)

    build_transformation.__module__ = "optax_ext.contrib"
    build_transformation.__doc__ = (
        "`optax_ext.muon`, except that by default it orthogonalizes exactly the leaves of rank 2, "
        f"as `optax.contrib.muon` does.\n\n{inspect.getdoc(muon)}"
    )
    return cast(Factory, build_transformation)
