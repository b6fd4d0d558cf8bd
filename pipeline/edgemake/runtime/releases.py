"""ExecuTorch's releases, and the oldest one that has all that a file uses.

The tables are what each release's wheel has; tests/verify/test_old_runtimes.py holds them to it.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.formats.pte import wheel
from edgemake.formats.pte.flatbuffer import window
from edgemake.formats.pte.outline import read_outline

Needs = Mapping[str, str]  # what a file uses -> the release that brought it


@dataclass(frozen=True)
class Wheels:
    """The first wheels of a release. `torch` is given where they refuse the installed one."""

    executorch: str
    tokenizers: str
    torch: str | None = None


OLDER = {
    "1.0": Wheels("1.0.0", "1.0.1", "2.9.1"),
    "1.1": Wheels("1.1.0", "1.1.0", "2.11.0"),
    "1.2": Wheels("1.2.0", "1.2.0", "2.11.0"),
    "1.3": Wheels("1.3.1", "1.3.0", "2.12.0"),
    "1.4": Wheels("1.4.0", "1.4.0"),
    "1.5": Wheels("1.5.0", "1.5.0"),
}
CURRENT = "1.6"
RELEASES = (*OLDER, CURRENT)

# The operators, and XNNPACK's nodes, that 1.0 lacks.
ADDED = {
    "1.1": "aten::bitwise_left_shift.Tensor_Scalar_out aten::bitwise_left_shift.Tensor_out "
    "aten::bitwise_right_shift.Tensor_Scalar_out aten::bitwise_right_shift.Tensor_out "
    "aten::grid_sampler_2d.out XNNCopy XNNCos XNNSin",
    "1.2": "aten::_conj_physical.out",
    "1.3": "aten::_adaptive_avg_pool2d.out aten::var_mean.correction_out",
    "1.4": "et_copy::_d2h_copy.out et_copy::_h2d_copy.out executorch_prim::sym_int.Scalar "
    "executorch_prim::sym_ite.Scalar executorch_prim::sym_not.Scalar "
    "llama::channelwise_gated_delta_rule.out",
    "1.5": "llama::gated_delta_rule.out llama::quantized_moe_ffn.out",
    "1.6": "aten::_upsample_bicubic2d_aa.out aten::bucketize.Scalar_out aten::bucketize.Tensor_out "
    "aten::cummin.out XNNApproxGelu",
}
_SINCE = {name: release for release, names in ADDED.items() for name in names.split()}
_XNNPACK = "XnnpackBackend"


def release_of(version: str) -> str | None:
    """ "1.2" for 1.2 or 1.2.0. None for what is no release that edgemake knows."""
    match = re.fullmatch(r"v?(\d+\.\d+)(\.\d+)?", version.strip())
    return match[1] if match and match[1] in RELEASES else None


def newer_than(release: str, needs: Needs) -> dict[str, str]:
    later = RELEASES[RELEASES.index(release) + 1 :]
    return {what: since for what, since in needs.items() if since in later}


def oldest(needs: Needs) -> str:
    return max(needs.values(), key=RELEASES.index, default=RELEASES[0])


def operator_needs(names: Iterable[str]) -> dict[str, str]:
    return {f"the operator {name}": _SINCE[name] for name in sorted(names) if name in _SINCE}


def delegate_needs(backend: str) -> dict[str, str]:
    """Only XNNPACK's graphs are known to load in another release than the one that wrote them."""
    return {f"the {backend} delegate as ExecuTorch {CURRENT} compiles it": CURRENT}


def file_needs(runtime: Mapping[str, Any], traced: Path | None = None) -> dict[str, str]:
    """Of a link's "runtime". Only a file that ExecuTorch's compiler `traced` is read, since 1.0
    has every node of XNNPACK that edgemake writes itself."""
    needs = operator_needs({*runtime["operators"], *(_xnnpack_nodes(traced) if traced else ())})
    for backend in set(runtime["backends"]) - {_XNNPACK}:
        needs |= delegate_needs(backend)
    return needs


def xnnpack_node_kinds(schema: Path) -> list[str]:
    """In the order of their numbers, which start at 1."""
    union = schema.read_text().partition("union XNodeUnion {")[2].partition("}")[0]
    return re.findall(r"^\s*(XNN\w+)", union, re.MULTILINE)


def _xnnpack_nodes(path: Path) -> set[str]:
    parts = [part for method in read_outline(path).methods for part in method.delegates]
    numbers: set[int] = set()
    with path.open("rb") as file:
        for offset in {part.offset for part in parts if part.backend == _XNNPACK}:
            file.seek(offset)
            start, size = struct.unpack("<10xII", file.read(18))
            with window(file.fileno(), offset + start, size) as graph:
                numbers.update(node.scalar(0, "B") for node in graph.root().tables(1))
    kinds = xnnpack_node_kinds(wheel.wheel_file(wheel.XNNPACK_SCHEMA))
    return {kinds[number - 1] for number in numbers}
