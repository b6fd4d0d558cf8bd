"""The JSON Schema of a recipe file, for editors. Run this module to print it."""

import json
from typing import Any

from pydantic import TypeAdapter

from edgemake.recipe.keys import RECIPE, Entry, plain
from edgemake.recipe.project import bundled_folder, list_yaml
from edgemake.recipe.schema import Recipe


def _forms(schema: dict[str, Any], entry: Entry, sections: dict[str, Any]) -> list[Any]:
    """Adds what a file may hold before it is composed: references, dotted keys, empty sections."""
    forms = []
    for each in schema.get("anyOf", [schema]):
        each = sections[each["$ref"].rpartition("/")[2]] if "$ref" in each else each
        form = {n: v for n, v in each.items() if n not in ("title", "description", "default")}
        if "items" in form:
            form["items"] = {"anyOf": _forms(form["items"], entry.child("0") or entry, sections)}
        if form.get("type") in ("integer", "number") and entry.minimum is not None:
            form["minimum"] = entry.minimum
        if form.get("type") == "object":
            form["type"] = ["object", "null"]
        if "properties" in form:
            keys = Entry(next(t for t in entry.types if t.__name__ == each["title"])).keys
            form["additionalProperties"] = False
            form["properties"] = {
                name: {"description": key.doc}
                | ({} if key.holds_keys else {"default": plain(key.default)})
                | {"anyOf": _forms(each["properties"][name], key, sections)}
                for name, key in keys.items()
            }
            if inner := "|".join(name for name, key in keys.items() if key.holds_keys):
                form["patternProperties"] = {rf"^({inner})\.": {}}
        forms.append(form)
    return [*forms, {"$ref": "#/definitions/reference"}]


def json_schema() -> dict[str, Any]:
    plain_schema = TypeAdapter(Recipe).json_schema()
    schema = _forms(plain_schema, RECIPE, plain_schema.pop("$defs"))[0]
    for name, key in schema["properties"].items():
        if options := list(list_yaml(bundled_folder() / "conf" / name)):
            text = f"A file of conf/{name}."
            key["anyOf"].append({"type": "string", "description": text, "examples": options})
    schema["properties"]["defaults"] = {
        "description": "Recipes to extend, then groups such as `override /quant: 8da4w`.",
        "type": "array",
        "items": {"type": ["string", "object"], "minProperties": 1, "maxProperties": 1},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "edgemake recipe",
        **schema,
        "definitions": {"reference": {"type": "string", "pattern": r"\$\{.+\}"}},
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
