"""Importing a package's public names only when they are first used."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """A package's `__getattr__`. `modules` maps each module under `backstay` to its names."""

    def find(name: str) -> object:
        for module, names in modules.items():
            if name in names.split():
                with _collector_paused():
                    found = getattr(import_module(f"backstay.{module}"), name)
                setattr(sys.modules[package], name, found)  # so that this is done only once
                return found
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


@contextmanager
def _collector_paused() -> Iterator[None]:
    """An import leaves little garbage, and searching for it would add a tenth to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # a program that has frozen objects keeps them so
                gc.freeze()
                gc.unfreeze()  # now all that it made counts as old, and is seldom searched
            gc.enable()
