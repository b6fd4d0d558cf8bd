"""The quantize stage for the data-free methods. It streams rows and imports no torch."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.task import Input, Job, Stage, Task
from edgemake.formats.quantized_file import QuantizedWriter
from edgemake.graph.layout import Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.rounding import round_rows

METHODS = ("rtn", "mse")
_QUANTIZE = Stage("quantize", f"{__name__}:quantize", ("numpy",), wide=True)
_CHUNK = 1 << 20  # weights read at once


@dataclass(frozen=True)
class Rounding:
    spec: ModelSpec
    layout: Layout
    method: str


def rounding_task(spec: ModelSpec, layout: Layout, method: str, weights: Input) -> Task:
    disk = sum(
        math.prod(shape) * (layout[name].bits + 1 if name in layout else 32) // 8
        for name, shape in spec.shapes().items()
    )
    params = Rounding(spec, layout, method)
    return Task(_QUANTIZE, params, {"weights": weights}, memory=200 << 20, disk=disk)


def quantize(job: Job[Rounding]) -> dict[str, Any]:
    spec, layout = job.params.spec, job.params.layout
    weights = open_weights(job.files["weights"], spec)
    pieces = []
    for name, (rows, *rest) in spec.shapes().items():
        step = max(1, _CHUNK // math.prod(rest))
        pieces += [(name, slice(i, min(i + step, rows))) for i in range(0, rows, step)]

    with QuantizedWriter(job.out, spec, layout) as writer:

        def convert(piece: tuple[str, slice]) -> None:
            name, rows = piece
            values = weights.read(name, rows)
            if name in layout:
                writer.write(name, round_rows(values, layout[name], job.params.method), rows.start)
            else:
                writer.write(name, values, rows.start)

        with ThreadPoolExecutor(job.threads) as pool:
            for done, _ in enumerate(pool.map(convert, pieces), 1):
                job.progress(done, len(pieces))
    return {}
