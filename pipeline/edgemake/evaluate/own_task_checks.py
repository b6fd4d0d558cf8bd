"""Finds, before anything is built, what would stop a recipe's examples and tasks."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, placed, refuse
from edgemake.evaluate.examples import Example, PromptParams, encode_example, read_examples
from edgemake.evaluate.gates import check_limits
from edgemake.evaluate.task_files import Suite, find_suite
from edgemake.formats.faults import collect
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tokenizer.load import Tokenizer, load_tokenizer
from edgemake.tokenizer.text import read_start

_OF_EXAMPLES = ("match", "template", "max_new_tokens")
_TELLING = 20  # characters. A shorter question is in any text, so it counts only as a whole line.
_CHARACTERS_A_TOKEN = 8  # at most, on average


@dataclass(frozen=True)
class EvalInputs:
    examples: File | None = None
    suite: Suite | None = None
    media: Mapping[str, File] = field(default_factory=dict)  # that the examples name, in order
    listed: tuple[Example, ...] = ()  # the examples, where `check` has read them for the stages

    @property
    def files(self) -> dict[str, File]:
        """By their names among a manifest's inputs."""
        read = self.suite.files if self.suite else {}
        named = {f"eval.tasks/{name}": file for name, file in read.items()}
        named |= {f"eval.examples/{at}": file for at, file in enumerate(self.media.values())}
        return named | ({"eval.examples": self.examples} if self.examples else {})


def _check_examples(recipe: Recipe, examples: list[Example], tokenizer: Tokenizer) -> list[Problem]:
    """Asks the template and the context about the longest."""
    settings, calibration = recipe.eval, recipe.quant.calibration
    path = Path(settings.examples or "")
    asking = PromptParams.of(settings, recipe.export.context_length)
    for plain in (True, False):
        if alike := [each for each in examples if each.plain == plain]:
            longest = max(alike, key=lambda each: len(str(each.turns)) + len(each.wanted))
            encode_example(path, longest, tokenizer, asking)
    with suppress(InputError):  # calibration's own check names a bad text
        if calibration.text:
            return _foresee_overlap(examples, Path(calibration.text), calibration.tokens)
    return []


def check_own_task(
    recipe: Recipe, root: Path, tokenizer: Mapping[str, Path] | None, store: Store
) -> tuple[EvalInputs, list[Problem]]:
    """What the recipe asks to be measured on, and all that would stop that."""
    settings, problems = recipe.eval, check_limits(recipe.gates, recipe.eval)
    examples, suite, listed = None, None, []
    for key, needed in (*dict.fromkeys(_OF_EXAMPLES, "examples").items(), ("limit", "tasks")):
        if getattr(settings, key) != getattr(Eval, key) and not getattr(settings, needed):
            message = f"eval.{key} has no effect, as eval.{needed} is not set"
            problems.append(Problem(message, "set that, or remove this", key=f"eval.{key}"))
    for key in filter(lambda key: getattr(settings, key), ("examples", "tasks")):
        with collect(problems), placed(key=f"eval.{key}"):
            if tokenizer is None:
                message = f"eval.{key} needs a tokenizer, and the checkpoint has none"
                raise refuse(message, "set source.tokenizer")
            if key == "tasks":
                suite = find_suite(settings.tasks, root, store)
            else:
                listed = read_examples(Path(settings.examples or ""), settings.match)
                problems += _check_examples(recipe, listed, load_tokenizer(tokenizer))
                examples = store.file(Path(settings.examples or ""))
    return EvalInputs(examples, suite, listed=tuple(listed)), problems


def _foresee_overlap(examples: list[Example], text: Path, tokens: int) -> list[Problem]:
    """A warning, if the part of a calibration text that is used holds some of the questions."""
    start = read_start(text, tokens * _CHARACTERS_A_TOKEN)
    words, lines = " ".join(start.split()), {" ".join(line.split()) for line in start.splitlines()}
    seen = [
        example.line
        for example in examples
        if (question := " ".join(example.question.split()))
        and question in (words if len(question) >= _TELLING else lines)
    ]
    if not seen:
        return []
    message = f"the calibration text holds {len(seen)} of the {len(examples)} examples"
    detail = f"The first is on line {seen[0]} of eval.examples. Their scores will flatter the file."
    fix = "calibrate on other data, such as the training set"
    return [Problem(message, fix, detail, "quant.calibration.text", severity="warning")]
