"""llama2.c: v0 for run.c, v2 for runq.c, and v1 for the ports that read it."""

from collections.abc import Iterator

from edgemake.backends.flat import limits, steps
from edgemake.backends.protocol import Estimate, Steps
from edgemake.errors import Problem
from edgemake.formats.flat.constants import STOCK
from edgemake.formats.flat.layout import V0, V1, V2, Header
from edgemake.graph.layout import Format
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.backend import Llama2cOptions


def _options(target: Target) -> Llama2cOptions:
    assert isinstance(target.options, Llama2cOptions)
    return target.options


def _header(target: Target) -> Header:
    quantized = target.scheme == "q8_0"
    return Header(
        V2 if quantized else V1 if _options(target).version == 1 else V0,
        *limits.header_sizes(target),
        seq_len=target.export.context_length,
        tied=target.spec.tied,
        group_size=limits.blocks_group(target) if quantized else 0,
    )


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


class Llama2c:
    file_name = steps.FILE_NAME

    def check(self, target: Target) -> list[Problem]:
        if refused := limits.check_kind(target):
            return refused
        header = _header(target)
        problems = [
            *limits.check_model(target, header),
            *limits.check_constants(target, header, _options(target).allow_constants, STOCK),
            *limits.check_settings(target),
            *_check_indices(header),
        ]
        if target.scheme not in ("none", "q8_0"):
            return [limits.wrong_scheme(target, "llama2c", "quant=none or quant=q8_0"), *problems]
        # `plan_layout` has refused a group that does not divide every row, as runq.c needs.
        form = Format(8, header.group_size)
        return [
            *problems,
            *_check_version(target, header),
            *limits.check_formats(target, header, form),
        ]

    def estimate(self, target: Target) -> Estimate:
        return steps.estimate(_header(target))

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        return steps.plan_steps(target, _header(target), upstream)


BACKEND = Llama2c()
