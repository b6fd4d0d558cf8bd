"""Reranking: a query and a document, read together, get one score."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from edgemake.evaluate.metrics import NEIGHBOURS, RECALL, SCORE_SHIFT, Metric
from edgemake.formats.faults import refuse
from edgemake.graph.spec import Floats
from edgemake.tasks.common.codec import Codec, Feed
from edgemake.tasks.common.corpus import Corpus
from edgemake.tasks.common.figures import best_kept, figure, recall
from edgemake.tasks.common.probes import PAIRS
from edgemake.tasks.common.protocol import READING_KEYS, READING_OPTIONS, Request

_CANDIDATES, _BEST = 10, 3  # to a query; and how many of the best should be kept
_QUERY_EVERY = 3  # sentences


@dataclass(frozen=True)
class Scored:
    """`scores` has one for each document, and `score` is the first. So are `prompt_ids`.

    `cut` says that a pair was longer than the model's limit, so some of it was left out.
    """

    score: float
    scores: tuple[float, ...]
    prompt_ids: tuple[int, ...]
    cut: bool
    runner: str

    def lines(self) -> Iterator[str]:
        return (f"{score:.6g}" for score in self.scores)


def _of_text(corpus: Corpus) -> list[list[tuple[str, str]]]:
    """Some sentences serve as queries, each for itself and those that follow it."""
    texts = corpus.sentences
    return [
        [(texts[at], texts[(at + i) % len(texts)]) for i in range(min(_CANDIDATES, len(texts)))]
        for at in range(0, len(texts), _QUERY_EVERY)
    ]


def _of_pairs(corpus: Corpus) -> list[list[tuple[str, str]]]:
    """A query's own document, and then the next ones of the file that do not answer it."""
    documents, groups = corpus.documents, []
    for (query, _), (own, relevant) in zip(corpus.pairs, corpus.relevant, strict=True):
        after = (at % len(documents) for at in range(own, own + len(documents)))
        others = islice((at for at in after if at not in relevant), _CANDIDATES - 1)
        groups.append([(query, documents[at]) for at in (own, *others)])
    return groups


@dataclass(frozen=True)
class Reranking:
    TITLE: ClassVar[str] = "a reranker"
    HUB_TAG: ClassVar[str] = "text-ranking"
    SCHEME: ClassVar[str] = "8da8w"
    METRICS: ClassVar[tuple[Metric, ...]] = (SCORE_SHIFT, NEIGHBOURS, RECALL)
    SLACK: ClassVar[float] = 2.5  # a probe gives one number, so chance has more room
    KEYS: ClassVar[tuple[str, ...]] = READING_KEYS
    OPTIONS: ClassVar[tuple[str, ...]] = READING_OPTIONS

    def feeds(self, codec: Codec, request: Request) -> list[Feed]:
        if request.role:
            raise refuse("--role is for an embedding model, not a reranker", "leave it out")
        if not request.documents:
            message = "a reranker scores documents for the query in --prompt, and there are none"
            raise refuse(message, "give each with --document")
        return [codec.pair(request.text, document) for document in request.documents]

    def answer(self, feeds: Sequence[Feed], outputs: Floats, runner: str) -> Scored:
        scores, cut = tuple(outputs[:, 0].tolist()), any(feed.cut for feed in feeds)
        return Scored(scores[0], scores, tuple(feeds[0].tokens), cut, runner)

    def probes(self, codec: Codec) -> list[Feed]:
        return [codec.pair(query, document) for query, _ in PAIRS for _, document in PAIRS]

    def samples(self, codec: Codec, corpus: Corpus) -> list[Feed]:
        groups = (*_of_text(corpus), *_of_pairs(corpus))
        return [codec.pair(*pair) for group in groups for pair in group]

    def measure(self, corpus: Corpus, got: Floats, exact: Floats | None) -> dict[str, float]:
        count, figures = len(_of_text(corpus)), {}
        ends = np.cumsum([len(group) for group in (*_of_text(corpus), *_of_pairs(corpus))])

        def by_query(rows: Floats) -> list[Floats]:
            return np.split(rows[:, 0], ends[:-1])

        def firsts(rows: Floats) -> list[bool]:
            return [bool((each[1:] < each[0]).all()) for each in by_query(rows)[count:]]

        if exact is not None:
            both = list(zip(by_query(got), by_query(exact), strict=True))[:count]
            figures = figure(SCORE_SHIFT, [np.abs(ours - theirs).mean() for ours, theirs in both])
            figures |= figure(NEIGHBOURS, [k for each in both for k in best_kept(*each, _BEST)])
        return figures | recall(firsts, got, exact)

    def usage(self, manifest: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        return (
            f"float32 [1, 1]: the pair's score, as a {manifest['model']['score']}; more is better",
            {
                "texts": "prompt + 'Why is the sky blue?', 'Air scatters blue light the most.'",
                "inputs": "ids, attention_mask, type_ids",
            },
        )


TASK = Reranking()
