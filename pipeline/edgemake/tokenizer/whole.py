"""The tokenizer of a model that reads whole texts, whose special tokens close a text too."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.engine.step import File, Job, Stage, Step
from edgemake.errors import Problem, refuse
from edgemake.formats.discover import KEPT_IDS, TOKENIZER_EXTRAS, Files, bare, role_files
from edgemake.formats.faults import damaged
from edgemake.tokenizer.classes import is_bare, read_loaded, tokenizer_class
from edgemake.tokenizer.files import (
    is_tokenizer_file,
    kind_of,
    read_settings,
    read_text,
    vocabulary_files,
)
from edgemake.tokenizer.info import TokenizerInfo

FILE_NAME, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_SAVE = "save one with AutoTokenizer's save_pretrained, and name it in source.tokenizer"


def open_tokenizer(path: Path, longest: int) -> Any:
    """A shipped one, which cuts a text at `longest` tokens."""
    from edgemake.tokenizer.convert import parse

    tokenizer = parse(path.name, text := read_text(path.name, path))
    from_left = re.search(r'"truncation":\s*{[^}]*"Left"', text[:256])
    tokenizer.enable_truncation(longest, direction="left" if from_left else "right")
    return tokenizer


def read_whole_tokenizer(
    files: Files, vocab_size: int, types: int | None, model_type: str | None = None
) -> TokenizerInfo:
    """`types` are the token types that a model of pairs has."""
    own = role_files(files, "tokenizer") or {
        name: path for name, path in files.items() if is_tokenizer_file(bare(name))
    }
    main, settings = next(iter(vocabulary_files(own)), None), read_settings(own)
    if not main or not (is_bare(main) or kind_of(main, own[main]) == "huggingface"):
        message = f"this kind of model needs a {FILE_NAME}, and there is none"
        raise refuse(message, _SAVE, key="source.tokenizer")
    built_by = tokenizer_class(settings, model_type)
    tokenizer, _ = _loaded(own, main, built_by)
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
    notes: tuple[Problem, ...] = (short,) if vocab_size - size > max(1024, vocab_size // 20) else ()
    if types and (used := max(pair.type_ids, default=0) + 1) > types:
        raise refuse(f"{bare(main)} has {used} token types, and the model {types}", fix)
    if settings.flag("add_eos_token") and not any(tokenizer.encode("a").special_tokens_mask[-1:]):
        message = f"{_CONFIG}'s add_eos_token is true, but {bare(main)} adds none"
        fix = "if the model was trained with one, load the tokenizer with add_eos_token=True"
        detail = "As in transformers, a text gets no EOS."
        notes += (Problem(message, f"{fix}, and save it again", detail, severity="warning"),)
    names = (main, *(name for name in own if bare(name) in TOKENIZER_EXTRAS))
    added = tokenizer.get_added_tokens_decoder().items()
    special = {number: token.content for number, token in added}
    return TokenizerInfo(
        "huggingface",
        size,
        size,
        names,
        main,
        special,
        None,
        (),
        settings,
        notes,
        built_by=built_by,
    )


def _loaded(files: Files, main: str, built_by: str | None) -> tuple[Any, str]:
    """With the side from which it cuts a long text."""
    from edgemake.tokenizer.convert import parse

    document = read_loaded(files, main, settings := read_settings(files), built_by)
    tokenizer = parse(main, json.dumps(document))
    own = (document.get("truncation") or {}).get("direction", "right")
    side = str(settings.config.get("truncation_side", own)).lower()
    return tokenizer, "left" if side == "left" else "right"


@dataclass(frozen=True)
class WholeShipment:
    main_file: str
    longest: int
    lower_case: bool
    prompts: Mapping[str, str]
    built_by: str | None = None


def ship_step(
    info: TokenizerInfo,
    files: Mapping[str, File],
    longest: int,
    lower_case: bool = False,
    prompts: Mapping[str, str] | None = None,
) -> Step:
    stage = Stage("tokenizer", f"{__name__}:ship", ("tokenizers",), light=True)
    params = WholeShipment(info.main_file, longest, lower_case, prompts or {}, info.built_by)
    return Step(stage, params, {"tokenizer": {name: files[name] for name in info.files}})


def ship(job: Job[WholeShipment]) -> dict[str, Any]:
    """The file cuts a text at the model's limit, and pads none."""
    from tokenizers import normalizers

    files, params = job.files["tokenizer"], job.params
    tokenizer, side = _loaded(files, params.main_file, params.built_by)
    if params.lower_case:
        steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    tokenizer.enable_truncation(params.longest, direction=side)
    (job.out / FILE_NAME).write_bytes(tokenizer.to_str().encode())
    for name in (name for name in files if bare(name) in (_CONFIG, KEPT_IDS)):
        shutil.copyfile(files[name], job.out / bare(name))
    return {"file": FILE_NAME, "prompt": {"prompts": dict(params.prompts)}, "needs": {}}
