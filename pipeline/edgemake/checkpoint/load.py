"""From a file set to a model's description, or to everything that is wrong with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from edgemake.checkpoint.adapter_beside import applies_adapter
from edgemake.checkpoint.adapter_tokenizer import adapter_ids, tokenizer_files
from edgemake.checkpoint.assemble import Assembly, assemble
from edgemake.checkpoint.config import read_config, read_statements, stated_family
from edgemake.checkpoint.lora import apply_adapter, read_adapter
from edgemake.checkpoint.modules import Reading
from edgemake.checkpoint.packing import Packing, config_names
from edgemake.checkpoint.params import check_shapes, infer_spec
from edgemake.checkpoint.views import same_values
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.families import FAMILIES
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.naming import META
from edgemake.families.common.stated import Stated, Statement, value_of
from edgemake.formats.discover import Files, bare, own_files, role_files
from edgemake.formats.faults import collect, some
from edgemake.graph.spec import ModelSpec
from edgemake.tokenizer.info import TokenizerInfo, read_tokenizer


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
    reading: Reading | None = None  # of a model that reads whole texts


def read_checkpoint(
    files: Files,
    params_overrides: Mapping[str, Any],
    *,
    carry_on: bool = False,
    headless: bool = False,
) -> Checkpoint:
    """Reads headers, configs and the tokenizer. Raises InputError with every problem found.

    With `carry_on`, errors that still leave a spec are returned among `problems`, so that the
    caller can add the recipe's own before it raises them. `headless` asks only for the decoder's
    hidden states: neither its classifier nor its tokenizer is read.
    """
    problems: list[Problem] = []
    assembly = config = spec = tokenizer = None
    family = stated_family(files, params_overrides)
    with _about("uri", files, problems):
        assembly = assemble(files, family)
        problems += assembly.notes
    with _about("params", files, problems):
        meta = assembly is not None and assembly.scheme is META
        config = read_config(files, "params.json" if meta else "config.json", family, problems)
    stated: Stated = {}
    if assembly:
        stated = read_statements(assembly.params, assembly.files[0], None, family, problems)
    stated |= {k: v for k, v in (config or {}).items() if v.value is not None or k not in stated}
    with _about("adapter", files, problems):
        stated |= adapter_ids(files, stated, problems)
    stated |= read_statements(params_overrides, None, None, family, problems)
    if headless and assembly and "classifier" not in assembly.tensors:
        stated["tie_word_embeddings"] = Statement(True, "tie_word_embeddings", None)
    weight_files = assembly.files if assembly else ()
    if assembly and assembly.packing:
        weight_files += tuple(config_names(files))
    if assembly and config is not None and value_of(stated, "model_type", family.NAME) in FAMILIES:
        with _about("uri", files, problems):
            spec = infer_spec(assembly, stated, problems)
    if assembly and spec and spec.shapes().keys() <= {"classifier", *assembly.tensors}:
        with _about("adapter", files, problems):
            spec, adapter_files = _adapt(files, assembly, spec, problems)
            weight_files += adapter_files
    with _about("tokenizer", files, problems):
        model_type = value_of(stated, "model_type", "llama")
        if not headless:
            tokenizer = read_tokenizer(tokenizer_files(files, problems), model_type)
        if spec and not headless:
            problems += check_tokenizer(tokenizer, spec)
        if spec and tokenizer and tokenizer.size > spec.vocab_size:
            tokenizer = replace(tokenizer, limit=spec.vocab_size)
    problems = list({(p.message, p.where): _as_named(p, files) for p in problems}.values())
    if not (assembly and spec):
        raise InputError(*problems)
    own_eos = tokenizer.eos_ids if tokenizer else ()
    return Checkpoint(
        spec=spec,
        family=spec.NAME,
        max_context=_max_context(stated, spec),
        bos_id=value_of(stated, "bos_id", tokenizer.bos_id if tokenizer else None),
        eos_ids=value_of(stated, "eos_ids") or own_eos,
        weight_files=weight_files,
        tokenizer=tokenizer,
        problems=tuple(problems) if carry_on else raise_errors(problems),
        packing=assembly.packing,
    )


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


def _adapt(
    files: Files, assembly: Assembly, spec: Decoder, problems: list[Problem]
) -> tuple[Decoder, tuple[str, ...]]:
    """An adapter may grow the vocabulary, and part a classifier from its embedding."""
    adapter = read_adapter(files, assembly) if applies_adapter(files, assembly, problems) else None
    if adapter is None:
        return spec, ()
    base = dict(assembly.tensors)
    if spec.tied:
        base["classifier"] = base["embedding"]
    tensors = apply_adapter(base, adapter)
    tied = same_values(tensors["embedding"], tensors["classifier"])
    adapted = replace(spec, vocab_size=tensors["embedding"].shape[0], tied=tied)
    if adapted.vocab_size != spec.vocab_size:
        problems += check_shapes(tensors, assembly.scheme, adapted)
    return adapted, adapter.files


def _max_context(stated: Stated, spec: Decoder) -> int | None:
    """Configs with linear scaling state the length before it or after it; allow the longer."""
    length, rope = value_of(stated, "max_seq_len"), spec.rope
    if length and rope and rope.kind == "yarn":
        return int(max(length, rope.original_context * rope.factor))
    stretch = max(rope.factor, 1) if rope and rope.kind == "linear" else 1
    return int(length * stretch) if length else None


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
        problems.append(Problem(sizes, fix, "Ordinary text would give ids that it lacks.", key))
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
