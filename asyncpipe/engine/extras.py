"""Imports an optional package, or says which to install."""

import importlib
from typing import Any

from asyncpipe.errors import MissingPackageError

_PACKAGES = {"PIL": "pillow", "backports": "backports.zstd"}


def need(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        top = module.partition(".")[0]
        raise MissingPackageError(
            f"{purpose} needs a package: pip install {_PACKAGES.get(top, top)}"
        ) from error
