"""Sharded updates, on a mesh of four devices and in two processes."""

import re
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest
from jax.experimental.compute_on import compute_on
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext as ox
from tests import distributed_worker, helpers
from tests.helpers import FOUR_BYTES, SAMPLED_FORMATS, make_optimizer, parametrize_each_value

SPECS = {"both": P("a", "b"), "columns": P(None, ("a", "b")), "bias": P()}
PARAMS = helpers.sample_tree({"both": (128, 96), "columns": (6, 8)}, "bfloat16")
PARAMS |= helpers.sample_tree({"bias": (5,)})
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
parametrize_axis_types = pytest.mark.parametrize("axis_type", AXIS_TYPES)


def shard_params(axis_type=AxisType.Auto, shape=(2, 2)):
    mesh = jax.make_mesh(shape, ("a", "b"), (axis_type, axis_type))
    return {
        k: jax.device_put(np.array(x), NamedSharding(mesh, SPECS[k])) for k, x in PARAMS.items()
    }


def assert_sharded_like(state, params):
    arrays = [(path, x) for path, x in jax.tree.leaves_with_path(state) if x.ndim]
    assert arrays
    for path, array in arrays:
        assert array.sharding.is_equivalent_to(params[path[-1].key].sharding, array.ndim), path


def find_collectives(tx, params):
    text = ox.make_step(tx).lower(params, tx.init(params), params).compile().as_text()
    return COLLECTIVE.findall(text)


@parametrize_each_value(formats=[*SAMPLED_FORMATS, FOUR_BYTES], axis_type=AXIS_TYPES)
def test_state_is_sharded_like_its_parameter(formats, axis_type):
    tx, params = ox.adamw(1e-3, **formats), shard_params(axis_type)
    for init in (tx.init, jax.jit(tx.init)):
        assert_sharded_like(init(params), params)
    state = tx.update(params, tx.init(params), params)[1]
    assert_sharded_like(state, params)
    from_one_device = ox.get_moments(ox.adam(1e-3).init(PARAMS))
    assert_sharded_like(ox.set_moments(state, from_one_device), params)


@pytest.mark.parametrize(
    ("name", "moments", "weights", "axis_type"),
    [
        (*case, AxisType.Auto if case in helpers.SAMPLED_CASES else AxisType.Explicit)
        for case in helpers.CASES
        if case[0] != "lamb"
    ]
    + [("adamw", "8bit", "stochastic", AxisType.Explicit)],
)
def test_elementwise_optimizers_need_no_collective(name, moments, weights, axis_type):
    tx = make_optimizer(name, moments=moments, weights=weights)
    assert find_collectives(tx, shard_params(axis_type)) == []


@parametrize_each_value(formats=SAMPLED_FORMATS, axis_type=AXIS_TYPES)
def test_norms_need_only_scalar_all_reduces(formats, axis_type):
    actual = find_collectives(
        optax.chain(ox.clip_by_global_norm(1.0), ox.lamb(1e-3, **formats)), shard_params(axis_type)
    )
    assert {operation for _, operation in actual} == {"all-reduce"}
    assert not any(re.search(r"\[\d", result) for result, _ in actual)


@helpers.parametrize_sampled_formats
def test_results_do_not_depend_on_the_mesh(formats):
    tx = ox.adamw(1e-2, **formats)
    layouts = PARAMS, shard_params(), shard_params(AxisType.Explicit, (4, 1))
    results, step = [], ox.make_step(tx)
    for gradients in layouts:
        carry = jax.tree.map(lambda x: x * 2, gradients), tx.init(gradients)
        for _ in range(4):
            carry = step(*carry, gradients)
        results.append(jax.device_get(carry))
    chex.assert_trees_all_equal(*results)


@parametrize_each_value(formats=SAMPLED_FORMATS, mapping=["shard_map", "pmap"])
def test_replicas_stay_identical(formats, mapping):
    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.lamb(1e-2, **formats))

    def run_training(params):
        gradients = jax.lax.pmean(params, "x")
        carry = params, tx.init(params)
        for _ in range(2):
            carry = helpers.apply_step(tx, *carry, gradients)
        return carry

    def train_replica(block):
        return jax.tree.map(lambda x: x[None], run_training(jax.tree.map(lambda x: x[0], block)))

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(train_replica, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    run_replicas = jax.pmap(run_training, "x") if mapping == "pmap" else jax.jit(mapped)
    result = run_replicas(jax.tree.map(lambda x: np.stack([x] * 4), PARAMS))
    replicas = [jax.tree.map(lambda x, i=i: np.asarray(x)[i], result) for i in range(4)]
    chex.assert_trees_all_equal(*replicas)
    assert (replicas[0][0]["both"] != PARAMS["both"]).any()


def test_large_low_precision_first_moment_on_a_mesh_and_in_shard_map():
    tx, leaf = ox.adam(1e-2, mu_dtype="bfloat16"), helpers.sample_tree({"w": (512, 512)})["w"]

    def run_training(leaf):
        return helpers.apply_step(tx, leaf, tx.init(leaf), leaf)[0]

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    sharded = jax.device_put(leaf, NamedSharding(mesh, P("x")))
    assert find_collectives(tx, sharded) == []
    for run in (
        run_training,
        jax.shard_map(run_training, mesh=mesh, in_specs=P("x"), out_specs=P("x")),
    ):
        np.testing.assert_allclose(jax.jit(run)(sharded), leaf - 1e-2 * np.sign(leaf), atol=2e-4)


@pytest.mark.usefixtures("cpu_backend")
def test_two_processes_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        distributed_worker.__name__,
        address,
        str(tmp_path / "result.npy"),
    ]
    hosts = [subprocess.Popen([*command, str(rank)], cwd=helpers.ROOT) for rank in range(2)]
    try:
        assert [host.wait(timeout=180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    np.testing.assert_array_equal(
        np.load(tmp_path / "result.npy"),
        distributed_worker.train_sampled_formats(jax.devices("cpu")[:2]),
    )


@parametrize_axis_types
@pytest.mark.parametrize("formats", [{}, FOUR_BYTES])
def test_sharded_state_over_replicated_parameters(formats, axis_type):
    mesh, tx = jax.make_mesh((4,), ("x",), (axis_type,)), ox.adamw(1e-2, **formats)
    rows, replicated = NamedSharding(mesh, P("x")), NamedSharding(mesh, P())
    leaf = PARAMS["both"]
    expected, _ = ox.make_step(tx)(leaf + 0, tx.init(leaf), leaf)
    layout = jax.tree.map(lambda x: rows if x.ndim else replicated, jax.eval_shape(tx.init, leaf))
    user_step = jax.jit(
        lambda *args: helpers.apply_step(tx, *args), out_shardings=(replicated, layout)
    )
    for step in (ox.make_step(tx), user_step):
        params, gradients = (jax.device_put(np.array(leaf), replicated) for _ in range(2))
        params, state = step(params, jax.jit(tx.init, out_shardings=layout)(params), gradients)
        assert params.sharding.is_equivalent_to(replicated, 2)
        assert state[1].sharding.is_equivalent_to(rows, 2)
        assert helpers.compute_relative_error(params, expected, leaf) < 0.01


@parametrize_axis_types
def test_wrappers_on_a_mesh(axis_type):
    inner = ox.chain(ox.clip_by_global_norm(1.0), ox.scale_by_adam(), optax.scale(-0.1))
    tx = ox.apply_if_finite(ox.MultiSteps(inner, 2, accumulator_dtype="bfloat16"), 3)
    results, step = [], ox.make_step(tx)
    for gradients in (PARAMS, shard_params(axis_type)):
        carry = jax.tree.map(lambda x: x * 2, gradients), tx.init(gradients)
        results.append(step(*step(*carry, gradients), gradients))
    assert_sharded_like(results[1][1], gradients)
    assert (
        helpers.compute_relative_error(
            results[1][0], results[0][0], helpers.flatten_tree(PARAMS) * 2
        )
        < 0.01
    )


@pytest.mark.parametrize(
    ("formats", "on_host"), [({}, "state"), ({}, "everything"), (FOUR_BYTES, "everything")]
)
def test_arrays_in_host_memory(formats, on_host):
    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(1e-2, **formats))
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    expected = helpers.apply_step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    params, state = PARAMS, jax.device_put(tx.init(PARAMS), host)
    if on_host == "everything":
        params = jax.device_put(params, host)
    step = jax.jit(lambda *args: helpers.apply_step(tx, *args))
    step = compute_on(step, compute_type="device_host", out_memory_spaces=jax.memory.Space.Host)
    actual = jax.jit(step)(params, state, params)
    chex.assert_trees_all_close(ox.float32_params(*actual), ox.float32_params(*expected), rtol=1e-6)
    chex.assert_trees_all_equal(
        ox.float32_params(params, state), helpers.cast_tree(PARAMS, "float32")
    )
