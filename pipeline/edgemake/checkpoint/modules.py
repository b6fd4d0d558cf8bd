"""What sentence-transformers' files, and a recipe over them, say comes after the network."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from edgemake.checkpoint.contents import read_contents
from edgemake.errors import InputError, Problem, refuse
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.family import Family
from edgemake.families.common.pooled import POOLINGS, Dense, Pooled, PooledDecoder
from edgemake.families.common.stated import ONE_MODEL, Stated, Statement, read_value, require
from edgemake.formats.discover import DENSE_FILES, POOLING, SENTENCE_FILES, Files
from edgemake.formats.faults import damaged
from edgemake.formats.fields import COUNT, FLAG, TEXTS, Kind, one_of
from edgemake.formats.json_file import parse_object, read_bytes, read_json

# Of a recipe's `params`. All but the first two are config_sentence_transformers.json's.
PARAMS = (
    *("pooling", "normalize", "truncate_dim", "similarity_fn_name", "activation_fn"),
    *("prompts", "default_prompt_name"),
)
_MODULES, _MODEL, *_OF_TEXT = SENTENCE_FILES
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_STATE_IT = f"set params.pooling to one of {', '.join(POOLINGS)}"
_POOLING = one_of({name: name for name in POOLINGS})
_SIMILARITY = one_of({name: name for name in ("cosine", "dot", "euclidean", "manhattan")})
_SCORE = one_of({"identity": "logit", "sigmoid": "sigmoid"})
_ACTIVATION = one_of(
    {"gelu": "exact_gelu"} | {n: n for n in ("identity", "tanh", "relu", "sigmoid", "silu")}
)
_PROMPTS = Kind(
    "texts by name",
    lambda value: (
        value
        if isinstance(value, dict)
        and all(type(text) in (str, type(None)) for text in value.values())
        else None
    ),
)
# Settings of the Transformer module that change its config, its tokenizer or a text's form.
_CHANGING = (
    r"(config|tokenizer|processor|processing)_(kw)?args|query_(length|expansion)|document_length"
)


@dataclass(frozen=True)
class Reading:
    """How a text is prepared. `prompts` go before it, by its role; "" is for no role."""

    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Modules:
    """`pooling` is None where nothing states it. `model` has the fields that PARAMS name."""

    pooling: str | None
    dense: tuple[Dense, ...]
    normalize: bool
    longest: int | None
    reading: Reading
    model: Stated

    def of_classifier(self, files: Files) -> "Modules":
        """An embedder's own modules had no part in training a classifier on it."""
        params = {key: said.value for key, said in self.model.items() if not said.file}
        others = files.keys() - {*SENTENCE_FILES, POOLING}
        return read_modules({name: files[name] for name in others}, params)

    @property
    def score(self) -> str:
        return str(read_value(self.model, "activation_fn", _SCORE, "logit"))

    @property
    def similarity(self) -> str:
        return str(read_value(self.model, "similarity_fn_name", _SIMILARITY, "cosine"))

    @property
    def truncate_dim(self) -> int | None:
        kept: int | None = read_value(self.model, "truncate_dim", COUNT, None)
        return kept

    def pooled_by(self, problems: list[Problem]) -> str:
        if not self.pooling:
            message = "no modules.json states the pooling, so it is taken to be the mean"
            fix = "set params.pooling and params.normalize to confirm or change it"
            problems.append(Problem(message, fix, key="source.uri", severity="warning"))
        return self.pooling or "mean"

    def applied(self, spec: Family, problems: list[Problem]) -> Family:
        """A stated pooling takes the place of a classifier's head, as in sentence-transformers."""
        if isinstance(spec, Encoder) and spec.head and not self.pooling:
            if self.normalize or "truncate_dim" in self.model:
                message = "this model gives scores, which are neither normalised nor truncated"
                raise refuse(message, f"remove that setting, or {_STATE_IT} for its embeddings")
            return replace(spec, score=spec.score and self.score)
        if isinstance(spec, Decoder):
            spec = PooledDecoder(
                dim=spec.dim, n_layers=spec.n_layers, vocab_size=spec.vocab_size, decoder=spec
            )
        if isinstance(spec, Encoder):
            if spec.head:
                message = "a pooling is stated, so this model embeds, without its classifier's head"
                problems.append(Problem(message, key="source.uri", severity="note"))
            spec = replace(spec, head=None, score=None, labels=(), problem_type=None)
        assert isinstance(spec, Pooled)
        width = spec.dim
        for each in self.dense:
            if each.columns != width:
                raise refuse(f"{each.file} takes {each.columns} values, not {width}", ONE_MODEL)
            width = each.rows
        kept = min(width, self.truncate_dim or width)
        return replace(
            spec,
            pooling=self.pooled_by(problems),
            dense=self.dense,
            normalize=self.normalize,
            truncate_dim=kept if kept < width else None,
            width=kept,
            similarity=self.similarity,
        )


def _stated(files: Files, name: str) -> Stated:
    fields = read_json(name, files[name]).items() if name in files else ()
    return {k: Statement(value, k, name, files[name]) for k, value in fields if value is not None}


def _place(files: Files) -> str:
    """The modules that were saved with an adapter are those that it was trained with."""
    return "adapter/" if f"adapter/{_MODULES}" in files else ""


def _listed(files: Files) -> list[tuple[str, str]]:
    """The class and the folder of each module. The classes are never imported."""
    if (name := _place(files) + _MODULES) not in files:
        return []
    text = read_bytes(name, files[name]).decode("utf-8-sig", errors="replace")
    listed = parse_object(name, f'{{"modules": {text}}}')["modules"]
    try:
        own = r"^sentence_transformers\..*\."
        found = [(re.sub(own, "", each["type"]), str(each.get("path"))) for each in listed]
    except (TypeError, KeyError, AttributeError):
        raise damaged(name, "it is not a list of modules, each with a type") from None
    return [(kind, folder) for kind, folder in found if kind != "Dropout"]


def pools(files: Files, params: Mapping[str, Any]) -> bool:
    listed = [kind for kind, _ in _listed(files)]
    return bool(params.get("pooling")) or ("Pooling" in listed if listed else POOLING in files)


def _stated_pooling(config: Stated) -> str:
    on = (key.removeprefix("pooling_mode_") for key, said in config.items() if said.value is True)
    old = [_OLD_MODES.get(mode, mode) for mode in on if f"pooling_mode_{mode}" in config]
    modes: tuple[str, ...] = read_value(config, "pooling_mode", TEXTS, old)
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise refuse(
            f"1_Pooling/config.json pools by {' and '.join(modes) or 'nothing'}, "
            "which edgemake does not implement",
            f"use a model that pools by one of {', '.join(POOLINGS)}",
        )
    return modes[0]


def _dense(files: Files, folder: str) -> Dense:
    config, *weights = (f"{_place(files)}{folder}/{name}" for name in DENSE_FILES)
    if config not in files or not (name := next((n for n in weights if n in files), None)):
        message = f"{_MODULES} lists Dense, but {folder} lacks its config.json or its weights"
        raise refuse(message, "name the model's whole folder in source.uri")
    stated, row = _stated(files, config), "sentence_embedding"
    require(stated, use_residual=False, module_input_name=row, module_output_name=row)
    rows, columns = (read_value(stated, f"{side}_features", COUNT, 0) for side in ("out", "in"))
    bias = read_value(stated, "bias", FLAG, True)
    shapes = {key: each.shape for key, each in read_contents(name, files[name]).tensors.items()}
    if shapes != {"linear.weight": (rows, columns), **({"linear.bias": (rows,)} if bias else {})}:
        raise refuse(f"{name} does not hold the matrix that {config} describes", ONE_MODEL)
    activation = read_value(stated, "activation_function", _ACTIVATION, "tanh")
    return Dense(name, rows, columns, bias, None if activation == "identity" else activation)


def _model_settings(files: Files, params: Mapping[str, Any]) -> Stated:
    """A reranker's function has lain in three places. Without one, the library takes a sigmoid."""
    config, place = _stated(files, "config.json"), _place(files)
    usual = Statement("sigmoid", "activation_fn", place + _MODULES) if _listed(files) else None
    function = config.get("sbert_ce_default_activation_function", usual)
    if (newer := config.get("sentence_transformers")) and isinstance(newer.value, dict):
        named = newer.value.get("activation_fn")
        function = replace(newer, value=named, spelling="activation_fn") if named else function
    stated = ({"activation_fn": function} if function else {}) | _stated(files, place + _MODEL)
    prompts = {
        name: text for name, text in read_value(stated, "prompts", _PROMPTS, {}).items() if text
    }
    for key in params.keys() & PARAMS:
        stated[key] = Statement(params[key], key, None)
    if params.get("prompts") is not None:
        merged = prompts | read_value(stated, "prompts", _PROMPTS, {})
        stated["prompts"] = replace(stated["prompts"], value=merged)
    return {key: said for key, said in stated.items() if said.value is not None}


def _prompts(model: Stated) -> dict[str, str]:
    prompts = {str(k): text or "" for k, text in read_value(model, "prompts", _PROMPTS, {}).items()}
    if default := model.get("default_prompt_name"):
        if str(default.value) not in prompts:
            fix = (
                "name one of the prompts in params.default_prompt_name, or add it to params.prompts"
            )
            raise InputError(default.problem(", which is not one of the prompts", fix))
        prompts[""] = prompts[str(default.value)]
    return prompts if any(prompts.values()) else {}


def read_modules(files: Files, params: Mapping[str, Any]) -> Modules:
    listed, place = _listed(files), _place(files)
    kinds = " ".join(kind for kind, _ in listed)
    if not re.fullmatch(r"(Transformer( Pooling( Dense)*( Normalize)?)?)?", kinds):
        raise refuse(
            f"{_MODULES} lists {kinds.replace(' ', ', ')}, which edgemake does not implement",
            "use a model whose modules are Transformer, Pooling, and perhaps Dense and Normalize",
        )
    model, config = _model_settings(files, params), _stated(files, place + POOLING)
    if (pooling := read_value(model, "pooling", _POOLING, None)) is None and pools(files, params):
        if place + POOLING not in files:
            message = f"{_MODULES} lists Pooling, but there is no 1_Pooling/config.json"
            raise refuse(message, f"name the model's whole folder in source.uri, or {_STATE_IT}")
        pooling = _stated_pooling(config)
    text = next(filter(None, (_stated(files, place + name) for name in _OF_TEXT)), {})
    for key, said in text.items():
        is_chat = key == "modality_config" and "'message'" in str(said.value)
        if is_chat or (said.value and re.fullmatch(_CHANGING, key)):
            fix = "move that into the model's or the tokenizer's own files, or use another model"
            raise InputError(said.problem(", which edgemake does not implement", fix))
    if (prompts := _prompts(model)) and not read_value(config, "include_prompt", FLAG, True):
        raise refuse(
            "1_Pooling/config.json leaves the prompt out of pooling, which the file cannot do",
            "use a model whose include_prompt is true",
        )
    limits = [text.get("max_seq_length")]
    limits += [
        _stated(files, f"{role}tokenizer_config.json").get("model_max_length")
        for role in ("tokenizer/", "adapter/", "")
    ]
    return Modules(
        pooling,
        tuple(_dense(files, folder) for kind, folder in listed if kind == "Dense"),
        read_value(model, "normalize", FLAG, "Normalize" in kinds),
        next(filter(None, (COUNT.read(said.value) for said in limits if said)), None),
        Reading(read_value(text, "do_lower_case", FLAG, False), prompts),
        model,
    )
