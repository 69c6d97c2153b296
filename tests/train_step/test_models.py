"""However a model scans its layers, the results are the ordinary step's."""

import equinox as eqx
import flax.linen as nn
import hypothesis
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import strategies as st
from jax import lax

import optax_ext as ox
from examples import train_scanned
from tests.train_step.helpers import (
    DEPTH,
    STACK,
    WIDTH,
    X,
    apply_layer,
    assert_trees_match,
    compare_steps,
    create_random_params,
    make_ordinary_step,
    scan_layers,
)

SGD = optax.sgd(0.1, momentum=0.9)


def scan_halves(w, x):
    return scan_layers(w[:, :WIDTH], scan_layers(w[:, WIDTH:], x))


def reuse_weight(w, x):
    return lax.scan(lambda x, _: apply_layer(x, w), x, length=DEPTH)[0]


def scan_in_branch(w, x):
    return lax.cond(x[0, 0] > 0, scan_layers, lambda w, x: x, w, x)


def apply_new_primitives(w):
    """On JAX 0.12, uses `log2`, `fma` and, in the derivative of `tanh`, `one_minus_square`."""
    w = jnp.tanh(jnp.log2(2 + lax.erfc(w))) - 0.7
    return lax.fma(w, w, w) if hasattr(lax, "fma") else w


def call_closed_jaxpr(w, x):
    """Binds `closed_call`, whose name is `eval_jaxpr` in JAX 0.12."""
    jaxpr = jax.make_jaxpr(scan_layers)(w, x)
    return jax.extend.core.primitives.closed_call_p.bind(w, x, call_jaxpr=jaxpr)[0]


def run_recurrence(w, x):
    return lax.scan(lambda x, _: (scan_layers(w, x), None), x, length=2)[0]


EARLY = {
    "jit": (STACK, jax.jit(scan_layers)),
    "remat around the scan": (STACK, jax.checkpoint(scan_layers)),
    "no remat": (STACK, lambda w, x: lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, w)[0]),
    "cast": (STACK, lambda w, x: scan_layers(w.astype(jnp.float16), x)),
    "mask": (STACK, lambda w, x: scan_layers(w * jnp.tri(WIDTH), x)),
    "penalty": (STACK, lambda w, x: scan_layers(w, x) + 0.01 * jnp.sum(w**2)),
    "new primitives": (STACK, lambda w, x: scan_layers(apply_new_primitives(w), x)),
    "closed call": (STACK, call_closed_jaxpr),
    "groups": (
        (2 * DEPTH, WIDTH, WIDTH),
        lambda w, x: scan_groups(w.reshape(DEPTH, 2, *STACK[1:]), x),
    ),
    "product": ((DEPTH, WIDTH, 2), lambda w, x: scan_layers(jnp.einsum("lir,lor->lio", w, w), x)),
    "norm of the stack": (STACK, lambda w, x: scan_layers(4 * w / jnp.sqrt(jnp.sum(w**2)), x)),
}
LATE = {
    "two scans": (STACK, lambda w, x: scan_layers(w, scan_layers(w, x)), "tied"),
    "halves in two scans": ((DEPTH, 2 * WIDTH, WIDTH), scan_halves, "tied"),
    "first layer again": (STACK, lambda w, x: scan_layers(w, x @ w[0]), "tied"),
    "cumulative sum": (STACK, lambda w, x: scan_layers(lax.cumsum(w), x), "cannot run one layer"),
    "recurrence": (STACK, run_recurrence, "inside `scan`"),
    "some layers": (STACK, lambda w, x: scan_layers(w[1:], x), "`pad`"),
    "one weight for all layers": (STACK[1:], reuse_weight, "no scan"),
    "no scan": (STACK[1:], lambda w, x: x @ w, "no scan"),
    "branch": (STACK, scan_in_branch, "inside `cond`"),
}


def scan_groups(w, x):
    return lax.scan(lambda x, pair: (scan_layers(pair, x), None), x, w)[0]


def check_model(shape, model):
    return compare_steps(
        lambda p, x: jnp.mean(model(p["w"], x) ** 2), SGD, create_random_params(w=shape)
    )


@pytest.mark.parametrize("name", EARLY)
def test_a_scanned_stack_is_updated_early(name):
    assert check_model(*EARLY[name]).late == {}


@pytest.mark.parametrize("name", LATE)
def test_any_other_leaf_is_updated_late_with_a_reason(name):
    shape, model, reason = LATE[name]
    assert reason in check_model(shape, model).late["['w']"]


@hypothesis.settings(max_examples=3)
@hypothesis.given(
    order=st.permutations([0, 1, 2]), reverse=st.booleans(), unroll=st.sampled_from([1, 2, True])
)
def test_the_layer_axis_may_be_anywhere(order, reverse, unroll):
    def apply_model(w, x):
        return scan_layers(w.transpose(np.argsort(order)), x, reverse=reverse, unroll=unroll)

    assert check_model(tuple(STACK[axis] for axis in order), apply_model).late == {}


def test_two_scans_share_one_global_norm():
    def compute_loss(params, x):
        return jnp.mean(scan_layers(params["decoder"], scan_layers(params["encoder"], x)) ** 2)

    params = create_random_params(encoder=STACK, decoder=(2, WIDTH, WIDTH))
    plan = compare_steps(compute_loss, ox.chain(ox.clip_by_global_norm(0.01), SGD), params)
    assert plan == ({}, 2)


def test_dropout_keys_and_statistics_of_each_layer():
    def apply_dropout_layer(x, inputs):
        w, key = inputs
        return jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.8, x.shape), x.std()

    def compute_loss(params, x):
        keys = jax.random.split(jax.random.key(0), DEPTH)
        x, deviations = lax.scan(jax.checkpoint(apply_dropout_layer), x, (params["w"], keys))
        return jnp.mean(x**2) + deviations.mean(), {"deviations": deviations}

    assert compare_steps(compute_loss, SGD, create_random_params(w=STACK), has_aux=True).late == {}


def test_a_side_effect_of_the_backward_pass_is_not_repeated():
    calls = []

    @jax.custom_vjp
    def record_cotangent(x):
        return x

    record_cotangent.defvjp(
        lambda x: (x, None), lambda _, g: (jax.debug.callback(calls.append, g), (g,))[1]
    )

    def compute_loss(params, x):
        return lax.scan(lambda x, w: apply_layer(record_cotangent(x @ w), w), x, params["w"])[
            0
        ].sum()

    params, tx = create_random_params(w=STACK), ox.chain(ox.clip_by_global_norm(1.0), SGD)
    step = ox.make_train_step(compute_loss, tx, memory_limit=0)
    assert "side effects" in step.plan(params, tx.init(params), X).late["['w']"]
    jax.block_until_ready(step(params, tx.init(params), X))
    jax.effects_barrier()
    assert len(calls) == DEPTH


def test_linen_with_partitioned_boxes_and_the_layers_on_the_second_axis():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
            return jnp.tanh(nn.Dense(WIDTH, kernel_init=init)(x)), None

    model = nn.scan(
        nn.remat(Layer),
        variable_axes={"params": 1},
        split_rngs={"params": True},
        length=DEPTH,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    params = jax.jit(model.init)(jax.random.key(0), X)
    assert (
        compare_steps(lambda p, x: jnp.mean(model.apply(p, x)[0] ** 2), ox.sgd(0.1), params).late
        == {}
    )


def test_nnx_state_as_params():
    layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), DEPTH)
    )
    graph, params = nnx.split(layers)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def run_layers(x, layer):
        return jnp.tanh(layer(x))

    def compute_loss(params, x):
        return jnp.mean(run_layers(x, nnx.merge(graph, params)) ** 2)

    assert compare_steps(compute_loss, ox.sgd(0.1, momentum=0.9), params).late == {}


class Scanned(eqx.Module):
    layers: eqx.nn.Linear
    activation: object
    dropout: eqx.nn.Dropout
    order: jax.Array

    def __call__(self, x):
        def apply_block(x, layer):
            return self.dropout(self.activation(jax.vmap(layer)(x))), None

        return lax.scan(jax.checkpoint(apply_block), x[:, self.order], self.layers)[0]


@pytest.mark.parametrize("is_optimized", [eqx.is_inexact_array, eqx.is_array_like])
def test_equinox_with_functions_settings_and_integers(is_optimized):
    keys = jax.random.split(jax.random.key(0), DEPTH)
    layers = jax.vmap(lambda key: eqx.nn.Linear(WIDTH, WIDTH, key=key))(keys)
    model = Scanned(layers, jnp.tanh, eqx.nn.Dropout(0.1, inference=True), jnp.arange(WIDTH)[::-1])

    def compute_loss(model, x):
        return jnp.mean(model(x) ** 2)

    tx = ox.sgd(0.1, momentum=0.9)
    weights, rest = eqx.partition(model, eqx.is_inexact_array)
    reference = make_ordinary_step(
        lambda weights, x: compute_loss(eqx.combine(weights, rest), x), SGD
    )
    expected, _, value = reference(weights, SGD.init(weights), X)

    step, state = ox.make_train_step(compute_loss, tx), tx.init(eqx.filter(model, is_optimized))
    assert step.plan(model, state, X).late == {}
    model, _, actual = step(model, state, X)
    assert_trees_match((eqx.filter(model, eqx.is_inexact_array), actual), (expected, value))
    assert (model.activation, model.dropout.p, model.dropout.inference) == (jnp.tanh, 0.1, True)
    assert model.order.tolist() == list(range(WIDTH))[::-1]


def test_the_example_learns(capsys):
    train_scanned.main(
        ["--width", "32", "--depth", "2", "--context", "8", "--batch", "2", "--steps", "80"]
    )
    loss = float(capsys.readouterr().out.split("loss ")[1].split(",")[0])
    assert loss < np.log(256) - 1
