"""From a grid to its points, each checked as a build would check it. Nothing is run."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgemake.build.checking import check_recipe, load_model
from edgemake.commands.sweep.grid import Grid
from edgemake.commands.sweep.results import Point
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem
from edgemake.recipe.compose import Composed, Composer
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT
from edgemake.recipe.keys import entry_at
from edgemake.recipe.overrides import Word
from edgemake.recipe.schema.source import without_secrets
from edgemake.routes.protocol import Checked, Model


@dataclass(frozen=True)
class Candidate:
    """An invalid or skipped point has no `checked`."""

    point: Point
    checked: Checked | None


def is_scored(composed: Composed) -> bool:
    """A sweep scores its points unless it is told not to."""
    declined = composed.groups.get("eval") == "none" or composed.stated("eval.enabled")
    return composed.recipe.eval.enabled or not declined


def _scoring(composed: Composed) -> Composed:
    settings = replace(composed.recipe.eval, enabled=is_scored(composed))
    left_out = Problem("a sweep leaves the recipe's targets out", key="targets", severity="note")
    notes = (*composed.notes, *[left_out] * bool(composed.targets))
    if composed.recipe.source.adapters:
        message = "a sweep chooses by the base model's figures, and not by its adapters'"
        fix = "to choose by one of them, sweep with it as source.adapter"
        notes += (Problem(message, fix, key="source.adapters", severity="warning"),)
    return replace(composed, recipe=replace(composed.recipe, eval=settings), notes=notes)


def _public(value: Any) -> Any:
    """As results may hold it: with no URL's credentials, and no number that JSON lacks."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, dict):
        return {name: _public(item) for name, item in value.items()}
    if isinstance(value, str):
        return re.sub(r"\w+://[^\s,']+", lambda url: without_secrets(url[0]), value)
    return value


def _overrides(words: Sequence[Word]) -> tuple[str, ...]:
    return tuple(
        f"~{name}" if word.text is None else f"{name}={_public(word.text)}"
        for word in words
        if word.key[0] not in OUTSIDE_THE_ARTIFACT
        for name in [".".join(word.key)]
    )


def check_points(
    composer: Composer, grid: Grid, store: Store, *, scored: bool = True
) -> list[Candidate]:
    """Each checkpoint is read once. Raises InputError if no point is valid."""
    models: dict[str, Model | tuple[Problem, ...]] = {}

    def check(words: Sequence[Word]) -> Checked:
        composed = composer.compose(words)
        composed = _scoring(composed) if scored else composed
        recipe = composed.recipe
        source = repr(
            (recipe.source, recipe.params, recipe.task, recipe.plugins, recipe.export.route)
        )
        if source not in models:
            try:
                models[source] = load_model(composed, store)
            except InputError as error:
                models[source] = error.problems
        if not isinstance(model := models[source], Model):
            raise InputError(*model)
        return check_recipe(composed, model)

    def check_for_its_backend(words: list[Word], swept: Word) -> tuple[Checked, list[Word]]:
        """The point leaves out other backends' keys, and a scheme that its backend cannot take."""
        own = Composer(grid.base.bare(), root=composer.root).compose([swept])
        keys = [word for word in words if word.key[0] == "backend" and word.key[1:]]
        alien = [w for w in keys if entry_at(w.key) and not hasattr(own.recipe.backend, w.key[1])]
        notes = [f"backend={swept.text} has no {'.'.join(word.key)}" for word in alien]
        words = [word for word in words if word not in alien]
        try:
            checked = check(words)
        except InputError as error:
            is_stated = any(word.key in (("quant",), ("quant", "scheme")) for word in words)
            if is_stated or all(problem.key != "quant.scheme" for problem in error.problems):
                raise
            notes.append(f"backend={swept.text} takes its own quant={own.groups['quant']}")
            words = [Word(("quant",), own.groups["quant"], swept.where), *words]
            checked = check(words)
        said = (Problem(note, severity="note") for note in notes)
        return replace(checked, problems=(*checked.problems, *said)), words

    candidates = []
    for number, (values, swept) in enumerate(grid.points(), 1):
        words = [replace(word, where=_public(word.where)) for word in (*grid.fixed, *swept)]
        shown = {name: _public(value) for name, value in values.items()}
        point = Point(number, shown, _overrides(words), "planned")
        try:
            backend = next((word for word in swept if word.key == ("backend",)), None)
            checked, words = (
                check_for_its_backend(words, backend) if backend else (check(words), words)
            )
            point = replace(point, overrides=_overrides(words))
            candidates.append(Candidate(replace(point, problems=checked.problems), checked))
        except InputError as error:
            invalid = replace(point, status="invalid", problems=error.problems)
            candidates.append(Candidate(invalid, None))
    if not any(each.checked for each in candidates):
        raise InputError(*dict.fromkeys(p for each in candidates for p in each.point.problems))
    return candidates
