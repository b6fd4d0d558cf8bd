"""The link and verify steps of a flat file. Planning them imports none of their code."""

from dataclasses import dataclass
from typing import Any

from edgemake.backends.flat.limits import constants_of
from edgemake.backends.protocol import Estimate, Steps
from edgemake.engine.step import Input, Stage, Step
from edgemake.formats.flat.layout import Header
from edgemake.graph.spec import ModelSpec
from edgemake.linker.target import Target, Upstream

FILE_NAME = "model.bin"
_LIBRARIES = ("numpy", "sentencepiece", "tokenizers")
_LINK = Stage("link", "edgemake.backends.flat.link:link", _LIBRARIES, light=True)
_VERIFY = Stage("verify", "edgemake.backends.flat.verify:verify", ("numpy",), light=True)
_WORKING_MEMORY = 300 << 20


@dataclass(frozen=True)
class FlatTarget:
    spec: ModelSpec
    header: Header
    constants: dict[str, Any]


def plan_steps(target: Target, header: Header, upstream: Upstream) -> Steps:
    params, label = FlatTarget(target.spec, header, constants_of(target)), header.variant.name
    inputs: dict[str, Input] = {"tensors": upstream.tensors}
    if upstream.tokenizer is not None:
        inputs["tokenizer"] = upstream.tokenizer
    link = Step(_LINK, params, inputs, label, _WORKING_MEMORY, header.file_bytes())
    checked: dict[str, Input] = {"link": link, "tensors": upstream.tensors}
    return Steps(link, Step(_VERIFY, params, checked, label, _WORKING_MEMORY))


def estimate(header: Header) -> Estimate:
    """The runners map the file and allocate a float KV cache; runq.c also expands the embedding."""
    size = header.file_bytes()
    floats = 2 * header.n_layers * header.seq_len * header.n_kv_heads * header.head_dim
    if header.variant.encoding == "q8":
        floats += header.vocab_size * header.dim
    return Estimate(size, size + 4 * floats)
