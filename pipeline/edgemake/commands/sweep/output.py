"""The files of a sweep's folder, and the recipe of its chosen point."""

import csv
import dataclasses
import io
import json
import os
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from edgemake.build.publish import check_destination, publish
from edgemake.commands.sweep.report import render_report
from edgemake.commands.sweep.results import FORMAT, Point, Swept, text_of
from edgemake.commands.sweep.table import verdict
from edgemake.engine.disk import read_note
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem
from edgemake.evaluate.metrics import KL, SIZE, SPEED, Metric
from edgemake.recipe.compose import NAME
from edgemake.recipe.project import shown
from edgemake.recipe.yaml_file import dump_yaml
from edgemake.sources.records import write_text
from edgemake.text import printable

RECIPE_FILE = "best.yaml"
_PLOTS = ("kl_by_size.json", "kl_by_speed.json", "kl_by_layer.json", "dvc.yaml")
_RESULT_FILES = ("results.json", "results.csv", "report.html", *(f"plots/{n}" for n in _PLOTS))
_MARK = "# Written by `edgemake sweep`, which may replace this file while this line is here.\n"


def _is_ours(path: Path) -> bool:
    return path.is_file() and _MARK.strip().encode() in path.read_bytes()


def _holds_results(out: Path) -> bool:
    try:
        found = json.loads(read_note(out / "results.json"))
    except ValueError:
        return False
    return isinstance(found, dict) and {"format", "axes", "points"} <= found.keys()


def _earlier_files(out: Path) -> set[str]:
    recipe = {RECIPE_FILE} if _is_ours(out / RECIPE_FILE) else set()
    return recipe | (set(_RESULT_FILES) if _holds_results(out) else set())


def check_folder(out: Path) -> None:
    """Refuse to write over files that are not an earlier sweep's."""
    check_destination(out, _RESULT_FILES, owned=_earlier_files)


def recipe_files(out: Path, root: Path, save: str | None, own: Path | None) -> list[Path]:
    """Where the chosen point will be written. Raises now what would otherwise fail at the end."""
    paths = [out / RECIPE_FILE]
    if save is not None:
        if not NAME.fullmatch(save):
            fix = "give --save a name of letters, digits, - and _"
            raise InputError(Problem(f"{save!r} cannot name a recipe", fix))
        paths.append(root / "recipes" / f"{save}.yaml")
    for path in paths:
        if path.resolve() == own:
            fix = "choose another --out or --save"
            raise InputError(Problem(f"the sweep would replace its own recipe, {shown(path)}", fix))
        if path.exists() and not _is_ours(path):
            fix = "move that file, or choose another --out or --save"
            message = f"the sweep would replace {shown(path)}, which it did not write"
            raise InputError(Problem(message, fix))
        folder = next(each for each in path.parents if each.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            fix = "give --out a folder that you can write to"
            raise InputError(Problem(f"cannot write into {shown(folder)}", fix))
    return paths


def keep_out_of_git(folder: Path) -> None:
    """Or the work tree would be dirty, and no release could be made. A user's own file stays."""
    if not os.path.lexists(folder / ".gitignore"):
        write_text(folder / ".gitignore", "# Empty this file to keep sweeps in git.\n*\n")


def recipe_text(swept: Swept, recipe: dict[str, Any]) -> str:
    why = printable(verdict(swept))
    return f"{_MARK}# {why}\n{dump_yaml(recipe)}"


def _inert(value: Any) -> Any:
    """A cell that no spreadsheet takes for a formula."""
    if not isinstance(value, str):
        return value
    is_formula = unicodedata.normalize("NFKC", value).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula or value.startswith(("\t", "\r", "\n")) else value


def _row(point: Point, swept: Swept) -> dict[str, Any]:
    errors = [problem.message for problem in point.problems if problem.severity == "error"]
    return {
        "point": point.number,
        **{k: v if type(v) in (int, float) else text_of(v) for k, v in point.values.items()},
        "status": point.status,
        "front": int(point.front),
        "chosen": int(point.number == swept.choice.point),
        **point.metrics,
        **{f"{name}_rank": rank for name, rank in point.ranks.items()},
        "same_as": point.same_as,
        "sha256": point.sha256,
        "excluded": ", ".join(point.excluded),
        **({"least_size_mb": point.least_size_mb} if point.least_size_mb else {}),
        "error": " / ".join(errors),
    }


def render_csv(swept: Swept) -> str:
    rows = [_row(point, swept) for point in swept.points]
    columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    # Without a BOM, Excel reads UTF-8 as the local code page.
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def _scatter(swept: Swept, metric: Metric) -> list[dict[str, Any]]:
    names = (metric.name, KL.name)
    measured = (each for each in swept.points if all(name in each.metrics for name in names))
    return [{"point": each.number, **{n: each.metrics[n] for n in names}} for each in measured]


def _plots(swept: Swept) -> dict[str, str]:
    """A dvc.yaml of plots only, which `dvc plots show` finds wherever it is in the repository."""
    probed = [each for each in swept.points if each.sensitivity]
    probed.sort(key=lambda each: each.number != swept.choice.point)
    layers = [{"part": k, "kl": kl} for each in probed[:1] for k, kl in each.sensitivity.items()]
    charts = (
        ("kl_by_size", "scatter", SIZE.name, "kl", _scatter(swept, SIZE)),
        ("kl_by_speed", "scatter", SPEED.name, "kl", _scatter(swept, SPEED)),
        ("kl_by_layer", "bar_horizontal", "kl", "part", layers),
    )
    plots, texts = [], {}
    for name, template, x, y, rows in charts:
        if not rows:
            continue
        texts[f"plots/{name}.json"] = json.dumps(rows, indent=1) + "\n"
        title = f"{swept.name}: {name.replace('_', ' ')}"
        plots.append({f"{name}.json": {"template": template, "x": x, "y": y, "title": title}})
    return texts | {"plots/dvc.yaml": yaml.safe_dump({"plots": plots}, sort_keys=False)}


def write_results(out: Path, swept: Swept, recipe: str | None = None) -> None:
    """The folder is all old or all new. A repeat of the sweep writes the same bytes."""
    everything = dataclasses.asdict(swept)
    kept = {name: everything[name] for name in ("name", "axes", "choice", "problems", "points")}
    texts = {
        "results.json": json.dumps({"format": FORMAT, **kept}, indent=1) + "\n",
        "results.csv": render_csv(swept),
        "report.html": render_report(swept),
        **_plots(swept),
        **({RECIPE_FILE: recipe} if recipe else {}),
    }
    publish(Store(), out, texts, _earlier_files)
