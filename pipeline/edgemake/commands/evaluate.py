"""`eval`: the quality and speed of a model file, ours or another tool's."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from edgemake.build.checking import check_recipe, load_model, located, read_source
from edgemake.build.plugins import for_reading, opening
from edgemake.commands.run import refuse_options
from edgemake.devices.address import parse_device
from edgemake.devices.timing import ready
from edgemake.engine.record import DamagedError
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Output, Step
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem, raise_errors, refuse
from edgemake.evaluate.grading import MATCHES
from edgemake.evaluate.subject import locate
from edgemake.formats.discover import BESIDE_ADAPTER, PREPROCESSORS, adapter_weights
from edgemake.formats.quantized_file import FILE_NAME
from edgemake.plugins.code import distrusting
from edgemake.plugins.registry import using
from edgemake.recipe.compose import compose
from edgemake.recipe.keys import is_url
from edgemake.recipe.project import SUFFIXES, find_root, list_recipes
from edgemake.recipe.schema import Export, Recipe
from edgemake.recipe.schema.evaluation import Eval
from edgemake.recipe.schema.source import Source
from edgemake.routes.family.model import FamilyModel
from edgemake.routes.protocol import Model
from edgemake.sources import fetch
from edgemake.tasks import task_in
from edgemake.tasks.common.artifact import Artifact, EvalRequest, Report
from edgemake.tasks.common.device_speed import check_timing


def _built_from(described: Mapping[str, Any], files: Mapping[str, File]) -> bool:
    # Not every manifest lists these.
    beside = {f"adapter/{name}" for name in BESIDE_ADAPTER}
    beside |= {*PREPROCESSORS, *adapter_weights(files)} - described["inputs"].keys()
    digests = {file.digest for name, file in files.items() if name not in beside}
    return digests <= {f["sha256"] for f in described["inputs"].values()}


def _read(source: Source, root: Path, store: Store, subject: Artifact) -> Model:
    fetched, described = fetch(source, store, root), subject.manifest or {}
    stated = described["recipe"] if described and _built_from(described, fetched.files) else {}
    export = Export(route=stated.get("export", {}).get("route", Export.route))
    recipe = Recipe(
        source=source, task=stated.get("task"), params=stated.get("params", {}), export=export
    )
    with using(for_reading(described, subject.path, root)):
        model = read_source(recipe, fetched, store, root)
    raise_errors(model.problems)
    return model


def _named_model(reference: str | Path, subject: Artifact, store: Store) -> Model:
    """`reference` is what `source.uri` takes, or a recipe, whose source is then used."""
    text = str(reference)
    if not is_url(text) and (
        text.endswith(SUFFIXES) or (text in list_recipes() and not Path(text).exists())
    ):
        with distrusting(None):  # the user has named it
            return load_model(compose(text), store)
    uri = text if is_url(text) else str(Path(text).expanduser().absolute())
    return _read(Source(uri), find_root(), store, subject)


def _own_model(subject: Artifact, store: Store) -> Model | str:
    if subject.manifest is None:
        return f"{subject.path.name} has no manifest that names its float model"
    stated = subject.manifest["recipe"].get("source", {})
    keys = (field.name for field in fields(Source) if field.name != "adapters")
    source = Source(**{key: stated.get(key) for key in keys})
    reasons = []
    for root in dict.fromkeys((find_root(subject.path.parent), find_root())):
        try:
            model = _read(source, root, store, subject)
        except EdgemakeError as error:
            reasons.append(f"its source cannot be read here: {error.problems[0].message}")
            continue
        if _built_from(subject.manifest, model.fetched.files):
            return model
        reasons.append(f"its source, {source.uri}, has changed since the build")
    return reasons[0]


def _float_model(reference: str | Path | None, store: Store, subject: Artifact) -> Model | str:
    """The `reference`, else the manifest's checkpoint, or a sentence on why that cannot be had."""
    return _named_model(reference, subject, store) if reference else _own_model(subject, store)


def _quantized_weights(engine: Engine, subject: Artifact, model: Model) -> Mapping[str, File]:
    """The tensors that were linked into the artifact: from the store, or else made again."""
    described, store = subject.manifest, model.store
    assert described is not None and isinstance(model, FamilyModel)
    if not _built_from(described, model.weights):
        message = f"{subject.path.name} was not built from this float model"
        raise refuse(message, "give its own checkpoint as --reference")
    for stage in described["stages"]:
        with suppress(DamagedError):
            if (found := store.find(stage["key"])) and FILE_NAME in found.files:
                return found.files
    with store.scratch() as folder:
        recipe = folder / "artifact.json"
        recipe.write_text(json.dumps({**described["recipe"], "eval": {}, "gates": {}}))
        composed = compose(recipe, root=find_root(subject.path.parent))
    with located(composed):
        tensors = check_recipe(composed, model).plan(engine).reference.files
    if not isinstance(tensors, Step):
        return tensors
    made = engine.run([tensors])[tensors]
    assert isinstance(made, Output)
    if made.digest not in {stage["digest"] for stage in described["stages"]}:
        message = f"quantizing again does not give the weights that {subject.path.name} holds"
        raise refuse(message, "build it again here, or use the store that built it")
    return made.files


def _check_arguments(settings: Eval) -> None:
    least = {
        "--tokens": (settings.tokens, 2),
        "--window": (settings.window, 2),
        "--limit": (settings.limit, 1),
        "--max-new-tokens": (settings.max_new_tokens, 1),
    }
    problems = [
        Problem(f"{name} is {value}", f"give {lowest} or more")
        for name, (value, lowest) in least.items()
        if value is not None and value < lowest
    ]
    if settings.match not in MATCHES:
        problems.append(Problem(f"--match is {settings.match}", f"give {', '.join(MATCHES)}"))
    asking = settings.match, settings.template, settings.max_new_tokens
    if not settings.examples and asking != (Eval.match, Eval.template, None):
        message = "--match, --no-template and --max-new-tokens have no effect without examples"
        problems.append(Problem(message, "add --examples FILE"))
    if settings.limit is not None and not settings.tasks:
        fix = "name tasks with --tasks; to score less of a text, use --tokens"
        problems.append(Problem("--limit has no effect without an lm-eval task", fix))
    if problems:
        raise InputError(*problems)


def evaluate(
    artifact: str | Path,
    *,
    text: str | Path | None = None,
    tokens: int = Eval.tokens,
    window: int = Eval.window,
    tokenizer: str | Path | None = None,
    reference: str | Path | None = None,
    speed: bool = True,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    examples: str | Path | None = None,
    match: Any = Eval.match,
    template: bool = Eval.template,
    max_new_tokens: int | None = None,
    engine: Engine | None = None,
    trust_code: bool = False,
    device: str | None = None,
) -> Report:
    """Measure the quality and the speed of a built model.

    - `artifact` is an artifact's folder or name, or any language model's .pte or .bin.
    - `text` is scored on its first `tokens` tokens, in separate windows of `window` tokens.
    - `reference` is the float checkpoint. It defaults to the one that the manifest names.
    - `examples` is a file of inputs with their right answers. `match`, `template` and
      `max_new_tokens` apply to them, and mean the same as in a recipe's `eval` section.
    - `tasks` are lm-eval's tasks, as names, files or folders. Each uses at most `limit` examples.
    - `device` is an address, ssh://HOST or adb://SERIAL, at which the file is timed.
    - `engine` keeps its workers alive, which saves time over several calls.
    - `trust_code` allows the plugins of an artifact from another project to run.

    Every figure except the speed is cached. The result is an `Evaluated` for a model that writes
    text, and a `TaskEvaluated` for any other model.
    """
    settings = Eval(
        text=None if text is None else str(text),
        tokens=tokens,
        window=window,
        examples=None if examples is None else str(examples),
        match=match,
        template=template,
        max_new_tokens=max_new_tokens,
        tasks=tuple(map(str, tasks)),
        limit=limit,
    )
    _check_arguments(settings)
    if device is not None and not speed:
        raise refuse("--device times the file, and --no-speed says not to", "remove one of the two")
    there = None if device is None else parse_device(device, Path.cwd())
    path, described = locate(artifact)
    found, store = Artifact(path.absolute(), described), engine.store if engine else Store()
    changed = [name for name, usual in vars(Eval()).items() if getattr(settings, name) != usual]
    changed += ["tokenizer"] * (tokenizer is not None)
    with (
        opening(described, found.path, store, trust_code),
        nullcontext(engine) if engine else Engine(store) as running,
    ):
        task = task_in(described)
        refuse_options(task, (name for name in changed if name != "examples"))
        if there:
            check_timing(there, path.name, task.CONVERSES)
            there = ready(there)
        of_float = partial(_float_model, reference, running.store)
        quantized = partial(_quantized_weights, running)
        return task.evaluate(
            found, EvalRequest(settings, tokenizer, speed, of_float, quantized, there), running
        )
