"""What a checkpoint's files and the recipe state about the model, under one set of names."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.families import ENCODERS, FAMILIES, MEDIA
from edgemake.families.common import fields
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, SLIDING, Family
from edgemake.families.common.media import Media
from edgemake.families.common.stated import Stated, Statement
from edgemake.formats.discover import PREPROCESSORS, Files, bare, role_files
from edgemake.formats.faults import collect, some
from edgemake.formats.fields import TEXT, TEXTS, Kind, as_flag, as_number
from edgemake.formats.json_file import read_json

_GENERATION = "generation_config.json"
# What a multimodal config says of its text model outside text_config.
_OUTSIDE = ("bos_token_id", "eos_token_id", "tie_word_embeddings", "auto_map")
_SIZES = ("dim", "n_heads")  # a config that has one in transformers' words is transformers'
_NOT_BUILT = {
    "mixtures of experts": r".*(experts|moe).*",
    "Mamba layers": r".*(mamba|ssm|state_size|linear_attention).*",
}


def supported() -> str:
    return f"use a model of one of these families: {', '.join([*FAMILIES, *ENCODERS, *MEDIA])}"


def _config_names(files: Files) -> list[str]:
    given = [name for name in role_files(files, "params") if bare(name) != _GENERATION]
    return given or [name for name in ("config.json", "params.json") if name in files]


def stated_kind(
    files: Files, params: Mapping[str, Any]
) -> tuple[Statement | None, Statement | None, Mapping[str, Any]]:
    """The model_type, the first of the architectures, and the config that has them."""
    if (kind := params.get("model_type")) is not None:
        return Statement(TEXT.read(kind) or str(kind), "model_type", None), None, {}
    with collect([]):  # `read_config` reports the faults
        for name in _config_names(files):
            config = read_json(name, files[name])
            kind, classes = TEXT.read(config.get("model_type")), config.get("architectures")
            first = classes[0] if isinstance(classes, list) and classes else classes
            if kind or TEXT.read(first):
                said = partial(Statement, file=name, path=files[name])
                named = said(first, "architectures") if TEXT.read(first) else None
                return said(kind, "model_type") if kind else None, named, config
    return None, None, {}


def find_family(files: Files, params: Mapping[str, Any]) -> type[Family] | None:
    """None if a model or a head is named that no family builds; `Decoder` if none is named."""
    said, classes, config = stated_kind(files, params)
    kind, families = said.value if said else None, {**FAMILIES, **ENCODERS, **MEDIA}
    family = next((f for f in MEDIA.values() if kind in f.TYPES), None) or families.get(kind or "")
    inner = next((name for name, each in FAMILIES.items() if kind in each.WRAPPERS), None)
    if inner and not family and isinstance(text := config.get("text_config"), Mapping):
        return FAMILIES.get(TEXT.read(text.get("model_type")) or inner)
    if not classes or (kind and not family):
        return family if kind else Decoder
    # FSDP puts its name before the class's. A bare model is one saved without its head.
    fitting = [
        each
        for each in families.values()
        if re.fullmatch(f"(fsdp)?({each.CLASSES})({each.HEADS})", classes.value.strip(), re.I)
        if not family or each.HEADS == family.HEADS
    ]
    return (family or fitting[0]) if fitting else None


def read_media_configs(
    files: Files, params: Mapping[str, Any], family: type[Media], problems: list[Problem]
) -> Stated:
    """The fields of all the configs as they are written, and over them the recipe's."""
    stated: Stated = {}
    for kind in (("config.json",), (_GENERATION,), PREPROCESSORS):
        given = [f"params/{name}" for name in kind if f"params/{name}" in files]
        for name in given or [name for name in kind if name in files]:
            found = read_json(name, files[name])
            for key in ("feature_extractor", "image_processor"):  # of processor_config.json
                found |= inner if isinstance(inner := found.pop(key, None), dict) else {}
            for key, value in list(found.items()):
                inner = value if isinstance(value, dict) else {}
                found |= {f"{key}.{each}": inner[each] for each in inner}
            named = ((key, value) for key, value in found.items() if value is not None)
            stated |= {key: Statement(value, key, name, files[name]) for key, value in named}
    if not files.keys() & {*PREPROCESSORS}:
        message = f"there is no {PREPROCESSORS[0]}, so {family.NAME}'s usual settings are taken"
        fix = "save the model's processor beside it, with save_pretrained"
        problems.append(Problem(message, fix, key="source.uri", severity="warning"))
    own = {key: Statement(value, key, None) for key, value in params.items()}
    fix = f"remove it; {family.NAME} takes {', '.join(family.PARAMS)}"
    if unknown := [each for key, each in own.items() if key not in (*family.PARAMS, "model_type")]:
        raise InputError(*(s.problem(", but edgemake has no such parameter", fix) for s in unknown))
    return stated | own


def read_config(files: Files, prefer: str, family: type[Family], problems: list[Problem]) -> Stated:
    """The statements of `source.params`, or else of the config beside the weights."""
    stated: Stated = {}
    if names := _config_names(files):
        name, *others = sorted(names, key=lambda name: bare(name) != prefer)
        config = read_json(name, files[name])
        wraps = family is not Decoder and config.get("model_type") != family.NAME
        if wraps and isinstance(text := config.get("text_config"), Mapping):
            outside = {key: config[key] for key in _OUTSIDE if config.get(key) is not None}
            config = {**text, **outside, "model_type": family.NAME}
        stated = read_statements(config, name, files[name], family, problems)
        if others:
            message = f"parameters come from {name}; {some(others)} is not read"
            problems.append(Problem(message, severity="note"))
    for name in (_GENERATION, f"params/{_GENERATION}"):
        stated |= generation_ids(files, name, problems) if name in files else {}
    return stated


def generation_ids(files: Files, name: str, problems: list[Problem]) -> Stated:
    document = read_json(name, files[name])
    keys = (key for key in ("bos_token_id", "eos_token_id") if key in document)
    found = read_statements(
        {key: document[key] for key in keys}, name, files[name], Decoder, problems
    )
    return {key: item for key, item in found.items() if item.value is not None}


def spellings_of(family: type[Family]) -> dict[str, tuple[str, Kind]]:
    """Each spelling's field and kind."""
    shared = {key: name for key, name in fields.SPELLINGS.items() if name in family.FIELDS}
    shared |= family.SPELLINGS
    if family.LOCAL_ROPE:
        in_rope = {key: name for key, name in shared.items() if key.startswith("rope.")}
        shared |= {fields.LOCAL + key: fields.LOCAL + name for key, name in in_rope.items()}
        shared |= {fields.LOCAL + name: fields.LOCAL + name for name in in_rope.values()}
    found = {k: (n, fields.FIELDS[n.removeprefix(fields.LOCAL)][0]) for k, n in shared.items()}
    for own in dataclasses.fields(family):
        for key in (own.name, *own.metadata["spellings"]) if own.metadata else ():
            found[key] = own.name, own.metadata["kind"]
    return found


def read_statements(
    document: Mapping[str, Any],
    file: str | None,
    path: Path | None,
    family: type[Family],
    problems: list[Problem],
) -> Stated:
    """A null is kept as a statement of None: it takes back what an earlier source stated."""
    stated: Stated = {}
    unknown, known, neutral = [], spellings_of(family), fields.NEUTRAL | dict(family.NEUTRAL)
    named = family is not Decoder and (document.get("model_type") or document.get("architectures"))
    items, defaults = list(_flatten(document, file, path)), family.DEFAULTS
    if (
        file
        and named
        and any(known[key][0] in _SIZES for key in document if key in _read_keys(family))
    ):
        items, defaults = (
            _as_transformers(document, items, family, problems),
            {**fields.DEFAULTS, **defaults},
        )
    for key, raw in items:
        if key in ("architectures", "model_type") or (file and re.fullmatch(family.HARMLESS, key)):
            continue
        if key in known:
            _take(*known[key], raw, stated, problems)
        elif key in neutral:
            if not _is_neutral(raw.value, neutral[key]):
                problems.append(_unimplemented(raw, key))
        elif key == "auto_map" and named:
            if family.AUTO_MAP:
                message = f"{file} names custom code in auto_map, which is never run"
                detail = f"The model can only be built as transformers' own {family.NAME}."
                fix = "remove auto_map if that code computes the same"
                problems.append(Problem(message, fix, detail, severity=family.AUTO_MAP))
        elif key in fields.ROPE_OBJECTS:
            problems.append(raw.problem(", but it must be an object or null", "correct it"))
        elif not (file and fields.HARMLESS.fullmatch(key)):
            unknown.append(raw)
    for raw in unknown:
        in_rope = raw.spelling.startswith(tuple(f"{name}." for name in fields.ROPE_OBJECTS))
        if raw.value is not None or file is None:
            strict = file is None or in_rope
            problems.append(_unknown(raw, family, strict=strict, known=bool(named)))
    types = stated.get("layer_types")
    if types and (others := sorted(set(types.value or ()) - set(family.LAYER_TYPES))):
        problems.append(_unimplemented(replace(types, value=others), others[0]))
        del stated["layer_types"]
    if not named:
        return stated
    has_rope = document.get("rope_scaling") or document.get("rope_parameters") is not None
    usual = {k: v for k, v in defaults.items() if not (has_rope and k in fields.ROPE_OBJECTS)}
    if file:
        stated = (
            read_statements(usual, f"{family.NAME}'s default config", None, family, []) | stated
        )
    if classes := TEXTS.read(document.get("architectures") or ()):
        stated["architectures"] = Statement(classes, "architectures", file, path)
    return stated | {"model_type": Statement(family.NAME, "model_type", file, path)}


def _read_keys(family: type[Family]) -> set[str]:
    """The known fields, outside the RoPE objects, that transformers reads for this family."""
    keys = {"model_type", *fields.TRANSFORMERS, *family.DEFAULTS, *family.SPELLINGS}
    keys |= set() if "norm_eps" in family.SPELLINGS.values() else {"rms_norm_eps"}
    for own in dataclasses.fields(family):
        keys |= set(own.metadata["spellings"] or [own.name]) if own.metadata else set()
    return keys & spellings_of(family).keys()


def _as_transformers(
    config: Mapping[str, Any],
    items: list[tuple[str, Statement]],
    family: type[Family],
    problems: list[Problem],
) -> list[tuple[str, Statement]]:
    """Without what transformers ignores, since the model was trained without that too."""
    known, read, defaults = spellings_of(family), _read_keys(family), family.DEFAULTS
    scaling, parameters = (config.get(key) for key in fields.ROPE_OBJECTS)
    merges = "rope_scaling" in defaults  # into the full layers' rope_parameters
    original = "original_max_position_embeddings"  # the one field that wins from outside the object
    if parameters is None and not scaling:  # the default object hides what it states itself
        usual = _flatten({"rope_parameters": defaults.get("rope_parameters")}, family.NAME, None)
        read -= {known[key][0] for key, _ in usual if key in known} - {original}

    def is_read(key: str, said: Statement) -> bool:
        outer, *inner = said.spelling.split(".") if key != said.spelling else [key]
        if not inner:
            return key in read or key not in known
        if inner == [original] and original in defaults and original not in config:
            return bool(said.value == defaults[original])
        if outer == "rope_parameters":
            return len(inner) > 1 if merges else not scaling
        return not (merges and parameters is None and inner == ["type"])

    ordered = sorted(items, key=lambda item: item[1].spelling.startswith("rope_scaling."))
    kept = {key: said for key, said in ordered if is_read(key, said)}
    for scope in ("", fields.LOCAL):
        if f"{scope}rope.rope_type" in kept:
            kept.pop(f"{scope}rope.type", None)
    used = {known[key][0]: said.value for key, said in kept.items() if key in known}
    for key, said in items:
        name = known[key][0] if key in known and not re.fullmatch(family.HARMLESS, key) else None
        if name and kept.get(key) is not said and said.value not in (None, used.get(name)):
            rest = f", which transformers does not apply to this {family.NAME} model"
            fix = f"set params.{name} if the model was trained with it"
            problems.append(said.problem(f"{rest}, so it is not used", fix, "note"))
    return list(kept.items())


def _flatten(
    document: Mapping[str, Any], file: str | None, path: Path | None
) -> Iterator[tuple[str, Statement]]:
    for key, value in document.items():
        if key not in fields.ROPE_OBJECTS or not isinstance(value, Mapping | None):
            yield key, Statement(value, key, file, path)
        elif value is None and file is None:
            yield "rope.rope_type", Statement("default", key, file)
        else:
            for inner, item in (value or {}).items():
                if inner not in (FULL, SLIDING) or not isinstance(item, Mapping):
                    yield f"rope.{inner}", Statement(item, f"{key}.{inner}", file, path)
                    continue
                scope = fields.LOCAL if inner == SLIDING else ""
                for name, each in item.items():
                    yield (
                        f"{scope}rope.{name}",
                        Statement(each, f"{key}.{inner}.{name}", file, path),
                    )


def _take(name: str, kind: Kind, raw: Statement, stated: Stated, problems: list[Problem]) -> None:
    # Meta's files say -1 for "ask the tokenizer".
    unset = name in ("vocab_size", "bos_id", "eos_ids") and as_number(raw.value) == -1
    if raw.value is None or unset:
        stated.setdefault(name, replace(raw, value=None))
    elif (value := kind.read(raw.value)) is None:
        problems.append(raw.problem(f", but it must be {kind.wanted}", "correct it"))
    elif name not in stated or stated[name].value in (None, value):
        stated[name] = replace(raw, value=value)
    elif name in ("max_seq_len", "rope_type"):  # old configs keep stale copies of these
        if raw.spelling.endswith(("max_position_embeddings", "rope_type")):
            stated[name] = replace(raw, value=value)
    else:
        problems.append(raw.problem(f", but {stated[name]}", "keep the right one of the two"))


def _is_neutral(value: Any, neutral: tuple[Any, ...]) -> bool:
    readings = (value, as_flag(value), as_number(value), TEXT.read(value))
    return value in (None, [], {}) or any(reading in neutral for reading in readings)


def not_built(*words: str) -> str | None:
    kinds = [
        kind
        for kind, pattern in _NOT_BUILT.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    return f"edgemake does not build {' or '.join(kinds)}." if kinds else None


def _unimplemented(raw: Statement, word: str) -> Problem:
    problem = raw.problem(", which edgemake does not implement", supported())
    return replace(problem, detail=not_built(word))


def _unknown(raw: Statement, family: type[Family], *, strict: bool, known: bool) -> Problem:
    from difflib import get_close_matches

    names = [name for name in spellings_of(family) if "." not in name]
    close = get_close_matches(raw.spelling.strip().lower()[:100], names, 1, 0.85)
    fix = f"did you mean {close[0]}?" if close else None
    if strict or (close and not known):
        return raw.problem(", but edgemake has no such parameter", fix or "remove it")
    if known and not close:
        return raw.problem(", which is not a field of this family, and is not used", None, "note")
    rest = ", which edgemake does not know and does not use"
    return raw.problem(
        rest, fix or "check that it does not change what the model computes", "warning"
    )
