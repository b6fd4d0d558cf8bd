"""Reads YAML (and so JSON) as plain data, within limits, and remembers each key's line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from edgemake.errors import InputError, Problem, refuse
from edgemake.observed import observe
from edgemake.recipe.project import shown
from edgemake.text import decode

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out
MAX_CHARACTERS = 4 * MAX_BYTES  # likewise

Key = tuple[str, ...]  # a list's items are numbered "0", "1", …

_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {"!unquoted", *(_TAG + name for name in ("int", "float", "bool", "null", "merge"))}
_TAGS = _SCALAR_TAGS | {_TAG + name for name in ("str", "map", "seq")}
_TOO_DEEP = f"values nest more than {MAX_DEPTH} deep", "flatten them; no alias may hold itself"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,99}")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HARD_SPACE = re.compile(r"^[ -]*\xa0|:\xa0")  # as pasted from a web page
_SOFTEN = "replace the no-break spaces (U+00A0) here or on the line above with plain ones"
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """`spellings` has each scalar as written, for a key that takes text, such as 0123456."""

    name: str
    path: Path | None
    text: str
    data: Any
    lines: dict[Key, int]
    spellings: dict[Key, str]

    def where(self, key: Key = ()) -> str:
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.name}:{self.lines[key]}" if key and self.path else self.name


def scalar(text: str) -> Any:
    """What unquoted text means. 1e-5 is a number, 010 is ten, and a date stays text."""
    if text in ("", "~") or text.lower() == "null":
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML's, with `scalar` in place of YAML 1.1's octals, dates and base 60."""

    yaml_implicit_resolvers = {
        "<": [(_TAG + "merge", re.compile("<<$"))],
        None: [("!unquoted", re.compile(""))],
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        return {name.value: self.construct_object(item, deep) for name, item in node.value}


for _tag in _SCALAR_TAGS:
    _Loader.add_constructor(_tag, lambda loader, node: scalar(loader.construct_scalar(node)))


class _SlipError(Exception):
    """Its arguments are a line counted from 0, what is wrong there, and the fix."""


def _refuse_depth(text: str) -> None:
    """Before any value is built, since libyaml builds them by recursion."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH + 1:
            raise _SlipError(event.start_mark and event.start_mark.line, *_TOO_DEEP)


def _walk(node: yaml.Node, key: Key, at: yaml.Node) -> Iterator[tuple[Key, yaml.Node, yaml.Node]]:
    """Each value's key, the node that names it, and its own node. Aliases are written out."""
    yield key, at, node
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk(item, (*key, str(index)), item)
    elif isinstance(node, yaml.MappingNode):
        for name, item in node.value:
            yield from _walk(item, (*key, name.value if isinstance(name.value, str) else ""), name)


def _refuse_slips(top: yaml.Node) -> None:
    """What passes a limit, what is more than plain data, and what YAML allows but nobody means."""
    lines: dict[Key, int] = {}
    line = characters = 0
    for count, (key, at, node) in enumerate(_walk(top, (), top)):
        line = max(line, at.start_mark.line)  # within an alias, the marks are its anchor's
        texts = [each for each in {at, node} if isinstance(each, yaml.ScalarNode)]
        characters += sum(len(each.value) for each in texts)
        if len(key) > MAX_DEPTH:
            raise _SlipError(line, *_TOO_DEEP)
        if count > MAX_VALUES or characters > MAX_CHARACTERS:
            limits = f"more than {MAX_VALUES:,} values or more than {MAX_CHARACTERS:,} characters"
            raise _SlipError(line, f"with its aliases, the file holds {limits}", "use fewer")
        for tag in {at.tag, node.tag} - _TAGS:
            message = f"the tag {tag.replace(_TAG, '!!')} is not allowed"
            raise _SlipError(line, message, "remove it: only plain data is read")
        # YAML takes one for a letter, so it would join a key to its value or to its indent.
        if any(not each.style and _HARD_SPACE.search(each.value) for each in texts):
            raise _SlipError(line, "this line has a no-break space", _SOFTEN)
        if at is not node and at not in texts:
            fix = "write NAME: VALUE; put text that starts with { or [ in quotes"
            raise _SlipError(line, "a key must be a name", fix)
        if key in lines and "<<" not in key:
            message = f"{'.'.join(key)} is set twice, first on line {lines[key] + 1}"
            raise _SlipError(line, message, "keep one, or join the two")
        lines[key] = line


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        observe("content", path, raw)
        if len(raw) <= MAX_BYTES:
            return decode(raw)
    except OSError as error:
        message = f"cannot read {shown(path)}: {error.strerror}"
        raise refuse(message, "check the path and its permissions") from error
    except UnicodeDecodeError as error:
        where = f"{shown(path)}:{len(raw[: error.start + 1].splitlines())}"
        problem = Problem("the file is not UTF-8", "save it as UTF-8", where=where)
        raise InputError(problem) from error
    message = f"the file is larger than {MAX_BYTES:,} bytes, the limit for YAML"
    raise refuse(message, "check that it is the right file", where=shown(path))


def _syntax_problem(name: str, text: str, error: yaml.YAMLError) -> Problem:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        message = "the file holds control characters, so it is not YAML"
        return Problem(message, "save it as plain UTF-8 text", where=name)
    lines = text.splitlines()
    number = min(mark.line, len(lines) - 1)
    fix = "check the indentation, brackets and quotes here and on the lines above"
    if re.match(r" *\t", lines[number]):
        fix = "indent with spaces, not tabs"
    elif text.lstrip().startswith("```") or lines[number].startswith("```"):
        fix = "remove the ``` lines, which are Markdown's"
    elif any(_HARD_SPACE.search(line) for line in lines[max(0, number - 1) : number + 1]):
        fix = _SOFTEN
    elif re.search("escape|hexdecimal|alias", str(error)):
        fix = "put text that has a backslash, or starts with *, in 'single quotes'"
    message = f"the file is not valid YAML: {getattr(error, 'problem', '')}"
    return Problem(message, fix, lines[number].strip()[:200], where=f"{name}:{number + 1}")


def read_document(path: Path) -> Document:
    """Raises InputError, with the file and line, for anything but one document of plain data."""
    return parse_document(_read_text(path), shown(path), path)


def parse_document(text: str, name: str, path: Path | None = None) -> Document:
    try:
        _refuse_depth(text)
        tops = [top for top in yaml.compose_all(text, _Loader) if top.value != ""]
        if not tops:
            return Document(name, path, text, None, {}, {})
        if len(tops) > 1:
            message = "the file holds more than one YAML document"
            raise _SlipError(tops[1].start_mark.line, message, "remove the --- line above")
        _refuse_slips(tops[0])
        data = _Loader("").construct_document(tops[0])
    except yaml.YAMLError as error:
        raise InputError(_syntax_problem(name, text, error)) from error
    except _SlipError as slip:
        line, message, fix = slip.args
        raise refuse(message, fix, where=f"{name}:{line + 1}") from None
    found = list(_walk(tops[0], (), tops[0]))
    lines = {key: at.start_mark.line + 1 for key, at, _ in found}
    spellings = {key: node.value for key, _, node in found if isinstance(node, yaml.ScalarNode)}
    return Document(name, path, text, data, lines, spellings)


def load_yaml(path: Path | str) -> Any:
    """The file's plain data; None if it is empty."""
    return read_document(Path(path)).data


class _Dumper(yaml.SafeDumper):
    """Lists of numbers on one line; quotes around any text that a recipe would read otherwise."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str) and not data.isprintable():  # other styles fold U+0085 away
            return self.represent_scalar("tag:yaml.org,2002:str", data, '"')
        if isinstance(data, str) and scalar(data) != data:
            return self.represent_scalar("tag:yaml.org,2002:str", data, "'")
        if isinstance(data, list) and not any(isinstance(item, dict) for item in data):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        return super().represent_data(data)


def dump_yaml(data: Any) -> str:
    """Text that `load_yaml` reads back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)
