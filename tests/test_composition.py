"""Optax's own code around a low-precision leaf is correct, or rejected with a remedy that is."""

import functools
import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext import _optax_compat
from tests import helpers

MIXED = {"bias": jnp.ones(2), "w": jnp.ones(2, jnp.bfloat16)}
GROUPS = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16)}
IS_A, IS_B = {"a": True, "b": False}, {"a": False, "b": True}
ADAM, SGD, SCALE = ox.adam(1e-3), ox.sgd(1e-4), optax.scale(0.1)
CHAINS = {
    "scale": lambda lib, tx: lib.chain(tx, SCALE),
    "ema": lambda lib, tx: lib.chain(optax.identity(), tx, optax.ema(0.9)),
    "plateau": lambda lib, tx: lib.chain(tx, optax.contrib.reduce_on_plateau()),
    "named": lambda lib, tx: lib.named_chain(("first", tx), ("second", SCALE)),
    "nested": lambda lib, tx: lib.chain(optax.chain(optax.identity(), tx), SCALE),
    "under cond": lambda lib, tx: lib.chain(optax.apply_if_finite(tx, 1), SCALE),
    "masked": lambda lib, tx: lib.chain(optax.masked(tx, True), SCALE),
    "injected": lambda lib, tx: lib.chain(optax.inject_hyperparams(lambda: tx)(), SCALE),
    "custom wrapper": lambda lib, tx: lib.chain(wrap_opaquely(tx), SCALE),
}
OPTIMIZERS = {
    "master": ADAM,
    "stochastic": ox.sgd(1e-3, weights="stochastic"),
    "scale_by": ox.scale_by_adamax(),
    "mixed_precision": ox.mixed_precision(optax.sgd(1e-3)),
    "adapted": ox.yogi(1e-3),
}


def wrap_opaquely(tx):
    init, update = tx
    return optax.GradientTransformation(init, lambda *args: update(*args))


def compute_update(tx, params):
    return tx.update(params, tx.init(params), params, value=1.0)[0]


def fill_tree(dtype, value=1, size=4096):
    return {"w": jnp.full(size, value, dtype)}


def train_weights(tx, params, gradients=None, step_count=400):
    gradients = params if gradients is None else gradients
    return ox.float32_params(*helpers.run_steps(tx, params, gradients, step_count))


def train_mean(*args, **kwargs):
    return helpers.compute_mean(train_weights(*args, **kwargs))


@pytest.mark.parametrize("make_chain", CHAINS.values(), ids=CHAINS)
@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_later_member_is_rejected_for_a_low_precision_leaf(tx, make_chain):
    compute_update(tx, MIXED)  # The check must also run once the update has been compiled.
    for call in (compute_update, jax.jit(compute_update, static_argnums=0)):
        with pytest.raises(ValueError, match=r"\['w'\].*Write optax_ext\.(named_)?chain"):
            call(make_chain(optax, tx), MIXED)


@pytest.mark.parametrize("make_chain", CHAINS.values(), ids=CHAINS)
def test_a_later_member_is_correct_in_float32_and_in_this_library(make_chain):
    tx, float32 = make_chain(optax, ox.adam(0.5)), helpers.cast_tree(MIXED, "float32")
    expected = helpers.compute_mean(compute_update(make_chain(optax, optax.adam(0.5)), float32))
    assert helpers.compute_mean(compute_update(tx, float32)) == pytest.approx(expected, 1e-4)
    for remedy in (ox.mixed_precision(tx), make_chain(ox, ox.adam(0.5))):
        assert helpers.compute_mean(compute_update(remedy, MIXED)) == pytest.approx(expected, 0.02)


def test_the_last_member_of_nested_chains_is_accepted():
    tx = optax.chain(SCALE, optax.named_chain(("first", SCALE), ("last", ox.adam(0.5))))
    assert helpers.compute_mean(compute_update(tx, MIXED)) == pytest.approx(-0.5, rel=1e-4)


UNSCALE = optax.scale(2**-15)
LOSSY_MEMBERS = {
    "clip": (optax.clip_by_global_norm(1), ADAM, "float16", 5, 400),
    "scale": (UNSCALE, ADAM, "float16", 2**-11, 400),
    "adapted scale": (ox.scale(2**-15), ADAM, "float16", 2**-11, 400),
    "scale, clip": (optax.chain(UNSCALE, ox.clip_by_global_norm(1)), ADAM, "float16", 2**-11, 400),
    "scale, upcast": (
        optax.chain(UNSCALE, optax.scale(np.float32(1))),
        ADAM,
        "float16",
        2**-11,
        400,
    ),
    "apply_every": (optax.apply_every(1024), SGD, "bfloat16", 1, 4096),
    "trace": (optax.trace(0.999), ox.sgd(1e-6), "bfloat16", 1, 1000),
    "ema": (optax.ema(0.999), SGD, "bfloat16", 1, 4096),
    "scale_by_adam": (optax.masked(optax.scale_by_adam(), True), SGD, "bfloat16", 1, 4096),
}


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    ("first", "last", "dtype", "gradient", "step_count"), LOSSY_MEMBERS.values(), ids=LOSSY_MEMBERS
)
def test_an_earlier_member_that_loses_the_gradient(first, last, dtype, gradient, step_count):
    def train_chain(chain, dtype):
        gradients = fill_tree(dtype, gradient)
        return train_mean(chain(first, last), fill_tree(dtype), gradients, step_count)

    with pytest.raises(ValueError, match=rf"\['w'\] is {dtype}.*Write optax_ext.chain"):
        train_chain(optax.chain, dtype)
    expected = train_chain(optax.chain, "float32")
    assert train_chain(ox.chain, dtype) == pytest.approx(expected, abs=1e-4)
    assert expected < 0.8


def test_a_global_norm_that_bfloat16_would_underestimate():
    gradients = [jnp.ones(256, "bfloat16"), *[jnp.full(1, 0.7, "bfloat16")] * 150]
    params, members = ox.tree.zeros_like(gradients), (optax.clip_by_global_norm(1), ox.sgd(1))
    with pytest.raises(ValueError, match=r"Write optax_ext\.chain"):
        jax.eval_shape(functools.partial(compute_update, optax.chain(*members)), params)
    weights = train_weights(ox.chain(*members), params, gradients, 1)
    assert np.linalg.norm(helpers.flatten_tree(weights)) == pytest.approx(1, rel=1e-5)


def test_a_decay_that_the_gradient_would_round_away():
    def alternate_sign(step):
        return jax.tree.map(lambda x: jnp.where(step % 2, x, -x), MIXED)

    members = optax.add_decayed_weights(1e-3), ox.sgd(1e-2)
    with pytest.raises(ValueError, match=r"Write optax_ext\.chain"):
        train_mean(optax.chain(*members), MIXED, alternate_sign)
    train = jax.jit(
        lambda: train_weights(ox.chain(*members), MIXED, alternate_sign, 4000),
        compiler_options={"xla_allow_excess_precision": False},
    )
    np.testing.assert_allclose(helpers.flatten_tree(train()), 0.961, atol=1e-3)


TWO_GROUPS = {
    "partition": lambda lib, a, b: lib.partition({True: a, False: b}, IS_A),
    "labelled by a function": lambda lib, a, b: lib.partition({True: a, False: b}, lambda _: IS_A),
    "masked": lambda lib, a, b: lib.chain(lib.masked(a, IS_A), lib.masked(b, IS_B)),
    "masked, reversed": lambda lib, a, b: lib.chain(lib.masked(b, IS_B), lib.masked(a, IS_A)),
}
parametrize_groupings = pytest.mark.parametrize("combine", TWO_GROUPS.values(), ids=TWO_GROUPS)


@parametrize_groupings
@pytest.mark.parametrize(
    "other",
    [optax.rmsprop(1e-3), optax.sgd(1e-3), optax.inject_hyperparams(optax.sgd)(1e-3)],
    ids=["rmsprop", "sgd", "injected"],
)
def test_an_optax_optimizer_in_another_group(combine, other):
    for params in (GROUPS, GROUPS | {"a": jnp.ones(2)}):
        with pytest.raises(ValueError, match=r"\['b'\] is bfloat16.*Write optax_ext\."):
            compute_update(combine(optax, ADAM, other), params)
    expected = train_weights(combine(optax, ADAM, other), GROUPS | {"b": jnp.ones(2)})
    actual = train_weights(combine(ox, ADAM, other), GROUPS)
    np.testing.assert_allclose(
        helpers.flatten_tree(actual), helpers.flatten_tree(expected), atol=1e-4
    )
    np.testing.assert_allclose(helpers.flatten_tree(actual), 0.6, atol=0.01)


@parametrize_groupings
def test_two_groups_of_this_library_are_accepted(combine):
    weights = train_weights(combine(optax, ADAM, ox.sgd(5e-4)), GROUPS)
    np.testing.assert_allclose(helpers.flatten_tree(weights), [0.6, 0.6, 0.8, 0.8], atol=1e-4)


def test_overlapping_masks_are_rejected():
    tx = optax.chain(optax.masked(ADAM, True), optax.masked(SGD, IS_B))
    with pytest.raises(ValueError, match=r"\['b'\] is bfloat16.*later member"):
        compute_update(tx, GROUPS)


@pytest.mark.parametrize(
    ("last", "expected"),
    [(optax.identity(), [0.6, 0.6]), (optax.freeze(IS_B), [0.6, 1])],
    ids=["identity", "freeze"],
)
def test_a_later_member_that_changes_no_step_is_accepted(last, expected):
    weights = train_weights(optax.chain(ADAM, last), GROUPS)
    np.testing.assert_allclose(helpers.flatten_tree(weights)[::2], expected, atol=1e-4)


def test_an_optimizer_under_microbatch_is_accepted():
    def compute_step(gradients):
        params = jnp.ones(2, "bfloat16")
        return compute_update(ox.sgd(0.25), params) * gradients.sum()

    step = optax.microbatch(compute_step, argnums=0, microbatch_size=2)(jnp.ones(4, "bfloat16"))
    assert step.tolist() == [-1, -1]


@pytest.mark.parametrize("name", ["value", "mask"])
def test_an_extra_argument_is_not_mistaken_for_a_hyperparameter(name):
    tx = optax.inject_hyperparams(ox.adamw, hyperparam_dtype=jnp.float32)(1e-3, weight_decay=0)
    carry = helpers.run_steps(tx, GROUPS, GROUPS, 400, **{name: jnp.ones((), "bfloat16")})
    assert helpers.compute_mean(ox.float32_params(*carry)) == pytest.approx(0.6, abs=1e-4)


@pytest.mark.parametrize(
    ("first", "dtype", "gradient_dtype"),
    [
        (optax.clip_by_block_rms(1), "bfloat16", "bfloat16"),
        (optax.inject_hyperparams(optax.clip, (), jnp.float32)(1.0), "bfloat16", "bfloat16"),
        (optax.snapshot("norm", optax.tree.norm), "bfloat16", "bfloat16"),
        (optax.trace(0.0, accumulator_dtype="float32"), "bfloat16", "bfloat16"),
        (optax.clip_by_global_norm(1), "bfloat16", "float32"),
        (optax.clip_by_global_norm(1), "float16", "float32"),
        (optax.chain(optax.clip(1), optax.zero_nans(), optax.freeze(False)), "float16", "float16"),
        (optax.clip_by_global_norm(100), "float32", "float16"),
    ],
)
def test_a_correct_earlier_member_is_accepted(first, dtype, gradient_dtype):
    last = optax.inject_hyperparams(ox.adam, hyperparam_dtype=jnp.float32)(1e-3)
    params, gradients = fill_tree(dtype, size=8), fill_tree(gradient_dtype, size=8)
    assert train_mean(optax.chain(first, last), params, gradients) == pytest.approx(0.6, abs=1e-4)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 1)])
def test_clipping_does_not_underflow_float16(wrap):
    tx = wrap(optax.chain(ox.clip_by_global_norm(1e-6), ADAM))
    expected = 1 - 0.4 / (1 + 1e-8 * 64e6)
    assert train_mean(tx, fill_tree("float16")) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("inner", [ADAM, optax.masked(ADAM, True)])
def test_flatten_may_not_hide_a_low_precision_leaf(inner):
    with pytest.raises(ValueError, match=r"\['w'\] is bfloat16.*Write optax_ext\.flatten"):
        optax.flatten(inner).init(MIXED)
    assert train_mean(ox.flatten(inner), MIXED) == pytest.approx(0.6, abs=1e-4)


def test_frozen_low_precision_leaves_restrict_nothing():
    tx = optax.partition({True: ADAM, False: optax.set_to_zero()}, {"bias": True, "w": False})
    assert train_mean(optax.chain(tx, optax.scale(0.5)), MIXED) == pytest.approx(0.9, abs=1e-4)


SKIP_LARGE = functools.partial(optax.skip_large_updates, max_squared_norm=1e9)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"use_grad_mean": False}, "float16"),
        ({"should_skip_update_fn": SKIP_LARGE}, "float16"),
        ({"accumulator_dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_multi_steps_that_sums_in_low_precision(options, dtype):
    params, gradients = fill_tree(dtype, size=8), fill_tree(dtype, 2000, size=8)
    with pytest.raises(ValueError, match=r"optax_ext\.MultiSteps"):
        train_mean(optax.MultiSteps(ADAM, 64, **options), params, gradients)
    actual = train_mean(ox.MultiSteps(ADAM, 64, **options), params, gradients, 640)
    assert actual == pytest.approx(0.99, abs=1e-5)


def test_lookahead_inside_mixed_precision():
    tx = ox.mixed_precision(optax.lookahead(ADAM, 5, 0.5))
    params = optax.LookaheadParams.init_synced(MIXED)
    assert train_mean(tx, params, MIXED) == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [
        (lambda tx: optax.chain(tx, SCALE), "bfloat16"),
        (lambda tx: optax.chain(SCALE, tx), "float16"),
        (lambda tx: optax.MultiSteps(tx, 2, use_grad_mean=False), "float16"),
    ],
)
def test_a_cached_trace_does_not_bypass_the_check(wrap, dtype):
    tx, params = ox.adam(1e-3), fill_tree(dtype)
    jitted = optax.GradientTransformation(tx.init, jax.jit(tx.update))
    jitted.update(params, tx.init(params), params)
    with pytest.raises(ValueError, match=r"Write optax_ext\."):
        train_mean(wrap(jitted), params)


def select_by_dtype(tree):
    return jax.tree.map(lambda x: x.dtype == jnp.bfloat16, tree)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda f: ox.mixed_precision(
            optax.partition({True: optax.set_to_zero(), False: optax.sgd(1e-3)}, f)
        ),
        lambda f: ox.chain(optax.masked(optax.set_to_zero(), f), ADAM),
        lambda f: ox.chain(
            ox.adamw(1e-3, weight_decay=0, mask=f), optax.masked(optax.set_to_zero(), f)
        ),
    ],
)
def test_leaves_selected_by_dtype_where_all_are_float32(make_optimizer):
    with pytest.raises(ValueError, match=r"\['w'\] by its dtype.*pass the tree"):
        make_optimizer(select_by_dtype).init(MIXED)
    actual = train_mean(make_optimizer(select_by_dtype(MIXED)), MIXED)
    assert actual == pytest.approx((1 + 0.6) / 2, abs=1e-4)


def test_hyperparameters_injected_around_mixed_precision():
    def make_optimizer(rate, b2):
        return ox.mixed_precision(optax.adam(rate, b2=b2))

    params = fill_tree("bfloat16")
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(make_optimizer)(1e-3, 0.999).init(params)
    for inject in (
        optax.inject_hyperparams(make_optimizer, hyperparam_dtype=jnp.float32),
        ox.inject_hyperparams(make_optimizer),
    ):
        assert train_mean(inject(1e-3, 0.999), params) == pytest.approx(0.6, 1e-4)


def test_the_check_does_not_depend_on_the_local_variables_of_optax_chain():
    names = r"\b(new_state|state|new_s|init_fns?|update_fns?|fn|params|updates)\b"
    namespace = dict(optax.chain.__globals__)
    exec(re.sub(names, r"other_\1", inspect.getsource(optax.chain)), namespace)
    chain = namespace["chain"]
    assert train_mean(chain(optax.clip(1), ADAM), MIXED) == pytest.approx(0.6, abs=1e-4)
    with pytest.raises(ValueError, match="later member"):
        compute_update(chain(ADAM, SCALE), MIXED)


def test_a_plain_update_enters_at_most_four_functions_of_the_check():
    tx, entered = ox.adamw(1e-3), set()
    state = tx.init(MIXED)

    def record_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename == _optax_compat.__file__:
            entered.add(frame.f_code.co_qualname)

    sys.setprofile(record_call)
    try:
        tx.update(MIXED, state, MIXED)
    finally:
        sys.setprofile(None)
    assert 1 <= len(entered) <= 4
