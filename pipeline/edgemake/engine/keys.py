"""One description of what a step depends on. Its hash is the key; its changes explain a rebuild."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from edgemake.engine.digests import digest_text
from edgemake.engine.sources import Sources, label
from edgemake.engine.step import Step
from edgemake.engine.versions import library_version
from edgemake.plugins.code import Code

Description = dict[str, Any]

_ABSENT = object()
_MOST_REASONS = 6


def plain(value: Any, modules: set[str]) -> Any:
    """Params as JSON, such that a path through it reads like Python: .layout['q'].bits.

    A dict's order counts, since a stage can see it. The modules that define the dataclasses are
    added to `modules`, since a stage can call their methods without importing them.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return [plain(item, modules) for item in value]
    if isinstance(value, Mapping):
        return {f"[{plain(key, modules)!r}]": plain(item, modules) for key, item in value.items()}
    if isinstance(value, Code):
        modules.add(value.package)
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        modules.add(type(value).__module__)
        return {".__class__": type(value).__qualname__} | {
            f".{field.name}": plain(getattr(value, field.name), modules)
            for field in dataclasses.fields(value)
        }
    raise TypeError(f"a step's params cannot hold a {type(value).__name__}: {value!r}")


def describe(step: Step, digests: Mapping[Step, str], sources: Sources) -> Description:
    """`digests` has the outputs built so far; an input that is not among them is described None."""
    modules: set[str] = set()
    params = plain(step.params, modules)
    inputs = {
        name: digests.get(source)
        if isinstance(source, Step)
        else {file: source[file].digest for file in sorted(source)}
        for name, source in sorted(step.inputs.items())
        if name not in step.unkeyed
    }
    module, _, function = step.stage.run.partition(":")
    code = sources.closure(module, modules)
    libraries = sorted({*step.stage.libraries, *sources.libraries(code)})
    return {
        "function": f"{label(module)}:{function}",
        "params": params,
        "inputs": inputs,
        "libraries": {name: library_version(name) for name in libraries},
        "code": dict(sorted((label(name), digest) for name, digest in code.items())),
    }


def key_of(description: Description) -> str:
    return digest_text(json.dumps(description))


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in new | old:
            yield from _differences(old.get(name, _ABSENT), new.get(name, _ABSENT), (*path, name))
        if old.keys() == new.keys() and list(old) != list(new):
            yield path, "one order", "another"
    elif _ABSENT in (old, new) or json.dumps(old) != json.dumps(new):
        yield path, old, new


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _kind(where: tuple[str, ...], before: Any, after: Any) -> tuple[Any, ...]:
    """Differences of one kind, such as a group size in every layer, are told once."""
    appears = before is _ABSENT, after is _ABSENT
    if where[0] == "code":
        return where[0], appears
    values = appears if any(appears) else json.dumps([before, after])
    return tuple("[]" if step.startswith("[") else step for step in where), values


def changes(old: Description, new: Description) -> tuple[str, ...]:
    """What differs, a sentence each. Inputs that are not built yet are passed over."""
    alike: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}
    for where, before, after in _differences(old, new, ()):
        if where[0] != "inputs" or after is not None:
            alike.setdefault(_kind(where, before, after), []).append((where, before, after))
    reasons = []
    for ((section, *path), before, after), *others in alike.values():
        subject = {
            "params": "".join(path).removeprefix(".") or "params",
            "inputs": f"input {'/'.join(path)}",
            "code": f"the code of {''.join(path)}",
            "libraries": f"the version of {''.join(path)}",
        }.get(section, f"the stage's {section}")
        if before is _ABSENT:
            reasons.append(f"{subject} is new")
        elif after is _ABSENT:
            reasons.append(f"{subject} is gone")
        elif section in ("inputs", "code"):
            reasons.append(f"{subject} changed")
        else:
            reasons.append(f"{subject} changed from {_brief(before)} to {_brief(after)}")
        if others:
            reasons[-1] += f", and {len(others)} more like it"
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS - 1 :] = [f"and {len(reasons) - _MOST_REASONS + 1} more changes"]
    return tuple(reasons)
