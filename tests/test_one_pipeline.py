"""No code outside `tasks/` asks which task a model has."""

import ast
from pathlib import Path

import pytest

import edgemake
from edgemake.tasks import TASKS

PACKAGE = Path(edgemake.__file__).parent
# These words also name a tensor, a column or a stage's input, so alone they prove nothing.
NAMES = set(TASKS) - {"embedding", "text", "tensors"}


def _is_a_task(node):
    if isinstance(node, ast.Constant):
        return node.value in NAMES
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and node.slice.value == "task"
    return ast.unparse(node).split(".")[-1] in ("TEXT_TASK", "task") and "." in ast.unparse(node)


def _names_one(node):
    constants = (each for each in ast.walk(node) if isinstance(each, ast.Constant))
    return "TEXT_TASK" in ast.unparse(node) or any(each.value in set(TASKS) for each in constants)


def branches(source):
    """Comparisons of a task with a task's name, and tests of a task's class."""
    classes = {type(task).__name__ for task in TASKS.values()}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = (node.left, *node.comparators)
            if any(map(_is_a_task, sides)) and any(map(_names_one, sides)):
                yield node.lineno
        elif isinstance(node, ast.Tuple | ast.List | ast.Set):  # a list to look a task up in
            yield from [node.lineno] * (
                sum(_is_a_task(each) for each in node.elts if isinstance(each, ast.Constant)) > 1
            )
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            names = {each.id for each in ast.walk(node.args[1]) if isinstance(each, ast.Name)}
            yield from [node.lineno] * bool(names & classes)


@pytest.mark.parametrize(
    "source",
    [
        "spec.task != TEXT_TASK",
        "manifest['task'] == 'embedding'",
        "name in ('speech', 'vision') or name == 'speech'",
        "KNOWN = ('speech', 'vision')",
        "isinstance(task, Speech | Vision)",
    ],
)
def test_such_a_branch_is_found(source):
    assert list(branches(source))


def test_only_tasks_branch_on_a_task():
    outside = (path for path in PACKAGE.rglob("*.py") if PACKAGE / "tasks" not in path.parents)
    assert [f"{path}:{line}" for path in outside for line in branches(path.read_text())] == []
