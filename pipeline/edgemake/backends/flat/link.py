"""The link stage of a flat file: model.bin, tokenizer.bin and what the runner must provide."""

from dataclasses import replace
from typing import Any

import numpy as np

from edgemake.backends.flat.steps import FILE_NAME, FlatTarget
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.flat import tokenizer
from edgemake.formats.flat.constants import runner_changes, rust_settings
from edgemake.formats.flat.layout import Header
from edgemake.formats.flat.writer import write_flat
from edgemake.graph.spec import Weights
from edgemake.tokenizer.flat import Converted, convert_tokenizer


def link(job: Job[FlatTarget]) -> dict[str, Any]:
    spec, header, constants = job.params.spec, job.params.header, job.params.constants
    variant = header.variant
    tensors = open_tensors(job.files["tensors"], spec)
    # A calibrated method tunes a tied classifier apart from the embedding.
    if header.tied and header.group_size and not _tables_equal(header, tensors):
        header = replace(header, tied=False)
    write_flat(
        job.out / FILE_NAME, header, tensors, constants["rope_theta"], job.threads, job.progress
    )

    converted = Converted(None, ("tokenizer.bin is not written: the source has no tokenizer",))
    if "tokenizer" in job.files:
        converted = convert_tokenizer(
            job.files["tokenizer"],
            job.results["tokenizer"]["file"],
            spec.vocab_size,
            spell_bytes=variant.runner == "llama2.rs",
        )
    if converted.data:
        (job.out / tokenizer.FILE_NAME).write_bytes(converted.data)
    runtime = {
        "runner": variant.runner,
        "program": variant.program,
        "format": variant.name,
        "group_size": header.group_size or None,
        "context_length": header.seq_len,
        "constants": constants,
        "changes": runner_changes(variant.runner, constants),
        "tokenizer": tokenizer.FILE_NAME if converted.data else None,
        "tokenizer_warnings": list(converted.warnings),
    }
    return {"runtime": runtime | (rust_settings(header) if variant.runner == "llama2.rs" else {})}


def _tables_equal(header: Header, tensors: Weights) -> bool:
    return all(
        np.array_equal(tensors.read("embedding", rows), tensors.read("classifier", rows))
        for rows in header.row_chunks((header.vocab_size, header.dim))
    )
