"""The schema's dataclasses as pydantic's rules, which check a recipe and give its JSON Schema.

They are stated to pydantic's core, which loads in a fraction of the time that its models take.
"""

import functools
import typing
from collections.abc import Callable
from typing import Any

from pydantic_core import SchemaValidator, core_schema
from pydantic_core.core_schema import CoreSchema

from edgemake.recipe.keys import Entry, alternatives, choices, entries, item_hint, sections
from edgemake.recipe.schema import Recipe
from edgemake.recipe.yaml_file import scalar

TAG = "\0"  # starts the step of an error's path that names a kind of section, not a key
_LARGEST = 2**63


def _after(convert: Callable[[Any], Any], rule: CoreSchema) -> CoreSchema:
    """`rule`, for what `convert` makes of the value."""
    return core_schema.no_info_before_validator_function(convert, rule)


def _unquoted(value: Any) -> Any:
    return scalar(value.strip()) if isinstance(value, str) else value


def _number(value: Any) -> Any:
    """Quotes make no difference, but true is not 1."""
    value = _unquoted(value)
    return None if isinstance(value, bool | str) else value


def _flag(value: Any) -> Any:
    value = _unquoted(value)
    return None if isinstance(value, float | str) else value


def _choice(options: list[Any]) -> CoreSchema:
    if isinstance(options[0], int):
        whole = _after(_number, core_schema.int_schema())
        return core_schema.chain_schema([whole, core_schema.literal_schema(options)])
    return _after(lambda value: str(value).strip(), core_schema.literal_schema(options))


def _section(section: type) -> CoreSchema:
    fields = {
        name: core_schema.typed_dict_field(
            _rule(entry.hint, entry), required=False, metadata={"entry": entry}
        )
        for name, entry in entries(section).items()
    }
    keys = core_schema.typed_dict_schema(fields, extra_behavior="forbid")
    return core_schema.no_info_after_validator_function(lambda values: section(**values), keys)


def _sections(options: list[type]) -> CoreSchema:
    """Several are told apart by `name`."""
    if len(options) == 1:
        return _section(options[0])
    rules = {each: _section(each) for each in options}
    by_name = {
        TAG + n: rules[each] for each in options for n in choices(entries(each)["name"].hint)
    }
    first = entries(options[0])["name"].default

    def tag(values: Any) -> str:
        return TAG + str(values.get("name", first) if isinstance(values, dict) else first).strip()

    return core_schema.tagged_union_schema(by_name, tag)


def _single(hint: Any, entry: Entry) -> CoreSchema:
    if choices(hint):
        return _choice(choices(hint))
    if item_hint(hint):
        items = core_schema.tuple_schema([_rule(item_hint(hint), entry)], variadic_item_index=0)
        return _after(lambda value: value if isinstance(value, list | None) else [value], items)
    if typing.get_origin(hint) is dict:
        return core_schema.dict_schema(values_schema=_rule(typing.get_args(hint)[1], entry))
    if hint in (int, float):
        least: Any = entry.minimum
        rule = core_schema.int_schema if hint is int else core_schema.float_schema
        return _after(_number, rule(ge=least, gt=-_LARGEST, lt=_LARGEST))
    if hint is bool:
        return _after(_flag, core_schema.bool_schema())
    if hint is str:
        return core_schema.str_schema(
            pattern=r"^[^\x00]*[^\s\x00][^\x00]*$" if entry.path else None
        )
    return core_schema.any_schema()


def _null(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("null", "none") else value


def _rule(hint: Any, entry: Entry) -> CoreSchema:
    kinds = alternatives(hint)
    options = sections(hint)
    rules = [_sections(options)] if options else []
    rules += [_single(each, entry) for each in kinds if each not in (*options, type(None))]
    rule = rules[0]
    if len(rules) > 1:
        rule = core_schema.union_schema([*rules], custom_error_type="string_type")
    if type(None) not in kinds:
        return rule
    is_text = str in kinds or "none" in choices(hint)
    rule = core_schema.nullable_schema(rule)
    return rule if is_text else _after(_null, rule)


def recipe_rule() -> CoreSchema:
    return _section(Recipe)


@functools.cache
def validator() -> SchemaValidator:
    return SchemaValidator(recipe_rule())
