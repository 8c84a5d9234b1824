"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_optional_dependency(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the `feature` that needs it and the `extra` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        requirement = "'jax[cuda13]'" if extra == "cuda" else package
        raise ImportError(
            f"{feature} needs {package}, from phifit's {extra!r} extra: pip install {requirement}"
        ) from error
