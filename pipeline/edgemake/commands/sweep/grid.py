"""What a sweep varies: its axes, from the command line and from the recipe's `sweep.over`."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, Glob, QuotedString, RangeSweep

from edgemake.errors import InputError, Problem
from edgemake.recipe.compose import Composed, Composer
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT
from edgemake.recipe.keys import is_section, is_url, map_values
from edgemake.recipe.overrides import Word, parse_text, spell, split_override
from edgemake.recipe.yaml_file import Key

_COUNTED = 1_000_000  # values of one range; no limit is above this


@dataclass(frozen=True)
class Axis:
    """`word` names the key, and where it was swept."""

    word: Word
    values: Sequence[Any]

    @property
    def name(self) -> str:
        return ".".join(self.word.key)

    def words(self) -> list[Word]:
        """One override for each value."""
        literal = self.word.is_path
        texts = [v if literal and isinstance(v, str) else spell(v) for v in self.values]
        return [dataclasses.replace(self.word, text=text) for text in texts]


@dataclass(frozen=True)
class Grid:
    base: Composed  # without the axes
    fixed: tuple[Word, ...]
    axes: tuple[Axis, ...]

    def points(self) -> Iterator[tuple[dict[str, Any], list[Word]]]:
        """Each point's values by key, and its overrides. The last axis changes fastest."""
        columns = [list(zip(axis.values, axis.words(), strict=True)) for axis in self.axes]
        for row in itertools.product(*columns):
            values = {axis.name: value for axis, (value, _) in zip(self.axes, row, strict=True)}
            yield values, [word for _, word in row]


def _values(word: Word, composer: Composer) -> list[Any] | None:
    """What `word` sweeps over; None if it gives a single value."""
    text = word.text
    if text is None:
        return None
    if word.is_path and not re.match(r"choice\(|'|\"", text):
        is_one = "," not in text or "${oc.env:" in text or Path(text).exists()
        return None if is_one else [None if each == "null" else each for each in text.split(",")]
    parsed = parse_text(word)
    if not parsed.is_sweep_override():
        return None
    name, sweep = ".".join(word.key), parsed.value()
    if isinstance(sweep, ChoiceSweep):
        return list(
            map_values(sweep.list, lambda _, v: v.text if isinstance(v, QuotedString) else v)
        )
    if isinstance(sweep, Glob):
        return list(sweep.filter(composer.files.options(name)))
    if not isinstance(sweep, RangeSweep):
        raise word.error(f"{name} is swept over an interval", "list values, or use range(A,B,STEP)")
    if not sweep.step:
        raise word.error(f"the range of {name} has a step of 0", "give range(A,B,STEP) a step")
    numbers = itertools.islice(sweep.range(), _COUNTED + 1)
    return [float(f"{each:.12g}") if isinstance(each, float) else each for each in numbers]


def _declared(over: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in over.items():
        key = (*prefix, name)
        if isinstance(value, dict):
            yield from _declared(value, key)
        else:
            yield key, value


def _recipe_axes(base: Composed, composer: Composer) -> Iterator[Axis]:
    for written, value in _declared(base.recipe.sweep.over):
        origin = base.origins["sweep", "over", *written]
        word = Word(tuple(".".join(written).split(".")), None, origin.where)
        if isinstance(value, str):
            value = _values(dataclasses.replace(word, text=value), composer) or [value]
        values = value if isinstance(value, list) else [value]
        if word.is_path:
            values = [
                str(origin.folder / Path(each).expanduser())
                if isinstance(each, str) and not is_url(each)
                else each
                for each in values
            ]
        yield Axis(word, values)


def _check(axes: Sequence[Axis], limit: int) -> None:
    for axis in axes:
        if axis.word.key[0] in OUTSIDE_THE_ARTIFACT:
            raise axis.word.error(f"{axis.name} does not change the artifact", "give it one value")
        if not axis.values:
            raise axis.word.error(f"{axis.name} is swept over no values", "give it some")
    count = math.prod(len(axis.values) for axis in axes)
    if count > min(limit, _COUNTED):
        is_exact = all(len(axis.values) <= _COUNTED for axis in axes)
        size = f"{count:,}" if is_exact else f"over {_COUNTED:,}"
        raise InputError(
            Problem(
                f"this sweep has {size} points, and the limit is {min(limit, _COUNTED):,}",
                "sweep fewer values, or raise sweep.max_points",
                key="sweep.max_points",
            )
        )


def read_grid(composer: Composer, overrides: Sequence[str], *, declared: bool = True) -> Grid:
    """A key on the command line, with one value or many, replaces the recipe's axis of that key.

    Unless `declared`, the recipe's axes are left out, and there may be no axis at all.
    """
    fixed: list[Word] = []
    named: dict[Key, Axis] = {}
    for word in map(split_override, overrides):
        values = _values(word, composer)
        if word.key in named or (values is not None and any(w.key == word.key for w in fixed)):
            name = ".".join(word.key)
            raise word.error(f"{name} is given twice", f"join its values: {name}=A,B")
        if values is None:
            fixed.append(word)
        else:
            named[word.key] = Axis(word, values)
    # A key such as backend.soc may be valid only at some of its section's values.
    swept = {key[0] for key in named if len(key) == 1 and is_section(key)}
    base = composer.compose([word for word in fixed if word.key[0] not in swept])
    pinned = {word.key for word in fixed}
    own = _recipe_axes(base, composer) if declared else ()
    axes = tuple(({a.word.key: a for a in own if a.word.key not in pinned} | named).values())
    if declared and not axes:
        fix = "give a key several values, as in quant.group_size=32,64, or declare sweep.over"
        raise InputError(Problem("there is nothing to sweep", fix))
    _check(axes, base.recipe.sweep.max_points)
    return Grid(base, tuple(fixed), axes)
