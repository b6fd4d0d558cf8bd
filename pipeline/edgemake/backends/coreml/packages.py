"""Writes a Core ML package as the blob that ExecuTorch's delegate unpacks, and reads those back."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import coremltools as ct
from coremltools.converters.mil.frontend.milproto.load import load
from executorch.backends.apple.coreml import executorchcoreml

from edgemake.backends.coreml import MODEL, PACKAGE, ROOT
from edgemake.formats.pte.program import Program


def _append(path: Path, file: BinaryIO, nodes: list[dict[str, Any]]) -> int:
    """A folder's node follows those of its children. Returns the node's index."""
    children, region = {}, {"offset": 0, "size": 0}
    if path.is_dir():
        children = {child.name: _append(child, file, nodes) for child in sorted(path.iterdir())}
    else:
        region = {"offset": file.tell(), "size": path.stat().st_size}
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)
    kind = int(path.is_dir())
    nodes.append({"children": children, "dataRegion": region, "kind": kind, "name": path.name})
    return len(nodes) - 1


def write_archive(folder: Path, path: Path) -> None:
    """The files' bytes, then an index in JSON that is read backwards from the end.

    ExecuTorch's own writer holds it all in memory, and orders files as the file system lists them,
    so equal builds would differ between machines.
    """
    nodes: list[dict[str, Any]] = []
    with path.open("wb") as file:
        _append(folder, file, nodes)
        file.write(json.dumps({"nodes": nodes}, separators=(",", ":")).encode()[::-1])


def packages(program: Program) -> Iterator[Path]:
    """Each delegate's package in turn, in a folder that lasts until the next is asked for."""
    for delegate in program.method()["delegates"]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            blob = program.delegate_data(delegate).read()
            executorchcoreml.unflatten_directory_contents(blob, str(folder))
            yield folder / ROOT / PACKAGE


def read_function(package: Path) -> Any:
    """Its MIL function. Loading it checks the types and shapes of every operation."""
    spec = ct.utils.load_spec(str(package / MODEL))
    weights = (package / MODEL).with_name("weights")
    return load(spec, spec.specificationVersion, str(weights)).functions["main"]


def matrix_of(linear: Any) -> Any:
    """The floats that Core ML unpacks a linear operation's weights to."""
    weight = linear.weight
    return weight.op.materialized_val_inference() if weight.val is None else weight.val
