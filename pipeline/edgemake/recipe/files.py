"""The YAML files of a composition: finding them, and what each one sets, selects and extends."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem, refuse
from edgemake.recipe.keys import SECTIONS, nearest, suggest
from edgemake.recipe.project import bundled_folder, list_yaml
from edgemake.recipe.references import resolve_entry
from edgemake.recipe.settings import Origin, Setting, leaves
from edgemake.recipe.yaml_file import Document, Key, read_document

MAX_FILES = 100
_PROJECT_CONFIG = "_project_"  # the project's conf/config.yaml, which adds to the bundled one
GIVEN = "recipes/_given_"  # the recipe that a program passed as a dict
_PACKAGE = re.compile(r"(?:[ \t]*(?:#.*|---)?\r?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


@dataclass(frozen=True)
class Choice:
    """A group's option; None for no file at all."""

    option: str | None
    where: str


@dataclass(frozen=True)
class Layer:
    path: Path | None
    choices: dict[str, Choice]
    settings: list[Setting]
    options: dict[str, str | None]  # what it chooses of the project's own groups


def option_name(value: Any) -> str | None:
    return None if value is None else re.sub(r"\.ya?ml$", "", str(value).strip())


class Files:
    """Reads each file once. A config is named as Hydra names it: quant/8da4w, recipes/smollm2."""

    def __init__(self, root: Path, recipe: Path | None, given: Document | None) -> None:
        self.root, self.recipe = root, recipe
        self._documents: dict[str, Document | None] = {GIVEN: given}
        self._layers: dict[tuple[object, ...], list[Layer]] = {}
        self._options: dict[str, list[str]] = {}
        # Each group's option, for `${backend}` in a defaults list. None leaves such entries out.
        self.known: Mapping[str, str | None] | None = None
        self.interpolates = False

    def _folders(self, group: str) -> list[Path]:
        top, _, rest = group.partition("/")
        if top != "recipes":
            return [base / "conf" / group for base in (self.root, bundled_folder())]
        beside = [self.recipe.parent / rest] if self.recipe else []
        return [*beside, self.root / group, bundled_folder() / group]

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = list(list_yaml(*self._folders(group)))
        return self._options[group]

    def _find(self, config: str) -> Path | None:
        bundled = bundled_folder() / "conf" / "config.yaml"
        if config == "config":
            return bundled
        if config == _PROJECT_CONFIG:
            own = self.root / "conf" / "config.yaml"
            list_yaml(own.parent)  # so that a new one is noticed
            return own if own.is_file() and not own.samefile(bundled) else None
        if self.recipe and config == f"recipes/{self.recipe.stem}":
            return self.recipe
        group, _, name = config.rpartition("/")
        return list_yaml(*self._folders(group)).get(option_name(name) or "")

    def _document(self, config: str) -> Document | None:
        if config not in self._documents:
            path = self._find(config)
            document = read_document(path) if path else None
            if document and not isinstance(document.data, dict | None):
                fix = "write KEY: VALUE lines, with a space after each colon"
                raise refuse("the file holds no keys", fix, where=document.where())
            self._documents[config] = document
        return self._documents[config]

    def _defaults(self, document: Document) -> tuple[list[Any], dict[str, Choice]]:
        """The entries for Hydra to follow, and those that choose a section's group."""
        listed = (document.data or {}).get("defaults") or []
        fix = "write one entry a line: `- other-recipe` or `- override /quant: 8da4w`"
        if not isinstance(listed, list) or len(listed) > MAX_FILES:
            message = f"defaults is not a list, or has more than {MAX_FILES} entries"
            raise refuse(message, fix, where=document.where(("defaults",)))
        followed: list[Any] = []
        choices: dict[str, Choice] = {}
        for index, item in enumerate(listed):
            where = document.where(("defaults", str(index)))
            is_pair = isinstance(item, dict) and len(item) == 1
            text = next(iter(item.values())) if is_pair else item
            if isinstance(text, str) and "${" in text:
                self.interpolates = True
                if self.known is None:
                    continue
                text = resolve_entry(text, self.known, where)
                item = dict.fromkeys(item, text) if is_pair else text
            if not (is_pair or isinstance(item, str | int)) or "${" in str(item):
                raise refuse("this entry of defaults names no file", fix, where=where)
            if not is_pair:
                followed.append(str(item))
                continue
            ((name, option),) = item.items()
            *keywords, group = name.split() or [""]
            section = group.lstrip("/")
            if set(keywords) - {"override", "optional"}:
                fix = suggest(keywords[0], ["override", "optional"])
                raise refuse(f"{keywords[0]} is not a keyword", fix, where=where)
            if section in choices:
                message = f"defaults chooses {section} twice"
                raise refuse(message, "keep one of the two", where=where)
            if section in SECTIONS:
                if "optional" not in keywords or option_name(option) in self.options(section):
                    choices[section] = Choice(option_name(option), where)
            else:
                followed.append(item)
        return followed, choices

    def _head(self, config: str) -> tuple[list[Any], str | None] | None:
        document = self._document(config)
        if document is None:
            return None
        header = _PACKAGE.match(document.text[:4096])
        package = "_global_" if config.startswith("recipes/") else header and header[1]
        return self._defaults(document)[0], package or None

    def _layer(self, config: str, package: Key, stated: bool) -> Layer:
        document = self._document(config)
        assert document
        folder = self.root if document.path else Path.cwd()

        def origin(written: Key) -> Origin:
            spelling = document.spellings.get(written)
            return Origin(document.where(written), folder, stated, spelling)

        followed, choices = self._defaults(document)
        pairs = (pair for item in followed if isinstance(item, dict) for pair in item.items())
        options = {name.split()[-1].lstrip("/"): option_name(option) for name, option in pairs}
        body = {name: value for name, value in (document.data or {}).items() if name != "defaults"}
        settings: dict[Key, Setting] = {}
        for key, written, value in leaves(body, package):
            where = document.where(written)
            if len(key) == 1 and isinstance(value, str) and self.options(key[0]):
                choices[key[0]] = Choice(option_name(value), where)
                continue
            if key in settings:
                message = f"{'.'.join(key)} is set twice, first at {settings[key].origin.where}"
                raise refuse(message, "keep one of the two", where=where)
            within = document.lines if isinstance(value, list) else ()
            size = len(written)
            inner = {each[size:]: origin(each) for each in within if each[:size] == written}
            settings[key] = Setting(key, value, origin(written), inner)
        return Layer(document.path, choices, list(settings.values()), options)

    def _missing(self, config: str, where: str) -> Problem:
        group, _, name = config.rpartition("/")
        for document in filter(None, self._documents.values()):
            for key, spelling in document.spellings.items():
                pattern = ".*".join(map(re.escape, re.split(r"\$\{.*\}", spelling.split("/")[-1])))
                if key[:1] == ("defaults",) and re.fullmatch(pattern, name):
                    where = document.where(key)
        options = self.options(group)
        folder = group if group.startswith("recipes") else f"conf/{group}".rstrip("/")
        close = nearest(group.rpartition("/")[2], filter(self.options, SECTIONS))
        create = f"create {folder}/{name}.yaml"
        fix = suggest(name, options) if options else f"did you mean {close}?" if close else create
        return Problem(f"{folder}/ has no {name}", fix, key=group, where=where)

    def _expand(self, config: str, where: str) -> list[tuple[str, str]]:
        head = self._head(config)
        if head and head[0] in ([], ["_self_"]) and head[1] in (None, "_global_"):
            return [(config, "" if head[1] else posixpath.dirname(config).replace("/", "."))]
        from hydra.errors import HydraException, MissingConfigException
        from omegaconf.errors import OmegaConfBaseException

        from edgemake.recipe.defaults_list import expand

        def read(name: str) -> Any:
            nonlocal where
            if (document := self._document(name)) and "defaults" in (document.data or {}):
                where = document.where(("defaults",))
            return self._head(name)

        try:
            return expand(config, read, MAX_FILES)
        except MissingConfigException as error:
            problem = self._missing(error.missing_cfg_file or "", where)
        except (OverflowError, RecursionError):
            message = f"files extend one another in a circle, or more than {MAX_FILES} times"
            problem = Problem(message, "remove the entry that leads back here", where=where)
        except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
            fix = "list the files to extend first, then entries such as `override /quant: 8da4w`"
            problem = Problem("Hydra cannot follow this list", fix, str(error), where=where)
        raise InputError(problem)

    def layers(self, config: str, where: str, *, stated: bool = False) -> list[Layer]:
        """The file of `config` and all that it extends, earliest first."""
        request = config, stated, *(self.known or {}).items()
        if request not in self._layers:
            self._layers[request] = [
                self._layer(name, tuple(filter(None, package.split("."))), stated)
                for name, package in self._expand(config, where)
            ]
        return self._layers[request]

    def defaults(self) -> list[Layer]:
        """The bundled conf/config.yaml, then the project's."""
        configs = filter(self._document, ("config", _PROJECT_CONFIG))
        return [layer for config in configs for layer in self.layers(config, "conf/config.yaml")]
