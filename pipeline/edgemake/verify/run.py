"""The verify stage: the real runtime runs the file, and the real text runner reads a prompt."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from edgemake.engine.task import Job
from edgemake.errors import Problem, VerificationError
from edgemake.formats.pte.program import read_program
from edgemake.graph.spec import Floats
from edgemake.linker.contract import read_constants
from edgemake.runtime.generate import TextRunner
from edgemake.runtime.native import do_without_torch, native_output
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer
from edgemake.verify.distance import relative_errors
from edgemake.verify.tasks import Verification

_PROMPT = "Hello, world! It's 2024: what is the capital of France?"
_REPORT = "try export.link=false, and report this as a fault in edgemake with the recipe"
# The runtime's rounding is not the reference's, but is as large. These leave room for chance.
_TYPICAL, _WORST = 1.4, 4.0


def fail(message: str, fix: str = _REPORT, detail: str | None = None) -> NoReturn:
    raise VerificationError(Problem(f"verification failed: {message}", fix, detail))


def _run(path: Path, tokens: list[int], count: int) -> Floats:
    runner, prefilled = open_runner(path), len(tokens) - count + 1
    rows = [runner.feed(tokens[:prefilled], 0)]
    rows += [runner.feed([tokens[i]], i) for i in range(prefilled, len(tokens))]
    return np.concatenate(rows)


def compare(
    got: Floats, expected: Floats, noise: Mapping[str, Any], params: Verification
) -> dict[str, float]:
    if not noise["finite"]:
        fail("these weights overflow even in float32", "check the checkpoint and its params")
    if got.shape != expected.shape:
        fail(f"the logits have the shape {got.shape}, not {expected.shape}")
    if not np.isfinite(got).all():
        fix = "use export.dtype=fp32" if params.dtype == "fp16" else _REPORT
        fail(f"the runtime's {params.dtype} logits hold NaN or infinity", fix)
    errors = relative_errors(got, expected)
    figures = {
        "typical_error": float(np.median(errors)),
        "typical_limit": _TYPICAL * noise["noise"] + params.precision,
        "worst_error": float(errors.max()),
        "worst_limit": _WORST * (noise["worst_noise"] + params.precision),
    }
    for kind in ("typical", "worst"):
        if (error := figures[f"{kind}_error"]) > (limit := figures[f"{kind}_limit"]):
            fail(
                "the runtime's logits are not those of the same weights in PyTorch",
                _REPORT if params.dtype == "fp32" else "use export.dtype=fp32",
                f"The {kind} relative error is {error:.3g}; rounding explains at most {limit:.3g}.",
            )
    return figures


def check_contents(path: Path, params: Verification) -> None:
    program = read_program(path)
    found = read_constants(program)
    for name, expected in params.metadata.items():
        if found.get(name, []) != expected:
            fail(f"{name} returns {found.get(name)}, not {expected}")
    for key, blob in program.named_data.items():
        digest = key.removeprefix("scale_")
        if len(digest) == 64 and blob.digest != digest:
            fail(f"the weight {key} does not have the digest that it is named after")


def check_text_runner(path: Path, files: Mapping[str, Path], name: str, context: int) -> None:
    tokenizer, prompt = load_tokenizer(files), _PROMPT
    while len(tokenizer.encode(prompt)) > context - 2:
        prompt = prompt[:-1]
    if not prompt:
        fail("the context holds no prompt", "raise export.context_length")
    fix = "give another form of this tokenizer as source.tokenizer"
    counted = TextRunner(path, files[name]).generate(prompt, max_new_tokens=2).prompt_tokens
    # Whether the C++ tokenizer adds a BOS of its own depends on the tokenizer's form.
    plain = len(tokenizer.encode(prompt))
    if counted not in (plain, plain + tokenizer.adds_bos):
        fail(f"the text runner splits a prompt into {counted} tokens, and {name} into {plain}", fix)


def noise_warnings(reference: Mapping[str, Any], vocab_size: int) -> list[str]:
    """A warning if the reference stage found the model no better than chance at plain English."""
    loss, chance = reference["english_loss"], math.log(vocab_size)
    if loss is None or loss < 0.9 * chance:
        return []
    return [
        "this model predicts plain English no better than chance. Likely causes: untrained "
        "weights, another model's tokenizer, a wrong n_heads or rope_theta, q and k saved in the "
        "other RoPE order, or too coarse a quantization"
    ]


def verify(job: Job[Verification]) -> dict[str, Any]:
    path, params, reference = job.files["model"]["model.pte"], job.params, job.results["reference"]
    tokens = np.load(job.files["reference"]["tokens.npy"]).tolist()
    expected = np.load(job.files["reference"]["logits.npy"])
    decoded = len(expected) - 1
    checks = [
        f"prefilled {len(tokens) - decoded} tokens and decoded {decoded}; the logits match the "
        "same weights in PyTorch",
        "the file returns the recipe's ids and context length",
    ]
    not_checked = ["running on a phone"]
    try:
        with native_output():
            if params.in_pieces:
                from edgemake.verify.pieces import run_in_pieces  # with torch

                parts = job.results["model"]["parts"]
                got = run_in_pieces(path, parts, tokens, len(expected), job.out)
            else:
                do_without_torch()
                got = _run(path, tokens, len(expected))
        figures = compare(got, expected, reference, params)
        check_contents(path, params)
        if params.in_pieces:
            checks[0] = f"ran part by part: {checks[0]}"
            not_checked.append("the file as a whole and the C++ text runner, for lack of memory")
        elif "tokenizer" in job.files:
            (context,) = params.metadata["get_max_context_len"]
            check_text_runner(
                path, job.files["tokenizer"], job.results["tokenizer"]["file"], context
            )
            checks.append(
                "the C++ text runner loads it with its tokenizer, and splits a prompt "
                "as the reference tokenizer does"
            )
        else:
            not_checked.append("the C++ text runner and plain English, as there is no tokenizer")
    except RuntimeError as error:
        printed = "\n".join(getattr(error, "__notes__", ())).strip().splitlines()[-5:]
        fail("ExecuTorch cannot run the file", detail="\n".join([str(error), *printed]))
    return {
        "ran_on": "ExecuTorch's runtime, on the build machine's CPU",
        "checks": checks,
        "not_checked": not_checked,
        "warnings": noise_warnings(reference, expected.shape[1]),
        "figures": figures,
    }
