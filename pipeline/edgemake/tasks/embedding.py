"""Embedding: a text becomes one vector."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from edgemake.errors import refuse
from edgemake.evaluate.metrics import COSINE, NEIGHBOURS, RECALL
from edgemake.graph.spec import Floats
from edgemake.results import Result
from edgemake.routes.protocol import Checked
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common.figures import SIMILARITIES, kept_close, recall
from edgemake.tasks.common.model import Encoded, LoadedModel, Request
from edgemake.tasks.common.whole_text import Corpus, SearchTask

if TYPE_CHECKING:
    from edgemake.verify.judge import Verdict

_DOCUMENT_ROLES = ("document", "passage", "corpus")  # in sentence-transformers' order


@dataclass(frozen=True)
class Embedded(Result):
    """A text's vector. `cut` is true if the text was too long, so that its end was left out."""

    embedding: tuple[float, ...]
    prompt_ids: tuple[int, ...]
    cut: bool
    runner: str

    def lines(self) -> Iterator[str]:
        yield " ".join(f"{value:.6g}" for value in self.embedding)


def _firsts(corpus: Corpus, rows: Floats, similarity: str) -> list[bool]:
    """Each query looks among all the documents. A tie is a miss."""
    queries, documents = np.split(rows[len(corpus.sentences) :], [len(corpus.pairs)])
    found = []
    for query, (own, relevant) in zip(queries, corpus.relevant, strict=True):
        scores = SIMILARITIES[similarity](documents, query)
        found.append(bool((np.delete(scores, list(relevant)) < scores[own]).all()))
    return found


class Embedding(SearchTask):
    NAME, TITLE, HUB_TAG = "embedding", "an embedding model", "sentence-similarity"
    ARCHITECTURES = ("Model", "ForMaskedLM", "ForPreTraining")
    RETURNS = ("last_hidden_state",)
    METRICS = (COSINE, NEIGHBOURS, RECALL)
    OPTIONS = (*SearchTask.OPTIONS, "role")
    AUTO_CLASS, JUDGED = "AutoModel", "last_hidden_state"

    def run(self, model: LoadedModel, request: Request) -> Embedded:
        if request.role and request.role not in model.setup.prompts:
            roles = ", ".join(filter(None, model.setup.prompts))
            fix = f"use one of {roles}" if roles else "leave --role out"
            raise refuse(f"this model has no prompt for the role {request.role}", fix)
        if not (text := model.encode(request.text, role=request.role or "")).ids:
            raise refuse("the prompt has no tokens", "give some text")
        (row,) = model.call("forward", *text.inputs)
        return Embedded(tuple(row.tolist()), text.ids, text.cut, RUNNER)

    def judged_output(self, model: LoadedModel, verdict: "Verdict", text: Encoded) -> Floats:
        """transformers does not pool."""
        return verdict.token_states(text.inputs)

    def samples(self, model: LoadedModel, corpus: Corpus) -> list[Encoded]:
        role = next((role for role in _DOCUMENT_ROLES if role in model.setup.prompts), "")
        return [
            *(model.encode(sentence) for sentence in corpus.sentences),
            *(model.encode(query, role="query") for query, _ in corpus.pairs),
            *(model.encode(document, role=role) for document in corpus.documents),
        ]

    def compare(self, corpus: Corpus, got: Any, exact: Any, similarity: str) -> dict[str, float]:
        figures, count = {}, len(corpus.sentences)
        if exact is not None:
            figures = kept_close(got[:count], exact[:count], similarity)
        return figures | recall(lambda rows: _firsts(corpus, rows, similarity), got, exact)

    def summary(self, checked: Checked) -> str:
        model = checked.settings
        return f"embeddings, pooled by {model['pooling']}{' and normalised' * model['normalize']}"

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        model, inputs = manifest["model"], "ids, attention_mask"
        is_unit = model["normalize"] and not model.get("truncate_dim")
        width = model.get("width", model.get("dim"))
        shape, *_ = manifest["runtime"].get("outputs", [f"float32 [1, {width}]"])
        returns = (
            f"{shape}: the embedding, pooled by "
            f"{model['pooling']}, {'and of length 1' if is_unit else 'and not normalised'}"
        )
        rows = self.signature(manifest, inputs, returns)
        rows["Compare embeddings by"] = model.get("similarity", "cosine")
        return rows, {"gives": "embedding"}
