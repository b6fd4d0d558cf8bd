"""What an artifact records of its recipe's plugins, and when `run` and `eval` may load them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgemake.engine.disk import write_note
from edgemake.engine.store import Store
from edgemake.errors import refuse
from edgemake.formats.faults import damaged
from edgemake.formats.manifest import FILE_NAME
from edgemake.plugins.code import Code, code_of, distrusting, read_code, require_trust
from edgemake.plugins.registry import Plugin, definitions, using
from edgemake.routes.protocol import Checked
from edgemake.tasks.common.task import Task

Manifest = Mapping[str, Any]


def record_plugins(checked: Checked, task: Task) -> dict[str, Any]:
    """The manifest's sections. Of a project's code they hold only the task's, which `run` needs.

    The store notes all the code that the build ran, so that this machine trusts it again.
    """
    composed, model = checked.composed, checked.model
    pickles = (file for name, file in model.fetched.files.items() if name.endswith(".pt2"))
    for digest in [*(code.digest for code in composed.code), *(file.digest for file in pickles)]:
        write_note(model.store.home / "trusted" / digest, "built here")
    plugins = [
        {"name": each.name, "sha256": each.digest} if isinstance(each, Code) else {"name": each}
        for each in composed.plugins
    ]
    for entry, each in zip(plugins, composed.plugins, strict=True):
        entry["defines"] = definitions(each)  # type: ignore[assignment]
    own = code_of(type(task).__module__)
    sections = {"plugins": plugins, "task_code": own and own.as_data()}
    return {name: section for name, section in sections.items() if section}


def _defining(manifest: Manifest, kind: str) -> list[Mapping[str, Any]]:
    try:
        return [each for each in manifest.get("plugins", ()) if kind in each["defines"]]
    except (KeyError, TypeError):
        raise damaged(FILE_NAME, "its plugins are not as edgemake writes them") from None


def _task_plugins(manifest: Manifest, folder: Path) -> list[Plugin]:
    if "task_code" not in manifest:
        return [
            str(each.get("name")) for each in _defining(manifest, "task") if "sha256" not in each
        ]
    try:
        code = Code(folder, **manifest["task_code"])
    except TypeError:
        raise damaged(FILE_NAME, "its task_code is not as edgemake writes it") from None
    require_trust(f"{code.name}, in its {FILE_NAME}", code.digest)
    return [code]


@contextmanager
def opening(manifest: Manifest | None, path: Path, store: Store, trusted: bool) -> Iterator[None]:
    """Within it the artifact's task is found, and only code that was built with here may run."""

    def is_known(digest: str) -> bool:
        return (store.home / "trusted" / digest).exists()

    origin = None if trusted else str(path)
    with distrusting(origin, is_known), using(_task_plugins(manifest or {}, path.parent)):
        yield


def for_reading(manifest: Manifest, path: Path, root: Path) -> list[Plugin]:
    """The plugins that read an artifact's float model: its task, and the project's families."""
    plugins = _task_plugins(manifest, path.parent)
    for each in _defining(manifest, "family"):
        name, digest = str(each.get("name")), each.get("sha256")
        if not any(isinstance(known, Code) and known.digest == digest for known in plugins):
            plugins.append(plugin := read_code(root / name, root) if digest else name)
            if isinstance(plugin, Code) and plugin.digest != digest:
                raise refuse(f"{name} has changed since the build", "build again")
    return plugins
