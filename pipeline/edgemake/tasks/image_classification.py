"""Image classification: a picture gets a probability for each label."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgemake.evaluate.examples import Example
from edgemake.tasks.common.labels import Classified, ClassifyingTask
from edgemake.tasks.common.model import Attempt, LoadedModel, Request
from edgemake.tasks.common.samples import PICTURE_KEYS, PictureTask, picture_path
from edgemake.tasks.common.tables import Record, Table, label_of
from edgemake.tasks.common.usage import TEMPLATES


def _example(line: int, record: Record) -> Example:
    path = picture_path(record, _TABLE.form)
    return Example(line, [], label_of(record, _TABLE.form), True, {}, (path,))


_TABLE = Table(PICTURE_KEYS, _example, lambda _, name: name)


class ImageClassification(PictureTask, ClassifyingTask):
    NAME = HUB_TAG = "image-classification"
    TITLE = "an image classifier"
    ARCHITECTURES = ("ForImageClassification", "ForImageClassificationWithTeacher")
    USAGE = TEMPLATES / "picture.jinja"

    def run(self, model: LoadedModel, request: Request) -> Classified:
        pixels = self.pixels(model, self.picture_in(request))
        return self.classified(model, model.call("forward", *pixels)[0])

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return _TABLE.read(path)

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        for example, inputs in zip(given, self.calls(model, given), strict=True):
            yield self.marked(model, example, model.call("forward", *inputs)[0])

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        returns = f"float32 [1, {len(manifest['model']['labels'])}]: a logit for each label"
        rows = self.picture_rows(manifest) | {"`forward` returns": returns}
        return rows | self.label_rows(manifest), self.label_values(manifest)
