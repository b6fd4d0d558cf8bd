"""The user's examples, which may name files that lie beside them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, placed
from edgemake.evaluate.examples import Example
from edgemake.evaluate.gates import check_limits
from edgemake.evaluate.own_task import EvalInputs
from edgemake.formats.faults import collect, reading
from edgemake.routes.protocol import Checked
from edgemake.tasks.common.model import LoadedModel, Setup
from edgemake.tasks.common.planning import setup_of

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task

_MOST_PROBLEMS = 10


def media_of(path: Path, examples: Sequence[Example]) -> dict[str, Path]:
    """Each file once, by the name that the examples at `path` give it."""
    folder = path if path.is_dir() else path.parent
    return {name: Path(os.path.normpath(folder / name)) for e in examples for name in e.media}


def with_paths(examples: Sequence[Example], media: Mapping[str, Path]) -> list[Example]:
    return [replace(each, media=tuple(str(media[n]) for n in each.media)) for each in examples]


def bundled(task: "Task") -> list[Example]:
    if not task.BUNDLED:
        return []
    found = task.read_examples(task.BUNDLED, "exact")
    return with_paths(found, media_of(task.BUNDLED, found))


def _not_loaded(*_: object) -> NoReturn:
    raise TypeError("check_example runs before the model is built, and cannot call it")


def _condensed(problems: Sequence[Problem]) -> Iterator[Problem]:
    alike: dict[str, list[Problem]] = {}
    for each in problems:
        alike.setdefault(each.message, []).append(each)
    for first, *others in islice(alike.values(), _MOST_PROBLEMS):
        again = f"{len(others) + 1} examples have this fault." if others else None
        yield replace(first, detail=" ".join(filter(None, [first.detail, again])) or None)
    if (more := len(alike) - _MOST_PROBLEMS) > 0:
        message = f"the examples have other faults too: {more} more"
        yield Problem(message, "correct those above, and check again", key="eval.examples")


def check_examples(
    setup: Setup, path: Path, tokenizer: Mapping[str, Path], store: Store
) -> EvalInputs:
    """Raises InputError with the faults of the examples: each once, and up to ten."""
    examples, problems = setup.task.read_examples(path, setup.match), list[Problem]()
    media = media_of(path, examples)
    model = LoadedModel(setup, _not_loaded, {"tokenizer": tokenizer})
    for at, each in enumerate(with_paths(examples, media)):
        with collect(problems), placed(f"{path}:{each.line}", "eval.examples"):
            wanted = setup.task.check_example(model, each)
            examples[at] = replace(examples[at], wanted=wanted or each.wanted)
    if problems:
        raise InputError(*_condensed(problems))
    files = {name: store.file(each) for name, each in media.items()}
    listing = None if path.is_dir() else store.file(path)
    return EvalInputs(listing, media=files, listed=tuple(examples))


def check_measuring(task: "Task", checked: Checked) -> tuple[EvalInputs, list[Problem]]:
    recipe, model = checked.composed.recipe, checked.model
    wanted, problems = EvalInputs(), check_limits(recipe.gates, recipe.eval)
    if recipe.eval.examples:
        with collect(problems), placed(key="eval.examples"), reading():
            setup = replace(setup_of(task, checked), match=recipe.eval.match)
            wanted = check_examples(setup, Path(recipe.eval.examples), model.paths, model.store)
    return wanted, problems
