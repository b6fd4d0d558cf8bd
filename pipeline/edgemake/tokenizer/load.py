"""A model's tokenizer: shipped beside the model, and loaded to turn text into ids and back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgemake.engine.step import File, Stage, Step
from edgemake.errors import refuse
from edgemake.formats.discover import TEMPLATE_FOLDER, TOKENIZER_EXTRAS, Files
from edgemake.formats.faults import reading
from edgemake.formats.flat.tokenizer import BOS, FlatTokenizer, read_pieces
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
    ("tokenizers", "sentencepiece", "tiktoken"),
    light=True,
)


@dataclass(frozen=True)
class Shipment:
    main_file: str
    limit: int | None
    built_by: str | None
    paired_merges: bool = False  # for ExecuTorch 1.0


def ship_step(
    tokenizer: "TokenizerInfo", files: Mapping[str, File], *, paired_merges: bool = False
) -> Step:
    """Its result has the "file" to give ExecuTorch's runner, and the manifest's "prompt"."""
    inputs = {"tokenizer": {name: files[name] for name in tokenizer.files}}
    params = Shipment(tokenizer.main_file, tokenizer.limit, tokenizer.built_by, paired_merges)
    return Step(_SHIP, params, inputs)


@dataclass(frozen=True)
class _Codec:
    size: int
    encode: Callable[[str], Sequence[int]]
    decode: Callable[[list[int]], str]
    bos_id: int | None  # that opens a text
    named: Mapping[str, str]
    added: Mapping[int, str] = field(default_factory=dict)
    special: frozenset[int] = frozenset()  # the added tokens that are no words


class Tokenizer:
    """`bos_id` opens each plain text, if `adds_bos`. `encode` never adds it.

    `converted` is what `convert` made of the file `main`, to use in its place.
    """

    def __init__(self, files: Files, main: str, converted: Any = None) -> None:
        settings, kind = read_settings(files), kind_of(main, files[main])
        adds_bos = settings.adds_bos
        if converted or kind == "huggingface":
            self._codec, adds_bos = _huggingface(files, main, converted), None
        else:
            self._codec = _CODECS[kind](main, files[main])
        self.named = {**self._codec.named, **settings.named}
        self.template = settings.template
        self.response_template = settings.config.get("response_template")
        self.size, self.added = self._codec.size, self._codec.added
        self.special = self._codec.special
        self.bos_id = None if adds_bos is False else self._codec.bos_id
        if adds_bos and self.bos_id is None:
            named = self.encode(self.named.get("bos_token", ""))
            self.bos_id = named[0] if len(named) == 1 else None
        self.adds_bos = self.bos_id is not None

    def opened(self, ids: Sequence[int]) -> list[int]:
        """`ids` as the start of a plain text: with one BOS, if texts have one."""
        return [*ids] if self.bos_id is None or self.bos_id in ids[:1] else [self.bos_id, *ids]

    def encode(self, text: str) -> list[int]:
        return list(self._codec.encode(text))

    def decode(self, ids: Sequence[int]) -> str:
        """Ids past the vocabulary, as a padded model can give, have no text."""
        return self._codec.decode([int(token) for token in ids if 0 <= token < self.size])

    def stream(self, ids: Iterable[int], *, continuing: bool = False) -> Iterator[str]:
        """The text of `ids` as they come, in whole characters. A last one that is cut is left out.

        A text's first token loses the space that encoding gave it, unless it is `continuing` one.
        """
        anchor = self.encode("a")
        before, pending = anchor * continuing, []
        for token in ids:
            pending.append(token)
            text = self.decode(before + pending).removeprefix(self.decode(before))
            if not text.endswith("\ufffd"):
                yield text
                before, pending = anchor, []
        if pending and (rest := text.rstrip("\ufffd")):
            yield rest

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool | None = None,
        arguments: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> str:
        """By default the assistant's turn is opened, unless the last message is the assistant's.

        `arguments` are more variables for the template, such as enable_thinking. Without `now`,
        a template that tells the date gets a fixed one, so that a cached stage does not vary.
        """
        from edgemake.tokenizer.chat import render

        if self.template is None:
            raise refuse(
                "the tokenizer has no chat template",
                "use plain text, or build with a chat_template.jinja beside the tokenizer",
            )
        if add_generation_prompt is None:
            add_generation_prompt = not messages or messages[-1].get("role") != "assistant"
        return render(
            self.template,
            messages,
            self.named,
            prompt=add_generation_prompt,
            arguments=arguments,
            now=now,
        )


def load_tokenizer(source: Path | Files) -> Tokenizer:
    """From a tokenizer's file, its folder or its file set."""
    with reading():
        if isinstance(source, Mapping):
            files = {name: path for name, path in source.items() if is_tokenizer_file(name)}
        elif source.is_dir():
            paths = (*source.iterdir(), *(source / TEMPLATE_FOLDER).glob("*"))
            files = {path.name: path for path in paths if is_tokenizer_file(path.name)}
        else:
            beside = (source.with_name(name) for name in TOKENIZER_EXTRAS)
            files = {path.name: path for path in beside if path.is_file()} | {source.name: source}
        if not (names := vocabulary_files(files)):
            place = source if isinstance(source, Path) else "the checkpoint"
            raise refuse(f"{place} has no tokenizer", USE_ANOTHER)
        return Tokenizer(files, names[0])


def _huggingface(files: Files, name: str, converted: Any) -> _Codec:
    from edgemake.tokenizer.convert import convert, parse

    if not converted and vocabularies.is_split(name):
        converted, _ = convert(files, name)
    model = converted or parse(name, read_text(name, files[name]))

    def encode(text: str) -> Sequence[int]:
        return list(model.encode(text, add_special_tokens=False).ids)

    lead = " " * (model.decode(encode("a")) == " a")  # the space that encoding puts first

    def decode(ids: list[int]) -> str:
        return str(model.decode(ids, skip_special_tokens=False)).removeprefix(lead)

    first = model.encode("a").ids[:1]
    bos_id = first[0] if first != encode("a")[:1] else None
    size = max(model.get_vocab().values()) + 1
    known = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    named = {key: text for key, text in known.items() if model.token_to_id(text) is not None}
    tokens = sorted(model.get_added_tokens_decoder().items())
    added = {number: token.content for number, token in tokens}
    special = frozenset(number for number, token in tokens if token.special)
    return _Codec(size, encode, decode, bos_id, named, added, special)


def _sentencepiece(name: str, path: Path) -> _Codec:
    model = vocabularies.read_sentencepiece(name, path)
    ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
    named = {key: model.id_to_piece(number) for key, number in ids.items() if number >= 0}
    bos_id = model.bos_id() if "bos_token" in named else None
    return _Codec(model.vocab_size(), model.encode, model.decode, bos_id, named)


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
        len(ranks),
        named,
        dict(enumerate(specials, len(ranks))),
    )


def _llama2c(name: str, path: Path) -> _Codec:
    model = FlatTokenizer(read_pieces(path))
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return _Codec(model.size, model.encode, model.decode, BOS, named)


_CODECS = {
    "sentencepiece": _sentencepiece,
    "tiktoken": _tiktoken,
    "llama2c": _llama2c,
}
