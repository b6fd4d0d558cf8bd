"""What an app must feed a model that writes, so that it gets the answers that were gated."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.errors import InputError
from edgemake.evaluate.examples import Example
from edgemake.tasks.common.usage import Facts, Manifest, code
from edgemake.tokenizer.files import kind_of
from edgemake.tokenizer.for_apps import DATE, OTHER_DAY, session_fault, with_any_date
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

_DESCRIBE = Stage(
    "usage", f"{__name__}:describe", ("tokenizers", "sentencepiece", "tiktoken"), light=True
)
_QUESTION = "\ue000question\ue000"  # stands for the user's text, as no prompt has it
_LIMIT = 128  # tokens of a reply, as in `run`


@dataclass(frozen=True)
class Gated:
    """What all of a recipe's examples share. `arguments` are the template's, tools included.

    Without `chat`, they were asked with no template. `picture` opens the user's turn.
    """

    chat: bool = True
    system: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    picture: bool = False

    def prompt(self, tokenizer: Tokenizer, question: str, now: datetime | None = None) -> str:
        def turn(role: str, text: str) -> dict[str, Any]:
            typed = [*[{"type": "image"}] * (role == "user"), {"type": "text", "text": text}]
            return {"role": role, "content": typed if self.picture else text}

        system = [] if self.system is None else [turn("system", self.system)]
        return tokenizer.chat([*system, turn("user", question)], True, self.arguments, now)

    def converses(self, tokenizer: Tokenizer) -> bool:
        """False also if there is no template, or if it refuses or ignores a lone question."""
        with suppress(InputError):
            return self.chat and _QUESTION in self.prompt(tokenizer, _QUESTION)
        return False


def shared_by(examples: Sequence[Example], template: bool = True, picture: bool = False) -> Gated:
    if not examples:
        return Gated(picture=picture)
    first = examples[0]
    opens_alike = all(each.turns[0] == first.turns[0] for each in examples)
    has_system = opens_alike and first.turns[0]["role"] == "system"
    arguments = {
        name: value
        for name, value in first.arguments.items()
        if all(name in each.arguments and each.arguments[name] == value for each in examples)
    }
    chat = template or not all(each.plain for each in examples)
    return Gated(chat, first.turns[0]["content"] if has_system else None, arguments, picture)


@dataclass(frozen=True)
class Prompting:
    gated: Gated
    eos_ids: tuple[int, ...]
    rewinds: bool


def prompt_step(gated: Gated, eos_ids: tuple[int, ...], rewinds: bool, tokenizer: Input) -> Step:
    """Its result joins the manifest's `prompt`."""
    return Step(_DESCRIBE, Prompting(gated, eos_ids, rewinds), {"tokenizer": tokenizer})


def _parts(text: str, question: Mapping[str, Any], dated: bool) -> Iterator[dict[str, Any]]:
    for at, between in enumerate(text.split(_QUESTION)):
        yield from [{"question": question}] * (at > 0)
        for place, piece in enumerate(DATE.split(between) if dated else [between]):
            yield from [{"date" if place % 2 else "text": piece}] * bool(piece)


def describe(job: Job[Prompting]) -> dict[str, Any]:
    """`parts` are texts, the question, and dates in the form of strftime."""
    from edgemake.tokenizer.chat import variables

    gated, files, shipped = job.params.gated, job.files["tokenizer"], job.results["tokenizer"]
    tokenizer = load_tokenizer(files[shipped["file"]])
    text, trimmed, dated, fixed = _QUESTION, False, False, False
    if chat := gated.converses(tokenizer):
        usual = gated.prompt(tokenizer, _QUESTION)
        text = with_any_date(lambda now: gated.prompt(tokenizer, _QUESTION, now))
        trimmed, dated = gated.prompt(tokenizer, f" {_QUESTION}\n") == usual, text != usual
        fixed = not dated and gated.prompt(tokenizer, _QUESTION, OTHER_DAY) != usual
    question = {"trimmed": trimmed, "unicode_form": shipped["prompt"]["unicode_form"]}
    stops = (
        tokenizer.added.get(each) or "".join(tokenizer.stream([each], continuing=True))
        for each in job.params.eos_ids
    )
    converses = chat and not gated.picture
    read = variables(tokenizer.template or "") - gated.arguments.keys() if chat else set()
    return {
        "chat": chat,
        "system": gated.system,
        "template_args": gated.arguments,
        # transformers passes these as None, which a template can tell from undefined.
        "unset_args": sorted(read & {"tools", "documents"}),
        "parts": list(_parts(text, question, dated)),
        "has_fixed_date": fixed,
        "stops": [each or tokenizer.named.get("eos_token", "") for each in stops],
        "tokenizer_kind": kind_of(shipped["file"], files[shipped["file"]]),
        "react_native_session": session_fault(tokenizer, job.params.rewinds) if converses else None,
    }


def _in_jinja(value: Any) -> str:
    """As JSON, except that Jinja writes null as none."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r'("(?:\\.|[^"\\])*")|null', lambda found: found[1] or "none", text)


def prompt_facts(manifest: Manifest) -> Facts:
    """Rows for the table of USAGE.md, and the values for its template."""
    prompt, recipe = manifest["prompt"], manifest["recipe"]
    parts, arguments, rows = prompt["parts"], prompt["template_args"], {}
    if prompt["system"] is not None:
        rows["System prompt that the model was gated with"] = code(prompt["system"])
    if arguments:
        rows["Template arguments that the model was gated with"] = code(arguments)
    if prompt["unicode_form"]:
        rows["Unicode form to normalize each prompt to"] = prompt["unicode_form"]
    if dated := any("date" in part for part in parts):
        rows["`{date:…}`"] = "Replace it with today's date in English, formatted by `strftime`"
    if prompt["has_fixed_date"]:
        rows["Date"] = "The formats show 26 July 2024. Write today's date in its place"
    arguments = dict.fromkeys(prompt["unset_args"]) | arguments
    settings = (f"{{% set {name} = {_in_jinja(value)} %}}" for name, value in arguments.items())
    return rows, {
        **{name: prompt[name] for name in ("chat", "system", "parts", "stops", "tokenizer_kind")},
        "settings": "".join(settings) + '{{ "" }}' * bool(arguments),  # which keeps a line break
        "form": prompt["unicode_form"],
        "trims": any(part.get("question", {}).get("trimmed") for part in parts),
        "dated": dated,
        "limit": recipe["eval"]["max_new_tokens"] or _LIMIT,
    }
