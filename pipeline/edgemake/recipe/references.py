"""Fills in `${…}` by OmegaConf's grammar, within limits, and never publishes the environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from edgemake.errors import InputError, refuse
from edgemake.observed import observe
from edgemake.recipe.keys import all_keys, entry_at, is_url, map_values, nearest, plain, split_key
from edgemake.recipe.schema import Recipe
from edgemake.recipe.settings import Merged
from edgemake.recipe.yaml_file import Key

MAX_LENGTH = 100_000
MAX_REFERENCES = 500
_WORK = 6_000_000  # in characters read: about half a second
UNRESOLVED = NotImplemented  # a value whose fault has been reported


def escape(text: str) -> str:
    """`text` as a recipe must spell it."""
    return text.replace("${", "\\${")


@dataclass(frozen=True)
class Reference:
    """A value as it was written, what it came to, and the environment variables that it read."""

    text: str
    value: Any
    variables: list[str]


class _ResolveError(Exception):
    """Its arguments are the key at fault, what is wrong with it, and the fix."""


class _Resolver:
    """Gives OmegaConf's visitor its keys and resolvers, so a calling program's never run."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values, self.work = values, 0
        self.done: dict[Key, Reference] = {}
        self.open: dict[Key, list[str]] = {}  # the keys being resolved, with their variables

    def _spend(self, key: Key, work: int) -> None:
        self.work += work
        if self.work > _WORK:
            raise _ResolveError(key, "grows past the limit for references", "write it out")

    def _evaluate(self, key: Key, text: str, *rule: str) -> Any:
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        self._spend(key, 1500 * text.count("${") + 15 * len(text))
        visitor = GrammarVisitor(
            lambda name, _: self._select(key, name), partial(self._call, key), None
        )
        try:
            return visitor.visit(parse(text, *rule))
        except (OmegaConfBaseException, RecursionError):
            fix = "write ${KEY}, or \\${ for the text itself"
            raise _ResolveError(key, "has a reference that cannot be read", fix) from None

    def _select(self, at: Key, name: str, *default: Any) -> Any:
        dots = len(name) - len(name.lstrip("."))
        key = (*(at[:-dots] if dots else ()), *split_key(name))
        node: Any = self.values
        is_resolved = False
        for size, step in enumerate(key):
            if isinstance(node, str) and not is_resolved:  # it may refer to a mapping
                node, is_resolved = self.resolve(key[:size], node), True
            node = {str(i): item for i, item in enumerate(node)} if isinstance(node, list) else node
            if not isinstance(node, dict) or step not in node:
                if default:
                    return default[0]
                close = nearest(".".join(key), map(".".join, all_keys()), cutoff=0)
                fix = f"the nearest key is {close}; write \\${{ for the text itself"
                raise _ResolveError(at, f"has ${{{name}}}, which is not a key", fix)
            node = node[step]
        found = node if is_resolved else map_values(node, self.resolve, key)
        self._spend(at, 50 + len(str(found)))
        return found

    def _call(self, key: Key, name: str, args: tuple[Any, ...], args_str: Any) -> Any:
        match name, args:
            case "oc.select", [str(other), *default] if len(default) < 2:
                return self._select(key, other, *default, None)
            case "oc.decode", [str() | None as text]:
                return text and self._evaluate(key, text, "singleElement", "VALUE_MODE")
            case "oc.env", [str(variable), *default] if len(default) < 2:
                self.open[key].append(variable)
                observe("variable", variable, os.environ.get(variable))
                if variable in os.environ or default == [None]:
                    return os.environ.get(variable)
                if default:
                    return str(default[0])
                fix = f"set it, or give a default: ${{oc.env:{variable},DEFAULT}}"
                raise _ResolveError(key, f"needs the environment variable {variable}", fix)
        fix = "use ${KEY}, ${oc.select:KEY,DEFAULT}, ${oc.decode:TEXT} or ${oc.env:NAME,DEFAULT}"
        raise _ResolveError(key, f"calls {name}, but such resolvers do not run in a recipe", fix)

    def resolve(self, key: Key, text: Any) -> Any:
        if not (isinstance(text, str) and "${" in text):
            self._spend(next(reversed(self.open), key), 50 + len(str(text)) if self.open else 0)
            return text
        if key in self.open:
            raise _ResolveError(key, "refers to itself, so never comes to a value", "write it out")
        if key not in self.done:
            variables = self.open[key] = []
            try:
                # In a recipe only the last backslash before ${ is an escape; in OmegaConf each is.
                value = self._evaluate(key, re.sub(r"(?<!\\)(\\+)(?=\\\$\{)", r"\1\1", text))
            except _ResolveError as error:
                if error.args[0] != key or not variables or "environment" in error.args[1]:
                    raise
                fix = f"check it, and {variables[-1]}"  # the cause might spell a variable's value
                raise _ResolveError(key, "cannot be resolved", fix) from None
            finally:
                del self.open[key]
            if len(str(value)) > MAX_LENGTH:
                raise _ResolveError(key, f"grows past {MAX_LENGTH:,} characters", "write it out")
            self.done[key] = Reference(text, value, variables)
        for variables in self.open.values():
            variables += set(self.done[key].variables) - set(variables)
        self._spend(key, len(str(self.done[key].value)))
        return self.done[key].value


def _with_defaults(values: Any, defaults: Any) -> Any:
    """A reference to a key that nothing sets gives the schema's default."""
    if not (isinstance(values, dict) and isinstance(defaults, dict)):
        return values
    return defaults | {name: _with_defaults(values[name], defaults.get(name)) for name in values}


def resolve_references(merged: Merged) -> tuple[dict[str, Any], dict[Key, Reference]]:
    """`merged.data` with each reference filled in. One that fails is a problem."""
    resolver, count = _Resolver(_with_defaults(merged.data, plain(Recipe()))), 0

    def filled(key: Key, text: Any) -> Any:
        nonlocal count
        count += text.count("${") if isinstance(text, str) else 0
        if count > MAX_REFERENCES:
            merged.report(key, f"makes more than {MAX_REFERENCES} references", "write some out")
        if count > MAX_REFERENCES or resolver.work > _WORK:
            raise InputError(*dict.fromkeys(merged.problems))
        try:
            value = resolver.resolve(key, text)
        except _ResolveError as error:
            merged.report(*error.args)
            return UNRESOLVED
        if key not in resolver.done or not (variables := resolver.done[key].variables):
            return value
        entry = entry_at(key)
        is_local = (
            entry and entry.path and isinstance(value, str | None) and not is_url(value or "")
        )
        if is_local or key[0] in ("launcher", "store"):
            return value
        fix = f"pass {'.'.join(key)}=VALUE on the command line"
        detail = "Only a local path, `store` and `launcher` may read the environment."
        merged.report(key, f"would publish the environment variable {variables[0]}", fix, detail)
        return UNRESOLVED

    return map_values(merged.data, filled), resolver.done


def resolve_entry(text: str, options: Mapping[str, str | None], where: str) -> Any:
    """An entry of a defaults list, in which `${backend}` is that group's option."""
    resolver = _Resolver(dict(options))
    fix = f"refer to a group's option, as in ${{backend}}; the groups are {', '.join(options)}"
    try:
        value = resolver.resolve(("",), text)
        for variable in resolver.done["",].variables:
            raise _ResolveError((), f"would publish the environment variable {variable}")
    except _ResolveError as error:
        message = f"this entry of defaults {error.args[1]}"
        raise refuse(message, fix, where=where) from None
    return value
