"""What a checkpoint and a recipe say about a model, as a family reads it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from edgemake.errors import InputError, Problem, refuse
from edgemake.families.common.naming import Scheme
from edgemake.formats.fields import COUNT, Kind, as_flag, as_number
from edgemake.formats.stored import Tensor


@dataclass(frozen=True)
class Statement:
    """A value, with the words and the place that it was stated in. `file` is None in a recipe."""

    value: Any
    spelling: str
    file: str | None
    path: Path | None = None

    def __str__(self) -> str:
        shown = json.dumps(self.value, default=str)
        shown = shown if len(shown) < 60 else f"{shown[:60]}…"
        if self.file is None:
            return f"params.{self.spelling} is {shown}"
        return f"{self.file} says {self.spelling} is {shown}"

    def problem(
        self,
        rest: str,
        fix: str | None = None,
        severity: Literal["error", "warning", "note"] = "error",
    ) -> Problem:
        """A problem that begins with this statement, and points at its line."""
        if self.file is None:
            return Problem(f"{self}{rest}", fix, key=f"params.{self.spelling}", severity=severity)
        where = self.file
        if self.path:
            data = self.path.read_bytes()
            at = data.find(f'"{self.spelling.rpartition(".")[2]}"'.encode(errors="replace"))
            where += f":{len(data[: at + 1].splitlines())}" if at >= 0 else ""
        return Problem(f"{self}{rest}", fix, where=where, severity=severity)


ONE_MODEL = "check that the files come from one model, and that none is missing"
Stated = dict[str, Statement]
Shapes = Mapping[str, tuple[int, ...]]


def value_of(stated: Stated, name: str, otherwise: Any = None) -> Any:
    found = stated[name].value if name in stated else None
    return otherwise if found is None else found


def read_value(stated: Stated, name: str, kind: Kind, default: Any) -> Any:
    """Raises InputError for a value that is not of that kind."""
    if name not in stated or stated[name].value is None:
        return default
    if (value := kind.read(stated[name].value)) is None:
        raise InputError(stated[name].problem(f", but it must be {kind.wanted}", "correct it"))
    return value


def require(stated: Stated, **values: Any) -> None:
    """Raises InputError where one of these fields is stated with another value."""
    for name, value in values.items():
        said = value_of(stated, name, value)
        if value not in (said, as_number(said), as_flag(said)):
            rest = f", but this model can only be built with {json.dumps(value)}"
            raise InputError(stated[name].problem(rest, "use this model's own config"))


def heads_of(stated: Stated, name: str, dim: int, default: int | None = None) -> int:
    heads: int = read_value(stated, name, COUNT, default)
    if not heads or dim % heads:
        message = f"{name} is {heads or 'not stated'}, and the width is {dim}"
        raise refuse(message, "use this model's own config, whose heads divide the width")
    return heads


@dataclass(frozen=True)
class Survey:
    """A checkpoint's tensors by canonical name. `usual` has each name's shape in most layers."""

    tensors: Mapping[str, Tensor]
    usual: Shapes
    n_layers: int
    scheme: Scheme
    fused: bool  # q, k and v were stored as one matrix
    shards: tuple[str, ...]  # Meta's model-parallel files, if it was joined from such


@dataclass(frozen=True)
class Found:
    """`media` has every config of a model that listens or looks, nested fields as OUTER.INNER."""

    stated: Stated
    media: Stated
    stored: Survey
    problems: list[Problem]

    @cached_property
    def shapes(self) -> Shapes:
        return {name: tensor.shape for name, tensor in self.stored.tensors.items()}

    @property
    def usual(self) -> Shapes:
        return self.stored.usual

    @property
    def n_layers(self) -> int:
        return self.stored.n_layers

    def value(self, name: str, otherwise: Any = None) -> Any:
        return value_of(self.stated, name, otherwise)

    def announced(self, name: str, default: Any, why: str) -> Any:
        """The stated value, or else a default that the user is told about."""
        if self.value(name) is None:
            message = f"{name} is not stated, so it is taken to be {default:g}, {why}"
            fix = f"set params.{name} to confirm or change it"
            self.problems.append(Problem(message, fix, severity="warning"))
        return self.value(name, default)

    def object_to(
        self,
        name: str,
        rest: str,
        fix: str | None = "use this model's own config",
        severity: Literal["error", "warning", "note"] = "error",
    ) -> None:
        """Adds a problem that begins with the statement of `name`."""
        self.problems.append(self.stated[name].problem(rest, fix, severity))

    def agree(self, name: str, actual: Any, detail: str | None = None) -> None:
        """The tensors say `actual`, so any statement must."""
        if self.value(name, actual) != actual:
            statement, right = self.stated[name], str(actual).lower()
            fix = f"remove it, or set it to {right}"
            if statement.file:
                fix = f"use this model's own config, or set params.{name}={right}"
            problem = statement.problem(f", but the tensors say {right}", fix)
            self.problems.append(replace(problem, detail=detail))
