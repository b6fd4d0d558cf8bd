"""The file that says which tokens of its source a cut vocabulary has."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.faults import damaged
from edgemake.formats.json_file import read_json


@dataclass(frozen=True)
class Kept:
    """The file's token i is the source's `ids[i]`."""

    ids: tuple[int, ...]
    source_size: int

    @property
    def order(self) -> NDArray[np.int64]:
        """All of the source's ids, the kept ones first. A whole model with its rows in this order
        takes the file's ids, and its first logits are those of the file's tokens."""
        return np.concatenate([self.ids, np.setdiff1d(np.arange(self.source_size), self.ids)])


def write_kept(path: Path, ids: Sequence[int], source_size: int) -> None:
    document = {"source_vocab_size": source_size, "source_ids": ids}
    path.write_text(json.dumps(document, separators=(",", ":")))


def read_kept(path: Path) -> Kept:
    match read_json(path.name, path):
        case {"source_vocab_size": int(size), "source_ids": list(ids)} if size < 1 << 24 and ids:
            if all(type(each) is int and 0 <= each < size for each in ids):
                return Kept(tuple(ids), size)
    raise damaged(path.name, "it does not list ids of the source's tokens")
