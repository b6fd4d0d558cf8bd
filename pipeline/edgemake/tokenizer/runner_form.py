"""Rewrites a tokenizer.json so that ExecuTorch's C++ tokenizer gives the original's ids.

That tokenizer cuts a text at each added token as it is spelled, whatever the token's flags, and
hides added tokens from the merges. It has no Metaspace, and until ExecuTorch 1.6 its NFC corrupts
accented letters. It decodes one token at a time, so a Strip decoder would remove every space.

A token whose neighbours matter is therefore *inlined*: it leaves `added_tokens`, a normalizer step
puts marks around it, and the pre-tokenizer cuts at the marks. The result is still a tokenizer.json
that the tokenizers library reads in the same way.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from edgemake.tokenizer.convert import SPACE
from edgemake.tokenizer.vocabularies import steps

Step = dict[str, Any]
Token = dict[str, Any]

# Unicode keeps these noncharacters for a program's own use. One cuts; one is where a space may go.
_CUT, _START = "\ufdd0", "\ufdd1"
_STAND_INS = 0x100000  # private use: no pattern cuts a single character
_BLANKS = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]*"  # RE2's \s is ASCII
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


@dataclass(frozen=True)
class Rewritten:
    document: dict[str, Any]
    demoted: tuple[str, ...]  # added tokens that are now plain ones, so their text gives other ids
    unicode_form: str | None  # that the app must now bring a prompt into


def _replace(pattern: str, content: str, kind: str = "String") -> Step:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _split(pattern: str, behavior: str, kind: str = "String") -> Step:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": False}


def _prepend(text: str, *, once: bool = False) -> list[Step]:
    """Puts `text` at the start and at each _START, unless nothing follows or `once` finds it."""
    return [
        {"type": "Prepend", "prepend": _START},
        _replace(f"{_START}(?:{_CUT}|\\z)", _CUT, "Regex"),
        _replace(_START + f"{text}?" * once, text, "Regex"),
    ]


def _scheme(metaspace: Step) -> str:
    prepends = metaspace.get("add_prefix_space", True)
    return str(metaspace.get("prepend_scheme", "always")) if prepends else "never"


def _merged_from_other_text(document: dict[str, Any], byte_level: bool) -> list[Token]:
    """Added tokens that the merges need: "é" is also a byte, and "▁▁" also two spaces."""
    model = document["model"]
    found = [
        token
        for token in document["added_tokens"]
        if (text := token["content"]) in model["vocab"]
        and (not text.isascii() if byte_level else SPACE in text)
    ]
    made = set(pre_tokenizers.ByteLevel.alphabet() if byte_level else SPACE)
    for merge in model["merges"] if found else ():
        made.add(merge.replace(" ", "") if isinstance(merge, str) else "".join(merge))
    return [token for token in found if token["content"] in made]


def for_runner(original: dict[str, Any], tokenizer: Tokenizer, limit: int | None) -> Rewritten:
    """`tokenizer` is `original`, loaded. Tokens from `limit` on are left out: the runner samples
    as many logits as the tokenizer has tokens."""
    document = _below(original, limit) if limit else dict(original)
    before = {part: steps(document.get(part)) for part in _LISTS}
    normalizer = [step for step in before["normalizer"] if step["type"] != "NFC"]
    form = "NFC" if normalizer != before["normalizer"] else None
    splits = [step for step in before["pre_tokenizer"] if step["type"] != "Metaspace"]
    metaspace = next((s for s in before["pre_tokenizer"] if s["type"] == "Metaspace"), None)
    scheme = metaspace and _scheme(metaspace)
    byte_level = any(step["type"] == "ByteLevel" for step in splits)
    decoder = [
        _replace(SPACE, " ") if step["type"] == "Metaspace" else step
        for step in before["decoder"]
        if step["type"] != "Strip"
    ]

    def sought(token: Token) -> str:
        normalize = token.get("normalized") and normalizer and tokenizer.normalizer.normalize_str
        return str(normalize(token["content"]) if normalize else token["content"])

    demoted = _merged_from_other_text(document, byte_level)
    added = [token for token in document["added_tokens"] if token not in demoted]
    needy = [
        t["content"]
        for t in added
        if scheme == "first" or t.get("lstrip") or t.get("rstrip") or sought(t) != t["content"]
    ]
    # Where one token is part of another, the longer wins: so both are found here, longest first.
    inlined = [t for t in added if any(n in t["content"] or t["content"] in n for n in needy)]
    inlined.sort(key=lambda token: -len(token["content"]))
    texts = [token["content"] for token in inlined]

    def spelling(token: Token, index: int) -> str:
        """What stands between its marks: its text, unless a later step would change that."""
        text = token["content"]
        cut = byte_level or re.search(f"[ {SPACE}]", text) or sum(t in text for t in texts) > 1
        return chr(_STAND_INS + index) if cut or sought(token) != text else str(text)

    spelled = {token["id"]: spelling(token, index) for index, token in enumerate(inlined)}

    def mark(token: Token, restarts: bool) -> Step:
        left, right = (_BLANKS * bool(token.get(side)) for side in ("lstrip", "rstrip"))
        pattern = left + re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", sought(token)) + right
        marked = _CUT + spelled[token["id"]] + _CUT + _START * restarts
        return _replace(pattern, marked, "Regex") | {"added_token": token}

    prepends = any(step["type"] == "Prepend" for step in normalizer)
    early = [mark(t, prepends or scheme == "always") for t in inlined if not t.get("normalized")]
    late = [mark(t, scheme == "always") for t in inlined if t.get("normalized")]
    rewritten = [
        part
        for step in normalizer
        for part in (_prepend(step["prepend"]) if early and step["type"] == "Prepend" else [step])
    ]
    rewritten = early + rewritten + late
    if metaspace:
        rewritten += [_replace(" ", SPACE), *_prepend(SPACE, once=True) * (scheme != "never")]
        words = _split(f"{SPACE}[^{SPACE}]*|[^{SPACE}]+", "Isolated", "Regex")
        splits += [words] if metaspace.get("split", True) else []
    if inlined or scheme in ("first", "always"):
        splits.insert(0, _split(_CUT, "Removed"))
    if inlined:
        lead = " " * any(step.get("add_prefix_space") for step in splits)  # each piece gains it
        decoder = (
            _enter(document, added, {n: lead + s for n, s in spelled.items()}, byte_level) + decoder
        )
    document["added_tokens"] = [token for token in added if token["id"] not in spelled]
    if inlined or metaspace:  # else the tokenizers library would put them through the new steps
        document["added_tokens"] = [t | {"normalized": False} for t in document["added_tokens"]]
    for part, after in zip(_LISTS, (rewritten, splits, decoder), strict=True):
        if after != before[part]:
            document[part] = {"type": "Sequence", _LISTS[part]: after} if after else None
    return Rewritten(document, tuple(token["content"] for token in demoted), form)


def _enter(
    document: dict[str, Any], added: Sequence[Token], spelled: dict[int, str], byte_level: bool
) -> list[Step]:
    """Puts the added tokens in the vocabulary. Gives the decoder steps that undo stand-ins."""
    as_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)

    def entry(text: str) -> str:
        return str(as_bytes.pre_tokenize_str(text)[0][0]) if byte_level else text

    keys = {number: entry(text) for number, text in spelled.items()}
    vocab = {text: n for text, n in document["model"]["vocab"].items() if n not in keys}
    # The tokenizers library would number those that stay added anew, if it did not find them here.
    vocab |= {keys.get(token["id"], token["content"]): token["id"] for token in added}
    merges = document["model"]["merges"]
    if gone := document["model"]["vocab"].keys() - vocab.keys():  # no text can reach their merges
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        merges = [pair for pair in pairs if gone.isdisjoint([*pair, "".join(pair)])]
    document["model"] = document["model"] | {
        "vocab": vocab,
        "merges": merges,
        "ignore_merges": True,
    }
    return [
        _replace(keys[token["id"]], entry(token["content"]))
        for token in added
        if spelled.get(token["id"], token["content"]) != token["content"]
    ]


def _below(document: dict[str, Any], limit: int) -> dict[str, Any]:
    vocab = {text: n for text, n in document["model"]["vocab"].items() if n < limit}
    return document | {
        "model": document["model"] | {"vocab": vocab},
        "added_tokens": [token for token in document["added_tokens"] if token["id"] < limit],
        "padding": None,  # its token is the usual one to be added last
    }
