"""The pages of `docs/api` cover every public name that the package defines."""

import re

import griffe
import pytest

from tests.helpers import ROOT

API_DIRECTORY = ROOT / "docs" / "api"


@pytest.fixture(scope="module")
def package():
    return griffe.load("optax_ext", search_paths=[ROOT])


def resolve_path(package, path):
    """Returns the definition that `path` refers to, or None if it is outside the package."""
    try:
        member = package.modules_collection[path]
        return member.final_target if member.is_alias else member
    except (KeyError, griffe.AliasResolutionError):
        return None


def list_exports(package, module):
    """Yields the public path and the definition of each name in `module.__all__`."""
    for name in module.exports:
        if definition := resolve_path(package, f"{module.path}.{name}"):
            yield f"{module.path}.{name}", definition


@pytest.fixture(scope="module")
def documented(package):
    """The definitions that a `:::` directive renders, by path."""
    text = "".join(page.read_text(encoding="utf-8") for page in API_DIRECTORY.glob("*.md"))
    definitions = [resolve_path(package, x) for x in re.findall(r"^::: (\S+)", text, re.MULTILINE)]
    modules = [x for x in definitions if x.is_module]
    definitions += [x for module in modules for _, x in list_exports(package, module)]
    return {x.path: x for x in definitions}


def test_every_public_name_is_in_the_reference(package, documented):
    adapted_names = re.findall(r"`(.*?)`", (API_DIRECTORY / "optax.md").read_text(encoding="utf-8"))
    covered = {*documented}
    covered |= {
        x.path for name in adapted_names if (x := resolve_path(package, f"optax_ext.{name}"))
    }
    modules = [package[name] for name in ("rules", "dialects", "onnx")]
    modules += [x for x in package.modules.values() if x.name in package.exports]
    missing = [
        path
        for module in (package, *modules)
        for path, definition in list_exports(package, module)
        if definition.path not in covered and not is_optax_alias(package, definition)
    ]
    assert missing == []


def is_optax_alias(package, definition):
    """Whether `definition` assigns another name to an object of Optax."""
    value = definition.value if definition.is_attribute else None
    return isinstance(value, griffe.ExprName) and not resolve_path(package, value.canonical_path)


def list_annotations(definition):
    if definition.is_function:
        return [definition.returns, *(x.annotation for x in definition.parameters)]
    if definition.is_class:
        described = re.findall(r"^ +(\w+): ", definition.docstring.value, re.MULTILINE)
        return [x.annotation for x in definition.attributes.values() if x.name in described]
    return [getattr(definition, "value", None)]


def test_every_type_in_a_signature_is_in_the_reference(package, documented):
    types = {
        resolve_path(package, part.canonical_path)
        for definition in documented.values()
        for annotation in list_annotations(definition)
        if isinstance(annotation, griffe.Expr)
        for part in annotation.iterate(flat=True)
        if isinstance(part, griffe.ExprName)
    }
    paths = {x.path for x in types if x and not x.is_module}
    assert "optax_ext._train_step.make_train_step.TrainStep" in paths
    assert paths - documented.keys() == set()


def test_every_entry_has_a_docstring(documented):
    assert [path for path, x in documented.items() if not x.docstring] == []


def test_examples_are_in_a_section_that_is_formatted_as_code(documented):
    docstrings = {path: x.docstring.value for path, x in documented.items() if x.docstring}
    assert [path for path, x in docstrings.items() if ">>>" in x and "Examples:" not in x] == []
