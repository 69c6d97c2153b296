"""A rule that is written outside the package gets everything that a built-in optimizer has."""

import dataclasses
import pickle
from typing import ClassVar

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ext as ox
from tests import helpers
from tests.helpers import FOUR_BYTES


@dataclasses.dataclass(frozen=True)
class RMSProp(ox.UpdateRule):
    decay: float
    eps: float

    state_specs: ClassVar = {"nu": ox.StateSpec("nonnegative")}

    def update_state(self, state, grad, param, count):
        return {"nu": self.decay * state["nu"] + (1 - self.decay) * grad**2}

    def compute_direction(self, state, grad, param, count):
        return grad * jax.lax.rsqrt(state["nu"] + self.eps)


class ThreeAverages(ox.UpdateRule):
    """AdEMAMix with betas of 0.9, 0.95 and 0.98, and an alpha of 2."""

    state_specs: ClassVar = {
        "fast": ox.StateSpec("signed"),
        "slow": ox.StateSpec("signed"),
        "square": ox.StateSpec("nonnegative"),
    }

    def update_state(self, state, grad, param, count):
        return {
            "fast": 0.9 * state["fast"] + 0.1 * grad,
            "slow": 0.98 * state["slow"] + 0.02 * grad,
            "square": 0.95 * state["square"] + 0.05 * grad**2,
        }

    def compute_direction(self, state, grad, param, count):
        numerator = state["fast"] / (1 - 0.9**count) + 2 * state["slow"]
        return numerator / (jnp.sqrt(state["square"] / (1 - 0.95**count)) + 1e-8)


class ColumnNormalized(ox.UpdateRule):
    """Divides by the root of each column's sum of squares, and keeps the matrix's initial norm."""

    state_specs: ClassVar = {
        "squares": ox.StateSpec("float32", lambda shape: shape[1:], initial_value=1.0),
        "radius": ox.StateSpec("float32", (), initial_value=jnp.linalg.norm),
    }
    elementwise = False

    def update_state(self, state, grad, param, count):
        assert (grad.ndim, state["squares"].ndim, state["radius"].ndim) == (2, 1, 0)
        return state | {"squares": state["squares"] + (grad**2).sum(0)}

    def compute_direction(self, state, grad, param, count):
        return grad / jnp.sqrt(state["squares"])[None]

    def apply_direction(self, state, direction, param, learning_rate):
        moved = param - learning_rate * direction
        return moved * state["radius"] / jnp.linalg.norm(moved)


RULES = {
    "rmsprop": (RMSProp(0.9, 1e-8), optax.rmsprop(1e-2)),
    "ademamix": (ThreeAverages(), optax.contrib.ademamix(1e-2, 0.9, 0.95, 0.98, 2.0)),
}
PARAMS = helpers.sample_tree({"w": (32, 64), "b": (64,)}, "bfloat16")


@pytest.mark.parametrize(
    ("moments", "weights", "limit"),
    [("32bit", "master", 1e-3), ("16bit", "residual", 0.01), ("8bit", "stochastic", 0.25)],
)
@pytest.mark.parametrize("name", RULES)
def test_every_format_follows_optax_in_float32(name, moments, weights, limit):
    rule, reference = RULES[name]
    tx = ox.make_optimizer(rule, 1e-2, moments=moments, weights=weights)
    gradients = helpers.make_noisy_gradients(PARAMS, 30)
    actual = ox.float32_params(*helpers.run_steps(tx, PARAMS, gradients, 30))
    initial = helpers.cast_tree(PARAMS, "float32")
    expected, _ = helpers.run_steps(
        reference, initial, lambda t: helpers.cast_tree(gradients(t), "float32"), 30
    )
    assert helpers.compute_relative_error(actual, expected, initial) < limit


@pytest.mark.parametrize(("name", "expected"), [("rmsprop", 1), ("ademamix", 3)])
def test_each_packed_array_takes_one_byte_an_element(name, expected):
    param = jax.ShapeDtypeStruct((2048, 2048), "bfloat16")
    state = jax.eval_shape(ox.make_optimizer(RULES[name][0], 1e-2, **FOUR_BYTES).init, param)
    byte_count = helpers.count_bytes(state)
    assert byte_count / param.size == pytest.approx(expected, abs=0.01)


def test_mask_and_schedules():
    rule = RMSProp(lambda count: jnp.where(count == 0, 0.75, 0.0), 0.0)
    tx = ox.make_optimizer(rule, lambda count: 0.1, weight_decay=0.5, mask={"w": True, "b": False})
    params = {"w": jnp.ones(()), "b": jnp.ones(())}
    updates, state = tx.update(params, tx.init(params), params)
    np.testing.assert_allclose([updates["w"], updates["b"]], [-0.25, -0.2], rtol=1e-6)
    np.testing.assert_allclose(tx.update(params, state, params)[0]["b"], -0.1, rtol=1e-6)


def test_cautious_weight_decay_applies_only_along_the_direction():
    tx = ox.make_optimizer(RMSProp(0.0, 0.0), 1.0, weight_decay=ox.WeightDecay(0.5, "cautious"))
    param = jnp.ones(2)
    np.testing.assert_allclose(
        tx.update(jnp.array([3.0, -3]), tx.init(param), param)[0], [-1.5, 1], rtol=1e-6
    )


@pytest.mark.parametrize("layer_axis", [0, 1])
def test_a_matrix_rule_sees_one_layer(layer_axis):
    param, gradient = (np.random.default_rng(i).standard_normal((3, 4, 5)) for i in (0, 1))
    tx = ox.make_optimizer(ColumnNormalized(), 0.5, layer_axes=layer_axis)
    actual, state = helpers.run_steps(tx, jnp.float32(param), jnp.float32(gradient), 1)
    layers = (np.moveaxis(x, layer_axis, 0) for x in (np.asarray(actual), param, gradient))
    for actual_layer, weight, grad in zip(*layers, strict=True):
        moved = weight - 0.5 * grad / np.sqrt(1 + (grad**2).sum(0))
        expected = moved * np.linalg.norm(weight) / np.linalg.norm(moved)
        np.testing.assert_allclose(actual_layer, expected, rtol=1e-5, atol=1e-6)
    restored = ox.set_moments(tx.init(actual), ox.get_moments(state))
    np.testing.assert_array_equal(helpers.flatten_tree(restored), helpers.flatten_tree(state))


def test_checkpoints_and_format_changes():
    packed, plain = (ox.make_optimizer(ThreeAverages(), 1e-2, **f) for f in (FOUR_BYTES, {}))
    _, state = helpers.run_steps(plain, PARAMS, PARAMS, 2)
    moments = ox.get_moments(state)
    np.testing.assert_allclose(moments.slow["w"], 0.0396 * np.float32(PARAMS["w"]), rtol=1e-5)
    state = ox.set_moments(packed.init(PARAMS), moments)
    assert helpers.compute_relative_error(ox.get_moments(state).slow, moments.slow, 0) < 0.02
    restored = flax.serialization.from_bytes(
        packed.init(PARAMS), flax.serialization.to_bytes(state)
    )
    for copy in (restored, pickle.loads(pickle.dumps(state))):
        assert type(copy) is type(state)
        np.testing.assert_array_equal(helpers.flatten_tree(copy), helpers.flatten_tree(state))
    with pytest.raises(ox.MismatchError, match="given fast"):
        ox.set_moments(ox.adam(1e-3).init(PARAMS), moments)


def test_wrappers_and_make_train_step():
    def compute_loss(layers, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0].sum()

    def wrap_optimizer(library, tx):
        return library.MultiSteps(library.chain(library.clip_by_global_norm(1.0), tx), 2)

    tx = wrap_optimizer(ox, ox.make_optimizer(RULES["rmsprop"][0], 1e-2))
    reference = wrap_optimizer(optax, RULES["rmsprop"][1])
    initial, x = helpers.sample_tree({"w": (3, 8, 8)})["w"], jnp.ones((2, 8))
    expected, _ = helpers.run_steps(reference, initial, jax.grad(compute_loss)(initial, x), 2)
    step, actual, state = (
        ox.make_train_step(compute_loss, tx, memory_limit=0),
        initial + 0,
        tx.init(initial),
    )
    assert step.plan(actual, state, x).late == {}
    for _ in range(2):
        actual, state, _ = step(actual, state, x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_sharded_like_the_parameter(axis_type):
    tx, param = ox.make_optimizer(ThreeAverages(), 1e-2, **FOUR_BYTES), PARAMS["w"]
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (axis_type,)), PartitionSpec(None, "x"))
    sharded = jax.device_put(param, sharding)
    actual, state = helpers.run_steps(tx, sharded, sharded, 2)
    assert state.square_8bit.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(actual, helpers.run_steps(tx, param, param, 2)[0])


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("update_state", lambda g: {"v": g}, r"Faulty.update_state.*\['v'\].*\['nu'\]"),
        ("update_state", lambda g: g, r"Faulty.update_state.*dict.*\['nu'\]"),
        ("update_state", lambda g: {"nu": g[0]}, r"Faulty.update_state.*\(\).*'nu'.*\(4,\)"),
        ("update_state", lambda g: {"nu": g.astype("bfloat16")}, r"Faulty.*bfloat16.*'nu'"),
        ("compute_direction", lambda g: g[:2], r"Faulty.compute_direction.*\(2,\).*\(4,\)"),
        ("compute_direction", lambda g: None, r"Faulty.compute_direction.*NoneType"),
    ],
)
def test_a_wrong_result_names_the_rule_and_the_array(method, result, message):
    faulty = type("Faulty", (RMSProp,), {method: lambda self, state, grad, *_: result(grad)})
    tx, param = ox.make_optimizer(faulty(0.9, 1e-8), 1e-2), jnp.ones(4)
    with pytest.raises(TypeError, match=message):
        tx.update(param, tx.init(param), param)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"nu": ox.StateSpec("positive")}, "kind"),
        ({"count": ox.StateSpec("signed")}, "name"),
        ({"nu": ox.StateSpec("float32", (3,))}, "elementwise = False"),
    ],
)
def test_an_invalid_spec_is_rejected_at_construction(specs, message):
    with pytest.raises(ValueError, match=f"Faulty.state_specs.*{message}"):
        ox.make_optimizer(type("Faulty", (RMSProp,), {"state_specs": specs})(0.9, 1e-8), 1e-2)


def test_a_rule_that_reads_the_parameters_asks_for_them():
    tx, param = ox.make_optimizer(ColumnNormalized(), 0.5), jnp.ones((2, 2))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(param, tx.init(param))
