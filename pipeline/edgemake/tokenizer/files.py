"""Which files make up a tokenizer, which kind each is, and what the small ones beside it say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from edgemake.formats.discover import TOKENIZER_EXTRAS, TOKENIZERS, Files, bare
from edgemake.formats.faults import refuse
from edgemake.formats.fields import INDEX, as_flag
from edgemake.formats.flat.tokenizer import looks_like_tokenizer
from edgemake.formats.json_file import read_bytes, read_json
from edgemake.formats.sniff import container, excerpt, read_head
from edgemake.text import decode

Kind = Literal["huggingface", "sentencepiece", "tiktoken", "llama2c"]

MAX_TOKENIZER_BYTES = 128 << 20  # Llama 3's tokenizer.json has 17 MB
MERGES = "merges.txt"
USE_ANOTHER = "set source.tokenizer to the model's tokenizer.json or tokenizer.model"


@dataclass(frozen=True)
class Settings:
    """From tokenizer_config.json and its like. `named` has bos_token, eos_token and so on."""

    named: Mapping[str, str]
    added: Mapping[int, Mapping[str, Any]]  # each has a "content", and may have flags
    adds_bos: bool | None
    template: str | None
    tokenizer_class: str | None
    legacy: bool | None
    prefix_space: bool | None


def vocabulary_files(files: Files) -> list[str]:
    """The files that should hold a vocabulary, the most exact form first."""
    order = {name: rank for rank, name in enumerate(TOKENIZERS)}
    names = (name for name in files if bare(name) not in TOKENIZER_EXTRAS)
    return sorted(names, key=lambda name: (order.get(bare(name), 1.5), name))


def is_tokenizer_file(name: str) -> bool:
    return name in (*TOKENIZERS, *TOKENIZER_EXTRAS) or name.endswith(".tiktoken")


def kind_of(name: str, path: Path) -> Kind:
    head = read_head(name, path)
    if container(head) == "json":
        return "huggingface"
    if re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* [0-9]+\r?\n", head):
        return "tiktoken"
    if re.match(rb"\n.\n", head, re.DOTALL):  # the tags of the first piece, and of its text
        return "sentencepiece"
    if looks_like_tokenizer(path):
        return "llama2c"
    message = f"{name} is not a tokenizer: not tokenizer.json, SentencePiece or tiktoken"
    raise refuse(message, USE_ANOTHER, excerpt(head))


def read_text(name: str, path: Path, limit: int = MAX_TOKENIZER_BYTES) -> str:
    try:
        return decode(read_bytes(name, path, limit))
    except UnicodeDecodeError as error:
        raise refuse(f"{name} is not UTF-8 text", "save it as UTF-8") from error


def read_settings(files: Files) -> Settings:
    names = {bare(name): name for name in files}

    def document(name: str) -> dict[str, Any]:
        return read_json(names[name], files[names[name]]) if name in names else {}

    config = document("special_tokens_map.json") | document("tokenizer_config.json")
    texts = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
    listed = config.get("added_tokens_decoder")
    pairs = [(number, text) for text, number in document("added_tokens.json").items()]
    pairs += listed.items() if isinstance(listed, dict) else ()
    added = {INDEX.read(n): t if isinstance(t, dict) else {"content": t} for n, t in pairs}
    template = _default(config.get("chat_template"))
    template = template or _default(document("chat_template.json").get("chat_template"))
    if name := names.get("chat_template.jinja"):
        template = read_text(name, files[name], 1 << 20)
    return Settings(
        {key: text for key, text in texts.items() if text and not key.startswith("add_")},
        {n: token for n, token in added.items() if n is not None and _content(token)},
        as_flag(config.get("add_bos_token")),
        template,
        str(config.get("tokenizer_class") or "").removesuffix("Fast") or None,
        as_flag(config.get("legacy")),
        as_flag(config.get("add_prefix_space")),
    )


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _default(template: Any) -> str | None:
    """A config has one template, or a list of named ones."""
    for entry in template if isinstance(template, list) else ():
        if isinstance(entry, dict) and entry.get("name") == "default":
            template = entry.get("template")
    return template if isinstance(template, str) else None
