"""Donation, errors, meshes and `footprint`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext as ox
from benchmarks.gpu import hlo
from tests.train_step.helpers import (
    WIDTH,
    X,
    assert_trees_match,
    compare_steps,
    create_random_params,
    loss,
    make_four_byte_adamw,
    make_ordinary_step,
    scan_layers,
)

SGD = ox.sgd(0.1, momentum=0.9)


def create_params_and_state(tx=SGD):
    params = jax.device_put(create_random_params())
    return params, tx.init(params)


def get_deleted_flags(tree):
    return {x.is_deleted() for x in jax.tree.leaves(tree)}


def test_params_and_state_are_donated_and_the_loss_is_traced_once():
    traces = []

    def record_trace(params, x, *, mode, scale):
        traces.append(mode)
        return scale * loss(params, x)

    step, old, x = (
        ox.make_train_step(record_trace, SGD, static_argnames="mode"),
        create_params_and_state(),
        jnp.asarray(X),
    )
    *new, value = step(*old, x, mode="train", scale=2.0)
    assert (get_deleted_flags(old), get_deleted_flags(x)) == ({True}, {False})
    np.testing.assert_allclose(value, 2 * loss(create_random_params(), X), rtol=1e-6)
    step(*new, x, mode="train", scale=3.0)
    assert traces == ["train"]


def test_a_step_that_raises_donates_nothing():
    params, state = create_params_and_state()
    with pytest.raises(TypeError, match="scalar"):
        ox.make_train_step(lambda p, x: scan_layers(p["w"], x), SGD)(params, state, X)
    with pytest.raises(ValueError, match="head"):
        ox.make_train_step(loss, SGD)(params, SGD.init({"w": params["w"]}), X)
    assert get_deleted_flags((params, state)) == {False}


def test_invalid_arguments_raise_at_construction():
    with pytest.raises(TypeError, match=r"make_train_step\(loss, tx\)"):
        ox.make_train_step(SGD, loss)
    with pytest.raises(TypeError, match="optimizer"):
        ox.make_train_step(loss, ox.sgd)


def test_strict_promotion(strict):
    tx = ox.chain(ox.clip_by_global_norm(0.05), make_four_byte_adamw())
    params = create_random_params("bfloat16")
    lowered = ox.make_train_step(loss, tx, memory_limit=0).lower(
        params, jax.eval_shape(tx.init, params), X
    )
    assert lowered.out_info[0]["w"].dtype == jnp.bfloat16


def test_the_step_runs_inside_a_scan_over_batches():
    step, reference, batches = ox.make_train_step(loss, SGD), make_ordinary_step(loss, SGD), [X, -X]
    expected = create_params_and_state()
    for batch in batches:
        expected = reference(*expected, batch)[:2]
    actual, _ = lax.scan(
        lambda run, x: (step(*run, x)[:2], None), create_params_and_state(), np.stack(batches)
    )
    assert_trees_match(actual, expected)


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        (AxisType.Auto, P("model")),
        (AxisType.Explicit, P(None, None, "model")),
    ],
)
def test_on_a_mesh(axis_type, spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    constrain = lax.with_sharding_constraint if axis_type == AxisType.Auto else jax.reshard

    def compute_sharded_loss(params, x):
        return jnp.mean(scan_layers(constrain(params["w"], P(spec[0])), x) ** 2)

    tx = ox.chain(ox.clip_by_global_norm(0.05), make_four_byte_adamw())
    with jax.set_mesh(mesh):
        params = jax.device_put(create_random_params("bfloat16", w=(4, WIDTH, WIDTH)), spec)
        x = jax.device_put(X, P("data"))
        step, state = ox.make_train_step(compute_sharded_loss, tx, memory_limit=0), tx.init(params)
        expected = make_ordinary_step(compute_sharded_loss, tx)(params, state, x)
        assert step.plan(params, state, x).late == {}
        actual = step(params, state, x)
    assert_trees_match(actual, expected)
    stacks = [x for x in jax.tree.leaves(actual) if x.ndim == 3]
    assert all(x.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3) for x in stacks)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_devices_divide_the_layers_of_muon_unless_memory_is_short(axis_type):
    def compute_loss(params, x):
        return jnp.mean(scan_layers(params["w"], x) ** 2)

    def count_flops(step):
        text = step.lower(params, tx.init(params), X).compile().as_text()
        return hlo.count_matmul_flops(hlo.parse_module(text)).total()

    tx, matrix_flops = ox.muon(0.1, ns_steps=1, layer_axes=0), 6 * WIDTH**3
    fast, small = (ox.make_train_step(compute_loss, tx, memory_limit=x) for x in (None, 0))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        params = jax.device_put(create_random_params(w=(4, WIDTH, WIDTH)), P())
        assert "divide its layers" in fast.plan(params, tx.init(params), X).late["['w']"]
        assert small.plan(params, tx.init(params), X).late == {}
        assert count_flops(small) - count_flops(fast) == 3 * matrix_flops
        actual, expected = (
            step(*jax.device_put((params, tx.init(params)), may_alias=False), X)
            for step in (fast, small)
        )
    assert_trees_match(actual, expected)


def test_inside_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    step = ox.make_train_step(lambda params, x: lax.pmean(loss(params, x), "data"), SGD)
    sharded_step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    assert_trees_match(
        jax.jit(sharded_step)(*create_params_and_state(), X),
        make_ordinary_step(loss, SGD)(*create_params_and_state(), X),
    )


def test_complex_weights():
    def compute_complex_loss(params, x):
        return jnp.mean(abs(scan_layers(params["w"] * (1 + 1j), x.astype(jnp.complex64))) ** 2)

    tx = ox.chain(ox.clip_by_global_norm(0.05), optax.sgd(0.1))
    assert (
        compare_steps(
            compute_complex_loss, tx, create_random_params("complex64", w=(2, WIDTH, WIDTH))
        ).late
        == {}
    )


def test_footprint_shows_that_the_stacked_gradient_is_never_materialized():
    dtype = jnp.bfloat16

    def compute_deep_loss(params, x):
        def apply_block(x, weights):
            for w in weights:
                x = jnp.tanh(x @ w)
            return x, None

        return jnp.sum(
            lax.scan(jax.checkpoint(apply_block), x, params["layers"])[0] @ params["head"]
        )

    stack, head = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(32, 128, 128), (128,)])
    params = {"layers": [stack] * 4, "head": head}
    tx = ox.chain(ox.clip_by_global_norm(1.0), make_four_byte_adamw())
    size = ox.footprint(
        ox.make_train_step(compute_deep_loss, tx, memory_limit=0),
        params,
        jax.ShapeDtypeStruct((2, 128), dtype),
    )
    assert size.weights == (4 * stack.size + head.size) * stack.dtype.itemsize
    assert size.temporaries < size.parameters  # The gradient would take 2 bytes a parameter.
    assert (size.gradients, size.not_in_place, size.passes) == (0, 0, 2)
    assert size.late == {"['head']": "no scan runs over its layers"}
    assert "['head']" in str(size)
