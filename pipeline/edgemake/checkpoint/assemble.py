"""From the tensors in a checkpoint's files to whole, unfused tensors under canonical names."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.checkpoint.contents import is_model_parallel, read_shards, union
from edgemake.checkpoint.packed import Packed, unpack
from edgemake.checkpoint.packing import Packing, find_packing
from edgemake.checkpoint.quantizers import gather, packing_of
from edgemake.errors import InputError, Problem, raise_errors, refuse
from edgemake.families.common.family import Family, Tensors
from edgemake.families.common.naming import (
    FUSED,
    HUGGING_FACE,
    TOWERS,
    Scheme,
    best_scheme,
    drop_rule,
    unwrap,
)
from edgemake.families.common.stated import ONE_MODEL, Shapes, Survey
from edgemake.formats.discover import Files, own_files
from edgemake.formats.faults import some
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor
from edgemake.formats.views import Joined, Rows

ADAPTER_TENSOR = re.compile(r"\.(lora_[A-Za-z_]+|modules_to_save)(\.|$)")
_BITSANDBYTES = re.compile(
    r"\.(absmax|quant_map|quant_state\.bitsandbytes__\w+|SCB|weight_format)$"
)
_FLOAT_MODEL = "use the model that it was quantized from, and let edgemake quantize that"


@dataclass(frozen=True)
class Assembly:
    """q and k are still in the order that they were stored in."""

    stored: Survey
    files: tuple[str, ...]
    params: Mapping[str, Any]  # stated inside the weights file
    adapter: Mapping[str, Tensor]  # of a PEFT model that was saved whole, under stored names
    notes: tuple[Problem, ...]
    packing: Packing | None
    family: type[Family]

    @property
    def tensors(self) -> Tensors:
        return self.stored.tensors

    @property
    def with_classifier(self) -> dict[str, Tensor]:
        """As an adapter takes them: the embedding stands in for a classifier that is not stored."""
        return {"classifier": self.tensors["embedding"], **self.tensors}

    @property
    def peft_scheme(self) -> Scheme:
        """An adapter has Hugging Face's names, whatever its base has."""
        return self.stored.scheme if self.stored.scheme.name == HUGGING_FACE.name else HUGGING_FACE


def assemble(files: Files, family: type[Family]) -> Assembly:
    own = own_files(files)
    shards = read_shards(own)
    parallel = tuple(shards) if is_model_parallel(list(shards)) else ()
    groups = [dict(shard.tensors) for shard in shards.values()] if parallel else [union(shards)]
    stored = groups[0]
    _refuse_bitsandbytes(stored)
    packing = find_packing(files)
    problems = [note for shard in shards.values() for note in shard.notes]
    stored = unpack(gather(stored, files, problems), packing)
    adapter = {name: stored.pop(name) for name in list(stored) if ADAPTER_TENSOR.search(name)}
    if adapter and not any(re.search(r"\.\d+\..*base_layer\.", name) for name in stored):
        raise _adapter_alone(own, next(iter(shards)))
    stored = stored if family.SCHEMES[0].towers else _without_towers(stored, problems)
    stored = {n: t for n, t in stored.items() if not re.fullmatch(family.DROPPED, unwrap(n))}
    scheme = best_scheme(map(unwrap, stored), family.SCHEMES)
    tensors = dict(family.restored(_rename(stored, scheme, family, problems)))
    if groups[1:]:
        others = [_rename(group, scheme, family, []) for group in groups[1:]]
        tensors = _join(list(shards), [tensors, *others])
    fused = any(name.rpartition(".")[2] in FUSED for name in tensors)
    notes = raise_errors(problems)
    unfused = _unfuse(tensors)
    if packing and not packing.kinds:
        whole = {n: t.whole if isinstance(t, Rows) else t for n, t in unfused.items()}
        packed = {n: tensor for n, tensor in whole.items() if isinstance(tensor, Packed)}
        kinds = tuple(sorted({n.rpartition(".")[2] for n in packed}))
        negative = any((tensor.scales.read(0, 1) < 0).any() for tensor in packed.values())
        packing = replace(packing, kinds=kinds, negative_scales=negative)
    survey = Survey(unfused, *_usual(unfused, scheme, family.SIZING), scheme, fused, parallel)
    params = next(iter(shards.values())).params
    return Assembly(
        survey, tuple(shards), params, adapter, notes, packing or packing_of(unfused), family
    )


def _without_towers(stored: Mapping[str, Tensor], problems: list[Problem]) -> dict[str, Tensor]:
    towers = {name: match[1] for name in stored if (match := TOWERS.match(unwrap(name)))}
    if towers:
        message = f"only the text model is built; left out: {', '.join(sorted({*towers.values()}))}"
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
    stored: Mapping[str, Tensor], scheme: Scheme, family: type[Family], problems: list[Problem]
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
            f"the tensors' names are not those of a {family.NAME} model",
            "put the model's own config.json beside it; `edgemake list` shows the families",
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
                f"the model has no place for {len(unknown)} of the tensors: {some(unknown)}",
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
        if name == "embedding":  # older ones split its width, and newer ones its vocabulary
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


def _usual(tensors: Tensors, scheme: Scheme, ranks: Mapping[str, int]) -> tuple[Shapes, int]:
    """The shape that each name has in most layers, and the number of layers."""
    seen: dict[str, Counter[tuple[int, ...]]] = {}
    layers = 0
    for name, tensor in tensors.items():
        short, shape = name, tensor.shape
        if name.startswith("layers."):
            _, number, short = name.split(".", 2)
            layers = max(layers, int(number) + 1)
        if len(shape) != ranks.get(short, len(shape) or 1) or 0 in shape:
            raise refuse(
                f"{scheme.stored(name)} has the shape {list(shape)}, which no such tensor has",
                "save the full model; FSDP and DeepSpeed ZeRO-3 must gather its weights first",
            )
        seen.setdefault(short, Counter())[shape] += 1
    if missing := [short for short in ranks if short not in seen]:
        in_blocks = [
            name for each in (scheme, *scheme.towers.values()) for name in each.block.values()
        ]
        raise InputError(
            _missing(scheme, [f"layers.0.{n}" if n in in_blocks else n for n in missing])
        )
    return {short: counts.most_common(1)[0][0] for short, counts in seen.items()}, layers


def _missing(scheme: Scheme, names: list[str]) -> Problem:
    stored = [scheme.stored(name) for name in names]
    return Problem(f"the checkpoint lacks {len(names)} of its tensors: {some(stored)}", ONE_MODEL)


def check_shapes(tensors: Tensors, scheme: Scheme, spec: Family) -> list[Problem]:
    """Every tensor is the graph's and has its shape, or is dropped by name."""
    tensors, expected, problems = spec.arranged(tensors), spec.shapes(), []
    absent = (name for name in expected if name not in tensors)
    if missing := [
        name for name in absent if not re.fullmatch(r"classifier|dense\d+(\.bias)?", name)
    ]:
        problems.append(_missing(scheme, missing))
    if unused := [scheme.stored(n) for n in tensors if n not in expected and spec.ignores(n)]:
        message = f"dropped {len(unused)} tensors that the model never reads: {some(unused, 1)}"
        problems.append(Problem(message, severity="note"))
    wrong = [
        f"{scheme.stored(name)} is {list(tensor.shape)}, "
        + (f"not {list(expected[name])}" if name in expected else "and the model has no use for it")
        for name, tensor in tensors.items()
        if tensor.shape != expected.get(name) and (name in expected or not spec.ignores(name))
    ]
    if wrong:
        message = f"the shapes of {len(wrong)} of the tensors do not fit the others"
        problems.append(Problem(message, ONE_MODEL, "\n".join(wrong[:6])))
    return problems
