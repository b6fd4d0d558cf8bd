"""The engine's tasks for a model that reads whole texts. Planning them imports no torch."""

from collections.abc import Mapping
from dataclasses import replace

from edgemake.backends.protocol import Steps
from edgemake.checkpoint.load import Checkpoint
from edgemake.engine.step import File, Input, Stage, Step
from edgemake.evaluate.steps import default_text, int8_layers
from edgemake.graph.spec import ModelSpec
from edgemake.linker.one_call import one_call_methods
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema import Recipe
from edgemake.tasks import get_task
from edgemake.tasks.common.inputs import Encoding
from edgemake.tasks.common.protocol import MediaTask
from edgemake.tasks.common.verify import Proving
from edgemake.tokenizer.text import is_jsonl
from edgemake.tokenizer.whole import WholeShipment
from edgemake.verify.app_runtime import with_app_checks
from edgemake.verify.steps import with_source_checks

_HERE = "edgemake.tasks.common"
_RUNTIME = ("executorch", "torch", "numpy")
_SHIP = Stage("tokenizer", "edgemake.tokenizer.whole:ship", ("tokenizers",), light=True)
_PROBES = Stage("probes", f"{_HERE}.inputs:probes", ("tokenizers",), light=True)
_SAMPLES = Stage("eval-text", f"{_HERE}.inputs:samples", ("tokenizers",), light=True)
_REFERENCE = Stage("reference", f"{_HERE}.reference:compute", ("torch", "numpy"))
_VERIFY = Stage("verify", f"{_HERE}.verify:verify", _RUNTIME)
_ELSEWHERE = f"{_HERE}.verify:on_other_build"
_SCORE = Stage("eval", f"{_HERE}.measure:score", _RUNTIME)
_SPEED = Stage("speed", f"{_HERE}.measure:speed", _RUNTIME, exclusive=True)
_LONGEST_PROBE = 2048
_LIBRARIES = 600 << 20  # what torch and the runtime take


def ship_step(checkpoint: Checkpoint, files: Mapping[str, File], longest: int) -> Step:
    info, reading = checkpoint.tokenizer, checkpoint.reading
    assert info and reading
    params = WholeShipment(info.main_file, longest, reading.lower_case, reading.prompts)
    return Step(_SHIP, params, {"tokenizer": {name: files[name] for name in info.files}})


def _computing(
    name: str, spec: ModelSpec, tensors: Input, feeds: Step, rounded: tuple[str, ...] = ()
) -> Step:
    inputs, memory = {"tensors": tensors, "feeds": feeds}, _LIBRARIES + 6 * spec.block_weights
    return Step(replace(_REFERENCE, name=name), (spec, rounded), inputs, memory=memory)


def encoding_of(target: Target, upstream: Upstream) -> Encoding:
    assert upstream.tokenizer
    shipment: WholeShipment = upstream.tokenizer.params
    task = get_task(target.spec.task)
    assert not isinstance(task, MediaTask)
    return Encoding(task, shipment.longest, shipment.prompts)


def with_other_builds(verify: Step, recipe: Recipe, run: str) -> Step:
    """`verify`, which now waits for `run` to pass on the app's release and processor."""
    elsewhere = {
        name: replace(task, stage=replace(task.stage, run=run), inputs=verify.inputs)
        for name, task in with_app_checks(verify, recipe).inputs.items()
        if name not in verify.inputs and isinstance(task, Step)
    }
    return replace(verify, inputs={**verify.inputs, **elsewhere})


def steps_of(recipe: Recipe, target: Target, upstream: Upstream, link: Step) -> Steps:
    spec, encoding = target.spec, encoding_of(target, upstream)
    assert upstream.tokenizer
    short = replace(encoding, longest=min(encoding.longest, _LONGEST_PROBE))
    feeds = Step(_PROBES, short, {"tokenizer": upstream.tokenizer})
    rounded = int8_layers(target.scheme, target.layout)
    reference = _computing("reference", spec, upstream.tensors, feeds, rounded)
    constants = one_call_methods(spec, encoding.longest)
    params = Proving(encoding.task.SLACK, target.export.dtype, encoding.longest, constants)
    inputs = {"model": link, "feeds": feeds, "reference": reference}
    verify = Step(_VERIFY, params, inputs, memory=_LIBRARIES + 2 * link.disk)
    verify = with_other_builds(verify, recipe, _ELSEWHERE)
    return Steps(link, with_source_checks(verify, target, upstream, calibrated=False, pte=False))


def samples_step(
    encoding: Encoding, tokenizer: Input, text: File | None, pairs: File | None
) -> Step:
    text = text or default_text()
    inputs = {
        "tokenizer": tokenizer,
        "text": {f"text.{'jsonl' if is_jsonl(text.path) else 'txt'}": text},
    }
    return Step(_SAMPLES, encoding, inputs | ({"pairs": {"pairs.jsonl": pairs}} if pairs else {}))


def score_step(model: Input, samples: Step, exact: tuple[ModelSpec, Input] | None) -> Step:
    """`exact` is the float model and its weights, whose outputs every build of it shares."""
    inputs = {"model": model, "feeds": samples}
    inputs |= {"float": _computing("eval-float", *exact, samples)} if exact else {}
    size = model.disk if isinstance(model, Step) else sum(file.size for file in model.values())
    return Step(_SCORE, samples.params.task, inputs, memory=_LIBRARIES + 2 * size)


def as_timing(of_text: Step) -> Step:
    """In place of the task that would time a text model's file."""
    return replace(of_text, stage=_SPEED, inputs={"model": of_text.inputs["model"]})
