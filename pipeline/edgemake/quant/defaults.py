"""Widths that follow from a model's shape, where the recipe says nothing of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from edgemake.checkpoint.packing import Packing
from edgemake.errors import Problem
from edgemake.graph.channels import stream_readers
from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.budget import FileSize, with_share
from edgemake.quant.methods import METHODS
from edgemake.quant.schemes import OUTLIER_STEP, pinned, plan_layout
from edgemake.recipe.schema.quant import Quant, Rule, Table

# Every token reads the whole classifier. At 8 bits and not 4, a table with a third of the weights
# makes that a quarter more bytes; a larger one would slow decoding by more than its size is worth.
_LARGEST_SHARE = 1 / 3
_LEAST_BLOCKS = 24  # of which one at 8 bits adds at most 3% to a file, and to what a token reads
_LEAST_WIDTH = 256  # under it, a second product costs more time than it is worth


def share_table(spec: ModelSpec, quant: Quant, layout: Layout, file_size: FileSize) -> Quant:
    """`quant` with an 8-bit classifier, where that makes the file smaller and costs little speed.

    A size budget makes this choice itself.
    """
    if not spec.tied or quant.classifier != Table() or quant.budget_mb is not None:
        return quant
    table = spec.vocab_size * spec.dim
    read_by_a_token = sum(map(math.prod, spec.shapes().values())) - table
    if (
        "classifier" in layout
        and layout.get("embedding") == Format(8)
        and table <= _LARGEST_SHARE * read_by_a_token
        and "classifier" not in pinned(spec, quant)
        and file_size({**layout, "classifier": Format(8)}) < file_size(layout)
    ):
        return replace(quant, classifier=Table(bits=8))
    return quant


def widen_first_block(spec: ModelSpec, quant: Quant, layout: Layout, file_size: FileSize) -> Quant:
    """`quant` with an 8-bit first block, paid for by a table that is stored once.

    Without data, that is the best guess at where rounding hurts: the residual stream is still
    small there, and every later block builds on it.
    """
    first, wide = spec.blocks[0], Format(8)
    names = [first.prefix + matrix.name for matrix in first.graph.matrices]
    narrow = [name for name in names if name in layout and layout[name].bits == 4]
    if (
        narrow
        and len(spec.blocks) >= _LEAST_BLOCKS
        and quant.budget_mb is None
        and layout.get("classifier") == wide
        and file_size({**layout, **dict.fromkeys(narrow, wide)})
        < file_size({**layout, "classifier": layout[narrow[0]]})
    ):
        return replace(quant, rules=tuple(Rule(name, bits=8) for name in narrow))
    return quant


def split_outliers(spec: ModelSpec, quant: Quant, layout: Layout) -> Quant:
    """`quant` with outlier columns, where int8 activations would be most of its loss.

    A few channels of a language model's residual stream are tens of times as large as the others,
    and in one range they would leave those only a few steps.
    """
    if (
        quant.scheme == "8da8w"
        and (quant.outlier_columns, quant.budget_mb) == (None, None)
        and spec.continues_text
        and spec.dim >= _LEAST_WIDTH
        and {layout[name] for name in stream_readers(spec) if name in layout} == {Format(8)}
    ):
        return replace(quant, outlier_columns=OUTLIER_STEP)
    return quant


@dataclass(frozen=True)
class Limits:
    file_size: FileSize
    gate: float  # the most bytes that the gates allow
    packing: Packing | None
    fixed_order: str | None  # why the channels must stay in the checkpoint's order, if they must


def with_default_widths(
    spec: ModelSpec, quant: Quant, limits: Limits, stated: Callable[[str], bool]
) -> tuple[Quant, list[Problem]]:
    """No default takes a file past its size gate. The result states all that the gate decided, so
    it builds the same bytes without the gate."""
    size, packing, problems = limits.file_size, limits.packing, list[Problem]()
    share = "quant.budget_share"

    @cache
    def layout(of: Quant) -> Layout:
        return plan_layout(spec, of)[0]

    def fits(wider: Quant) -> bool:
        return wider is quant or size(layout(wider)) <= max(size(layout(quant)), limits.gate)

    asked = {"quant.outlier_columns": quant.outlier_columns, share: quant.budget_share}
    for key in (key for key in asked if limits.fixed_order and asked[key] and stated(key)):
        message = f"{key} puts the channels in another order, but {limits.fixed_order}"
        problems.append(Problem(message, "remove it", key=key))
    # A share that comes with a group is for that group's method, which calibrates anyway.
    if limits.fixed_order or (quant.method in METHODS and not stated(share)):
        quant = replace(quant, budget_share=None)
    has_float_head = not (packing and packing.covers("classifier"))
    if has_float_head:
        quant = share_table(spec, quant, layout(quant), size)
    if quant.budget_share and quant.budget_mb is None:
        quant = with_share(spec, layout(quant), quant, size, limits.gate)
        if quant.budget_mb is None and stated(share):
            message = f"{share} has no effect: no 4-bit matrix is free to change"
            problems.append(Problem(message, "remove it", key=share))
        quant = replace(quant, budget_share=None)
    if not (packing or quant.rules or stated("quant.rules")):
        wider = widen_first_block(spec, quant, layout(quant), size)
        quant = wider if fits(wider) else quant
    if has_float_head and not limits.fixed_order:
        wider = split_outliers(spec, quant, layout(quant))
        quant = wider if fits(wider) else replace(quant, outlier_columns=0)
    return quant, problems
