"""Merges a PEFT LoRA adapter into the weights as they are read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgemake.checkpoint.assemble import Assembly
from edgemake.checkpoint.contents import read_shards, union
from edgemake.checkpoint.trained_tokens import ROWS, with_trained_tokens
from edgemake.errors import Problem, raise_errors, refuse
from edgemake.families.common.naming import FUSED, TOWERS, Scheme, unwrap
from edgemake.formats.discover import Files, adapter_weights, role_files
from edgemake.formats.faults import collect, some
from edgemake.formats.fields import TEXT, as_flag, as_number
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor
from edgemake.formats.views import Rows, Transposed
from edgemake.graph.spec import Floats

_MERGE = "merge it with PEFT (merge_and_unload, then save_pretrained), and build the result"
_WRONG_BASE = "set source.uri to the model that the adapter was trained on"
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
# Other initialisations, such as PiSSA, also change the base weights, which are not saved.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_AS_LORA = f"save it with path_initial_model_for_weight_conversion, or {_MERGE}"
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.\w+)?(\.weight)?")
_HEAD = ("pooler", "score")
_SAVED_MODULE = re.compile(r"\.modules_to_save(\.\w+(?=\.))?")


@dataclass(frozen=True)
class Merged:
    """base + scale * up @ down. With DoRA, each row is then given its trained length."""

    base: Tensor
    up: Tensor
    down: Tensor
    scale: float
    lengths: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, start: int, stop: int) -> Floats:
        out = self.base.read(start, stop)
        # float64 keeps the order of a CPU's sums out of the rounded result.
        down = self.down.read(0, self.down.shape[0]).astype(np.float64) * self.scale
        up = self.up.read(start, stop).astype(np.float64)
        step = max(1, (1 << 18) // self.shape[1])
        for at in range(0, len(out), step):
            rows = up[at : at + step] @ down + out[at : at + step]
            if self.lengths is not None:
                lengths = self.lengths.read(start + at, start + at + len(rows))
                rows *= (lengths / np.linalg.norm(rows, axis=1).clip(1e-30))[:, None]
            if not np.abs(rows).max() <= np.finfo(np.float32).max:
                fix = "check lora_alpha in adapter_config.json, and the adapter's tensors"
                raise refuse("merging the adapter gives infinite weights", fix)
            out[at : at + step] = rows
        return out


@dataclass(frozen=True)
class Adapter:
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    files: tuple[str, ...]
    base: Assembly

    @property
    def head(self) -> dict[str, Tensor]:
        """A classifier's tensors that it trained in full, which its base need not have."""
        names = {
            self.base.peft_scheme.canonical(unwrap(_SAVED_MODULE.sub("", n))): n
            for n in self.tensors
        }
        saved = {
            new: self.tensors[old] for new, old in names.items() if new and new.startswith(_HEAD)
        }
        return {
            name: tensor for name, tensor in saved.items() if tensor.shape and all(tensor.shape)
        }


def read_adapter(files: Files, assembly: Assembly) -> Adapter | None:
    """`source.adapter`, the adapter inside a PEFT model that was saved whole, or one beside it."""
    given = role_files(files, "adapter")
    beside = {name: files[name] for name in adapter_weights(files.keys() - {*assembly.files})}
    if not (given or assembly.adapter or beside):
        return None
    if given and assembly.adapter:
        raise refuse("the checkpoint already holds an unmerged LoRA adapter", _MERGE)
    name = "adapter/adapter_config.json" if given else "adapter_config.json"
    if name not in files:
        raise refuse(
            "the LoRA tensors have no adapter_config.json beside them, so their scale is unknown",
            f"put it there, or {_MERGE}",
        )
    config = read_json(name, files[name])
    refused = [key for key in _UNSUPPORTED if config.get(key)]
    if TEXT.read(config.get("peft_type") or "lora") != "lora":
        refused.append("peft_type")
    start = config.get("init_lora_weights")
    if (TEXT.read(start) or start) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    raise_errors(
        Problem(
            f"{name} sets {key} to {config[key]!r}, which edgemake cannot merge",
            _AS_LORA if key == "init_lora_weights" and start != "loftq" else _MERGE,
        )
        for key in refused
    )
    if assembly.adapter:
        return Adapter(assembly.adapter, config, (name,), assembly)
    shards = read_shards(given or beside)
    return Adapter(union(shards), config, (name, *shards), assembly)


def apply_adapter(base: Mapping[str, Tensor], adapter: Adapter) -> dict[str, Tensor]:
    """`base` has Hugging Face's RoPE order, and a classifier even if that is the embedding."""
    base, scheme = {**base, **adapter.head}, adapter.base.peft_scheme
    tensors = dict(base)
    problems: list[Problem] = []
    modules: dict[str, dict[str, Tensor]] = {}
    trained: dict[str, tuple[str, Tensor]] = {}
    unknown = []
    for stored, tensor in adapter.tensors.items():
        name = stored.replace(".token_adapter.", ".")
        left_out = TOWERS.match(unwrap(name)) and not scheme.towers
        if left_out or re.fullmatch(adapter.base.family.DROPPED, unwrap(name)):
            continue  # as the base model's own are
        if isinstance(tensor, Stored) and tensor.dtype not in FLOAT_DTYPES:
            unknown.append(name)
        elif name.endswith(ROWS) and (
            table := _members(name.replace(ROWS, ".weight"), base, scheme)
        ):
            trained[table[0]] = (name, tensor)
        elif match := _PART.fullmatch(name):
            if modules.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
                raise refuse(f"there is more than one adapter for {match[1]}", _MERGE)
        elif members := _members(_SAVED_MODULE.sub("", name), base, scheme):
            with collect(problems):
                tensors |= _replacements(name, tensor, members, base)
        else:
            unknown.append(name)
    with collect(problems):
        tensors |= with_trained_tokens(tensors, trained, adapter.config)
    for module, parts in modules.items():
        if members := _members(f"{module}.weight", base, scheme):
            with collect(problems):
                tensors |= _merges(module, parts, members, tensors, adapter.config)
        elif scheme.canonical(f"{unwrap(module)}.weight") != "pooler":  # which no task then reads
            unknown.append(module)
    if unknown:
        message = f"the model has no place for the adapter's {some(unknown)}"
        problems.append(Problem(message, _WRONG_BASE))
    elif not modules and not trained:
        problems.append(Problem("the adapter has no LoRA tensors", "name a PEFT adapter's folder"))
    elif (
        not problems
        and "classifier" in scheme.outer.values()
        and tensors["embedding"].shape != tensors["classifier"].shape
    ):
        message = "the adapter resizes only one of the embedding and the classifier"
        problems.append(Problem(message, "train it with both in modules_to_save"))
    # A wrong base model fails alike in every layer.
    raise_errors({re.sub(r"layers\.\d+", "", p.message): p for p in problems[::-1]}.values())
    return tensors


def _members(stored: str, base: Mapping[str, Tensor], scheme: Scheme) -> list[str]:
    """The model's tensors that an adapter's tensor covers, in the order of their rows."""
    name = scheme.canonical(unwrap(stored)) or ""
    short = name.removesuffix(".bias").rpartition(".")[2]
    members = [name.replace(short, member) for member in FUSED.get(short, (short,))]
    return members if all(member in base for member in members) else []


def _split(tensor: Tensor, members: list[str], base: Mapping[str, Tensor]) -> list[Tensor]:
    counts = [base[member].shape[0] for member in members]
    return [Rows(tensor, sum(counts[:i]), count) for i, count in enumerate(counts)]


def _whole_shape(members: list[str], base: Mapping[str, Tensor]) -> tuple[int, ...]:
    return (sum(base[member].shape[0] for member in members), *base[members[0]].shape[1:])


def _replacements(
    name: str, tensor: Tensor, members: list[str], base: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    shape = _whole_shape(members, base)
    if members[0] in ("embedding", "classifier") and tensor.shape[1:] == shape[1:]:
        return {members[0]: tensor} if tensor.shape[0] else {}  # the vocabulary may have grown
    if tensor.shape != shape:
        message = f"the adapter's {name} is {list(tensor.shape)}, but the model's is {list(shape)}"
        raise refuse(message, _WRONG_BASE)
    return dict(zip(members, _split(tensor, members, base), strict=True))


def _merges(
    module: str,
    parts: Mapping[str, Tensor],
    members: list[str],
    base: Mapping[str, Tensor],
    config: Mapping[str, Any],
) -> dict[str, Tensor]:
    lengths = parts.get("magnitude_vector")
    if parts.keys() == {"embedding_A", "embedding_B"}:
        up: Tensor = Transposed(parts["embedding_A"])
        down: Tensor = Transposed(parts["embedding_B"])
    elif parts.keys() - {"magnitude_vector"} == {"A", "B"}:
        up, down = parts["B"], parts["A"]
    else:
        held = ", ".join(f"lora_{part}" for part in parts)
        raise refuse(f"the adapter's {module} has {held}, which edgemake cannot merge", _MERGE)
    shape, rank = _whole_shape(members, base), _setting(config, "r", "rank_pattern", module)
    if len(up.shape) == 2 and up.shape[1] != rank:
        raise refuse(
            f"adapter_config.json gives {module} the rank {rank:g}, but it has {up.shape[1]}",
            "use the adapter_config.json that was saved with these tensors",
        )
    fits = (up.shape, down.shape) == ((shape[0], rank), (rank, shape[-1])) and len(shape) == 2
    if not fits or (lengths is not None and lengths.shape != shape[:1]):
        raise refuse(
            f"the adapter's {module} is {list(up.shape)} x {list(down.shape)}, "
            f"but the model's is {list(shape)}",
            _WRONG_BASE,
        )
    stabilised = as_flag(config.get("use_rslora") or False)
    if stabilised is None:
        raise refuse("use_rslora in adapter_config.json is not true or false", "correct it")
    scale = _setting(config, "lora_alpha", "alpha_pattern", module)
    scale /= math.sqrt(rank) if stabilised else rank
    ups = _split(up, members, base)
    each = _split(lengths, members, base) if lengths else [None] * len(members)
    return {m: Merged(base[m], ups[i], down, scale, each[i]) for i, m in enumerate(members)}


def _setting(config: Mapping[str, Any], key: str, patterns: str, module: str) -> float:
    """As PEFT does it: the first pattern that matches the end of the module's name wins."""
    name = module.removeprefix("base_model.model.")
    try:
        stated = (config.get(patterns) or {}).items()
        matches = [value for text, value in stated if re.match(rf"(.*\.)?({text})$", name)]
    except (re.error, AttributeError) as error:
        message = f"{patterns} in adapter_config.json is not a map of regular expressions"
        raise refuse(message, "correct it") from error
    value = as_number(matches[0] if matches else config.get(key))
    if value is None or not 0 < value < 1e30:
        raise refuse(f"adapter_config.json has no positive number for {key}", "correct it")
    return value
