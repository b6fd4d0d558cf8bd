"""What older releases of ExecuTorch misread in a tokenizer.json."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from edgemake.formats.discover import Files
from edgemake.tokenizer.info import TokenizerInfo
from edgemake.tokenizer.vocabularies import steps

ALL_READ_FROM = "1.4"
_JOINED = "a tokenizer.json with each merge as one text"


def shipped_needs(document: Mapping[str, Any]) -> dict[str, str]:
    """Each with the release that reads it. Older ones fail to load it, or give other ids."""
    of_bytes = [s for s in steps(document.get("pre_tokenizer")) if s.get("type") == "ByteLevel"]
    added = sorted(token["content"] for token in document["added_tokens"])
    found = {
        (_JOINED, "1.1"): any(isinstance(m, str) for m in document["model"].get("merges", [])[:1]),
        ("a SentencePiece-style tokenizer.json", "1.2"): not of_bytes,
        # Older ones cut each word again by GPT-2's pattern.
        ("a tokenizer.json with its own pattern for words", ALL_READ_FROM): any(
            step.get("use_regex") is False for step in of_bytes
        ),
        # Older ones may take the shorter.
        ("an added token that begins with another", ALL_READ_FROM): any(
            longer.startswith(shorter) for shorter, longer in pairwise(added)
        ),
    }
    return dict(need for need, applies in found.items() if applies)


def expected_needs(tokenizer: TokenizerInfo, files: Files) -> dict[str, str]:
    """What shipping it in another form cannot avoid. This loads the whole tokenizer."""
    from edgemake.tokenizer.convert import convert
    from edgemake.tokenizer.runner_form import for_runner

    own = {name: files[name] for name in tokenizer.files}
    converted, original = convert(own, tokenizer.main_file, tokenizer.built_by)
    if not converted:
        return {}
    needs = shipped_needs(for_runner(original, converted, tokenizer.limit).document)
    return {what: since for what, since in needs.items() if what != _JOINED}


def with_paired_merges(document: Mapping[str, Any]) -> dict[str, Any]:
    """The same tokenizer, as 1.0 reads it rightly."""
    merges = [m.split(" ") if isinstance(m, str) else m for m in document["model"]["merges"]]
    return {**document, "model": document["model"] | {"merges": merges}}
