"""What a recipe may ask for, and the exported route cannot do."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from edgemake.backends.qnn.chips import find_chip
from edgemake.errors import Problem
from edgemake.evaluate.gates import limits
from edgemake.linker.contract import check_constants
from edgemake.linker.one_call import LABELS, SCHEMA, TASK
from edgemake.quant.stage import METHODS
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.accelerators import QnnOptions
from edgemake.routes.exported.plan import ExportedChecked, is_static
from edgemake.routes.exported.source import ARRAYS
from edgemake.runtime import vendor_libraries
from edgemake.verify.app_runtime import check_min_runtime

BY_BACKEND = {
    "xnnpack": ("8da8w", "8a8w", "8da4w", "none"),
    "portable": ("none",),
    "coreml": ("8w", "4w", "none"),
    "vulkan": ("4w", "none"),
    "openvino": ("none",),
    "qnn": ("16a8w", "8a8w", "none"),
}
FIXED_SHAPES = {"coreml", "qnn"}
FEW_SAMPLES = 32


def _idle(recipe: Recipe, why: str, *keys: str) -> Iterator[Problem]:
    for key in keys:
        section, name = key.split(".")
        own = getattr(recipe, section)
        if getattr(own, name, None) != getattr(type(own)(), name, None):
            yield Problem(f"{key} does not apply to {why}", "remove it", key=key)


def _refusals_of_any(checked: ExportedChecked) -> Iterator[Problem]:
    recipe, keys = (
        checked.composed.recipe,
        ("source.adapter", "export.external_weights", "backend.shard_mb"),
    )
    yield from _idle(recipe, "a model without a family", *keys)
    yield from check_min_runtime(recipe, None, None, {})
    if checked.model.source.task.TAKES != ARRAYS:
        yield from _idle(recipe, checked.model.task, "export.shapes")
    if not checked.model.source.tokenizer:
        yield from _idle(
            recipe,
            "a model that reads no text",
            "source.tokenizer",
            "export.dynamic_shape",
            "export.context_length",
        )


def _refusals_of_a_file(checked: ExportedChecked) -> Iterator[Problem]:
    recipe, outline = checked.composed.recipe, checked.model.source.outline
    forward = outline and outline.method("forward")
    assert outline and forward
    keys = ["export.dtype", "metadata.extra", "backend.name"]
    if recipe.quant.scheme == "none":
        keys += ["quant.rules", "quant.embedding"]
    else:
        message = "another tool's .pte cannot be quantized"
        yield Problem(message, "set quant=none", key="quant.scheme")
    yield from _idle(recipe, "another tool's .pte", *keys)
    measured = [key for key, limit in limits(recipe.gates) if limit.metric != "size_mb"]
    measured += ["eval.examples"] * bool(recipe.eval.examples)
    if not checked.runs_here and (measured or recipe.eval.enabled):
        key = (*measured, "eval.enabled")[0]
        message = f"{key} needs the file to run, and this machine cannot run its backend"
        yield Problem(message, "remove it", key=key)
    if any(method.external_tensors for method in outline.methods):
        message = "the program keeps its weights in a .ptd"
        yield Problem(message, "export it with the weights inside", key="source.uri")
    scores, labels = forward.outputs, checked.settings.get("labels")
    if labels and not (scores and scores[0].shape[-1:] == (len(labels),)):
        message = (
            f"there are {len(labels)} labels, but forward returns {', '.join(map(str, scores))}"
        )
        yield Problem(message, "list each in params.labels", key="params.labels")


def _refusals(checked: ExportedChecked) -> Iterator[Problem]:
    recipe, count = checked.composed.recipe, checked.model.source.sample_count
    quant, backend = recipe.quant, recipe.backend.name
    if backend not in BY_BACKEND:
        message = f"the {backend} backend builds only models that have a family"
        yield Problem(message, f"use one of {', '.join(BY_BACKEND)}", key="backend.name")
    elif quant.scheme not in BY_BACKEND[backend]:
        message = f"the {backend} backend has no {quant.scheme} for a model without a family"
        yield Problem(message, f"use one of {', '.join(BY_BACKEND[backend])}", key="quant.scheme")
    elif is_static(quant.scheme) and not count:
        message = f"{quant.scheme} is calibrated on real inputs, and the recipe gives none"
        fix = "set source.inputs to an .npz or a folder of pictures, or use quant=auto"
        yield Problem(message, fix, key="source.inputs")
    elif is_static(quant.scheme) and count < FEW_SAMPLES:
        message = f"{count} inputs may be too few to find the ranges that {quant.scheme} clips to"
        yield Problem(
            message, f"give {FEW_SAMPLES} or more", key="source.inputs", severity="warning"
        )
    if quant.method not in METHODS:
        message = f"quant.method is {quant.method}, which calibrates only language models"
        yield Problem(message, f"use {' or '.join(METHODS)}", key="quant.method")
    widths = {f"quant.rules.{at}": rule for at, rule in enumerate(quant.rules)}
    sections: dict[str, Any] = {"quant": quant, "quant.embedding": quant.embedding, **widths}
    for key, each in sections.items():
        if each.group_size and each.group_size % 32:
            message = f"{key}.group_size is {each.group_size}, which is no multiple of 32"
            yield Problem(message, "use 32, 64 or 128", key=f"{key}.group_size")
    for key, rule in widths.items():
        if not (rule.bits or rule.group_size):
            yield Problem(f"{key} changes nothing", "state bits or group_size", key=key)
        elif quant.scheme == "none" and rule.bits in (4, 8):
            fix = "choose a scheme such as quant=8da8w, or remove the rule"
            yield Problem(f"{key}.bits is {rule.bits}, but the scheme is none", fix, key=key)
    if backend not in ("coreml", "qnn"):
        yield from _idle(recipe, f"a model without a family on {backend}", "export.dtype")
    yield from check_constants(recipe.metadata.extra, (TASK, SCHEMA, LABELS, "get_max_seq_len"))
    if backend in ("openvino", "qnn"):
        yield from vendor_libraries.missing_extra(backend)
    elif backend == "coreml" and not importlib.util.find_spec("coremltools"):
        message = "the coreml backend needs coremltools, which is not installed"
        yield Problem(
            message, "use Python 3.13 or older on macOS or x86-64 Linux", key="backend.name"
        )
    chip = find_chip(recipe.backend.soc) if isinstance(recipe.backend, QnnOptions) else None
    if isinstance(chip, Problem):
        yield chip
    varying = [x for x in checked.network.inputs if x.least != x.most]
    if varying and backend in FIXED_SHAPES and not checked.network.padded:
        message = f"{backend} takes fixed shapes, and {varying[0].name} is {varying[0]}"
        yield Problem(message, "state one shape in export.shapes", key="export.shapes")


def refusals(checked: ExportedChecked) -> list[Problem]:
    own = _refusals_of_a_file if checked.model.source.outline else _refusals
    return [*own(checked), *_refusals_of_any(checked)]
