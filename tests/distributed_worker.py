"""One of the two processes that `test_sharding.py` starts."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optax_ext as ox
from tests.helpers import SAMPLED_FORMATS


def train_sampled_formats(devices):
    """Returns the weights after three clipped steps in each of `SAMPLED_FORMATS`."""
    sharding = NamedSharding(Mesh(np.array(devices), "x"), PartitionSpec("x"))
    values = np.random.default_rng(0).standard_normal((16, 8)).astype(jnp.bfloat16)
    results = []
    for formats in SAMPLED_FORMATS:
        tx = optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(1e-2, **formats))
        params, gradients = (jax.device_put(x.copy(), sharding) for x in (values, values[::-1]))
        state, step = tx.init(params), ox.make_step(tx)
        for _ in range(3):
            params, state = step(params, state, gradients)
        results.append(multihost_utils.process_allgather(params, tiled=True))
    return np.array(results, np.float32)


if __name__ == "__main__":
    address, output, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    weights = train_sampled_formats(jax.devices())
    if jax.process_index() == 0:
        np.save(output, weights)
