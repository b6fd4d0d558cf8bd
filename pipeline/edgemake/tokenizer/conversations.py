"""The one reader of conversations, and of the JSON files that hold them and other examples."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, placed, refuse
from edgemake.text import open_text

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

LONGEST_EXAMPLE = 1 << 20  # characters. Tokenizing takes over 100 bytes of memory for each.
LONGEST_JSON = 1 << 26  # characters of a text's record, or of JSON that is not one record a line
CHAT_FORM = 'write one JSON object a line, with "messages", or with "prompt" and "completion"'
_CALL_FORM = 'write each as {"type": "function", "function": {"name": "…", "arguments": {…}}}'
_TOOL_FORM = 'write [{"type": "function", "function": {"name": "…", "parameters": {…}}}, …]'
_SPANS_LINES = re.compile(r"\s*(\{\s*\n|\[(?!.*\]\s*\n\s*\[))")
_OF_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content)"')
_NEXT_ITEM = re.compile(r"\s*,?\s*")


@dataclass(frozen=True)
class Chat:
    """`arguments` are the template's, with any tools among them."""

    messages: list[Message]
    arguments: Mapping[str, Any] = field(default_factory=dict)


def tool_call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_WEATHER = {"name": "weather", "description": "The weather.", "parameters": _CITY}
_CALL = {"id": "call00001", **tool_call("weather", {"city": "Oslo"})}
WITH_TOOLS = Chat(  # for trying a template
    [
        {"role": "user", "content": "How is the weather in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "name": "weather", "tool_call_id": _CALL["id"], "content": "Rain"},
    ],
    {"tools": [{"type": "function", "function": _WEATHER}]},
)


@contextmanager
def opened(path: Path, what: str) -> Iterator[io.TextIOWrapper]:
    try:
        with open_text(path) as file:
            yield file
    except OSError as error:
        message = f"cannot read the {what}: {error.strerror}"
        raise refuse(message, "name a text file", where=path) from None
    except UnicodeError:
        with open_text(path) as file:
            file.reconfigure(errors="replace")
            before = file.read(LONGEST_JSON).partition("\ufffd")[0]
        place = f"{path}:{before.count(chr(10)) + 1}"
        raise refuse("this line is not UTF-8", "save it as UTF-8", where=place) from None


def _not_json(error: Exception, form: str, place: str | None = None) -> InputError:
    reason = getattr(error, "msg", "it is too large")
    return refuse(f"this line is not JSON: {reason}", form, where=place)


def records(path: Path, what: str, form: str, longest: int) -> Iterator[tuple[int, str]]:
    """The JSON of each line, or of each item of an array, with the number of its first line.

    An array of messages is one record. One of over `longest` characters is refused.
    """
    with opened(path, what) as file:
        start = file.read(LONGEST_EXAMPLE)
        file.seek(0)
        found: Iterator[tuple[int, str]] = enumerate(
            iter(lambda: file.readline(longest + 1), ""), 1
        )
        if _SPANS_LINES.match(start):
            found = _items(path, file.read(LONGEST_JSON + 1), form)
        for line, text in found:
            if len(text) > longest:
                message = f"this record has over {longest:,} characters"
                raise refuse(message, f"shorten it, or {form}", where=f"{path}:{line}")
            if text.strip():
                yield line, text


def _items(path: Path, text: str, form: str) -> Iterator[tuple[int, str]]:
    if len(text) > LONGEST_JSON:
        message = f"this JSON has over {LONGEST_JSON:,} characters"
        raise refuse(message, form, where=path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(error, form, f"{path}:{getattr(error, 'lineno', 1)}") from None
    if not isinstance(whole, list) or _OF_MESSAGES.match(text):
        yield 1, text
        return
    line, counted, end = 1, 0, text.index("[") + 1
    for _ in whole:
        start = _NEXT_ITEM.match(text, end).end()  # type: ignore[union-attr]
        end = json.JSONDecoder().raw_decode(text, start)[1]
        line, counted = line + text.count("\n", counted, start), start
        yield line, text[start:end]


def parse_record(text: str, form: str) -> Any:
    """A table that is saved as JSON has a null for each column that a row lacks. Those go."""
    try:
        record = json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        raise _not_json(error, form) from None
    return _stated(record) if isinstance(record, dict) else record


def _stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _unpacked(value: Any, what: str, form: str) -> Any:
    """Tables hold JSON of varying shape as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise refuse(f"{what} is a string, and not JSON", form) from None


def read_call(call: Any, what: str = "a tool call") -> dict[str, Any]:
    """In transformers' form, from that, OpenAI's, or a bare name and arguments."""
    fields = _stated(call) if isinstance(call, Mapping) else {}
    function = fields.get("function", fields)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise refuse(f"{what} has no name", _CALL_FORM)
    given = function.get("arguments", function.get("parameters")) or {}
    if not isinstance(arguments := _unpacked(given, f'"arguments" of {what}', _CALL_FORM), Mapping):
        raise refuse(f'"arguments" of {what} is not a JSON object', _CALL_FORM)
    return ({"id": fields["id"]} if "id" in fields else {}) | tool_call(function["name"], arguments)


def read_messages(value: Any, key: str = "messages", role: str | None = None) -> list[Message]:
    """As a template takes them. With a `role`, a string stands for one message."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | tuple) or not value:
        form = "a string or a list of messages" if role else "a list of messages"
        raise refuse(f'"{key}" is {json.dumps(value, default=str)[:40]}', f"write it as {form}")
    return [_message(each, f'message {number} of "{key}"') for number, each in enumerate(value, 1)]


def _message(given: Any, what: str) -> Message:
    fields = _stated(given) if isinstance(given, Mapping) else {}
    if calls := _unpacked(fields.pop("tool_calls", None) or [], f"a call in {what}", _CALL_FORM):
        calls = calls if isinstance(calls, list | tuple) else [calls]
        fields["tool_calls"] = [read_call(each, f"a call in {what}") for each in calls]
        fields.setdefault("content", "")
    if fields.get("role") == "tool" and not isinstance(fields.get("content", ""), str):
        fields["content"] = json.dumps(fields["content"], ensure_ascii=False)
    if not (isinstance(fields.get("content"), str) and isinstance(fields.get("role"), str)):
        fix = 'write each as {"role": "user", "content": "…"}, with strings'
        raise refuse(f"{what} lacks a role or a text", fix)
    if not re.fullmatch("[a-z_]+", fields["role"]):  # a template would print it as it is
        message = f"{what} has the role {fields['role']!r}"
        raise refuse(message, "write system, user, assistant or tool")
    return fields


def _tools(value: Any) -> list[Any]:
    listed = _unpacked(value, '"tools"', _TOOL_FORM)
    listed = listed if isinstance(listed, list | tuple) else [listed]
    tools = [_unpacked(each, "a tool", _TOOL_FORM) for each in listed]
    for number, tool in enumerate(tools, 1):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise refuse(f"tool {number} has no name", _TOOL_FORM)
    return tools


def read_tools(source: Tools | str | Path) -> list[Any]:
    """JSON schemas of functions: given, or in a file as an array, one a line or as {"tools": …}."""
    if not isinstance(source, str | Path):
        return _tools(source)
    found: list[Any] = []
    for line, text in records(Path(source), "tools", _TOOL_FORM, LONGEST_EXAMPLE):
        with placed(f"{source}:{line}"):
            record = parse_record(text, _TOOL_FORM)
            found += _tools(record.get("tools", record) if isinstance(record, dict) else record)
    if not found:
        raise refuse("the file has no tools", _TOOL_FORM, where=source)
    return found


def chat_of(record: Any, form: str = CHAT_FORM) -> Chat:
    """From an array of messages, or an object with "messages" or "prompt" and "completion"."""
    fields = record if isinstance(record, Mapping) else {"messages": record}
    if "messages" in fields:
        messages = read_messages(fields["messages"])
    elif {"prompt", "completion"} <= fields.keys():
        messages = read_messages(fields["prompt"], "prompt", "user")
        messages += read_messages(fields["completion"], "completion", "assistant")
    else:
        raise refuse('this line has neither "messages" nor both "prompt" and "completion"', form)
    key, example = "chat_template_kwargs", 'write {"enable_thinking": false}'
    if not isinstance(arguments := _unpacked(fields.get(key) or {}, f'"{key}"', example), dict):
        raise refuse(f'"{key}" is not a JSON object', example)
    arguments = _stated(arguments)
    tools = _tools(fields.get("tools") or arguments.pop("tools", None) or [])
    return Chat(messages, arguments | ({"tools": tools} if tools else {}))


def _read_chat(path: Path) -> Chat:
    """The one conversation in a file: an array of messages, {"messages": …}, or one a line."""
    form = 'write one conversation, as [{"role": "user", "content": "…"}, …]'
    found = []
    for line, text in records(path, "conversation", form, LONGEST_EXAMPLE):
        with placed(f"{path}:{line}"):
            found.append(parse_record(text, form))
    if not found or (found[1:] and not all(isinstance(e, dict) and "role" in e for e in found)):
        message = "this is not one conversation, with a role and content in each turn"
        raise refuse(message, form, where=path)
    with placed(path):
        return chat_of(
            found if isinstance(found[0], dict) and "role" in found[0] else found[0], form
        )


def conversation(system: str | None, messages: Sequence[Message] | str | Path | None) -> Chat:
    """`messages`, or those in the file that it names, after the system prompt."""
    if isinstance(messages, str | Path):
        found = _read_chat(Path(messages))
    else:
        found = Chat(read_messages([*messages]) if messages else [])
    if system is None:
        return found
    if found.messages and found.messages[0]["role"] == "system":
        raise refuse("the messages have a system prompt already", "remove one of the two")
    return replace(found, messages=[{"role": "system", "content": system}, *found.messages])
