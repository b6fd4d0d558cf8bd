"""A recipe in the making, with an account of every option that did not go into it as it was."""

from dataclasses import dataclass, field
from typing import Any

from edgemake.commands.importer.arguments import Given
from edgemake.commands.importer.options import OPTIONS
from edgemake.errors import InputError, Problem, refuse
from edgemake.recipe.overrides import Word, spell
from edgemake.recipe.yaml_file import Key


@dataclass
class Draft:
    """Options are named by their LlmConfig keys. Those never taken are reported at the end."""

    given: dict[str, Given]
    words: list[Word] = field(default_factory=list)
    not_honoured: list[Problem] = field(default_factory=list)
    differences: list[Problem] = field(default_factory=list)
    _taken: set[str] = field(default_factory=set)

    def take(self, option: str) -> Any:
        """The option's value, or None if it is not given."""
        self._taken.add(option)
        return self.given[option].value if option in self.given else None

    def put(self, key: str | Key, value: Any, option: str | None = None) -> None:
        where = self.given[option].where if option in self.given else "the imported options"
        word = Word(tuple(key.split(".")) if isinstance(key, str) else key, value, where)
        self.words.append(word if word.is_path else Word(word.key, spell(value), where))

    def copy(self, option: str, key: str) -> None:
        if (value := self.take(option)) is not None:
            self.put(key, value, option)

    def decline(self, option: str, why: str, fix: str | None = None) -> None:
        self._taken.add(option)
        given = self.given[option]
        message = f"{given.written} is not honoured: {why}"
        where = None if given.where.startswith("command line") else given.where
        self.not_honoured.append(Problem(message, fix, where=where, severity="warning"))

    def differs(self, message: str, fix: str | None = None) -> None:
        self.differences.append(Problem(message, fix, severity="note"))

    def error(self, option: str, complaint: str, fix: str) -> InputError:
        given = self.given[option]
        return refuse(f"{given.written} {complaint}", fix, where=given.where)

    def account_for_the_rest(self) -> None:
        for key, given in self.given.items():
            option = OPTIONS[key]
            if key in self._taken or given.value == option.default:
                continue
            if option.moot:
                self.differs(f"{given.written} is not needed: {option.why}")
            else:
                self.decline(key, option.why)
