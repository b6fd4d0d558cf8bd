"""llama2.rs: float, or 4-bit groups with activation order."""

from collections.abc import Iterator

from edgemake.backends.flat import limits, steps
from edgemake.backends.protocol import Estimate, Steps
from edgemake.errors import Problem
from edgemake.formats.flat.constants import RS_POSITIONS, describe_rust_settings, rust_settings
from edgemake.formats.flat.layout import RS_4BIT, RS_FLOAT, RS_GROUPS, Header
from edgemake.graph.layout import Format
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.backend import Llama2rsOptions


def _header(target: Target) -> Header:
    quantized = target.scheme == "gptq4"
    return Header(
        RS_4BIT if quantized else RS_FLOAT,
        *limits.header_sizes(target),
        seq_len=target.export.context_length,
        group_size=limits.blocks_group(target) if quantized else 0,
        norm_eps=limits.constants_of(target)["norm_eps"],
    )


def _check_packing(header: Header) -> Iterator[Problem]:
    if header.group_size not in RS_GROUPS:
        yield Problem(
            f"quant.group_size is {header.group_size}, which llama2.rs cannot be compiled for",
            "use 32, 64 or 128",
            key="quant.group_size",
        )
    if (rows := header.n_kv_heads * header.head_dim) % 8:
        message = f"k and v have {rows} rows, but llama2.rs packs zero points in eights"
        yield Problem(message, "choose quant=none", key="quant.scheme")


def _settings(header: Header) -> Problem:
    detail = None
    if header.seq_len != RS_POSITIONS:
        detail = f"SEQ_LEN is export.context_length; the stock runner has {RS_POSITIONS}."
    message = describe_rust_settings(rust_settings(header))
    return Problem(message, detail=detail, severity="note")


class Llama2rs:
    file_name = steps.FILE_NAME

    def check(self, target: Target) -> list[Problem]:
        assert isinstance(target.options, Llama2rsOptions)
        if refused := limits.check_kind(target):
            return refused
        header = _header(target)
        problems = [
            *limits.check_model(target, header),
            *limits.check_constants(target, header, target.options.allow_constants, ["rope_theta"]),
            *limits.check_settings(target),
        ]
        if target.scheme not in ("none", "gptq4"):
            return [limits.wrong_scheme(target, "llama2rs", "quant=none or quant=gptq4"), *problems]
        if header.variant is RS_4BIT:
            problems += _check_packing(header)
        problems += limits.check_formats(target, header, Format(4, header.group_size, affine=True))
        fails = any(problem.severity == "error" for problem in problems)
        return problems if fails else [*problems, _settings(header)]

    def estimate(self, target: Target) -> Estimate:
        return steps.estimate(_header(target))

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        return steps.plan_steps(target, _header(target), upstream)


BACKEND = Llama2rs()
