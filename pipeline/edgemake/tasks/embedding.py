"""Embedding: a text becomes one vector."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from edgemake.evaluate.metrics import COSINE, NEIGHBOURS, RECALL, Metric
from edgemake.formats.faults import refuse
from edgemake.graph.spec import Floats
from edgemake.tasks.common.codec import Codec, Feed
from edgemake.tasks.common.corpus import Corpus
from edgemake.tasks.common.figures import best_kept, figure, recall
from edgemake.tasks.common.probes import PAIRS
from edgemake.tasks.common.protocol import READING_KEYS, READING_OPTIONS, Request

_NEIGHBOURS = 10
_DOCUMENT_ROLES = ("document", "passage", "corpus")  # in sentence-transformers' order


@dataclass(frozen=True)
class Embedded:
    """`cut` says that the text was longer than the model's limit, so its end was left out."""

    embedding: tuple[float, ...]
    prompt_ids: tuple[int, ...]
    cut: bool
    runner: str

    def lines(self) -> Iterator[str]:
        yield " ".join(f"{value:.6g}" for value in self.embedding)


def _unit(rows: Floats) -> Floats:
    wide = rows.astype(np.float64)
    units: Floats = wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30)
    return units


def _firsts(corpus: Corpus, rows: Floats) -> list[bool]:
    """Each query looks among all the documents. A tie is a miss."""
    queries, documents = np.split(rows[len(corpus.sentences) :], [len(corpus.pairs)])
    found = []
    for query, (own, relevant) in zip(queries, corpus.relevant, strict=True):
        scores = documents @ query
        found.append(bool((np.delete(scores, list(relevant)) < scores[own]).all()))
    return found


@dataclass(frozen=True)
class Embedding:
    TITLE: ClassVar[str] = "an embedding model"
    HUB_TAG: ClassVar[str] = "sentence-similarity"
    SCHEME: ClassVar[str] = "8da8w"
    METRICS: ClassVar[tuple[Metric, ...]] = (COSINE, NEIGHBOURS, RECALL)
    SLACK: ClassVar[float] = 1.5
    KEYS: ClassVar[tuple[str, ...]] = READING_KEYS
    OPTIONS: ClassVar[tuple[str, ...]] = READING_OPTIONS

    def feeds(self, codec: Codec, request: Request) -> list[Feed]:
        if request.documents:
            message = "--document is for a reranker, and this is an embedding model"
            raise refuse(message, "embed each text with --prompt, and compare the vectors")
        if request.role and request.role not in codec.prompts:
            roles = ", ".join(filter(None, codec.prompts))
            fix = f"use one of {roles}" if roles else "leave --role out"
            raise refuse(f"this model has no prompt for the role {request.role}", fix)
        if not (feed := codec.feed(request.text, role=request.role or "")).tokens:
            raise refuse("the prompt has no tokens", "give some text")
        return [feed]

    def answer(self, feeds: Sequence[Feed], outputs: Floats, runner: str) -> Embedded:
        return Embedded(tuple(outputs[0].tolist()), tuple(feeds[0].tokens), feeds[0].cut, runner)

    def probes(self, codec: Codec) -> list[Feed]:
        return [codec.feed(text) for pair in PAIRS for text in pair]

    def samples(self, codec: Codec, corpus: Corpus) -> list[Feed]:
        role = next((role for role in _DOCUMENT_ROLES if role in codec.prompts), "")
        return [
            *(codec.feed(sentence) for sentence in corpus.sentences),
            *(codec.feed(query, role="query") for query, _ in corpus.pairs),
            *(codec.feed(document, role=role) for document in corpus.documents),
        ]

    def measure(self, corpus: Corpus, got: Floats, exact: Floats | None) -> dict[str, float]:
        got, exact, figures = _unit(got), None if exact is None else _unit(exact), {}
        if exact is not None:
            both, kept = [rows[: len(corpus.sentences)] for rows in (got, exact)], []
            for at in range(len(corpus.sentences)):
                ours, theirs = (np.delete(rows @ rows[at], at) for rows in both)
                kept += best_kept(ours, theirs, _NEIGHBOURS)
            figures = figure(COSINE, (both[0] * both[1]).sum(1)) | figure(NEIGHBOURS, kept)
        return figures | recall(lambda rows: _firsts(corpus, rows), got, exact)

    def usage(self, manifest: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        model = manifest["model"]
        length = "of length 1" if model["normalize"] else "not normalised"
        return (
            f"float32 [1, {model['dim']}]: the embedding, pooled by {model['pooling']}, {length}",
            {"texts": "prompt + 'Why is the sky blue?'", "inputs": "ids, attention_mask"},
        )


TASK = Embedding()
