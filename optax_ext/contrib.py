"""The names of `optax.contrib`: recent and experimental optimizers."""

import optax
from optax.contrib import (
    COCOBState,
    DAdaptAdamWState,
    DifferentiallyPrivateAggregateState,
    DoGState,
    DoWGState,
    GaLoreDimensionNumbers,
    GaLoreState,
    HutchinsonState,
    MadgradState,
    MechanicState,
    MomoAdamState,
    MomoState,
    MuonDimensionNumbers,
    MuonState,
    NormalizeState,
    ProdigyState,
    ReduceLROnPlateauState,
    SAMState,
    ScaleByAdemamixState,
    ScaleBySimplifiedAdEMAMixState,
    ScheduleFreeState,
    SophiaState,
    SplitRealAndImaginaryState,
    hutchinson_estimator_diag_hessian,
)

from optax_ext._optimizers.ademamix import ademamix
from optax_ext._optimizers.adopt import adopt
from optax_ext._optimizers.muon import muon as _muon
from optax_ext._optimizers.muon import scale_by_muon
from optax_ext._optimizers.schedule_free import schedule_free_adamw
from optax_ext._wrappers.adapted_state import schedule_free_eval_params
from optax_ext._wrappers.factories import adapt_optimizer, adapt_transformation, with_optax_labels

muon = with_optax_labels(_muon)

# Optimizers without a rule, and wrappers. To give one a rule, replace its line with an import.
acprop = adapt_optimizer(optax.contrib.acprop)
cocob = adapt_optimizer(optax.contrib.cocob)
dadapt_adamw = adapt_optimizer(optax.contrib.dadapt_adamw)
dog = adapt_optimizer(optax.contrib.dog)
dowg = adapt_optimizer(optax.contrib.dowg)
dpsgd = adapt_optimizer(optax.contrib.dpsgd)
galore = adapt_optimizer(optax.contrib.galore)
madgrad = adapt_optimizer(optax.contrib.madgrad)
mechanize = adapt_optimizer(optax.contrib.mechanize)
momo = adapt_optimizer(optax.contrib.momo)
momo_adam = adapt_optimizer(optax.contrib.momo_adam)
prodigy = adapt_optimizer(optax.contrib.prodigy)
sam = adapt_optimizer(optax.contrib.sam)
schedule_free = adapt_optimizer(optax.contrib.schedule_free)
schedule_free_sgd = adapt_optimizer(optax.contrib.schedule_free_sgd)
simplified_ademamix = adapt_optimizer(optax.contrib.simplified_ademamix)
sophia = adapt_optimizer(optax.contrib.sophia)
split_real_and_imaginary = adapt_optimizer(optax.contrib.split_real_and_imaginary)

# Members of chains.
differentially_private_aggregate = adapt_transformation(
    optax.contrib.differentially_private_aggregate
)
normalize = adapt_transformation(optax.contrib.normalize)
reduce_on_plateau = adapt_transformation(optax.contrib.reduce_on_plateau)
scale_by_acprop = adapt_transformation(optax.contrib.scale_by_acprop)
scale_by_ademamix = adapt_transformation(optax.contrib.scale_by_ademamix)
scale_by_adopt = adapt_transformation(optax.contrib.scale_by_adopt)
scale_by_cocob = adapt_transformation(optax.contrib.scale_by_cocob, makes_steps=True)
scale_by_galore = adapt_transformation(optax.contrib.scale_by_galore)
scale_by_madgrad = adapt_transformation(optax.contrib.scale_by_madgrad, makes_steps=True)
scale_by_simplified_ademamix = adapt_transformation(optax.contrib.scale_by_simplified_ademamix)

__all__ = [
    "COCOBState",
    "DAdaptAdamWState",
    "DifferentiallyPrivateAggregateState",
    "DoGState",
    "DoWGState",
    "GaLoreDimensionNumbers",
    "GaLoreState",
    "HutchinsonState",
    "MadgradState",
    "MechanicState",
    "MomoAdamState",
    "MomoState",
    "MuonDimensionNumbers",
    "MuonState",
    "NormalizeState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "SAMState",
    "ScaleByAdemamixState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScheduleFreeState",
    "SophiaState",
    "SplitRealAndImaginaryState",
    "acprop",
    "ademamix",
    "adopt",
    "cocob",
    "dadapt_adamw",
    "differentially_private_aggregate",
    "dog",
    "dowg",
    "dpsgd",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "madgrad",
    "mechanize",
    "momo",
    "momo_adam",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_acprop",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_galore",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_simplified_ademamix",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "simplified_ademamix",
    "sophia",
    "split_real_and_imaginary",
]
