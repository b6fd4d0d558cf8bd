"""Renders a chat template, which is a program from the checkpoint, in Jinja's sandbox."""

import functools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgemake.errors import InputError, refuse
from edgemake.formats.faults import some

Messages = Sequence[Mapping[str, Any]]

MAX_STEPS = 1_000_000  # lines of Python, and as many again for each 100 messages
_MAX_REPEAT = 1 << 20
_DAY = datetime(2024, 7, 26)  # Llama 3's default


class _Generation(Extension):
    """transformers marks the assistant's words with {% generation %}, for training."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > _MAX_REPEAT:
            raise TemplateError(f"its use of {operator} is past the limits")
        return left * right


def _raise(message: str) -> None:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


@contextmanager
def _at_most(steps: int) -> Iterator[None]:
    def count(*_: Any) -> Any:
        nonlocal steps
        if (steps := steps - 1) < 0:
            raise TemplateError("it does not finish")
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)


def _check_arguments(arguments: Mapping[str, Any], read: set[str]) -> None:
    if unread := sorted(arguments.keys() - read):
        raise refuse(
            f"the chat template takes no argument {some(unread)}",
            f"give one of {', '.join(sorted(read))}" if read else "leave it out",
        )


@functools.lru_cache(8)
def _compiled(template: str) -> tuple[Template, set[str]]:
    """With the variables that it reads."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": _DAY.strftime}
    parsed = sandbox.parse(template)
    return sandbox.from_string(parsed), meta.find_undeclared_variables(parsed)


def variables(template: str) -> set[str]:
    """Those that it reads. One that cannot be compiled reads none."""
    with suppress(TemplateError, RecursionError):
        return _compiled(template)[1]
    return set()


def render(
    template: str,
    messages: Messages,
    named: Mapping[str, str],
    *,
    prompt: bool,
    arguments: Mapping[str, Any] | None = None,
    now: datetime | None = None,
) -> str:
    """As transformers does it. With `prompt`, the text ends where the assistant would begin."""
    given = {"messages": messages, "add_generation_prompt": prompt}
    unset = {"tools": None, "documents": None, "strftime_now": (now or _DAY).strftime}
    try:
        compiled, read = _compiled(template)
        _check_arguments(arguments or {}, read - given.keys())
        size = len(messages) + 10 * len((arguments or {}).get("tools") or ())
        with _at_most(MAX_STEPS * (1 + size // 100)):
            return compiled.render({**named, **unset, **(arguments or {}), **given})
    except InputError:
        raise
    except Exception as error:  # a template can raise anything that Python's operators can
        raise refuse(
            f"the chat template fails: {str(error)[:200] or type(error).__name__}",
            "check the messages' roles, and the template in the tokenizer's files",
        ) from error
