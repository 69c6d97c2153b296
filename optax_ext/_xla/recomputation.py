"""Runs a function so that each reduction recomputes its operand from the function's inputs.

XLA would compute an expression that two reductions share once, and store it in float32. Reading the
low-precision inputs again moves fewer bytes, and needs no temporary.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from optax_ext._utils.trees import Tree

_NOT_RECOMPUTED = {"dot_general", "scan", "while"}


@dataclasses.dataclass(eq=False)
class StoredValue:
    """A large array that is in memory."""

    array: Array


@dataclasses.dataclass(eq=False)
class DeferredValue:
    """A large result of `equation`, which is evaluated again in each scope that uses it."""

    equation: JaxprEqn
    operands: list[Tree]


def bind_equation(
    equation: JaxprEqn, operands: Sequence[Array], **overrides: object
) -> list[Array]:
    """Applies `equation` to `operands`, with `overrides` replacing some of its parameters."""
    primitive, params = equation.primitive, {**equation.params, **overrides}
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


class Scope:
    """The values that one loop or kernel computes. `load_array` reads an array from memory."""

    def __init__(self, load_array: Callable[[StoredValue], Array]) -> None:
        self._load_array, self._arrays = load_array, dict[object, Array]()

    def evaluate_value(self, value: Tree) -> Array:
        if isinstance(value, StoredValue) and value not in self._arrays:
            self._arrays[value] = self._load_array(value)
        if isinstance(value, DeferredValue) and value not in self._arrays:
            self._arrays[value] = self.compute_value(value)
        return self._arrays[value] if isinstance(value, StoredValue | DeferredValue) else value

    def compute_value(self, value: DeferredValue) -> Array:
        return bind_equation(value.equation, list(map(self.evaluate_value, value.operands)))[0]


class Recomputer(abc.ABC):
    """Interprets jaxprs. A back end decides which scope each value belongs to.

    Attributes:
        min_size: An array with fewer elements is computed once, where its equation is.
        inlined_calls: The primitives whose jaxprs are interpreted too.
    """

    min_size = 2**14
    inlined_calls: tuple[str, ...] = ("jit",)

    def __init__(self) -> None:
        # The calls for one leaf share their inputs. Holding each array keeps its `id` unique.
        self._inputs: dict[int, tuple[Array, Tree]] = {}

    @abc.abstractmethod
    def get_scope(self) -> Scope:
        """The scope for an output, or for an operation that is not a large sum or maximum."""

    @abc.abstractmethod
    def reduce_value(self, equation: JaxprEqn, operand: Tree) -> Array:
        """The result of `equation`, a sum or a maximum of the large value `operand`."""

    def run_function(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        arrays = jax.tree.leaves(args)
        if all(x.size < self.min_size for x in arrays):
            return function(*args)
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        inputs = [self._inputs.setdefault(id(x), (x, self._wrap_array(x)))[1] for x in arrays]
        results = self._interpret_jaxpr(closed, inputs)
        arrays = [self.get_scope().evaluate_value(x) for x in results]
        return jax.tree.unflatten(jax.tree.structure(shapes), arrays)

    def _wrap_array(self, x: Array) -> Tree:
        return StoredValue(x) if jnp.size(x) >= self.min_size else x

    def _interpret_jaxpr(self, closed: ClosedJaxpr, arguments: list[Tree]) -> list[Tree]:
        variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        values = dict(
            zip(variables, [*map(self._wrap_array, closed.consts), *arguments], strict=True)
        )

        def read_values(atoms: Sequence[Tree]) -> list[Tree]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for equation in closed.jaxpr.eqns:
            results = self._interpret_equation(equation, read_values(equation.invars))
            values |= zip(equation.outvars, results, strict=True)
        return read_values(closed.jaxpr.outvars)

    def _interpret_equation(self, equation: JaxprEqn, operands: list[Tree]) -> list[Tree]:
        name = equation.primitive.name
        sizes = [getattr(x.aval, "size", 0) for x in equation.outvars]
        if name in self.inlined_calls:
            (called,) = jaxprs_in_params(equation.params)
            return self._interpret_jaxpr(called, operands)
        is_reduction = name in ("reduce_sum", "reduce_max") and equation.params["axes"]
        if is_reduction and isinstance(operands[0], DeferredValue):
            return [self._wrap_array(self.reduce_value(equation, operands[0]))]
        if len(sizes) == 1 and sizes[0] >= self.min_size and name not in _NOT_RECOMPUTED:
            return [DeferredValue(equation, operands)]
        results = bind_equation(equation, list(map(self.get_scope().evaluate_value, operands)))
        return list(map(self._wrap_array, results))
