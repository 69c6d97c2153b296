"""A leaf that stacks layers gets the same updates as separate leaves would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext._engine import layer_loop
from tests import helpers
from tests.train_step import helpers as train_step

SIZES = np.array([1, 100], np.float32)
STACKS = helpers.sample_tree({"kernel": (4, 2, 6), "scale": (2, 4)})
STACKS = {"kernel": STACKS["kernel"] * SIZES[:, None], "scale": STACKS["scale"] * SIZES[:, None]}
AXES = {"kernel": 1, "scale": -2}
GRADIENTS = helpers.make_noisy_gradients(STACKS, 3)


def unstack_layers(stacks):
    return {name: list(jnp.moveaxis(x, AXES[name], 0)) for name, x in stacks.items()}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lamb", {"weight_decay": 0.1}),
        ("muon", {"adaptive": True, "ns_steps": 2, "muon_weight_dimension_numbers": None}),
        ("adafactor", {}),
    ],
)
def test_a_stack_trains_like_separate_layers_in_optax(name, settings):
    candidate = helpers.make_optimizer(name, 0.1, layer_axes=lambda _: AXES, **settings)
    actual, _ = helpers.run_steps(candidate, STACKS, GRADIENTS, 3)
    reference = helpers.make_optimizer(name, 0.1, optax, **settings)
    expected, _ = helpers.run_steps(
        reference, unstack_layers(STACKS), lambda t: unstack_layers(GRADIENTS(t)), 3
    )
    errors = jax.tree.map(
        helpers.compute_relative_error, unstack_layers(actual), expected, unstack_layers(STACKS)
    )
    assert helpers.flatten_tree(errors).max() < 1e-3


@pytest.mark.parametrize("axes", [3, (0, 0), True, {"kernel": 0}])
def test_axes_that_a_leaf_lacks_raise(axes):
    tx = ox.adafactor(0.1, layer_axes=axes)
    with pytest.raises(ox.MismatchError, match=r"layer_axes has .* for \['(kernel|scale)'\]"):
        tx.init(STACKS)


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_layer_loop_and_backward_pass_updates_are_bitwise_equal(name, monkeypatch):
    monkeypatch.setattr(layer_loop, "_ELEMENTS_PER_ITERATION", 1)
    formats = {"moments": "8bit", "weights": "stochastic", "layer_axes": {"w": 0, "head": None}}
    settings = {"ns_steps": 1, "muon_weight_dimension_numbers": None} if name == "muon" else {}
    tx = helpers.make_optimizer(name, 0.1, **formats, **settings)
    plan = train_step.compare_steps(
        train_step.loss, tx, train_step.create_random_params("bfloat16")
    )
    assert "['w']" not in plan.late
