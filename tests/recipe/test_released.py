import json
from pathlib import Path

import recipe_spread
from edgemake.recipe.project import bundled_folder


def unworded(outcome):
    """As JSON, in which true is not 1. Of a note, only that there is one."""
    return json.dumps(outcome | {"notes": len(outcome.get("notes", []))}, sort_keys=True)


def test_recipes_give_the_values_and_error_lines_that_the_first_release_gave(project):
    # With the changelog's upgrade steps: `auto` is the first release's default, and `best` has
    # no share.
    best = (bundled_folder() / "conf/quant/best.yaml").read_text()
    project("conf/quant/best.yaml", best.partition("\nbudget_share")[0])
    project("conf/quant/auto.yaml", "defaults: [8da4w]\n")
    for name in recipe_spread.SHIPPED.split():
        text = (bundled_folder() / f"recipes/{name}.yaml").read_text().replace(": auto", ": 8da4w")
        project(f"recipes/{name}.yaml", text + "  group_size: 32\n" * (name == "smollm2"))
    lines = Path(__file__).with_name("released.jsonl").read_text().splitlines()
    assert len(lines) == 160
    for line, case in zip(lines, recipe_spread.cases(120), strict=True):
        assert unworded(recipe_spread.outcome(*case)) == unworded(json.loads(line)), case
