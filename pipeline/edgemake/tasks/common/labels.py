"""What the tasks share whose model chooses among labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from edgemake.errors import Problem, refuse
from edgemake.evaluate.examples import Example
from edgemake.evaluate.metrics import ACCURACY, AGREEMENT, SCORE_SHIFT, Metric
from edgemake.evaluate.own_task import EvalInputs
from edgemake.formats.faults import some
from edgemake.formats.manifest import dump
from edgemake.graph.spec import Floats
from edgemake.recipe.schema.evaluation import Eval
from edgemake.results import Result
from edgemake.routes.protocol import Checked
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common.figures import figure, share_right
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel
from edgemake.tasks.common.task import Task
from edgemake.tasks.common.usage import code

_SHOWN = 5


@dataclass(frozen=True)
class Classified(Result):
    """A classifier's answer.

    `scores` has each label's probability, with the likeliest first, and `label` is the likeliest.
    """

    label: str
    scores: Mapping[str, float]
    cut: bool
    runner: str

    def lines(self) -> Iterator[str]:
        return (f"{score:.4f}  {label}" for label, score in list(self.scores.items())[:_SHOWN])


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


@lru_cache(maxsize=4)
def _spellings(labels: tuple[str, ...]) -> list[dict[str, set[str]]]:
    """From the strictest to the loosest: names, names in any case, synonyms, and ids."""
    has_numbers = any(label.strip().isdigit() for label in labels)
    tables: list[dict[str, set[str]]] = [{}, {}, {}, {}]
    for at, label in enumerate(labels):
        synonyms, ids = map(_plain, label.split(",")), [] if has_numbers else [str(at)]
        for table, names in zip(tables, ([label], [_plain(label)], synonyms, ids), strict=True):
            for name in names:
                table.setdefault(name, set()).add(label)
    return tables


def find_label(labels: Sequence[str], given: object) -> str:
    """The model's label that an example means, by its name or by its id."""
    text = re.sub(r"^(\d+)\.0+$", r"\1", str(given))
    for table, name in zip(_spellings(tuple(labels)), (text, *[_plain(text)] * 3), strict=True):
        if len(found := sorted(table.get(name, ()))) == 1:
            return found[0]
        if found:
            raise refuse(
                f"the label {text!r} could be {some([*map(repr, found)])}",
                "write the label's full name",
            )
    fix = f"use one of {some(labels, 12)}"
    if all(re.fullmatch(r"LABEL_\d+", label) for label in labels):
        fix = f"name the model's {len(labels)} labels in params.labels, in the order of their ids"
    raise refuse(f"the model has no label {text!r}", fix)


def is_multi_label(settings: Mapping[str, Any]) -> bool:
    """Whether each label has a probability of its own, as transformers' pipelines decide it."""
    stated = settings.get("problem_type") == "multi_label_classification"
    return bool(stated or len(settings["labels"]) == 1)


def softmax(logits: Floats) -> Any:
    powers = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _probabilities(model: LoadedModel, logits: Floats) -> Any:
    if logits.shape != (len(model.settings["labels"]),):
        message = f"the model returns {list(logits.shape)}, not a logit for each of its labels"
        raise refuse(message, "correct its labels, or set task=tensors")
    if is_multi_label(model.settings):
        return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return softmax(logits)


class LabellingTask(Task):
    """Its second metric needs the user's examples, and a sweep chooses by it if it has them."""

    LABELLED, RETURNS = True, ("logits",)

    def best(self, settings: Eval) -> Metric:
        return self.METRICS[bool(settings.examples)]

    def check(self, checked: Checked) -> tuple[EvalInputs, list[Problem]]:
        wanted, problems = super().check(checked)
        if checked.settings.get("problem_type") == "regression":
            message = "this is a regression model, so it predicts numbers and not labels"
            problems.append(Problem(message, "set task=tensors, with source.inputs", key="task"))
        return wanted, problems

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        shifts = [np.abs(got.values - exact.values).max() for got, exact in done.pairs]
        agreement = figure(AGREEMENT, [got.text == exact.text for got, exact in done.pairs])
        return agreement | figure(SCORE_SHIFT, shifts)

    def app_files(self, checked: Checked) -> dict[str, str]:
        return {"labels.json": dump(list(checked.settings["labels"]))}

    def summary(self, checked: Checked) -> str:
        labels = checked.settings["labels"]
        return f"{self.TITLE}, with the labels {some(labels)}"

    def label_rows(self, manifest: Mapping[str, Any]) -> dict[str, str]:
        """For the table of USAGE.md."""
        labels, is_multi = manifest["model"]["labels"], is_multi_label(manifest["model"])
        listed = f"{code(labels)}, also " if len(labels) <= 20 else ""
        return {
            "Labels, in the order of the logits": f"{listed}in `labels.json`",
            "Probabilities": "sigmoid of each logit" if is_multi else "softmax of the logits",
        }


class ClassifyingTask(LabellingTask):
    """One input gets a probability for each label."""

    METRICS = (AGREEMENT, ACCURACY, SCORE_SHIFT)
    SLACK = 2.5  # a probe gives few numbers, so chance has more room

    def classified(self, model: LoadedModel, logits: Floats, cut: bool = False) -> Classified:
        """Classes of one name, such as ImageNet's two cranes, are one label."""
        scores, labels = _probabilities(model, logits), model.settings["labels"]
        by_label: dict[str, float] = {}
        for at in np.argsort(-scores, kind="stable"):
            by_label[labels[at]] = by_label.get(labels[at], 0) + float(scores[at])
        return Classified(next(iter(by_label)), by_label, cut, RUNNER)

    def check_example(self, model: LoadedModel, example: Example) -> str | None:
        names = example.wanted.split("|") if is_multi_label(model.settings) else [example.wanted]
        return "|".join(sorted({find_label(model.settings["labels"], n) for n in names if n}))

    def marked(
        self, model: LoadedModel, example: Example, logits: Floats, cut: bool = False
    ) -> Attempt:
        scores, labels = _probabilities(model, logits), model.settings["labels"]
        chosen = (
            np.flatnonzero(scores > 0.5) if is_multi_label(model.settings) else [scores.argmax()]
        )
        text = "|".join(sorted({labels[at] for at in chosen}))
        return Attempt(scores, text, text == example.wanted, cut)

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        return share_right(ACCURACY, done) | super().measure(model, done)

    def label_values(self, manifest: Mapping[str, Any]) -> dict[str, Any]:
        """For the examples of USAGE.md."""
        return {"gives": "labels", "sigmoid": is_multi_label(manifest["model"])}
