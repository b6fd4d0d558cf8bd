"""The compile stage without the linker: ExecuTorch lowers the whole real model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import Tensor

from edgemake.backends.cpu.params import WHOLE_OPERATIONS, Settings, WholeCompile
from edgemake.backends.traced.interpreter import Module, Traced, lower, rope_key
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.pte.program import read_program
from edgemake.formats.quantized import Quantized, unpack4
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.decompositions import decomposed
from edgemake.graph.layout import forms_of
from edgemake.graph.ops import Node, Part
from edgemake.graph.rewrites import drop_long_windows, fold_attention_scale, split_outliers
from edgemake.graph.rope import rope_tables
from edgemake.graph.spec import Weights
from edgemake.interpreter.reference import run_part
from edgemake.linker.contract import requirements

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MASKED = -30000.0


def _int8(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ops = torch.ops.quantized_decomposed
    scale, zero = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    q = ops.quantize_per_token(x, scale, zero, -128, 127, torch.int8)
    return q, zero.to(torch.int8), scale.float()


@dataclass
class _Cpu(Traced):
    settings: Any = None
    places: Any = None  # the call's positions

    def rounded(self, x: Tensor) -> Tensor:
        """The pattern that XNNPACK lowers to int8 activations, quantized per token."""
        ops, int8, eps = torch.ops.torchao, torch.int8, torch.finfo(torch.float32).eps
        token = [1] * (x.dim() - 1) + [x.shape[-1]]
        scale, zero = ops.choose_qparams_affine(
            x, "ASYMMETRIC", token, int8, -128, 127, eps, torch.float32, int8
        )
        q = ops.quantize_affine(x, token, scale, zero, int8, -128, 127)
        return ops.dequantize_affine(q, token, scale, zero, int8, -128, 127, x.dtype)

    def lookup(self, node: Node, tokens: Tensor) -> Tensor:
        if (name := node.weights[0].name) in self.module:
            return F.embedding(tokens, self.module[name])
        ops, table = torch.ops.quantized_decomposed, self.module[f"{name}:q"]
        packed = table.dtype == torch.uint8
        kernel, limits = (
            (ops.embedding_4bit, (-8, 7)) if packed else (ops.embedding_byte, (-128, 127))
        )
        x = kernel.dtype(
            table, self.module[f"{name}:scale"], None, *limits, tokens, dtype=torch.float32
        )
        return x.to(_DTYPES[self.settings.dtype])

    def norm(self, node: Node, x: Tensor) -> Tensor:
        """XNNPACK has no mean over one axis, so mean + eps is a linear layer with one output."""
        wide = x if x.dtype == torch.float32 else x.float()
        mean, eps = self.module[f"mean{node.shape[-1]}"], self.module[f"eps{node.value}"]
        normed = wide * torch.rsqrt(F.linear(wide**2, mean, eps))
        normed = normed if wide is x else normed.to(x.dtype)
        return normed * self.weight(node) if node.weights else normed

    def cache(self, node: Node, x: Tensor) -> Any:
        if self.settings.cache_bits == 8:
            return [Traced.cache(self, node, each) for each in _int8(x)]
        if self.settings.xnnpack and not node.window:
            return super().cache(node, x)
        rows = self.next_cache().index_copy_(1, self.places, x)
        # The runtime does not clear state, and a NaN left there would get through the mask.
        unwritten = torch.arange(rows.shape[1]) > self.places[-1]
        return rows.masked_fill(unwritten.view(-1, 1, 1), 0)

    def attention(self, node: Node, q: Tensor, k: Any, v: Any) -> Tensor:
        mask: Any = None
        context = self.settings.context
        if node.window or not self.settings.xnnpack:
            age = self.places[:, None] - torch.arange(context)
            mask = ((age < 0) | (age >= (node.window or context))).float() * _MASKED
        scoring = (self.position, mask, 0, mask is None, node.value)
        if self.settings.cache_bits == 8:
            q, *of_q = _int8(q)
            return torch.ops.llama.custom_quantized_sdpa(
                q, k[0], v[0], *scoring, *of_q, *k[1:], *v[1:]
            )
        if self.settings.xnnpack:
            return torch.ops.llama.custom_sdpa(q, k, v, *scoring)
        k, v = (rows[0].repeat_interleave(q.shape[2] // rows.shape[2], 1) for rows in (k, v))
        scores = (q[0].transpose(0, 1) * node.value) @ k.permute(1, 2, 0) + mask.to(q.dtype)
        return (scores.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1)[None]


def _held(module: Module, part: Part, tensors: Weights, dtype: torch.dtype) -> Part:
    """Puts the part's weights into `module`, and gives the part that reads them as they lie."""
    layout = tensors.layout if isinstance(tensors, QuantizedFile) else {}
    graph, forms = split_outliers(part.graph, forms_of(part, layout))
    for weight in graph.weights:
        name = part.prefix + weight.name
        if not (isinstance(tensors, QuantizedFile) and (form := forms.get(weight.name))):
            module.hold(name, torch.from_numpy(tensors.read(name)).to(dtype))
            continue
        q, scale = (tensors.raw(f"{name}:{key}") for key in ("q", "scale"))
        if weight.role == "matrix":
            integers = unpack4(q, 8) if form.bits == 4 else q
            module.hold_matrix(name, Quantized(integers, scale), grouped=form.bits == 4)
        else:
            # The 4-bit kernel has the even column in the high nibble.
            module.hold(f"{name}:q", torch.from_numpy(q << 4 | q >> 4 if form.bits == 4 else q))
            module.hold(f"{name}:scale", torch.from_numpy(scale).to(_DTYPES[form.scale_dtype]))
    return replace(part, graph=graph)


def _hold_constants(module: Module, part: Part, settings: Settings) -> None:
    caches, dtype = [], _DTYPES[settings.dtype]
    for node in part.graph.nodes:
        if node.op == "norm":
            module.hold(
                f"mean{node.shape[-1]}", torch.full((1, node.shape[-1]), 1 / node.shape[-1])
            )
            module.hold(f"eps{node.value}", torch.tensor([node.value]))
        elif node.rope:
            tables = rope_tables(node.rope, node.shape[1], np.arange(settings.context), node.value)
            for at, table in enumerate(tables):
                module.hold(f"{rope_key(node)}{at}", torch.from_numpy(table).to(dtype))
        elif node.op == "cache":
            heads, width = node.shape
            int8 = [(torch.int8, width), (torch.int8, 1), (torch.float32, 1)]
            for kind, size in int8 if settings.cache_bits == 8 else [(dtype, width)]:
                caches.append(torch.zeros(1, settings.context, heads, size, dtype=kind))
    for at, cache in enumerate(caches, 1):
        module.hold(f"{part.prefix}cache{at}", cache)


def compile_whole(job: Job[WholeCompile]) -> dict[str, Any]:
    """Holds the whole model in memory. No code of the linker's shapes this file."""
    spec, settings, path = job.params.spec, job.params.settings, job.out / "model.pte"
    graphs = (drop_long_windows(part.graph, settings.context) for part in spec.parts)
    graphs = (fold_attention_scale(decomposed(graph, WHOLE_OPERATIONS)) for graph in graphs)
    parts = [replace(part, graph=graph) for part, graph in zip(spec.parts, graphs, strict=True)]
    ropes = dict.fromkeys(
        rope_key(node) for part in parts for node in part.graph.nodes if node.rope
    )

    def forward(module: Module, tokens: Tensor, input_pos: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1]) + input_pos
        at = places.view(1, -1, 1)
        rows = {key: [F.embedding(at, module[f"{key}{i}"]) for i in (0, 1)] for key in ropes}
        position = input_pos.item() if settings.xnnpack else 0
        interpreter = _Cpu(
            module.read,
            module=module,
            position=position,
            rows=rows,
            settings=settings,
            places=places,
        )
        values = {"tokens": tokens}
        for part in parts[:-1]:
            values |= run_part(part, interpreter, values)
        x = values["x"][:, -1] if settings.last_only else values["x"]
        return run_part(parts[-1], interpreter, {"x": x})["logits"]

    module, tensors = Module(forward), open_tensors(job.files["tensors"], spec)
    parts = [_held(module, part, tensors, _DTYPES[settings.dtype]) for part in parts]
    for part in parts:
        _hold_constants(module, part, settings)
    tokens, position = (torch.zeros(n, dtype=torch.int64) for n in ((1, min(settings.chunk, 3)), 1))
    partitioners = [XnnpackPartitioner()] if settings.xnnpack else []
    lower(
        module,
        [(tokens, True), (position, False)],
        settings.chunk,
        partitioners,
        path,
        job.params.constants,
    )
    return {"runtime": requirements(read_program(path).method())}
