"""Exports that are imported on first use, so that a command which needs no torch does not wait seconds for it."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `modules` gives, for each name, the module of the package that defines it."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return get
