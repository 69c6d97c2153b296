"""A small scanned model, and the comparison of `make_train_step` with the ordinary step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import optax_ext as ox

DEPTH, WIDTH = 3, 8
X = np.random.default_rng(0).standard_normal((4, WIDTH)).astype(np.float32)
STACK = (DEPTH, WIDTH, WIDTH)


def create_random_params(dtype="float32", **shapes):
    rng = np.random.default_rng(1)
    shapes = shapes or {"w": STACK, "head": (WIDTH,)}
    return {k: (0.4 * rng.standard_normal(v)).astype(jnp.dtype(dtype)) for k, v in shapes.items()}


@jax.checkpoint
def apply_layer(x, w):
    return jnp.tanh(x @ w.astype(x.dtype)), None


def scan_layers(stack, x, **options):
    return lax.scan(apply_layer, x, stack, **options)[0]


def loss(params, x):
    return jnp.mean((scan_layers(params["w"], x) @ params["head"].astype(x.dtype) - 1) ** 2)


def make_four_byte_adamw(learning_rate=1e-2):
    return ox.adamw(learning_rate, moments="8bit", weights="stochastic")


def make_ordinary_step(loss, tx, has_aux=False):
    @jax.jit
    def step(params, state, *args):
        value, gradients = jax.value_and_grad(loss, has_aux=has_aux)(params, *args)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def assert_trees_match(actual, expected):
    """float32 leaves may differ in their last bits. All other leaves must be bitwise equal."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert x.dtype == y.dtype, name
        if x.dtype in (np.float32, np.complex64):
            scale = np.abs(np.nan_to_num(y, posinf=0, neginf=0)).max()
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=2e-6 * scale, err_msg=name)
        else:
            assert np.asarray(x).tobytes() == np.asarray(y).tobytes(), name


def compare_steps(loss, tx, params, batches=(X, -X), has_aux=False):
    """Asserts that both steps give equal results under `memory_limit=0`, and returns the plan."""
    step = ox.make_train_step(loss, tx, has_aux=has_aux, memory_limit=0)
    reference = make_ordinary_step(loss, tx, has_aux)
    expected = params, jax.jit(tx.init)(params)
    actual = jax.device_put(expected, may_alias=False)
    plan = step.plan(*actual, batches[0])
    for batch in batches:
        actual, expected = step(*actual[:2], batch), reference(*expected[:2], batch)
        assert_trees_match(actual, expected)
    return plan
