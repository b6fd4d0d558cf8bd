"""The stages of `export.vocabulary`: choosing the tokens, and holding examples to the choice."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

from edgemake.engine.step import Job
from edgemake.errors import InputError, refuse
from edgemake.formats.discover import KEPT_IDS, TOKENIZER_EXTRAS, Files, bare
from edgemake.formats.kept_ids import read_kept, write_kept
from edgemake.tokenizer import pruning
from edgemake.tokenizer.classes import Document, read_loaded
from edgemake.tokenizer.conversations import WITH_TOOLS, Chat, chat_of
from edgemake.tokenizer.files import MERGES, read_settings
from edgemake.tokenizer.load import Tokenizer
from edgemake.tokenizer.text import overlapping, read_records

_CONFIG = "tokenizer_config.json"
_BY_ID = (MERGES, "added_tokens.json")  # the cut tokenizer.json has all that they say


@dataclass(frozen=True)
class Splitting:
    """How a source's tokenizer reads a text. `prompts` are None for a model that writes."""

    main_file: str
    built_by: str | None
    prompts: tuple[str, ...] | None
    lower_case: bool
    jsonl: bool  # of the input "text"


@dataclass(frozen=True)
class Choosing:
    splitting: Splitting
    scripts: tuple[str, ...]
    ids: tuple[int, ...]  # that the metadata names, and the common ones
    vocab_size: int


class _Source:
    def __init__(self, files: Files, how: Splitting) -> None:
        from edgemake.tokenizer.convert import convert, parse

        self.how, main = how, how.main_file
        if how.prompts is None:
            self.own, self.document = convert(files, main, how.built_by)
        else:
            self.document = read_loaded(files, main, read_settings(files), how.built_by)
            self.own = parse(main, json.dumps(self.document))
        if self.own is None:
            message = f"{bare(main)} has no exact tokenizer.json, so its vocabulary cannot be cut"
            raise refuse(message, "set source.tokenizer to the model's tokenizer.json")
        self.tokenizer = Tokenizer(files, main, self.own)

    def ids(self, texts: Iterator[str]) -> set[int]:
        found = set[int]()
        for text, prompt in ((t, p) for t in texts for p in {"", *(self.how.prompts or ())}):
            for piece in overlapping(prompt + text):
                found.update(self.tokenizer.encode(piece.lower() if self.how.lower_case else piece))
        return found

    def rendered(self, chat: Chat, now: datetime | None = None) -> Iterator[str]:
        """As it is trained on, and up to each answer as it is asked."""
        turns = chat.messages
        cuts = [at for at, turn in enumerate(turns) if at and turn["role"] == "assistant"]
        for end in (*cuts, len(turns)) if self.how.prompts is None else ():
            with suppress(InputError):  # there may be no template, or it may refuse a role
                yield self.tokenizer.chat(turns[:end], None, chat.arguments, now)

    def texts(self, record: Any, *, in_lines: bool = False) -> Iterator[str]:
        """Every way in which a record can reach the tokenizer, whole or also a line at a time."""
        said = record
        with suppress(InputError):
            yield from self.rendered(chat := chat_of(record))
            said = [turn["content"] for turn in chat.messages]
        for text in _strings(said):
            yield from {text, *(text.split("\n") if in_lines else ())}
        match record:
            case {"prompt": str(prompt), "completion": str(completion)}:
                yield prompt + completion

    def of_template(self) -> Iterator[str]:
        """What it writes around messages: with each flag on and off, and in each month."""
        from edgemake.tokenizer.chat import variables

        template, (user, *_) = self.tokenizer.template or "", WITH_TOOLS.messages
        system, answer = ({**user, "role": role} for role in ("system", "assistant"))
        flags = sorted(variables(template) - {"messages", "add_generation_prompt", "tools"})
        given: list[dict[str, Any]] = [{f: on} for f, on in product(flags, (True, False))]
        chats = [Chat([user, answer, user], each) for each in ({}, *given)]
        for chat in (*chats, Chat([system, user]), WITH_TOOLS, Chat(WITH_TOOLS.messages)):
            yield from self.rendered(chat)
        for month in range(1, 13) if "strftime_now" in template else ():
            yield from self.rendered(Chat([user]), datetime(2025, month, 1))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _write_config(files: Files, document: Document, out: Path) -> None:
    for name, path in files.items():
        if bare(name) in TOKENIZER_EXTRAS and bare(name) not in _BY_ID:
            shutil.copyfile(path, out / bare(name))
    listed = {t["id"]: {k: v for k, v in t.items() if k != "id"} for t in document["added_tokens"]}
    config = {**read_settings(files).config, "added_tokens_decoder": listed}
    (out / _CONFIG).write_bytes(json.dumps(config, indent=2, ensure_ascii=False).encode())


def choose(job: Job[Choosing]) -> dict[str, Any]:
    """Writes the cut tokenizer's files, with the source's id of each token."""
    params, files = job.params, job.files["tokenizer"]
    source, wanted = _Source(files, params.splitting), set(params.ids)
    wanted |= source.ids(source.of_template()) | source.ids(iter([" "]))
    if params.scripts:
        normalize: Callable[[str], str] = getattr(source.own.normalizer, "normalize_str", str)
        wanted |= pruning.of_scripts(source.document, params.scripts, normalize)
    for path in job.files.get("text", {}).values():
        for _, record in read_records(path, params.splitting.jsonl):
            wanted |= source.ids(source.texts(record, in_lines=True))
    kept = [n for n in pruning.with_needed(source.document, wanted) if n < params.vocab_size]
    document = pruning.pruned(source.document, kept)
    (job.out / "tokenizer.json").write_bytes(json.dumps(document, ensure_ascii=False).encode())
    _write_config(files, document, job.out)
    write_kept(job.out / KEPT_IDS, kept, params.vocab_size)
    return {}


def _own_lines(examples: Mapping[int, Any]) -> dict[str, int]:
    """The longest line of text that each example alone has, with the example's number."""
    lines = {
        number: {" ".join(line.split()) for text in _strings(record) for line in text.split("\n")}
        for number, record in examples.items()
    }
    counts = Counter(line for own in lines.values() for line in own)
    unique = ((number, [e for e in own if e and counts[e] == 1]) for number, own in lines.items())
    return {max(sorted(own), key=len): number for number, own in unique if own}


def cover(job: Job[Splitting]) -> dict[str, Any]:
    """The lines of the examples that use "dropped" tokens, and of those "seen" in the text."""
    source = _Source(job.files["tokenizer"], job.params)
    (path,), kept = job.files["examples"].values(), read_kept(job.files["kept"][KEPT_IDS])
    examples, has = dict(enumerate(read_records(path, True))), set(kept.ids)
    lacking = [(n, source.ids(source.texts(record)) - has) for n, record in examples.values()]
    own, seen = _own_lines({at: record for at, (_, record) in examples.items()}), set[int]()
    for path in job.files.get("text", {}).values():
        for _, record in read_records(path, job.params.jsonl):
            lines = (" ".join(e.split()) for text in _strings(record) for e in text.split("\n"))
            seen.update(own[line] for line in lines if line in own)
    tokens = Counter(token for _, ids in lacking for token in sorted(ids))
    return {
        "examples": len(examples),
        "dropped": [line for line, ids in lacking if ids],
        "tokens": [source.tokenizer.decode([token]) for token, _ in tokens.most_common(5)],
        "seen": sorted(examples[at][0] for at in seen),
    }
