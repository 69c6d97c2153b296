"""Gradient streams, and how closely a packed format follows float32 on them.

Run `python -m benchmarks.streams` for the tables in `docs/accuracy.md`. Tests assert the limits.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox
from benchmarks.reporting import format_table
from optax_ext._optimizers.adam import Adam
from optax_ext._optimizers.ademamix import Ademamix

ELEMENT_COUNT = 4096
MATRIX_SHAPE = (64, 64)
"""A shape for codecs with row and column scales, which store a vector exactly."""
LEARNING_RATE = 1e-3


class Stream(NamedTuple):
    """Gaussian gradients. `mean` is in units of `std`; `density` is the nonzero fraction."""

    steps: int
    std: float
    mean: float = 0.0
    density: float = 1.0
    drop_at: float = np.inf
    outlier: float = 1.0
    start: float = 0.0


STREAMS = {
    "steady": Stream(3000, 1e-3),
    "drop": Stream(5000, 1e-3, drop_at=1000),
    "tiny": Stream(500, 1e-7),
    "huge": Stream(50, 1e6),
    "outlier": Stream(500, 1e-5, outlier=1e3),
    "sparse": Stream(3000, 1e-3, density=0.01),
    "drift": Stream(3000, 1e-3, mean=0.3),
}
WEAK_SIGNAL = Stream(3000, 1e-3, mean=0.03)
# From zero, the rounding of the very first gradient would set the scale of LAMB's whole run.
ONE_IN_10000 = Stream(12000, 1e-3, mean=3.0, density=1e-4, start=1e-3)

RULES = [
    *((name, {}) for name in ("nadam", "radam", "adabelief", "rmsprop")),
    ("rmsprop", {"momentum": 0.9}),
    ("rmsprop", {"centered": True}),
    *((name, {}) for name in ("adopt", "ademamix", "schedule_free_adamw")),
]


class Comparison(NamedTuple):
    """Relative L2 distance from the reference, then ratios of the candidate to the reference."""

    distance: float
    largest_step: float
    mean_distance: float
    mean_position: float


@functools.cache
def _sample_pools() -> tuple[np.ndarray, np.ndarray]:
    # Slicing these at random offsets is much faster than sampling at every step.
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(2**21, np.float32)
    return normal - normal.mean(), rng.random(2**21, np.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_stream(
    tx: optax.GradientTransformation,
    shape: tuple[int, ...],
    stream: Stream,
    pools: Any,
    offsets: Any,
) -> Any:
    std = stream.std * jnp.where(jnp.arange(ELEMENT_COUNT) % 32 == 0, stream.outlier, 1)

    def apply_step(t: jax.Array, carry: Any) -> Any:
        params, state, largest = carry
        normal, uniform = (
            jax.lax.dynamic_slice_in_dim(pool, offsets[t, i], ELEMENT_COUNT)
            for i, pool in enumerate(pools)
        )
        gradient = std * jnp.where(t < stream.drop_at, 1, 0.1) * (normal + stream.mean)
        gradient = jnp.where(uniform < stream.density, gradient, 0).reshape(shape)
        update, state = tx.update(gradient, state, params)
        return params + update, state, jnp.maximum(largest, abs(update))

    params = jnp.zeros(shape) + stream.start
    carry = params, tx.init(params), jnp.zeros(shape)
    params, _, largest = jax.lax.fori_loop(0, stream.steps, apply_step, carry)
    return params - stream.start, largest.max()


@functools.cache
def _get_cached_result(
    tx: optax.GradientTransformation, stream: Stream, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.float64]:
    offsets = np.random.default_rng(1).integers(
        2**21 - ELEMENT_COUNT, size=(max(stream.steps, 12000), 2), dtype=np.int32
    )
    return jax.tree.map(np.float64, _run_stream(tx, shape, stream, _sample_pools(), offsets))


def compare_optimizers(
    candidate: Any, reference: Any, stream: Stream, shape: tuple[int, ...] = (ELEMENT_COUNT,)
) -> Comparison:
    (actual, actual_step), (expected, expected_step) = (
        _get_cached_result(tx, stream, shape) for tx in (candidate, reference)
    )
    return Comparison(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected),
        actual_step / expected_step,
        abs(actual).mean() / abs(expected).mean(),
        actual.mean() / expected.mean(),
    )


@functools.cache
def _get_cached_optimizer(
    factory: Callable[..., Any], **settings: Any
) -> optax.GradientTransformation:
    """Returns one object per `settings`, so that all formats reuse the cached reference runs."""
    scheduled = any(map(callable, settings.values()))
    return (optax.inject_hyperparams(factory) if scheduled else factory)(LEARNING_RATE, **settings)


def create_optimizers(name: str, moments: str, **settings: Any) -> tuple[Any, Any]:
    """Returns `name` from optax_ext and from Optax. A callable setting is scheduled."""
    factory, reference = (getattr(x if hasattr(x, name) else x.contrib, name) for x in (ox, optax))
    candidate = _get_cached_optimizer(factory, moments=moments, **settings)
    return candidate, _get_cached_optimizer(reference, **settings)


class AdemamixIn8Bits(Ademamix):
    """AdEMAMix with its slow average in 8 bits, to show why the library keeps 16."""

    state_specs: ClassVar = Adam.state_specs | {"m2": ox.StateSpec("signed")}


def format_distances(results: Mapping[str, Comparison]) -> dict[str, str]:
    return {name: f"{result.distance:.3f}" for name, result in results.items()}


def measure_rules() -> Iterator[dict[str, str]]:
    """The last column is the largest relative error of the mean distance moved."""
    for (name, settings), moments in itertools.product(RULES, ("16bit", "8bit")):
        label = ", ".join(f"`{x}`" for x in (name, *(f"{k}={v}" for k, v in settings.items())))
        txs = create_optimizers(name, moments, **settings)
        results = {key: compare_optimizers(*txs, x, MATRIX_SHAPE) for key, x in STREAMS.items()}
        bias = max((result.mean_distance - 1 for result in results.values()), key=abs)
        cells = {"Optimizer": label, "`moments`": f'`"{moments}"`'}
        yield cells | format_distances(results) | {"Bias": f"{bias:+z.1%}"}


def measure_slow_averages() -> Iterator[dict[str, str]]:
    """A decay rate of 0.9999 needs several times 10,000 steps to reach its full error."""
    streams = {"steady": Stream(50000, 1e-3), "drop": Stream(50000, 1e-3, drop_at=10000)}
    candidates = {
        "`adopt`": create_optimizers("adopt", "8bit"),
        "`ademamix`": create_optimizers("ademamix", "8bit"),
        "AdEMAMix with `m2` in 8 bits": (
            ox.make_optimizer(AdemamixIn8Bits(), LEARNING_RATE, moments="8bit"),
            create_optimizers("ademamix", "8bit")[1],
        ),
    }
    for label, txs in candidates.items():
        results = {key: compare_optimizers(*txs, x, MATRIX_SHAPE) for key, x in streams.items()}
        yield {"Optimizer": label} | format_distances(results)


def measure_pairs() -> Iterator[dict[str, str]]:
    names = "adam", "adamax", "lamb"
    for name, b2, moments in itertools.product(names, (0.999, 0.95), ("16bit", "8bit")):
        txs = create_optimizers(name, moments, b2=b2)
        results = {key: compare_optimizers(*txs, stream) for key, stream in STREAMS.items()}
        cells = {"Optimizer": f"`{name}`", "`b2`": str(b2), "`moments`": f'`"{moments}"`'}
        yield cells | format_distances(results)


if __name__ == "__main__":
    for measure_rows in (measure_pairs, measure_rules, measure_slow_averages):
        print(format_table(list(measure_rows())), end="\n\n")
