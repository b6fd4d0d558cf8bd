"""Token classification: the entities of a text, such as names and places."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.evaluate.examples import Example, read_examples
from edgemake.evaluate.metrics import AGREEMENT, F1, SCORE_SHIFT
from edgemake.evaluate.statistics import share
from edgemake.results import Result
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common.labels import LabellingTask, find_label, softmax
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request
from edgemake.tasks.common.tables import Record, value_of
from edgemake.tasks.common.whole_text import SentenceTask, text_example

_FORM = (
    'write one JSON object a line: "tokens" with their "ner_tags", or a "text" with "entities" '
    'that each have a "label", a "start" and an "end"'
)


@dataclass(frozen=True)
class Entity:
    """An entity that was found in the prompt.

    `text` is the prompt's characters from `start` to `end`. `score` is the mean probability of the
    entity's tokens.
    """

    label: str
    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Tagged(Result):
    """A token classifier's answer. `cut` is true if the end of a long text was left out."""

    entities: tuple[Entity, ...]
    cut: bool
    runner: str

    def lines(self) -> Iterator[str]:
        return (f"{e.score:.4f}  {e.label}  {e.start}:{e.end}  {e.text!r}" for e in self.entities)


def _kind(tag: str) -> str:
    return tag[2:] if tag.startswith(("B-", "I-")) else tag


def _entities(text: str, tokens: Sequence[tuple[Any, str, float]]) -> list[Entity]:
    """From each token's span, tag and score, as transformers' "simple" aggregation joins them."""
    runs: list[list[tuple[Any, str, float]]] = []
    for span, tag, score in (each for each in tokens if each[0]):
        if tag.startswith("B-") or not runs or _kind(runs[-1][0][1]) != _kind(tag):
            runs.append([])
        runs[-1].append((span, tag, score))
    found = ((_kind(r[0][1]), r[0][0][0], r[-1][0][1], np.mean([t[2] for t in r])) for r in runs)
    return [Entity(kind, text[a:b], a, b, float(p)) for kind, a, b, p in found if kind != "O"]


def _found(model: LoadedModel, text: str, scores: Any) -> list[Entity]:
    tags = (model.settings["labels"][at] for at in scores.argmax(1))
    return _entities(text, list(zip(model.encode(text).spans, tags, scores.max(1), strict=True)))


def _example(line: int, record: Record) -> Example:
    words, tags = record.get("tokens"), value_of(record, ("ner_tags", "tags", "labels"))
    if isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags) > 0:
        ends = accumulate(len(str(word)) + 1 for word in words)
        spans = [(end - 1 - len(str(word)), end - 1) for word, end in zip(words, ends, strict=True)]
        text, given = " ".join(map(str, words)), {"tags": list(zip(spans, tags, strict=True))}
        return replace(text_example(line, text), arguments=given)
    try:
        text, listed = record["text"], record["entities"]
        marked = [(each["label"], int(each["start"]), int(each["end"])) for each in listed]
        if isinstance(text, str) and all(0 <= a < b <= len(text) for _, a, b in marked):
            return replace(text_example(line, text), arguments={"entities": marked})
    except (KeyError, TypeError, ValueError):
        pass
    raise refuse("this line needs a tag for each token, or entities that lie in its text", _FORM)


def _wanted(model: LoadedModel, example: Example) -> list[Entity]:
    text, labels, given = example.question, model.settings["labels"], example.arguments
    kinds = list(dict.fromkeys(map(_kind, labels)))
    tokens = [(span, find_label(labels, tag), 1.0) for span, tag in given.get("tags", ())]
    marked = ((find_label(kinds, kind), a, b) for kind, a, b in given.get("entities", ()))
    return _entities(text, tokens) + [Entity(kind, text[a:b], a, b, 1) for kind, a, b in marked]


def _listed(entities: Sequence[Entity]) -> list[str]:
    return [f"{e.label} {e.text!r} at {e.start}" for e in sorted(entities, key=lambda e: e.start)]


class TokenClassification(LabellingTask, SentenceTask):
    NAME = HUB_TAG = "token-classification"
    TITLE, ARCHITECTURES = "a token classifier", ("ForTokenClassification",)
    AUTO_CLASS = "AutoModelForTokenClassification"
    METRICS = (AGREEMENT, F1, SCORE_SHIFT)

    def run(self, model: LoadedModel, request: Request) -> Tagged:
        text = model.encode(request.text)
        scores = softmax(model.call("forward", *text.inputs)[0])
        return Tagged(tuple(_found(model, request.text, scores)), text.cut, RUNNER)

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, parse=_example, form=_FORM)

    def check_example(self, model: LoadedModel, example: Example) -> str:
        return "; ".join(_listed(_wanted(model, example)))

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        texts = [model.encode(each.question) for each in given]
        outputs = map(softmax, model.forward(text.inputs for text in texts))
        for example, text, scores in zip(given, texts, outputs, strict=True):
            found = "; ".join(_listed(_found(model, example.question, scores)))
            yield Attempt(scores, found, found == example.wanted, text.cut)

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        """An entity counts for F1 if its label and both of its ends are right."""
        figures: dict[str, float] = {}
        wanted = [set(_listed(_wanted(model, each))) for each in done.examples]
        for metric, attempts in ((F1, done.got), (F1.of_float, done.exact or ())):
            each = zip(done.examples if done.are_users else (), attempts, wanted, strict=False)
            sets = [(set(_listed(_found(model, e.question, a.values))), w) for e, a, w in each]
            hits, counts = [2 * len(a & b) for a, b in sets], [len(a) + len(b) for a, b in sets]
            figures |= share(metric, hits, counts)
        return figures | super().measure(model, done)

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        returns = f"float32 [1, T, {len(manifest['model']['labels'])}]: each token's logits"
        rows = self.signature(manifest, "ids, attention_mask", returns) | self.label_rows(manifest)
        joining = "Take each token's likeliest label, and join neighbours of the same type"
        rows["Entities"] = f"{joining}. B- always starts a new entity, and O is no entity"
        return rows, {"gives": "entities"}
