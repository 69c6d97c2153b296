"""Networks from both of PyTorch's exporters match ONNX Runtime and PyTorch's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch

from optax_ext.onnx import load
from tests.onnx_ext import networks
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_runtime_function,
    sample_normal,
)
from tests.onnx_ext.resnet import export_module, make_resnet18

TOKENS = np.random.default_rng(0).integers(1, networks.VOCABULARY, (3, 7))
TOKENS[1, 4:] = 0  # Padding.
IMAGES = sample_normal(3, 3, 8, 8)

# Each network, its input, and the newer exporter's opset. From 23 on it emits `Attention`.
NETWORKS = {
    "bert": (networks.Bert, TOKENS, 18),
    "gpt": (networks.Gpt, TOKENS, 20),
    "llama": (networks.Llama, TOKENS, 23),
    "vit": (networks.Vit, IMAGES, 20),
    "unet": (networks.UNet, IMAGES, 21),
    "mobilenet": (networks.MobileNet, IMAGES, 20),
    "lstm": (networks.Lstm, TOKENS, 20),
}


def flatten_arrays(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_onnx_runtime_and_pytorchs_gradients(tmp_path, name, dynamo):
    build, x, opset = NETWORKS[name]
    network, path = networks.assign_distinct_weights(build()), tmp_path / "model.onnx"
    # One exporter fixes a batch size of 1, and the other leaves the batch and the length open.
    axes = {0: "batch", 1: "length"} if x is TOKENS else {0: "batch"}
    options = (
        {"opset_version": opset} if dynamo else {"opset_version": 17, "dynamic_axes": {"x": axes}}
    )
    export_module(network, x[:1], path, dynamo=dynamo, input_names=["x"], **options)
    model, expected = load(path), network(torch.tensor(x))
    cotangent = sample_normal(*expected.shape, seed=1)

    @jax.jit
    def run_forward_and_backward(params, x):
        y, pullback = jax.vjp(lambda params: model.apply(params, x)[0], params)
        return y, *pullback(cotangent)

    y, grads = run_forward_and_backward(model.params, x)
    session = make_runtime_function(path)
    assert_all_close([y], [np.concatenate([session(one[None])[0] for one in x])], 0, 1e-4)

    # The exporters rename, transpose and join the weights, so they are paired by their values.
    expected.backward(torch.tensor(cotangent))
    loaded_weights = flatten_arrays(model.params.values())
    torch_weights = flatten_arrays(weights.detach() for weights in network.parameters())
    torch_grads = flatten_arrays(weights.grad for weights in network.parameters())
    is_exported = np.isin(torch_weights, loaded_weights)
    assert not torch_grads[
        ~is_exported
    ].any()  # An exporter may drop the rows of a table that are never read.
    np.testing.assert_array_equal(
        np.sort(loaded_weights), np.sort(torch_weights[is_exported]), err_msg=repr(model)
    )
    actual = flatten_arrays(grads[key] for key in model.params)[loaded_weights.argsort()]
    assert_all_close(
        [actual],
        [torch_grads[is_exported][torch_weights[is_exported].argsort()]],
        rtol=1e-3,
        atol=1e-4,
    )

    bfloat16_params = {
        key: jax.ShapeDtypeStruct(w.shape, jnp.bfloat16) for key, w in model.params.items()
    }
    bfloat16_grads = jax.eval_shape(jax.grad(lambda p: model.apply(p, x)[0].sum()), bfloat16_params)
    assert {grad.dtype.name for grad in bfloat16_grads.values()} == {"bfloat16"}

    scaled_params = {key: np.asarray(value) * 0.9 for key, value in model.params.items()}
    model.save(scaled_params, path)
    onnx.checker.check_model(path)
    assert_all_close(
        make_runtime_function(path)(x[:1]),
        [run_forward_and_backward(scaled_params, x)[0][:1]],
        0,
        1e-4,
    )


def test_resnet_with_folded_batch_norm_matches_onnx_runtime_at_any_batch(tmp_path):
    images = sample_normal(2, 3, 32, 32)
    path = export_module(make_resnet18(width=4), images[:1], tmp_path / "resnet.onnx", dynamo=False)
    model, session = load(path), make_runtime_function(path)
    expected = np.concatenate([session(image[None])[0] for image in images])
    assert_all_close(jax.jit(model.apply)(model.params, images), [expected], rtol=0, atol=1e-4)
