"""llama2.rs: float, or 4-bit groups with activation order."""

from collections.abc import Iterator

from edgemake.backends.flat import limits
from edgemake.backends.flat.steps import FlatBackend
from edgemake.errors import Problem
from edgemake.formats.flat.constants import RS_POSITIONS, describe_rust_settings, rust_settings
from edgemake.formats.flat.layout import RS_4BIT, RS_FLOAT, RS_GROUPS, Header
from edgemake.graph.layout import Format
from edgemake.linker.target import Target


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


class Llama2rs(FlatBackend):
    SCHEME, BINDING = "gptq4", ("rope_theta",)

    def header(self, target: Target) -> Header:
        quantized = target.scheme == self.SCHEME
        return Header(
            RS_4BIT if quantized else RS_FLOAT,
            *limits.header_sizes(target),
            seq_len=target.export.context_length,
            group_size=limits.blocks_group(target) if quantized else 0,
            norm_eps=limits.constants_of(target)["norm_eps"],
        )

    def check_own(self, target: Target, header: Header) -> Iterator[Problem]:
        if header.variant is RS_4BIT:
            yield from _check_packing(header)
        yield from limits.check_formats(target, header, Format(4, header.group_size, affine=True))

    def check(self, target: Target) -> list[Problem]:
        """A target that can be built also gets a note on how to compile the runner."""
        problems = super().check(target)
        if any(problem.severity == "error" for problem in problems):
            return problems
        header, detail = self.header(target), None
        if header.seq_len != RS_POSITIONS:
            detail = f"SEQ_LEN is export.context_length; the stock runner has {RS_POSITIONS}."
        message = describe_rust_settings(rust_settings(header))
        return [*problems, Problem(message, detail=detail, severity="note")]


BACKEND = Llama2rs()
