"""The interface for writing an optimizer: its mathematics for one parameter, and nothing else.

`optax_ext.make_optimizer` turns a rule into an optimizer. The functions exported here are the
arithmetic that the built-in rules use. They are optional, and some compile to faster code on a GPU.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, Self

import jax
import numpy as np
import optax
from jax import Array

from optax_ext._utils.arithmetic import (
    Scalar,
    abs_square,
    compute_bias_correction,
    divide_by_positive,
    safe_sqrt,
    update_average,
)
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape
from optax_ext._utils.trees import Arrays, pytree_dataclass

__all__ = [
    "MomentPair",
    "StateSpec",
    "TrustRatio",
    "UpdateRule",
    "WeightDecay",
    "abs_square",
    "compute_bias_correction",
    "divide_by_positive",
    "safe_sqrt",
    "update_average",
]

StateKind = Literal["signed", "nonnegative", "float32"]
"""The kind of a state array, which selects its storage. See `StateSpec`."""

DecayMode = Literal["decoupled", "cautious", "l2", "before", "after", "shrink"]
"""The point of the step at which weight decay applies. See `WeightDecay`."""


@dataclasses.dataclass(frozen=True)
class StateSpec:
    """Describes one array that a rule keeps for each parameter.

    Attributes:
        kind: `"signed"` and `"nonnegative"` arrays are stored in the format that `moments` selects.
            A `"float32"` array is never packed.
        shape: By default, that of the parameter. A `"float32"` array of a rule that is not
            elementwise may have another: a tuple, or a function from the shape of one layer to a
            tuple, or to None if that parameter does not need the array.
        initial_value: A number, or a function from one layer of the parameter, in float32, to the
            array.
        min_bits: With 16, the array keeps 16 bits an element under `moments="8bit"`. Choose that
            for an average whose decay rate is above about 0.99.
        column_scales: Whether a `"signed"` array in 8 bits has a scale for each column, besides one
            for each row. An array whose columns are normalized already does not need them.
    """

    kind: StateKind
    shape: Shape | Callable[[Shape], Shape | None] | None = None
    initial_value: Scalar | Callable[[Array], Array] = 0.0
    min_bits: Literal[8, 16] = 8
    column_scales: bool = True


@dataclasses.dataclass(frozen=True)
class MomentPair:
    """Declares that the arrays `mu` and `nu` are moments like Adam's, which may share one integer.

    That integer stores the magnitude, which is the root of `nu`, and the ratio of `mu` to it. It
    needs no scales, so it is faster than two separate arrays of the same size.

    Attributes:
        b1: The decay rate of `mu`.
        b2: The decay rate of `nu`.
        min_divisor: The least value that the rule divides `mu` by, which is usually its `eps`.
        infinity_norm: Whether `nu` is itself the magnitude, a decayed maximum as in Adamax.
    """

    b1: Scalar
    b2: Scalar
    min_divisor: Scalar
    infinity_norm: bool = False


class UpdateRule(abc.ABC):
    """The mathematics of an optimizer for one parameter.

    Write a subclass as a frozen dataclass whose fields are the hyperparameters. Any field may be
    traced, and a callable field is a schedule: the methods see its value for the current step. Each
    step calls `update_state`, then `compute_direction`, and moves the weight by
    `-learning_rate * (direction + weight_decay * param)`.

    Both methods take the same arguments. `state` is a dict with an array for each of `state_specs`.
    `grad` and `param` have the shape of the parameter, and `param` is None if `update` was called
    without the parameters. `count` is the step number as a float, starting at 1. All are float32,
    or wider if the parameter is.

    Attributes:
        state_specs: A `StateSpec` for each array of the state, by name. It may be a property.
        elementwise: Whether each element's step depends on that element alone. If so, the methods
            may get slices or reshapes of a parameter. If not, they get one whole layer in its own
            shape, such as one matrix, also where `layer_axes` says that a leaf stacks several.
        moment_pair: A `MomentPair`, if `mu` and `nu` may share one integer.
        uses_previous_state: Whether `compute_direction` gets the state from before the step.
        has_coupled_state: Whether the new value of an array depends on arrays that come before it
            in `state_specs`. Declaring that saves a temporary array on a CPU.
        uses_matrix_products: Whether the rule needs scratch memory of several times a layer, so
            that a stack should be updated a few layers at a time.

    Examples:
        >>> import dataclasses, jax, jax.numpy as jnp, optax_ext as ox
        >>> @dataclasses.dataclass(frozen=True)
        ... class RMSProp(ox.UpdateRule):
        ...     decay: float
        ...     eps: float
        ...     state_specs = {"nu": ox.StateSpec("nonnegative")}
        ...
        ...     def update_state(self, state, grad, param, count):
        ...         return {"nu": self.decay * state["nu"] + (1 - self.decay) * grad**2}
        ...
        ...     def compute_direction(self, state, grad, param, count):
        ...         return grad * jax.lax.rsqrt(state["nu"] + self.eps)
        >>> tx, param = ox.make_optimizer(RMSProp(0.75, 1e-8), 0.1), jnp.ones(())
        >>> round(float(tx.update(3.0, tx.init(param))[0]), 4)
        -0.2
    """

    elementwise = True
    uses_previous_state = False
    has_coupled_state = False
    uses_matrix_products = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten_rule, cls._unflatten_rule)

    @classmethod
    def _unflatten_rule(cls, names: tuple[str, ...], values: Iterable[object]) -> Self:
        rule = object.__new__(cls)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(rule, name, value)
        return rule

    @property
    def name(self) -> str:
        """The first part of the name of the state's class. By default, the rule's class name."""
        return type(self).__name__

    @property
    def state_specs(self) -> Mapping[str, StateSpec]:
        return {}

    @property
    def moment_pair(self) -> MomentPair | None:
        return None

    @property
    def squares_gradient(self) -> bool:
        """Whether `grad` is clamped, to 9.2e18 in float32, so that its square is finite.

        By default this holds for a rule with a `"nonnegative"` array.
        """
        return any(spec.kind == "nonnegative" for spec in self.state_specs.values())

    def update_state(self, state: Arrays, grad: Array, param: Array, count: Array) -> Arrays:
        """Returns the new value of every array in `state`."""
        return {}

    @abc.abstractmethod
    def compute_direction(
        self, state: Arrays, grad: Array, param: Array, count: Array
    ) -> Array | tuple[Array, Arrays]:
        """Returns the direction, given the new `state`.

        With a packed format, `state` may or may not have been rounded to that format already. This
        method and `apply_direction` may return a pair, whose second item has new values for arrays
        that declare a `shape`. That suits a statistic of the direction.
        """

    def apply_direction(
        self, state: Arrays, direction: Array, param: Array, learning_rate: Array
    ) -> Array | tuple[Array, Arrays]:
        """Returns the new weight. `direction` includes any decoupled weight decay."""
        return param - learning_rate * direction

    def adapt_to_format(self, moments: str) -> Self:
        """Returns the rule to run with this `moments` format, or raises `ValueError` to refuse."""
        return self

    def adapt_to_dtype(self, param_dtype: np.dtype) -> Self:
        """Returns the rule to run on a parameter that is stored as `param_dtype`."""
        return self

    def bind_axes(self, layer_axes: Axes, matrix_axes: MatrixAxes) -> Self | None:
        """Lets a rule that is not elementwise process a whole stack of layers itself.

        Returns a copy of the rule that knows the axes of one leaf, whose methods then get that leaf
        or some of its layers, as do the functions in its `state_specs`. By default it returns None,
        and they get one layer.
        """
        return None


def _flatten_rule(rule: UpdateRule) -> tuple[Iterable[object], tuple[str, ...]]:
    is_dataclass = dataclasses.is_dataclass(rule)
    names = [field.name for field in dataclasses.fields(rule)] if is_dataclass else vars(rule)  # type: ignore[arg-type]
    return [getattr(rule, name) for name in names], tuple(names)


@pytree_dataclass
class WeightDecay:
    """One weight decay of a parameter `p`, with gradient `g`, direction `d` and learning rate `lr`.

    Attributes:
        coefficient: `w`, a number or a schedule.
        mode: Where the decay applies.
            `"decoupled"` is `d += w * p`, as in AdamW.
            `"cautious"` is the same, but only where `d` and `p` do not differ in sign.
            `"l2"` is `g += w * p`, before the rule sees `g`.
            `"before"` and `"after"` are `p *= 1 - lr * w`, before or after the step.
            `"shrink"` is `p *= 1 - w`, after the step.
    """

    coefficient: optax.ScalarOrSchedule
    mode: DecayMode = "decoupled"


@pytree_dataclass
class TrustRatio:
    """Scales each layer's direction `d` by `norm(p) / norm(d)`, or by 1 if either is 0, as in LAMB.

    Attributes:
        minimum: A lower bound on the ratio.
        maximum: An upper bound on the ratio.
        only_if_decayed: Whether a parameter without weight decay is left unscaled.
    """

    minimum: Scalar | None = None
    maximum: Scalar | None = None
    only_if_decayed: bool = False
