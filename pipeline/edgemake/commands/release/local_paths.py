"""Takes the paths of the trainer's machine out of the files that are published."""

import re
from pathlib import Path
from typing import Any

from edgemake.formats import manifest
from edgemake.formats.json_file import read_json
from edgemake.recipe.schema.source import without_secrets

CONFIGS = ("config.json", "tokenizer_config.json")  # the checkpoint's, which others wrote
_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)s?$")
_PATH = re.compile(r"/[^/\s]+/|~\w*/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|file:/")
_TEXT_KEY = re.compile(r"_token$|_tokens$|added_tokens|template|label")  # may look like anything
_LOCAL_REPOSITORY = re.compile(r"\bdvc\+file://[^@#\n]*/(?=[^@#\n/]+/?[@#])")


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH_KEY.search(key) or _PATH.match(value))


def _cleaned(value: Any, key: str = "") -> Any:
    if _TEXT_KEY.search(key):
        return value
    if isinstance(value, dict):
        kept = (name for name in value if _TEXT_KEY.search(name) or not _is_path(name, value[name]))
        return {name: _cleaned(value[name], name) for name in kept}
    if isinstance(value, list):
        return [_cleaned(item, key) for item in value if not _is_path(key, item)]
    return without_secrets(value) if isinstance(value, str) else value


def public_text(text: str) -> str:
    """A local DVC repository keeps only its name, as a local checkpoint does."""
    return _LOCAL_REPOSITORY.sub("dvc+file:///", text)


def clean(folder: Path) -> None:
    """Rewrites the configs and manifests under `folder` that tell a path, and no other file.

    A manifest gets the new digests of the files that it lists.
    """
    for path in (path for name in CONFIGS for path in folder.rglob(name)):
        config = read_json(path.name, path)
        if (public := _cleaned(config)) != config:
            path.write_bytes(manifest.dump(public).encode())
    for path in folder.rglob(manifest.FILE_NAME):
        described = manifest.parse(public_text(path.read_text("utf-8")))
        for name in described.get("outputs", {}).keys() & {*CONFIGS}:
            described["outputs"][name] = manifest.file_entry(path.with_name(name))
        path.write_bytes(manifest.dump(described).encode())
