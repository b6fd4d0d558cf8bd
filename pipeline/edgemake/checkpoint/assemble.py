"""From the tensors in a checkpoint's files to whole, unfused tensors under canonical names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.checkpoint.contents import is_model_parallel, read_shards, union
from edgemake.checkpoint.packed import Packed, unpack
from edgemake.checkpoint.packing import Packing, config_names, find_packing
from edgemake.checkpoint.quantizers import gather, packing_of
from edgemake.checkpoint.views import Joined, Rows, Transposed
from edgemake.errors import Problem, raise_errors
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.naming import (
    FUSED,
    HUGGING_FACE,
    TOWERS,
    Scheme,
    best_scheme,
    drop_rule,
    unwrap,
)
from edgemake.formats.discover import Files, own_files
from edgemake.formats.faults import refuse, some
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor

ADAPTER_TENSOR = re.compile(r"\.(lora_[A-Za-z_]+|modules_to_save)(\.|$)")
LEFT_OUT = "only the text model is built; left out"
_BITSANDBYTES = re.compile(
    r"\.(absmax|quant_map|quant_state\.bitsandbytes__\w+|SCB|weight_format)$"
)
_FLOAT_MODEL = "use the model that it was quantized from, and let edgemake quantize that"


@dataclass(frozen=True)
class Assembly:
    """q and k are still in the order that they were stored in."""

    tensors: Mapping[str, Tensor]
    scheme: Scheme
    files: tuple[str, ...]
    params: Mapping[str, Any]  # stated inside the weights file
    fused: bool
    adapter: Mapping[str, Tensor]  # of a PEFT model that was saved whole, under stored names
    notes: tuple[Problem, ...]
    packing: Packing | None

    @property
    def peft_scheme(self) -> Scheme:
        """An adapter has Hugging Face's names, whatever its base has."""
        return self.scheme if self.scheme.name == HUGGING_FACE.name else HUGGING_FACE


def assemble(files: Files, family: type[Decoder] = Decoder) -> Assembly:
    own = own_files(files)
    shards = read_shards(own)
    parallel = len(shards) > 1 and is_model_parallel(list(shards))
    groups = [dict(shard.tensors) for shard in shards.values()] if parallel else [union(shards)]
    stored = groups[0]
    _refuse_bitsandbytes(stored)
    for name in config_names(files):
        read_json(name, files[name])  # holds them to the limits
    packing = find_packing(files)
    problems = [note for shard in shards.values() for note in shard.notes]
    stored = unpack(gather(stored, files, problems), packing)
    adapter = {name: stored.pop(name) for name in list(stored) if ADAPTER_TENSOR.search(name)}
    if adapter and not any(re.search(r"\.\d+\..*base_layer\.", name) for name in stored):
        raise _adapter_alone(own, next(iter(shards)))
    stored = _without_towers(stored, problems)
    scheme = best_scheme(map(unwrap, stored), family.SCHEMES)
    tensors = _rename(stored, scheme, problems)
    turned = (name for name in tensors if name.rpartition(".")[2] in family.TRANSPOSED)
    tensors |= {name: Transposed(tensors[name]) for name in turned}
    if parallel:
        others = [_rename(group, scheme, []) for group in groups[1:]]
        tensors = _join(list(shards), [tensors, *others])
    fused = any(name.rpartition(".")[2] in FUSED for name in tensors)
    notes = raise_errors(problems)
    params = next(iter(shards.values())).params
    unfused = _unfuse(tensors)
    if packing and not packing.kinds:
        whole = {n: t.whole if isinstance(t, Rows) else t for n, t in unfused.items()}
        kinds = {n.rpartition(".")[2] for n, tensor in whole.items() if isinstance(tensor, Packed)}
        packing = replace(packing, kinds=tuple(sorted(kinds)))
    packing = packing or packing_of(unfused)
    return Assembly(unfused, scheme, tuple(shards), params, fused, adapter, notes, packing)


def _without_towers(stored: Mapping[str, Tensor], problems: list[Problem]) -> dict[str, Tensor]:
    towers = {name: match[1] for name in stored if (match := TOWERS.match(unwrap(name)))}
    if towers:
        message = f"{LEFT_OUT}: {', '.join(sorted({*towers.values()}))}"
        problems.append(Problem(message, severity="note"))
    return {name: tensor for name, tensor in stored.items() if name not in towers}


def _refuse_bitsandbytes(stored: Mapping[str, Tensor]) -> None:
    if found := [name for name in stored if _BITSANDBYTES.search(name)]:
        raise refuse(
            "the weights are quantized by bitsandbytes, which only its own kernels read",
            f"{_FLOAT_MODEL}; for QLoRA, give the float base model and source.adapter",
            f"Seen in {some(found, 2)}.",
        )


def _adapter_alone(files: Files, name: str) -> Exception:
    base = None
    if "adapter_config.json" in files:
        config = read_json("adapter_config.json", files["adapter_config.json"])
        base = config.get("base_model_name_or_path")
    return refuse(
        f"{name} is a LoRA adapter, without the model that it adapts",
        "set source.uri to the base model, and source.adapter to this adapter",
        f"Its adapter_config.json names the base model {base}." if base else None,
    )


def _rename(
    stored: Mapping[str, Tensor], scheme: Scheme, problems: list[Problem]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    dropped: dict[str, list[str]] = {}
    unknown, integers = [], []
    for name, tensor in stored.items():
        plain = unwrap(name)
        canonical = scheme.canonical(plain)
        if canonical is None and (rule := drop_rule(plain)):
            dropped.setdefault(rule, []).append(name)
        elif canonical is None or canonical in tensors:
            unknown.append(name)
        else:
            tensors[canonical] = tensor
            if isinstance(tensor, Stored) and tensor.dtype not in FLOAT_DTYPES:
                integers.append(f"{name} ({tensor.dtype})")
    if not any(name.startswith("layers.") for name in tensors):
        raise refuse(
            "the tensors' names are not those of a Llama-like decoder",
            "use a model of a supported family, such as Llama or Qwen3, with its config.json",
            f"Found {some(unknown) or 'no layers'}.",
        )
    for rule, names in dropped.items():
        message = f"dropped stored {rule}, which are not weights: {some(names, 1)}"
        problems.append(Problem(message, severity="note"))
    if integers:
        message = f"the weights are already quantized: {some(integers, 2)}"
        problems.append(Problem(message, _FLOAT_MODEL))
    elif unknown:
        problems.append(
            Problem(
                f"the decoder has no place for {len(unknown)} of the tensors: {some(unknown)}",
                "remove them if they are left from training; if the model computes with them, "
                "its architecture is not supported",
                f"The others have {scheme.name} names.",
            )
        )
    return tensors


def _join(names: list[str], shards: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Meta's model-parallel shards: each has a slice of every matrix, and all of every norm."""
    shapes = [{name: tensor.shape for name, tensor in shard.items()} for shard in shards]
    for name, shape in zip(names, shapes, strict=True):
        if shape != shapes[0]:
            raise refuse(
                f"{name} and {names[0]} hold different tensors, so they are not one model's shards",
                "keep the shards of one model in a folder of their own",
            )
    joined: dict[str, Tensor] = {}
    for name, first in shards[0].items():
        parts = tuple(shard[name] for shard in shards)
        by_columns = name.removesuffix(".bias").rpartition(".")[2] in ("o", "down")
        if name == "embedding":  # Llama 2 splits its width, and Llama 3 its vocabulary
            by_columns = first.shape[1:] != shapes[0].get("norm")
        whole = name.endswith("norm") or len(first.shape) <= by_columns
        joined[name] = first if whole else Joined(parts, int(by_columns))
    return joined


def _unfuse(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    split = dict(tensors)
    for name, tensor in tensors.items():
        layer, _, short = name.removesuffix(".bias").rpartition(".")
        if short not in FUSED:
            continue
        rows = tensor.shape[0] if tensor.shape else 0
        out = tensors.get(f"{layer}.o")
        q = out.shape[-1] if out and out.shape else 0
        counts = [q, (rows - q) // 2, (rows - q) // 2] if short == "qkv" else [rows // 2] * 2
        members = [name.replace(short, member) for member in FUSED[short]]
        if sum(counts) != rows or min(counts) < 1 or any(member in split for member in members):
            raise refuse(
                f"the fused tensor {name}, {list(tensor.shape)}, does not split into "
                f"{', '.join(FUSED[short])} beside the layer's other tensors",
                "check that all the files come from one model",
            )
        del split[name]
        for i, member in enumerate(members):
            split[member] = Rows(tensor, sum(counts[:i]), counts[i])
    return split
