"""The user's own examples: read from JSONL, and turned into the ids that a model is asked with."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem
from edgemake.recipe.keys import map_values
from edgemake.recipe.schema.evaluation import Eval
from edgemake.text import decode
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

FILE_NAME = "examples.json"
_LARGEST = 64 << 20  # bytes
_MOST_PROBLEMS = 10
_NEXT_ITEM = re.compile(r"\s*[\[,]\s*")
_FORM = 'write one JSON object a line, with "messages", or with "prompt" and "completion"'


@dataclass(frozen=True)
class Example:
    """`turns` lead up to the answer. A `plain` one is a bare prompt, which needs no template."""

    line: int
    turns: list[dict[str, Any]]
    wanted: str
    plain: bool
    arguments: Mapping[str, Any]  # of the template
    media: tuple[str, ...] = ()  # the paths of its clip or its pictures, as they are written

    @property
    def question(self) -> str:
        return str(self.turns[-1].get("content") or "")


@dataclass(frozen=True)
class Asking:
    context_length: int
    template: bool
    max_new_tokens: int | None
    unicode_form: str | None = None  # a manifest's, for a tokenizer that was shipped already

    @classmethod
    def of(cls, settings: Eval, context_length: int) -> Self:
        return cls(context_length, settings.template, settings.max_new_tokens)


@dataclass(frozen=True)
class Encoded:
    """`answer` has the wanted text's ids. A `chat`'s prompt went through the template.

    A model writes up to `most` tokens. The last is no part of its answer: it tells whether that
    has ended.
    """

    line: int
    question: str
    wanted: str
    prompt: list[int]
    answer: list[int]
    most: int
    chat: bool = True


def _refuse(message: str, fix: str = _FORM) -> InputError:
    return InputError(Problem(message, fix))


def _turns(record: Mapping[str, Any], key: str, role: str | None = None) -> list[dict[str, Any]]:
    """The messages under `key`. With a `role`, a string stands for one of them."""
    value = record[key]
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not value:
        form = "a string or a list of messages" if role else "a list of messages"
        raise _refuse(f'"{key}" is {json.dumps(value)[:40]}', f"write it as {form}")
    for number, turn in enumerate(value, 1):
        fields = turn if isinstance(turn, dict) else {}
        says = isinstance(fields.get("content"), str) or fields.get("tool_calls")
        if not (says and isinstance(fields.get("role"), str)):
            fix = 'write each as {"role": "user", "content": "…"}, with strings'
            raise _refuse(f'message {number} of "{key}" lacks a role or a text', fix)
        if not re.fullmatch("[a-z_]+", fields["role"]):  # a template would print it as it is
            message = f'message {number} of "{key}" has the role {fields["role"]!r}'
            raise _refuse(message, "write system, user, assistant or tool")
    return value


def _record(text: str, form: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        json.dumps(record, ensure_ascii=False).encode()  # JSON can hold half a character
    except (ValueError, RecursionError) as error:
        raise _refuse(f"this line is not JSON: {getattr(error, 'msg', error)}", form) from None
    # A table that is saved as JSONL has a null for each column that a row lacks.
    return {k: v for k, v in record.items() if v is not None} if isinstance(record, dict) else {}


def chat_example(line: int, record: Mapping[str, Any]) -> Example:
    if "messages" in record:
        *turns, last = _turns(record, "messages")
    elif {"prompt", "completion"} <= record.keys():
        *turns, last = _turns(record, "prompt", "user") + _turns(record, "completion", "assistant")
    else:
        raise _refuse('this line has neither "messages" nor both "prompt" and "completion"')
    if not turns or last["role"] != "assistant" or not isinstance(last.get("content"), str):
        fix = 'end it with the wanted answer, as {"role": "assistant", "content": "…"}'
        raise _refuse("this example does not end with the assistant's answer to a question", fix)
    if last.get("tool_calls") or not last["content"].strip():
        message = "the wanted answer is " + ("a tool call" if last.get("tool_calls") else "empty")
        raise _refuse(message, "give the text that the model should write")
    if turns[-1].get("content") == "":
        raise _refuse("the prompt is empty", "give the model something to answer")
    if not isinstance(arguments := record.get("chat_template_kwargs", {}), dict):
        raise _refuse('"chat_template_kwargs" is no object', 'write {"enable_thinking": false}')
    arguments |= {"tools": record["tools"]} if record.get("tools") else {}
    plain = "messages" not in record and isinstance(record["prompt"], str)
    return Example(line, turns, last["content"], plain, arguments)


def _at(path: Path, line: int, error: InputError) -> Iterator[Problem]:
    return (replace(each, key="eval.examples", where=f"{path}:{line}") for each in error.problems)


def canonical_json(text: str) -> str | None:
    """One spelling for all texts of equal JSON, in which 1.0 is 1. None if it is not JSON."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _records(text: str) -> Iterator[tuple[int, str]]:
    """Each line, or each item of a JSON array, with the number of its first line."""
    if not re.match(r"\s*\[\s*\{(?!\s*\"(role|content)\")", text):
        yield from enumerate(text.split("\n"), 1)
        return
    json.loads(text)
    line, counted, end = 1, 0, text.index("[")
    while item := _NEXT_ITEM.match(text, end):
        start, end = item.end(), json.JSONDecoder().raw_decode(text, item.end())[1]
        line, counted = line + text.count("\n", counted, start), start
        yield line, text[start:end]


def read_examples(
    path: Path,
    match: str = "exact",
    *,
    parse: Callable[[int, Mapping[str, Any]], Example] = chat_example,
    form: str = _FORM,
) -> list[Example]:
    """Raises InputError with each bad line, up to ten. `form` says how `parse` wants one."""

    def unfit(message: str, fix: str, place: object = path) -> InputError:
        return InputError(Problem(message, fix, key="eval.examples", where=str(place)))

    try:
        if path.stat().st_size > _LARGEST:
            raise unfit(f"the examples are over {_LARGEST >> 20} MiB", "give a sample of them")
        records = list(_records(re.sub("\r\n?", "\n", decode(path.read_bytes()))))
    except OSError as error:
        raise unfit(f"cannot read the examples: {error.strerror}", "give a JSONL file") from None
    except (json.JSONDecodeError, RecursionError) as error:
        place = f"{path}:{getattr(error, 'lineno', 1)}"
        raise unfit(f"this is not JSON: {getattr(error, 'msg', error)}", form, place) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise unfit("this line is not UTF-8", "save the file as UTF-8", f"{path}:{line}") from None
    examples, problems = [], list[Problem]()
    for line, text in records:
        try:
            if text.strip() and len(problems) < _MOST_PROBLEMS:
                examples.append(parse(line, _record(text, form)))
                if match == "json" and not canonical_json(examples[-1].wanted):
                    raise _refuse("the wanted answer is not JSON", "correct it, or match otherwise")
        except InputError as error:
            problems += _at(path, line, error)
    if problems:
        raise InputError(*problems)
    if not examples:
        raise unfit("the file has no examples", form)
    return examples


def _ids(example: Example, tokenizer: Tokenizer, chat: bool) -> tuple[list[int], list[int]]:
    """Of the prompt, and of the answer as training would have put it after the prompt."""
    if not chat:
        texts = example.question, example.question + example.wanted
        prompt, whole = (tokenizer.opened(tokenizer.encode(text)) for text in texts)
    else:
        answered = [*example.turns, {"role": "assistant", "content": example.wanted}]
        opening = tokenizer.chat(example.turns, True, example.arguments)
        rest = tokenizer.chat(answered, False, example.arguments)[len(opening) :]
        before, found, _ = rest.rpartition(example.wanted.strip())
        lead = before if found and before.isspace() else ""
        prompt, whole = map(tokenizer.encode, (opening, opening + lead + example.wanted.strip()))
    apart = whole[: len(prompt)] == prompt  # else a token spans the two
    return prompt, whole[len(prompt) :] if apart else tokenizer.encode(example.wanted)


def encode_example(path: Path, example: Example, tokenizer: Tokenizer, asking: Asking) -> Encoded:
    chat = not example.plain or bool(asking.template and tokenizer.template)
    try:
        prompt, answer = _ids(example, tokenizer, chat)
        if not prompt:
            raise _refuse("the prompt has no tokens", "give the model something to answer")
        if (length := len(prompt) + len(answer)) > asking.context_length:
            message = (
                f"this example has {length} tokens, over the context's {asking.context_length}"
            )
            raise _refuse(message, "shorten it, or build with a larger export.context_length")
    except InputError as error:
        raise InputError(*_at(path, example.line, error)) from None
    room = asking.context_length - len(prompt)
    most = min(asking.max_new_tokens or 2 * len(answer) + 32, room) + 1  # the last is not fed
    return Encoded(example.line, example.question, example.wanted, prompt, answer, most, chat)


def _normalized(example: Example, form: Any) -> Example:
    """As the manifest tells an app to, where the shipped tokenizer has lost that step."""

    def change(_: object, value: Any) -> Any:
        return unicodedata.normalize(form, value) if form and isinstance(value, str) else value

    return Example(**map_values(asdict(example), change))


def encode(job: Job[Asking]) -> dict[str, Any]:
    (path,) = job.files["examples"].values()
    tokenizer = load_tokenizer(job.files["tokenizer"])
    form = job.params.unicode_form or job.results["tokenizer"]["prompt"]["unicode_form"]
    examples = (_normalized(each, form) for each in read_examples(path))
    rows = [encode_example(path, each, tokenizer, job.params) for each in examples]
    (job.out / FILE_NAME).write_text(json.dumps(list(map(asdict, rows))))
    return {}


def read_encoded(job: Job[Any]) -> list[Encoded]:
    return [Encoded(**row) for row in json.loads(job.files["examples"][FILE_NAME].read_bytes())]
