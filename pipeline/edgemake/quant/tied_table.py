"""Whether a classifier that the recipe says nothing of shares its tied embedding's bytes."""

import math
from collections.abc import Callable
from dataclasses import replace

from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.schemes import pinned
from edgemake.recipe.schema.quant import Quant, Table

# Every token reads the whole classifier. At 8 bits and not 4, a table with a third of the weights
# makes that a quarter more bytes; a larger one would slow decoding by more than its size is worth.
_LARGEST_SHARE = 1 / 3


def share_table(
    spec: ModelSpec, quant: Quant, layout: Layout, file_size: Callable[[Layout], int]
) -> Quant:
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
