"""The steps of the methods that need text. Planning them imports no torch."""

import math
from dataclasses import replace

from edgemake.engine.step import File, Input, Stage, Step
from edgemake.errors import Problem
from edgemake.graph.layout import Layout
from edgemake.graph.patterns import groups
from edgemake.graph.spec import ModelSpec
from edgemake.quant.calibration_params import (
    GptqParams,
    SamplingParams,
    SensitivityParams,
    TextParams,
    windows_of,
)
from edgemake.quant.methods import METHODS
from edgemake.quant.schemes import SCHEMES, plan_layout
from edgemake.quant.stage import rounding_step
from edgemake.recipe.schema.quant import Calibration, Quant
from edgemake.tokenizer.text import is_jsonl

_TORCH = ("torch", "numpy")
_WRITE = Stage("calibrate", "edgemake.quant.sampling:write_text", _TORCH, wide=True)
_READ = Stage(
    "calibrate", "edgemake.quant.user_text:read_text", ("numpy", "tokenizers"), light=True
)
_WRAP = replace(_READ, run="edgemake.quant.user_text:read_whole_texts")
_RANK = Stage("order", "edgemake.quant.ranking:rank", _TORCH, wide=True)
_SENSE = Stage("gradients", "edgemake.quant.sensitivity:measure", _TORCH, wide=True)
_QUANTIZE = Stage("quantize", "edgemake.quant.sequential:quantize", _TORCH, wide=True)
_GRADIENT_TOKENS = 4096
_SENTENCES = 64  # tokens in a window of a model that reads whole texts: each gives one gradient
_LARGE = 10**9  # weights
_TORCH_MEMORY = 600 << 20


def check_calibration(spec: ModelSpec, quant: Quant, route: str, budget_key: str) -> list[Problem]:
    """Warnings about text that would go unused, be too little, or take hours to write."""
    settings, key = quant.calibration, "quant.calibration.text"
    compensated = quant.method not in METHODS and route != "pass"
    static = SCHEMES[quant.scheme].activations == "static int16"
    if quant.scheme == "none" or not (compensated or static or quant.budget_mb is not None):
        if not settings.text:
            return []
        why = (
            "the checkpoint's integers pass through"
            if route == "pass"
            else "nothing here is calibrated"
        )
        fix = f"choose quant=best, or remove {key}"
        return [Problem(f"{key} has no effect: {why}", fix, key=key, severity="warning")]
    asked = "quant.scheme" if quant.budget_mb is None else budget_key
    asked = "quant.method" if compensated else asked
    if list(spec.methods) != ["forward"] or "tokens" not in spec.inputs:
        message = f"{asked} needs calibration, which takes a model of one method that reads tokens"
        return [Problem(message, f"use {' or '.join(METHODS)} and no budget", key=asked)]
    if not (spec.continues_text or settings.text or asked == "quant.scheme"):
        message = f"{asked} needs text to calibrate on, and this model cannot write its own"
        return [Problem(message, f"set {key} to a file of texts like the app's", key=asked)]
    problems, enough = [], 2 * spec.widest
    if compensated and settings.tokens < min(enough, Calibration.tokens):
        count = "quant.calibration.tokens"
        message = f"{count} is {settings.tokens}, too few for rows of {enough // 2} weights"
        fix = f"set it to {enough} or more, or quant.method=mse may do better"
        problems.append(Problem(message, fix, key=count, severity="warning"))
    if compensated and quant.method == "guided":
        found = (group for block in spec.blocks for group in groups(block.graph))
        if left := list(
            dict.fromkeys(n for group in found if not group.folds for n in group.names)
        ):
            message = (
                f"guided folds no scales into {', '.join(left)}: nothing before them can undo one"
            )
            problems.append(Problem(message, key="quant.method", severity="note"))
    if (
        spec.continues_text
        and not settings.text
        and sum(map(math.prod, spec.shapes().values())) > _LARGE
    ):
        message = "without a GPU, a model of this size can take hours to write its calibration text"
        problems.append(Problem(message, f"set {key} to a file", key=key, severity="warning"))
    return problems


def calibration_step(
    spec: ModelSpec,
    weights: Input,
    tokenizer: Step | None,
    bos_id: int | None,
    settings: Calibration,
    text: File | None,
) -> Step:
    """Gives tokens.npy, int64 [windows, length]: the user's text, or one that the model writes."""
    if tokenizer and not spec.continues_text:
        params = settings.tokens, min(_SENTENCES, spec.longest), settings.seed
        given: dict[str, Input] = {"text": {text.path.suffix: text}} if text else {}
        return Step(_WRAP, params, given | {"tokenizer": tokenizer})
    if text and tokenizer:
        reading = TextParams(settings.tokens, spec.longest, bos_id, is_jsonl(text.path))
        return Step(_READ, reading, {"text": {"text": text}, "tokenizer": tokenizer})
    writing = SamplingParams(
        spec, *windows_of(settings.tokens, spec.longest), bos_id, settings.seed
    )
    return Step(_WRITE, writing, {"weights": weights}, memory=writing.memory)


def _layer_memory(spec: ModelSpec) -> int:
    """A block in its float, folded and rounded forms, and the widest H with its factors."""
    return _TORCH_MEMORY + 4 * (3 * spec.block_weights + 5 * spec.widest**2)


def order_step(spec: ModelSpec, weights: Input, tokens: Step) -> Step:
    """Every method and budget of a checkpoint shares it."""
    inputs = {"weights": weights, "tokens": tokens}
    memory = _TORCH_MEMORY + 6 * spec.block_weights + 8 * _GRADIENT_TOKENS * spec.dim
    return Step(_RANK, (spec, _GRADIENT_TOKENS), inputs, memory=memory)


def sensitivity_step(spec: ModelSpec, quant: Quant, weights: Input, tokens: Step) -> Step:
    """It starts from the recipe's own layout, so all budgets of a sweep share it."""
    guided = quant.method == "guided"
    params = SensitivityParams(
        spec,
        plan_layout(spec, quant)[0],
        _GRADIENT_TOKENS,
        rounded=SCHEMES[quant.scheme].activations == "dynamic int8",
        compensated=quant.method not in METHODS,
        guided=guided,
    )
    traces = 4 * _GRADIENT_TOKENS * (10 * spec.dim + 5 * spec.widest)
    disk = 4 * _GRADIENT_TOKENS * spec.dim + guided * 10 * min(spec.dim, _GRADIENT_TOKENS) ** 2
    inputs = {"weights": weights, "tokens": tokens, "orders": order_step(spec, weights, tokens)}
    return Step(_SENSE, params, inputs, "", _layer_memory(spec) + traces, spec.n_layers * disk)


def quantize_step(
    spec: ModelSpec, layout: Layout, quant: Quant, weights: Input, tokens: Step, orders: Step | None
) -> Step:
    """Gives the same file as the data-free quantize stage."""
    inputs = {"weights": weights, "tokens": tokens} | ({"orders": orders} if orders else {})
    if quant.method == "guided":
        inputs["guides"] = sensitivity_step(spec, quant, weights, tokens)
    states = 4 * quant.calibration.tokens * (2 * spec.dim + spec.widest)
    disk = rounding_step(spec, layout, "mse", weights).disk
    params = GptqParams(spec, layout)
    return Step(_QUANTIZE, params, inputs, quant.method, _layer_memory(spec) + states, disk)
