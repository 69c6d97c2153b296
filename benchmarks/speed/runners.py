"""Compiles cases concurrently, and allocates the arrays that they step on."""

import contextlib
import functools
import gc
import importlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext
from benchmarks import trees
from benchmarks.optimizers import LEARNING_RATE
from benchmarks.speed.cases import Case, JaxImplementation, TorchImplementation
from benchmarks.speed.checkout import Checkout

# A prime, so that the rows of a matrix differ although the samples repeat.
SAMPLE_COUNT = 1_000_003
PARAMETER_STD, GRADIENT_STD = 0.02, 1e-3


class Runner(NamedTuple):
    """`run_steps(n)` returns when n steps have finished. `metrics` holds all but the step time."""

    run_steps: Callable[[int], None]
    is_finite: Callable[[], bool]
    metrics: dict[str, float]


class Executable(NamedTuple):
    compiled: jax.stages.Compiled
    compile_seconds: float


class JaxProgram(NamedTuple):
    init_state: Future[Executable]
    step: Future[Executable]
    trace_seconds: float


class RunnerFactory:
    """Traces in the calling thread, and compiles in `job_count` threads."""

    def __init__(self, shapes_by_tree: Mapping[str, trees.Shapes], job_count: int) -> None:
        self._shapes_by_tree = shapes_by_tree
        self._job_count = job_count
        self._pool = ThreadPoolExecutor(job_count)
        self._programs: dict[tuple[Case, Checkout | None], JaxProgram | Exception] = {}
        self._samplers: dict[tuple[str, str], tuple[Future[Executable], Future[Executable]]] = {}

    def submit_case(self, case: Case, checkout: Checkout | None = None) -> None:
        """Starts compiling `case`. If that fails, `open_runner` raises the exception."""
        implementation = case.get_implementation()
        if isinstance(implementation, JaxImplementation) and (case, checkout) not in self._programs:
            try:
                self._programs[case, checkout] = self._trace_case(case, implementation, checkout)
            except Exception as error:
                self._programs[case, checkout] = error

    def wait_for_compilation(self) -> None:
        self._pool.shutdown()

    @contextlib.contextmanager
    def open_runner(self, case: Case, checkout: Checkout | None = None) -> Iterator[Runner]:
        """Allocates the arrays of `case`, and frees them when the block ends."""
        implementation = case.get_implementation()
        if isinstance(implementation, TorchImplementation):
            context = _open_torch_runner(implementation, self._shapes_by_tree[case.tree])
        else:
            program = self._programs[case, checkout]
            if isinstance(program, Exception):
                raise program
            context = _open_jax_runner(program, *self._samplers[case.tree, implementation.dtype])
        with context as runner:
            yield runner

    def _trace_case(
        self, case: Case, implementation: JaxImplementation, checkout: Checkout | None
    ) -> JaxProgram:
        shapes, dtype = self._shapes_by_tree[case.tree], implementation.dtype
        params = trees.create_abstract_tree(shapes, dtype)
        if (case.tree, dtype) not in self._samplers:
            fill_tree = jax.jit(functools.partial(_fill_tree, shapes, dtype))
            self._samplers[case.tree, dtype] = (
                self._submit_lowered(fill_tree.lower(_sample_normal(0, 1.0))),
                self._submit_lowered(jax.jit(_is_last_leaf_finite).lower(params)),
            )
        # Otherwise the trace time would depend on which cases were traced earlier.
        jax.clear_caches()
        with checkout.activate() if checkout else contextlib.nullcontext(optax_ext) as library:
            stacked = case.tree.endswith("-stacked")
            init_state, step = implementation.create_functions(library, case.optimizer, stacked)
            init_state = jax.jit(init_state)
            state = jax.eval_shape(init_state, params)
            lowered_init = init_state.lower(params)
            start_time = time.perf_counter()
            lowered_step = step.lower(params, state, params)
            trace_seconds = time.perf_counter() - start_time
        return JaxProgram(*map(self._submit_lowered, (lowered_init, lowered_step)), trace_seconds)

    def _submit_lowered(self, lowered: jax.stages.Lowered) -> Future[Executable]:
        future = self._pool.submit(_compile_lowered, lowered)
        if self._job_count == 1:
            future.exception()  # Waits, so that compiling does not overlap the next trace.
        return future


def _compile_lowered(lowered: jax.stages.Lowered) -> Executable:
    start_time = time.perf_counter()
    return Executable(lowered.compile(), time.perf_counter() - start_time)


@functools.cache
def _sample_normal(seed: int, std: float) -> jax.Array:
    samples = std * np.random.default_rng(seed).standard_normal(SAMPLE_COUNT, np.float32)
    return jax.device_put(samples)


def _fill_tree(shapes: trees.Shapes, dtype: str, samples: jax.Array) -> dict[str, jax.Array]:
    """Repeats `samples` in each leaf. Leaves of one shape are copies, which need no kernel."""
    leaves = {
        shape: samples[jnp.arange(math.prod(shape)) % SAMPLE_COUNT].reshape(shape).astype(dtype)
        for shape in dict.fromkeys(shapes.values())
    }
    return {name: leaves[shape] for name, shape in shapes.items()}


def _is_last_leaf_finite(params: dict[str, jax.Array]) -> jax.Array:
    return jnp.isfinite(jax.tree.leaves(params)[-1]).all()


@contextlib.contextmanager
def _open_jax_runner(
    program: JaxProgram, fill_tree: Future[Executable], is_finite: Future[Executable]
) -> Iterator[Runner]:
    step, compile_seconds = program.step.result()
    params = fill_tree.result().compiled(_sample_normal(0, PARAMETER_STD))
    gradients = fill_tree.result().compiled(_sample_normal(1, GRADIENT_STD))
    state = program.init_state.result().compiled(params)

    def run_steps(step_count: int) -> None:
        nonlocal params, state
        for _ in range(step_count):
            params, state = step(params, state, gradients)
        jax.block_until_ready((params, state))

    parameter_count = sum(leaf.size for leaf in params.values())
    stored_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    metrics = {
        "stored_bytes_per_parameter": stored_bytes / parameter_count,
        "temporary_bytes_per_parameter": step.memory_analysis().temp_size_in_bytes
        / parameter_count,
        "trace_seconds": program.trace_seconds,
        "compile_seconds": compile_seconds,
    }
    try:
        yield Runner(run_steps, lambda: bool(is_finite.result().compiled(params)), metrics)
    finally:
        params = state = gradients = None


@contextlib.contextmanager
def _open_torch_runner(peer: TorchImplementation, shapes: trees.Shapes) -> Iterator[Runner]:
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}[jax.default_backend()]
    create_empty = functools.partial(torch.empty, dtype=getattr(torch, peer.dtype), device=device)
    params, optimizer = [], None

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    try:
        for shape in shapes.values():
            # PyTorch has no stacked form, so each layer's matrix is a parameter of its own.
            count, shape = (shape[0], shape[1:]) if len(shape) == 3 else (1, shape)
            for _ in range(count):
                params.append(create_empty(shape).normal_(0, PARAMETER_STD).requires_grad_())
                params[-1].grad = create_empty(shape).normal_(0, GRADIENT_STD)
        optimizer_class = getattr(importlib.import_module(peer.module), peer.class_name)
        optimizer = optimizer_class(params, lr=LEARNING_RATE, **dict(peer.options))
        metrics = {}
        if device == "cuda":  # The first step allocates the state, whose tensors may be subclasses.
            run_steps(1)
            stored_bytes = torch.cuda.memory_allocated() - sum(x.grad.nbytes for x in params)
            metrics["stored_bytes_per_parameter"] = stored_bytes / trees.count_parameters(shapes)
        yield Runner(run_steps, lambda: bool(params[-1].isfinite().all()), metrics)
    finally:
        params = optimizer = None
        gc.collect()  # A PyTorch optimizer can be part of a reference cycle.
        torch.cuda.empty_cache()
