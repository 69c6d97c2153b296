"""ONNX's two classification losses."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from optax_ext.onnx._operators.activations import log_softmax
from optax_ext.onnx._operators.tensors import promote_to_float32

Reduction = Literal["none", "sum", "mean"]


def negative_log_likelihood_loss(
    log_prob: Array,
    labels: Array,
    class_weights: Array | None = None,
    *,
    reduction: Reduction,
    ignore_index: int | None = None,
) -> Array:
    is_included = jnp.full(labels.shape, True) if ignore_index is None else labels != ignore_index
    labels = jnp.where(is_included, labels, 0)
    # An out-of-range label gives NaN, where indexing would clamp it or wrap it around.
    selected = jnp.take_along_axis(
        log_prob, labels[:, None], axis=1, mode="fill", wrap_negative_indices=False
    )[:, 0]
    weights = (
        is_included if class_weights is None else is_included * jnp.take(class_weights, labels)
    )
    loss = jnp.where(is_included, -promote_to_float32(selected), 0) * weights
    if reduction != "none":
        loss = loss.sum() / (weights.sum(dtype=loss.dtype) if reduction == "mean" else 1)
    return loss.astype(log_prob.dtype)


def softmax_cross_entropy_loss(
    scores: Array,
    labels: Array,
    class_weights: Array | None = None,
    *,
    reduction: Reduction,
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    log_prob = log_softmax(scores, axis=1)
    loss = negative_log_likelihood_loss(
        log_prob, labels, class_weights, reduction=reduction, ignore_index=ignore_index
    )
    return loss, log_prob
