"""From a file set to a model's description, or to everything that is wrong with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from edgemake.checkpoint import modules
from edgemake.checkpoint.adapter_folder import adapter_ids, find_adapter, tokenizer_files
from edgemake.checkpoint.assemble import Assembly, assemble, check_shapes
from edgemake.checkpoint.buildable import no_route
from edgemake.checkpoint.config import (
    find_family,
    read_config,
    read_media_configs,
    read_statements,
    stated_kind,
)
from edgemake.checkpoint.lora import Adapter, apply_adapter
from edgemake.checkpoint.packing import Packing, config_names
from edgemake.errors import InputError, Problem, raise_errors, refuse
from edgemake.families import FAMILIES
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import Family
from edgemake.families.common.media import Media
from edgemake.families.common.naming import META
from edgemake.families.common.pooled import Pooled
from edgemake.families.common.stated import Found, Stated, Statement, value_of
from edgemake.formats.discover import Files, bare, own_files, role_files
from edgemake.formats.faults import collect, some
from edgemake.formats.views import same_values
from edgemake.graph.spec import ModelSpec
from edgemake.tokenizer.info import TokenizerInfo, read_tokenizer
from edgemake.tokenizer.whole import read_whole_tokenizer

_HEAD_OF_TASK = {"SEQ_CLS": "sequenceclassification", "TOKEN_CLS": "tokenclassification"}


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    family: str
    max_context: int | None
    bos_id: int | None  # as the checkpoint states them; `resolve_ids` checks the ones used
    eos_ids: tuple[int, ...]
    weight_files: tuple[str, ...]  # all that `open_weights` needs
    tokenizer: TokenizerInfo | None
    problems: tuple[Problem, ...]  # warnings and notes
    packing: Packing | None = None  # if it is quantized already
    reading: modules.Reading | None = None  # of a model that reads whole texts


def read_model(
    files: Files,
    params: Mapping[str, Any],
    *,
    carry_on: bool = False,
    task: str | None = None,
    family: type[Family] | None = None,
) -> Checkpoint:
    """Reads headers, configs and the tokenizer. Raises InputError with every problem found.

    With `carry_on`, errors that still leave a spec are returned among `problems`, so that the
    caller can add the recipe's own before it raises them. `family` is for one not registered.
    """
    if (family := family or find_family(files, params)) is None:
        raise no_route(files, params)
    problems: list[Problem] = []
    assembly = stated = model = after = None
    media: Stated = {}
    with _about("uri", files, problems):
        assembly = assemble(files, family)
        problems += assembly.notes
    with _about("params", files, problems):
        if issubclass(family, Media):
            media = read_media_configs(files, params, family, problems)
        elif issubclass(family, Pooled) or modules.pools(files, params):
            after = modules.read_modules(files, params)
        stated = _stated(files, params, family, assembly, problems)
    if assembly and stated is not None:
        with _about("uri", files, problems):
            model = _infer(
                files, assembly, Found(stated, media, assembly.stored, problems), after, task
            )
    tokenizer, spec = None, model.spec if model else None
    with _about("tokenizer", files, problems):
        tokenizer = _tokenizer(files, params, spec, problems, whole=bool(after))
        if model and isinstance(spec, Media):
            model = _with_media_text(model, spec, media, tokenizer, problems)
    problems = list({(p.message, p.where): _as_named(p, files) for p in problems}.values())
    if not model:
        raise InputError(*problems)
    if tokenizer and not after:
        bos_id = tokenizer.bos_id if model.bos_id is None else model.bos_id
        model = replace(model, bos_id=bos_id, eos_ids=model.eos_ids or tokenizer.eos_ids)
    notes = tuple(problems) if carry_on else raise_errors(problems)
    return replace(model, tokenizer=tokenizer, problems=notes)


@contextmanager
def _about(role: str, files: Files, problems: list[Problem]) -> Iterator[None]:
    """Collects what the block raises, and points it at the recipe key that brought the file."""
    found: list[Problem] = []
    with collect(found):
        yield
    key = f"source.{role}" if role_files(files, role) else "source.uri"
    problems += [p if p.key or p.where else replace(p, key=key) for p in found]


def _as_named(problem: Problem, files: Files) -> Problem:
    """A file's role is part of its name in the set only: the user knows it without."""

    def plain(text: str) -> str:
        for name in files.keys() - own_files(files).keys():
            text = text.replace(name, bare(name))
        return text

    detail, where = (text and plain(text) for text in (problem.detail, problem.where))
    return replace(problem, message=plain(problem.message), detail=detail, where=where)


def _stated(
    files: Files,
    params: Mapping[str, Any],
    family: type[Family],
    assembly: Assembly | None,
    problems: list[Problem],
) -> Stated:
    """Later wins: the weights file, the config, an adapter's ids, and the recipe."""
    if issubclass(family, Media):
        inner = family.TEXT_FAMILY
        return _stated(files, {}, inner, assembly, problems) if inner else {}
    stated: Stated = {}
    if assembly:
        stated = read_statements(assembly.params, assembly.files[0], None, family, problems)
    prefer = "params.json" if assembly and assembly.stored.scheme is META else "config.json"
    config = read_config(files, prefer, family, problems)
    stated |= {k: v for k, v in config.items() if v.value is not None or k not in stated}
    with _about("adapter", files, problems):
        stated |= adapter_ids(files, stated, problems)
    own = issubclass(family, Pooled) or modules.pools(files, params)
    others = {key: value for key, value in params.items() if not (own and key in modules.PARAMS)}
    return stated | read_statements(others, None, None, family, problems)


def _infer(
    files: Files,
    assembly: Assembly,
    found: Found,
    after: modules.Modules | None,
    task: str | None,
) -> Checkpoint:
    """The model with its adapter and what follows its network, but without a tokenizer."""
    stated, problems, weight_files = found.stated, found.problems, assembly.files
    family, adapter = assembly.family, None
    if assembly.packing:
        if after or issubclass(family, Media):
            message = (
                f"the checkpoint is {assembly.packing}, but only text generators may be quantized"
            )
            raise refuse(message, "use the model that it was quantized from")
        weight_files += tuple(config_names(files))
    with _about("adapter", files, problems):
        adapter = find_adapter(files, assembly, problems)
    found = _with_head(found, adapter) if adapter and adapter.head else found
    if after and adapter and "score" in adapter.head:
        after = after.of_classifier(files)
    if after:
        stated["pooling"] = Statement(after.pooling, "pooling", None)
    if after and "classifier" not in assembly.tensors:
        stated["tie_word_embeddings"] = Statement(True, "tie_word_embeddings", None)
    if family is Decoder:
        family = max(FAMILIES.values(), key=lambda each: each.resembles(found))
    spec = family.infer(found)
    spec = (after.applied(spec, problems) if after else spec).for_task(task)
    problems += (unfit := check_shapes(found.stored.tensors, assembly.stored.scheme, spec))
    if adapter and all(problem.severity == "note" for problem in unfit):
        with _about("adapter", files, problems):
            spec, weight_files = _adapted(spec, adapter, problems), weight_files + adapter.files
    weight_files += tuple(each.file for each in after.dense) if after else ()
    limits = (_trained_length(stated, spec.body), after.longest if after else None, spec.longest)
    longest = min(filter(None, limits))
    return Checkpoint(
        spec=spec,
        family=family.NAME,
        max_context=longest if longest < 2**31 else None,
        bos_id=None if after else value_of(stated, "bos_id"),
        eos_ids=() if after else value_of(stated, "eos_ids", ()),
        weight_files=weight_files,
        tokenizer=None,
        problems=(),
        packing=assembly.packing,
        reading=after.reading if after else None,
    )


def _with_head(found: Found, adapter: Adapter) -> Found:
    """PEFT trains a classifier on a base that has none, and only its task_type says which kind."""
    if kind := _HEAD_OF_TASK.get(str(adapter.config.get("task_type"))):
        found.stated["architectures"] = Statement((kind,), "task_type", adapter.files[0])
    tensors = {**found.stored.tensors, **adapter.head}
    usual = {**found.usual, **{name: tensor.shape for name, tensor in adapter.head.items()}}
    return replace(found, stored=replace(found.stored, tensors=tensors, usual=usual))


def _adapted(spec: Family, adapter: Adapter, problems: list[Problem]) -> Family:
    """An adapter may grow the vocabulary, and part a classifier from its embedding."""
    tensors = apply_adapter(adapter.base.with_classifier, adapter)
    tied = "classifier" in spec.weights and same_values(tensors["embedding"], tensors["classifier"])
    adapted = spec.with_table(tensors["embedding"].shape[0], tied)
    if adapted.vocab_size != spec.vocab_size:
        problems += check_shapes(tensors, adapter.base.stored.scheme, adapted)
    return adapted


def _trained_length(stated: Stated, spec: Family) -> int | None:
    """Configs with linear scaling state the length before it or after it; allow the longer."""
    length = value_of(stated, "max_seq_len")
    rope = spec.rope if isinstance(spec, Decoder) else None
    if length and rope and rope.kind == "yarn":
        return int(max(length, rope.original_context * rope.factor))
    stretch = max(rope.factor, 1) if rope and rope.kind == "linear" else 1
    return int(length * stretch) if length else None


def _tokenizer(
    files: Files,
    params: Mapping[str, Any],
    spec: ModelSpec | None,
    problems: list[Problem],
    *,
    whole: bool,
) -> TokenizerInfo | None:
    own, kind = tokenizer_files(files, problems), stated_kind(files, params)[0]
    model_type = kind.value if kind else Decoder.NAME
    if whole:
        types = spec.pair_types if isinstance(spec, Pooled) else None
        found = read_whole_tokenizer(own, spec.vocab_size, types, model_type) if spec else None
        problems += found.problems if found else ()
        return found
    found = read_tokenizer(own, model_type)
    if found and isinstance(spec, Media) and not spec.TEXT_FAMILY:
        found = replace(found, problems=())  # which are about the text runner
    problems += check_tokenizer(found, spec) if spec else ()
    if found and spec and found.size > spec.vocab_size:
        return replace(found, limit=spec.vocab_size)
    return found


def _chat(tokenizer: TokenizerInfo, messages: list[dict[str, Any]]) -> str:
    from edgemake.tokenizer.chat import render

    settings = tokenizer.settings
    return render(settings.template or "", messages, settings.named, prompt=True)


def _with_media_text(
    model: Checkpoint,
    spec: Media,
    stated: Stated,
    tokenizer: TokenizerInfo | None,
    problems: list[Problem],
) -> Checkpoint:
    """No recipe states the ids or the template of a model that listens or looks."""
    if not tokenizer or tokenizer.kind != "huggingface":
        message = f"{spec.NAME} needs a tokenizer.json, and there is none"
        raise refuse(message, "set source.tokenizer to the model's own", key="source.tokenizer")
    problems += spec.notes(stated)
    bos_id, eos_ids = spec.ids(stated)
    bos_id = tokenizer.bos_id if bos_id is None else bos_id
    eos_ids = tuple(dict.fromkeys((*eos_ids, *tokenizer.eos_ids)))
    if not eos_ids or max(bos_id or 0, *eos_ids) >= spec.vocab_size:
        message = f"the ids {bos_id} and {list(eos_ids)} cannot open and end this model's text"
        raise refuse(message, "use this model's own generation_config.json and tokenizer")
    spec = spec.with_template(partial(_chat, tokenizer))
    return replace(model, spec=spec, bos_id=bos_id, eos_ids=eos_ids)


def check_tokenizer(tokenizer: TokenizerInfo | None, spec: ModelSpec) -> list[Problem]:
    key = "source.tokenizer"
    if tokenizer is None:
        message = "there is no tokenizer, so none is shipped"
        detail = "Not checked: the vocabulary, what the bos and eos ids mean, and the model's text."
        fix = "set source.tokenizer to a tokenizer.json or tokenizer.model"
        return [Problem(message, fix, detail, key, severity="warning")]
    sizes = f"{tokenizer.main_file} has {tokenizer.size} tokens, and the model {spec.vocab_size}"
    fix = "set source.tokenizer to the tokenizer that the model was trained with"
    problems = list(tokenizer.problems)
    if tokenizer.plain_size > spec.vocab_size:
        problems.append(Problem(sizes, fix, "Text would give ids that the model lacks.", key))
    elif tokenizer.size > spec.vocab_size and tokenizer.kind == "tiktoken":
        detail = "ExecuTorch's runner adds 256 special tokens, and would sample past the logits."
        problems.append(Problem(sizes, fix, detail, key))
    elif tokenizer.size > spec.vocab_size:
        extra = [text for token, text in tokenizer.special.items() if token >= spec.vocab_size]
        detail = f"The added tokens past the model's are not shipped: {some(extra)}."
        problems.append(Problem(sizes, None, detail, key, severity="warning"))
    elif spec.vocab_size - tokenizer.size > max(1024, spec.vocab_size // 20):
        detail = "That is more than padding explains, so this may be another model's tokenizer."
        problems.append(Problem(sizes, fix, detail, key, severity="warning"))
    return problems
