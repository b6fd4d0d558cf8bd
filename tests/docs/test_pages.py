"""What the manual's pages state is what the code has."""

import re
import runpy
import typing

import click
import jsonschema
import pytest
import yaml

import chart
import manual
from edgemake.cli.main import main
from edgemake.evaluate.metrics import TIMED
from edgemake.extend import Decoder
from edgemake.families import ENCODERS, FAMILIES, MEDIA
from edgemake.recipe.json_schema import json_schema
from edgemake.recipe.keys import RECIPE, entry_at
from edgemake.tasks import TASKS

DOCS = manual.ROOT / "docs"
each_page = pytest.mark.parametrize(
    "page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.ROOT))
)


def _first_cells(page):
    """The names in the first column of the page's own tables."""
    written = re.sub(r"<!-- generated.*?<!-- end -->", "", (DOCS / page).read_text(), flags=re.S)
    return {name for cell in re.findall(r"^\|(.*?)\|", written, re.M) for name in cell.split("`")}


def test_the_generated_parts_and_the_charts_are_current():
    generated = runpy.run_path(str(DOCS / "tools/reference.py"))["generated"]
    wanted = {page: generated(page.read_text()) for page in manual.PAGES} | chart.charts()
    stale = [path.name for path, text in wanted.items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_every_metric_family_and_constant_of_a_family_is_described():
    metrics = [*TIMED, *(each for name in TASKS for each in TASKS[name].METRICS)]
    assert {each.name for each in metrics} <= _first_cells("reference/metrics.md")
    assert {*FAMILIES, *ENCODERS, *MEDIA} <= _first_cells("reference/checkpoints.md")
    constants = {name for name in typing.get_type_hints(Decoder) if name.isupper()}
    assert "NEUTRAL" in constants and constants <= _first_cells("design/families.md")


@each_page
def test_a_pages_recipes_and_options_exist_even_where_they_are_not_run(page):
    for block in manual.blocks(page):
        if block.language == "yaml" and not block.mark.startswith("file: "):
            jsonschema.Draft7Validator(json_schema()).validate(yaml.safe_load(block.text))
        for command in (each for each in block.commands if each.startswith("edgemake ")):
            _, name, *words = manual.words_of(command.split(" | ")[0])
            main.get_command(click.Context(main), name).make_context(name, words)
    sections = "|".join(name for name, entry in RECIPE.keys.items() if entry.keys)
    mistakes = r"<!-- exit status 2 -->\n```sh.*?```text.*?```"
    text = re.sub(mistakes, "", page.read_text(), flags=re.S)
    named = re.findall(rf"[` ']((?:{sections})\.[a-z_]+)[`=]", text)
    keys = (key.split(".") for key in named if not key.endswith((".py", ".sh", ".json")))
    assert [key for key in keys if not entry_at(tuple(key))] == []
