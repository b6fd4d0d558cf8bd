"""What a checkpoint's files and the recipe state about the model, under one set of names."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from edgemake.errors import Problem
from edgemake.formats import fields
from edgemake.formats.discover import Files, bare, role_files
from edgemake.formats.faults import some
from edgemake.formats.json_file import read_json

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
}
_SUPPORTED = f"use a model of one of these families: {', '.join(FAMILIES)}"
_GENERATION = "generation_config.json"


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


Stated = dict[str, Statement]


def read_config(files: Files, prefer: str, problems: list[Problem]) -> Stated:
    """The statements of `source.params`, or else of the config beside the weights."""
    given = [name for name in role_files(files, "params") if bare(name) != _GENERATION]
    names = given or [name for name in ("config.json", "params.json") if name in files]
    stated: Stated = {}
    if names:
        name, *others = sorted(names, key=lambda name: bare(name) != prefer)
        stated = read_statements(read_json(name, files[name]), name, files[name], problems)
        if others:
            message = f"parameters come from {name}; {some(others)} is not read"
            problems.append(Problem(message, severity="note"))
    for name in (_GENERATION, f"params/{_GENERATION}"):
        if name in files:
            document = read_json(name, files[name])
            ids = {key: document.get(key) for key in ("bos_token_id", "eos_token_id")}
            found = read_statements(ids, name, files[name], problems)
            stated |= {key: item for key, item in found.items() if item.value is not None}
    return stated


def read_statements(
    document: Mapping[str, Any], file: str | None, path: Path | None, problems: list[Problem]
) -> Stated:
    """A null is kept as a statement of None: it takes back what an earlier source stated."""
    stated: Stated = {}
    unknown = []
    family = _family(document, file, path, problems)
    if family and family.value not in FAMILIES:
        return {"model_type": family}  # its other fields mean nothing here
    for key, raw in _flatten(document, file, path):
        if name := fields.SPELLINGS.get(key):
            _take(name, raw, stated, problems)
        elif key in fields.NEUTRAL:
            if not _is_neutral(raw.value, fields.NEUTRAL[key]):
                problems.append(raw.problem(", which edgemake does not implement", _SUPPORTED))
        elif key == "auto_map" and family:
            if family.value != "phi3":  # whose code transformers took over
                message = f"{file} names custom code in auto_map, which is never run"
                detail = f"The model is built as transformers' own {family.value}."
                problems.append(Problem(message, detail=detail, severity="warning"))
        elif key in fields.ROPE_OBJECTS:
            problems.append(raw.problem(", but it must be an object or null", "correct it"))
        elif key != "architectures" and not (file and fields.HARMLESS.fullmatch(key)):
            unknown.append(raw)
    for raw in unknown:
        in_rope = raw.spelling.startswith(tuple(f"{name}." for name in fields.ROPE_OBJECTS))
        if raw.value is not None or file is None:
            problems.append(_unknown(raw, strict=file is None or in_rope, known=bool(family)))
    return stated | ({"model_type": family} if family else {})


def _flatten(
    document: Mapping[str, Any], file: str | None, path: Path | None
) -> Iterator[tuple[str, Statement]]:
    for key, value in document.items():
        if key not in fields.ROPE_OBJECTS or not isinstance(value, Mapping | None):
            yield key, Statement(value, key, file, path)
        elif value is None and file is None:
            yield "rope.rope_type", Statement("default", key, file)
        else:
            for inner, item in (value or {}).items():
                yield f"rope.{inner}", Statement(item, f"{key}.{inner}", file, path)


def _take(name: str, raw: Statement, stated: Stated, problems: list[Problem]) -> None:
    kind = fields.FIELDS[name][0]
    # Meta's files say -1 for "ask the tokenizer".
    unset = name in ("vocab_size", "bos_id", "eos_ids") and fields.as_number(raw.value) == -1
    if raw.value is None or unset:
        stated.setdefault(name, replace(raw, value=None))
    elif (value := kind.read(raw.value)) is None:
        problems.append(raw.problem(f", but it must be {kind.wanted}", "correct it"))
    elif name not in stated or stated[name].value in (None, value):
        stated[name] = replace(raw, value=value)
    elif name in ("max_seq_len", "rope_type"):  # old configs keep stale copies of these
        if raw.spelling.endswith(("max_position_embeddings", "rope_type")):
            stated[name] = replace(raw, value=value)
    else:
        problems.append(raw.problem(f", but {stated[name]}", "keep the right one of the two"))


def _is_neutral(value: Any, neutral: tuple[Any, ...]) -> bool:
    readings = (value, fields.as_flag(value), fields.as_number(value), fields.TEXT.read(value))
    return value in (None, [], {}) or any(reading in neutral for reading in readings)


def _family(
    document: Mapping[str, Any], file: str | None, path: Path | None, problems: list[Problem]
) -> Statement | None:
    kind = fields.TEXT.read(document.get("model_type"))
    classes = fields.TEXTS.read(document.get("architectures") or []) or ()
    by_class = {name.lower(): family for family, name in FAMILIES.items()}
    family = Statement(kind, "model_type", file, path) if kind else None
    if family and kind not in FAMILIES:
        problems.append(family.problem(", an architecture that is not supported", _SUPPORTED))
    elif classes:
        named = Statement(document["architectures"], "architectures", file, path)
        if classes[0] not in by_class:
            problems.append(named.problem(", which is not a supported decoder", _SUPPORTED))
        elif family is None:
            family = replace(named, value=by_class[classes[0]])
    return family


def _unknown(raw: Statement, *, strict: bool, known: bool) -> Problem:
    from difflib import get_close_matches

    names = [name for name in fields.SPELLINGS if "." not in name]
    close = get_close_matches(raw.spelling.strip().lower()[:100], names, 1, 0.85)
    fix = f"did you mean {close[0]}?" if close else None
    if strict or (close and not known):
        return raw.problem(", but edgemake has no such parameter", fix or "remove it")
    if known and not close:
        return raw.problem(", which is not a field of this family, and is not used", None, "note")
    rest = ", which edgemake does not know and does not use"
    return raw.problem(
        rest, fix or "check that it does not change what the model computes", "warning"
    )
