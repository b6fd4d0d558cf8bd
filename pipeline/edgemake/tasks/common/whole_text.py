"""What the tasks share whose model reads a whole text in one call."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from edgemake.errors import fail, refuse
from edgemake.evaluate.examples import Example, read_examples
from edgemake.graph.spec import Floats
from edgemake.tasks.common.model import Attempt, Attempts, Encoded, LoadedModel, Started
from edgemake.tasks.common.task import Task
from edgemake.tasks.common.usage import TEMPLATES, code
from edgemake.tasks.common.verify import rms
from edgemake.tokenizer.text import read_start

if TYPE_CHECKING:
    from edgemake.verify.judge import Verdict

# A question, and a text that answers it.
PROBES = (
    (
        "Why was the bridge closed?",
        "The old bridge was shut all winter while its stones were reset.",
    ),
    ("how long to boil an egg", "Six minutes leave the yolk soft, and ten make it hard."),
    ("Où est la gare ?", "La gare se trouve à 300 mètres, derrière l'hôtel de ville."),
    ("reset password", "Open Settings, choose Account, and tap “Forgot password” to get a link."),
    ("What does len(x) return?", "def len(x): the number of items in x, such as 3 for [1, 2, 5]."),
    ("東京の天気", "Tokyo (東京) is warm and wet in June 🙂, and dry in winter."),
)
_SHORT, _PADDING, _LONGEST_PROBE, _TIMED_TOKENS = (1, 2, 3), 5, 2048, 128
_JUDGED = 6  # of the probes
_BETWEEN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_CHARACTERS = 16  # to a token, at most
_PAIR_KEYS = (("query", "document"), ("query", "positive"), ("anchor", "positive"))
_PAIR_FORM = 'write one JSON object a line, with a "query" and the "document" that answers it'


def sentences(model: LoadedModel) -> list[str]:
    """The first distinct ones of `eval.text`, until they have `eval.tokens` tokens."""
    found, (path,), tokens = [], model.files["text"].values(), model.setup.tokens
    if "uncut" in model.files:  # the float model counts with this one, and must pick the same
        model = LoadedModel(model.setup, model.methods, {"tokenizer": model.files["uncut"]})
    pieces = map(str.strip, _BETWEEN.split(read_start(path, _CHARACTERS * tokens)))
    for sentence in filter(None, dict.fromkeys(pieces)):
        found.append(sentence)
        if (tokens := tokens - len(model.encode(sentence).ids)) <= 0:
            break
    if not found:
        raise refuse("the text begins with only white space", "remove that white space")
    return found


def text_example(line: int, text: str, wanted: str = "") -> Example:
    return Example(line, [{"role": "user", "content": text}], wanted, True, {})


def _resized(text: Encoded, length: int, real: int | None = None) -> Encoded:
    """Past `real` tokens comes padding. It holds real ids, so only the mask can keep it out."""
    ids, _, *types = (np.resize(row, length).tolist() for row in text.rows)
    return Encoded([ids, [int(at < (real or length)) for at in range(length)], *types])


class WholeTextTask(Task):
    KEYS: ClassVar[tuple[str, ...]] = (
        "export.dtype",
        "quant.calibration",
        "quant.budget_mb",
        "quant.budget_share",
        "eval.text",
        "eval.tokens",
    )
    OPTIONS: ClassVar[tuple[str, ...]] = ("prompt", "text", "tokens")
    TAKES = "text"
    AUTO_CLASS: ClassVar[str] = "AutoModelForSequenceClassification"  # that judges a family
    JUDGED: ClassVar[str] = "logits"

    def probes(self, model: LoadedModel) -> list[Encoded]:
        """Ordinary inputs, to which `probe` adds the shortest, the longest and padded ones."""
        return [model.encode(text) for pair in PROBES for text in pair]

    def judge(self, model: LoadedModel, verdict: "Verdict") -> None:
        prompt, limit = model.setup.prompts.get("", ""), model.setup.context
        verdict.hold_whole_texts(lambda *texts: model.encode(*texts).ids, prompt, limit)
        with verdict.on("the float model", "the float model's outputs are those of transformers"):
            loaded = verdict.model(self.AUTO_CLASS)
            texts = self.probes(model)[:_JUDGED]
            texts.append(_resized(texts[0], min(limit, _TIMED_TOKENS)))
            names = "input_ids", "attention_mask", "token_type_ids"
            given = (dict(zip(names, text.inputs, strict=False)) for text in texts)
            theirs = [loaded.output(self.JUDGED, **inputs) for inputs in given]
            ours = [self.judged_output(model, verdict, text) for text in texts]
            rows = (np.concatenate([a.reshape(-1, a.shape[-1]) for a in s]) for s in (ours, theirs))
            verdict.same_outputs(next(rows), next(rows), "the outputs")

    def judged_output(self, model: LoadedModel, verdict: "Verdict", text: Encoded) -> Floats:
        """What is to equal the field `JUDGED` of transformers' output."""
        return model.call("forward", *text.inputs)

    def _padded(self, model: LoadedModel) -> Iterator[tuple[Encoded, Encoded]]:
        for text in self.probes(model)[:2]:
            real = min(len(text.ids), model.setup.context - 1)
            length = min(real + _PADDING, model.setup.context)
            yield _resized(text, real), _resized(text, length, real)

    def probe(self, model: LoadedModel) -> None:
        texts, longest = self.probes(model), min(model.setup.context, _LONGEST_PROBE)
        texts += [_resized(texts[0], length) for length in (*_SHORT, longest)]
        texts += [padded for _, padded in self._padded(model)]
        model.methods("forward", [text.inputs for text in texts])

    def check_file(
        self, model: LoadedModel, path: Path, limit: float
    ) -> tuple[list[str], list[str]]:
        pairs = list(self._padded(model))
        *outputs, again = model.forward(e.inputs for p in (*pairs, pairs[0][:1]) for e in p)
        size = max(rms(np.concatenate([each.ravel() for each in outputs])), 1e-20)
        both = zip(outputs[::2], outputs[1::2], strict=True)
        moved = max(rms(padded[: len(plain)] - plain) for plain, padded in both) / size
        # The publisher's own code may let padding through, as MobileBERT's does. The padded
        # probes have held the file to that code.
        if moved > limit and "architecture" not in model.settings:
            fail("padding changes the output", detail=f"It moves by {moved:.3g} of its size.")
        if rms(again - outputs[0]) > self.PRECISION * size:
            fail("a text's output depends on the texts before it")
        reached = min(model.setup.context, _LONGEST_PROBE)
        too_long = [f"texts past {reached} tokens, which take too long"]
        return [
            f"those calls have 1 to {reached} tokens",
            "an earlier text changes no output; padding does, as in PyTorch, so send none"
            if moved > limit
            else "neither masked padding nor an earlier text changes an output",
        ], [
            "the ids that the app's own tokenizer gives",
            *too_long * (reached < model.setup.context),
        ]

    def workload(self, model: LoadedModel) -> Started:
        text = _resized(self.probes(model)[0], min(_TIMED_TOKENS, model.setup.context))
        model.call("forward", *text.inputs)
        return Started(len(text.ids))

    def signature(self, manifest: Mapping[str, Any], inputs: str, returns: str) -> dict[str, str]:
        """Rows for the table of USAGE.md."""
        longest, prompts = manifest["recipe"]["export"]["context_length"], manifest["prompt"]
        return {
            "`forward` takes": f"{inputs}: each int64 [1, T], with T from 1 to {longest}",
            "`forward` returns": returns,
            **{
                f"Prompt before the text, {code(role) if role else 'by default'}": code(text)
                for role, text in prompts["prompts"].items()
            },
            "Token ids": "Encode the text with `tokenizer.json`, which adds the special tokens and "
            "cuts a text that is too long. No padding is needed. If you do pad, put the padding "
            "after the text, with 0 in the mask",
        }


class SentenceTask(WholeTextTask):
    """Without the user's examples, it is measured on the sentences of `eval.text`."""

    USAGE = TEMPLATES / "whole_text.jinja"

    def own_examples(self, model: LoadedModel) -> list[Example]:
        return [text_example(line, text) for line, text in enumerate(sentences(model), 1)]


@dataclass(frozen=True)
class Corpus:
    """What search is measured on: a text's sentences, and queries with their documents."""

    sentences: list[str]
    pairs: list[list[str]]

    @cached_property
    def documents(self) -> list[str]:
        return list(dict.fromkeys(document for _, document in self.pairs))

    @cached_property
    def relevant(self) -> list[tuple[int, set[int]]]:
        """For each pair: its place in `documents`, and those of all that answer its query."""
        place, answers = {d: i for i, d in enumerate(self.documents)}, dict[str, set[int]]()
        for query, document in self.pairs:
            answers.setdefault(query, set()).add(place[document])
        return [(place[document], answers[query]) for query, document in self.pairs]


def _pair(line: int, record: Mapping[str, Any]) -> Example:
    for keys in _PAIR_KEYS:
        if all(isinstance(text := record.get(key), str) and text.strip() for key in keys):
            return text_example(line, *(record[key] for key in keys))
    raise refuse("this line lacks a query or a document", _PAIR_FORM)


class SearchTask(WholeTextTask):
    """Its examples are queries with their documents, and they are measured together."""

    USAGE = TEMPLATES / "whole_text.jinja"

    KEYS = (*WholeTextTask.KEYS, "export.vocabulary")

    def samples(self, model: LoadedModel, corpus: Corpus) -> list[Encoded]:
        """What `compare` needs the outputs of."""
        raise NotImplementedError

    def compare(self, corpus: Corpus, got: Any, exact: Any, similarity: str) -> dict[str, float]:
        """The outputs have a row a sample. `exact` is None without the float model."""
        raise NotImplementedError

    def read_examples(self, path: Path, match: str) -> list[Example]:
        found = read_examples(path, parse=_pair, form=_PAIR_FORM)
        if len({each.wanted for each in found}) < 2:
            message = "recall needs at least two different documents to choose between"
            raise refuse(message, _PAIR_FORM, where=path)
        return found

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        texts = self.samples(
            model, Corpus(sentences(model), [[e.question, e.wanted] for e in given])
        )
        for text, row in zip(texts, model.forward(each.inputs for each in texts), strict=True):
            yield Attempt(row, cut=text.cut)

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        corpus = Corpus(sentences(model), [[each.question, each.wanted] for each in done.examples])
        got, exact = (
            rows and np.array([r.values for r in rows]) for rows in (done.got, done.exact)
        )
        tokens = sum(len(model.encode(each).ids) for each in corpus.sentences)
        figures = self.compare(corpus, got, exact, model.settings.get("similarity", "cosine"))
        return figures | {"scored_tokens": tokens, "sentences": len(corpus.sentences)}
