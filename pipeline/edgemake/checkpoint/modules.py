"""What sentence-transformers' files say follows the network: pooling, normalising and prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.family import Family
from edgemake.families.common.pooled import POOLINGS, Pooled, PooledDecoder
from edgemake.formats.discover import POOLING, SENTENCE_FILES, Files
from edgemake.formats.faults import damaged, refuse
from edgemake.formats.fields import COUNT, TEXTS, as_flag
from edgemake.formats.json_file import parse_object, read_bytes, read_json

PARAMS = ("pooling", "normalize")  # of a recipe's `params`
_MODULES, _TEXT, _MODEL = SENTENCE_FILES
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_SCORES = {"identity": "logit", "sigmoid": "sigmoid"}
_STATE_IT = f"set params.pooling to one of {', '.join(POOLINGS)}"


@dataclass(frozen=True)
class Reading:
    """How a text is prepared. `prompts` go before it, by its role; "" is for no role."""

    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Modules:
    """`pooling` is None where nothing states it."""

    pooling: str | None
    normalize: bool
    longest: int | None
    reading: Reading
    score: str

    def applied(self, spec: Family, problems: list[Problem]) -> Family:
        if isinstance(spec, Encoder) and spec.score:
            if self.pooling or self.normalize:
                message = "this model is a reranker, whose score is neither pooled nor normalised"
                raise refuse(message, "remove params.pooling and params.normalize, or modules.json")
            return replace(spec, score=self.score)
        if not self.pooling:
            message = "no modules.json states the pooling, so it is taken to be the mean"
            fix = "set params.pooling and params.normalize to confirm or change it"
            problems.append(Problem(message, fix, key="source.uri", severity="warning"))
        if isinstance(spec, Decoder):
            spec = PooledDecoder(
                dim=spec.dim, n_layers=spec.n_layers, vocab_size=spec.vocab_size, decoder=spec
            )
        assert isinstance(spec, Pooled)
        return replace(spec, pooling=self.pooling or "mean", normalize=self.normalize)


def _document(files: Files, name: str) -> dict[str, Any]:
    return read_json(name, files[name]) if name in files else {}


def module_kinds(files: Files) -> list[str]:
    """The class names in modules.json. They are never imported."""
    if _MODULES not in files:
        return []
    text = read_bytes(_MODULES, files[_MODULES]).decode("utf-8-sig", errors="replace")
    listed = parse_object(_MODULES, f'{{"modules": {text}}}')["modules"]
    try:
        own = "sentence_transformers."
        types = [each["type"] for each in listed]
        return [name.rpartition(".")[2] if name.startswith(own) else name for name in types]
    except (TypeError, KeyError, AttributeError):
        raise damaged(_MODULES, "it is not a list of modules, each with a type") from None


def pools(files: Files, params: Mapping[str, Any]) -> bool:
    return bool(params.get("pooling")) or "Pooling" in module_kinds(files)


def _score(config: Mapping[str, Any]) -> str:
    """A reranker gives transformers' logit, unless its config names a function of that."""
    newer = config.get("sentence_transformers")
    named = isinstance(newer, dict) and newer.get("activation_fn")
    named = str(named or config.get("sbert_ce_default_activation_function") or "Identity")
    if (function := _SCORES.get(named.rpartition(".")[2].lower())) is None:
        message = f"the reranker's activation_fn is {named}, which edgemake does not implement"
        raise refuse(message, f"use a model with one of {', '.join(_SCORES)}")
    return function


def _stated_pooling(config: Mapping[str, Any]) -> str:
    on = (key.removeprefix("pooling_mode_") for key, value in config.items() if value is True)
    old = [_OLD_MODES.get(mode, mode) for mode in on if f"pooling_mode_{mode}" in config]
    modes: list[str] = list(TEXTS.read(config.get("pooling_mode") or old) or ())
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise refuse(
            f"1_Pooling/config.json pools by {' and '.join(modes) or 'nothing'}, "
            "which edgemake does not implement",
            f"use a model that pools by one of {', '.join(POOLINGS)}",
        )
    return modes[0]


def _prompts(config: Mapping[str, Any]) -> dict[str, str]:
    stated, default = config.get("prompts") or {}, config.get("default_prompt_name")
    if not isinstance(stated, dict) or not all(isinstance(t, str) for t in stated.values()):
        raise damaged(_MODEL, "its prompts are not texts by name")
    if default is not None and not (isinstance(default, str) and default in stated):
        raise damaged(_MODEL, "its default_prompt_name is not one of its prompts")
    return stated | ({"": stated[default]} if default else {}) if any(stated.values()) else {}


def read_modules(files: Files, params: Mapping[str, Any]) -> Modules:
    """A recipe's `params.pooling` and `params.normalize` overrule the files."""
    kinds, config = module_kinds(files), _document(files, POOLING)
    if kinds != ["Transformer", "Pooling", "Normalize"][: len(kinds)]:
        raise refuse(
            f"{_MODULES} lists {', '.join(kinds)}, which edgemake does not implement",
            "use a model whose modules are Transformer, Pooling and perhaps Normalize",
        )
    pooling, normalize = params.get("pooling"), params.get("normalize")
    if pooling is not None and pooling not in list(POOLINGS):
        raise InputError(Problem(f"params.pooling is {pooling}", _STATE_IT, key="params.pooling"))
    if normalize is not None and as_flag(normalize) is None:
        key = "params.normalize"
        raise InputError(Problem(f"{key} is {normalize}", "set it to true or false", key=key))
    if pooling is None and "Pooling" in kinds:
        if POOLING not in files:
            message = f"{_MODULES} lists Pooling, but there is no 1_Pooling/config.json"
            raise refuse(message, f"name the model's whole folder in source.uri, or {_STATE_IT}")
        pooling = _stated_pooling(config)
    text, prompts = _document(files, _TEXT), _prompts(_document(files, _MODEL))
    if prompts and config.get("include_prompt") is False:
        raise refuse(
            "1_Pooling/config.json leaves the prompt out of pooling, which the file cannot do",
            "use a model whose include_prompt is true",
        )
    limits = (
        text.get("max_seq_length"),
        _document(files, "tokenizer_config.json").get("model_max_length"),
    )
    return Modules(
        pooling,
        "Normalize" in kinds if normalize is None else bool(as_flag(normalize)),
        next(filter(None, map(COUNT.read, limits)), None),
        Reading(text.get("do_lower_case") is True, prompts),
        _score(_document(files, "config.json")),
    )
