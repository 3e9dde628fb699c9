"""Importing optional dependencies, which only some features need."""

from importlib import import_module
from typing import Any

from tunesmith.errors import ConfigError


def require(module: str, package: str, feature: str) -> Any:
    """Import `module`, or raise `ConfigError` saying that `feature` needs `package` installed."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{feature} needs {module}, which cannot be imported ({error}).",
            f"Install it with: pip install {package}",
        ) from None
