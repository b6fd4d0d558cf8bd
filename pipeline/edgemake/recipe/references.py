"""OmegaConf resolves `${…}` within limits, and the environment stays out of what we publish."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import AnyNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from edgemake.errors import InputError, Problem
from edgemake.recipe.hydra_bridge import only_resolvers
from edgemake.recipe.keys import all_keys, entry_at, is_section, is_url, map_values, nearest, plain
from edgemake.recipe.traced import Traced
from edgemake.recipe.yaml_file import Key

MAX_LENGTH = 100_000
MAX_REFERENCES = 500
_WORK = 6_000_000  # in characters read: about half a second
UNRESOLVED = NotImplemented  # the value of a reference that has been reported
_PRIVATE = ("launcher", "store")


def escape(text: str) -> str:
    """`text` as a recipe must spell it."""
    return text.replace("${", "\\${")


@dataclass
class _Guard:
    """Sees every value that OmegaConf reads, and every variable."""

    work: int = 0
    variables: list[str] = field(default_factory=list)
    read: set[int] = field(default_factory=set)  # the ids of leaves

    def spend(self, value: Any, parsed: bool = False) -> None:
        text = value if isinstance(value, str) else ""
        marks = text.count("${")
        self.work += 50 + 1500 * marks + len(text) * (15 if marks or parsed else 1)
        if self.work > _WORK:
            raise OverflowError

    def env(self, name: str, *default: Any) -> str | None:
        self.variables.append(name)
        return oc.env(name, *default)

    def decode(self, text: str | None, *, _parent_: Any, _node_: Any) -> Any:
        self.spend(text, parsed=True)
        return oc.decode(text, _parent_, _node_)

    def resolvers(self) -> Any:
        return only_resolvers(["oc.select"], {"oc.env": self.env, "oc.decode": self.decode})


class _Leaf(AnyNode):
    """Tells `guard` when it is read. Its grammar is checked only then, and so at a known key."""

    guard: _Guard | None = None

    def _set_value(self, value: Any, flags: Any = None) -> None:
        # In a recipe only the last backslash before ${ is an escape; in OmegaConf each is.
        is_text = isinstance(value, str) and "\\${" in value
        self._val = re.sub(r"(?<!\\)(\\+)(?=\\\$\{)", r"\1\1", value) if is_text else value

    def _value(self) -> Any:
        if self.guard:
            self.guard.read.add(id(self))
            self.guard.spend(self._val)
        return self._val

    def _is_missing(self) -> bool:
        return False  # ??? is text

    def __repr__(self) -> str:
        """As an item of a list that is written into a text."""
        node: Any = self._dereference_node() if self.guard else self
        return repr(node._value())


def _scalars(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars(item, (*key, str(name)))
    else:
        yield key, value


def _with_defaults(values: Any, key: Key = ()) -> Any:
    """A reference to a key that nothing sets gives the schema's default."""
    if not (isinstance(values, dict) and is_section(key)):
        return values
    known = (each for each in all_keys() if each[:-1] == key and each[-1] not in values)
    defaults = {each[-1]: plain(entry.default) for each in known if (entry := entry_at(each))}
    return defaults | {name: _with_defaults(item, (*key, name)) for name, item in values.items()}


class _Resolver:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.guard = _Guard()
        self.leaves: dict[Key, _Leaf] = {}
        nodes = map_values(values, lambda key, value: self.leaves.setdefault(key, _Leaf(value)))
        self.config = OmegaConf.create(nodes, flags={"no_deepcopy_set_nodes": True})
        for leaf in self.leaves.values():
            leaf.guard = self.guard

    def _plain(self, value: Any) -> Any:
        is_config = OmegaConf.is_config(value)
        return OmegaConf.to_container(value, resolve=True) if is_config else value

    def resolve(self, key: Key) -> Any:
        """Raises InputError, with a message that is to follow the key's name."""
        leaf = self.leaves[key]
        self.guard.variables, self.guard.read = [], set()
        try:
            with self.guard.resolvers():
                node: Any = leaf._dereference_node()
                found = node if OmegaConf.is_config(node) else node._value()
                value = map_values(found, lambda _, each: self._plain(each))
        except (OmegaConfBaseException, OverflowError, RecursionError) as error:
            raise InputError(self._explain(leaf._val[:80], str(error))) from error
        if len(str(value)) > MAX_LENGTH:
            raise InputError(Problem(f"grows past {MAX_LENGTH:,} characters", "state a value"))
        if not self.guard.variables and isinstance(value, str | int | float):
            leaf._set_value(escape(value) if isinstance(value, str) else value)  # resolved once
        return value

    def _explain(self, text: str, error: str) -> Problem:
        if self.guard.work > _WORK:
            return Problem("grows past what references may read", "state a value")
        if re.search("[Rr]ecursi|to parent node", error):
            return Problem(f"has {text}, which never comes to a value", "state a value")
        if "Unsupported interpolation type" in error:
            message = f"has {text}, but other resolvers do not run in a recipe"
            return Problem(message, "use a key, oc.select, oc.decode or oc.env")
        if self.guard.variables:  # OmegaConf's words might hold a variable's value
            name = self.guard.variables[-1]
            if "Environment variable" in error:
                fix = f"set it, or give a default: ${{oc.env:{name},DEFAULT}}"
                return Problem(f"needs the environment variable {name}", fix)
            return Problem(f"has {text}, which cannot be resolved", f"check it, and {name}")
        if missing := re.search("Interpolation key '(.*)' not found", error):
            known = {*map(".".join, self.leaves)}
            close = nearest(missing[1], sorted(known), cutoff=0)
            fix = f"the nearest key is {close}; write \\${{ for the text itself"
            return Problem(f"has ${{{missing[1]}}}, which is not a key", fix)
        fix = "write ${KEY}, or \\${ for the text itself"
        return Problem(f"has {text}, which cannot be resolved", fix, error.partition("\n")[0][:200])


def _may_read_environment(key: Key, value: Any) -> bool:
    entry = entry_at(key)
    is_path = entry is not None and entry.path and isinstance(value, str | None)
    return key[0] in _PRIVATE or (is_path and not is_url(value or ""))


@dataclass(frozen=True)
class Reference:
    """A value as it was written."""

    text: str
    reads_environment: bool


def resolve_references(traced: Traced) -> tuple[dict[str, Any], dict[Key, Reference]]:
    """`traced.data` with each reference filled in. One that fails is a problem."""
    texts = {k: v for k, v in _scalars(traced.data) if isinstance(v, str) and "${" in v}
    if not texts:
        return traced.data, {}
    if sum(text.count("${") for text in texts.values()) > MAX_REFERENCES:
        message = f"brings the recipe to more than {MAX_REFERENCES} references"
        traced.report([*texts][-1], message, "state some of the values")
        raise InputError(*traced.problems)
    resolver = _Resolver(_with_defaults(traced.data))
    values: dict[Key, Any] = dict.fromkeys(texts, UNRESOLVED)
    references, failed = {}, {}
    for key, text in texts.items():
        try:
            value = resolver.resolve(key)
        except InputError as error:
            failed[id(resolver.leaves[key])] = key, error.problems[0], resolver.guard.read
            if resolver.guard.work > _WORK:
                break
            continue
        variables = resolver.guard.variables
        if variables and not _may_read_environment(key, value):
            fix = f"pass {'.'.join(key)}=VALUE on the command line"
            detail = "Only a local path, `store` and `launcher` may read the environment."
            message = f"would publish the environment variable {variables[0]}"
            traced.report(key, message, fix, detail)
            continue
        values[key], references[key] = value, Reference(text, bool(variables))
    # A key that only refers to a mistake is not another one, unless the two make a circle.
    reads = {leaf: read & failed.keys() for leaf, (_, _, read) in failed.items()}
    causes = [leaf for leaf in failed if all(leaf in reads[other] for other in reads[leaf])]
    for key, problem, _ in (failed[leaf] for leaf in causes or failed):
        traced.report(key, problem.message, problem.fix or "", problem.detail)
    return map_values(traced.data, values.get), references


def resolve_entry(text: str, options: Mapping[str, str | None], where: str) -> Any:
    """An entry of a defaults list, in which `${backend}` is that group's option."""
    resolver = _Resolver({**options, "": text})
    try:
        value = resolver.resolve(("",))
    except InputError as error:
        fix = f"refer to a group's option, as in ${{backend}}; the groups are {', '.join(options)}"
        message = f"this entry of defaults {error.problems[0].message}"
        raise InputError(Problem(message, fix, where=where)) from error
    if variables := resolver.guard.variables:
        message = f"this entry of defaults would publish the environment variable {variables[0]}"
        raise InputError(Problem(message, "choose the group on the command line", where=where))
    return value
