"""Text classification: a text gets a probability for each label."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgemake.errors import refuse
from edgemake.evaluate.examples import Example
from edgemake.tasks.common.labels import Classified, ClassifyingTask
from edgemake.tasks.common.model import Attempt, LoadedModel, Request
from edgemake.tasks.common.tables import Record, Table, label_of, value_of
from edgemake.tasks.common.whole_text import SentenceTask, text_example
from edgemake.text import decode

_TEXT_KEYS = ("text", "sentence", "prompt", "review", "content", "input")


def _example(line: int, record: Record) -> Example:
    if not (isinstance(text := value_of(record, _TEXT_KEYS), str) and text.strip()):
        raise refuse('this row lacks a "text"', _TABLE.form)
    return text_example(line, text, label_of(record, _TABLE.form))


_TABLE = Table(_TEXT_KEYS, _example, lambda path, _: decode(path.read_bytes()).strip())


class TextClassification(ClassifyingTask, SentenceTask):
    NAME = HUB_TAG = "text-classification"
    TITLE, ARCHITECTURES = "a text classifier", ("ForSequenceClassification",)

    def run(self, model: LoadedModel, request: Request) -> Classified:
        text = model.encode(request.text)
        return self.classified(model, model.call("forward", *text.inputs)[0], text.cut)

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return _TABLE.read(path)

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        texts = [model.encode(each.question) for each in given]
        outputs = model.forward(text.inputs for text in texts)
        for example, text, logits in zip(given, texts, outputs, strict=True):
            yield self.marked(model, example, logits, text.cut)

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        returns = f"float32 [1, {len(manifest['model']['labels'])}]: a logit for each label"
        rows = self.signature(manifest, "ids, attention_mask", returns)
        return rows | self.label_rows(manifest), self.label_values(manifest)
