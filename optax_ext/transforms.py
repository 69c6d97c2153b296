"""The names of `optax.transforms`: members of chains, and wrappers."""

import optax
from optax.transforms import (
    AddNoiseState,
    ApplyIfFiniteState,
    ConditionallyMaskState,
    ConditionallyTransformState,
    ConditionFn,
    EmaState,
    MaskedNode,
    MaskedState,
    MonitorState,
    MultiStepsState,
    NonNegativeParamsState,
    PartitionState,
    ShouldSkipUpdateFunction,
    SnapshotState,
    TraceState,
    ZeroNansState,
    clip,
    freeze,
    keep_params_nonnegative,
    skip_not_finite,
    unitwise_clip,
    unitwise_norm,
    zero_nans,
)

from optax_ext._wrappers.apply_if_finite import apply_if_finite
from optax_ext._wrappers.chain import chain
from optax_ext._wrappers.clipping import clip_by_global_norm
from optax_ext._wrappers.factories import (
    adapt_function,
    adapt_optimizer,
    adapt_selector,
    adapt_transformation,
)
from optax_ext._wrappers.multi_steps import MultiSteps

conditionally_mask = adapt_optimizer(optax.conditionally_mask)
conditionally_transform = adapt_optimizer(optax.conditionally_transform)
flatten = adapt_optimizer(optax.flatten)
named_chain = adapt_optimizer(optax.named_chain)

masked = adapt_selector(optax.masked)
partition = adapt_selector(optax.partition)
selective_transform = adapt_selector(optax.selective_transform)

adaptive_grad_clip = adapt_transformation(optax.adaptive_grad_clip)
add_decayed_weights = adapt_transformation(optax.add_decayed_weights)
add_noise = adapt_transformation(optax.add_noise)
clip_by_block_rms = adapt_transformation(optax.clip_by_block_rms)
ema = adapt_transformation(optax.ema)
measure_with_ema = adapt_transformation(optax.measure_with_ema)
monitor = adapt_transformation(optax.monitor)
snapshot = adapt_transformation(optax.snapshot)
trace = adapt_transformation(optax.trace)

per_example_global_norm_clip = adapt_function(optax.per_example_global_norm_clip)
per_example_layer_norm_clip = adapt_function(optax.per_example_layer_norm_clip)
skip_large_updates = adapt_function(optax.skip_large_updates)


__all__ = [
    "AddNoiseState",
    "ApplyIfFiniteState",
    "ConditionFn",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "EmaState",
    "MaskedNode",
    "MaskedState",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "NonNegativeParamsState",
    "PartitionState",
    "ShouldSkipUpdateFunction",
    "SnapshotState",
    "TraceState",
    "ZeroNansState",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "apply_if_finite",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "ema",
    "flatten",
    "freeze",
    "keep_params_nonnegative",
    "masked",
    "measure_with_ema",
    "monitor",
    "named_chain",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "selective_transform",
    "skip_large_updates",
    "skip_not_finite",
    "snapshot",
    "trace",
    "unitwise_clip",
    "unitwise_norm",
    "zero_nans",
]
