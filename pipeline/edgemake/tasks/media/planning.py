"""The engine's tasks for a model that listens or looks. Planning them imports no torch."""

import math
from dataclasses import replace
from hashlib import sha256

from edgemake.backends.protocol import Steps
from edgemake.engine.step import File, Input, Stage, Step
from edgemake.evaluate.own_task_checks import Wanted
from edgemake.evaluate.steps import int8_layers
from edgemake.graph.spec import ModelSpec
from edgemake.linker.contract import constant_methods
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tasks import get_task
from edgemake.tasks.common.planning import with_other_builds
from edgemake.tasks.common.protocol import MediaTask, Setup
from edgemake.verify.steps import with_source_checks

_HERE = "edgemake.tasks.media"
_READERS = ("numpy", "tokenizers", "jinja2", "av", "pillow")
_RUNTIME = ("executorch", "torch", *_READERS)
_REFERENCE = Stage("reference", f"{_HERE}.reference:record", ("torch", *_READERS), wide=True)
_VERIFY = Stage("verify", f"{_HERE}.verify:verify", (*_RUNTIME, "pytorch-tokenizers"))
_FLOAT = replace(_REFERENCE, name="eval-float", run=f"{_HERE}.reference:attempts")
_SCORE = Stage("eval", f"{_HERE}.measure:score", (*_RUNTIME, "rapidfuzz"))
_SPEED = Stage("speed", f"{_HERE}.measure:speed", _RUNTIME, exclusive=True)
_LIBRARIES, _KEPT = 800 << 20, 1 << 30  # torch and the runtime; the weights that PyTorch keeps


def setup_of(target: Target, settings: Eval | None = None) -> Setup:
    settings = settings or Eval()
    task, context = get_task(target.spec.task), target.export.context_length
    assert isinstance(task, MediaTask)
    ids, asking = (target.bos_id, target.eos_ids), (settings.match, settings.max_new_tokens)
    return Setup(task, vars(target.spec)["preprocessing"], context, *ids, *asking)


def _bundled(setup: Setup) -> dict[str, Input]:
    """A stage finds the task's own examples in the package. As its input, they enter its key."""
    data = {path: path.read_bytes() for path in sorted(setup.task.own_examples().parent.iterdir())}
    return {"own": {p.name: File(p, sha256(b).hexdigest(), len(b)) for p, b in data.items()}}


def _in_pytorch(spec: ModelSpec) -> int:
    size = 4 * sum(map(math.prod, spec.shapes().values()))
    return _LIBRARIES + min(size, _KEPT) + 6 * spec.block_weights


def steps_of(recipe: Recipe, target: Target, upstream: Upstream, link: Step) -> Steps:
    spec, setup, tokenizer = target.spec, setup_of(target), upstream.tokenizer
    assert tokenizer
    params = spec, setup, int8_layers(target.scheme, target.layout)
    inputs: dict[str, Input] = {"tensors": upstream.tensors, "tokenizer": tokenizer}
    reference = Step(_REFERENCE, params, inputs | _bundled(setup), memory=_in_pytorch(spec))
    inputs = {"model": link, "reference": reference, "tokenizer": tokenizer}
    constants = constant_methods(target, fused_attention=target.options.name == "xnnpack")
    verify = Step(_VERIFY, (setup, constants), inputs, memory=_LIBRARIES + 4 * link.disk)
    verify = with_other_builds(verify, recipe, f"{_HERE}.verify:on_other_build")
    encodes = "prompt" in setup.task.OPTIONS  # else the runner's tokenizer only writes
    return Steps(link, with_source_checks(verify, target, upstream, calibrated=False, pte=encodes))


def score_step(
    setup: Setup, model: Input, tokenizer: Input, own: Wanted, exact: tuple[ModelSpec, Input] | None
) -> Step:
    """`exact` is the float model and its weights, whose attempts every build of it shares."""
    reads: dict[str, Input] = {"tokenizer": tokenizer}
    reads |= {"examples": {"examples.jsonl": own.examples}} if own.examples else _bundled(setup)
    if own.media:
        reads["media"] = {str(at): file for at, file in enumerate(own.media.values())}
    inputs = {"model": model, **reads}
    if exact:
        spec, weights = exact
        reads |= {"tensors": weights}
        inputs["float"] = Step(_FLOAT, (spec, setup), reads, memory=_in_pytorch(spec))
    size = model.disk if isinstance(model, Step) else sum(file.size for file in model.values())
    return Step(_SCORE, setup, inputs, memory=_LIBRARIES + 2 * size)


def as_timing(of_text: Step, setup: Setup) -> Step:
    """In place of the task that would time a text model's file."""
    return replace(of_text, stage=_SPEED, params=(setup, of_text.params))
