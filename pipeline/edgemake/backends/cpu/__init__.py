"""What the two CPU backends share: parts compiled without weights, then linked."""

import math
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from edgemake.backends.cpu.attention import MOST_SCORES
from edgemake.backends.cpu.operations import NATIVE
from edgemake.backends.cpu.params import WHOLE_OPERATIONS, PartCompile, Settings, WholeCompile
from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.support import check_operations
from edgemake.engine.step import Input, Stage, Step
from edgemake.errors import Problem
from edgemake.graph.layout import Format
from edgemake.graph.ops import Part, operations
from edgemake.graph.state import states
from edgemake.linker.contract import check_extra, constant_methods, most_tokens
from edgemake.linker.positions import stored_width
from edgemake.linker.stage import Linking
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.backend import CpuOptions
from edgemake.verify.steps import verify_step

_LIBRARIES = ("executorch", "numpy")
COMPILE = Stage(
    "compile", "edgemake.backends.cpu.compile_stage:compile_part", _LIBRARIES, light=True
)
_COMPILE_WHOLE = Stage(
    "compile", "edgemake.backends.traced.whole:compile_whole", (*_LIBRARIES, "torch", "torchao")
)
_LINK = Stage("link", "edgemake.linker.stage:link_model", _LIBRARIES, light=True)
_COMPILER_MEMORY = 750 << 20
# Upper bounds on the bytes of code and padding, from files that were built.
_CODE_PER_NODE, _CODE_PER_SPLIT, _CODE_ONCE = 1_100, 1_300, 80_000
_COPIES_OF_FIXED_ROWS = 16  # that an encoder's arena and XNNPACK's workspace hold at once


def _width(form: Format | None) -> str:
    group = f"/{form.group_size}" if form and form.group_size else ""
    group += f"+{form.outliers}" if form and form.outliers else ""
    return f"{form.bits}-bit{group}" if form else "float"


def _label(params: PartCompile, kind: str) -> str:
    forms, large = dict(params.forms), (w for w in params.graph.weights if len(w.shape) == 2)
    widths = [_width(forms.get(weight.name)) for weight in large]
    shown = widths[0] if len(set(widths)) == 1 else ", ".join(widths)
    return f"{kind} ({shown})" if shown else kind


def _compiled_as(part: Part, target: Target, settings: Settings) -> tuple[Settings, str]:
    """The part's own settings, and a word for it."""
    chain, fixed = target.spec.parts_of(part.method), bool(part.graph.nodes[0].sizes)
    generates, last_only = chain[-1].outputs == ("logits",), target.export.logits == "last"
    is_last_block = chain[-2:-1] == [part] and part.is_block and part.outputs == ("x",)
    own = replace(
        settings,
        last_block=generates and last_only and is_last_block and settings.decode_path,
        chunk=1 if fixed else target.spec.methods[part.method].chunk or settings.chunk,
        decode_path=settings.decode_path and generates and part.is_block and not fixed,
        last_only=generates and last_only and part is chain[-1],
    )
    kind = "block" if part.is_block else "head" if part is chain[0] else "tail"
    kind = "last block" if own.last_block else kind
    kind = "all-logits tail" if kind == "tail" and generates and not last_only else kind
    return own, kind if part.method == "forward" else f"{part.method} {kind}"


def linking(
    target: Target,
    settings: Settings,
    step: Callable[[PartCompile, str], Step],
    constants: dict[str, Any],
    without: Container[int] = (),
) -> tuple[Linking, dict[str, Input]]:
    """A link's params, and a compile step for each distinct part whose index is not `without`."""
    names: dict[object, str] = {}
    steps: dict[str, Input] = {}
    compiled = []
    for index, part in enumerate(target.spec.parts):
        if index in without:
            compiled.append("")
            continue
        own, kind = _compiled_as(part, target, settings)
        identity = (
            id(part.graph),
            own,
            *(target.layout.get(part.prefix + w.name) for w in part.graph.weights),
        )
        if (name := names.setdefault(identity, f"part{len(names)}")) not in steps:
            params = PartCompile.of(part, target.layout, own)
            steps[name] = step(params, _label(params, kind))
        compiled.append(name)
    sizes, external = (settings.context, settings.chunk), target.export.external_weights
    return Linking(target.spec, tuple(compiled), *sizes, constants, external), steps


@dataclass(frozen=True)
class CpuBackend:
    name: str
    xnnpack: bool
    schemes: tuple[str, ...]
    dtypes: tuple[str, ...]
    lacks: tuple[str, ...] = ()  # of the operations in `NATIVE`
    file_name: str = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        export, problems = target.export, check_extra(target)
        has = [name for name in NATIVE if name not in self.lacks]
        problems += check_operations(target.spec.parts, has, f"the {self.name} backend")
        if not export.link:
            problems += check_operations(
                target.spec.parts, WHOLE_OPERATIONS, "export.link=false", "export.link"
            )
        if target.scheme not in self.schemes:
            message = f"the {self.name} backend has no kernels for quant={target.scheme}"
            fix = f"use {' or '.join(f'quant={s}' for s in self.schemes)}, or another backend"
            problems.append(Problem(message, fix, key="quant.scheme"))
        if export.dtype not in self.dtypes:
            message = f"the {self.name} backend has no kernels for export.dtype={export.dtype}"
            fix = f"use {' or '.join(self.dtypes)}, or another backend"
            problems.append(Problem(message, fix, key="export.dtype"))
        assert isinstance(target.options, CpuOptions)
        key, bits = "backend.kv_cache_bits", target.options.kv_cache_bits
        if bits and not ((self.xnnpack or bits == 32) and export.dtype == "fp32"):
            message = f"{key} is {bits}, but only xnnpack with export.dtype=fp32 has such a cache"
            problems.append(Problem(message, f"use those, or remove {key}", key=key))
        elif bits == 16 and not export.link:
            message = f"{key}=16 needs the linker, but export.link is false"
            problems.append(Problem(message, "remove one of the two", key=key))
        elif bits == 8 and "capped_attention" in operations(target.spec.parts):
            message = f"{key} is 8, but that attention kernel lacks this model's soft_cap"
            problems.append(Problem(message, f"set {key} to 16, or remove it", key=key))
        if target.scheme == "qc4w" and not export.link:
            message = "one 4-bit scale a row needs the linker, but export.link is false"
            problems.append(Problem(message, "remove it, or use quant=8da4w", key="export.link"))
        if export.external_weights and not export.link:
            message = "export.external_weights needs the linker, but export.link is false"
            problems.append(Problem(message, "remove one of the two", key="export.link"))
        return problems

    def estimate(self, target: Target) -> Estimate:
        spec, export, layout = target.spec, target.export, target.layout
        item = 4 if export.dtype == "fp32" else 2
        context = export.context_length
        tokens = most_tokens(export)
        sizes = Counter(
            {
                name: layout[name].size(*shape) if name in layout else math.prod(shape) * item
                for name, shape in spec.shapes().items()
            }
        )
        distinct = {id(part.graph): part.graph for part in spec.parts}.values()
        nodes = [node for graph in distinct for node in graph.nodes]
        code = _CODE_ONCE + _CODE_PER_NODE * sum(len(part.graph.nodes) for part in spec.parts)
        code += _CODE_PER_SPLIT * sum(bool(form.outliers) for form in layout.values())
        turned = {(node.rope, node.shape[1]) for node in nodes if node.rope}
        stored = [(stored_width(r.dim, n) if export.link else n, n) for r, n in turned]
        tables = sum((2 * context * half + width**2) * item for half, width in stored)
        loaded = sizes.total() + tables + code
        table = layout.get("embedding")
        same_bytes = table == layout.get("classifier") and (table is None or table.bits == 8)
        shared = spec.tied and same_bytes and self.xnnpack and export.link
        kept = widened = 0
        for state in states(spec.parts, context, tokens if export.link else context):
            # An int8 cache has a byte a value, and five a head for its scale and zero point.
            bits = target.cache_bits if state.kind in ("cache", "ring") else None
            each = {8: 1 + 5 / state.shape[-1], 16: 2}.get(bits or 0, item)
            kept += math.ceil(state.size * each)
            widened = max(widened, 2 * state.size * (bits == 16))  # one layer's, in float
        activations = widened + tokens * (6 * spec.dim + 3 * spec.widest)
        heads = max((node.shape[0] for node in nodes if node.op == "full_attention"), default=0)
        activations += 2 * heads * tokens**2
        activations += 2 * tokens * context * (tokens * context <= MOST_SCORES)  # a prompt's mask
        rows = max((node.shape[0] for node in nodes if node.op == "heads_as_rows"), default=0)
        for count, width in {node.shape for node in nodes if node.op == "attend_to_all"}:
            activations += rows * count * (2 * rows + _COPIES_OF_FIXED_ROWS * width)
        logits = spec.vocab_size * (tokens if export.logits == "all" else 1)
        working = kept + (activations + logits) * item
        return Estimate(loaded - shared * sizes["classifier"], loaded + working)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        export, twin, size = target.export, None, self.estimate(target)
        link = (self._link if export.link else self._whole)(
            target, upstream.tensors, size.file_bytes
        )
        if export.link and export.logits == "last" and most_tokens(export) > 1:
            scoring = replace(target, export=replace(export, logits="all"))
            twin = replace(
                self._link(scoring, upstream.tensors, size.file_bytes), label="all-logits twin"
            )
        memory = size.runtime_memory_bytes
        verify = verify_step(target, upstream, link, memory=memory, divisible=export.link)
        return Steps(link, verify, twin=twin)

    def _settings(self, target: Target) -> Settings:
        assert isinstance(target.options, CpuOptions)
        export, tuned = target.export, self.xnnpack and target.options.decode_path
        sizes = export.context_length, most_tokens(export)
        return Settings(
            self.xnnpack, export.dtype, *sizes, decode_path=tuned, cache_bits=target.cache_bits
        )

    def _link(self, target: Target, tensors: Input, size: int) -> Step:
        def step(params: PartCompile, label: str) -> Step:
            return Step(COMPILE, params, label=label, memory=30 << 20)

        constants = constant_methods(target, fused_attention=self.xnnpack, rings=True)
        params, compiles = linking(target, self._settings(target), step, constants)
        return Step(_LINK, params, {"tensors": tensors, **compiles}, memory=100 << 20, disk=size)

    def _whole(self, target: Target, tensors: Input, size: int) -> Step:
        settings = replace(
            self._settings(target), decode_path=False, last_only=target.export.logits == "last"
        )
        constants = constant_methods(target, fused_attention=self.xnnpack)
        params, memory = WholeCompile(target.spec, settings, constants), _COMPILER_MEMORY + 8 * size
        return Step(_COMPILE_WHOLE, params, {"tensors": tensors}, "whole model", memory, size)
