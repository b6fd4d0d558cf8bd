"""How a checkpoint that is quantized already says that it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from edgemake.errors import InputError, refuse
from edgemake.formats.discover import Files, bare, own_files, weight_names
from edgemake.formats.faults import damaged
from edgemake.formats.flat.header import looks_flat, read_header
from edgemake.formats.json_file import read_json

# In rising order of authority.
CONFIG_FILES = ("quant_config.json", "quantize_config.json", "config.json")
_ALIASES = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}
_MUST_AGREE = ("quant_method", "bits", "group_size", "checkpoint_format")
_USE_FLOAT = "build from the float checkpoint that it was made from"


@dataclass(frozen=True)
class Packing:
    """`zeros` says how zero points are stored: as they are, less one each, or less one each by a
    subtraction on the whole word, in which a zero point of 0 borrows from its neighbour."""

    method: str  # the format's usual name, such as GPTQ
    bits: int
    group_size: int | None  # None: one scale a row
    symmetric: bool
    activation_order: bool
    kinds: tuple[str, ...] = ()  # which matrices are quantized
    zeros: Literal["plain", "less one", "word less ones"] = "plain"
    values: Literal["integers", "offset", "fp8"] = "integers"  # "offset": plus a float a group
    scale_dtype: str | None = None
    negative_scales: bool = False  # with which a group's largest weight is -8, whatever its sign
    # Where each matrix has a format of its own, this replaces `kinds`.
    matrices: Mapping[str, "Packing"] = field(default_factory=dict, compare=False)

    def of(self, name: str) -> "Packing":
        return self.matrices.get(name, self)

    def covers(self, name: str) -> bool:
        if self.matrices:
            return name in self.matrices
        return name.rpartition(".")[2] in self.kinds

    def __str__(self) -> str:
        groups = f"in groups of {self.group_size}" if self.group_size else "with a scale a row"
        return f"{self.bits}-bit {self.method} {groups}"


def config_names(files: Files) -> list[str]:
    """The files of the set that `find_packing` reads."""
    names = (role + name for role in ("", "params/") for name in CONFIG_FILES)
    return [name for name in names if name in files]


def find_packing(files: Files) -> Packing | None:
    """None for a float checkpoint. Raises InputError for a method that cannot be read."""
    for name in weight_names(own_files(files)):
        if looks_flat(files[name]):
            header = read_header(files[name])
            variant, int8 = header.variant, header.variant.encoding == "q8"
            if not header.group_size:
                return None
            bits = 8 if int8 else 4
            return Packing(variant.runner, bits, header.group_size, int8, not int8, variant.encoded)
    config: dict[str, Any] = {}
    origin: dict[str, str] = {}
    for name in config_names(files):
        for key, value in _section(name, files).items():
            if key in _MUST_AGREE and str(config.get(key, value)).lower() != str(value).lower():
                raise refuse(
                    f"{key} is {config[key]} in {origin[key]}, but {value} in {name}",
                    "correct the file that is wrong, or remove it",
                )
            config[key], origin[key] = value, name
    return _Config(config, origin).packing() if config else None


def _section(name: str, files: Files) -> dict[str, Any]:
    section = read_json(name, files[name])
    if bare(name) == "config.json":
        section = {} if "quantization" in section else section.get("quantization_config") or {}
    if not isinstance(section, dict):
        raise damaged(name, "its quantization settings are not a JSON object")
    if section.get("quant_method") in ("torchao", "compressed-tensors"):
        return {}  # as for MLX's "quantization", `quantizers` reads them from the tensors
    return {_ALIASES.get(key, key): value for key, value in section.items() if value is not None}


@dataclass(frozen=True)
class _Config:
    values: Mapping[str, Any]
    origin: Mapping[str, str]

    def packing(self) -> Packing:
        awq = "zero_point" in self.values
        method = self._choice("quant_method", "awq" if awq else "gptq", ("gptq", "awq"))
        if "bits" not in self.values:
            name = next(iter(self.origin.values()))
            raise refuse(f"{name} does not say how many bits a weight has", 'add "bits": 4')
        bits = int(self._choice("bits", "", ("4",) if method == "awq" else ("2", "4", "8")))
        self._choice("pack_dtype", "int32", ("int32",))
        for key in ("dynamic", "rotation", "adapter", "is_marlin_format"):
            if self.values.get(key):
                raise self._unsupported(key, "checkpoints without it")
        group = self._group_size()
        if method == "awq":
            self._choice("version", "gemm", ("gemm",))
            self._choice("checkpoint_format", "gemm", ("gemm",))
            symmetric = self._flag("sym", not self._flag("zero_point", True))
            return Packing("AWQ", bits, group, symmetric, False)
        zeros: Literal["plain", "less one", "word less ones"] = "plain"
        if self._choice("checkpoint_format", "gptq", ("gptq", "gptq_v2")) == "gptq":
            meta = self.values.get("meta")
            quantizer = str(meta.get("quantizer")) if isinstance(meta, dict) else ""
            zeros = "word less ones" if "gptqmodel" in quantizer.lower() else "less one"
        # Static groups are fixed before the columns are reordered, so they stay consecutive.
        ordered = self._flag("desc_act", False) and not self._flag("static_groups", False)
        symmetric = self._flag("sym", True)
        return Packing("GPTQ", bits, group, symmetric, ordered and bool(group), zeros=zeros)

    def _group_size(self) -> int | None:
        text = str(self.values.get("group_size", -1)).strip().removesuffix(".0")
        if text != "-1" and not (text.isdecimal() and int(text)):
            raise self._unsupported("group_size", "a positive number, or -1")
        return None if text == "-1" else int(text)

    def _choice(self, key: str, default: str, choices: tuple[str, ...]) -> str:
        value = str(self.values.get(key, default)).strip().lower().removesuffix(".0")
        if value not in choices:
            raise self._unsupported(key, " or ".join(choices))
        return value

    def _flag(self, key: str, default: bool) -> bool:
        return self._choice(key, str(default), ("true", "false", "1", "0")) in ("true", "1")

    def _unsupported(self, key: str, wanted: str) -> InputError:
        message = f"{key} is {self.values[key]!r} in {self.origin[key]}; edgemake reads {wanted}"
        return refuse(message, _USE_FLOAT)
