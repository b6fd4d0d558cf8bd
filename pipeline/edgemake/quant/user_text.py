"""The calibrate stage for a text of the user's: its first tokens, cut into windows."""

from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem
from edgemake.quant.calibration_params import FILE_NAME, TextParams, windows_of
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import read_tokens


def read_text(job: Job[TextParams]) -> dict[str, Any]:
    params, tokenizer = job.params, load_tokenizer(job.files["tokenizer"])
    ids = read_tokens(job.files["text"]["text"], tokenizer, params.tokens, jsonl=params.jsonl)
    if len(ids) < params.tokens:
        fix = "give a longer text, or remove quant.calibration.text to let the model write one"
        raise InputError(
            Problem(
                f"quant.calibration.text has {len(ids)} tokens, "
                f"but quant.calibration.tokens is {params.tokens}",
                f"{fix}; or set quant.calibration.tokens={len(ids)}" if len(ids) > 1 else fix,
                key="quant.calibration.text",
            )
        )
    count, length = windows_of(params.tokens, params.longest)
    tokens = np.array(ids[: count * length], np.int64).reshape(count, length)
    if tokenizer.bos_id is not None and params.bos_id is not None:
        tokens[tokens[:, 1 % length] != tokenizer.bos_id, 0] = tokenizer.bos_id  # never two
    np.save(job.out / FILE_NAME, tokens)
    return {"windows": count, "length": length}
