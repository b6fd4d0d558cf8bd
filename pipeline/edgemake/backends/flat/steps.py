"""How a flat file is checked and planned. Planning imports none of its stages' code."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from edgemake.backends.flat import limits
from edgemake.backends.protocol import Estimate, Steps
from edgemake.engine.step import Stage, Step
from edgemake.errors import Problem
from edgemake.formats.flat.layout import Header
from edgemake.graph.spec import ModelSpec
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.backend import FlatFileOptions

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


class FlatBackend:
    file_name = FILE_NAME
    SCHEME: ClassVar[str]  # the runner's one quantized format
    BINDING: ClassVar[Collection[str]]  # the constants that the stock runner must not get wrong

    def header(self, target: Target) -> Header:
        raise NotImplementedError

    def check_own(self, target: Target, header: Header) -> Iterator[Problem]:
        """The limits of this runner alone, for a target that has one of its schemes."""
        raise NotImplementedError

    def check(self, target: Target) -> list[Problem]:
        assert isinstance(options := target.options, FlatFileOptions)
        if refused := limits.check_kind(target):
            return refused
        header = self.header(target)
        problems = [
            *limits.check_model(target, header),
            *limits.check_constants(target, header, options.allow_constants, self.BINDING),
            *limits.check_settings(target),
        ]
        if target.scheme in ("none", self.SCHEME):
            return [*problems, *self.check_own(target, header)]
        message = f"backend {options.name} has no format for the scheme {target.scheme}"
        fix = f"choose quant=none or quant={self.SCHEME}"
        return [Problem(message, fix, key="quant.scheme"), *problems]

    def estimate(self, target: Target) -> Estimate:
        """The runners map the file and allocate a float KV cache; runq.c expands the embedding."""
        size = (header := self.header(target)).file_bytes()
        floats = 2 * header.n_layers * header.seq_len * header.n_kv_heads * header.head_dim
        if header.variant.encoding == "q8":
            floats += header.vocab_size * header.dim
        return Estimate(size, size + 4 * floats)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        header, tensors = self.header(target), {"tensors": upstream.tensors}
        params = FlatTarget(target.spec, header, limits.constants_of(target))
        label = header.variant.name
        inputs = tensors | ({"tokenizer": upstream.tokenizer} if upstream.tokenizer else {})
        link = Step(_LINK, params, inputs, label, _WORKING_MEMORY, header.file_bytes())
        return Steps(link, Step(_VERIFY, params, {"link": link, **tensors}, label, _WORKING_MEMORY))
