"""The optimizers and formats that `benchmarks.speed` times and `benchmarks.gpu` compiles.

To add an optimizer to both, add one line to `OPTIMIZERS`.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import optax

LEARNING_RATE = 1e-4
MICRO_BATCH_COUNT = 4

Factory = Callable[..., optax.GradientTransformation]
"""Takes the library, which is `optax` or a copy of `optax_ext`, and keyword arguments."""


class Format(NamedTuple):
    """The dtype of the parameters, and the keyword arguments for the optax_ext factory."""

    dtype: str
    options: dict[str, str]


FORMATS = {
    "float32": Format("float32", {}),
    "master": Format("bfloat16", {}),
    "8bit": Format("bfloat16", {"moments": "8bit", "weights": "stochastic"}),
    "8bit-residual": Format("bfloat16", {"moments": "8bit", "weights": "residual"}),
    "16bit": Format("bfloat16", {"moments": "16bit", "weights": "stochastic"}),
    "32bit": Format("bfloat16", {"weights": "stochastic"}),
    "8bit-master": Format("bfloat16", {"moments": "8bit"}),
    "16bit-master": Format("bfloat16", {"moments": "16bit"}),
    "8bit-float32": Format("float32", {"moments": "8bit"}),
    "16bit-float32": Format("float32", {"moments": "16bit"}),
    "master-float16": Format("float16", {}),
    "8bit-float16": Format("float16", {"moments": "8bit", "weights": "stochastic"}),
}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """One algorithm.

    Attributes:
        factory: Creates the optimizer from either library.
        formats: The keys of `FORMATS` to measure.
        reference: The key in `OPTIMIZERS` of the algorithm to run in Optax, if not the same one.
        matrices_only: Whether it runs on trees of hidden matrices instead of whole models.
        period: The number of steps after which its work repeats.
    """

    factory: Factory
    formats: Sequence[str] = ("float32", "master", "8bit")
    reference: str | None = None
    matrices_only: bool = False
    period: int = 1


def bind_factory(name: str, **arguments: Any) -> Factory:
    """Returns a factory that calls `name` in the library, or else in its `contrib` module."""

    def create_optimizer(library: ModuleType, **options: Any) -> optax.GradientTransformation:
        module = library if hasattr(library, name) else library.contrib
        return getattr(module, name)(LEARNING_RATE, **arguments, **options)

    return create_optimizer


def bind_dialect(dialect: str, name: str) -> Factory:
    def create_optimizer(library: ModuleType, **options: Any) -> optax.GradientTransformation:
        module = importlib.import_module(f"{library.__name__}.dialects.{dialect}")
        return getattr(module, name)(LEARNING_RATE, **options)

    return create_optimizer


def wrap_factory(wrapper: str, factory: Factory, *arguments: Any) -> Factory:
    return lambda library, **options: getattr(library, wrapper)(
        factory(library, **options), *arguments
    )


def add_clipping(factory: Factory) -> Factory:
    return lambda library, **options: library.chain(
        library.clip_by_global_norm(1.0), factory(library, **options)
    )


def add_accumulation(factory: Factory, **fields: Any) -> Optimizer:
    factory = wrap_factory("MultiSteps", factory, MICRO_BATCH_COUNT)
    return Optimizer(factory, ["8bit"], period=MICRO_BATCH_COUNT, **fields)


def create_adamw_chain(
    library: ModuleType, moments: str, weights: str
) -> optax.GradientTransformation:
    """Returns clipping and AdamW, composed from their parts."""
    return library.chain(
        library.clip_by_global_norm(1.0),
        library.scale_by_adam(moments=moments),
        optax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(LEARNING_RATE),
        weights=weights,
    )


def define_dialect(dialect: str, name: str, reference: str = "adamw") -> Optimizer:
    return Optimizer(bind_dialect(dialect, name), ["float32"], reference)


def define_muon(reference: str | None = None, **arguments: Any) -> Optimizer:
    return Optimizer(bind_factory("muon", **arguments), ["float32", "8bit"], reference, True)


ADAMW = bind_factory("adamw", weight_decay=0.1)
OPTIMIZERS = {
    "adamw": Optimizer(ADAMW, list(FORMATS)),
    "clip-adamw": Optimizer(add_clipping(ADAMW)),
    "lamb": Optimizer(bind_factory("lamb")),
    "lion": Optimizer(bind_factory("lion")),
    "sgd": Optimizer(bind_factory("sgd", momentum=0.9)),
    "adafactor": Optimizer(bind_factory("adafactor"), ["float32", "32bit"]),
    "adafactor-momentum": Optimizer(bind_factory("adafactor", momentum=0.9), ["float32", "8bit"]),
    "adamax": Optimizer(bind_factory("adamax")),
    "amsgrad": Optimizer(bind_factory("amsgrad"), ["float32", "master", "16bit"]),
    "adagrad": Optimizer(bind_factory("adagrad"), ["float32", "master", "16bit"]),
    "nadamw": Optimizer(bind_factory("nadamw")),
    "adabelief": Optimizer(bind_factory("adabelief")),
    "radam": Optimizer(bind_factory("radam")),
    "rmsprop": Optimizer(bind_factory("rmsprop")),
    "adopt": Optimizer(bind_factory("adopt")),
    "ademamix": Optimizer(bind_factory("ademamix")),
    "schedule-free-adamw": Optimizer(bind_factory("schedule_free_adamw")),
    "lamb-decay": Optimizer(bind_factory("lamb", weight_decay=0.01)),
    "adamw-mu-dtype": Optimizer(bind_factory("adamw", mu_dtype="bfloat16"), ["float32", "master"]),
    "chain-adamw": Optimizer(create_adamw_chain, ["8bit"], "clip-adamw"),
    "finite-adamw": Optimizer(wrap_factory("apply_if_finite", ADAMW, 10), ["8bit"]),
    "multisteps-adamw": add_accumulation(ADAMW),
    "muon": define_muon(),
    **{f"muon-{x}": define_muon("muon", variant=x) for x in ("normuon", "hyperball", "angular")},
    "multisteps-muon": add_accumulation(bind_factory("muon"), matrices_only=True),
    "dialect-torch-adamw": define_dialect("torch", "AdamW"),
    "dialect-keras-adamw": define_dialect("keras", "AdamW"),
    "dialect-paddle-adamw": define_dialect("paddle", "AdamW"),
    "dialect-onnx-adam": define_dialect("onnx", "Adam"),
    "dialect-onnxruntime-adamw": define_dialect("onnxruntime", "AdamWOptimizer"),
    "dialect-keras-lamb": define_dialect("keras", "Lamb", "lamb"),
    "dialect-onnxruntime-lamb": define_dialect("onnxruntime", "LambOptimizer", "lamb"),
}


def get_reference_name(name: str) -> str:
    return OPTIMIZERS[name].reference or name


def create_optimizer(
    name: str, library: ModuleType, format_name: str = "float32", stacked: bool = False
) -> optax.GradientTransformation:
    """Creates `OPTIMIZERS[name]`. With `stacked`, axis 0 of each leaf is a layer axis."""
    options: dict[str, Any] = dict(FORMATS[format_name].options)
    if stacked and library is optax:
        numbers = optax.contrib.MuonDimensionNumbers(1, 2)
        options["muon_weight_dimension_numbers"] = lambda params: dict.fromkeys(params, numbers)
    elif stacked:
        options["layer_axes"] = 0
    return OPTIMIZERS[name].factory(library, **options)


def apply_gradients(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    gradients: optax.Updates,
) -> tuple[optax.Params, optax.OptState]:
    """Applies one step, as a user's own jitted function does."""
    updates, state = tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def jit_step(step: Callable[..., Any], *arguments: Any) -> jax.stages.Wrapped:
    """Binds `arguments`, and jits `step` with its parameters and state donated."""
    # Without `keep_unused`, a parameter that is overwritten without being read is not donated.
    return jax.jit(functools.partial(step, *arguments), donate_argnums=(0, 1), keep_unused=True)
