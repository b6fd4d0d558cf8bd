"""Sources that are quantized already: their integers are kept wherever the target can hold them.

Quantizing them a second time adds a second error, so it takes `quant.requantize`.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from edgemake.checkpoint.packed import stored_integers
from edgemake.checkpoint.packing import Packing
from edgemake.checkpoint.weights import open_tensors, open_weights
from edgemake.engine.task import Input, Job, Stage, Task
from edgemake.errors import InputError, Problem
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import QuantizedWriter
from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.rounding import round_rows, round_scale
from edgemake.quant.schemes import SCHEMES
from edgemake.quant.stage import Rounding, rounding_task
from edgemake.recipe.schema.quant import Quant

Route = Literal["float", "pass", "requantize"]

_PASS = Stage("quantize", f"{__name__}:pass_through", ("numpy",), light=True)
_COST = Stage("requantize-cost", f"{__name__}:measure_cost", ("numpy",), light=True)
_CHUNK = 1 << 20  # weights read at once
_LARGEST_GROUP = 128  # that every grouped target takes
_SCALE_ERROR = {"bf16": "0.4%", "fp16": "0.05%"}


def _obstacle(packing: Packing, form: Format) -> str | None:
    """Why `form` cannot hold the checkpoint's integers."""
    if packing.bits > form.bits:
        return f"the target has {form.bits} bits"
    if packing.bits == 8 and packing.method != "llama2.c":
        return "the target's integers stop at -127"
    if packing.group_size and not form.group_size:
        return "the target has one scale a row"
    if packing.group_size and form.group_size and packing.group_size % form.group_size:
        return f"the target's groups of {form.group_size} do not divide its own"
    if form.affine:
        return None
    if packing.activation_order:
        return "it has activation order, and the target's groups are consecutive columns"
    if packing.bits == form.bits and not packing.symmetric:
        return "it has zero points, and the target is symmetric"
    return None


def adopt_group(quant: Quant, packing: Packing | None, stated: bool) -> Quant:
    """Take the checkpoint's group size if that lets it pass through, unless one was `stated`."""
    scheme = SCHEMES[quant.scheme]
    if stated or not (packing and packing.group_size and scheme.bits in scheme.grouped):
        return quant
    assert scheme.bits is not None
    size = packing.group_size
    size = math.gcd(size, _LARGEST_GROUP) if size > _LARGEST_GROUP or scheme.affine else size
    if size % scheme.group_multiple or _obstacle(
        packing, Format(scheme.bits, size, affine=scheme.affine)
    ):
        return quant
    return replace(quant, group_size=size)


def choose_route(
    spec: ModelSpec, layout: Layout, quant: Quant, packing: Packing | None, *, adapter: bool
) -> tuple[Route, list[Problem]]:
    """The route is "float" when nothing is quantized a second time, so the usual stages apply."""
    if packing is None:
        return "float", []
    forms = list(dict.fromkeys(form for name, form in layout.items() if packing.covers(name)))
    subject = f"the checkpoint is {packing}"
    if not forms:
        return "float", [Problem(f"{subject}; its weights are expanded to float", severity="note")]
    obstacles = [_obstacle(packing, form) for form in forms]
    if adapter:
        obstacles.append("merging source.adapter changes its weights")
    if quant.budget_mb is not None:
        obstacles.append("quant.budget_mb chooses each layer's format")
    if SCHEMES[quant.scheme].activations == "static int16":
        obstacles.append("the target chooses its own scales")
    obstacle = next(filter(None, obstacles), None)
    if obstacle is None:
        dtypes = [form.scale_dtype for form in forms if form.scale_dtype in _SCALE_ERROR]
        kept = "every quantized weight keeps its exact value"
        if dtypes:
            rounded = f"its scales are rounded to {dtypes[0]}, by at most {_SCALE_ERROR[dtypes[0]]}"
            kept = f"its integers pass through, and {rounded}"
        detail = "quant.method applies only to its float matrices."
        return "pass", [Problem(f"{subject}; {kept}", detail=detail, severity="note")]
    message = f"{subject}, which cannot pass through to {quant.scheme}: {obstacle}"
    if not quant.requantize:
        fix = "build from the float checkpoint, or accept a second rounding: quant.requantize=true"
        return "requantize", [Problem(message, fix, key="quant.requantize")]
    cost = "requantize_error, and with eval=quick as kl" if compares_weights(quant) else "kl"
    detail = f"It is quantized again. metrics.json has the added error as {cost}."
    return "requantize", [
        Problem(message, detail=detail, key="quant.requantize", severity="warning")
    ]


def compares_weights(quant: Quant) -> bool:
    """Whether `cost_task` applies. The guided method transforms the matrices, so only KL does."""
    return quant.method != "guided"


def pass_task(spec: ModelSpec, layout: Layout, quant: Quant, weights: Input) -> Task:
    """Matrices that the checkpoint holds as floats are rounded, with no calibration."""
    method = "rtn" if quant.method == "rtn" else "mse"
    return replace(rounding_task(spec, layout, method, weights), stage=_PASS, label="pass-through")


def _pieces(spec: ModelSpec) -> Iterator[tuple[str, slice]]:
    for name, (rows, *rest) in spec.shapes().items():
        step = max(1, _CHUNK // math.prod(rest))
        yield from ((name, slice(i, min(i + step, rows))) for i in range(0, rows, step))


def pass_through(job: Job[Rounding]) -> dict[str, Any]:
    spec, layout = job.params.spec, job.params.layout
    weights, pieces = open_weights(job.files["weights"], spec), list(_pieces(spec))
    with QuantizedWriter(job.out, spec, layout) as writer:

        def convert(piece: tuple[str, slice]) -> None:
            name, rows = piece
            if name not in layout:
                return writer.write(name, weights.read(name, rows), rows.start)
            if source := stored_integers(weights.tensors[name], rows.start, rows.stop):
                return writer.write(name, _reformat(name, source, layout[name]), rows.start)
            rounded = round_rows(weights.read(name, rows), layout[name], job.params.method)
            return writer.write(name, rounded, rows.start)

        with ThreadPoolExecutor(job.threads) as pool:
            for done, _ in enumerate(pool.map(convert, pieces), 1):
                job.progress(done, len(pieces))
    return {}


def _reformat(name: str, source: Quantized, form: Format) -> Quantized:
    """The same weights in `form`, whose groups are the source's or equal parts of them."""
    rows, columns = source.q.shape
    size, in_order = form.group_size or columns, np.arange(columns)
    old = in_order * source.scale.shape[1] // columns if source.group is None else source.group
    order = np.argsort(old, kind="stable") if form.affine else in_order
    members = old[order].reshape(-1, size)
    if (members != members[:, :1]).any():
        raise _contradiction(name, "groups of unequal size" if form.affine else "activation order")
    scale = source.scale[:, members[:, 0]]
    zero = np.zeros(scale.shape, np.uint8) if source.zero is None else source.zero[:, members[:, 0]]
    if form.affine:
        return Quantized(source.q, scale, zero, (np.argsort(order) // size).astype(np.int32))
    q = source.q.reshape(rows, -1, size) - zero.astype(np.int8)[..., None]
    low, high = form.limits
    if not low <= q.min() <= q.max() <= high:
        raise _contradiction(name, "zero points")
    if form.scale_dtype != "fp32":
        scale = np.copysign(round_scale(np.abs(scale), form.scale_dtype), scale)
    return Quantized(q.reshape(rows, columns), scale)


def _contradiction(name: str, has: str) -> InputError:
    return InputError(
        Problem(
            f"{name} has {has}, which the checkpoint's quantization settings do not say",
            "correct sym, desc_act and group_size in those settings",
            key="source.uri",
        )
    )


@dataclass(frozen=True)
class Cost:
    spec: ModelSpec
    names: tuple[str, ...]


def cost_task(
    spec: ModelSpec, layout: Layout, packing: Packing, weights: Input, tensors: Input
) -> Task:
    """Gives requantize_error: the RMS change of the weights quantized twice, over their RMS."""
    names = tuple(name for name in layout if packing.covers(name))
    inputs = {"weights": weights, "tensors": tensors}
    return Task(_COST, Cost(spec, names), inputs, memory=200 << 20)


def measure_cost(job: Job[Cost]) -> dict[str, Any]:
    spec = job.params.spec
    before, after = (
        open_weights(job.files["weights"], spec),
        open_tensors(job.files["tensors"], spec),
    )
    change = size = 0.0
    for name, rows in _pieces(spec):
        if name in job.params.names:
            original = before.read(name, rows)
            change += float(np.square(after.read(name, rows) - original).sum(dtype=np.float64))
            size += float(np.square(original).sum(dtype=np.float64))
    return {"requantize_error": round(math.sqrt(change / (size or 1)), 6)}
