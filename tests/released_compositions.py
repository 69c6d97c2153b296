"""Compositions whose states are in `data/compositions_v2.msgpack`, which must not be rewritten.

Release 0.2.0 wrote that file: the state of each after one update, with `PARAMS` as the gradients.
Each has one momentum with a decay of 0.5.
"""

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox

PARAMS = jnp.ones(2, jnp.bfloat16)
TRACE, SGD, SCALE = optax.trace(0.5), ox.sgd(2**-12, 0.5), optax.scale(-(2**-12))


def jit_update(tx):
    return tx._replace(update=jax.jit(tx.update))


UNCHANGED = {
    "jitted update": ox.chain(optax.clip(1), jit_update(SGD)),
    "wrapped preprocessors first": ox.chain(ox.MultiSteps(ox.chain(TRACE), 1), ox.sgd(2**-12)),
    "wrapped preprocessors last": ox.chain(SCALE, ox.apply_if_finite(ox.chain(TRACE), 1)),
    "partitioned preprocessors last": ox.chain(SCALE, optax.partition({0: ox.chain(TRACE)}, 0)),
    "injected optimizer": ox.apply_if_finite(
        optax.inject_hyperparams(lambda rate: SGD, hyperparam_dtype=jnp.float32)(1.0), 1
    ),
}
DIRECTION = optax.masked(ox.scale_by_adam(b1=0.5), True)
# Each comes with the transformation whose `init` gives the target for restoring its state.
UPGRADED = {
    "preprocessors": (ox.chain(TRACE), ox.chain(TRACE, weights="master")),
    "wrapped Optax member": (ox.MultiSteps(TRACE, 1), optax.MultiSteps(TRACE, 1)),
    "wrapped direction": (
        ox.apply_if_finite(DIRECTION, 1),
        optax.apply_if_finite(DIRECTION, 1),
    ),
}
