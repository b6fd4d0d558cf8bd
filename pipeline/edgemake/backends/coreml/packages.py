"""Reads the Core ML packages back out of a linked program."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import coremltools as ct
from coremltools.converters.mil.frontend.milproto.load import load
from executorch.backends.apple.coreml import executorchcoreml

from edgemake.backends.coreml.settings import MODEL, PACKAGE, ROOT
from edgemake.formats.pte.program import Program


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
