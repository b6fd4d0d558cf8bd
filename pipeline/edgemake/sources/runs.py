"""A training run's folder: which of the checkpoints inside it is taken."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from edgemake.errors import Problem
from edgemake.formats.discover import holds_weights
from edgemake.sources.address import Address

# transformers, torchtune, torchtitan and verl
_STEP = re.compile(r"(?:checkpoint-|epoch_|step[-_]|global_step_?)([0-9]+)")
_SHARDED = "pytorch_model_fsdp_0"  # where transformers puts a sharded state dict


def may_hold_weights(folder: str) -> bool:
    """Whether a listing should go into a subfolder of this name."""
    return folder == _SHARDED or bool(_STEP.fullmatch(folder))


def names_in(folder: str, paths: Iterable[str]) -> list[str]:
    """`folder` is empty, or ends in a slash."""
    below = (path.removeprefix(folder) for path in paths if path.startswith(folder))
    return [name for name in below if "/" not in name]


def way_to_weights(paths: Sequence[str]) -> list[str]:
    """The folders from the top down to the weights: those at the top, or else the last step's."""
    way = [""]
    while not holds_weights(names_in(way[-1], paths)):
        below = (path.removeprefix(way[-1]) for path in paths if path.startswith(way[-1]))
        folders = {path.partition("/")[0] for path in below if "/" in path}
        steps = [(int(match[1]), name) for name in folders if (match := _STEP.fullmatch(name))]
        if not steps and _SHARDED not in folders:
            break
        way.append(f"{way[-1]}{max(steps)[1] if steps else _SHARDED}/")
    return way


def step_notes(address: Address, files: Iterable[Path]) -> list[Problem]:
    """Says which step was taken, if `address` does not name it."""
    named = (*Path(address.place).parts, *PurePosixPath(address.inside).parts)
    folders = {part for file in files for part in file.parts[-3:-1] if part not in named}
    return [
        Problem(
            f"{address.key} is a training run, so its last checkpoint is taken: {step}",
            "to build another, name that one's folder",
            key=address.key,
            severity="note",
        )
        for step in filter(_STEP.fullmatch, sorted(folders))
    ]
