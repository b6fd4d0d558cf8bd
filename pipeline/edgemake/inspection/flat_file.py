"""What a flat file is, what it needs of its runner, and why that runner would get it wrong."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.formats.flat import tokenizer
from edgemake.formats.flat.constants import describe_rust_settings, rust_settings, show
from edgemake.formats.flat.header import stated_kv_heads
from edgemake.formats.flat.layout import STOCK_THETA
from edgemake.formats.flat.reader import FlatFile


@dataclass(frozen=True)
class FlatReport:
    path: Path
    format: str
    runner: str
    program: str | None  # the stock program that reads it
    file_bytes: int
    params: dict[str, Any]  # in Meta's names; norm_eps only where the file has it
    parameters: int
    tied: bool
    group_size: int | None
    table_theta: float | None  # of the stored RoPE tables, which the runners ignore
    bytes_by_kind: dict[str, int]
    compile_settings: dict[str, Any] | None
    problems: tuple[Problem, ...]


def inspect_flat(path: Path) -> FlatReport:
    """Raises InputError for a file that is truncated or mislabelled."""
    file = FlatFile(path)
    header, variant = file.header, file.header.variant
    is_rust = variant.runner == "llama2.rs"
    names = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size")
    params = {name: getattr(header, name) for name in names} | {"max_seq_len": header.seq_len}
    sizes, start, parameters = {"header": variant.header_bytes}, variant.header_bytes, 0
    for record in header.records():
        sizes[record.kind], start = sizes.get(record.kind, 0) + record.end - start, record.end
        parameters += 0 if record.kind in ("cos", "sin") else math.prod(record.shape)
    return FlatReport(
        path=path,
        format=variant.name,
        runner=variant.runner,
        program=variant.program,
        file_bytes=start,
        params=params | ({"norm_eps": header.norm_eps} if is_rust else {}),
        parameters=parameters,
        tied=header.tied,
        group_size=header.group_size or None,
        table_theta=file.table_theta(),
        bytes_by_kind=sizes,
        compile_settings=rust_settings(header) if is_rust else None,
        problems=(*_findings(file), *_check_tokenizer(path, header.vocab_size)),
    )


def _findings(file: FlatFile) -> list[Problem]:
    header, problems = file.header, []
    if header.variant.program is None:
        fix = "build it with quant=none or quant=q8_0, and without backend.version"
        problems.append(Problem("neither run.c nor runq.c reads v1", fix, severity="warning"))
    if (theta := file.table_theta()) not in (None, STOCK_THETA):
        message = (
            f"its RoPE tables have theta {show(theta)}, but the stock {header.variant.runner} "
            f"ignores them and takes {show(STOCK_THETA)}"
        )
        problems.append(Problem(message, "change theta in the runner", severity="warning"))
    if (stated := stated_kv_heads(file.path, header)) != header.n_kv_heads:
        message = f"its header says n_kv_heads is {stated}, but its size says {header.n_kv_heads}"
        detail = "llama2.rs's exporter writes n_heads there, and its runner ignores the field."
        problems.append(Problem(message, detail=detail, severity="note"))
    return problems


def _check_tokenizer(model: Path, vocab_size: int) -> list[Problem]:
    path = model.with_name(tokenizer.FILE_NAME)
    if not path.is_file():
        return []
    try:
        count = len(tokenizer.read_pieces(path))
    except InputError as error:
        return list(error.problems)
    if count == vocab_size:
        return []
    message = f"{path.name} beside it has {count} tokens, but the model has {vocab_size}"
    return [Problem(message, "give the runner this model's own tokenizer", severity="warning")]


def describe(report: FlatReport) -> str:
    """The report as lines for people, without its problems."""
    groups = f" in groups of {report.group_size}" if report.group_size else ""
    largest = sorted(report.bytes_by_kind.items(), key=lambda item: -item[1])[:4]
    rows = {
        "format": report.format + groups,
        "read by": report.program or "no stock runner",
        "size": f"{report.file_bytes:,} bytes, as its layout says",
        "model": ", ".join(f"{name} {show(value)}" for name, value in report.params.items()),
        "weights": f"{report.parameters:,}; the classifier is "
        + ("the embedding" if report.tied else "separate"),
        "largest": ", ".join(f"{kind} {size / report.file_bytes:.0%}" for kind, size in largest),
    }
    if report.compile_settings:
        rows["needs"] = describe_rust_settings(report.compile_settings)
    return "\n".join([str(report.path), *(f"  {key:<8} {text}" for key, text in rows.items())])
