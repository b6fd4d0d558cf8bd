"""Writes the generated parts of the manual from the code: python docs/tools/reference.py

Such a part lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`, and the function
of that name writes it.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import click

import edgemake.api
import edgemake.extend
from edgemake.cli.main import main
from edgemake.families.common.fields import FIELDS
from edgemake.graph.decompositions import DECOMPOSITIONS
from edgemake.graph.ops import OPERATIONS
from edgemake.recipe.keys import BACKENDS, RECIPE, Entry, plain
from edgemake.tasks import TASKS

DOCS = Path(__file__).parents[1]
_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)
_TYPES = {bool: "true or false", int: "integer", float: "number", str: "text"}
_MEANINGS = {
    "input": "An input of the part",
    "lookup": "A token id's row of a table",
    "linear": "The product with a matrix, plus a bias",
    "norm": "RMS norm, where `value` is the epsilon",
    "layer_norm": "LayerNorm, where `value` is the epsilon",
    "softmax": "Softmax over the last axis",
    "mean": "The mean of the last axis",
    "reshape": "The same values in another shape",
    "slice": "A range of one axis",
    "add subtract multiply": "Element by element. An axis of 1 in the second input is repeated.",
    "scale shift": "Times, or plus, the number `value`",
    "abs log square sigmoid tanh": "The function of that name, on each element",
    "as_float32": "The same values in float32",
    "relu silu softplus": "The activation of that name",
    "gelu": "GELU in its tanh form, which transformers calls `gelu_new`",
    "exact_gelu": "GELU in its exact form, which transformers calls `gelu`",
    "soft_cap": "`value * tanh(x / value)`",
    "bias": "Plus a stored vector",
    "gain": "Times a stored vector or number",
    "add_positions": "Plus the row of a table for the token's position",
    "position_bias": "Like `add_positions`, but the last row also serves all later positions",
    "rope": "Rotary position embedding, times `value`",
    "cache": "A KV cache, which keeps only the last `window` tokens if that is given",
    "shared_cache": "A KV cache that an earlier part fills",
    "attention": "Causal attention of queries to two caches, where `value` is the scale",
    "conv": "Each channel's own causal filter over the last tokens",
    "delta_rule": "The gated delta rule, on q, k, v, the log of the decay, and the rate",
    "padding": "An attention mask, as a bias that hides the padding",
    "full_attention": "Attention in both directions, with an optional table of biases by distance",
    "mean_of_tokens max_of_tokens first_token last_token": "Pooling, given the attention mask",
    "samples": "An input of sound",
    "log_mel": "The log-mel features of sound; of silence, if it swings by less than `value`",
    "rearrange": "All the rows as one array of `sizes`, transposed and cut into new rows",
    "neighbours": "Each row joined with the rows around it, for a convolution with a stride",
    "heads_as_rows": "A row for each head, as keys or values for `attend_to_all`",
    "attend_to_all": "Attention to a fixed set of rows, such as an encoder's output",
    "keep": "Ends a part that runs only at position 0. Later calls get the same output.",
    "rope_rows causal_mask padding_mask": "An input of the static form",
    "after_past": "In the static form, a call's keys or values after the cached ones",
    "concat": "Joins two values along their last axis",
    "matmul masked_softmax transpose": "The usual operation, only in the static form",
}


def _code(*words: object) -> str:
    return ", ".join(f"`{word}`" for word in words if word != "")


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = list(titles)
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def commands() -> Iterator[str]:
    top = click.Context(main, info_name="edgemake")
    for name in main.list_commands(top):
        command = main.get_command(top, name)
        context = click.Context(command, top, name)
        usage = " ".join(["edgemake", name, *command.collect_usage_pieces(context)])
        yield from (f"## {name}", f"```text\n{usage}\n```", inspect.cleandoc(command.help))
        own = (each for each in command.params if each.name not in ("as_json", "verbose"))
        if records := [*filter(None, (each.get_help_record(context) for each in own))]:
            rows = ([_code(flags.replace("|", ", ")), said] for flags, said in records)
            yield _table(["Option", "Meaning"], rows)


def _values(entry: Entry) -> str:
    kinds = [_code(*entry.choices), "list" * bool(entry.item), "mapping" * entry.is_open]
    kinds += ["path" if entry.path else _TYPES[each] for each in entry.types if each in _TYPES]
    least = f", from {entry.minimum}" if entry.minimum is not None else ""
    return ", or ".join(filter(None, kinds)) + least


def _key_lines(prefix: str, entries: dict[str, Entry]) -> Iterator[str]:
    """A list, since a table of sentences is too wide for a phone."""
    for name, entry in entries.items():
        shown = "" if entry.keys else json.dumps(plain(entry.default)).strip('"')
        facts = "; ".join(filter(None, [_values(entry), shown and f"default {_code(shown)}"]))
        said = re.sub(r"([*<])", r"\\\1", entry.doc)
        yield f"- **{_code(prefix + name)}**{f' ({facts})' * bool(facts)}: {said}"
        yield from _key_lines(f"{prefix}{name}.", entry.keys)
        if entry.item:
            yield from _key_lines(f"{prefix}{name}.N.", Entry(entry.item).keys)


def keys() -> Iterator[str]:
    yield "## Top level"
    yield "\n".join(_key_lines("", {n: e for n, e in RECIPE.keys.items() if not e.keys}))
    for name, section in RECIPE.keys.items():
        if section.keys:
            yield from (f"## {name}", section.doc)
        if name == "backend":
            for options in dict.fromkeys(BACKENDS.values()):
                own = dict(Entry(options).keys)
                yield f"### {' and '.join(own['name'].choices)}"
                yield "\n".join(_key_lines("backend.", own))
        elif section.keys:
            yield "\n".join(_key_lines(f"{name}.", section.keys))


def metrics() -> Iterator[str]:
    yield _table(
        ["Task", "Metrics"],
        ([_code(name), _code(*(each.name for each in TASKS[name].METRICS))] for name in TASKS),
    )
    every = {each.name: each for name in TASKS for each in TASKS[name].METRICS}
    rows = (
        [
            _code(name),
            "Higher" if metric.more_is_better else "Lower",
            "Yes" if metric.needs_examples else "No",
            _code(*(f"gates.{key}" for key in RECIPE.keys["gates"].keys if key[4:] == name)),
        ]
        for name, metric in every.items()
    )
    yield _table(["Metric", "Better is", "Needs your answers", "Its own gate"], rows)


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.name != "self"]
    parts = [str(each) for each in own]
    if named := [at for at, each in enumerate(own) if each.kind == each.KEYWORD_ONLY]:
        parts[named[0] : named[0]] = ["*"] * all(e.kind != e.VAR_POSITIONAL for e in own)
    returns = str(signature.replace(parameters=[])).removeprefix("()")
    text = f"{name}({', '.join(parts)}){returns}"
    if len(text) > 88:
        text = f"{name}(\n{''.join(f'    {each},' + chr(10) for each in parts)}){returns}"
    text = re.sub(r"\b(edgemake|pathlib|collections|typing)(\.[a-z_]+)*\.", "", text)
    return f"```python\n{text}\n```"


def api() -> Iterator[str]:
    values = {name: getattr(edgemake.api, name) for name in edgemake.api.__all__}
    yield "## Functions"
    for name, value in values.items():
        if inspect.isfunction(value):
            yield from (f"### {name}", _signature(name, value), inspect.getdoc(value) or "")
    session = values.pop("Session")
    yield from ("## Session", _signature("Session", session.__init__), inspect.getdoc(session))
    for name, method in inspect.getmembers(session, inspect.isfunction):
        if not name.startswith("_"):
            yield from (f"### Session.{name}", _signature(name, method), inspect.getdoc(method))
    yield "## Results and errors"
    for name, value in values.items():
        if inspect.isclass(value):
            yield from (f"### {name}", inspect.getdoc(value) or "")
            if dataclasses.is_dataclass(value) and (own := dataclasses.fields(value)):
                yield f"Its fields are {_code(*(each.name for each in own))}."


def fields() -> Iterator[str]:
    rows = ([_code(name), _code(*others)] for name, (_, others) in FIELDS.items())
    yield _table(["edgemake's name", "Also read as"], rows)


def operations() -> Iterator[str]:
    assert sorted(" ".join(_MEANINGS).split()) == sorted(OPERATIONS), "describe each operation"
    rows = []
    for names, meaning in _MEANINGS.items():
        for declared, alike in groupby(names.split(), OPERATIONS.get):
            facts = declared.shapes, declared.weights, declared.attributes
            rows.append([_code(*alike), meaning, *map(_code, facts)])
    yield _table(["Operation", "Computes", "Shapes", "Weights", "Attributes"], rows)
    yield f"These operations have a decomposition: {_code(*DECOMPOSITIONS)}."


def extend() -> Iterator[str]:
    yield f"`edgemake.extend` has these names: {_code(*edgemake.extend.__all__)}."


def generated(text: str) -> str:
    def part(match: re.Match[str]) -> str:
        return "\n\n".join([match[1].strip(), *filter(None, globals()[match[2]]()), match[3]])

    return _PART.sub(part, text)


if __name__ == "__main__":
    for page in DOCS.glob("*/*.md"):
        page.write_text(generated(page.read_text()))
