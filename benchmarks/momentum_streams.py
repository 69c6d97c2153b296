"""How closely a packed momentum follows float32, on the gradient streams read as matrices.

Run `python -m benchmarks.momentum_streams` for the table in `docs/accuracy.md`.
"""

import math

import jax
import optax

import optax_ext as ox
from benchmarks.reporting import format_table
from benchmarks.streams import (
    ELEMENT_COUNT,
    LEARNING_RATE,
    STREAMS,
    compare_optimizers,
    format_distances,
)

MATRIX_SIZE = math.isqrt(ELEMENT_COUNT)
SETTINGS = {
    "muon": {},
    "adafactor": {"momentum": 0.9, "min_dim_size_to_factor": MATRIX_SIZE},
    "lion": {},
    "sgd": {"momentum": 0.9},
}


def _reshape_to_matrix(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(
        gradient: jax.Array, state: optax.OptState, params: jax.Array
    ) -> tuple[jax.Array, optax.OptState]:
        updates, state = tx.update(
            gradient.reshape(MATRIX_SIZE, -1), state, params.reshape(MATRIX_SIZE, -1)
        )
        return updates.ravel(), state

    return optax.GradientTransformation(
        lambda params: tx.init(params.reshape(MATRIX_SIZE, -1)), update
    )


def create_optimizers(name: str, moments: str) -> list[optax.GradientTransformation]:
    """Returns `name` from optax_ext and from Optax."""
    candidate = getattr(ox, name)(LEARNING_RATE, moments=moments, **SETTINGS[name])
    reference = getattr(optax.contrib if name == "muon" else optax, name)(
        LEARNING_RATE, **SETTINGS[name]
    )
    return [_reshape_to_matrix(candidate), _reshape_to_matrix(reference)]


def main() -> None:
    rows = []
    for name in SETTINGS:
        txs = create_optimizers(name, "8bit")
        results = {key: compare_optimizers(*txs, stream) for key, stream in STREAMS.items()}
        rows.append({"Optimizer": f"`{name}`"} | format_distances(results))
    print(format_table(rows))


if __name__ == "__main__":
    main()
