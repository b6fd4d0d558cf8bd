"""Finds the tool calls in a model's reply, in the format that its chat template writes them in."""

import ast
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from edgemake.errors import InputError, refuse
from edgemake.tokenizer.conversations import WITH_TOOLS, Message, Tools, read_call, tool_call
from edgemake.tokenizer.load import Tokenizer

Call = dict[str, Any]
Finder = Callable[[str], Iterator[tuple[int, int, Call]]]  # each call, with its start and end

_TEXT = "Zed"  # an answer that begins and ends unlike any call
_ASKED, _PROBE = WITH_TOOLS.messages[:1], WITH_TOOLS.messages[1]["tool_calls"]


@dataclass(frozen=True)
class Reply:
    """`content` is what it says beside its calls. A call that is malformed stays text."""

    content: str
    calls: list[Call]


Parser = Callable[[str, str, Tools | None], Reply]  # of a reply, its prompt and the tools


def canonical(calls: Sequence[Call]) -> str:
    """One JSON spelling for the same names and arguments, whatever their order."""
    text = json.dumps([call["function"] for call in calls], default=str)
    plain = json.loads(text, parse_float=lambda d: int(v) if (v := float(d)).is_integer() else v)
    spelled = (
        f'{{"name": {json.dumps(each["name"], ensure_ascii=False)}, "arguments": '
        f"{json.dumps(each['arguments'], ensure_ascii=False, sort_keys=True)}}}"
        for each in plain
    )
    return f"[{', '.join(sorted(spelled))}]"


def numbered(calls: Sequence[Call]) -> list[Call]:
    """With ids, since some templates demand one of nine characters."""
    return [{"id": f"call{number:05}", **call} for number, call in enumerate(calls, 1)]


def _offered(tokenizer: Tokenizer) -> Mapping[str, Any]:
    """A template may write calls, and leave the list of tools to the system prompt."""
    from edgemake.tokenizer.chat import variables

    return WITH_TOOLS.arguments if "tools" in variables(tokenizer.template or "") else {}


def written(tokenizer: Tokenizer, calls: Sequence[Call], content: str = "") -> str:
    """The assistant's turn with these calls as the template has it, without its end."""

    def turn(message: Message) -> str:
        chat = [*_ASKED, {"role": "assistant", **message}]
        return tokenizer.chat(chat, False, _offered(tokenizer))

    before, _, end = turn({"content": _TEXT}).rpartition(_TEXT)
    whole = turn({"content": content, "tool_calls": numbered(calls)})
    text, end = whole[len(os.path.commonprefix([before, whole])) :].rstrip(), end.rstrip()
    # A turn with calls may end in a token of its own.
    ends = (end, *sorted(tokenizer.added.values(), key=len, reverse=True))
    return text.removesuffix(next((each for each in ends if text.endswith(each)), ""))


def _json_objects(text: str) -> Iterator[tuple[int, int, Call]]:
    """{"name": "f", "arguments": {…}}"""
    end = 0
    for brace in re.finditer("{", text):
        with suppress(ValueError, RecursionError, InputError):
            if brace.start() >= end:
                found, after = json.JSONDecoder().raw_decode(text, brace.start())
                yield brace.start(), after, read_call(found)
                end = after


def _names_then_json(text: str) -> Iterator[tuple[int, int, Call]]:
    """f[ARGS]{…}"""
    for head in re.finditer(r"([\w.-]+)(\[CALL_ID\]\w+)?\[ARGS\]\s*(?={)", text):
        with suppress(ValueError, RecursionError):
            arguments, end = json.JSONDecoder().raw_decode(text, head.end())
            yield head.start(), end, tool_call(head[1], arguments)


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        known = {"true": True, "false": False, "null": None}
        return ast.Constant(known[node.id]) if node.id in known else node


def _python_calls(text: str) -> Iterator[tuple[int, int, Call]]:
    """f(city="Oslo"). Only literals are read, and nothing runs."""
    end = 0
    for head in re.finditer(r"(?<![\w.-])([\w.-]+)\(", text):
        for close in re.compile(r"\)").finditer(text, head.end()) if head.start() >= end else ():
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                match _JsonNames().visit(ast.parse(f"f({text[head.end() : close.end()]}").body[0]):
                    case ast.Expr(ast.Call(ast.Name(), [], given)) if all(k.arg for k in given):
                        arguments = {str(k.arg): ast.literal_eval(k.value) for k in given}
                        yield head.start(), (end := close.end()), tool_call(head[1], arguments)
                        break


def _by_finder(tokenizer: Tokenizer, find: Finder) -> Parser:
    """Calls count only with the marks around them that the template puts there."""

    def split(text: str) -> tuple[list[Call], str]:
        calls, marks, at = [], "", 0
        for start, end, call in find(text):
            calls.append(call)
            marks, at = marks + text[at:start] + "\0", end
        return calls, "".join((marks + text[at:]).split())

    probe = written(tokenizer, _PROBE)
    opening = "".join(probe[: next(find(probe), (0,))[0]].split()[:1])

    def parse(text: str, prompt: str, tools: Tools | None) -> Reply:
        at = max(text.find(opening), 0)
        calls, marks = split(text[at:])
        with suppress(InputError):  # a template may refuse several calls
            if calls and marks == split(written(tokenizer, calls))[1]:
                return Reply(text[:at].strip(), calls)
        return Reply(text, [])

    return parse


def _by_response_template(template: Any) -> Parser:
    from transformers.utils.chat_parsing import parse_response

    def parse(text: str, prompt: str, tools: Tools | None) -> Reply:
        with suppress(Exception):  # transformers raises what the template's own parsers do
            found = parse_response(text, template, prefix=prompt, tools=tools)
            if calls := [read_call(each) for each in found.get("tool_calls") or ()]:
                return Reply(found.get("content") or "", calls)
        return Reply(text, [])

    return parse


def _candidates(tokenizer: Tokenizer) -> Iterator[Parser]:
    for find in (_json_objects, _names_then_json, _python_calls):
        yield _by_finder(tokenizer, find)
    # What `transformers serve` has for families whose checkpoints state none.
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    yield from map(_by_response_template, _RESPONSE_TEMPLATE_FALLBACKS.values())


def call_parser(tokenizer: Tokenizer) -> Parser:
    """By the tokenizer's response_template, or else the first that reads the template's calls."""
    stated, probe = tokenizer.response_template, written(tokenizer, _PROBE)
    prompt = tokenizer.chat(_ASKED, True, _offered(tokenizer))
    if probe.strip():
        for parse in [_by_response_template(stated)] if stated else _candidates(tokenizer):
            reply = parse(probe, prompt, WITH_TOOLS.arguments["tools"])
            if canonical(reply.calls) == canonical(_PROBE):
                return parse
    reader = "the tokenizer's response_template does not read" if stated else "no known format fits"
    raise refuse(
        f"{reader} the tool calls that the chat template writes",
        "give tokenizer_config.json a response_template that does",
        f"It writes a call of weather with the city Oslo as {probe!r}.",
    )
