"""The choice of one or two backward passes, and the memory that each saves."""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optax_ext as ox
from optax_ext._train_step import memory
from tests.train_step.helpers import (
    WIDTH,
    X,
    assert_trees_match,
    compare_steps,
    create_random_params,
    loss,
    make_ordinary_step,
    scan_layers,
)

SGD = optax.sgd(0.1)
CLIPPED = ox.chain(ox.clip_by_global_norm(0.05), SGD)
DEEP = {"w": (32, 64, 64), "head": (64,)}
DEEP_X = jax.ShapeDtypeStruct((4, 64), jnp.float32)


def test_the_second_pass_is_taken_only_above_the_memory_limit():
    params = create_random_params()
    size = ox.footprint(ox.make_train_step(loss, CLIPPED), params, X)
    assert size.passes == 1
    assert "memory_limit" in size.late["['w']"]
    expected = make_ordinary_step(loss, CLIPPED)(params, CLIPPED.init(params), X)
    required = size.total + X.nbytes
    for limit, passes in [(required + 256, 1), (required - 1, 2)]:
        step = ox.make_train_step(loss, CLIPPED, memory_limit=limit)
        assert step.plan(params, CLIPPED.init(params), X).passes == passes
        assert_trees_match(step(params, CLIPPED.init(params), X), expected)


def test_the_default_limit_is_the_devices_and_applies_to_each_shape(monkeypatch):
    monkeypatch.setattr(memory, "get_device_memory_limit", lambda _: 2**18)
    step = ox.make_train_step(loss, CLIPPED)
    for params, x, passes in [
        (create_random_params(), X, 1),
        (create_random_params(**DEEP), DEEP_X, 2),
    ]:
        assert step.plan(params, CLIPPED.init(params), x).passes == passes


@pytest.mark.parametrize(("stats", "expected"), [({"bytes_limit": 7}, 7), (None, math.inf)])
def test_the_device_limit_is_that_of_the_arguments_allocator(stats, expected):
    sharding = mock.Mock(addressable_devices=[mock.Mock(memory_stats=lambda: stats)])
    assert memory.get_device_memory_limit([None, sharding]) == expected


def test_a_step_that_fits_is_compiled_once(caplog):
    params = jax.device_put(create_random_params())
    step, state = ox.make_train_step(loss, CLIPPED, memory_limit=2**30), CLIPPED.init(params)
    with jax.log_compiles():
        for _ in range(2):
            params, state, _ = step(params, state, X)
    assert caplog.text.count("Finished XLA compilation of jit(train_step)") == 1


def test_the_limit_applies_under_an_outer_jit():
    params = create_random_params()

    def get_passes(limit, params):
        step = ox.make_train_step(loss, CLIPPED, memory_limit=limit)
        return step.plan(params, CLIPPED.init(params), X).passes

    assert [jax.jit(functools.partial(get_passes, x))(params) for x in (2**30, 1)] == [1, 2]


def test_the_head_is_updated_before_the_backward_scan():
    def compute_loss(params, tokens):
        return jnp.mean(
            (scan_layers(params["w"], params["embedding"][tokens]) @ params["head"]) ** 2
        )

    params = create_random_params(embedding=(16, WIDTH), w=(2, WIDTH, WIDTH), head=(WIDTH, 32))
    tokens = jnp.array([3, 1, 3])
    compare_steps(compute_loss, CLIPPED, params, [tokens])
    step = ox.make_train_step(compute_loss, SGD)
    (call,) = jax.make_jaxpr(step)(params, SGD.init(params), tokens).eqns
    equations = call.params["jaxpr"].eqns
    last_scan = max(index for index, x in enumerate(equations) if x.primitive.name == "scan")
    shapes = {variable.aval.shape for x in equations[last_scan:] for variable in x.outvars}
    assert params["head"].shape not in shapes
    assert params["embedding"].shape in shapes


def scan_micro_batches(loss, accumulate_in_carry=True):
    def compute_total(params, x):
        batches = x.reshape(2, -1, x.shape[-1])
        if accumulate_in_carry:
            return lax.scan(lambda total, x: (total + loss(params, x), None), 0.0, batches)[0]
        return lax.map(functools.partial(loss, params), batches).mean()

    return compute_total


@pytest.mark.parametrize(
    "wrap",
    [jax.checkpoint, scan_micro_batches, lambda loss: scan_micro_batches(jax.checkpoint(loss))],
    ids=["remat", "micro-batches", "micro-batches with remat"],
)
def test_a_wrapped_loss_materializes_no_stack(wrap):
    size = ox.footprint(ox.make_train_step(wrap(loss), SGD), create_random_params(**DEEP), DEEP_X)
    assert list(size.late) == ["['head']"]
    assert size.temporaries < size.weights / 3


def compute_encoder_decoder_loss(params, x):
    """Has operations before, between and after two scans, and a scan with varying constants."""
    encoded = scan_layers(
        params["encoder"].swapaxes(0, 1).astype(jnp.float16), x @ params["embedding"]
    )
    decoded, _ = lax.scan(lambda y, w: (jnp.tanh(y @ w + encoded), None), x, params["decoder"])
    return jnp.mean((decoded @ params["head"]) ** 2)


@pytest.mark.parametrize(("tx", "passes", "in_carry"), [(SGD, 1, True), (CLIPPED, 2, False)])
def test_micro_batches_give_the_ordinary_results(tx, passes, in_carry):
    shapes = {"encoder": (WIDTH, 6, WIDTH), "decoder": (5, WIDTH, WIDTH)}
    params = create_random_params(embedding=(WIDTH, WIDTH), head=(WIDTH,), **shapes)
    plan = compare_steps(
        scan_micro_batches(compute_encoder_decoder_loss, in_carry), tx, params, [X[:2]]
    )
    assert (list(plan.late), plan.passes) == (["['embedding']", "['head']"], passes)


def test_micro_batches_are_not_interchanged_if_their_activations_exceed_the_gradient():
    step, params = (
        ox.make_train_step(scan_micro_batches(jax.checkpoint(loss)), SGD),
        create_random_params(),
    )
    plan = step.plan(params, SGD.init(params), jax.ShapeDtypeStruct((64, WIDTH), jnp.float32))
    assert "inside `scan`" in plan.late["['w']"]
