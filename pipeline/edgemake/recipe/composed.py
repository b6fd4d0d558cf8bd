"""A composed recipe: its values, where each came from, and its forms as a file."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import Problem
from edgemake.plugins.code import Code, read_code
from edgemake.plugins.registry import Plugin
from edgemake.recipe.keys import entry_at, is_url, plain, split_key
from edgemake.recipe.project import shown
from edgemake.recipe.references import Reference, escape
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.source import without_secrets
from edgemake.recipe.settings import Origin
from edgemake.recipe.yaml_file import Key

# They say where and how work is done, never what comes of it.
OUTSIDE_THE_ARTIFACT = ("launcher", "store", "sweep")
# The value of each is also the name of a group's option.
KIND_KEYS = (("quant", "scheme"), ("backend", "name"), ("launcher", "name"))


@dataclass(frozen=True)
class Composed:
    """`files` is every YAML file that was read; `file` is the recipe's own, if it has one."""

    name: str
    root: Path
    recipe: Recipe
    notes: tuple[Problem, ...]
    files: tuple[Path, ...]
    file: Path | None
    groups: Mapping[str, str | None]  # section -> the option in force
    origins: Mapping[Key, Origin] = dataclasses.field(repr=False, compare=False)
    references: Mapping[Key, Reference] = dataclasses.field(repr=False, compare=False)
    plugins: tuple[Plugin, ...] = dataclasses.field(repr=False)
    targets: Mapping[str, "Composed"] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def by_target(self) -> Mapping[str, "Composed"]:
        """What is to be built: each target, or the recipe itself under the name ""."""
        return self.targets or {"": self}

    @property
    def code(self) -> list[Code]:
        """The project's Python files that the recipe names."""
        module = self.recipe.source.module
        named = [read_code(Path(module.rpartition(":")[0]), self.root)] if module else []
        return [*(each for each in self.plugins if isinstance(each, Code)), *named]

    def bare(self) -> dict[str, Any]:
        """A recipe with nothing but this one's plugins, in which their names can be tried."""
        return {"plugins": [*map(escape, self.recipe.plugins)]}

    def stated(self, key: str) -> bool:
        """Whether a recipe or the command line sets `key` or a key under it."""
        return self._stated(split_key(key))

    def _stated(self, key: Key) -> bool:
        return any(each.stated for inner, each in self.origins.items() if inner[: len(key)] == key)

    def locate(self, problem: Problem) -> Problem:
        """`problem` with the place that set its key, or the recipe's file if none did."""
        if problem.where or not problem.key:
            return problem
        key = split_key(problem.key)
        while len(key) > 2 and key not in self.origins:
            key = key[:-1]
        origin = self.origins.get(key)
        if origin and not (origin.stated or key[1:]):  # a group that is only the default
            origin = None
        where = origin.where if origin else shown(self.file) if self.file else None
        return dataclasses.replace(problem, where=where)

    def portable(self) -> dict[str, Any]:
        """Every key, with nothing of this machine in it. Saved as YAML, it is a recipe."""
        written = self._written(
            lambda path: without_secrets(path) if is_url(path) else Path(path).name
        )
        for recipe in (written, *written.get("targets", {}).values()):
            if isinstance(recipe, dict) and isinstance(recipe.get("verify"), dict):
                recipe["verify"].pop("device", None)
        return written

    def standalone(self) -> dict[str, Any]:
        """A recipe that composes to the same in this project: the groups, and each stated key."""

        holders = {key[:-1] for key in self.origins}

        def stated(values: dict[str, Any], key: Key) -> dict[str, Any]:
            kept = {}
            for name, value in values.items():
                inner = (*key, name)
                if isinstance(value, dict) and (inner in holders or not key):
                    if within := stated(value, inner):
                        kept[name] = within
                elif inner in KIND_KEYS and value == self.groups.get(key[0]):
                    continue
                elif self._stated(inner):
                    kept[name] = value
            return kept

        groups = [
            {f"override /{section}": option}
            for section, option in self.groups.items()
            if section not in OUTSIDE_THE_ARTIFACT
        ]
        return {"defaults": groups, **stated(self._written(str), ())}

    def job(self, resolve: bool) -> dict[str, Any]:
        """Every key, as Hydra's `--cfg job` shows them: references stay, unless `resolve`."""
        return self._written(without_secrets, lambda *_: not resolve, left_out=())

    def _would_tell(self, key: Key, value: Any) -> bool:
        """Whether `value` is the environment's, and more than the name of a project's file."""
        if not self.references[key].variables or not isinstance(value, str):
            return False
        return not (Path(value).is_relative_to(self.root) and os.path.lexists(value))

    def _written(
        self,
        outside: Callable[[str], str],
        as_written: Callable[[Key, Any], bool] | None = None,
        left_out: Collection[str] = OUTSIDE_THE_ARTIFACT,
    ) -> dict[str, Any]:
        """`outside` spells a path or URL that is not in the project."""

        def write(value: Any, key: Key) -> Any:
            if key in self.references and (as_written or self._would_tell)(key, value):
                return without_secrets(self.references[key].text)
            if isinstance(value, dict):
                return {name: write(item, (*key, name)) for name, item in value.items()}
            if isinstance(value, list):
                return [write(item, (*key, str(i))) for i, item in enumerate(value)]
            if not isinstance(value, str):
                return value
            if (entry := entry_at(key)) and entry.path:
                inside = Path(value).is_relative_to(self.root)
                value = Path(value).relative_to(self.root).as_posix() if inside else outside(value)
            return escape(value)

        sections = plain(self.recipe)
        left_out = (
            *left_out,
            *(name for name in ("targets", "plugins", "task") if not sections[name]),
        )
        return {name: write(sections[name], (name,)) for name in sections if name not in left_out}
