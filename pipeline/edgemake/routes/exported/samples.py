"""The calibration stage: the user's inputs become the arguments of forward."""

from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.formats.arrays import calls_of, read_arrays
from edgemake.formats.picture import read_picture
from edgemake.routes.exported.params import SAMPLES, Calibrate

MOST = 256  # ranges have settled by then


def spread(items: list[Any], most: int = MOST) -> list[Any]:
    """Evenly, since samples are often sorted by their class."""
    count = min(len(items), most)
    return [items[at * len(items) // count] for at in range(count)]


def run(job: Job[Calibrate]) -> dict[str, Any]:
    files, inputs, picture = (
        sorted(job.files["inputs"].items()),
        job.params.inputs,
        job.params.picture,
    )
    (name, path), *_ = files
    if name.lower().endswith(".npz"):
        calls = spread(calls_of(read_arrays(path, name), inputs, name))
    else:
        assert picture
        calls = [[picture.pixels(read_picture(path))] for _, path in spread(files)]
    np.savez(job.out / SAMPLES, *(array for call in calls for array in call))
    return {"samples": len(calls)}
