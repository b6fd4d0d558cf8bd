"""Image embedding: a picture becomes one vector."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.evaluate.examples import Example
from edgemake.evaluate.metrics import COSINE, NEIGHBOURS
from edgemake.results import Result
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common.figures import kept_close
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request
from edgemake.tasks.common.samples import PICTURE_KEYS, PictureTask, picture_path
from edgemake.tasks.common.tables import Record, Table
from edgemake.tasks.common.usage import TEMPLATES


@dataclass(frozen=True)
class ImageEmbedded(Result):
    """A picture's vector."""

    embedding: tuple[float, ...]
    runner: str

    def lines(self) -> Iterator[str]:
        yield " ".join(f"{value:.6g}" for value in self.embedding)


def _example(line: int, record: Record) -> Example:
    return Example(line, [], "", True, {}, (picture_path(record, _TABLE.form),))


_TABLE = Table(PICTURE_KEYS, _example, lambda _, name: name, labelled=False)


class ImageEmbedding(PictureTask):
    NAME, HUB_TAG = "image-embedding", "image-feature-extraction"
    TITLE, METRICS = "an image embedding model", (COSINE, NEIGHBOURS)
    ARCHITECTURES, RETURNS = ("Model", "ModelWithProjection"), ("pooler_output",)
    USAGE = TEMPLATES / "picture.jinja"

    def run(self, model: LoadedModel, request: Request) -> ImageEmbedded:
        pixels = self.pixels(model, self.picture_in(request))
        return ImageEmbedded(tuple(model.call("forward", *pixels).ravel().tolist()), RUNNER)

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return _TABLE.read(path)

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        return (Attempt(model.call("forward", *each).ravel()) for each in self.calls(model, given))

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        if not done.exact:
            return {}
        got, exact = (np.array([each.values for each in some]) for some in (done.got, done.exact))
        return kept_close(got, exact)

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        returns = f"{manifest['runtime']['outputs'][0]}: the embedding; compare by cosine"
        return self.picture_rows(manifest) | {"`forward` returns": returns}, {"gives": "embedding"}
