"""Answers `edgemake build` without composing or planning, if all that it looked at is as it was.

The code that looks at the world calls `observe`. Here each such look is taken again.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgemake import __version__
from edgemake.engine.digests import boot_id, digest_text
from edgemake.engine.disk import read_note, write_note
from edgemake.engine.store import Store
from edgemake.engine.versions import installed_wheels
from edgemake.observed import Trace, observe, observing
from edgemake.plugins.code import read_code
from edgemake.recipe.keys import entry_at, map_values, plain
from edgemake.recipe.project import find_root, list_yaml
from edgemake.recipe.schema.source import Source, without_secrets
from edgemake.sources import fetch

if TYPE_CHECKING:
    from edgemake.recipe.composed import Composed

# These keys lead to files or machines that no look covers.
_OPEN_ENDED = (("eval", "tasks"), ("verify", "device"), ("store", "shared"))


def _looks(store: Store) -> dict[str, Callable[[str], Any]]:
    """In the order in which they are safe to take: fetching needs the same recipe and pins."""

    def content(path: str) -> None:
        observe("content", path, Path(path).read_bytes() if Path(path).is_file() else None)

    def code(subject: str) -> None:
        path, root = json.loads(subject)
        read_code(Path(path), Path(root))

    def source(subject: str) -> None:
        root, keys = json.loads(subject)
        fetch(Source(**keys), store, Path(root))

    return {
        "variable": lambda name: observe("variable", name, os.environ.get(name)),
        "root": lambda start: find_root(Path(start)),
        "folder": lambda folder: list_yaml(Path(folder)),
        "content": content,
        "code": code,
        "source": source,
        "file": lambda path: store.file(Path(path)),
        "entry": store.find,
    }


def _is_covered(composed: "Composed", trace: Trace) -> bool:
    """Whether each path that the recipe names was looked at, and the trace holds no password."""
    seen, loose = {subject for _, subject in trace} | set(composed.recipe.plugins), []

    def judge(key: tuple[str, ...], value: Any) -> None:
        is_path = key[0] != "source" and (entry := entry_at(key)) and entry.path
        is_unseen = is_path and value and Path(value).is_absolute() and value not in seen
        if is_unseen or (value and key[:2] in _OPEN_ENDED):
            loose.append(key)

    for each in composed.by_target.values():
        map_values(plain(each.recipe), judge)
    return not loose and all(without_secrets(subject) == subject for subject in seen)


class LastBuild:
    """What this command line printed last time. Any doubt leads to an ordinary build."""

    def __init__(self, recipe: str | None, overrides: Sequence[str], out: Path | None) -> None:
        self._store = Store()
        places = [os.path.realpath(path or "") for path in (Path.cwd(), recipe, out)]
        command = json.dumps([recipe, overrides, str(out), places])
        self._note = self._store.home / "unchanged" / digest_text(command)
        setting = __version__, sys.executable, installed_wheels(), str(Path.home()), boot_id()
        self._setting = json.dumps(setting)

    def recall(self) -> Any:
        """What `remember` was given, or None."""
        seal, _, text = read_note(self._note).partition(" ")
        if seal != digest_text(self._setting + text):
            return None
        trace, answer = json.loads(text)
        with observing() as now:
            for kind, look in _looks(self._store).items():
                for subject, seen in trace.get(kind, {}).items():
                    try:
                        look(subject)
                    except Exception:  # the build will meet it too, and explain it
                        return None
                    if now.get((kind, subject)) != seen:
                        return None
        return answer

    def remember(self, trace: Trace, composed: "Composed", files: list[Path], answer: Any) -> None:
        """`trace` is the build's, and `files` are those that it published."""
        if not _is_covered(composed, trace):
            return
        old = {("file", str(each)) for path in files for each in (path, path.resolve())}
        with observing() as published:
            self._store.files(files)
        by_kind: dict[str, dict[str, str]] = {}
        for (kind, subject), seen in (
            {k: trace[k] for k in trace.keys() - old} | published
        ).items():
            by_kind.setdefault(kind, {})[subject] = seen
        text = json.dumps([by_kind, answer])
        write_note(self._note, f"{digest_text(self._setting + text)} {text}")
