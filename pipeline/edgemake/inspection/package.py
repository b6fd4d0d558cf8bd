"""A program as an app receives it: the .pte, what is in its delegates, and its .ptd."""

from dataclasses import dataclass, replace
from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.formats import sniff
from edgemake.formats.flat.header import looks_flat
from edgemake.formats.flat.tokenizer import looks_like_tokenizer
from edgemake.formats.pte.data_file import DataFile, data_beside, is_data_file, read_data_file
from edgemake.formats.pte.outline import (
    HEAD_BYTES,
    BadProgram,
    Delegate,
    Outline,
    is_program,
    read_outline,
)
from edgemake.inspection.codes import Code
from edgemake.inspection.delegates import Contents, read_contents

NATIVE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"!<arch>\n")
_BUILD = "build a program from it: edgemake build source.uri=PATH"
_PROFILE = "name the model file first, and give this file with --runtime"
_TOKENIZER = "name the model file first, and give this file with --tokenizer"


@dataclass(frozen=True)
class Package:
    """`data` is a Problem if there is a .ptd, but it cannot be read."""

    path: Path
    outline: Outline
    data: DataFile | Problem | None
    _contents: dict[tuple[str, int, int], Contents]

    def contents(self, delegate: Delegate) -> Contents:
        return self._contents[_identity(delegate)]

    @property
    def operators(self) -> list[str]:
        return sorted({name for method in self.outline.methods for name in method.operators})

    @property
    def external(self) -> dict[str, int]:
        """The size of each weight that the program needs and does not hold."""
        named = {key: size for part in self._contents.values() for key, size in part.keys.items()}
        found = {key: size for key, size in named.items() if key not in self.outline.named_data}
        for method in self.outline.methods:
            found |= {name: tensor.size for name, tensor in method.external_tensors.items()}
        return found

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        """They add up to the file's size: a byte of two kinds counts for the first."""
        outline = self.outline
        kinds = {
            "constants": outline.constants,
            "delegates": [(offset, size) for _, offset, size in self._contents],
            "named weights": outline.named_data.values(),
            "initial state": outline.initial_state,
            "program": [(0, outline.program_bytes)],
            "padding": [(0, outline.file_bytes)],
        }
        sizes: dict[str, int] = {}
        extents: list[tuple[int, int]] = []
        for kind, own in kinds.items():
            extents += own
            sizes[kind] = _covered(extents) - sum(sizes.values())
        return {kind: size for kind, size in sizes.items() if size}

    @property
    def planned_bytes(self) -> int:
        return sum(method.planned_bytes for method in self.outline.methods)

    @property
    def memory_bytes(self) -> int:
        """With every method loaded. A delegate's own workspace comes on top: no file states it."""
        return self.outline.file_bytes + sum(self.external.values()) + self.planned_bytes


def _covered(extents: list[tuple[int, int]]) -> int:
    total = end = 0
    for offset, size in sorted(extent for extent in extents if extent[1]):
        total += max(0, offset + size - max(offset, end))
        end = max(end, offset + size)
    return total


def _identity(delegate: Delegate) -> tuple[str, int, int]:
    return delegate.backend, delegate.offset, delegate.size


def read_package(path: Path, data: Path | None = None) -> Package:
    """`data` defaults to the .ptd of the same name, if there is one. Raises BadProgram."""
    with path.open("rb") as file:
        if not is_program(head := file.read(HEAD_BYTES)):
            error = BadProgram(describe_other(path))
            error.code = Code.InvalidArgument if len(head) < HEAD_BYTES else Code.InvalidProgram
            raise error
        outline = read_outline(path)
        parts = {_identity(part): part for method in outline.methods for part in method.delegates}
        if sum(part.size for part in parts.values()) > outline.file_bytes:
            message = f"{path.name} is damaged: its delegates overlap"
            raise BadProgram(Problem(message, "copy or export the file again", where=str(path)))
        contents = {key: read_contents(file.fileno(), part) for key, part in parts.items()}
    package = Package(path, outline, None, contents)
    if data is None and package.external:
        data = data_beside(path)
    try:
        return replace(package, data=read_data_file(data) if data else None)
    except InputError as error:
        return replace(package, data=error.problems[0])


def describe_other(path: Path) -> Problem:
    """For a file that does not start as a .pte does."""

    def problem(what: str, fix: str, detail: str | None = None) -> Problem:
        return Problem(
            f"{path.name} is {what}, not an ExecuTorch program", fix, detail, where=where
        )

    where = str(path)
    with path.open("rb") as file:
        head = file.read(512)
    if is_data_file(head):
        return problem("the weights of a program (.ptd)", "name the .pte that goes with it")
    if head and looks_flat(path):
        return problem("a llama2.c or llama2.rs model", "build the model with backend=xnnpack")
    try:
        sniff.read_head(path.name, path)
    except InputError as error:
        found = error.problems[0]
        is_model = "source.uri" in (found.fix or "")
        fix = "build a .pte from the checkpoint that it was made from" if is_model else found.fix
        return Problem(found.message, fix, where=where)
    container = sniff.container(head)
    if head.startswith(NATIVE_CODE) or path.suffix in (".aar", ".apk", ".aab"):
        return problem("an app or a library", _PROFILE)
    if container == "safetensors":
        return problem("a safetensors checkpoint", _BUILD)
    if container == "pickle" or (container == "zip" and b"data.pkl" in head):
        return problem("a PyTorch checkpoint", _BUILD)
    if container == "zip":
        return problem("a zip archive", "unpack it, and name the model inside")
    if "token" in path.name.lower() or looks_like_tokenizer(path):
        return problem("a tokenizer", _TOKENIZER)
    what = "a JSON file" if container == "json" else "of no kind that edgemake knows"
    return problem(what, "name a .pte, a .ptd, a .bin or an artifact's folder", sniff.excerpt(head))
