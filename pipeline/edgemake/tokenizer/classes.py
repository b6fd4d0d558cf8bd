"""A tokenizer.json as transformers loads it, which is how a model was trained with it.

tokenizer_config.json has the last word on added tokens. Most of transformers' tokenizer classes
take only the vocabulary from tokenizer.json, and build its steps anew from that config. One
thing is not taken from them: a byte-level class forgets a model's own split into words, such as
SmolLM2's at each digit, with which the model was trained.
"""

import ast
import functools
import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemake.errors import refuse
from edgemake.formats.discover import Files, bare
from edgemake.tokenizer.files import MERGES, USE_ANOTHER, Settings
from edgemake.tokenizer.vocabularies import (
    TIKTOKEN_PATTERN,
    inlined_tokens,
    is_split,
    read_document,
    read_split,
    read_word_pieces,
    steps,
)

Document = dict[str, Any]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GENERIC = ("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend", "MistralCommonBackend")
_ALIASES = dict.fromkeys(
    ("DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer"), "BertTokenizer"
)
_DIGIT_BY_DIGIT = TIKTOKEN_PATTERN.replace("{1,3}", "")
PATTERNS = {  # of the byte-level classes. None is GPT-2's, which the ByteLevel step has.
    "GPT2Tokenizer": None,
    "RobertaTokenizer": None,
    "GPTNeoXTokenizer": None,
    "CohereTokenizer": None,
    "Qwen2Tokenizer": _DIGIT_BY_DIGIT,
    "Qwen3_5Tokenizer": _DIGIT_BY_DIGIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
        r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
    ),
}
_OF_WORD_PIECES = ["BertTokenizer", "MPNetTokenizer"]
# Granite 4 and others name GPT2Tokenizer, but have a later pattern, which joins punctuation to
# the line break (Ċ) after it. GPT-2's never does, so their merges give them away.
_JOINS_LINE_BREAK = re.compile("[!-~]Ċ")
_ROLES = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token")
_ANGLED = ("<s>", "</s>", "<unk>", "<pad>", "<mask>")
_OF_ENCODERS = {
    "BertTokenizer": ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"),
    "MPNetTokenizer": ("<s>", "</s>", "[UNK]", "<pad>", "<mask>"),
    "RobertaTokenizer": _ANGLED,
    "XLMRobertaTokenizer": _ANGLED,
    "CamembertTokenizer": _ANGLED,
}


@functools.cache
def registry() -> tuple[dict[str, str], set[str]]:
    """AutoTokenizer's class for each model type, and the types whose files name a wrong one.

    They are read from its source, as importing it takes seconds and brings torch.
    """
    package = importlib.util.find_spec("transformers")
    assert package and package.origin
    source = Path(package.origin).with_name("models") / "auto" / "tokenization_auto.py"
    tables: dict[str, Any] = {}
    for line in ast.parse(source.read_bytes()).body:
        match line:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                tables[name] = value
    wrong = ast.literal_eval(tables["MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS"])
    classes = dict.fromkeys(wrong, _GENERIC[0])
    for model_type, name in (row.elts for row in tables["TOKENIZER_MAPPING_NAMES"].args[0].elts):
        classes[model_type.value] = getattr(name, "body", name).value.removesuffix("Fast")
    return classes, wrong


def tokenizer_class(settings: Settings, model_type: str | None) -> str | None:
    """The class that AutoTokenizer takes. None where it takes tokenizer.json's own steps."""
    if model_type is None:  # an artifact's, which has them applied
        return None
    classes, wrong = registry()
    usual = classes.get(model_type)
    name = usual if usual in _GENERIC or model_type in wrong else settings.tokenizer_class or usual
    return None if name is None or name in _GENERIC else _ALIASES.get(name, name)


def is_bare(name: str) -> bool:
    """Whether the file has only a vocabulary, so that the class gives all the rest."""
    return bare(name) in ("vocab.json", "vocab.txt")


def read_loaded(
    files: Files, main: str, settings: Settings, name: str | None, *, merges: bool = True
) -> Document:
    """`as_loaded`, from a tokenizer.json, a vocab.json with its merges.txt, or a vocab.txt."""
    if settings.flag("split_special_tokens"):
        message = "tokenizer_config.json has split_special_tokens, which no app's tokenizer can do"
        raise refuse(message, "remove it, if the model was trained on whole special tokens")
    if not is_bare(main):
        return as_loaded(read_document(main, files[main], merges=merges), settings, name)
    known = [*PATTERNS] if is_split(main) else _OF_WORD_PIECES
    name = name or settings.tokenizer_class or known[0]
    if (name := _ALIASES.get(name, name)) not in known:
        raise refuse(
            f"{main} belongs to a {name}, and does not hold that tokenizer's rules",
            "save a tokenizer.json beside it, with AutoTokenizer's save_pretrained",
        )
    if not is_split(main):
        unknown = settings.named.get("unk_token", "[UNK]")
        return as_loaded(read_word_pieces(main, files[main], unknown), settings, name)
    document = read_split(files, main)
    joined = map("".join, document["model"]["merges"])
    if not PATTERNS[name] and any(map(_JOINS_LINE_BREAK.search, joined)):
        raise refuse(
            f"{MERGES} was learned with other rules than {name}'s, and no file states them",
            f"put the base model's tokenizer.json beside it, or {USE_ANOTHER}",
        )
    own = {token["id"]: token for token in document["added_tokens"]}
    return as_loaded(document, replace(settings, added=own | dict(settings.added)), name)


def as_loaded(document: Document, settings: Settings, name: str | None) -> Document:
    """With the class `name`. What already means the same is left as it is spelled."""
    if inlined_tokens(document):  # from an artifact
        return document
    loaded, built = dict(document), _built(document, settings, name)
    for part, wanted in built.items():
        if not _same(steps(document.get(part)), wanted):
            inner = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers"}[part]
            joined = {"type": "Sequence", inner: wanted}
            loaded[part] = joined if wanted[1:] else next(iter(wanted), None)
    name = name if built else None
    if name and (document["model"].get("ignore_merges") or document["model"].get("dropout")):
        loaded["model"] = document["model"] | {"ignore_merges": False, "dropout": None}
    named = dict(zip(_ROLES, _OF_ENCODERS.get(name or "", ()), strict=False)) | dict(settings.named)
    loaded["added_tokens"] = added = _added(document, settings, name, named)
    ids = {token["content"]: token["id"] for token in added}
    if name in _OF_ENCODERS and {named["cls_token"], named["sep_token"]} <= ids.keys():
        loaded["post_processor"] = _closing(named["cls_token"], named["sep_token"], ids, name)
    return loaded


def _closing(first: str, last: str, ids: Mapping[str, int], name: str) -> Document:
    second = f"$B:1 {last}:1" if name == "BertTokenizer" else f"{last} $B {last}"
    special = [(text, ids[text]) for text in {first: 0, last: 0}]
    from tokenizers.processors import TemplateProcessing

    made = TemplateProcessing(f"{first} $A {last}", f"{first} $A {last} {second}", special)
    return dict(json.loads(made.__getstate__()))


def _same(own: list[Document], wanted: list[Document]) -> bool:
    def meaning(step: Document) -> Document:
        return {"use_regex": True, **step, "trim_offsets": None}

    return [*map(meaning, own)] == [*map(meaning, wanted)]


def _built(document: Document, settings: Settings, name: str | None) -> dict[str, list[Document]]:
    """The steps that the class builds. None, if the vocabulary is of another kind than its own."""
    model, space = document["model"], settings.flag("add_prefix_space")
    own = steps(document.get("pre_tokenizer")) + steps(document.get("decoder"))
    of_bytes = any(step.get("type") == "ByteLevel" for step in own)
    marks = not of_bytes and "merges" in model and "▁" in model["vocab"]
    metaspace = {"type": "Metaspace", "replacement": "▁"}
    normalizer: list[Document] = []
    if name in PATTERNS and of_bytes:
        pattern = PATTERNS[name]
        words = [{"type": "ByteLevel", "add_prefix_space": bool(space), "trim_offsets": True}]
        if pattern:
            split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            words = [{"type": "Split", **split}, words[0] | {"use_regex": False}]
        if name == "CohereTokenizer":
            words.insert(0, {"type": "Digits", "individual_digits": True})
        if name not in ("GPT2Tokenizer", "RobertaTokenizer"):
            normalizer = [{"type": "NFC"}]
        if (stated := steps(document.get("pre_tokenizer")))[:-1] not in ([], words[:-1]):
            normalizer, words = steps(document.get("normalizer")), stated
    elif name == "LlamaTokenizer" and marks:
        scheme = "never" if space is False else "always" if settings.flag("legacy") else "first"
        words = [metaspace | {"prepend_scheme": scheme, "split": False}]
    elif name == "GemmaTokenizer" and marks:
        normalizer = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        split = {"pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        words = [{"type": "Split", **split}] * bool(document.get("pre_tokenizer"))  # cuts nothing
    elif name in _OF_WORD_PIECES and "max_input_chars_per_word" in model:
        options = {
            "clean_text": True,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars") is not False,
            "strip_accents": settings.flag("strip_accents"),
            "lowercase": settings.flag("do_lower_case") is not False,
        }
        normalizer, words = [{"type": "BertNormalizer", **options}], [{"type": "BertPreTokenizer"}]
    elif name in ("XLMRobertaTokenizer", "CamembertTokenizer") and isinstance(model["vocab"], list):
        normalizer = [s for s in steps(document.get("normalizer")) if s["type"] == "Precompiled"]
        scheme = "never" if space is False else "always"
        words = [{"type": "WhitespaceSplit"}, metaspace | {"prepend_scheme": scheme, "split": True}]
    else:
        return {}
    return {"normalizer": normalizer, "pre_tokenizer": words}


def _added(
    document: Document, settings: Settings, name: str | None, named: Mapping[str, str]
) -> list[Document]:
    """A token has its id in the vocabulary, or else the next free one, whatever a file says."""
    vocab, own = document["model"]["vocab"], document.get("added_tokens") or []
    if isinstance(vocab, list):
        vocab = {row[0]: number for number, row in enumerate(vocab)}
    listed = dict(settings.added)
    if not settings.lists_added:
        listed |= {token["id"]: token for token in own}
    found = {token["content"]: token for token in ([] if name else own)}
    free = max([len(vocab), *(token["id"] + 1 for token in found.values())])

    def add(stated: Mapping[str, Any]) -> None:
        nonlocal free
        text = stated["content"]
        number = found[text]["id"] if text in found else vocab.get(text, free)
        flags = {"normalized": not stated.get("special"), **stated}
        found[text] = {"id": number, "content": text} | {f: bool(flags.get(f)) for f in _FLAGS}
        free = max(free, number + 1)

    for _, stated in sorted(listed.items()):
        add(stated)
    usual = ({"content": text, "special": True} for text in named.values() if text in vocab)
    for stated in (*settings.special, *usual):
        if stated["content"] not in found:
            add(stated)
        if name == "Qwen2Tokenizer":  # it adds them again, without their flags
            add({"content": stated["content"], "special": True})
    return sorted(found.values(), key=lambda token: token["id"])
