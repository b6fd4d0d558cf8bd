"""The quantize stage for the data-free methods. It streams rows and imports no torch."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.formats.quantized_file import QuantizedWriter
from edgemake.graph.layout import Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.methods import METHODS, Method
from edgemake.quant.orders import open_ordered
from edgemake.quant.rounding import column_costs

__all__ = ["METHODS"]
_QUANTIZE = Stage("quantize", f"{__name__}:quantize", ("numpy",), wide=True)
_CHUNK = 1 << 20  # weights read at once


@dataclass(frozen=True)
class Rounding:
    spec: ModelSpec
    layout: Layout
    method: Method


def rounding_step(
    spec: ModelSpec, layout: Layout, method: str, weights: Input, orders: Step | None = None
) -> Step:
    disk = sum(
        math.prod(shape) * (layout[name].bits + 1 if name in layout else 32) // 8
        for name, shape in spec.shapes().items()
    )
    params = Rounding(spec, layout, METHODS[method])
    inputs = {"weights": weights} | ({"orders": orders} if orders else {})
    return Step(_QUANTIZE, params, inputs, memory=200 << 20, disk=disk)


def quantize(job: Job[Rounding]) -> dict[str, Any]:
    spec, layout = job.params.spec, job.params.layout
    weights = open_ordered(job, spec)
    method, pieces = job.params.method, list[tuple[str, list[slice], bool]]()
    for name, (count, *rest) in spec.shapes().items():
        # Rows that have moved come from all over the tensor, so it is read once.
        step = count if (name, 0) in weights.orders else max(1, _CHUNK // math.prod(rest))
        runs = [slice(i, min(i + step, count)) for i in range(0, count, step)]
        weighed = name in layout and method.weighs(name, layout[name])
        pieces += [(name, runs, True)] if weighed else [(name, [run], False) for run in runs]

    with QuantizedWriter(job.out, spec, layout) as writer:

        def convert(piece: tuple[str, list[slice], bool]) -> None:
            name, runs, weighed = piece
            costs = column_costs(weights.read(name, rows) for rows in runs) if weighed else None
            for rows in runs:
                values, form = weights.read(name, rows), layout.get(name)
                rounded = method.rounded(values, form, costs) if form else values
                writer.write(name, rounded, rows.start)

        with ThreadPoolExecutor(job.threads) as pool:
            for done, _ in enumerate(pool.map(convert, pieces), 1):
                job.progress(done, len(pieces))
    return {}
