"""llama2.c: v0 for run.c, v2 for runq.c, and v1 for the ports that read it."""

from collections.abc import Iterator

from edgemake.backends.flat import limits
from edgemake.backends.flat.steps import FlatBackend
from edgemake.errors import Problem
from edgemake.formats.flat.constants import STOCK
from edgemake.formats.flat.layout import V0, V1, V2, Header
from edgemake.graph.layout import Format
from edgemake.linker.target import Target
from edgemake.recipe.schema.backend import Llama2cOptions


def _options(target: Target) -> Llama2cOptions:
    assert isinstance(target.options, Llama2cOptions)
    return target.options


def _check_version(target: Target, header: Header) -> Iterator[Problem]:
    version, key = _options(target).version, "backend.version"
    if version is not None and (version == 2) != (header.variant is V2):
        holds, scheme = ("int8", "q8_0") if version == 2 else ("float", "none")
        message = f"{key} is {version}, which holds {holds}, but the scheme is {target.scheme}"
        yield Problem(message, f"choose quant={scheme}, or remove {key}", key=key)
    elif version == 1:
        message = "neither run.c nor runq.c reads v1; it is for ports of llama2.c that do"
        yield Problem(message, key=key, severity="note")


def _check_indices(header: Header) -> Iterator[Problem]:
    """The runners compute these sizes in a C int."""
    cache = header.n_layers * header.n_kv_heads * header.head_dim
    if cache * header.seq_len >= 2**31:
        yield Problem(
            f"export.context_length is {header.seq_len}, which overflows llama2.c's KV cache index",
            f"use at most {(2**31 - 1) // cache}",
            key="export.context_length",
        )
    if max(header.vocab_size, header.hidden_dim) * header.dim >= 2**31:
        message = "this model has a matrix of 2^31 weights or more, which llama2.c cannot index"
        yield Problem(message, "choose a .pte backend", key="backend.name")


class Llama2c(FlatBackend):
    SCHEME, BINDING = "q8_0", STOCK

    def header(self, target: Target) -> Header:
        quantized = target.scheme == self.SCHEME
        return Header(
            V2 if quantized else V1 if _options(target).version == 1 else V0,
            *limits.header_sizes(target),
            seq_len=target.export.context_length,
            tied=target.spec.tied,
            group_size=limits.blocks_group(target) if quantized else 0,
        )

    def check_own(self, target: Target, header: Header) -> Iterator[Problem]:
        yield from _check_indices(header)
        yield from _check_version(target, header)
        # `plan_layout` has refused a group that does not divide every row, as runq.c needs.
        yield from limits.check_formats(target, header, Format(8, header.group_size))


BACKEND = Llama2c()
