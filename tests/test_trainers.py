"""Under Flax linen, Flax NNX and Equinox: the loss falls as in float32, with one trace."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ext as ox
from tests.helpers import SAMPLED_FORMATS, parametrize_each_value

X = np.random.default_rng(0).standard_normal((32, 8), np.float32)
Y = np.tanh(X[:, ::-1])
BF16 = jnp.bfloat16


def make_optimizer(formats, **settings):
    return optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(0.03, **formats, **settings))


def compute_loss(predictions):
    return jnp.mean((predictions.astype("float32") - Y) ** 2)


def assert_trained(losses, traces, params):
    assert losses[-1] < 0.6 * losses[0]
    assert len(traces) == 1
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(BF16)}


def make_matrix_mask(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


def create_nnx_model():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("a", "b"))
    return nnx.Linear(8, 8, param_dtype=BF16, kernel_init=init, rngs=nnx.Rngs(0))


def make_nnx_step(traces):
    @nnx.jit
    def train_step(model, trainer):
        traces.append(1)
        loss, grads = nnx.value_and_grad(lambda model: compute_loss(model(X)))(model)
        trainer.update(model, grads)
        return loss

    return train_step


def create_equinox_model():
    return eqx.nn.MLP(8, 8, 16, 1, dtype=BF16, key=jax.random.key(0))


def assert_equinox_model_trains(model, tx, step_count, is_filtered):
    """`is_filtered` is whether `tx.update` receives only the arrays of `model`."""
    state, traces, losses = tx.init(eqx.filter(model, eqx.is_array)), [], []

    @eqx.filter_jit
    def train_step(model, state):
        traces.append(1)
        loss, grads = eqx.filter_value_and_grad(lambda m: compute_loss(jax.vmap(m)(X)))(model)
        params = eqx.filter(model, eqx.is_array) if is_filtered else model
        updates, state = tx.update(grads, state, params)
        return eqx.apply_updates(model, updates), state, loss

    for _ in range(step_count):
        model, state, loss = train_step(model, state)
        losses.append(loss)
    assert_trained(losses, traces, eqx.filter(model, eqx.is_array))


@pytest.fixture
def mesh():
    shape = (2, 2) if jax.device_count() >= 4 else (1, 1)
    with jax.set_mesh(mesh := jax.make_mesh(shape, ("a", "b"), (AxisType.Auto,) * 2)):
        yield mesh


@parametrize_each_value(formats=SAMPLED_FORMATS, partitioned=[True, False])
def test_linen_train_state(formats, partitioned, mesh):
    init = nn.initializers.lecun_normal()
    init = nn.with_partitioning(init, ("a", "b")) if partitioned else init
    model, traces = nn.Dense(8, param_dtype=BF16, kernel_init=init), []

    def create_state():
        params = model.init(jax.random.key(0), X)["params"]
        tx = make_optimizer(formats, mask=make_matrix_mask)
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    state = jax.jit(create_state)()
    shardings = nn.get_sharding(state, mesh)
    state = jax.device_put(state.replace(step=jnp.int32(0)), shardings)

    def train_step(state):
        traces.append(1)
        loss, grads = jax.value_and_grad(lambda p: compute_loss(model.apply({"params": p}, X)))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    train_step, losses = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings, None)), []
    for _ in range(12):
        state, loss = train_step(state)
        losses.append(loss)
    assert_trained(losses, traces, state.params)
    assert jax.tree.leaves(ox.float32_params(state.params, state.opt_state))[0].dtype == "float32"


@parametrize_each_value(formats=SAMPLED_FORMATS, mask_as=["function", "tree"])
def test_nnx_optimizer_sharded_with_a_decay_mask(formats, mask_as, mesh):
    model = create_nnx_model()
    mask = (
        make_matrix_mask if mask_as == "function" else make_matrix_mask(nnx.state(model, nnx.Param))
    )
    trainer, traces = nnx.Optimizer(model, make_optimizer(formats, mask=mask), wrt=nnx.Param), []
    train_step = make_nnx_step(traces)
    losses = [train_step(model, trainer) for _ in range(12)]
    assert_trained(losses, traces, nnx.state(model))
    for leaf in jax.tree.leaves(trainer.opt_state):
        if leaf.ndim == 2:
            assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, PartitionSpec("a", "b")), 2)

    next_trainer = nnx.Optimizer(model, make_optimizer({}), wrt=nnx.Param)
    next_trainer.opt_state = ox.set_moments(
        next_trainer.opt_state, ox.get_moments(trainer.opt_state)
    )
    assert train_step(model, next_trainer) < losses[-1]
    assert ox.get_moments(next_trainer.opt_state).count == 13
    float32_params = ox.float32_params(nnx.state(model, nnx.Param), next_trainer.opt_state)
    assert (float32_params["kernel"][...] != model.kernel[...]).any()


@parametrize_each_value(formats=SAMPLED_FORMATS, is_filtered=[False, True])
def test_equinox(formats, is_filtered):
    model = create_equinox_model()
    tx = make_optimizer(formats, mask=make_matrix_mask(eqx.filter(model, eqx.is_array)))
    assert_equinox_model_trains(model, tx, 12, is_filtered)


@pytest.mark.parametrize("trailing_members", [[], [optax.scale(0.5)]], ids=["last", "not last"])
def test_wrappers_under_nnx_on_a_mesh(trailing_members, mesh):
    model = create_nnx_model()
    chain = ox.chain(
        optax.clip_by_global_norm(1.0), ox.adamw(0.1, moments="8bit"), *trailing_members
    )
    tx = ox.apply_if_finite(ox.MultiSteps(chain, 2), 3)
    trainer, traces = nnx.Optimizer(model, tx, wrt=nnx.Param), []
    train_step = make_nnx_step(traces)
    assert_trained([train_step(model, trainer) for _ in range(16)], traces, nnx.state(model))


@pytest.mark.parametrize("trailing_members", [[], [optax.scale(0.5)]], ids=["last", "not last"])
def test_wrappers_under_equinox(trailing_members):
    chain = ox.chain(optax.add_decayed_weights(1e-4), ox.adam(0.05), *trailing_members)
    tx = ox.apply_if_finite(ox.MultiSteps(chain, 2), 3)
    assert_equinox_model_trains(create_equinox_model(), tx, 24, is_filtered=False)
