"""A whole jitted training step, which updates scanned layers during the backward pass."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import jax
from jax import Array
from optax import OptState, Params

from optax_ext import _xla
from optax_ext._engine import arguments
from optax_ext._engine.transformation import AnyTransformation, apply_updates
from optax_ext._train_step import memory, models, static_leaves
from optax_ext._train_step.donation import DonatingStep, get_sharding
from optax_ext._train_step.make_step import call_with_loss_value
from optax_ext._train_step.rewrite import opaque
from optax_ext._train_step.rewrite.rewritten_step import RewrittenStep
from optax_ext._utils.trees import Tree

type Results = tuple[Params, OptState, Tree]
"""The new parameters, the new state, and the loss or `(loss, aux)`."""


class Plan(NamedTuple):
    """How a training step runs.

    Attributes:
        late: The leaves whose whole gradient is materialized, each with the reason.
        passes: The number of backward passes over the scanned layers.
    """

    late: dict[str, str]
    passes: int


class TrainStep:
    """The callable that `make_train_step` returns."""

    def __init__(
        self,
        loss: Callable[..., Tree],
        tx: AnyTransformation,
        has_aux: bool,
        memory_limit: float | None,
        static_arguments: static_leaves.StaticArguments,
        variable_filter: object,
    ) -> None:
        self.loss, self.tx, self.has_aux = loss, tx, has_aux
        self.memory_limit, self.variable_filter = memory_limit, variable_filter
        self._static_arguments = static_arguments
        self._fastest_step, self._smallest_step = self._jit_step(False), self._jit_step(True)
        self._step_by_signature: dict[Hashable, DonatingStep] = {}

    def __call__(self, params: Params, state: OptState, /, *args: Tree, **kwargs: Tree) -> Results:
        """Takes one step, donating `params` and `state`. The other arguments go to the loss."""
        args, kwargs = self._flatten_arguments(params, state, args, kwargs)
        new_params, state, value = self._select_step(args, kwargs)(*args, **kwargs)
        return new_params if args[0] is params else models.restore_model(new_params), state, value

    def lower(
        self, params: Params, state: OptState, /, *args: Tree, **kwargs: Tree
    ) -> jax.stages.Lowered:
        """Lowers the step, as for any jitted function. Arrays may be `jax.ShapeDtypeStruct`s."""
        args, kwargs = self._flatten_arguments(params, state, args, kwargs)
        return self._select_step(args, kwargs).lower(*args, **kwargs)

    def plan(self, params: Params, state: OptState, /, *args: Tree, **kwargs: Tree) -> Plan:
        """Returns how the step would run on these arguments, without running or donating.

        It compiles a step only if the plan depends on a memory limit.
        """
        args, kwargs = self._flatten_arguments(params, state, args, kwargs)
        plans: list[Plan] = []

        def record_plans(args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> None:
            trace = _StepTrace(self, args, kwargs)
            plans.extend(trace.run_step(minimize_memory)[1] for minimize_memory in (False, True))

        jax.eval_shape(record_plans, args, kwargs)
        fastest, smallest = plans
        if fastest == smallest or self._select_step(args, kwargs) is self._fastest_step:
            return fastest
        return smallest

    def _jit_step(self, minimize_memory: bool) -> DonatingStep:
        def train_step(params: Tree, state: OptState, /, *args: Tree, **kwargs: Tree) -> Results:
            return _StepTrace(self, (params, state, *args), kwargs).run_step(minimize_memory)[0]

        return DonatingStep(train_step)

    def _flatten_arguments(
        self, params: Params, state: OptState, args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        args, kwargs = self._static_arguments.wrap_arguments(args, kwargs)
        return (models.flatten_model(params, self.variable_filter), state, *args), kwargs

    def _select_step(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> DonatingStep:
        """Returns the fastest step, unless it exceeds the memory limit."""
        # The parameters determine the state's shapes, so the signature omits its many leaves.
        leaves, structure = jax.tree.flatten((args[0], args[2:], kwargs))
        shardings = tuple(map(get_sharding, leaves))
        types = tuple((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves)
        signature = structure, types, shardings
        step = self._step_by_signature.get(signature)
        if step is None:
            limit = self.memory_limit
            limit = memory.get_device_memory_limit(shardings) if limit is None else limit
            fits = memory.fits_in_memory(lambda: self._fastest_step.lower(*args, **kwargs), limit)
            step = self._fastest_step if fits else self._smallest_step
            self._step_by_signature[signature] = step
        return step


class _StepTrace:
    """One trace of a step, on arguments that `TrainStep` has flattened."""

    def __init__(self, step: TrainStep, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> None:
        self._tx, self._params, self._state = step.tx, args[0], args[1]
        self._adapter = adapter = (
            models.ModuleAdapter(self._params, self._state)
            if isinstance(self._params, models.SplitModule)
            else models.TreeAdapter(self._params, self._state, step.tx.init)
        )
        loss_args, loss_kwargs = static_leaves.unwrap_static((args[2:], kwargs))

        def compute_loss(weights: list[Array], params: Tree) -> tuple[Array, Tree]:
            model = models.restore_model(adapter.replace_weights(params, weights))
            value = step.loss(model, *loss_args, **loss_kwargs)
            if step.has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
                raise TypeError(
                    f"with has_aux=True, loss must return (scalar, aux), but it returned {value}."
                )
            variables = adapter.get_mutable_variables(params, model)
            return value[0] if step.has_aux else value, (value, variables)

        # `jit` caches the trace, so a fallback to the ordinary step does not call the loss again.
        self._differentiate = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))

    def run_step(self, minimize_memory: bool) -> tuple[Results, Plan]:
        """Runs the rewritten step, or the ordinary step if the rewrite fails or saves nothing."""
        names = self._adapter.names
        try:
            opaque_step = functools.partial(self._run_ordinary_step, backend=opaque.BACKEND)
            rewritten = RewrittenStep(opaque_step, (self._params, self._state), minimize_memory)
            late = {name: x for name, x in zip(names, rewritten.late_reasons, strict=True) if x}
            if rewritten.streams_gradients:
                # If this raises, `jit` discards the operations that it has emitted so far.
                results = jax.jit(rewritten.execute_tasks, inline=jax.Inline.JAX_EARLY)()
                return results, Plan(late, rewritten.pass_count)
        except Exception as error:  # The ordinary step raises it again if the input is invalid.
            message = str(error).partition("\n")[0]
            late = dict.fromkeys(names, f"the rewrite raised {type(error).__name__}: {message}")
        return self._run_ordinary_step(self._params, self._state)[0], Plan(late, 1)

    def _run_ordinary_step(
        self, params: Tree, state: OptState, backend: opaque.OpaqueBackend | None = None
    ) -> tuple[Results, list[Array]]:
        """Differentiates the loss, then updates every leaf. Returns the gradients too."""
        weights = self._adapter.get_weights(params)
        (loss, (value, variables)), gradients = self._differentiate(weights, params)
        updates, optimized = self._adapter.get_update_arguments(params, gradients)
        with _xla.use_backend(backend or _xla.use_backend.value):
            # Writing the new weights directly, as `make_step` does, would round a few differently.
            update = functools.partial(self._tx.update, updates, state, optimized)
            updates, state = call_with_loss_value(update, loss)
            optimized = apply_updates(optimized, updates)
        return (self._adapter.merge_results(params, optimized, variables), state, value), gradients


def make_train_step(
    loss: Callable[..., Tree],
    tx: AnyTransformation,
    has_aux: bool = False,
    *,
    memory_limit: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    wrt: object = None,
) -> TrainStep:
    """Builds a jitted step that differentiates `loss` and applies `tx`.

    The results and the state are those of `jax.value_and_grad(loss)`, `tx.update` and
    `optax.apply_updates`. Layers under `scan` are updated one at a time during the backward pass,
    so their stacked gradient is never materialized. Every other leaf is updated from its whole
    gradient, and `footprint(step, params, *args)` lists those leaves with the reason.

    The step donates `params` and `state`, so the old arrays must not be used again. A call that
    raises an error for its arguments donates nothing. Leaves of `params` that are not floats are
    returned unchanged. A Flax NNX module is returned with the batch statistics and the RNG state
    that `loss` left in it.

    Args:
        loss: `loss(params, *args, **kwargs)`, which returns a scalar.
        tx: Any optimizer. Its `update` receives the loss as `value`.
        has_aux: Whether `loss` returns `(scalar, aux)`. `value` is then that pair.
        memory_limit: Bytes on each device. Clipping by the global norm and `apply_if_finite` need
            either the whole gradient or a second backward pass. The step takes the second pass
            only if it would otherwise exceed this limit. Likewise, Muon on a mesh is updated during
            the backward pass only then. The default is the device's own limit, and a CPU has none.
            0 always selects the step that needs the least memory.
        static_argnums: The indices of the arguments of `loss` that are compile-time constants, as
            in `jax.jit`. `params` has index 0.
        static_argnames: The names of such arguments.
        wrt: For an NNX module, the filter of the variables to train. The default is `nnx.Param`.

    Returns:
        `step(params, state, *args, **kwargs) -> (params, state, value)`. Its methods `lower` and
        `plan` take the same arguments.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_ext as ox
        >>> def loss(layers, x):
        ...     return jax.lax.scan(lambda x, w: (x * w, None), x, layers)[0]
        >>> tx, layers = ox.sgd(0.25), jnp.array([2.0, 3.0])
        >>> layers, state, value = ox.make_train_step(loss, tx)(layers, tx.init(layers), 1.0)
        >>> layers.tolist(), float(value)
        ([1.25, 2.5], 6.0)
    """
    if not callable(loss):
        raise TypeError(
            f"make_train_step(loss, tx) takes a function first, but got a {type(loss).__name__}."
        )
    is_size = isinstance(memory_limit, numbers.Real) and float(memory_limit) >= 0
    if memory_limit is not None and not is_size:
        raise ValueError(
            "memory_limit must be a nonnegative number of bytes, such as 70 * 2**30, or None for"
            f" the device's limit, but got {memory_limit!r}."
        )
    static_arguments = static_leaves.StaticArguments(loss, static_argnums, static_argnames)
    tx = arguments.parse_transformation(tx)
    return TrainStep(loss, tx, has_aux, memory_limit, static_arguments, wrt)
