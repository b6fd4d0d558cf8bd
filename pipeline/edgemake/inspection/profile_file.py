"""Finds the profile that a name or a path means, and reads one that a user wrote in YAML."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemake.backends.qnn.chips import find_chip
from edgemake.errors import Problem, placed, raise_errors, refuse
from edgemake.inspection.binaries import host_profile, is_binary, read_binaries
from edgemake.inspection.libraries import BACKEND_IDS, BACKENDS, KERNELS
from edgemake.inspection.profile import STOCK, Profile
from edgemake.recipe.keys import nearest, suggest
from edgemake.recipe.project import shown
from edgemake.recipe.yaml_file import Document, Key, read_document

FORMAT = 1
NAMES = ("host", *STOCK)
_ADDED = ("backends", "kernels", "operators", "qnn_libraries")  # to those of `extends`


def find_profile(given: str | Path, folder: Path = Path(), seen: tuple[Path, ...] = ()) -> Profile:
    """A stock name wins over a file of that name: an app's project often has android/ and ios/."""
    name = given.strip().lower() if isinstance(given, str) else None
    if name in NAMES:
        return STOCK[name] if name in STOCK else host_profile()
    path = folder / Path(given).expanduser()
    if name != "" and (path.is_file() or path.is_dir()):
        return read_binaries(path) if is_binary(path) else _read_yaml(path, seen)
    kinds = "or the path of a YAML profile, an .aar, an .apk or a .so"
    if path.suffix:
        raise refuse(f"there is no runtime profile at {shown(path)}", "correct the path")
    message = f"there is no runtime profile named {Path(given).name!r}"
    raise refuse(message, f"{suggest(Path(given).name, NAMES)}, {kinds}")


class _Unfit(Exception):
    """Its arguments are what is wrong with a value, and the fix."""


def _backend(text: str) -> str:
    known = {backend.lower(): backend for backend in BACKENDS} | BACKEND_IDS
    if text.lower() in known:
        return known[text.lower()]
    stem = text.removesuffix("Backend")
    if re.fullmatch(r"\w+Backend", text) and not nearest(stem, BACKEND_IDS, cutoff=0.8):
        return text
    fix = f"{suggest(stem, BACKEND_IDS)}, or your own backend's id, such as MyBackend"
    raise _Unfit("which is not a backend", fix)


def _kernels(text: str) -> str:
    for name, library in KERNELS.items():
        if text.lower() in (name, library.cmake, f"kernels_{name}", f"{name}_kernels"):
            return name
    raise _Unfit("which is not a kernel library", suggest(text, KERNELS))


def _matching(pattern: str, what: str, example: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise _Unfit(f"which is not {what}", f"write it like {example}")
        return text

    return read


def _soc(text: str) -> str:
    chip = find_chip(text)
    if isinstance(chip, Problem):
        fix = "give the chip's own name, such as SM8550: `adb shell getprop ro.soc.model` prints it"
        raise _Unfit("which does not name a single Qualcomm chip", fix)
    return chip


def _ios(text: str) -> int:
    return int(_matching(r"\d\d(\.\d+){0,2}", "a version of iOS", "17 or 17.4")(text)[:2])


def _megabytes(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise _Unfit("which is not a positive number", "write the megabytes alone, like 2000")


def _format(text: str) -> int:
    if text not in (str(FORMAT), f"{FORMAT}.0"):
        raise _Unfit(f"and this edgemake reads format {FORMAT}", "upgrade edgemake, or remove it")
    return FORMAT


_READERS: dict[str, Callable[[str], Any]] = {
    "format": _format,
    "name": str,
    "extends": str,
    "backends": _backend,
    "kernels": _kernels,
    "operators": _matching(r"\w+::\w+(\.\w+)?", "an operator", "aten::add.out"),
    "qnn_libraries": _matching(r"libQnn\w+\.so", "a QNN library", "libQnnHtpV73Skel.so"),
    "qnn_version": _matching(r"\d\.\d{1,3}(\.\d{1,3}(\.\d{1,12})?)?", "a QNN version", "2.51.0"),
    "soc": _soc,
    "ios": _ios,
    "memory_mb": _megabytes,
}


def _read_values(document: Document) -> dict[str, Any]:
    """Raises InputError with every mistake. Values are read as spelled: 2.40 is not 2.4."""
    problems, values = [], {}

    def read(key: Key, value: Any) -> Any:
        text = value if isinstance(value, str) else document.spellings.get(key, str(value))
        try:
            if isinstance(value, list | dict) or value is None:
                text = "a list" if isinstance(value, list) else "a mapping" if value else "nothing"
                raise _Unfit("where one value belongs", "write one word or number")
            return _READERS[key[0]](text.strip())
        except _Unfit as unfit:
            message = f"{key[0]} has {text[:80]}, {unfit.args[0]}"
            problems.append(Problem(message, unfit.args[1], where=document.where(key)))
            return None

    for name, value in document.data.items():
        if name not in _READERS:
            message = f"a runtime profile has no key {name}"
            problems.append(
                Problem(message, suggest(name, _READERS), where=document.where((name,)))
            )
        elif value is None:
            continue
        elif name in _ADDED and isinstance(value, list):
            values[name] = frozenset(read((name, str(i)), item) for i, item in enumerate(value))
        else:
            values[name] = (
                frozenset([read((name,), value)]) if name in _ADDED else read((name,), value)
            )
    raise_errors(problems)
    return values


def _read_yaml(path: Path, seen: tuple[Path, ...]) -> Profile:
    if path.resolve() in seen:
        raise refuse(f"{path.name} extends itself", "remove one `extends`")
    if path.suffix in (".pte", ".ptd", ".bin"):
        message = f"{path.name} is a model, not a runtime profile"
        raise refuse(message, "name the model file first, and give the app with --runtime")
    document = read_document(path)
    values = _read_values(document) if isinstance(document.data, dict) else {}
    if not values.keys() & {"extends", "backends", "kernels", "operators"}:
        message = f"{path.name} does not say what the runtime has"
        fix = "write `extends: android`, or `backends: [xnnpack]` and `kernels: [optimized, llm]`"
        raise refuse(message, fix, where=shown(path))
    values.pop("format", None)
    base, basis = Profile("", ""), f"as {path.name} states it"
    if "extends" in values:
        with placed(document.where(("extends",))):
            base = find_profile(values.pop("extends"), path.parent, (*seen, path.resolve()))
        basis += f", on top of {base.name}: {base.basis}"
    for name in values.keys() & set(_ADDED):
        values[name] |= getattr(base, name) or frozenset()
    return replace(replace(base, name=path.stem, basis=basis), **values)
