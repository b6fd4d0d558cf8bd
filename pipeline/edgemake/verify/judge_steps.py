"""Plans the judge, which holds edgemake's reading of a checkpoint to transformers' reading.

Every other check compares a file with edgemake's own float model, so none of them can see a
setting that was misread. The judge's key has the checkpoint and the recipe's `params`, and nothing
of the target, so all builds of a checkpoint share one run. Planning imports no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.checkpoint import modules
from edgemake.checkpoint.config import read_statements, spellings_of
from edgemake.checkpoint.load import Checkpoint
from edgemake.engine.step import File, Input, Stage, Step
from edgemake.families.common.family import Family
from edgemake.families.common.fields import LOCAL
from edgemake.families.common.media import Media
from edgemake.formats.discover import PREPROCESSORS
from edgemake.graph.spec import ModelSpec

JUDGE = "verify-source"
_LIBRARIES = ("tokenizers", "sentencepiece", "tiktoken", "jinja2")
_IMPORTS = 700 << 20  # what torch and transformers take
# These `params` say what to do with a model's outputs, and nothing of how it computes them.
_AFTER_THE_MODEL = (
    "bos_id",
    "eos_ids",
    "multiple_of",
    "ffn_dim_multiplier",
    "labels",
    "problem_type",
)


@dataclass(frozen=True)
class Override:
    """One of a recipe's `params`. `local` says that it is of the layers with a window."""

    name: str
    value: Any
    spellings: tuple[str, ...]
    local: bool = False


@dataclass(frozen=True)
class Judging:
    """`excuse` is why transformers is not asked. `subject` is whatever the task's stage needs."""

    spec: ModelSpec
    overrides: tuple[Override, ...]
    excuse: str | None
    subject: Any
    lower_case: bool  # sentence-transformers does this before the tokenizer sees a text


def config_name(files: Mapping[str, Any]) -> str | None:
    """The config in transformers' form that the build reads, if it reads one."""
    given = [name for name in files if name.startswith("params/")]
    names = (name for name in given or ["config.json"] if name in files)
    return next(
        (n for n in names if not n.endswith(("params.json", "generation_config.json"))), None
    )


def _overrides(spec: ModelSpec, params: Mapping[str, Any]) -> tuple[Override, ...]:
    if not isinstance(spec, Family) or isinstance(spec, Media):  # whose task reads its params
        return ()
    family = type(spec.body)
    of_network = {name: value for name, value in params.items() if name not in modules.PARAMS}
    spelled, stated = spellings_of(family), read_statements(of_network, None, None, family, [])
    return tuple(
        Override(
            name,
            each.value,
            tuple(key.removeprefix(LOCAL) for key, (field, _) in spelled.items() if field == name),
            name.startswith(LOCAL),
        )
        for name, each in sorted(stated.items())
        if name not in _AFTER_THE_MODEL
    )


def _excuse(checkpoint: Checkpoint, files: Mapping[str, File], too_large: bool) -> str | None:
    if checkpoint.packing:
        return f"the checkpoint is {checkpoint.packing}"
    if not config_name(files):
        return "the checkpoint has no config.json"
    return "it would take more than launcher.memory_gb" if too_large else None


def judge_step(
    run: str,
    subject: Any,
    checkpoint: Checkpoint,
    files: Mapping[str, File],
    params: Mapping[str, Any],
    inputs: Mapping[str, Input],
    most_memory: int | None,
) -> Step:
    """`run` is the task's stage, which takes a `Judging`. `files` are all of the source's."""
    spec = checkpoint.spec
    memory = _IMPORTS + 4 * spec.block_weights + 2000 * spec.vocab_size
    excuse = _excuse(checkpoint, files, most_memory is not None and memory > most_memory)
    described = (config_name(files), *PREPROCESSORS)
    weights = {name: files[name] for name in checkpoint.weight_files}
    own = {"weights": weights, "configs": {n: files[n] for n in described if n and n in files}}
    lower_case = bool(checkpoint.reading and checkpoint.reading.lower_case)
    judging = Judging(spec, _overrides(spec, params), excuse, subject, lower_case)
    return Step(Stage(JUDGE, run, _LIBRARIES, wide=True), judging, {**own, **inputs}, memory=memory)


def text_judge_step(
    checkpoint: Checkpoint,
    files: Mapping[str, File],
    params: Mapping[str, Any],
    shipped: Step | None,
    most_memory: int | None,
) -> Step:
    """Its files are the loss probe's tokens.npy and logits.npy. `shipped` ships the tokenizer."""
    shipment = shipped and replace(shipped.params, paired_merges=False)
    run, inputs = "edgemake.verify.judge_text:judge", shipped.inputs if shipped else {}
    return judge_step(run, shipment, checkpoint, files, params, inputs, most_memory)
