"""Reads what the exporter was given: flags, a config file, Hydra overrides, or a mix of them."""

import argparse
import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from edgemake.commands.importer.options import OPTIONS, Option
from edgemake.errors import InputError, Problem, refuse
from edgemake.recipe.keys import nearest
from edgemake.recipe.yaml_file import Document, Key, read_document, scalar

_EXPORTER = re.compile(r"(.*[./\\])?export_(llama|llm)(\.py)?")
_OVERRIDE = re.compile(r"\+{0,2}([\w.]+)=(.*)", re.DOTALL)
_FLAGS = [flag for option in OPTIONS.values() for flag in option.flags.split()]
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")
_RENAMED = {  # in ExecuTorch 1.2
    "base.adapter_checkpoint": "base.lora_config.adapter_checkpoint",
    "base.adapter_config": "base.lora_config.adapter_config",
}
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


@dataclass(frozen=True)
class Given:
    """A value, with the option as the user wrote it and the place where they did."""

    value: Any
    written: str
    where: str


@dataclass
class Arguments:
    """`given` is by LlmConfig key. `unread` has a warning for each thing that gave no value."""

    given: dict[str, Given] = field(default_factory=dict)
    unread: list[Problem] = field(default_factory=list)
    config: Path | None = None

    def add(self, key: str, value: Any, written: str, where: str) -> None:
        key = _RENAMED.get(key, key)
        if key not in OPTIONS:
            self.add_unknown(written, nearest(key, OPTIONS), where)
        elif value is None or value == "":
            self.given.pop(key, None)
        else:
            self.unread[:] = [problem for problem in self.unread if problem.key != key]
            self.given[key] = Given(_typed(OPTIONS[key], value, written, where), written, where)

    def add_configured(self, key: str, value: Any, written: str, where: str) -> None:
        """As `add`, for a value in which Hydra would have filled in `${...}`."""
        key = _RENAMED.get(key, key)
        if key in _RENAMED.values() and (variable := _VARIABLE.fullmatch(str(value))):
            # Only a file's name is taken, so no secret can reach the recipe.
            named = os.environ.get(variable[1], "")
            value = named if os.path.isfile(named) else value  # noqa: PTH113 (takes any text)
        if key in OPTIONS and isinstance(value, str) and ("${" in value or value == "???"):
            message = f"{written} is not honoured: its value is not filled in"
            fix = f"import again with {key}=VALUE at the end"
            self.unread.append(Problem(message, fix, key=key, where=where, severity="warning"))
        else:
            self.add(key, value, written, where)

    def add_unknown(self, written: str, close: str | None, where: str) -> None:
        message = f"{written} is not honoured: ExecuTorch 1.6's exporter has no such option"
        fix = close and f"did you mean {close}?"
        self.unread.append(Problem(message, fix, where=where, severity="warning"))


def _typed(option: Option, value: Any, written: str, where: str) -> Any:
    if option.kind is str:
        return value if isinstance(value, str) else json.dumps(value)
    if isinstance(value, str) and option.kind is list:
        value = [scalar(item) for item in re.findall(r"[^\s,\[\]]+", value)]
    elif isinstance(value, str):
        value = scalar(value.strip())
    if type(value) is option.kind:
        return value
    is_number = type(value) in (int, float) and abs(value) < 2**63
    if is_number and option.kind is not list and option.kind(value) == value:
        return option.kind(value)
    raise refuse(f"{written} is not {_NOUNS[option.kind]}", "correct it", where=where)


def _is_config(word: str) -> bool:
    return bool(re.fullmatch(r"(?is)[^-].*\.ya?ml", word)) and not re.search(
        r" -+\w|^[+\w.]+=", word
    )


def _words(arguments: Sequence[str]) -> list[str]:
    """The exporter's own arguments, from a whole command, which may be pasted as one word."""
    words = list(arguments)
    if len(words) == 1 and re.search(r"\s", words[0]) and not _is_config(words[0]):
        try:
            words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", words[0]))
        except ValueError as error:
            problem = Problem(f"the command cannot be read: {error}", "close its quotes")
            raise InputError(problem) from error
    for index, word in enumerate(words):
        if _EXPORTER.fullmatch(word) and not any(w in _FLAGS and w != "-m" for w in words[:index]):
            words = words[index + 1 :]
            break
    return [word for word in words if word.strip() not in ("", "\\", "--hydra")]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fix = "give the arguments just as export_llama takes them"
        raise refuse(message, fix, where="command line")


class _Note(argparse.Action):
    def __call__(self, parser: Any, space: Any, values: Any, flag: str | None = None) -> None:
        assert flag
        words = [values] if isinstance(values, str) else values
        value = values if words else not flag.startswith(("--no-", "--disable_"))
        written = shlex.join([flag, *words])
        space.found.add(self.dest, value, written, f"command line: {written}")


def _parser() -> _Parser:
    """The same flags in argparse, so that `-G32`, `--flag=x` and abbreviations read the same."""
    parser = _Parser(add_help=False)
    parser.add_argument("--config")
    for option in OPTIONS.values():
        flags = option.flags.split()
        if option.key == "backend.xnnpack.extended_ops":
            flags.append("--no-xnnpack-extended-ops")
        count = 0 if option.kind is bool else "+" if option.key.endswith("_tasks") else None
        if flags:
            parser.add_argument(*flags, dest=option.key, action=_Note, nargs=count, metavar="VALUE")
    return parser


def _read_section(found: Arguments, document: Document, values: Any, key: Key) -> None:
    name = ".".join(key)
    if isinstance(values, dict) and name not in OPTIONS:
        for inner, value in values.items():
            _read_section(found, document, value, (*key, inner))
    elif values is not None:
        spelled = document.spellings.get(key)
        if spelled and name in OPTIONS and OPTIONS[name].kind is str:
            values = spelled
        if reference := re.fullmatch(r"\$\{([\w.]+)\}", spelled or ""):
            values = document.spellings.get(tuple(reference[1].split(".")), values)
        found.add_configured(
            name, values, f"{name}: {spelled}" if spelled else name, document.where(key)
        )


def _read_methods_adapter(found: Arguments, document: Document) -> None:
    """A program of several methods has its adapter in one of them."""
    section = document.data.get("multimethod")
    methods = section.get("methods") if isinstance(section, dict) else None
    listed = methods if isinstance(methods, list) else []
    configs = [method.get("lora_config") for method in listed if isinstance(method, dict)]
    adapters = [config for config in configs if isinstance(config, dict)]
    if len(adapters) == 1:
        where = document.where(("multimethod", "methods"))
        for name, value in adapters[0].items():
            written = f"lora_config.{name}: {value}"
            found.add_configured(f"base.lora_config.{name}", value, written, where)


def _read_config(found: Arguments, path: Path) -> None:
    document = read_document(path)
    sections = {key.partition(".")[0] for key in OPTIONS} - {"export", "backend"}
    keys = {".".join(key) for key in document.lines}
    if not isinstance(document.data, dict) or not keys & (sections | set(OPTIONS)):
        fix = "give a YAML file with sections such as base, model and quantization"
        raise refuse("this is not an export_llm config", fix, where=document.where())
    found.config = path
    _read_methods_adapter(found, document)
    _read_section(found, document, document.data, ())


def _override_value(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace(f"\\{text[0]}", text[0])
    return None if text == "null" else re.sub(r"\\([,=:{}\[\]() ])", r"\1", text)


def read_arguments(arguments: Sequence[str]) -> Arguments:
    """Later wins: the config file, flags, KEY=VALUE."""
    words, found = _words(arguments), Arguments()
    if not words:
        fix = "edgemake import -- -c model.pth -p params.json -X, or edgemake import config.yaml"
        raise refuse("there is nothing to import", fix)
    space, rest = _parser().parse_known_args(words, argparse.Namespace(found=Arguments()))
    files = [w for w in rest if _is_config(w)]
    if config := space.config or next(iter(files), None):
        _read_config(found, Path(config).expanduser().absolute())
    _parser().parse_known_args(words, argparse.Namespace(found=found))
    unknown: list[list[str]] = []
    for word in rest:
        if match := _OVERRIDE.fullmatch(word):
            found.add_configured(match[1], _override_value(match[2]), word, f"command line: {word}")
        elif word.startswith("-"):
            unknown.append([word])
        elif unknown:
            unknown[-1].append(word)
        elif word != config:
            fix = "quote a value that has spaces; give a checkpoint with -c"
            raise refuse(f"{word!r} belongs to no option", fix, where="command line")
    for group in unknown:
        found.add_unknown(shlex.join(group), nearest(group[0], _FLAGS), "command line")
    return found
