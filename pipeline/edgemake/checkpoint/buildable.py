"""What no route builds, as a config alone shows it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgemake.checkpoint.config import not_built, stated_kind, supported
from edgemake.errors import InputError
from edgemake.formats.discover import Files


def no_route(files: Files, params: Mapping[str, Any]) -> InputError:
    """The one error for a model that `find_family` gives None for."""
    kind, classes, config = stated_kind(files, params)
    said = kind or classes
    assert said
    problem = said.problem(", an architecture that is not supported", supported())
    return InputError(
        replace(problem, detail=not_built(said.value, *(k for k in config if config[k])))
    )
