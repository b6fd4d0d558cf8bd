"""From a composed recipe to one that is known to be buildable, or to all that is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from edgemake.checkpoint.buildable import check_buildable
from edgemake.checkpoint.config import find_family
from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem, VerificationError, raise_errors
from edgemake.evaluate.gates import limits, size_warning
from edgemake.evaluate.steps import check_eval, wants_score
from edgemake.formats.discover import Files
from edgemake.inspection.verdict import check_profile, gate_bound_to_fail
from edgemake.plugins.registry import using
from edgemake.recipe.composed import Composed
from edgemake.recipe.schema import Recipe
from edgemake.routes.exported.model import read_exported
from edgemake.routes.exported.source import program_file
from edgemake.routes.family.model import read_family
from edgemake.routes.protocol import Checked, Model
from edgemake.sources import Fetched, fetch
from edgemake.tasks import TASKS, get_task
from edgemake.tasks.common.recipes import inapplicable_keys
from edgemake.verify.app_runtime import check_arm
from edgemake.verify.on_device import check_device


@contextmanager
def located(composed: Composed) -> Iterator[None]:
    """Use the recipe's plugins, and point each problem at the line that set its key."""
    try:
        with using(composed.plugins):
            yield
    except EdgemakeError as error:
        error.problems = error.args = tuple(map(composed.locate, error.problems))
        raise


def _vet(recipe: Recipe, configs: Files) -> None:
    """A text generator needs a family, unless the recipe puts it to another use."""
    if not (recipe.source.module or (recipe.task and get_task(recipe.task).RETURNS is not None)):
        check_buildable(configs, recipe.params)


def _is_exported(recipe: Recipe, files: Files) -> bool:
    route, own = recipe.export.route, recipe.source.module or program_file(files)
    if own and route == "family":
        message = f"export.route is family, but {Path(own).name} has no family"
        raise InputError(Problem(message, "remove export.route", key="export.route"))
    if own or route == "family":
        return bool(own)
    if route == "auto" and find_family(files, recipe.params):
        return bool(recipe.task) and get_task(str(recipe.task)).RETURNS == ()
    _vet(recipe, files)
    return True


def read_source(recipe: Recipe, fetched: Fetched, store: Store, root: Path) -> Model:
    """Chooses the route. Errors that still leave a model are among its `problems`."""
    if _is_exported(recipe, {name: file.path for name, file in fetched.files.items()}):
        named = get_task(recipe.task) if recipe.task else None
        built_as = get_task(named.BUILT_AS) if named and named.BUILT_AS else named
        found = read_exported(recipe, fetched, store, root, built_as, [*TASKS.values()])
        return replace(found, task=recipe.task or found.task)
    model = read_family(recipe, fetched, store)
    if recipe.task and model.task not in (recipe.task, get_task(recipe.task).BUILT_AS):
        message = f"task is {recipe.task}, but the checkpoint is {get_task(model.task).TITLE}"
        raise InputError(*model.problems, Problem(message, "remove it", key="task"))
    return replace(model, task=recipe.task or model.task)


def load_model(composed: Composed, store: Store) -> Model:
    """Fetch and read the source. This depends only on the recipe's `source`, `params`,
    `task`, `plugins` and `export.route`."""
    with located(composed):
        vet = partial(_vet, composed.recipe)
        fetched = fetch(composed.recipe.source, store, composed.root, vet)
        return read_source(composed.recipe, fetched, store, composed.root)


def _read_texts(
    checked: Checked, needs_tokenizer: bool, problems: list[Problem]
) -> dict[str, File]:
    texts, recipe, has_tokenizer = {}, checked.composed.recipe, checked.has_tokenizer
    stated = {
        "quant.calibration.text": recipe.quant.calibration.text,
        "eval.text": recipe.eval.text,
    }
    for key, name in stated.items():
        if name and Path(name).is_file():
            texts[key] = checked.model.store.file(Path(name))
        elif name and not (key == "eval.text" and wants_score(recipe)):  # check_eval names that
            problems.append(
                Problem(f"{key} is {name}, which is not a file", "correct the path", key=key)
            )
    problems += check_eval(recipe, has_tokenizer or not needs_tokenizer)
    if recipe.quant.calibration.text and not has_tokenizer:
        key = "quant.calibration.text"
        message = f"{key} needs a tokenizer, and this checkpoint has none"
        problems.append(Problem(message, "set source.tokenizer", key=key))
    return texts


def _check(composed: Composed, model: Model) -> Checked:
    task, recipe = get_task(model.task), composed.recipe
    faults = ((k, task.why_not_measured(c.metric, recipe.eval)) for k, c in limits(recipe.gates))
    refusals = [Problem(*fault, key=key) for key, fault in faults if fault]
    if inapplicable := [*model.refusals(recipe), *inapplicable_keys(composed, task, model.KEYS)]:
        raise InputError(*model.problems, *refusals, *inapplicable)
    checked = model.check(composed)
    problems = [*composed.notes, *model.fetched.notes, *model.problems, *refusals]
    if recipe.targets:
        message = "a sweep or multirun leaves the recipe's targets out"
        problems.append(Problem(message, key="targets", severity="warning"))
    problems += checked.problems
    if not any(problem.severity == "error" for problem in checked.problems):
        problems += size_warning(recipe.gates, checked.estimate.file_bytes)
    problems += [*check_profile(recipe.gates.runtime, checked.file_name), *check_arm(recipe)]
    problems += check_device(composed)
    wanted, of_wanted = task.check(checked)
    texts = _read_texts(checked, task.TAKES == "text", problems) | wanted.files
    notes = tuple(map(composed.locate, raise_errors(dict.fromkeys([*problems, *of_wanted]))))
    if doomed := gate_bound_to_fail(recipe.gates.runtime, recipe.backend.name):
        raise VerificationError(*doomed)
    return replace(checked, texts={**checked.texts, **texts}, problems=notes, wanted=wanted)


def check_recipe(composed: Composed, model: Model) -> Checked:
    """Raises one InputError with every problem. It reads no weights."""
    with located(composed):
        return _check(composed, model)
