"""What no route builds, as a config alone shows it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgemake.checkpoint.config import find_family, not_built, read_config, stated_kind, supported
from edgemake.checkpoint.packing import find_packing
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.families import FAMILIES
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.stated import Statement
from edgemake.formats.discover import Files

_WRITES = re.compile(r".*(CausalLM|LMHeadModel|ConditionalGeneration|Seq2Seq(LM)?)", re.I)


def writes_text(architecture: str) -> bool:
    return bool(_WRITES.fullmatch(architecture))


def _writes(classes: Statement | None) -> bool:
    return bool(classes and writes_text(classes.value))


def check_buildable(files: Files, params: Mapping[str, Any]) -> None:
    """Raises InputError for what no weights could make buildable. `files` need hold only configs.

    Only a family builds a model that writes text, so any other model passes.
    """
    family, (kind, classes, _) = find_family(files, params), stated_kind(files, params)
    if family is None and (_writes(classes) or (kind and not kind.file)):
        raise no_route(files, params)
    if family and issubclass(family, Decoder) and _writes(classes):
        problems: list[Problem] = []
        read_config(files, "config.json", family, problems)
        raise_errors(problems)
        find_packing(files)


def no_route(files: Files, params: Mapping[str, Any]) -> InputError:
    """The one error for a model that `find_family` gives None for."""
    kind, classes, config = stated_kind(files, params)
    said, name = kind or classes, f", {classes.value}," if classes and kind else ""
    assert said
    what, fix = f"a model{name} that no family builds", supported()
    if _writes(classes) and config.get("is_encoder_decoder"):
        what = f"an encoder-decoder{name} which edgemake cannot build"
    elif _writes(classes):
        what = f"a text generator{name} that has no family"
        fix = (
            f"use a model of one of these families: {', '.join(FAMILIES)}; name one in "
            "params.model_type if it computes the same, or add one with a plugin, as "
            "docs/guides/plugins.md shows"
        )
    detail = not_built(said.value, *(key for key, value in config.items() if value))
    return InputError(replace(said.problem(f": {what}", fix), detail=detail))
