"""A task: how alike two sentences are, by the cosine of an embedding model's two vectors.

Its examples are those of the STS benchmarks: {"sentence1": ..., "sentence2": ..., "score": 4.2}.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.extend import (
    Attempt,
    Attempts,
    Example,
    InputError,
    LoadedModel,
    Metric,
    Problem,
    Request,
    Result,
    WholeTextTask,
    figure,
    read_examples,
    sentences,
)

SHIFT = Metric("similarity_shift", "Similarity shift", 4)
PEARSON = Metric("pearson", "Pearson", 3, more_is_better=True, needs_examples=True)
_FORM = 'write one JSON object a line, with "sentence1", "sentence2" and a number as "score"'


@dataclass(frozen=True)
class Similarities(Result):
    similarities: tuple[float, ...]

    def lines(self) -> Iterator[str]:
        return (f"{each:.4f}" for each in self.similarities)


def _cosine(model: LoadedModel, *texts: str) -> float:
    one, other = model.forward(model.encode(text).inputs for text in texts)
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other)))


def _example(line: int, texts: tuple[str, str], score: str = "") -> Example:
    return Example(line, [{"role": "user", "content": text} for text in texts], score, True, {})


def _parse(line: int, record: Mapping[str, Any]) -> Example:
    match record:
        case {"sentence1": str(one), "sentence2": str(other), "score": int() | float() as score}:
            return _example(line, (one, other), str(score))
    raise InputError(Problem("this line is not a scored pair of sentences", _FORM))


class SentenceSimilarity(WholeTextTask):
    NAME, TITLE, BUILT_AS = "sentence-similarity", "a sentence similarity model", "embedding"
    METRICS = (SHIFT, PEARSON)
    OPTIONS = (*WholeTextTask.OPTIONS, "documents")

    def run(self, model: LoadedModel, request: Request) -> Similarities:
        if not request.documents:
            raise InputError(Problem("there is nothing to compare with", "give --document"))
        return Similarities(tuple(_cosine(model, request.text, d) for d in request.documents))

    def read_examples(self, path: Path, match: str) -> list[Example]:
        examples = read_examples(path, parse=_parse, form=_FORM)
        if len({float(each.wanted) for each in examples}) < 2:
            raise InputError(
                Problem("a correlation needs different scores", _FORM, where=str(path))
            )
        return examples

    def own_examples(self, model: LoadedModel) -> list[Example]:
        return [_example(line, pair) for line, pair in enumerate(pairwise(sentences(model)), 1)]

    def attempt(self, model: LoadedModel, example: Example) -> Attempt:
        return Attempt(_cosine(model, *(turn["content"] for turn in example.turns)))

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        figures = figure(SHIFT, [abs(got.values - exact.values) for got, exact in done.pairs])
        if done.are_users:
            wanted = [float(each.wanted) for each in done.examples]
            figures[PEARSON.name] = float(np.corrcoef(wanted, [e.values for e in done.got])[0, 1])
        return figures
