"""Imports a second copy of optax_ext, such as a release, beside this checkout's."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

PACKAGE = "optax_ext"


class Checkout:
    """The copy of the package that is in `directory`."""

    def __init__(self, directory: Path) -> None:
        if not (directory / PACKAGE / "__init__.py").is_file():
            raise ValueError(f"{directory} must be a checkout that contains {PACKAGE}/__init__.py")
        self._directory = str(directory.resolve())
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[ModuleType]:
        """Yields the package, and resolves its imports to this copy inside the block."""
        replaced_modules = _pop_package_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, self._directory)
        try:
            yield importlib.import_module(PACKAGE)
        finally:
            sys.path.remove(self._directory)
            self._modules = _pop_package_modules()
            sys.modules.update(replaced_modules)


def _pop_package_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == PACKAGE]
    return {name: sys.modules.pop(name) for name in names}
