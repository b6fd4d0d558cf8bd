"""Which points are sure to be too large for a sweep's limits, and so need not be built."""

import math
from collections.abc import Sequence
from dataclasses import replace

from edgemake.checkpoint.weights import open_weights
from edgemake.commands.sweep.goal import Goal
from edgemake.commands.sweep.points import Candidate
from edgemake.errors import InputError
from edgemake.evaluate.metrics import SIZE
from edgemake.recipe.schema.backend import CpuOptions, Llama2cOptions, Llama2rsOptions
from edgemake.routes.family.plan import FamilyChecked
from edgemake.routes.protocol import Checked

# The others leave the weights' form to a vendor's compiler or to a plugin.
_STORE_THE_LAYOUT = CpuOptions | Llama2cOptions | Llama2rsOptions


def least_bytes(checked: Checked) -> int:
    """The bytes of the matrices, which no file of this recipe can go under; 0 if not known.

    A file may store equal matrices once, so those that begin with the same row count once.
    """
    if not isinstance(checked, FamilyChecked):
        return 0
    spec, layout = checked.target.spec, checked.target.layout
    if not isinstance(checked.target.options, _STORE_THE_LAYOUT):
        return 0
    weights = open_weights({name: f.path for name, f in checked.built.weights.items()}, spec)
    item = 4 if checked.target.export.dtype == "fp32" else 2
    sizes = {
        (weights.read(name, slice(1)).tobytes(), layout.get(name)): (
            layout[name].size(*shape) if name in layout else item * math.prod(shape)
        )
        for name, shape in spec.shapes().items()
        if len(shape) == 2
    }
    return sum(sizes.values())


def skip_too_large(candidates: Sequence[Candidate], goal: Goal) -> list[Candidate]:
    """A point that is skipped has no `checked`."""
    ceilings = [each for each in goal.where if each.metric == SIZE.name and "<" in each.relation]

    def missed(size: int) -> tuple[str, ...]:
        return tuple(str(each) for each in ceilings if not each.holds({SIZE.name: size / 1e6}))

    def judged(candidate: Candidate) -> Candidate:
        if not (candidate.checked and ceilings and missed(candidate.checked.estimate.file_bytes)):
            return candidate
        try:
            least = least_bytes(candidate.checked)
        except InputError:  # building the point reports it
            return candidate
        if not (least and missed(least)):
            return candidate
        point = replace(candidate.point, excluded=missed(least), least_size_mb=least / 1e6)
        return Candidate(replace(point, status="skipped"), None)

    return [judged(each) for each in candidates]
