"""The verify stage: Qualcomm's emulator runs the file, in few calls because each is slow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemake.backends.qnn import OUT_OF_RANGE
from edgemake.engine.step import Job
from edgemake.errors import fail
from edgemake.graph.spec import Floats
from edgemake.runtime.open import running
from edgemake.runtime.pte_runner import PteRunner
from edgemake.verify import logits as shared
from edgemake.verify.distance import relative_errors
from edgemake.verify.steps import Verification

_CONTINUED = 32
_WORST = 4.0  # times the typical error's limit


def _feed(runner: PteRunner, tokens: Sequence[int], first: int) -> dict[int, Floats]:
    """Logits by position, from `first` on: a prompt, one decoded token, then a second prompt."""
    ends = dict.fromkeys(min(first + count, len(tokens)) for count in (1, 2, 2 + _CONTINUED))
    found: dict[int, Floats] = {}
    start = 0
    for end in ends:
        every = runner.signature.all_logits and start > 0
        rows = runner.feed(tokens[start:end], start, every=every)
        found.update(zip(range(end - len(rows), end), rows, strict=True))
        start = end
    return found


def run(job: Job[Verification]) -> dict[str, Any]:
    path = job.files["model"]["model.pte"]
    tokens = np.load(job.files["reference"]["tokens.npy"]).tolist()
    expected = np.load(job.files["reference"]["logits.npy"])
    first, limit = len(tokens) - len(expected), job.params.precision
    with running(path):
        got = _feed(PteRunner(path), tokens, first)
    errors = relative_errors(np.stack(list(got.values())), expected[np.array(list(got)) - first])
    typical, worst = float(np.median(errors)), float(errors.max())
    if not (typical <= limit and worst <= _WORST * limit):  # true of NaN too
        fail(
            "the NPU's logits are not those of its weights in PyTorch",
            OUT_OF_RANGE,
            f"The relative error is typically {typical:.3g} and at worst {worst:.3g}; the limits "
            f"are {limit:.3g} and {_WORST * limit:.3g}. Activations may have left the range of "
            "fp16, or the ranges that calibration found.",
        )
    shared.check_contents(path, job.params)
    checks = [
        f"fed {max(got) + 1} tokens as a prompt, a decoded token and a second prompt; the logits "
        "match the same weights in PyTorch",
        "the file returns the recipe's ids and context length",
    ]
    not_checked = ["running on a phone, and so its speed and memory there"]
    if "tokenizer" in job.files:
        (context,) = job.params.metadata["get_max_context_len"]
        name = job.results["tokenizer"]["file"]
        with running(path):
            shared.check_text_runner(path, job.files["tokenizer"], name, context)
        checks.append("the C++ text runner loads it with its tokenizer, and generates")
    else:
        not_checked.append("the C++ text runner and plain English, as there is no tokenizer")
    return {
        "ran_on": "the emulator",
        "checks": checks,
        "not_checked": not_checked,
        "warnings": shared.noise_warnings(job.results["reference"], expected.shape[1]),
        "figures": {"typical_error": typical, "typical_limit": limit, "worst_error": worst},
    }
