"""`source.adapters`: LoRA adapters that stay apart from the weights that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.checkpoint.assemble import assemble
from edgemake.checkpoint.lora import Merged, apply_adapter, read_adapter
from edgemake.checkpoint.weights import merged_tensors
from edgemake.engine.step import Job
from edgemake.errors import refuse
from edgemake.families.common.decoder import Decoder
from edgemake.formats.discover import Files, own_files
from edgemake.formats.faults import some
from edgemake.formats.views import same_values
from edgemake.graph.rewrites import LORA_DOWN, LORA_UP
from edgemake.graph.spec import Floats, ModelSpec, Weights

MERGE_IT = "merge it into a model of its own, with source.adapter"
_FILE_NAME = "lora.npz"


def read_updates(files: Files, spec: ModelSpec) -> dict[str, Merged]:
    """By matrix, what the adapter among a checkpoint's `weight_files` adds to it.

    Raises InputError if it changes anything else, which the other adapters would have to share.
    """
    assert isinstance(spec, Decoder)
    base = merged_tensors(own_files(files), spec)
    adapter = read_adapter(files, assemble(files, type(spec)))
    if adapter is None:
        fix = "set source.uri to the model that it was trained on"
        raise refuse("the checkpoint's weights hold this adapter already", fix)
    in_blocks = {part.prefix + m.name for part in spec.blocks for m in part.graph.matrices}
    changed = {name: t for name, t in apply_adapter(base, adapter).items() if t is not base[name]}
    updates = {
        name: tensor
        for name, tensor in changed.items()
        if isinstance(tensor, Merged) and name in in_blocks and tensor.base is base[name]
    }
    if any(update.lengths is not None for update in updates.values()):
        raise refuse("it is a DoRA, which rescales the weights that all adapters share", MERGE_IT)
    if others := [n for n, t in changed.items() if not (n in updates or same_values(t, base[n]))]:
        raise refuse(f"it also changes {some(others)}, which all adapters share", MERGE_IT)
    ups = spec.arranged({name: update.up for name, update in updates.items()})
    return {name: replace(update, up=ups[name]) for name, update in updates.items()}


def write_updates(job: Job[ModelSpec]) -> dict[str, Any]:
    """The stage that gives an `Adapted` model's own matrices, with the scale folded in."""
    matrices: dict[str, Any] = {}
    for name, update in read_updates(job.files["weights"], job.params).items():
        down, up = (each.read(0, each.shape[0]) for each in (update.down, update.up))
        with np.errstate(over="ignore"):
            up = up * np.float32(update.scale)
        if not np.isfinite(up).all():
            fix = "check lora_alpha in adapter_config.json, and the adapter's tensors"
            raise refuse("scaling the adapter gives infinite weights", fix)
        matrices |= {name + LORA_DOWN: down, name + LORA_UP: up}
    np.savez(job.out / _FILE_NAME, **matrices)
    return {}


@dataclass(frozen=True)
class _WithUpdates:
    base: Weights
    updates: Mapping[str, NDArray[Any]]

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        own = self.updates.get(name)
        return self.base.read(name, rows) if own is None else own[rows].copy()


def open_updates(files: Mapping[str, Files]) -> dict[str, NDArray[Any]]:
    """The matrices of a job's "adapter", if it has one."""
    if "adapter" not in files:
        return {}
    with np.load(files["adapter"][_FILE_NAME]) as stored:
        return dict(stored)


def with_updates(base: Weights, files: Mapping[str, Files]) -> Weights:
    return _WithUpdates(base, open_updates(files))
