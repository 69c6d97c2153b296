"""Muon's default choice of leaves and of their axes, on the models of real libraries."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

import optax_ext as ox
from tests import helpers


def create_tree(shapes):
    """Nested dicts of random arrays, from shapes by paths with slashes."""
    tree = {}
    for path, array in helpers.sample_tree(shapes).items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return tree


def compute_update(params, **settings):
    """The first update, with the parameters as their own gradients."""
    tx = ox.muon(1.0, ns_steps=2, **settings)
    return jax.jit(lambda params: tx.update(params, tx.init(params), params)[0])(params)


def compute_expected_update(array, output_axes):
    """The same for one array in float64, from its singular values."""
    array = np.asarray(array, np.float64)
    moved = np.moveaxis(array, output_axes, range(len(output_axes)))
    matrix = moved.reshape(np.prod(moved.shape[: len(output_axes)]), -1)
    u, values, v = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    update = -(max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5) * (u * values) @ v
    return np.moveaxis(update.reshape(moved.shape), range(len(output_axes)), output_axes)


def assert_orthogonalized(params, expected_output_axes):
    """`expected_output_axes` has an entry for each of Muon's leaves, by its path with slashes."""

    def flatten_by_path(tree):
        pairs = jax.tree.leaves_with_path(tree)
        paths = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs)
        return {p.removesuffix("/value"): x for p, (_, x) in zip(paths, pairs, strict=True)}

    labels = flatten_by_path(ox.muon_labels(params))
    assert {path for path in labels if labels[path] == "muon"} == expected_output_axes.keys()
    arrays, updates = flatten_by_path(params), flatten_by_path(compute_update(params))
    for path, axes in expected_output_axes.items():
        expected = compute_expected_update(arrays[path], axes)
        np.testing.assert_allclose(updates[path], expected, atol=5e-3, err_msg=path)


ATTENTION_AXES = {f"{name}/kernel": (1, 2) for name in ("query", "key", "value")}
ATTENTION_AXES["out/kernel"] = (2,)


@pytest.mark.parametrize("use_bias", [True, False])
def test_linen_attention_kernels_are_matrices(use_bias):
    module = nn.MultiHeadDotProductAttention(2, qkv_features=12, use_bias=use_bias)
    shapes = jax.eval_shape(module.init, jax.random.key(0), jnp.ones((3, 8)))["params"]
    assert_orthogonalized(helpers.sample_like(shapes, 0), ATTENTION_AXES)


def test_nnx_module_as_params():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.tokens = nnx.Embed(5, 8, rngs=rngs)
            self.stem = nnx.Conv(2, 8, (3,), rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=rngs)

        def __call__(self, x):
            return self.attention(self.stem(x))

    model = helpers.sample_like(nnx.eval_shape(lambda: Model(nnx.Rngs(0))), 0)
    expected = {f"attention/{path}": axes for path, axes in ATTENTION_AXES.items()}
    assert_orthogonalized(model, expected | {"stem/kernel": (2,)})


class EquinoxModel(eqx.Module):
    tokens: eqx.nn.Embedding
    stem: eqx.nn.Conv2d
    up_projection: eqx.nn.Linear
    down_projection: eqx.nn.Linear
    grid: eqx.nn.LayerNorm

    def __init__(self, key):
        self.tokens = eqx.nn.Embedding(5, 3, key=key)
        self.stem = eqx.nn.Conv2d(2, 12, (2, 1), key=key)
        self.up_projection, self.down_projection = (
            eqx.nn.Linear(3, 12, key=key),
            eqx.nn.Linear(12, 3, key=key),
        )
        self.grid = eqx.nn.LayerNorm((2, 3))

    def __call__(self, x):
        return self.down_projection(self.up_projection(x))


EQUINOX_MODEL = helpers.sample_like(jax.eval_shape(EquinoxModel, jax.random.key(0)), 0)


def test_equinox_module_as_params_has_its_outputs_first():
    expected = {f"{name}/weight": (0,) for name in ("stem", "up_projection", "down_projection")}
    assert_orthogonalized(EQUINOX_MODEL, expected)


@pytest.mark.parametrize("factory", [ox.lamb, ox.muon])
@pytest.mark.parametrize("entry", [None, ()])
def test_module_as_layer_axes_is_not_called(factory, entry):
    model = EQUINOX_MODEL.up_projection
    transformations = factory(0.1, layer_axes=jax.tree.map(lambda _: entry, model)), factory(0.1)
    actual, expected = (tx.update(model, tx.init(model), model)[0] for tx in transformations)
    chex.assert_trees_all_equal(actual, expected)


def test_convolutions_are_flattened_over_their_window_and_inputs():
    shapes = {
        "Conv_0/kernel": (3, 3, 2, 24),
        "conv_1d/kernel": (3, 2, 8),
        "downsample/kernel": (1, 1, 2, 4),
        "patch_embed/proj/kernel": (8, 8, 1, 2),
        "layer1.0.conv1.weight": (24, 2, 3, 3),
        "cls_token": (1, 1, 4),
    }
    expected = {path: (len(shape) - 1,) for path, shape in shapes.items() if "kernel" in path}
    assert_orthogonalized(create_tree(shapes), expected | {"layer1.0.conv1.weight": (0,)})


def test_hugging_face_state_dicts_have_their_outputs_first_except_in_gpt2():
    shapes = {
        "model.embed_tokens.weight": (9, 2),
        "model.layers.0.mlp.up_proj.weight": (8, 2),
        "transformer.h.0.mlp.c_fc.weight": (2, 8),
        "nanogpt.mlp.c_fc.weight": (8, 2),
        "nanogpt.mlp.c_fc.bias": (8,),
        "lm_head.dense.weight": (2, 2),
        "lm_head.decoder.weight": (9, 2),
    }
    expected = {
        "model.layers.0.mlp.up_proj.weight": (0,),
        "transformer.h.0.mlp.c_fc.weight": (1,),
        "nanogpt.mlp.c_fc.weight": (0,),
        "lm_head.dense.weight": (0,),
    }
    assert_orthogonalized(create_tree(shapes), expected)


@pytest.mark.parametrize(
    ("label", "paths"),
    [
        ("adam", "params/Embed_0/embedding wte/weight model/embed_tokens/weight pos_emb lm_head"),
        ("adam", "params/head/kernel output/weight classifier/kernel decoder/logits_dense/kernel"),
        ("adam", "shared/weight model.shared.weight proj_out/kernel posemb head/Dense_0/kernel"),
        ("adam", "embeddings.word_embeddings.weight cls.predictions.decoder.weight classifier/1/w"),
        ("adam", "SelfAttention.relative_attention_bias.weight query/bias q_norm/weight ln/scale"),
        ("muon", "layer_0/attention/output/kernel MultiHeadDotProductAttention_0/out/kernel"),
        ("muon", "multi_head_attention/query/w patch_embed/kernel member/kernel blocks/fc/weight"),
        ("muon", "image_classifier/mlp/kernel text_embedder/block/kernel block/proj_out/kernel"),
        ("muon", "time_embedding.linear_1.weight mlp.shared_expert.weight norm1.linear.weight"),
    ],
)
def test_embeddings_and_heads_are_recognized_by_name(label, paths):
    for path in paths.split():
        assert jax.tree.leaves(ox.muon_labels(create_tree({path: (2, 2)}))) == [label], path


def test_ancestor_of_several_matrices_is_not_a_head():
    params = create_tree({f"image_classifier/Dense_{i}/kernel": (2, 2) for i in range(2)})
    assert jax.tree.leaves(ox.muon_labels(params)) == ["muon", "muon"]


@pytest.mark.parametrize(
    "shapes",
    [
        {"query/kernel": (3, 4, 6), "o/kernel": (3, 6, 4)},
        {"conv/kernel": (3, 4, 6), "conv/bias": (3, 6)},
        {"query/kernel": (3, 4, 2, 2), "out/kernel": (3, 2, 2, 4)},
    ],
    ids=["dense", "dense-with-bias", "attention"],
)
def test_stack_needs_layer_axes(shapes):
    params = create_tree(shapes)
    with pytest.raises(ox.MismatchError, match="layer_axes"):
        ox.muon_labels(params)
    labels = ox.muon_labels(params, layer_axes=0)
    assert all(module["kernel"] == "muon" for module in labels.values())


def test_dimension_numbers_override_the_names():
    params = create_tree({"embedding": (3, 4), "kernel": (4, 4)})
    numbers = {"embedding": MuonDimensionNumbers(), "kernel": None}
    labels = ox.muon_labels(params, muon_weight_dimension_numbers=numbers)
    assert labels == {"embedding": "muon", "kernel": "adam"}
