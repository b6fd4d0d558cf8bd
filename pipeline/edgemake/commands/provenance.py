"""Finds what an artifact is measured against: its float model, and its quantized weights."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from edgemake.build.checking import check_recipe, load_model, located, read_source
from edgemake.build.plugins import for_reading
from edgemake.engine.record import DamagedError
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Output, Step
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, raise_errors, refuse
from edgemake.formats.discover import BESIDE_ADAPTER, PREPROCESSORS, adapter_weights
from edgemake.formats.quantized_file import FILE_NAME
from edgemake.plugins.code import distrusting
from edgemake.plugins.registry import using
from edgemake.recipe.compose import compose
from edgemake.recipe.keys import is_url
from edgemake.recipe.project import SUFFIXES, find_root, list_recipes
from edgemake.recipe.schema import Export, Recipe
from edgemake.recipe.schema.source import Source
from edgemake.routes.family.model import FamilyModel
from edgemake.routes.protocol import Model
from edgemake.sources import fetch
from edgemake.tasks.common.artifact import Artifact

Manifest = Mapping[str, Any]


def _built_from(described: Manifest, files: Mapping[str, File]) -> bool:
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


def float_model(reference: str | Path | None, store: Store, subject: Artifact) -> Model | str:
    """The `reference`, else the manifest's checkpoint, or a sentence on why that cannot be had."""
    return _named_model(reference, subject, store) if reference else _own_model(subject, store)


def quantized_weights(engine: Engine, subject: Artifact, model: Model) -> Mapping[str, File]:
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
