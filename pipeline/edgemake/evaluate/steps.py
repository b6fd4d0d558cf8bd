"""Plans the measuring of a model. Importing this imports no torch."""

import functools
import hashlib
import os
import platform
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemake.backends.protocol import Steps
from edgemake.engine.step import File, Input, Stage, Step
from edgemake.errors import InputError, Problem
from edgemake.evaluate.gates import limits
from edgemake.evaluate.metrics import COMPARED, METRICS, SCORED
from edgemake.evaluate.scoring_params import FloatModel, Scoring, Timing
from edgemake.evaluate.windows import WindowParams
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tokenizer.text import check_text, is_jsonl

DEFAULT_TEXT = Path(__file__).with_name("default_text.txt")

_TOKENIZERS = ("tokenizers", "sentencepiece", "tiktoken")
_RUNTIMES = ("torch", "numpy", "executorch", "onnxruntime-qnn", "openvino")
_CUT = Stage("eval-text", "edgemake.evaluate.windows:cut", _TOKENIZERS, light=True)
_FLOAT = Stage("eval-float", "edgemake.evaluate.scoring:float_states", ("torch", "numpy"))
_SCORE = Stage("eval", "edgemake.evaluate.scoring:score", _RUNTIMES)
_SPEED = Stage("speed", "edgemake.evaluate.speed:speed", _RUNTIMES + _TOKENIZERS, exclusive=True)
_WORKING_MEMORY = 900 << 20  # torch, and two blocks of logits


def wants_score(recipe: Recipe) -> bool:
    gated = (METRICS.get(limit.metric) for _, limit in limits(recipe.gates))
    return recipe.eval.enabled or any(metric in (*SCORED, *COMPARED) for metric in gated)


def check_eval(recipe: Recipe, has_tokenizer: bool) -> list[Problem]:
    """What would stop the recipe's scoring, found before anything is built."""
    problems = []
    if wants_score(recipe) and not has_tokenizer:
        key = "eval.enabled" if recipe.eval.enabled else "gates"
        message = "scoring the model needs a tokenizer, and the checkpoint has none"
        problems.append(Problem(message, "set source.tokenizer", key=key))
    if wants_score(recipe) and recipe.eval.text:
        try:
            check_text(Path(recipe.eval.text))
        except InputError as error:
            problems += [replace(problem, key="eval.text") for problem in error.problems]
    return problems


@functools.cache
def default_text() -> File:
    data = DEFAULT_TEXT.read_bytes()
    return File(DEFAULT_TEXT, hashlib.sha256(data).hexdigest(), len(data))


def cut_step(
    tokenizer: Input, text: File | None, settings: Eval, context_length: int, bos_id: int | None
) -> Step:
    """A window is no longer than the model's context."""
    text = text or default_text()
    name = "text.jsonl" if is_jsonl(text.path) else "text.txt"
    params = WindowParams(settings.tokens, min(settings.window, context_length), bos_id)
    return Step(_CUT, params, {"tokenizer": tokenizer, "text": {name: text}})


def tokens_step(target: Target, upstream: Upstream, settings: Eval, text: File | None) -> Step:
    """The windows that `score_step` scores."""
    assert upstream.tokenizer is not None, "check_eval asks for one"
    context_length = target.export.context_length
    return cut_step(upstream.tokenizer, text, settings, context_length, target.bos_id)


def scoring_step(
    params: Scoring, subject: dict[str, Input], tokens: Step, weights: Input | None, label: str = ""
) -> Step:
    """`subject` is {"model": its files} or {"tensors": ...}. `weights` are the float model's."""
    inputs = {**subject, "tokens": tokens}
    memory = _WORKING_MEMORY
    if params.model and weights is not None:
        spec = params.model.spec
        block = spec.block_weights
        states = Step(
            _FLOAT,
            params.model.as_trained,
            {"weights": weights, "tokens": tokens},
            memory=_WORKING_MEMORY + 6 * block,
            disk=4 * spec.dim * tokens.params.tokens,
        )
        inputs |= {"weights": weights, "float": states}
        memory += 6 * block
    for source in subject.values():
        memory += source.disk if isinstance(source, Step) else sum(f.size for f in source.values())
    return Step(_SCORE, params, inputs, label, memory=memory)


def score_step(
    target: Target, upstream: Upstream, steps: Steps, settings: Eval, text: File | None
) -> Step:
    """Scores a build against its float model, whose outputs every build of it shares.

    The result has perplexity, float_perplexity, kl and top1, each also with "_error", then
    scored_tokens, window and the sentence scored_on. kl.npy has each scored token's KL.
    A cut vocabulary adds dropped_mass.
    """
    spec, uncut = target.spec, upstream.uncut
    model = FloatModel.at(uncut.spec if uncut else spec, target.export.context_length)
    subject: dict[str, Input]
    if steps.runs_here:
        params = Scoring(spec.vocab_size, model, twin=steps.twin is not None)
        subject = {"model": steps.twin or steps.link}
    else:
        params = Scoring(spec.vocab_size, model, int8_activations=target.int8_inputs)
        subject = {"tensors": upstream.tensors}
    tokens = tokens_step(target, upstream, settings, text)
    weights = uncut.reordered if uncut else upstream.weights
    return scoring_step(params, subject, tokens, weights, steps.link.label)


@functools.cache
def _machine() -> Timing:
    name = platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        name += next((line.partition(":")[2] for line in lines if "model name" in line), "")
    return Timing(name, os.cpu_count())


def speed_step(link: Step, tokenizer: Step | None) -> Step:
    """Runs alone. The result has the fields of `evaluate.speed.Speed`."""
    inputs = {"model": link} | ({"tokenizer": tokenizer} if tokenizer else {})
    return Step(_SPEED, _machine(), inputs, link.label, memory=_WORKING_MEMORY + link.disk)


def fresh_speed_step(
    model: Mapping[str, File], tokenizer: Input, constants: dict[str, Any] | None
) -> Step:
    """As `speed_step`, for files outside the store, and never from the cache."""
    params = replace(_machine(), constants=constants, moment=time.time_ns())
    memory = _WORKING_MEMORY + sum(file.size for file in model.values())
    return Step(_SPEED, params, {"model": model, "tokenizer": tokenizer}, memory=memory)
