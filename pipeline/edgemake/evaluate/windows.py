"""The stage that cuts a text into the independent windows that are scored."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import refuse
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import read_tokens


@dataclass(frozen=True)
class WindowParams:
    tokens: int
    window: int
    bos_id: int | None  # opens each window, if the tokenizer opens every text so


def cut(job: Job[WindowParams]) -> dict[str, Any]:
    """tokens.npy is int64 [windows, length]. Zeros follow the last of the real "tokens"."""
    params = job.params
    tokenizer = load_tokenizer(job.files["tokenizer"])
    ((name, path),) = job.files["text"].items()
    ids = read_tokens(path, tokenizer, params.tokens, jsonl=name.endswith(".jsonl"))
    lead = [params.bos_id] if tokenizer.adds_bos and params.bos_id is not None else []
    flat: list[int] = []
    taken = 0
    while taken < len(ids):
        opening = [] if ids[taken] in lead else lead  # a chat template may have written it
        piece = ids[taken : taken + params.window - len(opening)]
        flat += opening + piece
        taken += len(piece)
    flat = flat[: params.tokens]
    if len(flat) < 2:
        message = "the text has too few tokens to score"
        raise refuse(message, "give a longer text", key="eval.text", where=path)
    length = min(params.window, len(flat))
    padded = np.array(flat + [0] * (-len(flat) % length), np.int64)
    np.save(job.out / "tokens.npy", padded.reshape(-1, length))
    return {"tokens": len(flat)}
