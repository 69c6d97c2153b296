"""How Muon's matrices are batched and divided among devices."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ext as ox
from benchmarks.gpu import hlo
from optax_ext import _xla
from optax_ext._engine import layer_loop
from tests import helpers

needs_four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")


def test_scratch_memory_does_not_grow_with_depth(monkeypatch):
    monkeypatch.setattr(layer_loop, "_ELEMENTS_PER_ITERATION", 1)
    stack = jax.ShapeDtypeStruct((200, 32, 32), jnp.float32)
    report = ox.footprint(ox.muon(0.1, ns_steps=1, layer_axes=0), stack)
    assert report.not_in_place == 0
    assert report.temporaries < 10 * report.weights / 200


def test_batched_leaves_get_the_rounding_noise_of_separate_ones(monkeypatch):
    params = helpers.sample_tree(dict.fromkeys("abc", (4, 64)), "bfloat16")
    tx = ox.muon(0.1, ns_steps=1, moments="8bit", weights="stochastic")

    def run_step(expected_call_count):
        jax.clear_caches()
        with _xla.use_backend(_xla.GPU):
            traced = jax.jit(tx.update).trace(params, tx.init(params), params)
        compiled = traced.lower().compile()
        assert len(re.findall(r"call @bind", traced.lower().as_text())) == expected_call_count
        return compiled(params, tx.init(params), params)

    batched = run_step(1)
    monkeypatch.setattr(layer_loop, "_ELEMENTS_PER_ITERATION", 1)
    separate = run_step(3)
    # A different summation order could change a few roundings. Other noise would change a third.
    assert np.mean(helpers.flatten_tree(batched) != helpers.flatten_tree(separate)) < 0.01


@needs_four_devices
@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Auto, (None, "a", "b")), (AxisType.Explicit, ("a", None, "b"))],
)
def test_each_matrix_is_resharded_twice(axis_type, spec, monkeypatch):
    monkeypatch.setattr(layer_loop, "_ELEMENTS_PER_ITERATION", 1)
    stack = helpers.sample_tree({"w": (8, 4, 8)})["w"]
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type, axis_type))
    sharded = jax.device_put(stack, NamedSharding(mesh, PartitionSpec(*spec)))
    tx = ox.muon(1.0, "polar_express", 8, layer_axes=0)
    arguments = jnp.zeros_like(sharded), tx.init(sharded), sharded
    step = ox.make_step(tx).lower(*arguments).compile()
    collective = r" (all-\w+|all-to-all|collective-permute|reduce-scatter)\("
    assert re.findall(collective, step.as_text()) == ["all-to-all"] * 2
    actual, _ = step(*arguments)
    assert actual.sharding.is_equivalent_to(sharded.sharding, 3)
    u, _, v = np.linalg.svd(stack, full_matrices=False)
    np.testing.assert_allclose(actual, -(2**0.5) * u @ v, atol=1e-4)


@needs_four_devices
@pytest.mark.parametrize(
    ("axis_type", "specs", "variant"),
    [
        (AxisType.Auto, [()] * 3, None),
        (AxisType.Auto, [("data",), (None, "data"), ("data",)], "normuon"),
        (AxisType.Auto, [()] * 4, None),
        (AxisType.Auto, [()], None),
        (AxisType.Explicit, [("data",)] * 3, "angular"),
        (AxisType.Explicit, [(None, "data")], "hyperball"),
    ],
    ids=["replicated", "mixed", "replicated-4", "replicated-stacked", "fsdp", "fsdp-stacked"],
)
def test_each_device_orthogonalizes_one_matrix(axis_type, specs, variant):
    is_stacked = len(specs) == 1
    shapes = dict.fromkeys(range(len(specs)), (3 if variant else 4, 4, 8) if is_stacked else (4, 8))
    params = helpers.sample_tree(shapes)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    shardings = {i: NamedSharding(mesh, PartitionSpec(*spec)) for i, spec in enumerate(specs)}
    tx = ox.muon(0.1, ns_steps=1, variant=variant, layer_axes=0 if is_stacked else None)
    gradients = helpers.sample_like(params, 1)
    sharded_params, sharded_gradients = (jax.device_put(x, shardings) for x in (params, gradients))
    arguments = sharded_params, tx.init(sharded_params), sharded_gradients
    take_step = jax.jit(lambda *arguments: helpers.apply_step(tx, *arguments))
    # Unless told otherwise, XLA keeps the result of a replicated stack sharded by layer.
    output_shardings = shardings[0] if specs == [()] else None
    sharded_step = jax.jit(take_step, out_shardings=output_shardings)
    compiled = sharded_step.lower(*arguments).compile()

    flops = hlo.count_matmul_flops(hlo.parse_module(compiled.as_text())).total()
    assert flops == 4 * 8 * 4**2 + 2 * 4**3
    actual = compiled(*arguments)
    for new, old in zip(jax.tree.leaves(actual), jax.tree.leaves(arguments[:2]), strict=True):
        # A replicated vector may take the sharding of another leaf's in its batch.
        is_exempt = len(set(specs)) > 1 and 1 in old.shape
        assert is_exempt or new.sharding.is_equivalent_to(old.sharding, old.ndim)
    chex.assert_trees_all_close(actual, take_step(params, tx.init(params), gradients), atol=1e-5)
