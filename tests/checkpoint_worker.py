"""A run that `test_checkpoints.py` saves, and that a new process restores and continues."""

import functools
import pathlib
import sys

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ext as ox
from tests import helpers


def make_optimizer(formats):
    return ox.adamw(optax.linear_schedule(1e-2, 0, 10), **formats)


def init_run(formats, device_count):
    mesh = jax.make_mesh((min(device_count, jax.device_count()),), ("x",), (AxisType.Auto,))
    params = helpers.sample_tree({"w": (32, 16)}, "bfloat16") | helpers.sample_tree({"b": (64,)})
    params = jax.device_put(params, NamedSharding(mesh, PartitionSpec("x")))
    return params, make_optimizer(formats).init(params)


@functools.partial(jax.jit, static_argnames=("moments", "weights"))
def apply_step(params, state, **formats):
    return helpers.apply_step(make_optimizer(formats), params, state, params)


def continue_run(formats, params, state):
    for _ in range(3):
        params, state = apply_step(params, state, **formats)
    return params, state


def get_checkpoint_directory(root, formats):
    return pathlib.Path(root) / "-".join(formats.values())


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for formats in helpers.SAMPLED_FORMATS:
        directory, target = (
            get_checkpoint_directory(sys.argv[1], formats),
            init_run(formats, device_count=2),
        )
        restored = {
            "orbax": ocp.StandardCheckpointer().restore(directory / "orbax", target),
            "flax": flax.serialization.from_bytes(target, (directory / "flax").read_bytes()),
        }
        for library, saved in restored.items():
            np.save(
                directory / f"{library}.npy", helpers.flatten_tree(continue_run(formats, *saved))
            )
