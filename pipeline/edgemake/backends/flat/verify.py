"""The verify stage of a flat file. It reads the file back as its runner would, and streams."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from edgemake.backends.flat.steps import FILE_NAME, FlatTarget
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem, VerificationError
from edgemake.formats.flat.constants import RS_ROPE_FAULT
from edgemake.formats.flat.header import pack_header
from edgemake.formats.flat.reader import FlatFile
from edgemake.graph.spec import Floats, Weights
from edgemake.runtime.bin_decoder import Decoder
from edgemake.runtime.bin_runner import BinRunner

_TOKENS = 24
# Of the logits' spread. Float sums in another order stay far below the first.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.25


def verify(job: Job[FlatTarget]) -> dict[str, Any]:
    spec, constants = job.params.spec, job.params.constants
    path, tensors = job.files["link"][FILE_NAME], open_tensors(job.files["tensors"], spec)
    try:
        file = FlatFile(path)
    except InputError as error:
        raise VerificationError(*error.problems) from None
    header, variant = file.header, job.params.header.variant
    planned = replace(job.params.header, tied=job.params.header.tied and header.tied)
    if (pack_header(header), header.group_size) != (pack_header(planned), planned.group_size):
        raise _failure("its header does not describe the model")
    _compare_weights(file, tensors, job)
    checks = [
        "the header describes the model, and the file's size is its layout's",
        f"every weight, decoded by {variant.runner}'s rule, equals the one that was to be stored",
    ]

    # The reference takes the model's own constants and RoPE order, the runner the file's.
    count = min(_TOKENS, header.seq_len)
    tokens = [
        int(token) for token in np.random.default_rng(0).integers(spec.vocab_size, size=count)
    ]
    expected = Decoder(spec, tensors.read).logits(tokens, 0, every=True)
    exact = BinRunner(path, constants, exact_activations=True).feed(tokens, 0, every=True)
    figures = {"logit_error": _compare_logits(exact, expected, _TOLERANCE, "")}
    checks.append(f"the logits at {count} positions equal those of the same weights in the model")
    if variant.encoding == "q8":
        rounded = BinRunner(path, constants).feed(tokens, 0, every=True)
        how = " with runq.c's int8 activations"
        figures["int8_logit_error"] = _compare_logits(rounded, expected, _INT8_TOLERANCE, how)
        checks.append(f"they stay close{how}")

    warnings = list(job.results["link"]["runtime"]["tokenizer_warnings"])
    return {
        "ran_on": f"edgemake's numpy reader of {variant.name}",
        "checks": checks,
        "not_checked": [f"{variant.program or variant.runner} itself was not run"],
        "warnings": warnings + ([RS_ROPE_FAULT] if variant.runner == "llama2.rs" else []),
        "figures": figures,
    }


def _compare_weights(file: FlatFile, tensors: Weights, job: Job[FlatTarget]) -> None:
    shapes = job.params.spec.shapes()
    work = [(name, rows) for name in shapes for rows in file.header.row_chunks(shapes[name])]

    def equal(item: tuple[str, slice]) -> bool:
        return np.array_equal(file.read(*item), tensors.read(*item))

    with ThreadPoolExecutor(job.threads) as pool:
        for done, ((name, _), same) in enumerate(zip(work, pool.map(equal, work), strict=True), 1):
            if not same:
                pool.shutdown(cancel_futures=True)
                raise _failure(f"{name} does not read back as it was to be stored")
            job.progress(done, len(work))


def _compare_logits(actual: Floats, expected: Floats, tolerance: float, how: str) -> float:
    if not np.isfinite(actual).all():
        raise _failure(f"its logits{how} are not finite", "check the checkpoint's weights")
    error = float(np.sqrt(np.mean(np.square(actual - expected))) / (expected.std() or 1))
    if not error <= tolerance:
        reason = f"its logits{how} are off by {error:.2g} of their spread, where {tolerance} passes"
        raise _failure(reason, "use a smaller quant.group_size" if how else None)
    return error


def _failure(reason: str, fix: str | None = None) -> VerificationError:
    fix = fix or "check the store's disk; if it happens again, report it with the recipe"
    return VerificationError(Problem(f"{FILE_NAME} failed verification: {reason}", fix))
