"""The trajectories in `data/trajectories.json`, which were recorded from other frameworks."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np

from tests import helpers
from tests.dialects.helpers import assert_close

RECORDING = json.loads((helpers.ROOT / "tests/data/trajectories.json").read_text())


def to_arrays(tensors):
    return {name: np.asarray(values, np.float32) for name, values in tensors.items()}


def get_keyword_arguments(case):
    """Returns the case's arguments, with a list of learning rates converted to a schedule."""
    kwargs = {"lambda_" if key == "lambda" else key: x for key, x in case["kwargs"].items()}
    (keyword,) = kwargs.keys() & {"lr", "learning_rate", "R"}
    if isinstance(kwargs[keyword], list):
        rates = jnp.asarray(kwargs[keyword], jnp.float32)
        kwargs[keyword] = lambda count: rates[count]
    return kwargs


def assert_matches_recording(case, tx, is_jitted):
    step = functools.partial(helpers.apply_step, tx)
    step = jax.jit(step) if is_jitted else step
    params = to_arrays(RECORDING["inputs"]["params"])
    state, trajectory = tx.init(params), {}
    for step_count, gradients in enumerate(RECORDING["inputs"]["grads"], 1):
        params, state = step(params, state, to_arrays(gradients))
        trajectory[str(step_count)] = params
    for step_count, expected in case["params_after"].items():
        assert_close(trajectory[step_count], to_arrays(expected))
