"""The calibrate stage for a text of the user's: its first tokens, cut into windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem
from edgemake.quant.calibration_params import FILE_NAME, TextParams, windows_of
from edgemake.tokenizer import whole
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import read_start, read_tokens

_CHARACTERS = 16  # to a token, at most


def _check_length(ids: Sequence[int], wanted: int) -> None:
    if len(ids) < wanted:
        fix = "give a longer text, or remove quant.calibration.text to let a language model write"
        raise InputError(
            Problem(
                f"quant.calibration.text has {len(ids)} tokens, "
                f"but quant.calibration.tokens is {wanted}",
                f"{fix}; or set quant.calibration.tokens={len(ids)}" if len(ids) > 1 else fix,
                key="quant.calibration.text",
            )
        )


def read_text(job: Job[TextParams]) -> dict[str, Any]:
    params, tokenizer = job.params, load_tokenizer(job.files["tokenizer"])
    ids = read_tokens(job.files["text"]["text"], tokenizer, params.tokens, jsonl=params.jsonl)
    _check_length(ids, params.tokens)
    count, length = windows_of(params.tokens, params.longest)
    tokens = np.array(ids[: count * length], np.int64).reshape(count, length)
    if tokenizer.bos_id is not None and params.bos_id is not None:
        tokens[tokens[:, 1 % length] != tokenizer.bos_id, 0] = tokenizer.bos_id  # never two
    np.save(job.out / FILE_NAME, tokens)
    return {"windows": count, "length": length}


def read_whole_texts(job: Job[tuple[int, int, int]]) -> dict[str, Any]:
    """Each window lies between the special tokens of a whole text. With no text, it is random."""
    wanted, length, seed = job.params
    tokenizer = whole.open_tokenizer(job.files["tokenizer"][whole.FILE_NAME], wanted + length)
    form = tokenizer.encode("a")
    marks = form.special_tokens_mask
    opening, closing = form.ids[: marks.index(0)], form.ids[len(marks) - marks[::-1].index(0) :]
    ids = np.random.default_rng(seed).integers(0, tokenizer.get_vocab_size(), wanted).tolist()
    for path in job.files.get("text", {}).values():
        text = read_start(path, _CHARACTERS * wanted).encode(errors="replace").decode()
        _check_length(ids := tokenizer.encode(text, add_special_tokens=False).ids, wanted)
    count, length = windows_of(wanted, max(1, length - len(opening) - len(closing)))
    rows = [[*opening, *ids[at * length : (at + 1) * length], *closing] for at in range(count)]
    np.save(job.out / FILE_NAME, np.array(rows, np.int64))
    return {"windows": count, "length": len(rows[0])}
