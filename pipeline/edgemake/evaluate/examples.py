"""The user's own examples: read from JSONL, and turned into the ids that a model is asked with."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from edgemake.engine.step import Job
from edgemake.errors import Problem, placed, raise_errors, refuse
from edgemake.formats.faults import collect
from edgemake.recipe.keys import map_values
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tokenizer.conversations import (
    CHAT_FORM,
    LONGEST_EXAMPLE,
    Message,
    Tools,
    chat_of,
    parse_record,
    records,
)
from edgemake.tokenizer.load import Tokenizer, load_tokenizer
from edgemake.tokenizer.tool_calls import call_parser, canonical, written

FILE_NAME = "examples.json"
_LARGEST = 64 << 20  # bytes
_MOST_PROBLEMS = 10
_KEY = "eval.examples"
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Example:
    """`turns` lead up to the answer. A `plain` one is a bare prompt, which needs no template."""

    line: int
    turns: list[dict[str, Any]]
    wanted: str
    plain: bool
    arguments: Mapping[str, Any]  # of the template
    media: tuple[str, ...] = ()  # the paths of its clip or its pictures, as they are written
    calling: Message | None = None  # the wanted turn, if it calls tools; `wanted` is their JSON

    @property
    def question(self) -> str:
        return str(self.turns[-1].get("content") or "")


@dataclass(frozen=True)
class PromptParams:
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
    calls: bool = False  # `wanted` is the JSON of tool calls
    tools: Tools | None = None


def chat_example(line: int, record: Mapping[str, Any]) -> Example:
    chat = chat_of(record)
    *turns, last = map(dict, chat.messages)
    if not turns or last["role"] != "assistant":
        fix = 'end it with the wanted answer, as {"role": "assistant", "content": "…"}'
        raise refuse("this example does not end with the assistant's answer to a question", fix)
    calls = last.get("tool_calls", [])
    if not (calls or last["content"].strip()):
        raise refuse("the wanted answer is empty", "give the text that the model should write")
    if turns[-1]["content"] == "":
        raise refuse("the prompt is empty", "give the model something to answer")
    plain = isinstance(record.get("prompt"), str) and not ("messages" in record or calls)
    wanted = canonical(calls) if calls else last["content"]
    return Example(line, turns, wanted, plain, chat.arguments, calling=last if calls else None)


def canonical_json(text: str) -> str | None:
    """One spelling for all texts of equal JSON, in which 1.0 is 1. None if it is not JSON."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _record(text: str, form: str) -> dict[str, Any]:
    record = parse_record(text, form)
    if _HALF_A_CHARACTER.search(json.dumps(record, ensure_ascii=False)):
        raise refuse("this line is not JSON: it has half of a Unicode surrogate pair", form)
    return record if isinstance(record, dict) else {"messages": record}


def read_examples(
    path: Path,
    match: str = "exact",
    *,
    parse: Callable[[int, Mapping[str, Any]], Example] = chat_example,
    form: str = CHAT_FORM,
) -> list[Example]:
    """Raises InputError with each bad line, up to ten. `form` says how `parse` wants one."""
    examples, problems = [], list[Problem]()
    with collect(problems), placed(path, _KEY):
        if path.is_file() and path.stat().st_size > _LARGEST:
            raise refuse(f"the examples are over {_LARGEST >> 20} MiB", "use fewer of them")
        for line, text in records(path, "examples", form, LONGEST_EXAMPLE):
            with collect(problems), placed(f"{path}:{line}", _KEY):
                examples.append(parse(line, _record(text, form)))
                if match == "json" and not canonical_json(examples[-1].wanted):
                    fix = "correct it, or set eval.match to exact or contains"
                    raise refuse("the wanted answer is not JSON", fix)
            if len(problems) >= _MOST_PROBLEMS:
                break
        if not (examples or problems):
            raise refuse("the file has no examples", form)
    raise_errors(problems)
    return examples


def _ids(example: Example, tokenizer: Tokenizer, chat: bool) -> tuple[list[int], list[int]]:
    """Of the prompt, and of the answer as training would have put it after the prompt."""
    wanted = example.wanted
    if not chat:
        texts = example.question, example.question + example.wanted
        prompt, whole = (tokenizer.opened(tokenizer.encode(text)) for text in texts)
    elif turn := example.calling:
        wanted = written(tokenizer, turn["tool_calls"], turn["content"])
        opening = tokenizer.chat(example.turns, True, example.arguments)
        prompt, whole = map(tokenizer.encode, (opening, opening + wanted))
    else:
        answered = [*example.turns, {"role": "assistant", "content": example.wanted}]
        opening = tokenizer.chat(example.turns, True, example.arguments)
        rest = tokenizer.chat(answered, False, example.arguments)[len(opening) :]
        before, found, _ = rest.rpartition(example.wanted.strip())
        lead = before if found and before.isspace() else ""
        prompt, whole = map(tokenizer.encode, (opening, opening + lead + example.wanted.strip()))
    apart = whole[: len(prompt)] == prompt  # else a token spans the two
    return prompt, whole[len(prompt) :] if apart else tokenizer.encode(wanted)


def encode_example(
    path: Path, example: Example, tokenizer: Tokenizer, asking: PromptParams
) -> Encoded:
    chat = not example.plain or bool(asking.template and tokenizer.template)
    with placed(f"{path}:{example.line}", _KEY):
        prompt, answer = _ids(example, tokenizer, chat)
        if not prompt:
            raise refuse("the prompt has no tokens", "give the model something to answer")
        if (length := len(prompt) + len(answer)) > asking.context_length:
            message = (
                f"this example has {length} tokens, over the context's {asking.context_length}"
            )
            raise refuse(message, "shorten it, or build with a larger export.context_length")
    room = asking.context_length - len(prompt)
    most = min(asking.max_new_tokens or 2 * len(answer) + 32, room) + 1  # the last is not fed
    return Encoded(
        example.line,
        example.question,
        example.wanted,
        prompt,
        answer,
        most,
        chat,
        bool(example.calling),
        example.arguments.get("tools"),
    )


def _normalized(example: Example, form: Any) -> Example:
    """As the manifest tells an app to, where the shipped tokenizer has lost that step."""

    def change(_: object, value: Any) -> Any:
        return unicodedata.normalize(form, value) if form and isinstance(value, str) else value

    return Example(**map_values(asdict(example), change))


def encode(job: Job[PromptParams]) -> dict[str, Any]:
    (path,) = job.files["examples"].values()
    tokenizer = load_tokenizer(job.files["tokenizer"])
    form = job.params.unicode_form or job.results["tokenizer"]["prompt"]["unicode_form"]
    examples = (_normalized(each, form) for each in read_examples(path))
    rows = [encode_example(path, each, tokenizer, job.params) for each in examples]
    if any(row.calls for row in rows):
        call_parser(tokenizer)  # refuses now what could not be graded
    (job.out / FILE_NAME).write_text(json.dumps(list(map(asdict, rows))))
    return {}


def read_encoded(job: Job[Any]) -> list[Encoded]:
    return [Encoded(**row) for row in json.loads(job.files["examples"][FILE_NAME].read_bytes())]
