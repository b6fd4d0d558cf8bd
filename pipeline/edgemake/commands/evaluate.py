"""`eval`: the quality and speed of a model file, ours or another tool's."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from edgemake.build.plugins import opening
from edgemake.commands import provenance
from edgemake.commands.run import refuse_options
from edgemake.devices.address import parse_device
from edgemake.devices.timing import ready
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, refuse
from edgemake.evaluate.grading import MATCHES
from edgemake.evaluate.subject import locate
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tasks import task_in
from edgemake.tasks.common.artifact import Artifact, EvalRequest, Report
from edgemake.tasks.common.device_speed import check_timing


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
        message = "--match, --no-template and --max-new-tokens are for examples, and none are named"
        problems.append(Problem(message, "name them with --examples"))
    if settings.limit is not None and not settings.tasks:
        fix = "name tasks with --tasks; to score less of a text, use --tokens"
        problems.append(Problem("--limit counts the examples of a task, and none is named", fix))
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
    """Score the first `tokens` of `text` in independent windows, and time the file.

    `artifact` is an artifact's folder or name, or any language model's .pte or .bin. `reference`
    is the float checkpoint, by default the one that the manifest names. `tasks` are lm-eval's, by
    name, file or folder, each cut to `limit` examples. The file answers each of the `examples`, a
    JSONL file, with the three settings after it as in a recipe's `eval`. All but speed is cached.
    Pass an `engine` to keep its workers warm over several calls. `trust_code` lets the plugins run
    that an artifact from elsewhere names. A `device`, ssh://HOST or adb://SERIAL, times the file.

    A text model gives `Evaluated`. Any other gives `TaskEvaluated`, and has its task's `examples`.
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
        raise refuse("--device times the file, and --no-speed says not to", "give one")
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
        of_float = partial(provenance.float_model, reference, running.store)
        quantized = partial(provenance.quantized_weights, running)
        return task.evaluate(
            found, EvalRequest(settings, tokenizer, speed, of_float, quantized, there), running
        )
