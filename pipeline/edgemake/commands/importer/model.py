"""The exporter's options about the checkpoint, the program's signature and its metadata."""

import contextlib
import json
from pathlib import Path
from typing import Any

from edgemake.commands.importer.draft import Draft
from edgemake.errors import InputError, Problem
from edgemake.families import FAMILIES
from edgemake.recipe.keys import map_values
from edgemake.recipe.references import escape
from edgemake.recipe.yaml_file import load_yaml

_MODEL, _CHECKPOINT, _PARAMS = "base.model_class", "base.checkpoint", "base.params"
_METADATA, _WINDOWS = "base.metadata", "model.local_global_attention"
_CHUNK, _CONTEXT = "export.max_seq_length", "export.max_context_length"
_THEIR_CONTEXT = 128
_IDS = {"get_bos_id": "bos_id", "get_eos_ids": "eos_ids", "get_eos_id": "eos_ids"}
_OWN_METHODS = (
    "get_max_seq_len",
    "get_max_context_len",
    "get_vocab_size",
    "use_kv_cache",
    "use_sdpa_with_kv_cache",
    "enable_dynamic_shape",
)


def _scales_rope(params: str | None) -> bool:
    with contextlib.suppress(InputError):  # `check` says what is wrong with the file
        stated = load_yaml(Path(params).expanduser()) if params else None
        return isinstance(stated, dict) and stated.get("use_scaled_rope") is True
    return False


def model_classes() -> dict[str, Any]:
    return {name: keys for each in FAMILIES.values() for name, keys in each.EXPORTED_AS.items()}


def translate_source(draft: Draft) -> None:
    model, known = draft.take(_MODEL), model_classes()
    if model and model not in known:
        draft.decline(_MODEL, "edgemake knows no such text model; `edgemake list` has its families")
    implied = known.get(model, {})
    if _CHECKPOINT not in draft.given and "source.uri" in implied:
        draft.put("source.uri", implied["source.uri"], _MODEL)
        if draft.take(_PARAMS):
            draft.differs(f"{draft.given[_PARAMS].written} is not needed: the hub has config.json")
    else:
        draft.copy(_CHECKPOINT, "source.uri")
        draft.copy(_PARAMS, "source.params")
        if _CHECKPOINT not in draft.given:
            message = "no checkpoint is given, and edgemake does not export random weights"
            draft.not_honoured.append(Problem(message, "set source.uri", severity="warning"))
        # The exporter takes this from the model's name, as params.json does not have it.
        if (key := "params.rope_scale_factor") in implied and _scales_rope(draft.take(_PARAMS)):
            draft.put(key, implied[key], _MODEL)
    draft.copy("base.tokenizer_path", "source.tokenizer")
    if adapter := draft.take(option := "base.lora_config.adapter_checkpoint"):
        draft.put("source.adapter", adapter, option)
        draft.differs("the adapter is merged into the weights, where the exporter keeps it apart")
        config = draft.take(option := "base.lora_config.adapter_config")
        if config and Path(config) != Path(adapter).with_name("adapter_config.json"):
            draft.decline(option, "the adapter_config.json beside the adapter is read")
    if windows := draft.take(_WINDOWS):
        if windows[0] and all(window == windows[0] for window in windows):
            draft.put("params.sliding_window", windows[0], _WINDOWS)
        elif any(windows):
            fix = "set params.sliding_window and params.layer_types, if config.json does not"
            draft.decline(_WINDOWS, "a recipe names each layer's kind, not a pattern", fix)


def translate_export(draft: Draft) -> None:
    chunk, context = draft.take(_CHUNK), draft.take(_CONTEXT)
    if chunk and context and chunk > context:
        raise draft.error(_CHUNK, f"is more than the context of {context}", "lower it")
    if context is None and chunk and chunk > _THEIR_CONTEXT:
        draft.put("export.context_length", context := chunk, _CHUNK)
        draft.differs(f"export.context_length is {chunk}, as max_seq_length alone is given")
    draft.copy(_CONTEXT, "export.context_length")
    if draft.take(option := "model.enable_dynamic_shape") is False:
        draft.put("export.dynamic_shape", False, option)
    elif chunk is not None and chunk != context:
        draft.put("export.prefill_chunk", chunk, _CHUNK)
    if draft.take(option := "debug.generate_full_logits"):
        draft.put("export.logits", "all", option)
    if draft.take(option := "export.foundation_weights_file"):
        draft.put("export.external_weights", True, option)
        draft.differs("the weights' file is named model.ptd")
    if draft.take(option := "model.use_kv_cache") is False:
        draft.decline(option, "a program always has a KV cache")
    elif option not in draft.given:
        message = "the KV cache is on, where the exporter has it off without -kv"
        draft.differs(message, "call forward with the new tokens and their first position")


def translate_metadata(draft: Draft) -> None:
    text = draft.take(_METADATA)
    try:
        methods = json.loads(text or "{}")
    except (ValueError, RecursionError):
        methods = None
    if not isinstance(methods, dict):
        fix = """write it like this, in single quotes: '{"get_bos_id": 1, "get_eos_ids": [2]}'"""
        raise draft.error(_METADATA, "is not a JSON object", fix)
    for name, value in methods.items():
        if name in _OWN_METHODS:
            draft.decline(_METADATA, f"{name} is left out, as edgemake writes it from the recipe")
        elif name in _IDS:
            draft.put(f"metadata.{_IDS[name]}", value, _METADATA)
        else:
            literal = map_values(value, lambda _, v: escape(v) if isinstance(v, str) else v)
            draft.put(("metadata", "extra", name), literal, _METADATA)
