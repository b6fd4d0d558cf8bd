"""Sources that are quantized already: their integers are kept wherever the target can hold them.

Quantizing them a second time adds a second error, so it takes `quant.requantize`. Formats that
seldom fit these kernels get a warning instead.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from edgemake.checkpoint.packed import stored_integers
from edgemake.checkpoint.packing import Packing
from edgemake.checkpoint.weights import open_weights
from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import QuantizedWriter
from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.methods import METHODS
from edgemake.quant.orders import open_both
from edgemake.quant.rounding import round_scale
from edgemake.quant.schemes import SCHEMES, plan_layout
from edgemake.quant.stage import Rounding, rounding_step
from edgemake.recipe.schema.quant import Quant, Rule

Route = Literal["float", "pass", "requantize"]

_PASS = Stage("quantize", f"{__name__}:pass_through", ("numpy",), light=True)
_COST = Stage("requantize-cost", f"{__name__}:measure_cost", ("numpy",), light=True)
_CHUNK = 1 << 20  # weights read at once
_LARGEST_GROUP = 128  # that every grouped target takes
_SCALE_ERROR = {"bf16": "0.4%", "fp16": "0.05%"}
_STORED_AS = {"bf16": "BF16", "fp16": "F16"}
_FOR_OTHER_KERNELS = ("compressed-tensors", "MLX")


def _obstacle(packing: Packing, form: Format) -> str | None:
    """Why `form` cannot hold the checkpoint's integers."""
    if packing.values != "integers":
        return "it holds floats" if packing.values == "fp8" else "its groups have float offsets"
    if packing.bits > form.bits:
        return f"the target has {form.bits} bits"
    if packing.bits == 8 and packing.method in ("GPTQ", "AWQ"):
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
    if packing.bits == form.bits and packing.negative_scales and _needs_positive_scales(form):
        return "it has negative scales, which XNNPACK refuses"
    return None


def _needs_positive_scales(form: Format) -> bool:
    """Of the symmetric 4-bit formats, XNNPACK's are those without fp16 scales. A group of 8 bits
    can always change its sign, as its integers stop at -127."""
    return form.bits == 4 and form.scale_dtype != "fp16"


def adopt_formats(
    spec: ModelSpec, quant: Quant, packing: Packing | None, stated: Callable[[str], bool]
) -> Quant:
    """Take the checkpoint's formats where that lets it pass through, and none was `stated`."""
    if packing is None:
        return quant
    if not stated("quant.group_size"):
        quant = _adopt_group(quant, packing)
    scheme = SCHEMES[quant.scheme]
    if not packing.matrices or scheme.group_multiple != 32 or scheme.affine or quant.budget_mb:
        return quant
    rules = []  # for the matrices that differ from the others, as the tables often do
    for name, form in plan_layout(spec, quant)[0].items():
        own, table = packing.of(name), name in ("embedding", "classifier")
        chosen = stated(f"quant.{name}") if table else own == packing
        if packing.covers(name) and not chosen and _obstacle(own, form):
            size = own.group_size and math.gcd(own.group_size, _LARGEST_GROUP)
            wanted = Format(4, size or 32) if own.bits <= 4 else Format(8)
            has_kernel = wanted.bits == 8 or scheme.grouped or name == "embedding"
            if has_kernel and not (size and size % 32) and not _obstacle(own, wanted):
                rules.append(Rule(name, wanted.bits, wanted.group_size))
    return replace(quant, rules=(*rules, *quant.rules))


def _adopt_group(quant: Quant, packing: Packing) -> Quant:
    scheme = SCHEMES[quant.scheme]
    if not (packing.group_size and scheme.bits in scheme.grouped):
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
    forms = {
        name: (packing.of(name), form) for name, form in layout.items() if packing.covers(name)
    }
    subject = f"the checkpoint is {packing}"
    if not forms:
        return "float", [Problem(f"{subject}; its weights are expanded to float", severity="note")]
    obstacles = [
        why if own == packing else f"{name} is {own}, and {why}"
        for name, (own, form) in sorted(forms.items(), key=lambda item: item[1][0] != packing)
        if (why := _obstacle(own, form))
    ]
    if adapter:
        obstacles.append("merging source.adapter changes its weights")
    if quant.budget_mb is not None:
        obstacles.append("quant.budget_mb chooses each layer's format")
    if SCHEMES[quant.scheme].activations == "static int16":
        obstacles.append("the target chooses its own scales")
    if not obstacles:
        detail = "quant.method applies only to its float matrices."
        return "pass", [Problem(f"{subject}; {_kept(forms)}", detail=detail, severity="note")]
    message = f"{subject}, which cannot pass through to {quant.scheme}: {obstacles[0]}"
    if not quant.requantize and packing.method not in _FOR_OTHER_KERNELS:
        fix = "build from the float checkpoint, or accept a second rounding: quant.requantize=true"
        return "requantize", [Problem(message, fix, key="quant.requantize")]
    cost = "requantize_error, and with eval=quick as kl" if compares_weights(quant) else "kl"
    detail = f"It is quantized again. metrics.json has the added error as {cost}."
    return "requantize", [
        Problem(message, detail=detail, key="quant.requantize", severity="warning")
    ]


def _kept(forms: Mapping[str, tuple[Packing, Format]]) -> str:
    changes = [
        f"its scales are rounded to {dtype}, by at most {_SCALE_ERROR[dtype]}"
        for own, form in forms.values()
        if (dtype := form.scale_dtype) in _SCALE_ERROR and own.scale_dtype != _STORED_AS[dtype]
    ]
    changes = sorted(changes)[:1]  # the coarsest
    if any(own.bits == 8 and own.scale_dtype and n != "embedding" for n, (own, _) in forms.items()):
        changes.append("-128 becomes -127, where the kernels stop")
    if not changes:
        return "every quantized weight keeps its exact value"
    return f"its integers pass through, and {', and '.join(changes)}"


def compares_weights(quant: Quant) -> bool:
    """Whether `cost_step` applies. The guided method transforms the matrices, so only KL does."""
    return quant.method != "guided"


def pass_step(spec: ModelSpec, layout: Layout, quant: Quant, weights: Input) -> Step:
    """Matrices that the checkpoint holds as floats are rounded, with no calibration."""
    method = quant.method if quant.method in METHODS else "mse"
    return replace(rounding_step(spec, layout, method, weights), stage=_PASS, label="pass-through")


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
            rounded = job.params.method.rounded(weights.read(name, rows), layout[name])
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
    q = source.q.reshape(rows, -1, size) - zero.astype(np.int16)[..., None]
    if not -(1 << form.bits - 1) <= q.min() <= q.max() <= form.limits[1]:
        raise _contradiction(name, "zero points")
    if name != "embedding":  # a lookup holds -128 too
        q = q.clip(*form.limits)
    mirrored = (scale < 0) & (-q.min(-1) <= form.limits[1])
    q, negative = np.where(mirrored[..., None], -q, q), (scale < 0) & ~mirrored
    if negative.any() and name != "embedding" and _needs_positive_scales(form):
        message = f"{name} has negative scales in some of its groups, which XNNPACK refuses"
        raise refuse(message, "build from the float checkpoint that it was made from")
    scale = round_scale(np.abs(scale), form.scale_dtype)
    return Quantized(q.astype(np.int8).reshape(rows, columns), np.where(negative, -scale, scale))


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


def cost_step(
    spec: ModelSpec, layout: Layout, packing: Packing, weights: Input, tensors: Input
) -> Step:
    """Gives requantize_error: the RMS change of the weights quantized twice, over their RMS."""
    names = tuple(name for name in layout if packing.covers(name))
    inputs = {"weights": weights, "tensors": tensors}
    return Step(_COST, Cost(spec, names), inputs, memory=200 << 20)


def measure_cost(job: Job[Cost]) -> dict[str, Any]:
    spec = job.params.spec
    before, after = open_both(job.files, spec)
    change = size = 0.0
    for name, rows in _pieces(spec):
        if name in job.params.names:
            original = before.read(name, rows)
            change += float(np.square(after.read(name, rows) - original).sum(dtype=np.float64))
            size += float(np.square(original).sum(dtype=np.float64))
    return {"requantize_error": round(math.sqrt(change / (size or 1)), 6)}
