"""The tokenizer of a model that reads whole texts, whose special tokens close a text too."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.engine.step import File, Job, Stage, Step
from edgemake.errors import InputError, Problem
from edgemake.formats.discover import Files, bare, role_files
from edgemake.formats.faults import damaged, refuse
from edgemake.formats.json_file import read_json
from edgemake.tokenizer.files import kind_of, read_settings, read_text, vocabulary_files
from edgemake.tokenizer.info import TokenizerInfo

FILE_NAME, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_SAVE = "save one with AutoTokenizer's save_pretrained, and name it in source.tokenizer"


def open_tokenizer(name: str, path: Path) -> Any:
    """The library's own, which neither pads nor cuts."""
    from edgemake.tokenizer.convert import parse

    return parse(name, read_text(name, path))


def read_whole_tokenizer(files: Files, vocab_size: int, types: int | None) -> TokenizerInfo:
    """`types` are the token types that a model of pairs has."""
    own = role_files(files, "tokenizer") or {
        n: files[n] for n in (FILE_NAME, _CONFIG) if n in files
    }
    main = next(iter(vocabulary_files(own)), None)
    if not main or bare(main) == "vocab.json" or kind_of(main, own[main]) != "huggingface":
        message = f"an embedding model or a reranker needs a {FILE_NAME}, and there is none"
        raise InputError(Problem(message, _SAVE, key="source.tokenizer"))
    tokenizer = open_tokenizer(main, own[main])
    try:
        pair = tokenizer.encode("a \U0001f9ed", "b")
    except Exception as error:  # the library raises no narrower class
        raise damaged(main, f"it cannot encode a text ({error})") from error
    size = max([*tokenizer.get_vocab().values(), *pair.ids], default=0) + 1
    fix = "set source.tokenizer to the tokenizer that the model was trained with"
    sizes = f"{bare(main)} has {size} tokens, and the model {vocab_size}"
    if size > vocab_size:
        raise refuse(sizes, fix)
    short = Problem(sizes, fix, key="source.tokenizer", severity="warning")
    notes = (short,) if vocab_size - size > max(1024, vocab_size // 20) else ()
    if types and (used := max(pair.type_ids, default=0) + 1) > types:
        raise refuse(f"{bare(main)} has {used} token types, and the model {types}", fix)
    names = (main, *(name for name in own if bare(name) == _CONFIG))
    config = read_json(names[-1], own[names[-1]]) if names[1:] else {}
    if config.get("add_eos_token") and not any(tokenizer.encode("a").special_tokens_mask[-1:]):
        raise refuse(f"{_CONFIG} says add_eos_token, but {bare(main)} adds none", _SAVE)
    added = tokenizer.get_added_tokens_decoder().items()
    special = {number: token.content for number, token in added}
    return TokenizerInfo(
        "huggingface", size, size, names, main, special, None, (), read_settings(own), notes
    )


@dataclass(frozen=True)
class WholeShipment:
    main_file: str
    longest: int
    lower_case: bool
    prompts: Mapping[str, str]


def ship_step(
    info: TokenizerInfo,
    files: Mapping[str, File],
    longest: int,
    lower_case: bool = False,
    prompts: Mapping[str, str] | None = None,
) -> Step:
    stage = Stage("tokenizer", f"{__name__}:ship", ("tokenizers",), light=True)
    params = WholeShipment(info.main_file, longest, lower_case, prompts or {})
    return Step(stage, params, {"tokenizer": {name: files[name] for name in info.files}})


def ship(job: Job[WholeShipment]) -> dict[str, Any]:
    """The file cuts a text at the model's limit, and pads none."""
    from tokenizers import normalizers

    files, params = job.files["tokenizer"], job.params
    tokenizer = open_tokenizer(params.main_file, files[params.main_file])
    if params.lower_case:
        steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    tokenizer.enable_truncation(params.longest)
    (job.out / FILE_NAME).write_bytes(tokenizer.to_str().encode())
    for name in files.keys() - {params.main_file}:
        shutil.copyfile(files[name], job.out / _CONFIG)
    return {"file": FILE_NAME, "prompt": {"prompts": dict(params.prompts)}, "needs": {}}
