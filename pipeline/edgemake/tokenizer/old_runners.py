"""What older releases of ExecuTorch misread in a tokenizer.json."""

from collections.abc import Mapping
from typing import Any

from edgemake.formats.discover import Files
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.info import TokenizerInfo

# Each with the release that reads it. Older ones fail to load it, or give other ids in silence.
_PIECES = {"a SentencePiece-style tokenizer.json": "1.2"}
_JOINED = {"a tokenizer.json with each merge as one text": "1.1"}


def _of_steps(document: Mapping[str, Any]) -> dict[str, str]:
    steps = vocabularies.steps(document.get("pre_tokenizer"))
    return {} if any(step.get("type") == "ByteLevel" for step in steps) else _PIECES


def shipped_needs(document: Mapping[str, Any]) -> dict[str, str]:
    joined = any(isinstance(merge, str) for merge in document["model"].get("merges", [])[:1])
    return _of_steps(document) | (_JOINED if joined else {})


def foreseen_needs(tokenizer: TokenizerInfo, files: Files) -> dict[str, str]:
    """What shipping it in another form cannot avoid."""
    name = tokenizer.main_file
    if tokenizer.kind == "tiktoken" or vocabularies.is_split(name):
        return {}
    if tokenizer.kind != "huggingface":
        return _PIECES
    return _of_steps(vocabularies.read_document(name, files[name], merges=False))


def with_paired_merges(document: Mapping[str, Any]) -> dict[str, Any]:
    """The same tokenizer, as 1.0 reads it rightly."""
    merges = [m.split(" ") if isinstance(m, str) else m for m in document["model"]["merges"]]
    return {**document, "model": document["model"] | {"merges": merges}}
