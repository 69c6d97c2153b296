"""Whatever the optimizer, the results are the ordinary step's, rounding noise included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.train_step.helpers import (
    DEPTH,
    STACK,
    WIDTH,
    X,
    compare_steps,
    create_random_params,
    loss,
    make_four_byte_adamw,
    scan_layers,
)

NAN = np.full_like(X, np.nan)
AXES = {"w": 0, "head": None}
LABELS = {"w": "layers", "head": "head"}


def add_clipping(tx):
    return ox.chain(ox.clip_by_global_norm(0.05), tx)


def make_norm_logger():
    """Returns the updates unchanged, and stores their norm as its state."""
    return optax.GradientTransformation(
        lambda _: jnp.float32(0), lambda updates, *_: (updates, ox.global_norm(updates))
    )


def make_layerwise_sgd():
    rates = 0.5 ** jnp.arange(DEPTH, dtype=jnp.float32)[:, None, None]
    return optax.stateless(lambda updates, _: updates | {"w": -rates * updates["w"]})


def map_over_layers(tx):
    """Runs a stateless `tx` under `vmap`."""

    def update_row(gradient, param):
        return tx.update(gradient, tx.init(param), param)[0]

    return optax.stateless_with_tree_map(jax.vmap(update_row))


def rearrange_gradient(g):
    """Applies each kind of operation that has a slice rule."""
    top, bottom = jnp.split(g, 2, axis=1)
    g = jnp.concatenate([bottom, 2 * top], axis=1) + jnp.pad(g[..., 1:], [(0, 0), (0, 0), (0, 1)])
    g = (g @ g.mT).reshape(DEPTH, 1, -1).squeeze(1).reshape(g.shape) + g.max(1, keepdims=True)
    return g * jnp.isfinite(g).all() / (jnp.vdot(g, g) + g.max() - g.min())


# Name: dtype of the weights, optimizer factory, number of backward passes.
EARLY = {
    "lamb": ("float32", lambda: ox.lamb(1e-2, layer_axes=AXES), 1),
    "muon": (
        "bfloat16",
        lambda: ox.muon(1e-2, moments="8bit", weights="stochastic", layer_axes=AXES),
        1,
    ),
    "adafactor": (
        "float32",
        lambda: ox.adafactor(1e-2, min_dim_size_to_factor=2, layer_axes=AXES),
        1,
    ),
    "injected": ("float32", lambda: optax.inject_hyperparams(ox.sgd)(lambda n: 0.1 / (1 + n)), 1),
    "partition": (
        "bfloat16",
        lambda: optax.partition({"layers": make_four_byte_adamw(), "head": ox.sgd(0.1)}, LABELS),
        1,
    ),
    "logged norms": (
        "float32",
        lambda: ox.chain(make_norm_logger(), ox.sgd(0.1), make_norm_logger()),
        1,
    ),
    "sam": (
        "bfloat16",
        lambda: ox.mixed_precision(optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.2))),
        1,
    ),
    "layerwise rates": ("float32", make_layerwise_sgd, 1),
    "rearranged": (
        "float32",
        lambda: optax.stateless(lambda u, _: u | {"w": rearrange_gradient(u["w"])}),
        2,
    ),
    "optax": ("float32", lambda: optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(0.1)), 2),
}
LATE = {
    "lamb": (lambda: ox.lamb(1e-2), "layer_axes"),
    "cond": (lambda: optax.apply_if_finite(ox.sgd(0.1, momentum=0.9), 3), "`cond`"),
    "whole operand": (
        lambda: optax.stateless(lambda u, p: u | {"w": u["w"] * p["w"][::-1]}),
        "cannot be computed by layers",
    ),
    "vmap": (lambda: map_over_layers(ox.sgd(0.1)), "the rewrite raised NotImplementedError"),
    "many passes": (lambda: add_clipping(optax.lamb(1e-2)), "backward passes"),
}


@pytest.mark.parametrize("name", EARLY)
def test_scanned_layers_are_updated_early(name):
    dtype, make_optimizer, passes = EARLY[name]
    plan = compare_steps(loss, make_optimizer(), create_random_params(dtype))
    assert (list(plan.late), plan.passes) == (["['head']"], passes)


@pytest.mark.parametrize("name", LATE)
def test_an_update_that_needs_the_whole_stack_is_late(name):
    make_optimizer, reason = LATE[name]
    plan = compare_steps(loss, make_optimizer(), create_random_params())
    assert reason in plan.late["['w']"]
    assert plan.passes == 1


def test_an_optax_cond_around_an_optimizer_leaves_other_leaves_early():
    guarded = optax.apply_if_finite(ox.sgd(0.1, momentum=0.9), 3)
    tx = optax.partition({"layers": ox.sgd(0.1), "head": guarded}, LABELS)
    assert list(compare_steps(loss, tx, create_random_params()).late) == ["['head']"]


def test_an_update_that_depends_on_a_complete_accumulator_is_late():
    sgd = optax.sgd(0.1)
    accumulated = ox.MultiSteps(sgd, 2).gradient_transformation()
    tx = optax.partition({"a": accumulated, "b": sgd}, {"a": "a", "b": "b"})
    tx = optax.chain(tx, optax.clip_by_global_norm(0.01))
    params = create_random_params(a=STACK, b=STACK)
    plan = compare_steps(lambda p, x: scan_layers(p["a"] * p["b"], x).mean(), tx, params)
    assert "own results" in plan.late["['b']"]


def test_rounding_noise_follows_a_layer_axis_that_is_not_the_first():
    def compute_transposed_loss(params, x):
        return jnp.mean(scan_layers(params["w"].swapaxes(0, 1), x) ** 2)

    params = create_random_params("bfloat16", w=(WIDTH, DEPTH, WIDTH))
    assert compare_steps(compute_transposed_loss, make_four_byte_adamw(), params).late == {}


def test_gradients_are_rounded_to_bfloat16_as_if_they_were_stored():
    batches = [X.astype(jnp.bfloat16)]
    compare_steps(
        loss, ox.sgd(0.1, momentum=0.9, weights="master"), create_random_params("bfloat16"), batches
    )


WRAPPED = {
    "skipping": (lambda tx: ox.apply_if_finite(tx, 5), 2),
    "skipping outside": (lambda tx: ox.apply_if_finite(ox.MultiSteps(tx, 2), 5), 2),
    "skipping inside": (
        lambda tx: ox.MultiSteps(ox.apply_if_finite(tx, 5), 2, accumulator_dtype=jnp.bfloat16),
        1,
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_accumulating_skipping_and_clipping_together(name):
    wrap_optimizer, passes = WRAPPED[name]
    tx = wrap_optimizer(add_clipping(make_four_byte_adamw()))
    plan = compare_steps(loss, tx, create_random_params("bfloat16"), batches=[X, NAN, -X, 2 * X, X])
    assert (list(plan.late), plan.passes) == (["['head']"], passes)


def test_lookahead_receives_the_gradient_of_the_fast_weights():
    tx = ox.mixed_precision(optax.lookahead(ox.sgd(0.25), sync_period=2, slow_step_size=0.5))
    params = optax.LookaheadParams.init_synced(jnp.ones(DEPTH, jnp.bfloat16))
    step, state = ox.make_train_step(lambda params: params.fast.sum(), tx), tx.init(params)
    for expected in [(0.75, 1.0), (0.75, 0.75), (0.5, 0.75)]:
        params, state, _ = step(params, state)
        assert [x.tolist() for x in params] == [[value] * DEPTH for value in expected]


def test_injected_float32_hyperparameters_accept_a_bfloat16_loss():
    tx = optax.inject_hyperparams(ox.adam, hyperparam_dtype=jnp.float32)(0.125)
    params = jnp.ones(2, jnp.bfloat16)
    params, _, value = ox.make_train_step(jnp.sum, tx)(params, tx.init(params))
    assert (params.tolist(), value.dtype) == ([0.875, 0.875], jnp.bfloat16)


def test_a_frozen_stack_is_not_late():
    tx = optax.partition({"layers": optax.set_to_zero(), "head": ox.sgd(0.1)}, LABELS)
    assert list(compare_steps(loss, tx, create_random_params()).late) == ["['head']"]


def test_the_optimizer_receives_the_loss():
    params, tx = create_random_params(), optax.polyak_sgd(max_learning_rate=100.0)
    value, gradients = jax.value_and_grad(loss)(params, X)
    rate = value / sum(np.sum(np.square(g)) for g in gradients.values())
    actual, _, _ = ox.make_train_step(loss, tx)(params, tx.init(params), X)
    np.testing.assert_allclose(actual["w"], params["w"] - rate * gradients["w"], atol=1e-5)
