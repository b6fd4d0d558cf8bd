"""Composes settings with Hydra, and traces each value of the result to where it was set.

Hydra is given each setting's number in place of its value. So the result names its own origins,
no interpolation runs while files merge, and the points of a sweep are all one composition.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.recipe.hydra_bridge import compose_bodies
from edgemake.recipe.settings import DELETE, Origin, Setting
from edgemake.recipe.yaml_file import MAX_DEPTH, Key

MAX_KEYS = 5000
_LIST = "\0"  # in a mapping that stands for a list, the key of the list's own setting


@dataclass
class Traced:
    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def origin(self, key: Key) -> Origin:
        """Of a key that is in `data`."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def report(self, key: Key, message: str, fix: str, detail: str | None = None) -> None:
        name = ".".join(key)
        self.problems.append(
            Problem(f"{name} {message}", fix, detail, name, self.origin(key).where)
        )


def _opened(setting: Setting, holders: set[Key]) -> Iterator[Setting]:
    """A list is one value, unless a setting such as `eos_ids.1=7` reaches into it."""
    yield setting
    key, value = setting.key, setting.value
    if key in holders and isinstance(value, list | dict):
        if isinstance(value, list):
            yield Setting((*key, _LIST), len(value), setting.origin)
        for name, item in enumerate(value) if isinstance(value, list) else value.items():
            inner = {k[1:]: origin for k, origin in setting.inner.items() if k[:1] == (str(name),)}
            origin = inner.get((), setting.origin)
            yield from _opened(Setting((*key, str(name)), item, origin, inner), holders)


def _bodies(settings: Sequence[Setting]) -> list[dict[str, Any]]:
    """As few configs as will do: a setting that meets another starts the next one."""
    bodies: list[dict[str, Any]] = [{}]
    for number, setting in enumerate(settings):
        *path, last = setting.key
        while True:
            holder: Any = bodies[-1]
            for name in path:
                holder = holder.setdefault(name, {}) if isinstance(holder, dict) else holder
            if isinstance(holder, dict) and last not in holder:
                break
            bodies.append({})
        holder[last] = number
    return bodies


def trace(given: Sequence[Setting]) -> Traced:
    """`given` is earliest first."""
    for count, setting in enumerate(given):
        if count == MAX_KEYS or len(setting.key) > MAX_DEPTH:
            fault = (
                f"are more than {count:,}"
                if count == MAX_KEYS
                else f"nest more than {MAX_DEPTH} deep"
            )
            raise InputError(
                Problem(f"the recipe's keys {fault}", "use fewer", where=setting.origin.where)
            )
    holders = {each.key[:size] for each in given for size in range(len(each.key))}
    settings: list[Setting] = []
    for setting in given:
        key = setting.key
        if setting.value is not DELETE or any(
            each.key[: len(key)] == key or each.key == (*key[:-1], _LIST) for each in settings
        ):
            settings += _opened(setting, holders)
    traced = Traced()

    def read(node: int | Mapping[str, Any], key: Key) -> tuple[Any, int]:
        """The value, and the number of the last setting that has a part in it."""
        if isinstance(node, int):
            traced.origins.update({key + k: origin for k, origin in settings[node].inner.items()})
            traced.origins[key] = settings[node].origin
            return settings[node].value, node
        found = {name: read(item, (*key, name)) for name, item in node.items() if name != _LIST}
        last = max([node.get(_LIST, 0), *(number for _, number in found.values())])
        if key:
            traced.origins[key] = settings[last].origin
        values = {name: value for name, (value, _) in found.items() if value is not DELETE}
        if _LIST not in node:
            return values, last
        numbers = [str(index) for index in range(settings[node[_LIST]].value)]
        for name in found.keys() - numbers:
            message = f"{'.'.join(key)} has no item {name}"
            fix = "number its items from 0, or set the whole list"
            traced.problems.append(Problem(message, fix, where=traced.origin((*key, name)).where))
        return [values[name] for name in numbers if name in values], last

    traced.data = read(compose_bodies(_bodies(settings)), ())[0]
    return traced
