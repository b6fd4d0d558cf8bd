"""A source without a family, and the defaults of a recipe for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import Problem
from edgemake.formats.arrays import calls_of, read_arrays
from edgemake.formats.discover import bare, role_files
from edgemake.formats.faults import collect
from edgemake.quant import auto
from edgemake.recipe.composed import Composed
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.quant import Quant
from edgemake.routes.exported import signature
from edgemake.routes.exported.plan import TORCH_BYTES, ExportedChecked, is_static
from edgemake.routes.exported.reference import FloatOpener
from edgemake.routes.exported.refusals import BY_BACKEND, FEW_SAMPLES, FIXED_SHAPES, refusals
from edgemake.routes.exported.samples import spread
from edgemake.routes.exported.source import ARRAYS, Source, Task, read_source, text_inputs
from edgemake.routes.protocol import Model, Reference
from edgemake.sources import Fetched

_MEASURED = 64  # of the pictures in source.inputs, for verify and for the loss


@dataclass(frozen=True, kw_only=True)
class ExportedModel(Model):
    KEYS = ("source.module", "source.inputs", "export.shapes", "export.dynamic_shape")

    source: Source

    @property
    def weights(self) -> dict[str, File]:
        return {name: self.fetched.files[name] for name in self.source.weight_files}

    @property
    def float_bytes(self) -> int:
        stored = sum(file.size for file in self.weights.values())
        return 4 * sum(map(math.prod, self.source.shapes.values())) or stored

    @property
    def convolution_share(self) -> float:
        """By the weights' shapes. A table of positions has three axes too, but the first is 1."""
        kernels = (s for s in self.source.shapes.values() if len(s) > 2 and s[0] > 1)
        return 4 * sum(map(math.prod, kernels)) / self.float_bytes

    def float_reference(self, context: int) -> Reference | None:
        if self.source.outline:
            return None
        opener, title = FloatOpener(self.source.network), "the model in PyTorch"
        return Reference(opener, self.weights, TORCH_BYTES + self.float_bytes, title=title)

    def fits(self, settings: Mapping[str, Any], context: int) -> bool:
        own = self.source.settings.get("labels", ())
        names = [each.name for each in self.source.network.inputs]
        theirs = [each["name"] for each in settings.get("inputs", ())] or names
        return len(settings.get("labels", ())) == len(own) and names == theirs

    def check(self, composed: Composed) -> ExportedChecked:
        source, problems = self.source, list[Problem]()
        composed, why_scheme = _with_scheme(composed, self, problems)
        recipe, inputs = composed.recipe, source.network.inputs
        if source.tokenizer:
            longest, context, key = (
                inputs[0].most[1],
                recipe.export.context_length,
                "export.context_length",
            )
            if context > longest and composed.stated(key):
                message = f"{key} is {context}, but the model reads {longest} tokens"
                problems.append(Problem(message, f"set it to {longest} or less", key=key))
            elif context < longest and not composed.stated(key):
                message = f"texts are cut at {context} tokens, though the model reads {longest}"
                problems.append(
                    Problem(message, f"set {key}={longest}", key=key, severity="warning")
                )
            export = replace(recipe.export, context_length=min(context, longest))
            composed = replace(composed, recipe=replace(recipe, export=export))
            inputs = text_inputs((each.name for each in inputs), export.context_length)
        with collect(problems):
            if source.task.TAKES == ARRAYS:
                inputs = signature.with_shapes(inputs, recipe.export.shapes)
            for name, file in self.samples.items():
                if name.lower().endswith(".npz"):
                    calls_of(read_arrays(file.path, name), inputs, name)
        is_fixed = recipe.backend.name in FIXED_SHAPES or not recipe.export.dynamic_shape
        checked = ExportedChecked(
            composed=composed,
            model=self,
            problems=(),
            summary=source.title if source.outline else f"{source.title}, through torch.export",
            has_tokenizer=source.tokenizer is not None,
            prompts=source.reading.prompts,
            why_scheme=why_scheme,
            network=replace(
                source.network, inputs=inputs, padded=is_fixed and bool(source.tokenizer)
            ),
        )
        return replace(checked, problems=(*problems, *refusals(checked)))


def read_exported(
    recipe: Recipe, fetched: Fetched, store: Store, root: Path, task: Task | None, tasks: list[Task]
) -> ExportedModel:
    """Without a `task`, the source shows which of the `tasks` it has."""
    paths, problems = {name: file.path for name, file in fetched.files.items()}, list[Problem]()
    source = read_source(recipe, paths, root, task, tasks, problems)
    given = spread(sorted(role_files(paths, "inputs")), _MEASURED)
    return ExportedModel(
        fetched=fetched,
        store=store,
        task=source.task.NAME,
        family=source.title,
        problems=tuple(problems),
        samples={bare(name): fetched.files[name] for name in given},
        source=source,
    )


def _with_scheme(
    composed: Composed, model: ExportedModel, problems: list[Problem]
) -> tuple[Composed, str | None]:
    """A scheme that only a backend's or a project's defaults name was meant for language models."""
    quant, backend = composed.recipe.quant, composed.recipe.backend.name
    if quant.scheme != auto.AUTO and composed.stated("quant.scheme"):
        return composed, None
    share, has_inputs = model.convolution_share, model.source.sample_count > 1  # one shows a shape
    scheme, why = auto.WIDE, "it loses little, and needs no inputs to calibrate on"
    if model.source.outline:
        scheme, why = "none", "the file is taken as it is"
    elif quant.scheme == "none":
        return composed, None
    elif backend != "xnnpack":
        usable = (s for s in BY_BACKEND.get(backend, ["none"]) if has_inputs or not is_static(s))
        scheme, why = next(usable), f"it is the {backend} backend's default for these inputs"
    elif composed.stated("quant.group_size"):
        scheme, why = auto.NARROW, "the recipe states a group_size"
    elif share > 0.5 and has_inputs:
        scheme, why = auto.STATIC, f"convolutions hold {share:.0%} of the weights"
    elif share > 0.5:
        message = f"convolutions hold {share:.0%} of the weights, and run fastest in static int8"
        fix = f"set source.inputs to {FEW_SAMPLES} or more real inputs to calibrate 8a8w on"
        problems.append(Problem(message, fix, key="source.inputs", severity="note"))
    stated = {key: value for key, value in vars(quant).items() if composed.stated(f"quant.{key}")}
    recipe = replace(composed.recipe, quant=Quant(**stated))
    return auto.with_group(replace(composed, recipe=recipe), scheme), why
