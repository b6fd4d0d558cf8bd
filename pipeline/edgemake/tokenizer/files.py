"""Which files make up a tokenizer, which kind each is, and what the small ones beside it say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from edgemake.errors import refuse
from edgemake.formats.discover import TOKENIZER_EXTRAS, TOKENIZERS, TOOL_TEMPLATE, Files, bare
from edgemake.formats.fields import INDEX, as_flag
from edgemake.formats.flat.tokenizer import looks_like_tokenizer
from edgemake.formats.json_file import read_bytes, read_json
from edgemake.formats.sniff import container, excerpt, read_head
from edgemake.text import decode

Kind = Literal["huggingface", "sentencepiece", "tiktoken", "llama2c"]

MAX_TOKENIZER_BYTES = 128 << 20  # Llama 3's tokenizer.json has 17 MB
MERGES = "merges.txt"
_NAMED = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_IF_TOOLS = "{# tool_use, or else default #}{% if tools %}"
USE_ANOTHER = "set source.tokenizer to the model's tokenizer.json or tokenizer.model"


@dataclass(frozen=True)
class Settings:
    """From tokenizer_config.json and its like. `named` has bos_token, eos_token and so on."""

    named: Mapping[str, str]
    added: Mapping[int, Mapping[str, Any]]  # each has a "content", and may have flags
    special: tuple[Mapping[str, Any], ...]  # the same for those that are named, and have no id
    template: str | None
    config: Mapping[str, Any]

    def flag(self, key: str) -> bool | None:
        return as_flag(self.config.get(key))

    @property
    def lists_added(self) -> bool:
        return isinstance(self.config.get("added_tokens_decoder"), dict)

    @property
    def tokenizer_class(self) -> str | None:
        return str(self.config.get("tokenizer_class") or "").removesuffix("Fast") or None

    @property
    def adds_bos(self) -> bool | None:
        """For a vocabulary that is no tokenizer.json. In transformers, an unstated flag is off."""
        stated = self.flag("add_bos_token")
        return bool(stated) if self.tokenizer_class else stated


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

    def template(name: str) -> str | None:
        return read_text(names[name], files[names[name]], 1 << 20) if name in names else None

    config = document("tokenizer_config.json")
    if not isinstance(listed := config.get("added_tokens_decoder"), dict):  # as older ones saved it
        config |= document("special_tokens_map.json")
    tokens = {k: v for k, v in config.items() if k.endswith("_token") and not k.startswith("add_")}
    tokens = dict.fromkeys(_NAMED) | tokens
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    tokens |= extra if isinstance(extra, dict) else {}
    special = tuple(
        _as_token(token) | {"special": True}
        for token in (*tokens.values(), *(extra if isinstance(extra, list) else ()))
        if _content(token)
    )
    if not isinstance(listed, dict):
        texts = {token["content"] for token in special}
        numbered = document("added_tokens.json").items()
        listed = {str(n): {"content": text, "special": text in texts} for text, n in numbered}
    added = {INDEX.read(n): _as_token(token) for n, token in listed.items() if _content(token)}
    templates = {"default": template("chat_template.jinja"), "tool_use": template(TOOL_TEMPLATE)}
    if not any(templates.values()):
        stated = config.get("chat_template") or document("chat_template.json").get("chat_template")
        templates = _by_name(stated)
    return Settings(
        {key: text for key, token in tokens.items() if (text := _content(token))},
        {number: token for number, token in added.items() if number is not None},
        special,
        _joined(templates.get("default"), templates.get("tool_use")),
        config,
    )


def _as_token(token: Any) -> dict[str, Any]:
    return token if isinstance(token, dict) else {"content": token}


def _content(token: Any) -> str | None:
    text = _as_token(token).get("content")
    return text if isinstance(text, str) else None


def _by_name(stated: Any) -> dict[str, str | None]:
    """A config has one template, or several with names."""
    if isinstance(stated, list):
        stated = {str(e.get("name")): e.get("template") for e in stated if isinstance(e, dict)}
    named = stated if isinstance(stated, dict) else {"default": stated}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _joined(default: str | None, for_tools: str | None) -> str | None:
    """One template that chooses as transformers does, since apps take only one."""
    if not for_tools or _IF_TOOLS in (default or ""):
        return default
    default = default or "{{ raise_exception('it is only for chats with tools') }}"
    # Jinja drops a template's last line break, and the first after a tag.
    first, second = (re.sub(r"\r?\n\Z", "", text) + '{{ "" }}' for text in (for_tools, default))
    return _IF_TOOLS + "\n" + first + "{% else %}\n" + second + "{% endif %}"
