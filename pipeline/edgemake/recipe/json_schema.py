"""The JSON Schema of a recipe file, for editors. Run this module to print it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from edgemake.recipe.keys import plain
from edgemake.recipe.project import bundled_folder, list_yaml
from edgemake.recipe.rules import recipe_rule

_REFERENCE = {"$ref": "#/definitions/reference"}


def _forms(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [*schema.get("anyOf", [schema]), _REFERENCE]


class _Generator(GenerateJsonSchema):
    """Adds what a file may hold before it is composed: references, dotted keys, empty sections."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def update_with_validations(self, json_schema: Any, core_schema: Any, mapping: Any) -> None:
        if "ge" in mapping and "ge" in core_schema:
            json_schema["minimum"] = core_schema["ge"]

    def chain_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["steps"][-1])

    def tagged_union_schema(self, schema: Any) -> Any:
        return self.get_union_of_schemas([*map(self.generate_inner, schema["choices"].values())])

    def tuple_schema(self, schema: Any) -> Any:
        items = self.generate_inner(schema["items_schema"][0])
        return {"type": "array", "items": {"anyOf": _forms(items)}}

    def dict_schema(self, schema: Any) -> Any:
        return super().dict_schema(schema) | {"type": ["object", "null"]}

    def typed_dict_field_schema(self, schema: Any) -> Any:
        entry = schema["metadata"]["entry"]
        default = {} if entry.holds_keys else {"default": plain(entry.default)}
        forms = _forms(self.generate_inner(schema["schema"]))
        return {"description": entry.doc, **default, "anyOf": forms}

    def typed_dict_schema(self, schema: Any) -> Any:
        found = super().typed_dict_schema(schema) | {"type": ["object", "null"]}
        fields = schema["fields"].items()
        inner = "|".join(name for name, each in fields if each["metadata"]["entry"].holds_keys)
        return found | ({"patternProperties": {rf"^({inner})\.": {}}} if inner else {})


def json_schema() -> dict[str, Any]:
    schema = _Generator().generate_inner(recipe_rule())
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
