"""Resolves the state class names in pickles from releases 0.1 and 0.2, which name this module."""

import re

from optax_ext._engine.state import MIXED_PRECISION, StateLayout, get_state_class
from optax_ext._optimizers.adafactor import Adafactor
from optax_ext._optimizers.adagrad import Adagrad
from optax_ext._optimizers.adam import Adam, Amsgrad, RawAmsgrad
from optax_ext._optimizers.adamax import Adamax
from optax_ext._optimizers.lion import Lion
from optax_ext._optimizers.muon_rules import Muon
from optax_ext._optimizers.sgd import Momentum, Sgd, Velocity
from optax_ext._storage.moment_formats import make_moment_format
from optax_ext._storage.weight_formats import UNROUNDED, WEIGHT_FORMATS

_RULES = {
    rule.name: rule
    for rule in (
        *(Adam(), Amsgrad(), RawAmsgrad(), Adamax(), Adagrad(), Lion(), Muon()),
        *(Sgd(), Momentum(), Velocity(), Adafactor(), Adafactor(momentum=0.9)),
    )
}
_CLASS_NAME = re.compile(r"([A-Za-z]+?)(\d+bit)?(Master|Stochastic|Direction)State")


def __getattr__(class_name: str) -> type:
    match = _CLASS_NAME.fullmatch(class_name)
    if match is None or match[1] not in (_RULES if match[2] else [MIXED_PRECISION]):
        raise AttributeError(f"module {__name__!r} has no attribute {class_name!r}")
    name, moments, weights = match.groups()
    moment_format = make_moment_format(_RULES[name], moments) if moments else None
    weight_format = WEIGHT_FORMATS.get(weights.lower(), UNROUNDED)
    return get_state_class(StateLayout(name, moment_format, weight_format))
