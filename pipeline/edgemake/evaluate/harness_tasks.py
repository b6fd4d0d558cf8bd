"""Runs tasks of lm-eval, the optional extra. It is imported only once a task is named."""

import difflib
import importlib.util
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import EdgemakeError, InputError, Problem, install_extra
from edgemake.evaluate.scoring_params import Scoring
from edgemake.evaluate.subject import Subject
from edgemake.tokenizer.load import Tokenizer


@dataclass(frozen=True)
class Suite:
    """lm-eval's task manager, and the names of the tasks to run."""

    manager: Any
    names: tuple[str, ...]


@contextmanager
def _in_lm_eval(doing: str) -> Iterator[None]:
    """lm-eval and datasets print to stdout, and raise whatever a task's file leads to."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except EdgemakeError:
        raise
    except Exception as error:
        fix = "check the task's file, and that its data can be reached from here"
        detail = f"{type(error).__name__}: {error}"
        raise InputError(Problem(f"lm-eval cannot {doing}", fix, detail)) from error


def load_tasks(wanted: Sequence[str]) -> Suite:
    """Each is the name of a task or group, a task's YAML file, or a folder of such files."""
    if importlib.util.find_spec("lm_eval") is None:
        message = "--tasks needs the lm-eval extra, which is not installed"
        raise InputError(Problem(message, install_extra("lm-eval")))
    from lm_eval.tasks import TaskManager

    paths = [Path(each).resolve() for each in wanted if Path(each).exists()]
    names = [each for each in wanted if not Path(each).exists()]
    folders = [path if path.is_dir() else path.parent for path in paths]
    with _in_lm_eval("read the task files"):
        manager = TaskManager(include_path=folders, include_defaults=False)
        if not set(names) <= set(manager.all_tasks):  # indexing lm-eval's own takes seconds
            manager = TaskManager(include_path=folders)
    problems = []
    for name in names:
        if name not in manager.all_tasks:
            near = difflib.get_close_matches(name, manager.all_tasks, 1)
            fix = f"did you mean {near[0]}?" if near else "`lm-eval ls tasks` lists the names"
            problems.append(Problem(f"{name} is neither a task of lm-eval nor a file", fix))
    for path in paths:
        found = [
            name
            for name, entry in manager.task_index.items()
            if entry.yaml_path
            and (file := entry.yaml_path.resolve()).is_relative_to(path)
            and (file == path or name in manager.all_subtasks)
        ]
        if not found:
            fix = "give a .yaml file that has a `task` key, or a folder of such files"
            problems.append(Problem(f"{path} defines no task of lm-eval", fix))
        names += found
    if problems:
        raise InputError(*problems)
    return Suite(manager, tuple(dict.fromkeys(names)))


def _figures(row: Mapping[str, Any]) -> dict[str, float]:
    """lm-eval's "acc_stderr,none" becomes "acc_error"; a named filter follows in brackets."""
    figures = {}
    for key, value in row.items():
        metric, _, chosen = key.partition(",")
        if chosen and isinstance(value, int | float) and math.isfinite(value):
            name = metric.removesuffix("_stderr") + (f" ({chosen})" * (chosen != "none"))
            figures[name + "_error" * metric.endswith("_stderr")] = float(value)
    return figures


def run_tasks(
    suite: Suite,
    limit: int | None,
    subject: Subject,
    tokenizer: Tokenizer,
    params: Scoring,
    files: Mapping[str, Mapping[str, Path]],
) -> dict[str, dict[str, float]]:
    """Figures by task and metric. `params` and `files` are those of the scoring stage."""
    from lm_eval import simple_evaluate

    from edgemake.evaluate.harness import RunnerLM
    from edgemake.evaluate.scoring import open_scored

    runner, _ = open_scored(params, files, subject.context_length)
    with _in_lm_eval(f"run {', '.join(suite.names)}"):
        results = simple_evaluate(
            RunnerLM(runner, tokenizer, subject),
            tasks=list(suite.names),
            limit=limit,
            task_manager=suite.manager,
            log_samples=False,
        )
    counts = {task: {"examples": n["effective"]} for task, n in results["n-samples"].items()}
    return {task: _figures(row) | counts.get(task, {}) for task, row in results["results"].items()}
