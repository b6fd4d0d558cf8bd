"""What an accelerator's backend declares that it can build, and the check against that."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from edgemake.backends.protocol import Estimate
from edgemake.errors import Problem
from edgemake.graph.decompositions import decomposed
from edgemake.graph.ops import Part, operations
from edgemake.graph.spec import ModelSpec
from edgemake.graph.state import states
from edgemake.linker.contract import check_extra, most_tokens
from edgemake.linker.target import Target

_WIDTHS = {"fp32": 4, "fp16": 2}
_CODE_PER_LAYER = 200_000  # bytes, at most


def check_operations(
    parts: Sequence[Part], has: Collection[str], builder: str, key: str = "backend.name"
) -> list[Problem]:
    """Refuses any operation that `builder` neither has nor can get by decomposing."""
    distinct = {part.graph: part for part in parts}
    simplest = [replace(part, graph=decomposed(graph, has)) for graph, part in distinct.items()]
    if not (missing := [name for name in operations(simplest) if name not in has]):
        return []
    kind = "operations" if missing[1:] else "operation"
    message = f"this model needs the {kind} {', '.join(missing)}, which {builder} lacks"
    fix = "use backend=xnnpack with export.link=true, which has the most operations"
    return [Problem(message, fix, key=key)]


def on_device(spec: ModelSpec) -> range:
    """The parts that a delegate computes: from the first that has a matrix to the last.

    Portable kernels compute the lookups before them, and any pooling after them.
    """
    places = [index for index, part in enumerate(spec.parts) if part.graph.matrices]
    return range(places[0], places[-1] + 1)


@dataclass(frozen=True)
class Support:
    name: str
    schemes: tuple[str, ...]  # the first is the one to suggest
    dtypes: tuple[str, ...]
    widths: tuple[int | None, ...]  # that a linear layer of a quantized model may have
    chunk: int  # tokens a call, unless the recipe says
    operations: tuple[str, ...]

    def check(self, target: Target) -> list[Problem]:
        export, problems = target.export, check_extra(target)
        parts = [target.spec.parts[index] for index in on_device(target.spec)]
        problems += check_operations(parts, self.operations, f"the {self.name} backend")
        if not problems and (len(target.spec.methods) > 1 or any(p.outputs[1:] for p in parts)):
            message = f"the {self.name} backend needs one method, and one output for each block"
            problems.append(Problem(message, "use backend=xnnpack", key="backend.name"))

        def refuse(key: str, value: object, allowed: str, fix: str) -> None:
            message = f"{key} is {value}, but the {self.name} backend {allowed}"
            problems.append(Problem(message, f"use {fix}", key=key))

        if target.scheme not in self.schemes:
            takes = f"takes {', '.join(self.schemes)}"
            refuse("quant.scheme", target.scheme, takes, f"quant={self.schemes[0]}")
        elif target.scheme != "none":
            problems += self._check_widths(target)
        if export.dtype not in self.dtypes:
            takes = f"takes {' or '.join(self.dtypes)}"
            refuse("export.dtype", export.dtype, takes, f"export.dtype={self.dtypes[0]}")
        if not export.link:
            refuse("export.link", "false", "always compiles a model in parts", "export.link=true")
        if export.external_weights:
            key = "export.external_weights"
            refuse(key, "true", "keeps the weights in the program", f"{key}=false")
        return problems

    def _check_widths(self, target: Target) -> list[Problem]:
        for name in target.spec.shapes("matrix"):
            form = target.layout.get(name)
            if (form and form.bits) not in self.widths:
                widths = " or ".join(f"{bits}-bit" if bits else "float" for bits in self.widths)
                key = "quant.classifier.bits" if name == "classifier" else "quant.rules"
                message = (
                    f"{name} is {f'{form.bits}-bit' if form else 'float'}, but with "
                    f"{target.scheme} the {self.name} backend takes {widths} linear layers"
                )
                return [Problem(message, f"change or remove {key}", key=key)]
        return []

    def resolve(self, target: Target) -> Target:
        """The target with its tokens a call stated. Without positions, a call is a whole text."""
        export, chunk = target.export, target.export.context_length
        if "input_pos" in target.spec.inputs:
            chunk = min(export.prefill_chunk or self.chunk, chunk)
        return replace(target, export=replace(export, prefill_chunk=chunk))

    def estimate(self, target: Target, cache_width: int, scale_width: int) -> Estimate:
        """The widths are the bytes of a value in the KV cache, and of a group's scale."""
        spec, export = target.spec, self.resolve(target).export
        size = sum(stored_bytes(target, name, scale_width) for name in spec.shapes("matrix"))
        size += sum(stored_bytes(target, name) for name in spec.shapes("table"))
        size += 4 * sum(map(math.prod, spec.shapes("constant", "norm", "bias").values()))
        size += _CODE_PER_LAYER * (spec.n_layers + 1)
        cache = sum(
            s.size for s in states(spec.parts, export.context_length, export.context_length)
        )
        logits = 4 * spec.vocab_size * (2 * most_tokens(export) if export.logits == "all" else 2)
        return Estimate(size, size + cache * cache_width + logits)


def stored_bytes(target: Target, name: str, scale_width: int = 2) -> int:
    rows, columns = target.spec.weights[name].shape
    form = target.layout.get(name)
    if form is None:
        return rows * columns * _WIDTHS.get(target.export.dtype, 2)
    scales = form.groups(columns) * scale_width if form.group_size else 4
    return rows * (columns * form.bits // 8 + scales)
