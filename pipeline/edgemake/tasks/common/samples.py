"""The inputs of a model that takes arrays or a picture."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.evaluate.examples import Example
from edgemake.formats.arrays import TensorSpec, at_bounds, calls_of, read_arrays
from edgemake.formats.picture import PictureSettings, opened, read_picture
from edgemake.runtime.methods import Arrays
from edgemake.tasks.common.model import LoadedModel, Request, Started
from edgemake.tasks.common.tables import Record, value_of
from edgemake.tasks.common.task import Task

PICTURE_KEYS = ("image", "file_name", "filename", "file", "path", "image_path")
_SHAPES = ("shape", "least", "most")
_PROBED, _SCORED = 4, 64  # of the source's own samples


def input_specs(settings: Mapping[str, Any]) -> list[TensorSpec]:
    return [
        TensorSpec(each["name"], each["dtype"], *(tuple(each[key]) for key in _SHAPES))
        for each in settings["inputs"]
    ]


def source_samples(model: LoadedModel) -> list[Any]:
    """The first calls in the .npz file of `source.inputs`."""
    paths, specs = model.files.get("samples", {}).values(), input_specs(model.settings)
    return [c for p in paths for c in calls_of(read_arrays(p), specs, "source.inputs")][:_SCORED]


def numbered(count: int, *media: str) -> list[Example]:
    return [Example(line, [], "", True, {}, media) for line in range(1, count + 1)]


def picture_path(record: Record, form: str) -> str:
    path = value_of(record, PICTURE_KEYS)
    path = path.get("path") if isinstance(path, dict) else path  # as `datasets` writes it
    if not (path and isinstance(path, str)):
        raise refuse('this row lacks the path of its "image"', form)
    return path


class SampledTask(Task):
    """Verify and timing use the first of its `own_calls`."""

    def own_calls(self, model: LoadedModel) -> list[Any]:
        raise NotImplementedError

    def probe(self, model: LoadedModel) -> None:
        calls = self.own_calls(model)[:_PROBED]
        model.methods("forward", calls + at_bounds(calls[0], input_specs(model.settings)))

    def workload(self, model: LoadedModel) -> Started:
        model.outputs("forward", *self.own_calls(model)[0])
        return Started(0)


class PictureTask(SampledTask):
    """The file takes one picture, and normalises it itself."""

    OPTIONS, TAKES = ("images",), "image"
    BUNDLED = Path(__file__).with_name("shapes") / "shapes.jsonl"

    def pixels(self, model: LoadedModel, path: str | Path) -> Arrays:
        how = PictureSettings(**model.settings["picture"])
        return [how.pixels(read_picture(Path(path)))]

    def picture_in(self, request: Request) -> Path:
        if len(request.images) != 1:
            message = f"{self.TITLE} takes one picture, and there are {len(request.images)}"
            raise refuse(message, "give one with --image FILE")
        return request.images[0]

    def own_calls(self, model: LoadedModel) -> list[Any]:
        """Without samples, the bundled shapes: each as drawn, mirrored, and in other colours."""
        given = model.files.get("samples", {})
        if given and not any(name.lower().endswith(".npz") for name in given):
            return [self.pixels(model, path) for _, path in sorted(given.items())]
        if samples := source_samples(model):
            return samples
        assert self.BUNDLED
        drawn = [self.pixels(model, p)[0] for p in sorted(self.BUNDLED.parent.glob("*.png"))]
        others = (each for x in drawn for each in (np.flip(x, (2, 3)), np.roll(x, 1, 1), 1 - x))
        return [[np.ascontiguousarray(each)] for each in (*drawn, *others)]

    def own_examples(self, model: LoadedModel) -> list[Example]:
        return numbered(len(self.own_calls(model)))

    def calls(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Arrays]:
        if not given[0].media:
            return iter(self.own_calls(model)[: len(given)])
        return (self.pixels(model, each.media[0]) for each in given)

    def check_example(self, model: LoadedModel, example: Example) -> str | None:
        with opened(Path(example.media[0])):
            return super().check_example(model, example)

    def picture_rows(self, manifest: Mapping[str, Any]) -> dict[str, str]:
        """For the table of USAGE.md."""
        how = PictureSettings(**manifest["model"]["picture"])
        return {
            "Picture": f"Turn the picture upright, and make its transparent parts white. {how}",
            "`forward` takes": f"float32 [1, 3, {how.height}, {how.width}]: RGB values, each byte "
            "divided by 255. The model subtracts the mean and divides by the deviation itself",
        }
