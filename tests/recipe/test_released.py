import json
from pathlib import Path

import recipe_spread


def test_recipes_give_the_values_and_error_lines_that_the_first_release_gave(project):
    lines = Path(__file__).with_name("released.jsonl").read_text().splitlines()
    assert len(lines) == 160
    for line, case in zip(lines, recipe_spread.cases(120), strict=True):
        found = json.dumps(recipe_spread.outcome(*case), sort_keys=True)
        assert found == json.dumps(json.loads(line), sort_keys=True), case
