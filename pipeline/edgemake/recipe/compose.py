"""A recipe, its groups and the command line become one typed `Recipe`.

Later wins: a group's file, the recipe, its target, a group named on the command line, KEY=VALUE.
"""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from edgemake.errors import InputError, Problem, raise_errors, refuse
from edgemake.recipe.composed import KIND_KEYS, Composed
from edgemake.recipe.files import GIVEN, Choice, Files, Layer, option_name
from edgemake.recipe.keys import SECTIONS, entry_at, is_url, suggest
from edgemake.recipe.overrides import Word, split_override, value_of
from edgemake.recipe.project import SUFFIXES, bundled_folder, find_root, list_recipes, shown
from edgemake.recipe.references import resolve_references
from edgemake.recipe.settings import DELETE, Merged, Origin, Setting, leaves
from edgemake.recipe.targets import each_target, mistakes, own_settings
from edgemake.recipe.validate import build_recipe
from edgemake.recipe.yaml_file import Document, parse_document

__all__ = ["NAME", "Composed", "Composer", "RecipeLike", "compose", "name_from", "split_arguments"]

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]*")
MAX_ROUNDS = 8
RecipeLike = str | Path | Mapping[str, Any] | None  # a name, a file, or the keys themselves


def _require(fits: bool, value: Any, name: str, wanted: str) -> None:
    if not fits:
        raise refuse(f"{name} cannot be {value!r:.60}", f"give {wanted}")


def _find_recipe(recipe: str | Path, root: Path) -> Path:
    text = str(recipe)
    if isinstance(recipe, str) and NAME.fullmatch(text):
        known = list_recipes(root)
        if text in known:
            return known[text]
        fix = suggest(text, known) if known else f"create recipes/{text}.yaml"
        if Path(text).exists():
            fix = f"to build the checkpoint at that path, write source.uri={text}"
        raise refuse(f"there is no recipe named {text}", fix)
    path = Path(recipe).absolute()
    if (
        is_url(text)
        or path.is_dir()
        or (path.exists() and path.suffix.lower() not in (*SUFFIXES, ".json"))
    ):
        fix = f"give a .yaml file; to build a checkpoint, write source.uri={text}"
        raise refuse(f"{text} is not a recipe", fix)
    if not path.exists():
        fix = f"give the path of a .yaml file, or a name: {suggest(path.stem, list_recipes(root))}"
        raise refuse(f"there is no recipe file {text}", fix)
    if not NAME.fullmatch(path.stem):
        message = f"{path.stem!r} cannot name a recipe: a name has letters, digits, - and _ only"
        fix = f"rename the file to {name_from(path.stem)}{path.suffix}"
        raise refuse(message, fix, where=shown(path))
    return path.parent.resolve() / path.name


def _given(recipe: Any) -> Document:
    """A dict is read as the JSON file of it would be, and so within the same limits."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping | Sequence) and not isinstance(value, bytes):
            return dict(value) if isinstance(value, Mapping) else list(value)
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    try:
        text = json.dumps(recipe, default=plain, ensure_ascii=False, allow_nan=False)
        return parse_document(text, "the recipe's dict")
    except (TypeError, ValueError, RecursionError) as error:
        fix = "give text, finite numbers, true, false, None, paths, lists and dicts"
        raise refuse("the recipe's dict is not plain data", fix, str(error)) from None


def name_from(text: str) -> str:
    text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-") or "model"


def _source_name(uri: str | None) -> str:
    last = PurePosixPath((uri or "").partition("?")[0]).name
    return name_from(re.sub(r"\.(safetensors|pth|pt|bin|gguf)$", "", last))


def _replaced(section: str, choice: Choice, dropped: list[Setting]) -> Problem:
    names = ", ".join(dict.fromkeys(".".join(setting.key) for setting in dropped))
    return Problem(
        f"{section}={choice.option or 'null'} replaces the recipe's {names}",
        key=section,
        where=dropped[0].origin.where,
        severity="note",
    )


@dataclass(frozen=True)
class _Selection:
    """What is to be composed: the files, and their settings in the order of precedence."""

    layers: list[Layer]
    settings: list[Setting]
    chosen: dict[str, Choice]  # by a recipe or the command line
    groups: dict[str, str | None]
    notes: list[Problem]
    problems: list[Problem]

    @property
    def options(self) -> dict[str, str | None]:
        own = {group: option for layer in self.layers for group, option in layer.options.items()}
        return dict.fromkeys(SECTIONS) | own | self.groups


class Composer:
    """Composes one recipe with any number of command lines, and reads each file once."""

    def __init__(self, recipe: RecipeLike, *, root: str | Path | None = None) -> None:
        _require(isinstance(root, str | Path | None), root, "root", "a folder's path")
        self.root = Path(root).resolve() if root else find_root()
        self.file = _find_recipe(recipe, self.root) if isinstance(recipe, str | Path) else None
        self.given = _given(recipe) if isinstance(recipe, Mapping) else None
        if root is None and self.file:
            folder = self.file.parent
            if folder.name == "recipes" and folder.parent != bundled_folder():
                self.root = folder.parent
            elif folder.parent.name == "sweeps":  # what a sweep chose extends a recipe by name
                self.root = find_root(folder)
        self.files = Files(self.root, self.file, self.given)

    def _command_line(
        self, overrides: Sequence[str | Word], problems: list[Problem]
    ) -> tuple[list[Layer], dict[str, Choice], list[Setting]]:
        """Files of the project's own groups, the sections' groups, and the KEY=VALUE settings."""
        layers: list[Layer] = []
        choices: dict[str, Choice] = {}
        settings: list[Setting] = []
        here = Path.cwd()
        for override in overrides:
            try:
                word = split_override(override) if isinstance(override, str) else override
                value = value_of(word)
                group = word.key[0]
                is_group = len(word.key) == 1 and group != "recipes" and self.files.options(group)
                if is_group and not isinstance(value, dict | list):
                    option = None if value is DELETE else option_name(value)
                    if group in SECTIONS:
                        choices[group] = Choice(option, word.where)
                    else:
                        found = self.files.layers(f"{group}/{option}", word.where, stated=True)
                        layers += [replace(f, options=f.options | {group: option}) for f in found]
                    continue
            except InputError as error:
                problems.extend(error.problems)
                continue
            if value is DELETE and not entry_at(word.key):
                holders = (entry_at(word.key[:size]) for size in range(1, len(word.key)))
                if not any(holder and holder.is_open for holder in holders):
                    value = None  # so that it is reported as the unknown key that it is
            for key, written, leaf in leaves(value, word.key):
                origin = Origin(word.where, here, True, None if written else word.text)
                settings.append(Setting(key, leaf, origin))
        return layers, choices, settings

    def _group(self, section: str, choice: Choice | None, problems: list[Problem]) -> list[Layer]:
        if choice is None or choice.option is None:
            return []
        options = self.files.options(section)
        if choice.option not in options and section == "backend":  # it may be a plugin's
            name = Setting((section, "name"), choice.option, Origin(choice.where, self.root, True))
            return [Layer(None, {}, [name], {})]
        if choice.option not in options:
            fix = suggest(choice.option, options) if options else f"set the keys of {section}"
            message = f"{section} has no option {choice.option}"
            problems.append(Problem(message, fix, key=section, where=choice.where))
            return []
        return self.files.layers(f"{section}/{choice.option}", choice.where)

    def _implied(self, settings: list[Setting], chosen: Mapping[str, Choice]) -> dict[str, Choice]:
        """`quant.scheme: none` alone must not keep the keys of the group that it replaces."""
        implied = {}
        for setting in settings:
            section = setting.key[0]
            if setting.key in KIND_KEYS and setting.value in self.files.options(section):
                layers = self._group(section, chosen.get(section), [])
                kinds = [s.value for each in layers for s in each.settings if s.key == setting.key]
                if kinds[-1:] != [setting.value]:
                    implied[section] = Choice(setting.value, setting.origin.where)
        return implied

    def _of_target(
        self, settings: list[Setting], target: str
    ) -> tuple[dict[str, Choice], list[Setting]]:
        """The groups that a target chooses, and its keys. Another backend drops this one's keys."""
        choices, own = {}, []
        for setting in own_settings(settings, target):
            key, value = setting.key, setting.value
            is_named = key == ("backend", "name") and value in self.files.options("backend")
            if is_named or (key[0] in SECTIONS and len(key) == 1 and isinstance(value, str)):
                choices[key[0]] = Choice(option_name(value), setting.origin.where)
            else:
                own.append(setting)
        return choices, own

    def _select(self, overrides: Sequence[str | Word], target: str) -> _Selection:
        problems: list[Problem] = []
        layers, named, typed = self._command_line(overrides, problems)
        try:
            base = self.files.defaults()
            if self.file or self.given:
                config = f"recipes/{self.file.stem}" if self.file else GIVEN
                layers = self.files.layers(config, config, stated=True) + layers
        except InputError as error:
            raise InputError(*error.problems, *problems) from error

        defaults = {name: choice for layer in base for name, choice in layer.choices.items()}
        chosen: dict[str, Choice] = {}
        kept = [setting for layer in base for setting in layer.settings]
        notes: list[Problem] = []

        def choose(choices: dict[str, Choice], settings: list[Setting], always: bool) -> None:
            for section, choice in choices.items():
                before = (defaults | chosen).get(section)
                chosen[section] = choice
                # Under `auto`, a recipe's keys such as group_size are written for 8da4w.
                same = (choice.option, "auto") if choice.option == "8da4w" else (choice.option,)
                if always or (before and before.option not in same):
                    dropped = [setting for setting in kept if setting.key[0] == section]
                    kept[:] = [setting for setting in kept if setting.key[0] != section]
                    if dropped:
                        notes.append(_replaced(section, choice, dropped))
            chosen.update(self._implied(settings, defaults | chosen) | choices)
            kept.extend(settings)

        for layer in layers:
            choose(layer.choices, layer.settings, always=False)
        if target:
            choose(*self._of_target(kept, target), always=False)
        choose(named, typed, always=True)
        if target:
            choose(*self._of_target(typed, target), always=False)
            kept[:] = [setting for setting in kept if setting.key[0] != "targets"]

        # A backend's file may name the scheme that it needs when the recipe names none.
        for section, choice in (defaults | chosen).items():
            for layer in self._group(section, choice, []):
                defaults |= layer.choices
        groups = [
            layer
            for section, choice in (defaults | chosen).items()
            for layer in self._group(section, choice, problems)
        ]
        settings = [*(each for layer in groups for each in layer.settings), *kept]
        options = {section: choice.option for section, choice in (defaults | chosen).items()}
        return _Selection(base + groups + layers, settings, chosen, options, notes, problems)

    def _settled(self, overrides: Sequence[str | Word], target: str) -> _Selection:
        """`${backend}` in a defaults list waits for the backend, and may choose a group in turn."""
        self.files.known = None
        for _ in range(MAX_ROUNDS):
            selection = self._select(overrides, target)
            if not self.files.interpolates or self.files.known == selection.options:
                return selection
            self.files.known = selection.options
        message = "the references in the defaults lists depend on each other in a circle"
        where = shown(self.file) if self.file else "conf/"
        raise refuse(message, "state one of the options", where=where)

    def compose(self, overrides: Sequence[str | Word] = ()) -> Composed:
        selection = self._settled(overrides, "")
        base = self._composed(selection)
        if not base.recipe.targets:
            return base
        raise_errors(map(base.locate, mistakes(base.recipe.targets, selection.settings)))
        targets = each_target(
            base.recipe.targets, lambda name, _: self._composed(self._settled(overrides, name))
        )
        files = dict.fromkeys(path for each in (base, *targets.values()) for path in each.files)
        return replace(base, files=tuple(files), targets=targets)

    def _composed(self, selection: _Selection) -> Composed:
        merged = Merged(selection.settings, selection.problems)
        values, references = resolve_references(merged)
        recipe, plugins = build_recipe(values, merged, self.root)
        origins = merged.origins
        for section, choice in selection.chosen.items():
            origin = Origin(choice.where, self.root, stated=True)
            origins[(section,)] = origin
            for key in KIND_KEYS:
                if key[0] == section and key in origins and not origins[key].stated:
                    origins[key] = origin
        return Composed(
            name=self.file.stem if self.file else _source_name(recipe.source.uri),
            root=self.root,
            recipe=recipe,
            notes=tuple(selection.notes),
            files=tuple(dict.fromkeys(layer.path for layer in selection.layers if layer.path)),
            file=self.file,
            groups=selection.groups,
            origins=origins,
            references=references,
            plugins=plugins,
        )


def split_arguments(recipe: RecipeLike, overrides: Sequence[str]) -> tuple[RecipeLike, list[str]]:
    """RECIPE is optional, so the first word of a command line may be an override already."""
    words = [overrides] if isinstance(overrides, str) else overrides
    fits = isinstance(recipe, str | Path | Mapping | None)
    _require(fits, recipe, "recipe", "a recipe's name, the path of its file, or a dict")
    fits = isinstance(words, Sequence) and all(isinstance(word, str) for word in words)
    _require(fits, overrides, "overrides", 'a list of texts, such as ["quant.group_size=64"]')
    if isinstance(recipe, str) and re.match(r"~\w[\w.]*$|[+~]*[\w.-]+=", recipe):
        return None, [recipe, *words]
    return recipe, list(words)


def compose(
    recipe: RecipeLike, overrides: Sequence[str] = (), *, root: str | Path | None = None
) -> Composed:
    """`recipe` is a name, a path or a dict. Raises InputError with every problem that it finds."""
    recipe, overrides = split_arguments(recipe, overrides)
    return Composer(recipe, root=root).compose(overrides)
