"""The user's examples, which name files that lie beside their JSONL."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.checkpoint.media import media_family
from edgemake.engine.step import Job
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem
from edgemake.evaluate.examples import Example
from edgemake.evaluate.own_task_checks import Wanted
from edgemake.formats.faults import collect
from edgemake.recipe.schema import Recipe
from edgemake.tasks import get_task
from edgemake.tasks.common.protocol import Attempt, Call, MediaTask, Setup
from edgemake.tokenizer.load import load_tokenizer

_MOST_PROBLEMS = 10


def media_beside(path: Path, examples: Sequence[Example]) -> dict[str, Path]:
    """Each file once, by the name that the examples give it."""
    return {name: path.parent / name for each in examples for name in each.media}


def named_media(recipe: Recipe, checkpoint: Mapping[str, Path]) -> list[Path]:
    """The clips or pictures that a recipe's examples name, if its model takes any."""
    family, path = media_family(checkpoint, recipe.params), Path(recipe.eval.examples or "")
    task = get_task(family.TASK) if family and recipe.eval.examples else None
    if not isinstance(task, MediaTask):
        return []
    found = media_beside(path, task.read_examples(path, recipe.eval.match))
    return [Path(os.path.normpath(each)) for each in found.values()]


@contextmanager
def _on_line(path: Path, example: Example) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        where = f"{path}:{example.line}"
        raise InputError(
            *(replace(p, key="eval.examples", where=where) for p in error.problems)
        ) from None


def check_examples(setup: Setup, path: Path, tokenizer: Mapping[str, Path], store: Store) -> Wanted:
    """Raises InputError with each example that could not be attempted, up to ten."""
    examples, problems = setup.task.read_examples(path, setup.match), list[Problem]()
    media, load = media_beside(path, examples), functools.cache(lambda: load_tokenizer(tokenizer))
    for each in examples:
        if len(problems) < _MOST_PROBLEMS:
            with collect(problems), _on_line(path, each):
                setup.task.check_example(setup, load, each, [media[name] for name in each.media])
    if problems:
        raise InputError(*problems)
    return Wanted(store.file(path), media={name: store.file(each) for name, each in media.items()})


def attempts(job: Job[Any], setup: Setup, call: Call) -> Iterator[tuple[Example, Attempt]]:
    """At the job's examples, or else at the bundled ones."""
    (path,) = job.files["examples"].values() if "examples" in job.files else [None]
    examples = setup.task.read_examples(path or setup.task.own_examples(), setup.match)
    media = media_beside(setup.task.own_examples(), examples)
    if path:
        media = {name: job.files["media"][str(at)] for at, name in enumerate(media)}
    tokenizer = load_tokenizer(job.files["tokenizer"])
    for done, each in enumerate(examples, 1):
        with _on_line(Path("eval.examples"), each):
            found = setup.task.attempt(call, setup, tokenizer, each, [media[n] for n in each.media])
        yield each, found
        job.progress(done, len(examples))


def save_attempts(out: Path, found: Iterator[Attempt]) -> None:
    texts = []
    for at, attempt in enumerate(found):
        texts.append([attempt.text, attempt.cut])
        if attempt.rows is not None:
            np.save(out / f"{at}.npy", attempt.rows.astype(np.float16))
    (out / "attempts.json").write_text(json.dumps(texts))


def saved_attempts(files: Mapping[str, Path]) -> Callable[[int], Attempt]:
    texts = json.loads(files["attempts.json"].read_bytes())

    def saved(at: int) -> Attempt:
        (text, cut), rows = texts[at], files.get(f"{at}.npy")
        return Attempt(text, cut, np.load(rows) if rows else None)

    return saved
