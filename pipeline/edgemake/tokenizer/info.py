"""What `check` needs to know about a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.discover import TOKENIZER_EXTRAS, Files, bare, role_files
from edgemake.formats.faults import damaged, some
from edgemake.formats.flat.tokenizer import BOS, EOS, read_pieces
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.classes import read_loaded, tokenizer_class
from edgemake.tokenizer.files import (
    MERGES,
    USE_ANOTHER,
    Kind,
    Settings,
    is_tokenizer_file,
    kind_of,
    read_settings,
    vocabulary_files,
)

# What ExecuTorch's tokenizer implements, and Metaspace, which is rewritten when it is shipped.
_RUNNER_STEPS = {
    "normalizer": ("Replace", "Prepend", "NFC"),
    "pre_tokenizer": ("Split", "Digits", "ByteLevel", "Metaspace"),
    "decoder": ("ByteLevel", "Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"),
}
_RUNNER_RANKS = 128_000


@dataclass(frozen=True)
class TokenizerInfo:
    kind: Kind
    size: int
    plain_size: int  # without added tokens at its end
    files: tuple[str, ...]
    main_file: str
    special: Mapping[int, str]
    bos_id: int | None
    eos_ids: tuple[int, ...]
    settings: Settings
    problems: tuple[Problem, ...]
    limit: int | None = None  # added tokens from this id on are not shipped
    opens: bool = False  # whether a plain text begins with `bos_id`
    built_by: str | None = None  # the class of transformers that builds its steps anew


@dataclass(frozen=True)
class _Vocabulary:
    plain_size: int
    special: Mapping[int, str]
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    notes: tuple[Problem, ...] = ()
    opening: int | None = None  # the BOS that the file itself puts first


def read_tokenizer(files: Files, model_type: str | None = None) -> TokenizerInfo | None:
    """`source.tokenizer`, or else the tokenizer beside the weights."""
    given = role_files(files, "tokenizer")
    own = given or {name: path for name, path in files.items() if is_tokenizer_file(bare(name))}
    names = vocabulary_files(own)
    if not names and given:
        raise refuse(f"there is no vocabulary beside {some(sorted(given))}", USE_ANOTHER)
    if not names:
        return None
    main, settings, notes = names[0], read_settings(own), []
    kind = kind_of(main, own[main])
    built_by = tokenizer_class(settings, model_type)
    if kind == "sentencepiece" and settings.flag("legacy") is False:
        built_by = built_by or "LlamaTokenizer"  # whose rule for spaces any class follows then
    if kind == "huggingface":
        found = _huggingface(main, read_loaded(own, main, settings, built_by, merges=False))
    else:
        found = _READERS[kind](main, own[main])
    used = [main, *(name for name in own if bare(name) in TOKENIZER_EXTRAS)]
    used = [name for name in used if bare(name) != MERGES or vocabularies.is_split(main)]
    if kind == "huggingface" and (other := next(iter(names[1:]), None)):
        try:  # the flat backends take their scores from it
            if kind_of(other, own[other]) == "sentencepiece":
                vocabularies.read_sentencepiece(other, own[other])
                used.append(other)
        except InputError as error:
            message = f"{error.problems[0].message}; {main} is shipped without it"
            notes.append(Problem(message, severity="note"))
    stated = {
        number: token["content"]
        for number, token in settings.added.items()
        if kind == "sentencepiece" or (kind != "huggingface" and number >= found.plain_size)
    }
    special = {**stated, **found.special}
    ids = {text: number for number, text in special.items()}
    bos, eos = (ids.get(settings.named.get(key, "")) for key in ("bos_token", "eos_token"))
    bos = next((each for each in (bos, found.bos_id) if each is not None), None)
    opens, asked = found.opening is not None, settings.flag("add_bos_token")
    if kind != "huggingface" or vocabularies.is_split(main):
        opens = opens if settings.adds_bos is None else settings.adds_bos
    elif model_type and asked not in (None, opens) and bos is not None:
        does = "adds one" if opens else "adds none"
        message = f"the tokenizer's add_bos_token is {str(asked).lower()}, but {main} {does}"
        detail = f"As in transformers, a plain prompt gets {'one' if opens else 'no'} BOS."
        fix = (
            "if the model was trained the other way, load the tokenizer with "
            f"add_bos_token={asked}, and save it again"
        )
        notes.append(Problem(message, fix, detail, severity="warning"))
    return TokenizerInfo(
        kind=kind,
        size=max(found.plain_size, max(special, default=0) + 1),
        plain_size=found.plain_size,
        files=tuple(used),
        main_file=main,
        special=special,
        bos_id=found.opening if opens and found.opening in special else bos,
        eos_ids=found.eos_ids if eos is None else (eos,),
        settings=settings,
        problems=(*found.notes, *notes),
        opens=opens,
        built_by=built_by,
    )


def _huggingface(name: str, document: dict[str, Any]) -> _Vocabulary:
    _check_runner_loads(name, document)
    special = vocabularies.added_tokens(document)
    ids = {text: number for number, text in special.items()}
    plain = max(set(document["model"]["vocab"].values()) - special.keys(), default=-1) + 1
    bos = ids.get("<s>", ids.get("<|begin_of_text|>"))
    ends = ("</s>", "<|end_of_text|>", "<|eot_id|>", "<|endoftext|>")
    eos = tuple(ids[text] for text in ends if text in ids)
    return _Vocabulary(plain, special, bos, eos, (), _opening(document, ids))


def _opening(document: Mapping[str, Any], ids: Mapping[str, int]) -> int | None:
    for step in vocabularies.steps(document.get("post_processor")):
        match step:
            case {"single": [{"SpecialToken": {"id": str(text)}}, *_]}:
                return ids.get(text)
    return None


def _check_runner_loads(name: str, document: Mapping[str, Any]) -> None:
    model = document["model"]
    lacking = [
        f"the {step.get('type')} {part.replace('_', '-')}"
        for part, known in _RUNNER_STEPS.items()
        for step in vocabularies.steps(document.get(part))
        if step.get("type") not in known
    ]
    if model.get("type", "BPE") != "BPE" or not isinstance(model["vocab"], dict):
        lacking.insert(0, f"a {model.get('type')} model")
    elif not isinstance(model.get("merges"), list):
        raise damaged(name, "it has no merges")
    if lacking:
        raise refuse(
            f"{name} uses {some(lacking)}, which ExecuTorch's runner does not implement",
            "set source.tokenizer to the model's SentencePiece tokenizer.model",
        )


def _sentencepiece(name: str, path: Path) -> _Vocabulary:
    model = vocabularies.read_sentencepiece(name, path)
    size, bos, eos = model.vocab_size(), model.bos_id(), model.eos_id()
    control = [i for i, flag in enumerate(model.is_control(list(range(size)))) if flag]
    try:
        special = {i: model.id_to_piece(i) for i in control}
    except UnicodeDecodeError as error:
        raise damaged(name, "a token is not UTF-8") from error
    bos = bos if bos >= 0 else None
    return _Vocabulary(size, special, bos, (eos,) if eos >= 0 else (), (), bos)


def _tiktoken(name: str, path: Path) -> _Vocabulary:
    size = len(vocabularies.read_ranks(name, path))
    special = dict(enumerate(vocabularies.TIKTOKEN_SPECIALS, size))
    ends = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
    notes = []
    if size != _RUNNER_RANKS:
        message = f"{name} has {size:,} ranks, and ExecuTorch's runner expects {_RUNNER_RANKS:,}"
        detail = "A tiktoken file has no pattern and no special tokens, so the runner uses its own."
        fix = "if the model has its own, set source.tokenizer to its tokenizer.json"
        notes.append(Problem(message, fix, detail, "source.tokenizer", severity="warning"))
    eos = tuple(number for number, text in special.items() if text in ends)
    return _Vocabulary(size, special, size, eos, tuple(notes), size)


def _llama2c(name: str, path: Path) -> _Vocabulary:
    return _Vocabulary(len(read_pieces(path)), {BOS: "<s>", EOS: "</s>"}, BOS, (EOS,), (), BOS)


_READERS = {
    "sentencepiece": _sentencepiece,
    "tiktoken": _tiktoken,
    "llama2c": _llama2c,
}
