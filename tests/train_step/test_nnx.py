"""An NNX module trains as it does under `nnx.Optimizer`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_ext as ox
from tests.train_step.helpers import DEPTH, WIDTH, X, assert_trees_match

SGD = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))


class Model(nnx.Module):
    """Scanned blocks between two layers that share one kernel."""

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), DEPTH)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        self.embedding = nnx.Param(jnp.eye(WIDTH))
        self.head = self.embedding

    def __call__(self, x):
        run_blocks = nnx.scan(
            nnx.remat(lambda x, block: block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return run_blocks(x @ self.embedding[...], self.blocks) @ self.head[...]


def compute_loss(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def get_arrays(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


@pytest.fixture(scope="module")
def create_model():
    return nnx.jit(Model)


@pytest.mark.parametrize(
    "wrt", [nnx.Param, nnx.All(nnx.Param, nnx.PathContains("linear"))], ids=["all", "linear"]
)
def test_only_parameters_train_and_other_variables_advance(create_model, wrt):
    @nnx.jit
    def run_reference(model, optimizer, x):
        value, gradients = nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, wrt))(model, x)
        optimizer.update(model, gradients)
        return value

    model, expected_model = create_model(), create_model()
    optimizer, state = nnx.Optimizer(expected_model, SGD, wrt=wrt), SGD.init(nnx.state(model, wrt))
    step = ox.make_train_step(compute_loss, SGD, **({} if wrt is nnx.Param else {"wrt": wrt}))
    assert not any("blocks" in name for name in step.plan(model, state, X).late)
    for _ in range(3):
        model, state, value = step(model, state, X)
        expected_value = run_reference(expected_model, optimizer, X)
        assert_trees_match((get_arrays(model), value), (get_arrays(expected_model), expected_value))
    assert model.head is model.embedding


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: {"norm": module}])
def test_init_may_receive_the_module(wrap):
    def compute_sum(model, x):
        return (model["norm"] if isinstance(model, dict) else model)(x).sum()

    model = wrap(nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)))
    x = jnp.array([[0.0, 0.0], [4.0, 4.0]])
    model, _, _ = ox.make_train_step(compute_sum, SGD)(model, SGD.init(model), x)
    norm = model["norm"] if isinstance(model, dict) else model
    actual = [float(variable[0]) for variable in (norm.mean, norm.var, norm.scale, norm.bias)]
    assert actual == pytest.approx([1.0, 2.5, 0.95, -0.2])


def test_wrt_requires_a_module():
    with pytest.raises(TypeError, match=r"wrt.*NNX module"):
        ox.make_train_step(jnp.sum, SGD, wrt=nnx.Param)(X, SGD.init(X))


def test_footprint_of_an_abstract_module_has_state_for_parameters_only():
    model = nnx.eval_shape(lambda: nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)))
    size = ox.footprint(ox.make_train_step(compute_loss, SGD), model, X)
    assert (size.weights, size.state) == (4 * 4 * WIDTH, 2 * 4 * WIDTH)
