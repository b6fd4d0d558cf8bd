"""An adapter that lies beside whole weights: whether they hold it already.

torchtune saves the merged weights with the adapter. Other people copy an adapter to its base.
"""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import numpy as np

from edgemake.checkpoint.assemble import Assembly
from edgemake.checkpoint.contents import read_contents
from edgemake.checkpoint.lora import Adapter, Merged, apply_adapter, read_adapter
from edgemake.errors import InputError, Problem
from edgemake.formats.discover import Files, adapter_weights, role_files, weight_names
from edgemake.formats.json_file import read_json

_CONFIG = "adapter_config.json"
_TORCHTUNE = {"r", "lora_alpha", "target_modules", "peft_type"}  # PEFT itself writes many more
_MOST_READ = 1 << 25  # weights


def find_adapter(files: Files, assembly: Assembly, problems: list[Problem]) -> Adapter | None:
    """The adapter to merge, which is never one that the weights hold already."""
    beside, given = adapter_weights(files), weight_names(role_files(files, "adapter"))
    if assembly.adapter or not (beside or _CONFIG in files):
        return read_adapter(files, assembly)
    merged = bool(beside) and _CONFIG in files and _is_merged(files, beside[0], assembly)
    same = beside and given and filecmp.cmp(files[beside[0]], files[given[0]], shallow=False)
    others = bool(given or role_files(files, "adapters"))
    severity: Literal["note", "warning"] = "note"
    applies, fix = bool(given), None
    if merged and (same or not given):
        message, applies = "the adapter beside the weights is merged into them already", False
        message += ", so source.adapter is not applied again" if given else ""
    elif merged:
        message = "the weights hold the adapter beside them, and source.adapter is added to that"
        fix = "if both were trained on the same base model, set source.uri to that model"
        severity = "warning"
    elif beside and (same or not others):
        message, applies = "the adapter beside the weights is merged, as from_pretrained does", True
        fix = "to build the base model, move the adapter's files away"
    elif others:
        message = "the recipe names its adapters, so the one beside the weights is not merged"
    else:
        message, severity = (
            f"{_CONFIG} lies beside the weights, but no adapter's tensors",
            "warning",
        )
        fix = "if these are the base model's weights, name the adapter in source.adapter"
    problems.append(Problem(message, fix, key="source.uri", severity=severity))
    return read_adapter(files, assembly) if applies else None


def _is_merged(files: Files, name: str, assembly: Assembly) -> bool:
    with suppress(InputError):  # an adapter that does not fit these weights is not in them
        config = read_json(_CONFIG, files[_CONFIG])
        if config.keys() - {"base_model_name_or_path"} == _TORCHTUNE:
            return True
        adapter = Adapter(read_contents(name, files[name]).tensors, config, (), assembly)
        return _show_updates(
            t
            for t in apply_adapter(assembly.with_classifier, adapter).values()
            if isinstance(t, Merged)
        )
    return False


def _show_updates(matrices: Iterable[Merged]) -> bool:
    """Regress the weights on the updates: the slope is 1 if they were added, and else near 0."""
    along = length = noise = 0.0
    left = _MOST_READ
    for matrix in matrices:
        rows = min(matrix.shape[0], left // matrix.shape[1])
        if not rows:
            break
        left -= rows * matrix.shape[1]
        weights, down = matrix.base.read(0, rows), matrix.down.read(0, matrix.down.shape[0])
        update = matrix.up.read(0, rows) @ down * matrix.scale
        along += float(np.sum(weights * update, dtype=np.float64))
        length += float(np.sum(update**2, dtype=np.float64))
        noise += float(np.sum((weights * update) ** 2, dtype=np.float64))
    # Nearer 1 than 0, and further from 0 than chance explains.
    return along > max(length / 2, 4 * noise**0.5)
