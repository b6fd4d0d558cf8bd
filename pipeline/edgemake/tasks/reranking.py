"""Reranking: a query and a document, read together, get one score."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from edgemake.errors import refuse
from edgemake.evaluate.metrics import NEIGHBOURS, RECALL, SCORE_SHIFT
from edgemake.graph.spec import Floats
from edgemake.results import Result
from edgemake.routes.protocol import Checked
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common.figures import best_kept, figure, recall
from edgemake.tasks.common.model import Encoded, LoadedModel, Request
from edgemake.tasks.common.whole_text import PROBES, Corpus, SearchTask

if TYPE_CHECKING:
    from edgemake.verify.judge import Verdict

_CANDIDATES, _BEST = 10, 3  # to a query; and how many of the best should be kept
_QUERY_EVERY = 3  # sentences


@dataclass(frozen=True)
class Scored(Result):
    """A reranker's answer.

    `scores` has a score for each document. `score` and `prompt_ids` belong to the first document.
    `cut` is true if a pair was longer than the model's limit, so that some of it was left out.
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


class Reranking(SearchTask):
    NAME, TITLE, HUB_TAG = "reranking", "a reranker", "text-ranking"
    ARCHITECTURES, PAIRS, RETURNS = ("ForSequenceClassification",), True, ("logits",)
    METRICS = (SCORE_SHIFT, NEIGHBOURS, RECALL)
    OPTIONS = (*SearchTask.OPTIONS, "documents")
    SLACK = 2.5  # a probe gives one number, so chance has more room

    def run(self, model: LoadedModel, request: Request) -> Scored:
        if not request.documents:
            message = "a reranker scores documents for the query in --prompt, and there are none"
            raise refuse(message, "give each with --document")
        pairs = [model.encode(request.text, document) for document in request.documents]
        scores = tuple(float(row[0]) for row in model.forward(pair.inputs for pair in pairs))
        return Scored(scores[0], scores, pairs[0].ids, any(pair.cut for pair in pairs), RUNNER)

    def probes(self, model: LoadedModel) -> list[Encoded]:
        return [model.encode(query, document) for query, _ in PROBES for _, document in PROBES]

    def judged_output(self, model: LoadedModel, verdict: "Verdict", text: Encoded) -> Floats:
        return verdict.head_logits(text.inputs)

    def samples(self, model: LoadedModel, corpus: Corpus) -> list[Encoded]:
        groups = (*_of_text(corpus), *_of_pairs(corpus))
        return [model.encode(*pair) for group in groups for pair in group]

    def compare(self, corpus: Corpus, got: Any, exact: Any, similarity: str) -> dict[str, float]:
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

    def summary(self, checked: Checked) -> str:
        return f"a reranker, whose score is a {checked.settings['score']}"

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        inputs, kind = "ids, attention_mask, type_ids", manifest["model"]["score"]
        returns = f"float32 [1, 1]: the document's score, as a {kind}. Higher is better"
        return self.signature(manifest, inputs, returns), {"gives": "score"}
