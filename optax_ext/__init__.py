"""Optax, correct in bfloat16 and float16, and training in 4 bytes a parameter.

Every public name of Optax is here, so `import optax_ext as optax` migrates a program.
"""

import optax
from optax import (
    AdaptiveGradClipState,
    AddDecayedWeightsState,
    AddNoiseState,
    ApplyEvery,
    ApplyIfFiniteState,
    ArrayTree,
    ClipByGlobalNormState,
    ClipState,
    ConditionallyMaskState,
    ConditionallyTransformState,
    EmaState,
    EmptyState,
    FactoredState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    InjectHyperparamsState,
    InjectStatefulHyperparamsState,
    LookaheadParams,
    LookaheadState,
    MaskedNode,
    MaskedState,
    MaskOrFn,
    MonitorState,
    MultiStepsState,
    MultiTransformState,
    NonNegativeParamsState,
    OptState,
    Params,
    PartitionState,
    ScalarOrSchedule,
    ScaleByAdaDeltaState,
    ScaleByAdamState,
    ScaleByAdanState,
    ScaleByAmsgradState,
    ScaleByBacktrackingLinesearchState,
    ScaleByBeliefState,
    ScaleByLBFGSState,
    ScaleByLionState,
    ScaleByNovogradState,
    ScaleByRmsState,
    ScaleByRpropState,
    ScaleByRssState,
    ScaleByRStdDevState,
    ScaleByScheduleState,
    ScaleBySM3State,
    ScaleByTrustRatioState,
    ScaleByZoomLinesearchState,
    ScaleState,
    Schedule,
    ShouldSkipUpdateFunction,
    SnapshotState,
    TraceState,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    Updates,
    WrappedSchedule,
    ZeroNansState,
    ZoomLinesearchInfo,
    assignment,
    bias_correction,
    clip,
    constant_schedule,
    convex_kl_divergence,
    cosine_decay_schedule,
    cosine_distance,
    cosine_onecycle_schedule,
    cosine_similarity,
    ctc_loss,
    ctc_loss_with_forward_probs,
    experimental,
    exponential_decay,
    freeze,
    generalized_kl_divergence,
    hinge_loss,
    huber_loss,
    identity,
    init_empty_state,
    join_schedules,
    keep_params_nonnegative,
    kl_divergence,
    l2_loss,
    linear_onecycle_schedule,
    linear_schedule,
    log_cosh,
    matrix_inverse_pth_root,
    microbatch,
    microbatching,
    multi_normal,
    nnls,
    ntxent,
    periodic_update,
    perturbations,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    power_iteration,
    safe_increment,
    safe_int32_increment,
    safe_norm,
    safe_root_mean_squares,
    safe_softmax_cross_entropy,
    scale_by_sign,
    scale_gradient,
    second_order,
    set_to_zero,
    sgdr_schedule,
    sigmoid_binary_cross_entropy,
    sigmoid_focal_loss,
    skip_not_finite,
    smooth_labels,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
    squared_error,
    stateless,
    stateless_with_tree_map,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    with_extra_args_support,
    zero_nans,
)

from optax_ext import contrib, losses, projections, schedules, transforms, tree, tree_utils
from optax_ext._conversion.float32_params import float32_params
from optax_ext._conversion.get_moments import Moments, get_moments
from optax_ext._conversion.set_moments import set_moments
from optax_ext._engine.optimizer import make_optimizer
from optax_ext._engine.transformation import apply_updates
from optax_ext._engine.validation import MismatchError
from optax_ext._optimizers.adabelief import adabelief
from optax_ext._optimizers.adafactor import adafactor
from optax_ext._optimizers.adagrad import adagrad
from optax_ext._optimizers.adam import adam, adamw, amsgrad, scale_by_adam
from optax_ext._optimizers.adamax import adamax, adamaxw, scale_by_adamax
from optax_ext._optimizers.lamb import lamb
from optax_ext._optimizers.lion import lion
from optax_ext._optimizers.muon import muon, scale_by_muon
from optax_ext._optimizers.muon_groups import muon_labels
from optax_ext._optimizers.nadam import nadam, nadamw
from optax_ext._optimizers.radam import radam
from optax_ext._optimizers.rmsprop import rmsprop
from optax_ext._optimizers.sgd import sgd
from optax_ext._train_step.footprint import Footprint, footprint
from optax_ext._train_step.make_step import make_step
from optax_ext._train_step.make_train_step import TrainStep, make_train_step
from optax_ext._wrappers.adapted_state import (
    tree_map_params,
    upgrade_state,
    value_and_grad_from_state,
)
from optax_ext._wrappers.apply_if_finite import apply_if_finite
from optax_ext._wrappers.chain import chain
from optax_ext._wrappers.clipping import clip_by_global_norm, global_norm
from optax_ext._wrappers.factories import adapt_function, adapt_optimizer, adapt_transformation
from optax_ext._wrappers.inject_hyperparams import inject_hyperparams, inject_stateful_hyperparams
from optax_ext._wrappers.mixed_precision import mixed_precision
from optax_ext._wrappers.multi_steps import MultiSteps
from optax_ext.contrib import (
    DifferentiallyPrivateAggregateState,
    differentially_private_aggregate,
    dpsgd,
)
from optax_ext.rules import MomentPair, StateSpec, TrustRatio, UpdateRule, WeightDecay
from optax_ext.transforms import (
    adaptive_grad_clip,
    add_decayed_weights,
    add_noise,
    clip_by_block_rms,
    conditionally_mask,
    conditionally_transform,
    ema,
    flatten,
    masked,
    measure_with_ema,
    monitor,
    named_chain,
    partition,
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
    selective_transform,
    skip_large_updates,
    snapshot,
    trace,
)
from optax_ext.tree_utils import tree_update_infinity_moment as update_infinity_moment
from optax_ext.tree_utils import tree_update_moment as update_moment
from optax_ext.tree_utils import tree_update_moment_per_elem_norm as update_moment_per_elem_norm

__version__ = "0.3.0"

multi_transform = partition
incremental_update = adapt_function(optax.incremental_update)

# Optimizers without a rule. To give one a rule, replace its line with an import.
adadelta = adapt_optimizer(optax.adadelta)
adan = adapt_optimizer(optax.adan)
fromage = adapt_optimizer(optax.fromage)
lars = adapt_optimizer(optax.lars)
lbfgs = adapt_optimizer(optax.lbfgs)
lookahead = adapt_optimizer(optax.lookahead)
noisy_sgd = adapt_optimizer(optax.noisy_sgd)
novograd = adapt_optimizer(optax.novograd)
optimistic_adam = adapt_optimizer(optax.optimistic_adam)
optimistic_adam_v2 = adapt_optimizer(optax.optimistic_adam_v2)
optimistic_gradient_descent = adapt_optimizer(optax.optimistic_gradient_descent)
polyak_sgd = adapt_optimizer(optax.polyak_sgd)
rprop = adapt_optimizer(optax.rprop)
sign_sgd = adapt_optimizer(optax.sign_sgd)
signum = adapt_optimizer(optax.signum)
sm3 = adapt_optimizer(optax.sm3)
yogi = adapt_optimizer(optax.yogi)

# Members of chains.
apply_every = adapt_transformation(optax.apply_every)
centralize = adapt_transformation(optax.centralize)
normalize_by_update_norm = adapt_transformation(optax.normalize_by_update_norm)
scale = adapt_transformation(optax.scale, makes_steps=True)
scale_by_adadelta = adapt_transformation(optax.scale_by_adadelta)
scale_by_adan = adapt_transformation(optax.scale_by_adan)
scale_by_amsgrad = adapt_transformation(optax.scale_by_amsgrad)
scale_by_backtracking_linesearch = adapt_transformation(optax.scale_by_backtracking_linesearch)
scale_by_belief = adapt_transformation(optax.scale_by_belief)
scale_by_distance_over_gradients = adapt_transformation(optax.scale_by_distance_over_gradients)
scale_by_factored_rms = adapt_transformation(optax.scale_by_factored_rms)
scale_by_lbfgs = adapt_transformation(optax.scale_by_lbfgs)
scale_by_learning_rate = adapt_transformation(optax.scale_by_learning_rate, makes_steps=True)
scale_by_lion = adapt_transformation(optax.scale_by_lion)
scale_by_novograd = adapt_transformation(optax.scale_by_novograd)
scale_by_optimistic_gradient = adapt_transformation(optax.scale_by_optimistic_gradient)
scale_by_param_block_norm = adapt_transformation(optax.scale_by_param_block_norm)
scale_by_param_block_rms = adapt_transformation(optax.scale_by_param_block_rms)
scale_by_polyak = adapt_transformation(optax.scale_by_polyak)
scale_by_radam = adapt_transformation(optax.scale_by_radam)
scale_by_rms = adapt_transformation(optax.scale_by_rms)
scale_by_rprop = adapt_transformation(optax.scale_by_rprop)
scale_by_rss = adapt_transformation(optax.scale_by_rss)
scale_by_schedule = adapt_transformation(optax.scale_by_schedule, makes_steps=True)
scale_by_sm3 = adapt_transformation(optax.scale_by_sm3)
scale_by_stddev = adapt_transformation(optax.scale_by_stddev)
scale_by_trust_ratio = adapt_transformation(optax.scale_by_trust_ratio)
scale_by_yogi = adapt_transformation(optax.scale_by_yogi)
scale_by_zoom_linesearch = adapt_transformation(optax.scale_by_zoom_linesearch)

__all__ = [
    "AdaptiveGradClipState",
    "AddDecayedWeightsState",
    "AddNoiseState",
    "ApplyEvery",
    "ApplyIfFiniteState",
    "ArrayTree",
    "ClipByGlobalNormState",
    "ClipState",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "DifferentiallyPrivateAggregateState",
    "EmaState",
    "EmptyState",
    "FactoredState",
    "Footprint",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "LookaheadParams",
    "LookaheadState",
    "MaskOrFn",
    "MaskedNode",
    "MaskedState",
    "MismatchError",
    "MomentPair",
    "Moments",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "MultiTransformState",
    "NonNegativeParamsState",
    "OptState",
    "Params",
    "PartitionState",
    "ScalarOrSchedule",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleByAmsgradState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByBeliefState",
    "ScaleByLBFGSState",
    "ScaleByLionState",
    "ScaleByNovogradState",
    "ScaleByRStdDevState",
    "ScaleByRmsState",
    "ScaleByRpropState",
    "ScaleByRssState",
    "ScaleBySM3State",
    "ScaleByScheduleState",
    "ScaleByTrustRatioState",
    "ScaleByZoomLinesearchState",
    "ScaleState",
    "Schedule",
    "ShouldSkipUpdateFunction",
    "SnapshotState",
    "StateSpec",
    "TraceState",
    "TrainStep",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "TrustRatio",
    "UpdateRule",
    "Updates",
    "WeightDecay",
    "WrappedSchedule",
    "ZeroNansState",
    "ZoomLinesearchInfo",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "amsgrad",
    "apply_every",
    "apply_if_finite",
    "apply_updates",
    "assignment",
    "bias_correction",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "contrib",
    "convex_kl_divergence",
    "cosine_decay_schedule",
    "cosine_distance",
    "cosine_onecycle_schedule",
    "cosine_similarity",
    "ctc_loss",
    "ctc_loss_with_forward_probs",
    "differentially_private_aggregate",
    "dpsgd",
    "ema",
    "experimental",
    "exponential_decay",
    "flatten",
    "float32_params",
    "footprint",
    "freeze",
    "fromage",
    "generalized_kl_divergence",
    "get_moments",
    "global_norm",
    "hinge_loss",
    "huber_loss",
    "identity",
    "incremental_update",
    "init_empty_state",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "join_schedules",
    "keep_params_nonnegative",
    "kl_divergence",
    "l2_loss",
    "lamb",
    "lars",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "log_cosh",
    "lookahead",
    "losses",
    "make_optimizer",
    "make_step",
    "make_train_step",
    "masked",
    "matrix_inverse_pth_root",
    "measure_with_ema",
    "microbatch",
    "microbatching",
    "mixed_precision",
    "monitor",
    "multi_normal",
    "multi_transform",
    "muon",
    "muon_labels",
    "nadam",
    "nadamw",
    "named_chain",
    "nnls",
    "noisy_sgd",
    "normalize_by_update_norm",
    "novograd",
    "ntxent",
    "optimistic_adam",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "periodic_update",
    "perturbations",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "power_iteration",
    "projections",
    "radam",
    "rmsprop",
    "rprop",
    "safe_increment",
    "safe_int32_increment",
    "safe_norm",
    "safe_root_mean_squares",
    "safe_softmax_cross_entropy",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "scale_gradient",
    "schedules",
    "second_order",
    "selective_transform",
    "set_moments",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "sign_sgd",
    "signum",
    "skip_large_updates",
    "skip_not_finite",
    "sm3",
    "smooth_labels",
    "snapshot",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
    "stateless",
    "stateless_with_tree_map",
    "trace",
    "transforms",
    "tree",
    "tree_map_params",
    "tree_utils",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "upgrade_state",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]
