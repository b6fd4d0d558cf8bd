"""A task: object detection, for transformers' DETR and the models that have its outputs.

An example is {"image": "1.jpg", "objects": [{"label": "cat", "box": [0.1, 0.2, 0.5, 0.9]}]}.
A box is its left, top, right and bottom edge, as shares of the picture's width and height.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.extend import (
    Attempt,
    Attempts,
    Example,
    InputError,
    LoadedModel,
    Metric,
    PictureTask,
    Problem,
    Request,
    Result,
    figure,
    read_examples,
)

AGREEMENT = Metric("box_agreement", "Boxes kept", 3, more_is_better=True, is_share=True)
F1 = Metric("box_f1", "Box F1", 3, more_is_better=True, is_share=True, needs_examples=True)
_LEAST_SCORE, _LEAST_OVERLAP = 0.5, 0.5
_FORM = 'write one JSON object a line, with an "image" and "objects", each a "label" and a "box"'

Objects = list[dict[str, Any]]


@dataclass(frozen=True)
class Detected(Result):
    """Each object has a `label`, a `score` and a `box`. The likeliest is first."""

    objects: Objects

    def lines(self) -> Iterator[str]:
        for each in self.objects:
            yield f"{each['score']:.3f}  {each['label']}  {np.round(each['box'], 3).tolist()}"


def _detect(model: LoadedModel, pixels: Sequence[Any]) -> Objects:
    (logits,), (boxes,) = model.outputs("forward", *pixels)
    labels, powers = model.settings["labels"], np.exp(logits - logits.max(1, keepdims=True))
    if logits.shape[1] != len(labels) + 1:
        message = "this detector has no class for the background, as DETR has"
        raise InputError(Problem(message, "use a model with DETR's outputs"))
    scores = (powers / powers.sum(1, keepdims=True))[:, :-1]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    found = [
        {"label": labels[row.argmax()], "score": float(row.max()), "box": box.tolist()}
        for row, box in zip(scores, corners, strict=True)
        if row.max() > _LEAST_SCORE
    ]
    return sorted(found, key=lambda each: -each["score"])


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """Intersection over union."""
    shared = np.prod((np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0))
    areas = sum((right - left) * (bottom - top) for left, top, right, bottom in (one, other))
    return float(shared / max(areas - shared, 1e-12))


def _f1(found: Objects, wanted: Objects) -> float:
    """Each object, from the likeliest on, takes the wanted box that it overlaps most."""
    left = list(wanted)
    for each in found:
        overlaps = [_overlap(each["box"], w["box"]) * (w["label"] == each["label"]) for w in left]
        if max(overlaps, default=0) >= _LEAST_OVERLAP:
            del left[int(np.argmax(overlaps))]
    return 2 * (len(wanted) - len(left)) / (len(found) + len(wanted)) if found or wanted else 1.0


def _is_object(value: Any) -> bool:
    match value:
        case {"label": str(), "box": [_, _, _, _] as box}:
            return all(isinstance(edge, int | float) and -1 <= edge <= 2 for edge in box)
    return False


def _parse(line: int, record: Mapping[str, Any]) -> Example:
    match record:
        case {"image": str(image), "objects": list(objects)} if all(map(_is_object, objects)):
            return Example(line, [], json.dumps(objects), True, {}, (image,))
    raise InputError(Problem("this line is not a picture with boxes from 0 to 1", _FORM))


class ObjectDetection(PictureTask):
    NAME = HUB_TAG = "object-detection"
    TITLE, METRICS, LABELLED = "an object detector", (AGREEMENT, F1), True
    ARCHITECTURES, RETURNS = ("ForObjectDetection",), ("logits", "pred_boxes")

    def run(self, model: LoadedModel, request: Request) -> Detected:
        return Detected(_detect(model, self.pixels(model, self.picture_in(request))))

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, parse=_parse, form=_FORM)

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        for example, pixels in zip(given, self.calls(model, given), strict=True):
            found = _detect(model, pixels)
            is_right = _f1(found, json.loads(example.wanted or "[]")) == 1
            yield Attempt(text=json.dumps(found), right=is_right)

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        kept = [_f1(json.loads(got.text), json.loads(exact.text)) for got, exact in done.pairs]
        marked = zip(done.got, done.examples, strict=True) if done.are_users else ()
        right = [_f1(json.loads(got.text), json.loads(each.wanted)) for got, each in marked]
        return figure(AGREEMENT, kept) | figure(F1, right)

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        logits, boxes = manifest["runtime"]["outputs"]
        returns = f"{logits}: logits, the last for no object; {boxes}: centre x, y, width, height"
        return self.picture_rows(manifest) | {"`forward` returns": returns}, {}
