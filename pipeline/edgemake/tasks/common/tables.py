"""Examples with a label each, as people keep them: JSONL, CSV, or a folder for each class."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import placed, refuse
from edgemake.evaluate.examples import Example, read_examples
from edgemake.formats.faults import reading
from edgemake.text import open_text

LABEL_KEYS = ("label", "labels", "class", "category", "target")
_LARGEST, _SEPARATORS = 64 << 20, ",;\t|"
Record = Mapping[str, Any]


def value_of(record: Record, keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "")), None)


@dataclass(frozen=True)
class Table:
    """A row has its input under one of `keys`. `of_file` is the input for a class folder's file."""

    keys: tuple[str, ...]
    parse: Callable[[int, Record], Example]
    of_file: Callable[[Path, str], str]  # the file, and its name below the examples' folder
    labelled: bool = True

    @property
    def form(self) -> str:
        row = f'give JSONL or CSV whose rows have "{self.keys[0]}"'
        if not self.labelled:
            return f"{row}, or a folder of files"
        return f'{row} and "label", or a folder that has a folder for each class'

    def read(self, path: Path) -> list[Example]:
        if not (path.is_dir() or path.suffix.lower() in (".csv", ".tsv")):
            return read_examples(path, parse=self.parse, form=self.form)
        examples = []
        try:
            with reading():
                for line, record in self._folders(path) if path.is_dir() else self._rows(path):
                    with placed(f"{path}:{line}", "eval.examples"):
                        examples.append(self.parse(line, record))
        except UnicodeError:
            raise refuse("the examples are not UTF-8", "save them as UTF-8", where=path) from None
        if not examples:
            raise refuse("there are no examples", self.form, where=path)
        return examples

    def _folders(self, root: Path) -> Iterator[tuple[int, Record]]:
        names = sorted(each.relative_to(root) for each in root.rglob("*") if each.is_file())
        litter = ("Thumbs.db", "desktop.ini")
        kept = (n for n in names if n.name not in litter and all(p[0] != "." for p in n.parts))
        for number, name in enumerate(kept, 1):
            if self.labelled and not name.parent.name:
                raise refuse("this file is not in a class folder", self.form, where=root / name)
            value = self.of_file(root / name, name.as_posix())
            yield number, {self.keys[0]: value, "label": name.parts[0]}

    def _header(self, line: str) -> tuple[str, list[str]] | None:
        """The separator under which the line names an input and a label, and those names."""
        for separator in _SEPARATORS:
            names = [each.strip().lower() for each in next(csv.reader([line], delimiter=separator))]
            if {*names} & {*self.keys} and ({*names} & {*LABEL_KEYS} or not self.labelled):
                return separator, names
        return None

    def _rows(self, path: Path) -> Iterator[tuple[int, Record]]:
        """Lines above the header, such as a title, are no examples."""
        if path.stat().st_size > _LARGEST:
            raise refuse(f"the examples are over {_LARGEST >> 20} MiB", "use fewer", where=path)
        with open_text(path) as file:
            above, rows, header = 0, None, None
            try:
                while not header and (line := file.readline()):
                    above, header = above + 1, self._header(line.strip("\n") or " ")
                if not header:
                    raise refuse("no row has the names of the columns", self.form, where=path)
                separator, names = header
                if twice := [key for key in (*self.keys, *LABEL_KEYS) if names.count(key) > 1]:
                    message = f"two columns are named {twice[0]}"
                    raise refuse(message, "rename one", where=f"{path}:{above}")
                rows = csv.reader(file, delimiter=separator, strict=True)
                for row in filter(lambda row: "".join(row).strip(), rows):
                    if "".join(row[len(names) :]).strip():
                        message = f"this row has {len(row)} values, for {len(names)} columns"
                        fix = f"put a text that holds {separator!r} in double quotes"
                        raise refuse(message, fix, where=f"{path}:{above + rows.line_num}")
                    yield above + rows.line_num, dict(zip(names, map(str.strip, row), strict=False))
            except csv.Error as error:
                where = f"{path}:{above + (rows.line_num if rows else 1)}"
                raise refuse(f"this is not CSV: {error}", "check its quotes", where=where) from None


def label_of(record: Record, form: str) -> str:
    """Several labels are joined by |."""
    value = value_of(record, LABEL_KEYS)
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | float) for each in values):
        raise refuse('this row lacks a "label"', form)
    return "|".join(str(each).strip() for each in values)
