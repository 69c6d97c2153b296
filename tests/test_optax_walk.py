"""Every transformation and wrapper of Optax, taken from `optax_ext`, follows Optax in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import helpers
from tests import optax_catalogue as catalogue

STEP_COUNT = 12
VALUES = {"w": np.linspace(1, 1.875, 8), "b": np.array([1.0, -1.5])}
FLOAT32 = {"w": "float32", "b": "float32"}
LOW_PRECISION = {"w": "bfloat16", "b": "float16"}
BFLOAT16 = {"w": "bfloat16", "b": "bfloat16"}
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def make_sgd(library):
    """Its steps are far below the spacing of either dtype. Unlike Adam's, they show a scale."""
    return library.sgd(2e-5, momentum=0.5)


def compute_loss(params):
    return sum(jnp.sum((x.astype("float32") - 3) ** 2) for x in jax.tree.leaves(params)) / 2


def make_params(name, dtypes):
    shapes = {"w": (2, 4), "b": (1, 2) if name == "scale_by_muon" else (2,)}
    return {key: jnp.asarray(x.reshape(shapes[key]), dtypes[key]) for key, x in VALUES.items()}


def compute_displacement(name, tx, dtypes):
    """How far the float32 weights move. The gradients are exact in every dtype."""
    tx, params = optax.with_extra_args_support(tx), make_params(name, dtypes)
    gradients = jax.tree.map(lambda x: x - 3, params)
    extra_args = {"sophia": {"obj_fn": compute_loss}, "sam": {}}.get(name, {"value": 25.0})
    if "linesearch" in name or name == "lbfgs":
        extra_args = {"value": compute_loss(params), "grad": gradients, "value_fn": compute_loss}
    if name in catalogue.PER_EXAMPLE:
        gradients = jax.tree.map(lambda x: x[None], gradients)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)

    def take_step(_, carry):
        return helpers.apply_step(tx, *carry, gradients, **extra_args)

    carry = params, tx.init(params)
    if name == "monitor":  # Its state changes structure in the first step.
        carry = take_step(0, carry)
    carry = jax.lax.fori_loop(0, 1 if "value_fn" in extra_args else STEP_COUNT, take_step, carry)
    assert jax.tree.map(jnp.result_type, carry[0]) == jax.tree.map(jnp.result_type, params)
    return jax.tree.map(lambda x, y: x - y.astype("float32"), ox.float32_params(*carry), params)


def assert_matches_optax(name, reference, runs):
    """Compares `reference` in float32 with each pair of a transformation and dtypes in `runs`."""
    runs = [(reference, FLOAT32), *runs]
    run_all = jax.jit(lambda: [compute_displacement(name, *run) for run in runs])
    expected, *results = map(helpers.flatten_tree, run_all())
    assert np.any(expected) or name == "set_to_zero"
    for actual, (_, dtypes) in zip(results, runs[1:], strict=True):
        tolerance = 1e-4 if dtypes == FLOAT32 else 5e-3
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected) + 5e-7


def list_accepted_runs(name, tx):
    """A run of `tx`, which has Optax's code around this library's, unless that is rejected."""
    try:
        jax.eval_shape(lambda: compute_displacement(name, tx, BFLOAT16))
    except ValueError as error:
        assert "import optax_ext as optax" in str(error)  # noqa: PT017
        return []
    return [(tx, BFLOAT16)]


@pytest.mark.parametrize("name", [x for x in catalogue.MEMBERS if catalogue.is_optimizer(x)])
def test_optimizer(name):
    tx, reference = (catalogue.make_member(library, name) for library in (ox, optax))
    assert_matches_optax(name, reference, [(tx, FLOAT32), (tx, LOW_PRECISION)])


@pytest.mark.parametrize("name", [x for x in catalogue.MEMBERS if not catalogue.is_optimizer(x)])
def test_member_of_a_chain(name):
    def make_chain(library, sgd_library):
        members = [catalogue.make_member(library, name), make_sgd(sgd_library)]
        is_last = "linesearch" in name or name == "reduce_on_plateau"
        if name == "measure_with_ema":
            members[0] = library.monitor({"norm": members[0]})
        return library.chain(*members[:: -1 if is_last else 1])

    run_name = "monitor" if name == "measure_with_ema" else name
    runs = list_accepted_runs(run_name, make_chain(optax, ox))
    runs.append((make_chain(ox, optax), LOW_PRECISION))
    assert_matches_optax(run_name, make_chain(optax, optax), runs)


@pytest.mark.parametrize("name", catalogue.WRAPPERS)
def test_wrapper(name):
    runs = [(catalogue.make_wrapper(ox, name, make_sgd(ox)), LOW_PRECISION)]
    if name != "with_extra_args_support":  # It is Optax's own, and changes no result.
        runs.append((catalogue.make_wrapper(ox, name, make_sgd(optax)), LOW_PRECISION))
    runs += list_accepted_runs(name, catalogue.make_wrapper(optax, name, make_sgd(ox)))
    assert_matches_optax(name, catalogue.make_wrapper(optax, name, make_sgd(optax)), runs)
