"""The Keras dialect, against Keras."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext import dialects
from optax_ext.dialects import keras as keras_dialect
from tests.dialects.helpers import assert_close, run_training, sample_problem

keras = pytest.importorskip("keras")

NAMES = {"my_layer/bias": "bias", "my_layer/kernel": "kernel"}


def make_dense_layer():
    layer = keras.layers.Dense(3, kernel_initializer="zeros", name="my_layer")
    layer.build((None, 4))
    return layer


def run_keras_optimizer(optimizer, params, gradients):
    layer = make_dense_layer()
    layer.set_weights([params["kernel"], params["bias"]])
    optimizer.build(layer.weights)
    return layer, apply_gradients(optimizer, layer, gradients)


@functools.cache
def get_compiled_step(optimizer):
    return jax.jit(optimizer.stateless_apply)


def apply_gradients(optimizer, layer, gradients):
    """Steps the optimizer as `Model.fit` does on JAX."""
    for step in gradients:
        weights, state = get_compiled_step(optimizer)(
            [v.value for v in optimizer.variables],
            [step[v.name] for v in layer.weights],
            [v.value for v in layer.weights],
        )
        for variable, x in zip(layer.weights + optimizer.variables, weights + state, strict=True):
            variable.assign(x)
    return {v.name: v.numpy() for v in layer.weights}


def get_values_by_path(optimizer):
    return {v.path: v.numpy() for v in optimizer.variables}


def resume_training(tx, params, moments, gradients):
    return run_training(tx, params, gradients, ox.set_moments(tx.init(params), moments))[0]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "Lamb", "SGD", "Adagrad"])
def test_arguments_and_defaults_match_keras(name):
    *reference, _ = inspect.signature(getattr(keras.optimizers, name)).parameters.values()
    candidate = list(inspect.signature(getattr(keras_dialect, name)).parameters.values())[
        : len(reference)
    ]
    assert [(p.name, p.default) for p in candidate] == [(p.name, p.default) for p in reference]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Adam", {"clipnorm": 2.0}),
        ("AdamW", {"amsgrad": True, "beta_2": 0.5, "global_clipnorm": 3.5}),
        ("Adamax", {"clipvalue": 0.5}),
        ("Lamb", {"weight_decay": 0.3}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "clipnorm": 2.0, "weight_decay": 0.3}),
        ("SGD", {"global_clipnorm": 3.5}),
        ("SGD", {"clipvalue": 0}),
        ("Adagrad", {}),
    ],
)
def test_resumes_from_the_variables_and_the_config(name, kwargs):
    start, gradients = sample_problem()
    optimizer = getattr(keras.optimizers, name)(0.02, **kwargs)
    layer, params = run_keras_optimizer(optimizer, start, gradients[:3])
    tx = getattr(keras_dialect, name)(**optimizer.get_config())
    moments = keras_dialect.read_moments(optimizer.variables, params, NAMES)
    expected = apply_gradients(optimizer, layer, gradients[3:])
    assert_close(resume_training(tx, params, moments, gradients[3:]), expected)


def test_a_schedule_resumes_at_the_saved_step():
    start, gradients = sample_problem()
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 6), 0.9)
    layer, params = run_keras_optimizer(optimizer, start, gradients[:3])
    config = optimizer.get_config()
    with pytest.raises(ValueError, match=r"CosineDecay.*Optax schedule"):
        keras_dialect.SGD(**config)
    tx = keras_dialect.SGD(**config | {"learning_rate": optax.cosine_decay_schedule(0.1, 6)})
    state = ox.set_moments(
        tx.init(params), keras_dialect.read_moments(get_values_by_path(optimizer), params, NAMES)
    )
    expected = apply_gradients(optimizer, layer, gradients[3:])
    assert_close(run_training(tx, params, gradients[3:], state)[0], expected)


def test_a_mask_replaces_exclude_from_weight_decay():
    params, gradients = sample_problem()
    optimizer = keras.optimizers.Lamb(0.02, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    tx = keras_dialect.Lamb(**optimizer.get_config(), mask={"bias": False, "kernel": True})
    assert_close(
        run_training(tx, params, gradients)[0], run_keras_optimizer(optimizer, params, gradients)[1]
    )


def test_a_loss_scale_optimizer_is_unwrapped():
    start, gradients = sample_problem()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.02), 8.0)
    # The overflow halves the scale and skips a step, which therefore does not count.
    overflow = jax.tree.map(lambda x: x * np.inf, start)
    scaled = jax.tree.map(lambda g: 8 * g, gradients[:3])
    layer, params = run_keras_optimizer(optimizer, start, [*scaled, overflow])
    moments = keras_dialect.read_moments(optimizer.variables, params, NAMES)
    assert moments.count == 3
    expected = apply_gradients(optimizer, layer, jax.tree.map(lambda g: 4 * g, gradients[3:]))
    tx = keras_dialect.Adam(**optimizer.inner_optimizer.get_config())
    assert_close(resume_training(tx, params, moments, gradients[3:]), expected)


def test_the_averages_of_use_ema_are_read_as_weights():
    start, gradients = sample_problem(4)
    optimizer = keras.optimizers.Adam(0.02, use_ema=True, ema_momentum=0.75)
    layer, params = run_keras_optimizer(optimizer, start, gradients[:3])
    with pytest.raises(ox.MismatchError, match=r"use_ema.*my_layer_kernel_average.*Omit"):
        keras_dialect.read_moments(optimizer.variables, params, NAMES)
    averages = {v.name: v for v in optimizer.variables if v.path.endswith("_average")}
    rest = [v for v in optimizer.variables if v.name not in averages]
    names = {f"my_layer_{leaf}_average": leaf for leaf in params}
    average = dialects.read_weights(averages, params, names)
    tx = keras_dialect.Adam(**optimizer.get_config() | {"use_ema": False})
    params = resume_training(
        tx, params, keras_dialect.read_moments(rest, params, NAMES), gradients[3:]
    )
    assert_close(params, apply_gradients(optimizer, layer, gradients[3:]))
    expected = dialects.read_weights(averages, params, names)
    assert_close(optax.incremental_update(params, average, 0.25), expected)


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_gradient_accumulation_resumes_under_multi_steps(name):
    start, gradients = sample_problem(8)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = getattr(keras.optimizers, name)(schedule, gradient_accumulation_steps=2)
    layer, params = run_keras_optimizer(optimizer, start, gradients[:3])
    with pytest.raises(ox.MismatchError, match="between two updates"):
        keras_dialect.read_moments(optimizer.variables, params, NAMES, count=1)
    params = apply_gradients(optimizer, layer, gradients[3:4])
    for invalid_count in (None, 0, 3, 4):
        with pytest.raises(ox.MismatchError, match=r"counts batches.*optimizer\.iterations"):
            keras_dialect.read_moments(optimizer.variables, params, NAMES, count=invalid_count)
    count = int(optimizer.iterations)
    moments = keras_dialect.read_moments(optimizer.variables, params, NAMES, count=count)
    assert moments.count == 2
    tx = getattr(keras_dialect, name)(lambda n: optax.cosine_decay_schedule(0.1, 10)(2 * n + 1))
    actual = resume_training(optax.MultiSteps(tx, 2), params, moments, gradients[4:])
    assert_close(actual, apply_gradients(optimizer, layer, gradients[4:]))


def build_optimizer(name, /, **kwargs):
    optimizer = getattr(keras.optimizers, name)(**kwargs)
    optimizer.build(make_dense_layer().weights)
    return optimizer


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Lion", {}),
        ("RMSprop", {"momentum": 0.9}),
        ("ScheduleFreeAdamW", {}),
        *((name, {}) for name in ("Muon", "Nadam", "Adadelta", "Adafactor", "Ftrl")),
    ],
)
def test_other_optimizers_raise_under_any_name(name, kwargs):
    params, _ = sample_problem()
    with pytest.raises(ox.MismatchError, match=f"variables of Keras's {name}"):
        keras_dialect.read_moments(build_optimizer(name, **kwargs).variables, params, NAMES)
    renamed = build_optimizer(name, **kwargs, name="mine").variables
    with pytest.raises(ox.MismatchError, match=r"class_name|Only the whole state"):
        keras_dialect.read_moments(renamed, params, NAMES)
    with pytest.raises(ox.MismatchError, match=f"variables of Keras's {name}"):
        keras_dialect.read_moments(renamed, params, NAMES, class_name=name)


def test_a_renamed_optimizer_is_read_once_its_class_is_given():
    start, gradients = sample_problem(1)
    optimizer = keras.optimizers.SGD(0.5, 0.9, name="mine")
    run_keras_optimizer(optimizer, start, gradients)
    with pytest.raises(ox.MismatchError, match=r"'mine' does not identify.*class_name="):
        keras_dialect.read_moments(optimizer.variables, start, NAMES)
    moments = keras_dialect.read_moments(optimizer.variables, start, NAMES, class_name="SGD")
    assert_close(moments.velocity, jax.tree.map(lambda g: -0.5 * g, gradients[0]))


def test_a_number_may_be_a_keras_variable():
    tx = keras_dialect.SGD(
        keras.optimizers.SGD(0.25).learning_rate, weight_decay=keras.Variable(2.0)
    )
    assert_close(tx.update(1.0, tx.init(1.0), 1.0)[0], -0.75)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_leaf_without_a_gradient_shares_the_count_as_in_keras():
    start, gradients = sample_problem(4)
    gradients[:2] = [step | {"bias": None} for step in gradients[:2]]
    _, expected = run_keras_optimizer(keras.optimizers.AdamW(0.02), start, gradients)
    assert_close(run_training(keras_dialect.AdamW(0.02), start, gradients)[0], expected)


def test_unexpected_variables_are_reported():
    params, gradients = sample_problem(1)
    optimizer = keras.optimizers.Adam()
    run_keras_optimizer(optimizer, params, gradients)
    with pytest.raises(ox.MismatchError, match="no moment corresponds to the variable 'extra'"):
        keras_dialect.read_moments(get_values_by_path(optimizer) | {"extra": 0}, params, NAMES)
    with pytest.raises(ox.MismatchError, match=r"several optimizers.*'SGD'"):
        keras_dialect.read_moments(
            get_values_by_path(optimizer) | {"SGD/iteration": 0}, params, NAMES
        )
    with pytest.raises(ValueError, match=r"Pass optimizer\.variables"):
        keras_dialect.read_moments([v.numpy() for v in optimizer.variables], params, NAMES)
    with pytest.raises(ox.MismatchError, match="several variables are named 'iteration'"):
        keras_dialect.read_moments(optimizer.variables * 2, params, NAMES)


@pytest.mark.parametrize("kind", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_skips_leaves_without_a_gradient_and_keeps_dtypes(kind):
    half = jnp.zeros(4, jnp.float16)
    params = {"half": half, "frozen": jnp.ones(2), "steps": jnp.array([5, 100])}
    float0 = np.zeros(2, jax.dtypes.float0)
    gradients = {"half": half + 6e4, "frozen": None, "steps": float0}
    tx = keras_dialect.SGD(1.0, **{kind: 0.5})
    updates, _ = tx.update(gradients, tx.init(params), params)
    assert updates["half"].tolist() == [-0.5 if kind == "clipvalue" else -0.25] * 4
    assert updates["frozen"].tolist() == updates["steps"].tolist() == [0, 0]
    assert all(updates[key].dtype == params[key].dtype for key in params)
