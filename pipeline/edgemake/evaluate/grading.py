"""The stage that marks a file's answers: against the wanted ones, and the float model's."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import regex

from edgemake.engine.step import File, Job
from edgemake.evaluate.examples import Encoded, canonical_json, read_encoded
from edgemake.evaluate.metrics import AGREEMENT, ANSWER_KL, EXACT_MATCH
from edgemake.evaluate.statistics import share
from edgemake.formats.discover import KEPT_IDS
from edgemake.formats.kept_ids import read_kept
from edgemake.tokenizer.load import Tokenizer, load_tokenizer
from edgemake.tokenizer.tool_calls import call_parser, canonical

_FILE_NAME = "graded.json"
# Chinese, Japanese, Thai, Tibetan and their like put no space between words.
_LETTER = r"[\w--[\p{lb=ID}\p{lb=CJ}\p{lb=NS}\p{lb=SA}\p{Tibetan}]]"
_INSIDE_A_WORD = "|".join(
    (
        rf"(?<={_LETTER}){_LETTER}",
        r"(?<=\d)[.,]\d|(?<=\d[.,])\d",  # 4 is not in 4.5
        r"(?<=(?<!\w)[-−])\d",  # nor in -4
    )
)


@dataclass(frozen=True)
class Grading:
    match: str
    eos_ids: tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    """`prompt` is the last turn. `cut` says that the answer had not ended at its limit."""

    line: int
    prompt: str
    wanted: str
    answer: str
    right: bool
    cut: bool
    float_answer: str | None = None
    float_right: bool | None = None


@dataclass(frozen=True)
class _Said:
    text: str  # or the JSON of its tool calls
    calls: bool
    ended: bool


def _same_json(answer: str, wanted: str) -> bool:
    return (canonical_json(answer) or answer) == (canonical_json(wanted) or wanted)


def _has_words(answer: str, wanted: str) -> bool:
    edge = f"(?!{_INSIDE_A_WORD})"
    return bool(regex.search(f"(?V1){edge}{regex.escape(wanted)}{edge}", answer))


MATCHES: dict[str, Callable[[str, str], bool]] = {
    "exact": str.__eq__,
    "contains": _has_words,
    "json": _same_json,
}


def is_right(match: str, answer: str, wanted: str, *, endless: bool) -> bool:
    """`endless` is a chat's reply that had not ended when it was cut. An app would show more."""
    return MATCHES[match](answer, wanted.strip()) and (match == "contains" or not endless)


def _marked_right(match: str, said: _Said, example: Encoded) -> bool:
    if said.calls or example.calls:
        return said.ended and said.calls == example.calls and said.text == example.wanted
    return is_right(match, said.text, example.wanted, endless=example.chat and not said.ended)


def _decoder(job: Job[Grading], own: Tokenizer) -> Callable[[list[int]], str]:
    """Beside a cut vocabulary, the float model can write tokens that the file lacks."""
    if "uncut" not in job.files:
        return own.decode
    whole, order = load_tokenizer(job.files["uncut"]), read_kept(job.files["kept"][KEPT_IDS]).order
    return lambda ids: whole.decode(order[ids].tolist())


def grade(job: Job[Grading]) -> dict[str, Any]:
    examples, tokenizer = read_encoded(job), load_tokenizer(job.files["tokenizer"])
    eos_ids, match = job.params.eos_ids, job.params.match
    agrees = _same_json if match == "json" else str.__eq__
    parse = call_parser(tokenizer) if any(each.calls for each in examples) else None

    decode = _decoder(job, tokenizer)

    def said(ids: list[int], example: Encoded) -> _Said:
        text = decode(ids[:-1]).strip()
        calls = parse(text, tokenizer.decode(example.prompt), example.tools).calls if parse else []
        return _Said(canonical(calls) if calls else text, bool(calls), ids[-1] in eos_ids)

    def read(name: str) -> tuple[list[dict[str, Any]], list[str], list[bool]]:
        rows = json.loads(job.files[name]["answers.json"].read_bytes())
        found = [said(row["ids"], each) for row, each in zip(rows, examples, strict=True)]
        right = [_marked_right(match, *pair) for pair in zip(found, examples, strict=True)]
        return rows, [each.text for each in found], right

    rows, texts, right = read("answers")
    cut = [row["ids"][-1] not in eos_ids for row in rows]
    columns: list[Sequence[Any]] = [texts, right, cut]
    ones = [1] * len(examples)
    figures = share(EXACT_MATCH, right, ones)
    if "float" in job.files:
        _, float_texts, float_right = read("float")
        columns += [float_texts, float_right]
        figures |= share(EXACT_MATCH.of_float, float_right, ones)
        figures |= share(AGREEMENT, list(map(agrees, texts, float_texts)), ones)
        lengths = [len(each.answer) + 1 for each in examples]
        figures |= share(ANSWER_KL, [row["kl"] for row in rows], lengths)
    marked = [
        Answer(example.line, example.question, example.wanted, *marks)
        for example, *marks in zip(examples, *columns, strict=True)
    ]
    write_answers(job.out, marked)
    method = {"examples": len(examples), "cut_answers": sum(cut), "match": match}
    return {**figures, **method, **job.results["answers"]}


def write_answers(out: Path, marked: Sequence[Answer]) -> None:
    (out / _FILE_NAME).write_text(json.dumps(list(map(asdict, marked))))


def read_answers(files: Mapping[str, File]) -> tuple[Answer, ...]:
    """From the files that `grade` wrote."""
    return tuple(Answer(**row) for row in json.loads(files[_FILE_NAME].path.read_bytes()))
