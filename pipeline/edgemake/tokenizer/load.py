"""A model's tokenizer: shipped beside the model, and loaded to turn text into ids and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgemake.engine.task import File, Stage, Task
from edgemake.formats.discover import TOKENIZER_EXTRAS, Files
from edgemake.formats.faults import damaged, reading, refuse
from edgemake.formats.flat.tokenizer import FlatTokenizer, read_pieces
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.files import (
    USE_ANOTHER,
    is_tokenizer_file,
    kind_of,
    read_settings,
    read_text,
    vocabulary_files,
)

if TYPE_CHECKING:
    from edgemake.tokenizer.info import TokenizerInfo

_SHIP = Stage(
    "tokenizer",
    "edgemake.tokenizer.ship:ship",
    ("tokenizers", "sentencepiece"),
    light=True,
)


@dataclass(frozen=True)
class Shipment:
    main_file: str
    limit: int | None


def ship_task(tokenizer: "TokenizerInfo", files: Mapping[str, File]) -> Task:
    """Its result names the file to give ExecuTorch's runner: {"file": NAME}."""
    inputs = {"tokenizer": {name: files[name] for name in tokenizer.files}}
    return Task(_SHIP, Shipment(tokenizer.main_file, tokenizer.limit), inputs)


@dataclass(frozen=True)
class _Codec:
    size: int
    encode: Callable[[str], Sequence[int]]
    decode: Callable[[list[int]], str]
    adds_bos: bool
    named: Mapping[str, str]


class Tokenizer:
    """`adds_bos` says whether the model's texts begin with a BOS. `encode` never adds one."""

    def __init__(self, files: Files, main: str) -> None:
        settings = read_settings(files)
        self._codec = _CODECS[kind_of(main, files[main])](main, files[main])
        self._named = {**self._codec.named, **settings.named}
        self._template = settings.template
        self.size = self._codec.size
        self.adds_bos = self._codec.adds_bos if settings.adds_bos is None else settings.adds_bos

    def encode(self, text: str) -> list[int]:
        return list(self._codec.encode(text))

    def decode(self, ids: Sequence[int]) -> str:
        """Ids past the vocabulary, as a padded model can give, have no text."""
        return self._codec.decode([int(token) for token in ids if 0 <= token < self.size])

    def chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool | None = None
    ) -> str:
        """By default the assistant's turn is opened, unless the last message is the assistant's."""
        from edgemake.tokenizer.chat import render

        if self._template is None:
            raise refuse(
                "the tokenizer has no chat template",
                "use plain text, or build with a chat_template.jinja beside the tokenizer",
            )
        if add_generation_prompt is None:
            add_generation_prompt = not messages or messages[-1].get("role") != "assistant"
        return render(self._template, messages, self._named, prompt=add_generation_prompt)


def load_tokenizer(source: Path | Files) -> Tokenizer:
    """From a tokenizer's file, its folder or its file set."""
    with reading():
        if isinstance(source, Mapping):
            files = {name: path for name, path in source.items() if is_tokenizer_file(name)}
        elif source.is_dir():
            files = {path.name: path for path in source.iterdir() if is_tokenizer_file(path.name)}
        else:
            beside = (source.with_name(name) for name in TOKENIZER_EXTRAS)
            files = {path.name: path for path in beside if path.is_file()} | {source.name: source}
        if not (names := vocabulary_files(files)):
            place = source if isinstance(source, Path) else "the checkpoint"
            raise refuse(f"{place} has no tokenizer", USE_ANOTHER)
        return Tokenizer(files, names[0])


def _huggingface(name: str, path: Path) -> _Codec:
    import tokenizers

    text = read_text(name, path)
    try:
        model = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower class
        raise damaged(name, f"the tokenizers library cannot load it ({error})") from error
    model.no_truncation()  # training leaves these two in the file
    model.no_padding()

    def encode(text: str) -> Sequence[int]:
        return list(model.encode(text, add_special_tokens=False).ids)

    lead = " " * (model.decode(encode("a")) == " a")  # the space that encoding puts first

    def decode(ids: list[int]) -> str:
        return str(model.decode(ids, skip_special_tokens=False)).removeprefix(lead)

    adds_bos = model.encode("a").ids[:1] != encode("a")[:1]
    size = max(model.get_vocab().values()) + 1
    known = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    named = {key: text for key, text in known.items() if model.token_to_id(text) is not None}
    return _Codec(size, encode, decode, adds_bos, named)


def _sentencepiece(name: str, path: Path) -> _Codec:
    model = vocabularies.read_sentencepiece(name, path)
    ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
    named = {key: model.id_to_piece(number) for key, number in ids.items() if number >= 0}
    return _Codec(model.vocab_size(), model.encode, model.decode, "bos_token" in named, named)


def _tiktoken(name: str, path: Path) -> _Codec:
    import tiktoken

    ranks, specials = vocabularies.read_ranks(name, path), vocabularies.TIKTOKEN_SPECIALS
    model = tiktoken.Encoding(
        name,
        pat_str=vocabularies.TIKTOKEN_PATTERN,
        mergeable_ranks=ranks,
        special_tokens={text: number for number, text in enumerate(specials, len(ranks))},
    )
    named = {"bos_token": specials[0], "eos_token": specials[1]}
    return _Codec(
        model.n_vocab,
        lambda text: model.encode(text, allowed_special="all"),
        model.decode,
        True,
        named,
    )


def _llama2c(name: str, path: Path) -> _Codec:
    model = FlatTokenizer(read_pieces(path))
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return _Codec(model.size, model.encode, model.decode, True, named)


_CODECS = {
    "huggingface": _huggingface,
    "sentencepiece": _sentencepiece,
    "tiktoken": _tiktoken,
    "llama2c": _llama2c,
}
