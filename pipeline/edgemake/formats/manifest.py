"""manifest.json: what an artifact was made from, what it needs and what was proved of it."""

import glob
import json
from pathlib import Path
from typing import Any

from edgemake import __version__
from edgemake.engine.digests import digest_file
from edgemake.engine.versions import library_version
from edgemake.errors import placed, refuse
from edgemake.formats.faults import some
from edgemake.recipe.project import find_root
from edgemake.recipe.targets import TARGET_NAME

FORMAT = 1
TARGETS_FORMAT = 2  # of the manifest above a recipe's targets, which only names their folders
FILE_NAME = "manifest.json"
METRICS_NAME = "metrics.json"
USAGE_NAME = "USAGE.md"
EXPECTED_NAME = "expected.json"
AGAIN = "build the artifact again, or fetch it with `dvc pull` or `edgemake get`"
_SHAPE = {
    "recipe": dict,
    "model": dict,
    "metadata": dict,
    "inputs": dict,
    "outputs": dict,
    "model_file": str,
    "stages": list,
    "toolchain": dict,
    "runtime": dict,
}


def dump(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def parse(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def file_entry(path: Path) -> dict[str, Any]:
    """A file as a manifest lists it."""
    return {"sha256": digest_file(path), "bytes": path.stat().st_size}


def toolchain(libraries: set[str]) -> dict[str, str]:
    versions = {name: found for name in sorted(libraries) if (found := library_version(name))}
    return {"edgemake": __version__} | versions


def read_targets(folder: Path) -> list[str]:
    """The folders of the targets that were built into `folder`, if any were."""
    try:
        found = json.loads((folder / FILE_NAME).read_bytes())
        names = list(found["targets"]) if found["format"] == TARGETS_FORMAT else []
        return names if all(map(TARGET_NAME.fullmatch, names)) else []
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return []


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of an artifact folder. File names in it are known to stay inside the folder."""
    with placed(path := Path(folder, FILE_NAME)):
        try:
            found = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            fix = "name a folder that `edgemake build` wrote, such as artifacts/NAME"
            raise refuse(
                f"{folder} is not an artifact folder: it has no {FILE_NAME}", fix
            ) from None
        except (ValueError, RecursionError) as error:
            raise refuse(f"{FILE_NAME} is not valid JSON: {error}", AGAIN) from None
        if not isinstance(found, dict) or not isinstance(version := found.get("format"), int):
            raise refuse(f"this {FILE_NAME} was not written by edgemake", AGAIN)
        if version > FORMAT and (targets := read_targets(path.parent)):
            message = f"{folder} holds the targets {', '.join(targets)}"
            raise refuse(message, f"name one, such as {path.parent / targets[0]}")
        if version > FORMAT:
            message = f"{FILE_NAME} has format {version}, and this edgemake reads up to {FORMAT}"
            raise refuse(message, "upgrade edgemake")
        for key, kind in _SHAPE.items():
            if not isinstance(found.get(key), kind):
                message = f"{FILE_NAME} is damaged: its {key} is missing or of the wrong type"
                raise refuse(message, AGAIN)
        for name in (*found["outputs"], found["model_file"], found.get("tokenizer_file") or "none"):
            if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
                raise refuse(f"{FILE_NAME} is damaged: {name!r} is not a plain file name", AGAIN)
    return found


def of_file(described: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The manifest as it speaks of one model file, or None if `name` is not one.

    An adapter's is that of its merged build, so its `source` is the float model that it stands for.
    """
    if name == described["model_file"]:
        return described
    adapter, source = name.removesuffix(".pte"), described["recipe"].get("source")
    try:
        own = described["adapters"][adapter]
        source = source | {"adapter": source["adapters"][adapter]}
        found = described | own | {"recipe": described["recipe"] | {"source": source}}
    except (KeyError, TypeError):
        return None
    return found if found["model_file"] == name else None


def find_artifact(given: str | Path) -> Path:
    """The folder that `given` means: itself, a model file's folder, or artifacts/NAME."""
    path = Path(given)
    if (path / FILE_NAME).is_file():
        return path
    # A checkpoint's folder is often named as its recipe is.
    if (named := find_root() / "artifacts" / path).is_dir():
        return named
    if path.exists():
        if path.is_dir():
            return path
        if of_file(read_manifest(path.parent), path.name):
            return path.parent
        message = f"{path} is not the model file that the {FILE_NAME} beside it describes"
        raise refuse(message, "name an artifact folder, or its model file")
    fetched = sorted(each.name for each in named.parent.glob(f"{glob.escape(named.name)}@*"))
    fix = (
        f"name a fetched release: {some(fetched)}" if fetched else "make one with `edgemake build`"
    )
    raise refuse(f"there is no artifact at {path}", fix)


def read_artifact(given: str | Path) -> tuple[Path, dict[str, Any]]:
    """The model file that a folder, a file or a recipe's name means, and that file's manifest."""
    folder, named = find_artifact(given), Path(given)
    described = read_manifest(folder)
    described = (named.is_file() and of_file(described, named.name)) or described
    if not (model := folder / described["model_file"]).is_file():
        raise refuse(f"{folder} has no {model.name}", AGAIN)
    return model, described
