"""What the two CPU backends share: parts compiled without weights, then linked."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.traced.params import Lowering, PartCompile, WholeCompile, with_few_tokens
from edgemake.backends.traced.parts import Block, Head, Part, Use, split
from edgemake.engine.task import Input, Stage, Task
from edgemake.errors import Problem
from edgemake.graph.layout import Format
from edgemake.linker.contract import check_extra, constant_methods, most_tokens
from edgemake.linker.stage import Linking, Placement
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.backend import CpuOptions
from edgemake.verify.tasks import verify_task

_COMPILER = ("executorch", "torch", "torchao", "numpy")
COMPILE = Stage("compile", "edgemake.backends.traced.compile:compile_part", _COMPILER)
_COMPILE_WHOLE = Stage("compile", "edgemake.backends.traced.compile_whole:compile_whole", _COMPILER)
_LINK = Stage("link", "edgemake.linker.stage:link_model", ("executorch", "numpy"), light=True)
_COMPILER_MEMORY = 750 << 20
# Upper bounds on the bytes of code and padding, from files that were built.
_CODE_PER_LAYER, _CODE_ONCE = 24_000, 80_000


def _width(form: Format | None) -> str:
    return (
        "float"
        if form is None
        else f"{form.bits}-bit" + (f"/{form.group_size}" if form.group_size else "")
    )


def describe(part: Part) -> tuple[str, int]:
    """A part's label, and roughly the bytes of its stand-ins."""
    if isinstance(part, Block):
        kind, matrices = "masked block" if part.masked else "block", part.linears
    elif isinstance(part, Head):
        kind, matrices = "head", (part.embedding,)
    else:
        kind, matrices = "tail" if part.last_only else "all-logits tail", (part.classifier,)
    widths = [_width(matrix.form) for matrix in matrices]
    size = sum(m.rows * m.columns * (1 if m.form else 4) for m in matrices)
    return f"{kind} ({widths[0] if len(set(widths)) == 1 else ', '.join(widths)})", size


@dataclass(frozen=True)
class CpuBackend:
    name: str
    xnnpack: bool
    schemes: tuple[str, ...]
    dtypes: tuple[str, ...]
    file_name: str = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        export, problems = target.export, check_extra(target)
        if target.scheme not in self.schemes:
            message = f"the {self.name} backend has no kernels for quant={target.scheme}"
            fix = f"use {' or '.join(f'quant={s}' for s in self.schemes)}, or another backend"
            problems.append(Problem(message, fix, key="quant.scheme"))
        if export.dtype not in self.dtypes:
            message = f"the {self.name} backend has no kernels for export.dtype={export.dtype}"
            fix = f"use {' or '.join(self.dtypes)}, or another backend"
            problems.append(Problem(message, fix, key="export.dtype"))
        if target.int8_cache and not (self.xnnpack and export.dtype == "fp32"):
            key = "backend.kv_cache_bits"
            message = (
                f"{key} is 8, but only xnnpack with export.dtype=fp32 has that attention kernel"
            )
            problems.append(Problem(message, f"use those, or remove {key}", key=key))
        if export.external_weights and not export.link:
            message = "export.external_weights needs the linker, but export.link is false"
            problems.append(Problem(message, "remove one of the two", key="export.link"))
        return problems

    def estimate(self, target: Target) -> Estimate:
        spec, export, layout = target.spec, target.export, target.layout
        item = 4 if export.dtype == "fp32" else 2
        sizes = Counter(
            {
                name: layout[name].size(*shape) if name in layout else math.prod(shape) * item
                for name, shape in spec.shapes().items()
            }
        )
        tables = 2 * export.context_length * spec.head_dim * item
        loaded = sizes.total() + tables + _CODE_ONCE + _CODE_PER_LAYER * spec.n_layers
        table = layout.get("embedding")
        same_bytes = table == layout.get("classifier") and (table is None or table.bits == 8)
        shared = spec.tied and same_bytes and self.xnnpack and export.link
        cache = 2 * spec.n_layers * export.context_length * spec.n_kv_heads * spec.head_dim
        if target.int8_cache:  # a byte a value, and five a head for its scale and zero point
            cache = cache * (spec.head_dim + 5) // spec.head_dim // item
        tokens = most_tokens(export)
        activations = tokens * (6 * spec.dim + 3 * spec.hidden_dim)
        logits = spec.vocab_size * (tokens if export.logits == "all" else 1)
        working = (cache + activations + logits) * item
        return Estimate(loaded - shared * sizes["classifier"], loaded + working)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        export, twin = target.export, None
        link = (self._link if export.link else self._whole)(target, upstream.tensors)
        if export.link and export.logits == "last" and most_tokens(export) > 1:
            scoring = replace(target, export=replace(export, logits="all"))
            twin = replace(self._link(scoring, upstream.tensors), label="all-logits twin")
        memory = self.estimate(target).runtime_memory_bytes
        verify = verify_task(target, upstream, link, memory=memory, divisible=export.link)
        return Steps(link, verify, twin=twin)

    def _parts(self, target: Target) -> tuple[tuple[Use, ...], Lowering]:
        export = target.export
        uses = split(
            target.spec,
            target.layout,
            export.context_length,
            last_only=export.logits == "last",
            always_mask=not self.xnnpack,
            int8_cache=target.int8_cache,
            prescaled=self.xnnpack,
        )
        assert isinstance(target.options, CpuOptions)
        decode_path = self.xnnpack and target.options.decode_path
        return uses, Lowering(self.xnnpack, export.dtype, most_tokens(export), decode_path)

    def _link(self, target: Target, tensors: Input) -> Task:
        uses, lowering = self._parts(target)
        names = {part: f"part{i}" for i, part in enumerate(dict.fromkeys(u.part for u in uses))}
        compiles = {}
        for part, name in names.items():
            small, _ = with_few_tokens(part, lowering.most_tokens)
            label, size = describe(small)
            memory = _COMPILER_MEMORY + 3 * size
            compiles[name] = Task(COMPILE, PartCompile(small, lowering), {}, label, memory, size)
        params = Linking(
            target.spec,
            tuple(Placement(names[u.part], u.prefix, u.inputs, u.outputs) for u in uses),
            target.export.context_length,
            constant_methods(target, fused_attention=self.xnnpack),
            target.export.external_weights,
        )
        # A block takes longest to compile, so it is listed first and quantizing runs beside it.
        head, first, *rest = compiles.items()
        inputs: dict[str, Input] = dict([first, ("tensors", tensors), head, *rest])
        return Task(_LINK, params, inputs, memory=100 << 20, disk=self.estimate(target).file_bytes)

    def _whole(self, target: Target, tensors: Input) -> Task:
        uses, lowering = self._parts(target)
        constants = constant_methods(target, fused_attention=self.xnnpack)
        params = WholeCompile(target.spec, uses, target.export.context_length, lowering, constants)
        size = self.estimate(target).file_bytes
        return Task(
            _COMPILE_WHOLE,
            params,
            {"tensors": tensors},
            "whole model",
            _COMPILER_MEMORY + 8 * size,
            size,
        )
