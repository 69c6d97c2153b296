"""Every public transformation and wrapper of `optax` and `optax.contrib`, with arguments."""

import inspect

import jax
import jax.numpy as jnp
import optax

# These have no return annotation.
_UNANNOTATED = {
    *("MultiSteps", "dog", "dowg", "monitor", "nadam", "nadamw", "scale_by_factored_rms"),
}
FACTORY_NAMES = {
    name
    for module in (optax, optax.contrib)
    for name, value in vars(module).items()
    if inspect.isfunction(value)
    and not name.startswith("_")
    and "GradientTransformation" in str(inspect.signature(value).return_annotation)
} | _UNANNOTATED

# Each takes the factory and the transformation to wrap.
WRAPPERS = {
    "MultiSteps": lambda wrap, tx: wrap(tx, 2),
    "apply_if_finite": lambda wrap, tx: wrap(tx, 3),
    "chain": lambda wrap, tx: wrap(tx),
    "conditionally_mask": lambda wrap, tx: wrap(tx, lambda step: step % 2 == 0),
    "conditionally_transform": lambda wrap, tx: wrap(tx, lambda step: step > 0),
    "flatten": lambda wrap, tx: wrap(tx),
    "inject_hyperparams": lambda wrap, tx: wrap(lambda rate: tx)(0.999),
    "inject_stateful_hyperparams": lambda wrap, tx: wrap(lambda rate: tx, (), jnp.float32)(0.999),
    "lookahead": lambda wrap, tx: wrap(tx, 5, 0.5, reset_state=True),
    "masked": lambda wrap, tx: wrap(tx, True),
    "mechanize": lambda wrap, tx: wrap(tx, s_init=1.0),
    "multi_transform": lambda wrap, tx: wrap({"all": tx}, "all"),
    "named_chain": lambda wrap, tx: wrap(("only", tx)),
    "partition": lambda wrap, tx: wrap({"all": tx}, "all"),
    "sam": lambda wrap, tx: wrap(tx, optax.sgd(1e-3)),
    "schedule_free": lambda wrap, tx: wrap(tx, 1e-3),
    "selective_transform": lambda wrap, tx: wrap(tx, freeze_mask=False),
    "split_real_and_imaginary": lambda wrap, tx: wrap(tx),
    "with_extra_args_support": lambda wrap, tx: wrap(tx),
}

# A factory that Optax adds with a required argument of another name fails here until it is added.
_REQUIRED = {
    "clipping": 0.5,
    "decay": 0.9,
    "eta": 1e-4,
    "gamma": 0.5,
    "l2_norm_clip": 1.0,
    "learning_rate": 1e-3,
    "mask": False,
    "max_backtracking_steps": 2,
    "max_delta": 0.5,
    "max_linesearch_steps": 2,
    "max_norm": 1.0,
    "measure": optax.tree.norm,
    "measure_name": "norm",
    "measures": {},
    "noise_multiplier": 0.0,
    "step_size": 0.75,
    "step_size_fn": lambda step: 0.75,
    "threshold": 0.5,
}
_OVERRIDES = {
    "add_decayed_weights": {"weight_decay": 0.5},
    "adadelta": {"learning_rate": 1.0},
    "adafactor": {"learning_rate": 1e-3},
    "dog": {"init_step": ("distance", 1e-3)},
    "apply_every": {"k": 4},
    "scale_by_distance_over_gradients": {"reps_rel": 1.0},
    "scale_by_muon": {
        "weight_dimension_numbers": dict.fromkeys("wb", optax.contrib.MuonDimensionNumbers())
    },
    "stateless": {"f": lambda updates, params: jax.tree.map(jnp.square, updates)},
    "stateless_with_tree_map": {"f": lambda update, param: update * update},
}
MEMBERS = sorted(FACTORY_NAMES - WRAPPERS.keys())
PER_EXAMPLE = ("differentially_private_aggregate", "dpsgd")


def get_factory(library, name):
    return getattr(library.contrib if hasattr(optax.contrib, name) else library, name)


def make_member(library, name):
    parameters = inspect.signature(get_factory(optax, name)).parameters
    overrides = _OVERRIDES.get(name, {}) | ({"key": 0} if "key" in parameters else {})
    required = [x for x, p in parameters.items() if p.default is p.empty and x not in overrides]
    return get_factory(library, name)(**{key: _REQUIRED[key] for key in required}, **overrides)


def make_wrapper(library, name, tx):
    return WRAPPERS[name](get_factory(library, name), tx)


def is_optimizer(name):
    """Whether the member of that name makes steps by itself."""
    parameters = inspect.signature(get_factory(optax, name)).parameters
    has_rate = "learning_rate" in parameters or name == "polyak_sgd"
    return has_rate and not name.startswith("scale_by_")
