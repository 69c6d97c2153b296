"""Bytes per parameter, in-place updates, and `footprint`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ext as ox
from tests import helpers
from tests.helpers import make_optimizer, parametrize_all_formats

SHAPES = {"square": (1024, 1024), "odd": (67, 5021), "thin": (100_003, 3), "bias": (1024,)}


def make_large_shapes(dtype):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in SHAPES.items()}


@pytest.mark.parametrize(
    ("moments", "weights", "expected"),
    [("32bit", "master", 14), ("16bit", "master", 10), ("8bit", "stochastic", 4)],
)
def test_bytes_per_parameter(moments, weights, expected):
    params = {"w": jnp.ones((256, 256), jnp.bfloat16)}
    tx = ox.adamw(1e-3, moments=moments, weights=weights)
    byte_count = helpers.count_bytes((params, tx.init(params)))
    assert byte_count / params["w"].size == pytest.approx(expected, abs=1e-3)
    report = ox.footprint(tx, params)
    assert report.weights + report.state == byte_count


@parametrize_all_formats
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.usefixtures("cpu_backend")
def test_adam_has_no_full_size_temporary_in_a_user_jit(formats, dtype):
    tx, params = ox.adamw(1e-3, **formats), jax.ShapeDtypeStruct((512, 512), dtype)
    step = jax.jit(lambda *args: helpers.apply_step(tx, *args), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * params.size


@helpers.parametrize_cases
@pytest.mark.usefixtures("cpu_backend")
def test_clipped_step_is_in_place_with_small_temporaries(name, moments, weights):
    tx = optax.chain(
        ox.clip_by_global_norm(1.0), make_optimizer(name, moments=moments, weights=weights)
    )
    report = ox.footprint(tx, {"square": make_large_shapes("bfloat16")["square"]})
    assert report.not_in_place == 0
    assert report.temporaries / report.parameters <= 0.5


@pytest.mark.parametrize("mu_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usefixtures("cpu_backend")
def test_low_precision_first_moment_is_not_copied(dtype, mu_dtype):
    report = ox.footprint(ox.adamw(1e-3, mu_dtype=mu_dtype), make_large_shapes(dtype))
    assert report.temporaries / report.parameters <= 0.01


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.usefixtures("cpu_backend")
def test_norms_of_odd_shapes_need_small_temporaries(dtype):
    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.lamb(1e-3, weight_decay=0.01))
    report = ox.footprint(tx, make_large_shapes(dtype))
    assert report.temporaries / report.parameters <= 0.5


@helpers.parametrize_sampled_cases
def test_buffers_keep_their_addresses_and_gradients_are_only_read(name, moments, weights):
    def make_params():
        return {
            "float32": helpers.sample_tree({"a": (64, 8), "b": (64, 8)}),
            "bfloat16": helpers.sample_tree({"a": (64, 8)}, "bfloat16"),
            "ids": jnp.arange(64),
        }

    def get_buffer_addresses(*trees):
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(trees)]

    tx = make_optimizer(name, moments=moments, weights=weights)
    params, gradients = jax.tree.map(jnp.copy, make_params()), make_params()
    state = tx.init(params)
    before = get_buffer_addresses(params, state)
    assert get_buffer_addresses(*ox.make_step(tx)(params, state, gradients)) == before
    np.testing.assert_array_equal(
        helpers.flatten_tree(gradients), helpers.flatten_tree(make_params())
    )


@pytest.mark.usefixtures("cpu_backend")
def test_init_makes_no_float32_copy():
    tx, params = ox.adamw(1e-3, moments="8bit", weights="stochastic"), make_large_shapes("bfloat16")
    memory = jax.jit(tx.init).lower(params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1000


def test_make_step_passes_extra_arguments_and_equals_apply_updates():
    tx = ox.mixed_precision(optax.chain(ox.adam(0.1), optax.contrib.reduce_on_plateau()))
    params = helpers.sample_tree({"w": (9999,), "b": (9,)}, "bfloat16")
    expected, _ = helpers.apply_step(tx, params, tx.init(params), params, value=2.0)
    new_params, state = ox.make_step(tx)(
        jax.tree.map(jnp.copy, params), tx.init(params), params, value=2.0
    )
    np.testing.assert_array_equal(helpers.flatten_tree(new_params), helpers.flatten_tree(expected))
    assert state.inner_state[1].best_value == 2


@pytest.mark.usefixtures("cpu_backend")
def test_footprint_of_a_third_party_optimizer_on_a_model_larger_than_memory():
    params = [jax.ShapeDtypeStruct((70_000, 50_000), "float32")] * 2
    report = ox.footprint(optax.chain(optax.adam(1e-3), optax.contrib.reduce_on_plateau()), params)
    assert (report.weights, report.gradients) == (28e9, 28e9)
    assert report.state == pytest.approx(56e9, abs=100)
    assert "7,000,000,000 parameters" in str(report)
    assert str(report).splitlines()[3].split() == ["state", "56.00", "GB", "8.00"]


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_footprint_counts_a_buffer_that_cannot_be_reused():
    def update(gradients, state, params):
        return gradients, state.astype("float32")

    dtype_changing_tx = optax.GradientTransformation(lambda p: p.astype("bfloat16"), update)
    assert ox.footprint(dtype_changing_tx, jnp.ones(1000)).not_in_place == 4000


@pytest.mark.parametrize("library", [ox, optax])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_footprint_is_for_one_device_of_a_mesh(library, kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), PartitionSpec("x"))
    params = jax.ShapeDtypeStruct((1024, 256), "float32", sharding=sharding)
    report = ox.footprint(library.adam(1e-3), params)
    assert (report.devices, report.weights, report.not_in_place) == (4, params.size, 0)
    assert report.state == pytest.approx(2 * params.size, abs=16)


@pytest.mark.parametrize("tx", [ox.sgd(0.5), optax.contrib.prodigy(), optax.contrib.dog()])
def test_make_step_takes_arrays_that_share_a_buffer(tx):
    def make_params():
        shared = jnp.ones(4)
        return {"embedding": shared, "head": shared}

    expected, _ = helpers.apply_step(tx, make_params(), tx.init(make_params()), make_params())
    params = make_params()
    actual, _ = ox.make_step(tx)(params, tx.init(params), make_params())
    np.testing.assert_allclose(
        helpers.flatten_tree(actual), helpers.flatten_tree(expected), rtol=1e-6
    )
    params = {"embedding": jnp.ones(4), "head": jnp.ones(4)}
    actual, _ = ox.make_step(tx)(params, tx.init(params), params)
    np.testing.assert_allclose(
        helpers.flatten_tree(actual), helpers.flatten_tree(expected), rtol=1e-6
    )
