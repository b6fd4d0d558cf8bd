"""`export.vocabulary`: the model with only some of its tokens, and a tokenizer to match.

Everything after this builds the smaller model as it would any other. Its size decides what `check`
reports, so the tokens are chosen here, by stages that the store keeps.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgemake.checkpoint.ids import resolve_ids
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Input, Output, Stage, Step
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.families.common.family import Family
from edgemake.formats.discover import KEPT_IDS
from edgemake.formats.faults import some
from edgemake.formats.kept_ids import Kept, read_kept
from edgemake.recipe.schema import Recipe
from edgemake.routes.protocol import output_of
from edgemake.tokenizer.info import read_tokenizer
from edgemake.tokenizer.pruning import is_script
from edgemake.tokenizer.text import is_jsonl
from edgemake.tokenizer.vocabulary_stage import Choosing, Splitting
from edgemake.tokenizer.whole import read_whole_tokenizer

if TYPE_CHECKING:
    from edgemake.routes.family.model import FamilyModel

KEY = "export.vocabulary"
_TEXT = f"{KEY}.text"
_CHOOSE = Stage("vocabulary", "edgemake.tokenizer.vocabulary_stage:choose", light=True)
_COVER = Stage("vocabulary-check", "edgemake.tokenizer.vocabulary_stage:cover", light=True)
_OTHER_TEXT = f"set {_TEXT} to other data, such as the training set"


@dataclass(frozen=True)
class Cut:
    """`texts` has the file that it was chosen by, under its key."""

    model: "FamilyModel"
    file: File
    kept: Kept
    texts: Mapping[str, File]
    problems: tuple[Problem, ...]

    def renumbered(self, source_id: int) -> int:
        """An id that the source lacks stays, for the error that names it."""
        return self.kept.ids.index(source_id) if source_id in self.kept.ids else source_id


def _mistakes(recipe: Recipe, model: "FamilyModel") -> Iterator[Problem]:
    vocabulary, store = recipe.export.vocabulary, model.store
    for name in vocabulary.scripts:
        if not is_script(name):
            fix = "give its name in Unicode, such as Latin, Cyrillic, Arabic, Han or Hiragana"
            yield Problem(f"{name} is not a script", fix, key=f"{KEY}.scripts")
    if not model.checkpoint.tokenizer:
        message = f"{KEY} needs a tokenizer, and the checkpoint has none"
        yield Problem(message, "set source.tokenizer", key=KEY)
    if recipe.source.adapters:
        fix = "merge one with source.adapter, or remove the vocabulary"
        yield Problem(f"{KEY} cannot be used with source.adapters", fix, key=KEY)
    if not vocabulary.text:
        return
    if not (text := Path(vocabulary.text)).is_file():
        yield Problem(f"{_TEXT} is {text}, which is not a file", "correct the path", key=_TEXT)
        return
    for key, path in {"eval.examples": recipe.eval.examples, "eval.text": recipe.eval.text}.items():
        if (file := _file(model, path)) and file.digest == store.file(text).digest:
            message = f"{_TEXT} is {key}, so the scores would not show what the cut loses"
            yield Problem(message, _OTHER_TEXT, key=_TEXT)


def _file(model: "FamilyModel", name: str | None) -> File | None:
    return model.store.file(Path(name)) if name and Path(name).is_file() else None


def _reading(model: "FamilyModel", text: File | None) -> tuple[Splitting, dict[str, Input]]:
    info, reading = model.checkpoint.tokenizer, model.checkpoint.reading
    assert info
    prompts = tuple(sorted(reading.prompts.values())) if reading else None
    lower_case, jsonl = bool(reading and reading.lower_case), bool(text and is_jsonl(text.path))
    inputs: dict[str, Input] = {"tokenizer": {n: model.fetched.files[n] for n in info.files}}
    inputs |= {"text": {"text": text}} if text else {}
    return Splitting(info.main_file, info.built_by, prompts, lower_case, jsonl), inputs


def _run(model: "FamilyModel", step: Step) -> Output:
    try:
        with Engine(model.store) as engine:
            return output_of(engine.run([step]), step)
    except InputError as error:
        raise InputError(*(replace(each, key=KEY) for each in error.problems)) from None


def uncovered(
    model: "FamilyModel", kept: File, examples: File, text: File | None = None
) -> Iterator[Problem]:
    """Of examples that use dropped tokens, or that the vocabulary's own `text` holds."""
    splitting, inputs = _reading(model, text)
    inputs |= {"examples": {"examples": examples}, "kept": {KEPT_IDS: kept}}
    try:
        found = _run(model, Step(_COVER, splitting, inputs)).result
    except InputError:  # the examples' own check names a bad line
        return
    count, first = found["examples"], "The first is on line {} of the examples."
    if lines := found["dropped"]:
        tokens = some([*map(repr, found["tokens"])], 5)
        yield Problem(
            f"{len(lines)} of the {count} examples use tokens that were dropped, such as {tokens}",
            f"give {_TEXT} more text of their kind, or add {KEY}.common or {KEY}.scripts",
            f"{first.format(lines[0])} The model gets other pieces there than it was trained on.",
            KEY,
            severity="warning",
        )
    if lines := found["seen"]:
        message = f"the vocabulary's text holds {len(lines)} of the {count} examples"
        detail = f"{first.format(lines[0])} Their scores would flatter the file."
        problem = Problem(message, _OTHER_TEXT, detail, _TEXT)
        yield problem if 2 * len(lines) > count else replace(problem, severity="warning")


def cut_vocabulary(recipe: Recipe, model: "FamilyModel") -> Cut | None:
    """Raises InputError for what stops the cut."""
    vocabulary, checkpoint = recipe.export.vocabulary, model.checkpoint
    if not (vocabulary.scripts or vocabulary.text or vocabulary.common):
        return None
    raise_errors([*model.problems, *_mistakes(recipe, model)])
    spec, text = checkpoint.spec, _file(model, vocabulary.text)
    assert isinstance(spec, Family)
    bos_id, eos_ids, _ = resolve_ids(checkpoint, recipe.metadata.bos_id, recipe.metadata.eos_ids)
    ids = (bos_id, checkpoint.bos_id, *eos_ids)
    named = {each for each in ids if each is not None and 0 <= each < spec.vocab_size}
    splitting, inputs = _reading(model, text)
    scripts = tuple(sorted({*vocabulary.scripts}))
    wanted = named | {*range(min(vocabulary.common, spec.vocab_size))}
    params = Choosing(splitting, scripts, tuple(sorted(wanted)), spec.vocab_size)
    files = _run(model, Step(_CHOOSE, params, inputs)).files
    paths, kept = {name: f.path for name, f in files.items()}, read_kept(files[KEPT_IDS].path)
    size, examples = len(kept.ids), _file(model, recipe.eval.examples)
    info = read_whole_tokenizer(paths, size, None) if checkpoint.reading else read_tokenizer(paths)
    if info and info.size > size:  # the config names a token past the model's end
        info = replace(info, limit=size)
    smaller = replace(
        checkpoint,
        spec=spec.with_table(size, spec.tied),
        weight_files=(*checkpoint.weight_files, KEPT_IDS),
        tokenizer=info,
        bos_id=kept.ids.index(checkpoint.bos_id) if checkpoint.bos_id in named else None,
        eos_ids=(),
    )
    fetched = replace(model.fetched, files={**model.weights, **files})
    message = f"the vocabulary keeps {size:,} of the model's {spec.vocab_size:,} tokens"
    problems = [Problem(message, key=KEY, severity="note")]
    problems += uncovered(model, files[KEPT_IDS], examples, text) if examples else ()
    built, texts = (
        replace(model, checkpoint=smaller, fetched=fetched),
        {_TEXT: text} if text else {},
    )
    return Cut(built, files[KEPT_IDS], kept, texts, tuple(problems))
