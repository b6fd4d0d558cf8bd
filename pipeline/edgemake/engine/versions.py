"""The installed version of a library, found without importing it."""

import functools
import re
import sys
from pathlib import Path


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@functools.cache
def _wheels_in(folder: str) -> dict[str, str]:
    stems = (path.stem.partition("-") for path in Path(folder).glob("*.dist-info"))
    return {_normal(name): version for name, _, version in stems}


def installed_wheels() -> list[dict[str, str]]:
    """The versions by name, in each folder of the import path that has any."""
    return [dict(sorted(found.items())) for found in map(_wheels_in, sys.path) if found]


@functools.cache
def library_version(name: str) -> str | None:
    """None if it is not installed."""
    # A wheel's folder names its version. importlib.metadata parses each README to find it,
    # which would be a sixth of a build with nothing to do.
    for folder in sys.path:
        if version := _wheels_in(folder).get(_normal(name)):
            return version
    import importlib.metadata

    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def distributions(package: str) -> list[str]:
    """The names under which an importable package is installed: scikit-learn for sklearn."""
    if library_version(package):
        return [package]
    import importlib.metadata

    return sorted(importlib.metadata.packages_distributions().get(package, [package]))
