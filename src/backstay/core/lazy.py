"""Importing a package's public names only when they are first used."""

from collections.abc import Callable, Mapping
from importlib import import_module


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """A package's `__getattr__`. `modules` maps each module under `backstay` to its names."""

    def find(name: str) -> object:
        for module, names in modules.items():
            if name in names.split():
                return getattr(import_module(f"backstay.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
