"""Every public name of Optax exists here with its signature, and has been classified."""

import ast
import inspect
import pickle
import tomllib

import optax
import pytest

import optax_ext as ox
from optax_ext._optax_compat import Role
from optax_ext._wrappers.roles import get_role
from tests import helpers
from tests import optax_catalogue as catalogue

SUBMODULES = ("contrib", "losses", "projections", "schedules", "transforms", "tree", "tree_utils")
parametrize_modules = pytest.mark.parametrize(
    ("module", "original"),
    [(ox, optax), *((getattr(ox, name), getattr(optax, name)) for name in SUBMODULES)],
    ids=("optax", *SUBMODULES),
)
# These have no state and round nothing, so Optax's own are correct in any dtype.
UNCHANGED_FACTORIES = {
    *("clip", "freeze", "identity", "keep_params_nonnegative", "scale_by_sign", "set_to_zero"),
    *("stateless", "stateless_with_tree_map", "with_extra_args_support", "zero_nans"),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def list_public_names(module):
    names = {*vars(module), *getattr(module, "__all__", ())} - {"functools", "typing"}
    return sorted(name for name in names if not name.startswith("_"))


@parametrize_modules
def test_every_name_is_exported(module, original):
    missing = set(list_public_names(original)) - set(module.__all__)
    assert not missing, "Re-export each new name, or adapt it with _wrappers/factories.py."


@parametrize_modules
def test_every_export_is_visible_without_running_the_module(module, original):
    statements, bound_names = ast.parse(inspect.getsource(module)).body, set()
    for node in statements:
        bound_names |= {x.asname or x.name for x in getattr(node, "names", ())}
        bound_names |= {x.id for x in getattr(node, "targets", ())}
    assert set(module.__all__) <= bound_names


@parametrize_modules
def test_every_function_accepts_the_calls_that_optax_accepts(module, original):
    def list_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return [("*" if x.kind is x.VAR_POSITIONAL else x.name, x.kind) for x in parameters]

    for name in list_public_names(original):
        actual, expected = getattr(module, name), getattr(original, name)
        if actual is not expected and callable(expected):
            extra = [x for x in list_parameters(actual) if x not in list_parameters(expected)]
            shared = [x for x in list_parameters(actual) if x not in extra]
            assert shared == list_parameters(expected), name
            assert {kind for _, kind in extra} <= {inspect.Parameter.KEYWORD_ONLY}, name


def test_only_factories_without_state_or_rounding_are_reexported():
    unchanged = {
        name
        for name in catalogue.FACTORY_NAMES
        if catalogue.get_factory(ox, name) is catalogue.get_factory(optax, name)
    }
    assert unchanged == UNCHANGED_FACTORIES


def test_every_optimizer_takes_weights():
    for name in filter(catalogue.is_optimizer, catalogue.MEMBERS):
        parameters = inspect.signature(catalogue.get_factory(ox, name)).parameters
        assert parameters["weights"].default == "master", name


def test_a_chain_classifies_each_member_as_it_does_optax_original():
    for name in catalogue.MEMBERS:
        actual, original = (get_role(catalogue.make_member(x, name).update) for x in (ox, optax))
        if catalogue.is_optimizer(name):
            assert (actual, original) == (Role.OPTIMIZER, Role.UNROUNDED_STEP), name
        else:
            assert actual is original, name


def test_an_adapted_factory_has_optax_documentation_and_can_be_pickled():
    assert "Zaheer" in ox.yogi.__doc__
    for function in (ox.yogi, ox.nadam, ox.masked, ox.contrib.sam, ox.tree.norm):
        assert pickle.loads(pickle.dumps(function)) is function


def test_version_is_that_of_the_package():
    project = tomllib.loads((helpers.ROOT / "pyproject.toml").read_text())["project"]
    assert ox.__version__ == project["version"]
