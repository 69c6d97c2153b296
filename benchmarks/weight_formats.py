"""How closely each weight format follows the master copy, by learning rate.

Run `python -m benchmarks.weight_formats` for a table in `docs/accuracy.md`. Each cell is the error
in AdamW's weight change, relative to the change itself.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext as ox
from benchmarks.reporting import format_table

SHAPE = (64, 64)
WEIGHT_STD = 0.02
STEP_COUNT = 1000
LEARNING_RATES = (1e-3, 3e-4, 1e-4, 2e-5, 2e-6, 1e-6, 1e-7)


@functools.partial(jax.jit, static_argnums=0)
def compute_change(
    weights: str, learning_rate: float, start: jax.Array, gradients: jax.Array
) -> jax.Array:
    tx = ox.adamw(learning_rate, weights=weights)
    step = ox.make_step(tx)
    result, _ = jax.lax.scan(lambda x, g: (step(*x, g), None), (start, tx.init(start)), gradients)
    return ox.float32_params(*result) - start


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for dtype in ("bfloat16", "float16"):
        start = jnp.asarray(rng.normal(0, WEIGHT_STD, SHAPE), dtype)
        gradients = jnp.asarray(rng.normal(0, 1, (STEP_COUNT, *SHAPE)), dtype)
        for weights in ("stochastic", "residual"):
            rows.append({"dtype": dtype, "`weights`": f'`"{weights}"`'})
            for rate in LEARNING_RATES:
                actual, expected = (
                    compute_change(x, rate, start, gradients) for x in (weights, "master")
                )
                error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
                rows[-1][f"{rate:.0e}".replace("e-0", "e-")] = f"{error:.3f}"
    print(format_table(rows))


if __name__ == "__main__":
    main()
