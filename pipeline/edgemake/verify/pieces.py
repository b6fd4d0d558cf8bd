"""Running a linked file a few parts at a time, where the machine cannot hold it whole."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgemake.formats.pte.program import read_program
from edgemake.graph.spec import Floats
from edgemake.linker.contract import read_constants
from edgemake.linker.pieces import write_piece
from edgemake.runtime.native import load_program


def run_in_pieces(
    path: Path,
    parts: Sequence[Mapping[str, Any]],
    feeds: Sequence[tuple[Sequence[int], int]],
    scratch: Path,
) -> Floats:
    """The logits after each of `feeds`, which are tokens and their first position.

    Each part takes every call in turn, and its outputs are kept for the parts after it.
    """
    program = read_program(path)
    forward, constants = program.method(), read_constants(program)
    chunk = forward["values"][forward["inputs"][0]]["val"]["sizes"][1]
    (vocab_size,) = constants["get_vocab_size"]
    calls, lasts = [], []
    for tokens, position in feeds:
        for at in range(0, len(tokens), chunk):
            arguments = torch.tensor([tokens[at : at + chunk]]), torch.tensor([position + at])
            calls.append(dict(zip(forward["inputs"], arguments, strict=True)))
        lasts.append(calls[-1])
    for done, part in enumerate(parts, 1):
        wanted = {*forward["outputs"], *(i for later in parts[done:] for i in later["inputs"])}
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            piece = Path(folder) / "piece.pte"
            write_piece(program, piece, slice(*part["steps"]), part["inputs"], part["outputs"])
            module = load_program(piece)
            for known in calls:
                given = module.forward([known[index] for index in part["inputs"]])
                known.update(zip(part["outputs"], map(torch.from_dlpack, given), strict=True))
                for index in known.keys() - wanted:
                    del known[index]
            del module
    rows = [known[forward["outputs"][0]].reshape(-1, vocab_size)[-1] for known in lasts]
    return np.stack([row.float().numpy() for row in rows])
