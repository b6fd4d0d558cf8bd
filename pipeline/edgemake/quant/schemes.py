"""The schemes, and how a recipe's `quant` section becomes a format for each matrix."""

import fnmatch
import math
from dataclasses import dataclass, replace
from typing import Literal

from edgemake.errors import Problem
from edgemake.graph.channels import stream_readers
from edgemake.graph.layout import Format, Int8Inputs, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.recipe.schema.quant import Quant


@dataclass(frozen=True)
class Scheme:
    bits: Literal[4, 8] | None  # of the blocks' weights
    activations: Literal["float", "dynamic int8", "static int8", "static int16"] = "float"
    grouped: tuple[int, ...] = (4,)  # the widths whose kernels have groups
    group_multiple: int = 32
    group_scale: Literal["fp32", "fp16", "bf16"] = "bf16"
    affine: bool = False
    tables: tuple[str, ...] = ("classifier",)  # quantized as the blocks unless stated


SCHEMES = {
    "none": Scheme(None),
    "8da8w": Scheme(8, "dynamic int8"),
    "8da4w": Scheme(4, "dynamic int8"),
    "qc4w": Scheme(4, "dynamic int8", grouped=()),
    "8a8w": Scheme(8, "static int8"),
    "8w": Scheme(8, group_scale="fp16"),
    "4w": Scheme(4, group_scale="fp16"),
    "16a8w": Scheme(8, "static int16", group_multiple=16, group_scale="fp32"),
    "16a4w": Scheme(4, "static int16", group_multiple=16, group_scale="fp32"),
    "q8_0": Scheme(8, "float", (8,), 1, "fp32", tables=("embedding", "classifier")),
    "gptq4": Scheme(4, group_scale="fp32", affine=True, tables=()),
}
OUTLIER_STEP = 32  # outlier columns come in multiples of the kernels' blocks
_DEFAULT_GROUP = 32  # for a 4-bit matrix in a scheme that states no group size


def int8_inputs(scheme: str, layout: Layout) -> Int8Inputs:
    rounds = SCHEMES[scheme].activations == "dynamic int8"
    return tuple((name, form.outliers) for name, form in layout.items() if rounds)


@dataclass(frozen=True)
class _Choice:
    """A matrix's width and group size, with the recipe keys that chose them."""

    bits: int | None
    group_size: int | None
    bits_key: str = "quant.scheme"
    group_key: str = "quant.group_size"


def _restate(old: _Choice, bits: int | None, group: int | None, key: str) -> _Choice:
    """Apply a section that may state either value."""
    return _Choice(
        bits or old.bits,
        group or old.group_size,
        f"{key}.bits" if bits else old.bits_key,
        f"{key}.group_size" if group else old.group_key,
    )


def _names(spec: ModelSpec) -> str:
    outer = (name for name in spec.shapes("table", "matrix") if not name.startswith("layers."))
    inner = dict.fromkeys(matrix.name for block in spec.blocks for matrix in block.graph.matrices)
    return (
        f"The matrices are {', '.join(outer)} and layers.N.{', '.join(inner)}, "
        f"with N from 0 to {spec.n_layers - 1}."
    )


def _choices(spec: ModelSpec, quant: Quant, problems: list[Problem]) -> dict[str, _Choice]:
    scheme = SCHEMES[quant.scheme]
    blocks = _Choice(scheme.bits, quant.group_size)
    plain = _Choice(None, quant.group_size)
    choices = {
        n: plain if spec.weights[n].sensitive else blocks for n in spec.shapes("table", "matrix")
    }
    for name, table in (("embedding", quant.embedding), ("classifier", quant.classifier)):
        start = blocks if name in scheme.tables else _Choice(None, quant.group_size)
        choices[name] = _restate(start, table.bits, table.group_size, f"quant.{name}")
    choices |= dict.fromkeys(spec.shapes("table"), choices["embedding"])
    choices = {name: choice for name, choice in choices.items() if name in spec.weights}
    for index, rule in enumerate(quant.rules):
        key = f"quant.rules.{index}"
        matched = fnmatch.filter(choices, rule.match)
        if not matched:
            problems.append(
                Problem(
                    f"{key}.match is {rule.match!r}, which matches no matrix",
                    key=f"{key}.match",
                    detail=_names(spec),
                    fix="write a glob such as layers.*.down, or remove the rule",
                )
            )
        if not (rule.bits or rule.group_size):
            problems.append(Problem(f"{key} changes nothing", "state bits or group_size", key=key))
        for name in matched:
            choices[name] = _restate(choices[name], rule.bits, rule.group_size, key)
    return choices


def pinned(spec: ModelSpec, quant: Quant) -> set[str]:
    """The matrices whose width the recipe states, by a rule or in a table's own section."""
    return {n for n, c in _choices(spec, quant, []).items() if c.bits_key != "quant.scheme"}


def _misfit(key: str, size: int, widths: set[int], multiple: int) -> Problem:
    common = math.gcd(*widths)
    fitting = [str(g) for g in range(multiple, common + 1, multiple) if common % g == 0]
    return Problem(
        f"{key} is {size}, which does not fit rows of {' and '.join(map(str, sorted(widths)))}",
        key=key,
        detail="A group must divide the row"
        + (f" and be a multiple of {multiple}." if multiple > 1 else "."),
        fix=f"use one of {', '.join(fitting)}" if fitting else "use 8 bits, which need no groups",
    )


def _idle(key: str, why: str) -> Problem:
    return Problem(f"{key} has no effect: {why}", f"remove {key}, or set it to null", key=key)


def with_outliers(spec: ModelSpec, layout: Layout, name: str, count: int) -> dict[str, Format]:
    """The formats that change with that matrix's count. A table that is stored once stays so."""
    form = replace(layout[name], outliers=count)
    shared = name == "classifier" and spec.tied and layout.get("embedding") == layout[name]
    return {name: form} | ({"embedding": form} if shared and form.bits == 8 else {})


def _split_stream(spec: ModelSpec, quant: Quant, layout: dict[str, Format]) -> list[Problem]:
    """Gives `quant.outlier_columns` to the quantized matrices that read the residual stream."""
    key, count = "quant.outlier_columns", quant.outlier_columns
    if not count:
        return []
    if SCHEMES[quant.scheme].activations != "dynamic int8":
        return [_idle(key, f"quant={quant.scheme} does not round activations as they come")]
    if not (readers := [name for name in stream_readers(spec) if name in layout]):
        return [_idle(key, "no quantized matrix reads channels that can be put in another order")]
    step = math.lcm(OUTLIER_STEP, *(layout[name].group_size or 1 for name in readers))
    width = spec.weights[readers[0]].shape[1]
    if count % step or count >= width:
        message = f"{key} is {count}, which does not fit rows of {width}"
        return [Problem(message, f"use a multiple of {step} that is less than {width}", key=key)]
    for name in readers:
        layout |= with_outliers(spec, layout, name, count)
    return []


def plan_layout(spec: ModelSpec, quant: Quant) -> tuple[Layout, list[Problem]]:
    """The format of every quantized matrix, and all that is wrong with the section."""
    scheme, shapes = SCHEMES[quant.scheme], spec.shapes()
    problems: list[Problem] = []
    layout: dict[str, Format] = {}
    rows_of: dict[tuple[str, int, int], set[int]] = {}  # (key, group size, multiple) -> widths
    for name, choice in _choices(spec, quant, problems).items():
        if choice.bits not in (4, 8):
            continue
        bits: Literal[4, 8] = 4 if choice.bits == 4 else 8
        is_table = spec.weights[name].role == "table"
        if scheme.bits is None and not is_table:
            problems.append(
                Problem(
                    f"{choice.bits_key} is {bits}, but the scheme is none",
                    key=choice.bits_key,
                    fix="choose quant=8da4w or quant=8da8w, or remove the key",
                )
            )
            continue
        # A lookup takes any group size; a matrix product only what its kernel does.
        lookup = is_table and "embedding" not in scheme.tables
        stated_here = choice.group_key != "quant.group_size"
        size = None
        if bits in scheme.grouped or (lookup and (stated_here or bits == 4)):
            size = choice.group_size or _DEFAULT_GROUP
            multiple = 8 // bits if lookup else scheme.group_multiple
            rows_of.setdefault((choice.group_key, size, multiple), set()).add(shapes[name][1])
        scale = "fp32" if size is None else "fp16" if lookup else scheme.group_scale
        layout[name] = Format(bits, size, scale, scheme.affine and not lookup)
    for (key, size, multiple), widths in rows_of.items():
        if size % multiple or any(width % size for width in widths):
            problems.append(_misfit(key, size, widths, multiple))
    stated = {
        "quant.group_size": quant.group_size,
        "quant.embedding.group_size": quant.embedding.group_size,
        "quant.classifier.group_size": quant.classifier.group_size,
        **{f"quant.rules.{i}.group_size": rule.group_size for i, rule in enumerate(quant.rules)},
    }
    used = {key for key, _, _ in rows_of}
    why = "no matrix takes it; float ones have no groups, and 8-bit ones have one scale a row"
    problems += [_idle(key, why) for key, size in stated.items() if size and key not in used]
    problems += _split_stream(spec, quant, layout)
    kept = (w.name for name, w in spec.weights.items() if w.sensitive and name not in layout)
    if scheme.bits and (small := ", ".join(dict.fromkeys(kept))):
        message = f"each layer's {small} stays float: it is small, and rounding it loses much"
        problems.append(Problem(message, "a rule in quant.rules can quantize it", severity="note"))
    return layout, list(dict.fromkeys(problems))
