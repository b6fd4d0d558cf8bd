"""The verify stage: the real runtime runs the file, and the real text runner reads a prompt."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.formats.pte.program import read_program
from edgemake.graph.spec import Floats
from edgemake.linker.contract import read_constants
from edgemake.runtime.generate import TextRunner
from edgemake.runtime.native import do_without_torch, native_output, weights_cache
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer
from edgemake.verify.distance import relative_errors
from edgemake.verify.steps import Verification

Feeds = list[tuple[list[int], int]]  # tokens, and the position of their first

_PROMPT = "Hello! It's 2024:  où est 東京? 🙂\nYes"
_REPORT = "try export.link=false, and report this as a fault in edgemake with the recipe"
# The runtime's rounding is not the reference's, but is as large. These leave room for chance.
_TYPICAL, _WORST = 1.4, 4.0


def fail(message: str, fix: str = _REPORT, detail: str | None = None) -> NoReturn:
    raise VerificationError(Problem(f"verification failed: {message}", fix, detail))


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


def check_text_runner(path: Path, files: Mapping[str, Path], name: str, context: int) -> None:
    """The runner has a tokenizer of its own build, and tells only how many ids it gave."""
    tokenizer, prompt = load_tokenizer(files), _PROMPT
    while len(ids := tokenizer.opened(tokenizer.encode(prompt))) > max(context - 2, 1):
        prompt = prompt[:-1]
    if not prompt:
        fail("the context holds no prompt", "raise export.context_length")
    runner = TextRunner(path, files[name])
    counted = runner.generate(prompt, max_new_tokens=2, bos=tokenizer.adds_bos).prompt_tokens
    if counted != len(ids):
        fix = "give another form of this tokenizer as source.tokenizer"
        fail(f"the text runner splits a prompt into {counted} tokens, not {len(ids)}", fix)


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


def _feeds(tokens: list[int], decoded: int, prompts: Sequence[int], long: int) -> dict[str, Feeds]:
    """What the one loaded file is fed, in this order. Each text starts at position 0."""
    text, prefilled = np.resize(tokens, max(long, *prompts)).tolist(), len(tokens) - decoded
    other = tokens[::-1][:4]
    second = [(other[:-1], 0), (other[-1:], len(other) - 1)]
    steps = [([tokens[i]], i) for i in range(prefilled, len(tokens))]
    return {
        "fresh": second,
        "text": [(tokens[:prefilled], 0), *steps],
        "prompts": [(text[:length], 0) for length in prompts],
        # Too long for the reference: its last token is fed again alone, which takes other code.
        "long": [(text[:long], 0), (text[long - 1 : long], long - 1)] if long else [],
        "again": second,
    }


def _run(job: Job[Verification], path: Path, feeds: Mapping[str, Feeds]) -> dict[str, Floats]:
    calls = [call for group in feeds.values() for call in group]
    with native_output():
        if job.params.in_pieces:
            from edgemake.verify.pieces import run_in_pieces  # with torch

            linked = job.results["model"]
            parts = linked.get("adapters", {}).get(job.params.file, linked)["parts"]
            rows = run_in_pieces(path, parts, calls, job.out)
        else:
            do_without_torch()
            with weights_cache():
                runner = open_runner(path)
                rows = np.concatenate([runner.feed(*call) for call in calls])
    ends = np.cumsum([len(group) for group in feeds.values()])
    return dict(zip(feeds, np.split(rows, ends[:-1]), strict=True))


def _check_prompts(job: Job[Verification], got: Mapping[str, Floats], long: int) -> None:
    reference, precision = job.results["reference"], job.params.precision
    expected = np.load(job.files["reference"]["prompts.npy"])
    errors = relative_errors(got["prompts"], expected)
    found = [*zip(reference["prompts"], errors, reference["prompt_noise"], strict=True)]
    found += [(long, relative_errors(*got["long"]), 0)] if long else []
    for length, error, noise in found:
        if not error <= (limit := _WORST * (max(noise, reference["worst_noise"]) + precision)):
            fail(
                f"the runtime's logits are wrong after a prompt of {length} tokens",
                detail=f"The relative error is {error:.3g}; rounding explains at most {limit:.3g}.",
            )


@contextmanager
def _in_the_runtime() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        printed = "\n".join(getattr(error, "__notes__", ())).strip().splitlines()[-5:]
        fail("ExecuTorch cannot run the file", detail="\n".join([str(error), *printed]))


def prove_logits(job: Job[Verification]) -> dict[str, Any]:
    """Reads neither the tokenizer nor any metadata but the context length."""
    params, reference = job.params, job.results["reference"]
    tokens = np.load(job.files["reference"]["tokens.npy"]).tolist()
    expected = np.load(job.files["reference"]["logits.npy"])
    decoded, prompts = len(expected) - 1, reference["prompts"]
    (context,) = params.metadata["get_max_context_len"]
    long = params.long_prompt if params.long_prompt > max(prompts) else 0
    checks = [
        f"{'ran part by part: ' * params.in_pieces}prefilled {len(tokens) - decoded} tokens and "
        f"decoded {decoded}; the logits match the same weights in PyTorch",
        f"so do those after prompts of {', '.join(map(str, prompts))} tokens",
        *[f"a prompt of {long} tokens ends in the logits that decoding gives there"] * bool(long),
        "a second text gets the same logits after the first as on a fresh file",
    ]
    not_checked = ["running on a phone"]
    if (reached := max(len(tokens), long, *prompts)) < context:
        not_checked.append(f"prompts and positions past {reached} tokens, which take too long")
    with _in_the_runtime():
        got = _run(job, job.files["model"][params.file], _feeds(tokens, decoded, prompts, long))
    if (leak := relative_errors(got["again"], got["fresh"]).max()) > params.precision:
        detail = f"Its logits move by {leak:.3g} of their spread."
        fail("a second text from position 0 sees the state of the first", detail=detail)
    figures = compare(got["text"], expected, reference, params)
    _check_prompts(job, got, long)
    if "XnnpackBackend" in job.results["model"]["runtime"]["backends"] and not params.in_pieces:
        checks.append("XNNPACK's weights cache was on, as it is in the apps")
    return {
        "ran_on": "ExecuTorch's runtime, on the build machine's CPU",
        "checks": checks,
        "not_checked": not_checked,
        "warnings": noise_warnings(reference, expected.shape[1]),
        "figures": figures,
    }


def prove_file(job: Job[Verification]) -> dict[str, Any]:
    """Adds to the result of `prove_logits`, which may have run a file with other metadata."""
    params, proved = job.params, dict(job.results["logits"])
    path, (context,) = job.files["model"][params.file], params.metadata["get_max_context_len"]
    checks = [*proved["checks"], "the file returns the recipe's ids and context length"]
    not_checked = list(proved["not_checked"])
    do_without_torch()
    with _in_the_runtime():
        check_contents(path, params)
        if params.in_pieces:
            not_checked.append("the file as a whole and the C++ text runner, to save memory")
        elif "tokenizer" in job.files:
            name = job.results["tokenizer"]["file"]
            check_text_runner(path, job.files["tokenizer"], name, context)
            checks.append("the C++ text runner loads it with its tokenizer, and generates")
        else:
            with native_output():
                open_runner(path).feed([0], 0)
            not_checked.append("the C++ text runner and plain English, as there is no tokenizer")
    return proved | {"checks": checks, "not_checked": not_checked}


def verify(job: Job[Verification]) -> dict[str, Any]:
    return prove_file(replace(job, results={**job.results, "logits": prove_logits(job)}))
