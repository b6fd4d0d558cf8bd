"""The stage that runs tasks of lm-eval, the optional extra, on a file or on the float model."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from edgemake.engine.step import Job
from edgemake.errors import EdgemakeError, refuse
from edgemake.evaluate.harness import RunnerLM
from edgemake.evaluate.scoring import open_scored
from edgemake.evaluate.scoring_params import Harness
from edgemake.evaluate.statistics import share_error
from edgemake.evaluate.subject import Subject
from edgemake.runtime.open import find_model
from edgemake.tokenizer.load import load_tokenizer


@contextmanager
def _in_lm_eval(doing: str) -> Iterator[None]:
    """lm-eval and datasets raise whatever a task's file leads to."""
    try:
        yield
    except EdgemakeError:
        raise
    except Exception as error:
        fix = "check the task's name and file, and that its data can be reached from here"
        detail = f"{type(error).__name__}: {error}"
        raise refuse(f"lm-eval cannot {doing}", fix, detail, "eval.tasks") from error


@contextmanager
def _among(files: Mapping[str, Path], folder: str) -> Iterator[None]:
    """In a copy of the tasks' files, so that a relative path reads only what the key covers."""
    with tempfile.TemporaryDirectory() as top:
        for name, path in files.items():
            Path(top, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, Path(top, name))
        Path(top, folder).mkdir(parents=True, exist_ok=True)
        with chdir(Path(top, folder)):
            yield


def _load(wanted: Sequence[str]) -> tuple[TaskManager, list[str]]:
    paths = [Path(each).resolve() for each in wanted if Path(each).exists()]
    names = [each for each in wanted if not Path(each).exists()]
    folders = [path if path.is_dir() else path.parent for path in paths]
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):  # indexing lm-eval's own takes seconds
        manager = TaskManager(include_path=folders)
    for path in paths:
        names += [
            name
            for name, entry in manager.task_index.items()
            if entry.yaml_path
            and (file := entry.yaml_path.resolve()).is_relative_to(path)
            and (file == path or name in manager.all_subtasks)
        ]
    return manager, list(dict.fromkeys(names))


def _figures(row: Mapping[str, Any]) -> dict[str, float]:
    """lm-eval's "acc_stderr,none" becomes "acc_error"; a named filter follows in brackets."""
    figures = {}
    for key, value in row.items():
        metric, _, chosen = key.partition(",")
        if chosen and isinstance(value, int | float) and math.isfinite(value):
            name = metric.removesuffix("_stderr") + (f" ({chosen})" * (chosen != "none"))
            figures[name + "_error" * metric.endswith("_stderr")] = float(value)
    return figures


def run(job: Job[Harness]) -> dict[str, Any]:
    """ "tasks" has the figures by task and metric. "lower_is_better" has such pairs of names."""
    params, scoring = job.params, job.params.scoring.built(job.results)
    runner, label = open_scored(scoring, job.files, params.context_length, job.threads)
    tokenizer = load_tokenizer(job.files["tokenizer"])
    path = find_model(job.files["model"]) if "model" in job.files else Path("the weights")
    sizes = scoring.vocab_size, params.context_length
    subject = Subject(path, None, label, *sizes, (), params.bos_id, params.eos_ids, None)
    model = RunnerLM(runner, tokenizer, subject)
    with _among(job.files["tasks"], params.folder), _in_lm_eval(f"run {', '.join(params.wanted)}"):
        manager, names = _load(params.wanted)
        results = simple_evaluate(
            model, tasks=names, limit=params.limit, task_manager=manager, log_samples=False
        )
    counts = {task: {"examples": n["effective"]} for task, n in results["n-samples"].items()}
    tasks = {task: _figures(row) | counts.get(task, {}) for task, row in results["results"].items()}
    for task, row in tasks.items():
        for name in row.keys() if task in counts else ():
            if row.get(error := f"{name}_error") == 0 and row[name] in (0, 1):  # all right, or none
                row[error] = share_error(row[name], 0, int(row["examples"]))
    lower = [
        [task, name]
        for task, row in tasks.items()
        for name in row
        if results["higher_is_better"].get(task, {}).get(name.partition(" (")[0]) is False
        if not name.endswith("_error")
    ]
    return {"tasks": tasks, "lower_is_better": lower, "tasks_on": label}
