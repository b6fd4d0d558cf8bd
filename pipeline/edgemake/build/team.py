"""Whole artifacts in the shared store, so that a teammate's build needs no checkpoint.

Planning reads the checkpoint, so a stage's key cannot be known without it. This key names the
checkpoint by its commit instead, and covers all of the recipe and all of edgemake.
"""

import json
import platform
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import edgemake
from edgemake.build.plan import Plan
from edgemake.build.targets import Contents
from edgemake.engine.digests import digest_text
from edgemake.engine.disk import read_note, write_note
from edgemake.engine.graph import in_order
from edgemake.engine.record import Record, stays_inside
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File
from edgemake.engine.versions import library_version
from edgemake.errors import EdgemakeError
from edgemake.plugins.code import ENTRY_POINTS
from edgemake.recipe.composed import Composed
from edgemake.recipe.keys import entry_at, map_values, plain
from edgemake.routes.protocol import Outputs, output_of
from edgemake.sources import remote_identity


def _described(composed: Composed, engine: Engine, digests: set[str]) -> Any:
    """All that one target's artifact takes from the recipe. Adds its files to `digests`."""

    def by_content(key: tuple[str, ...], value: Any) -> Any:
        if value and (entry := entry_at(key)) and entry.path and Path(value).is_file():
            digests.add(value := engine.store.file(Path(value)).digest)
        elif value and entry and entry.path and Path(value).is_absolute():
            raise FileNotFoundError(value)  # or a folder, of which a task reads what it likes
        return value

    values = plain(composed.recipe)
    sections = {name: values[name] for name in composed.portable() if name != "source"}
    stated = [key for key, each in composed.origins.items() if each.stated and key[0] in sections]
    groups = {name: option for name, option in composed.groups.items() if name in sections}
    memory = composed.recipe.launcher.memory_gb
    return map_values(sections, by_content), composed.portable(), sorted(stated), groups, memory


def _key(composed: Composed, engine: Engine, digests: set[str]) -> str | None:
    """None if nothing has to be downloaded, or if the build may read what no key here covers."""
    recipes = [each.recipe for each in composed.by_target.values()]
    if any(r.plugins or r.source.module or r.eval.tasks or r.verify.device for r in recipes):
        return None
    try:
        source = remote_identity(composed.recipe.source, engine.store, composed.root)
        targets = [(n, _described(each, engine, digests)) for n, each in composed.by_target.items()]
    except (EdgemakeError, OSError):  # the build will meet it too, and explain it
        return None
    plugins = sorted(each.value for each in entry_points(group=ENTRY_POINTS))
    code = edgemake.__version__, plugins, sys.platform, platform.machine()
    return source and digest_text(json.dumps([code, composed.name, source, targets], default=repr))


@dataclass(frozen=True)
class TeamBuild:
    """What anybody with this recipe, these pins and these versions would build."""

    composed: Composed
    engine: Engine
    key: str

    @staticmethod
    def of(composed: Composed, engine: Engine) -> "TeamBuild | None":
        key = engine.shared and _key(composed, engine, set())
        return TeamBuild(composed, engine, key) if key else None

    @property
    def _built_here(self) -> Path:
        return self.engine.store.home / "offered" / self.key

    def fetch(self) -> tuple[Any, Contents] | None:
        """The `built` and `contents` that `offer` was given.

        A machine that has built it has the stages' outputs, and needs no second copy.
        """

        def suits(result: Mapping[str, Any]) -> bool:
            return all(library_version(name) == v for name, v in result["libraries"].items())

        assert self.engine.shared
        if self._built_here.exists() or not (found := self.engine.shared.serve(self.key, suits)):
            return None
        contents = {**found.files, **found.result["texts"]}
        return (found.result["built"], contents) if all(map(stays_inside, contents)) else None

    def offer(
        self, plans: Collection[Plan], outputs: Outputs, built: Any, contents: Contents
    ) -> None:
        """Unless the build read more than the key covers, or suits this machine alone."""
        store, shared, digests = self.engine.store, self.engine.shared, set[str]()
        assert shared
        steps = in_order(step for each in plans for step in (*each.program.earlier, *each.wanted))
        if (
            _key(self.composed, self.engine, digests) != self.key
            or any(f.digest not in digests for each in plans for f in each.checked.texts.values())
            or any(step.stage.local or step.stage.exclusive for step in steps)
            or not all(store.entry(output_of(outputs, step).key).exists() for step in outputs)
        ):
            return
        files = {name: each for name, each in contents.items() if isinstance(each, File)}
        listed = {name: {"sha256": f.digest, "bytes": f.size} for name, f in files.items()}
        texts = {name: each for name, each in contents.items() if name not in files}
        result = {"built": built, "texts": texts, "libraries": self.engine.libraries(steps)}
        record = Record(self.key, "artifact", self.composed.name, 0.0, listed, result)
        mark = f"{shared.url} {record.digest}"
        if read_note(self._built_here) != mark and shared.add(record, files.values()):
            write_note(self._built_here, mark)
