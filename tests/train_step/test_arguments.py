"""Static arguments, arguments that are not arrays, and donation of aliased arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext as ox

SGD = optax.sgd(0.25)


@dataclasses.dataclass(eq=False)
class PlainObject:
    x: jax.Array


def run_step(step, *args, **kwargs):
    return float(step(1.0, SGD.init(1.0), *args, **kwargs)[2])


def test_a_plain_object_raises_until_it_is_registered():
    @dataclasses.dataclass(eq=False)
    class Batch:
        x: jax.Array

    step, batch = ox.make_train_step(lambda w, batch: w * batch.x, SGD), Batch(jnp.float32(1))
    with pytest.raises(TypeError, match=r"args\[0\] is a Batch.*pytree"):
        run_step(step, batch)
    jax.tree_util.register_dataclass(Batch)
    for x in (1, 2, 3):
        batch.x = jnp.float32(x)
        assert run_step(step, batch) == x


def test_params_may_hold_constants_but_no_mutable_object():
    step = ox.make_train_step(lambda params: params["activation"](params["w"]), SGD)
    constants = {"activation": jax.nn.relu, "name": "layer", "dtype": jnp.float32, "flag": True}
    assert step({"w": 1.0} | constants, SGD.init(1.0))[0] == {"w": 0.75} | constants
    with pytest.raises(TypeError, match=r"params\['scale'\] is a PlainObject.*register_dataclass"):
        step({"w": 1.0, "scale": PlainObject(jnp.ones(()))}, SGD.init(1.0))


def test_a_string_in_a_batch_raises():
    step = ox.make_train_step(lambda w, batch: w * batch["x"], SGD)
    with pytest.raises(TypeError, match=r"batch\['id'\] is a str.*static_argnames"):
        run_step(step, batch={"x": 2.0, "id": "a"})
    assert run_step(step, batch={"x": 2.0}) == 2


@pytest.mark.parametrize(
    "options", [{"static_argnums": 2}, {"static_argnums": [-1]}, {"static_argnames": "mode"}]
)
def test_a_static_argument_is_traced_once_for_each_value(options):
    traced_modes = []

    def compute_loss(w, x, mode):
        traced_modes.append(mode)
        return w * x * len(str(mode))

    step = ox.make_train_step(compute_loss, SGD, **options)
    calls = [(1.0, "train"), (2.0, "train"), (1.0, 1), (1.0, True)]
    assert [run_step(step, *args) for args in calls] == [5, 10, 1, 4]
    assert run_step(step, 1.0, mode="ab") == 2
    assert list(map(str, traced_modes)) == ["train", "1", "True", "ab"]
    with pytest.raises(ValueError, match="not hashable"):
        run_step(step, 1.0, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_argnums": 0}, "params"),
        ({"static_argnames": "w"}, "params"),
        ({"static_argnums": 2}, "2 arguments"),
        ({"static_argnames": ["mode"]}, "mode"),
        ({"memory_limit": -1}, "memory_limit"),
        ({"memory_limit": "70GB"}, "memory_limit"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        ox.make_train_step(lambda w, x: w * x, SGD, **options)


def test_has_aux_requires_a_pair():
    with pytest.raises(TypeError, match=r"\(scalar, aux\)"):
        run_step(ox.make_train_step(lambda w: w, SGD, has_aux=True))


def test_float32_params_survive_a_donating_step():
    tx, params = ox.sgd(0.25), {"a": jnp.ones(2), "b": jnp.ones(2, jnp.bfloat16)}
    state = tx.init(params)
    snapshot = ox.float32_params(params, state)
    ox.make_step(tx)(params, state, jax.tree.map(jnp.ones_like, params))
    np.testing.assert_array_equal(list(snapshot.values()), 1)


def create_alias(x):
    """Returns another array object with the buffers of `x`."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)


@pytest.mark.parametrize("device_count", [1, 2])
@pytest.mark.parametrize("duplicate", [lambda x: x, create_alias], ids=["same object", "alias"])
@pytest.mark.parametrize("whole_step", [False, True])
def test_arrays_that_share_a_buffer_are_donated(device_count, duplicate, whole_step):
    if jax.device_count() < device_count:
        pytest.skip("needs several devices")
    mesh = jax.make_mesh((device_count,), ("data",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, P("data"))
    step = ox.make_step(SGD)
    if whole_step:
        step = ox.make_train_step(optax.tree.vdot, SGD)
    x, ones = (jax.device_put(np.ones(4, np.float32), sharding) for _ in range(2))
    params, state = {"a": x}, SGD.init(x)
    for expected in (0.75, 0.5):  # The second call duplicates a result of the first.
        params = {"a": params["a"], "b": duplicate(params["a"])}
        params = step(params, state, {"a": ones, "b": ones})[0]
        np.testing.assert_array_equal(list(params.values()), expected)
    retained = {"a": duplicate(params["b"]) if whole_step else params["b"], "b": ones}
    params = step(params, state, retained)[0]
    np.testing.assert_array_equal(params["a"], 0.375)
    np.testing.assert_array_equal(retained["a"], 0.5)
