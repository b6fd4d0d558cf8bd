"""`targets`: each is the recipe with some keys of its own, and gives a file of its own."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from edgemake.errors import EdgemakeError, Problem
from edgemake.recipe.settings import DELETE, Setting, leaves

TARGET_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
MOST_TARGETS = 64
_SHARED = (
    "source",
    "params",
    "plugins",
    "task",
    "launcher",
    "store",
    "sweep",
    "targets",
    "defaults",
)
A = TypeVar("A")
B = TypeVar("B")


def own_settings(settings: Iterable[Setting], target: str) -> Iterator[Setting]:
    """Those under targets.TARGET, as if they stood at the top of a recipe."""
    for setting in settings:
        if setting.key[:2] == ("targets", target) and setting.key[2:]:
            value = setting.value
            for name in reversed(setting.key[2:]):
                value = {name: value}
            yield from (replace(setting, key=key, value=leaf) for key, _, leaf in leaves(value))


def mistakes(targets: Mapping[str, object], settings: Iterable[Setting]) -> Iterator[Problem]:
    if len(targets) > MOST_TARGETS:
        message = f"there are {len(targets)} targets, and the limit is {MOST_TARGETS}"
        yield Problem(message, "to compare many, use `edgemake sweep`", key="targets")
        return
    folded = [name.lower() for name in targets]
    for name, keys in targets.items():
        key = f"targets.{name}"
        if not TARGET_NAME.fullmatch(name) or folded.count(name.lower()) > 1:
            fix = "use up to 64 letters, digits, - and _, in names that differ by more than case"
            yield Problem(f"{name!r} cannot name a target's folder", fix, key=key)
        elif not isinstance(keys, dict | None):
            fix = "give the keys in which it differs, such as {backend: coreml}, or {}"
            yield Problem(f"{key} is not a mapping", fix, key=key)
    for name in targets:
        for setting in own_settings(settings, name):
            if setting.key[0] in _SHARED and setting.value is not DELETE:
                message = f"targets.{name} sets {setting.key[0]}, which all targets share"
                yield Problem(message, "move it to the recipe's top", where=setting.origin.where)


def of_target(target: str, problems: Iterable[Problem]) -> tuple[Problem, ...]:
    prefix = f"target {target}: " if target else ""
    return tuple(replace(each, message=prefix + each.message) for each in problems)


def each_target(targets: Mapping[str, A], work: Callable[[str, A], B]) -> dict[str, B]:
    """Do `work` for all of them, then raise every error at once, each with its target's name."""
    done, errors = {}, {}
    for target, item in targets.items():
        try:
            done[target] = work(target, item)
        except EdgemakeError as error:
            if not target:
                raise
            errors[target] = error
    if errors:
        problems = [
            p for target, error in errors.items() for p in of_target(target, error.problems)
        ]
        raise type(next(iter(errors.values())))(*problems)
    return done
