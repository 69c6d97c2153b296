"""Adafactor against Optax's, and its row and column statistics with Flax, Orbax and meshes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ext as ox
from tests import helpers
from tests.helpers import compute_relative_error, run_steps

PARAMS = helpers.sample_tree({"square": (4, 4), "conv": (6, 2, 4), "thin": (5, 1)})
GRADIENTS = helpers.make_noisy_gradients(PARAMS, 6)
ADAFACTOR_8BIT = ox.adafactor(0.1, 2, momentum=0.9, moments="8bit", weights="stochastic")


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": optax.linear_schedule(0.1, 0.01, 6), "momentum": 0.9},
        {
            "multiply_by_parameter_scale": False,
            "clipping_threshold": None,
            "decay_rate": 0.5,
            "decay_offset": -2,
            "eps": 0.1,
            "weight_decay_rate": 0.1,
            "weight_decay_mask": {"square": True, "conv": False, "thin": True},
        },
    ],
    ids=["momentum", "decay"],
)
def test_matches_optax_and_continues_its_state(settings):
    candidate, reference = (x.adafactor(min_dim_size_to_factor=4, **settings) for x in (ox, optax))
    (actual, state), (expected, reference_state) = (
        run_steps(tx, PARAMS, GRADIENTS, 6) for tx in (candidate, reference)
    )
    for name, start in PARAMS.items():
        assert compute_relative_error(actual[name], expected[name], start) < 1e-5
    for tx, own_state, other_state in (
        (candidate, state, reference_state),
        (reference, reference_state, state),
    ):
        converted = ox.set_moments(tx.init(PARAMS), ox.get_moments(other_state))
        chex.assert_trees_all_close(converted, own_state, rtol=1e-4, atol=1e-6)


@pytest.mark.usefixtures("cpu_backend")
def test_a_large_leaf_of_odd_shape_needs_small_temporaries_and_is_scale_invariant():
    shape = (259, 263)
    params, gradient = (helpers.sample_tree({"w": shape}, seed=seed)["w"] for seed in (0, 1))
    gradient = np.asarray(gradient) * (np.arange(259) > 0)[:, None]
    squares = gradient.astype(np.float64) ** 2 + 1e-300
    update = gradient / np.sqrt(squares.mean(1)[:, None] / squares.mean() * squares.mean(0))
    update *= 0.1 * np.sqrt(np.mean(params**2)) / max(1, np.sqrt(np.mean(update**2)))

    tx = ox.adafactor(0.1)
    step = ox.make_step(tx).lower(params, tx.init(params), gradient).compile()
    assert step.memory_analysis().temp_size_in_bytes < 0.5 * params.size
    for scale in (1e-9, 1e8, 1e18):
        new_params, _ = step(jnp.copy(params), tx.init(params), gradient * np.float32(scale))
        assert compute_relative_error(new_params, params - update, params) < 1e-5


@pytest.mark.parametrize(
    ("tx", "limit"),
    [
        (ox.muon(0.1, moments="8bit", weights="stochastic"), 3.02),
        (ox.adafactor(0.1, momentum=0.9, moments="8bit", weights="stochastic"), 3.02),
        (ox.adafactor(0.1, weights="stochastic"), 2.02),
    ],
)
def test_bytes_per_parameter(tx, limit):
    params = jax.ShapeDtypeStruct((768, 768), jnp.bfloat16)
    assert helpers.count_bytes((params, jax.eval_shape(tx.init, params))) / params.size < limit


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_boxed_parameters_on_a_mesh_through_a_checkpoint(kind, tmp_path):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    array = jax.device_put(PARAMS["square"], NamedSharding(mesh, PartitionSpec("a", "b")))
    params = {"w": nn.Partitioned(array, ("a", "b"))}
    initial_state = ADAFACTOR_8BIT.init(params)
    specs = nn.get_partition_spec(initial_state)
    assert (specs.ema_8bit["w"], specs.v_row["['w']"]) == (PartitionSpec("a", "b"), PartitionSpec())

    updates, state = jax.jit(ADAFACTOR_8BIT.update)(params, initial_state, params)
    for old, new in zip(jax.tree.leaves(initial_state), jax.tree.leaves(state), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    squares = np.asarray(array) ** 2
    np.testing.assert_allclose(state.v_row["['w']"], squares.mean(1, keepdims=True), rtol=1e-5)
    assert (np.asarray(updates["w"].value) * np.asarray(array) <= 0).all()

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", initial_state)
    chex.assert_trees_all_equal(restored, state)


@pytest.mark.parametrize(
    "tx", [ADAFACTOR_8BIT, ox.muon(0.1, ns_steps=1, moments="8bit")], ids=["adafactor", "muon"]
)
def test_nnx_and_tree_map_params(tx):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert (model.kernel[...] < 1).all()
    moments = ox.get_moments(optimizer.opt_state)
    round_tripped = ox.get_moments(ox.set_moments(optimizer.opt_state, moments))
    assert helpers.flatten_tree(moments).min() > 0
    chex.assert_trees_all_close(round_tripped, moments, rtol=1e-5)

    state = tx.init({"w": PARAMS["square"]})
    shapes = optax.tree_map_params(tx, jnp.shape, state, transform_non_params=lambda _: None)
    assert set(jax.tree.leaves(shapes)) == {4}


def test_a_state_for_other_axes_raises():
    state = ox.adafactor(0.1, 4).init(PARAMS)
    with pytest.raises(ox.MismatchError, match=r"\['conv'\].*'v_row'.*keeps \{'v'"):
        ox.adafactor(0.1, factored=False).update(PARAMS, state, PARAMS)
    with pytest.raises(ox.MismatchError, match=r"\['conv'\].*given v_row"):
        ox.set_moments(ox.adafactor(0.1).init(PARAMS), ox.get_moments(state))
