"""A float32 master copy around an Optax optimizer, as the reference for bfloat16 weights."""

import jax
import jax.numpy as jnp
import optax


def add_master_copy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Trains a float32 copy with `tx`, and sets the model's weights to that copy, rounded."""

    def init(params: optax.Params) -> optax.OptState:
        master = optax.tree.cast(params, jnp.float32)
        return master, tx.init(master)

    def update(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params
    ) -> tuple[optax.Updates, optax.OptState]:
        master, inner = state
        updates, inner = tx.update(optax.tree.cast(gradients, jnp.float32), inner, master)
        master = optax.apply_updates(master, updates)
        # The difference stays in float32, so adding it to a weight gives the rounded copy back.
        return jax.tree.map(jnp.subtract, master, params), (master, inner)

    return optax.GradientTransformation(init, update)
