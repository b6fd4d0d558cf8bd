"""Pictures with text, through the methods that ExecuTorch's multimodal runner calls."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from edgemake.evaluate.examples import Example, chat_example, read_examples
from edgemake.evaluate.grading import MATCHES
from edgemake.evaluate.grading import Answer as Marked
from edgemake.evaluate.metrics import AGREEMENT, ANSWER_KL, EXACT_MATCH, SPEED, Metric
from edgemake.families.common.media import Seeing
from edgemake.formats.faults import refuse
from edgemake.graph.spec import DECODER, Floats
from edgemake.runtime.generate import multimodal_text
from edgemake.tasks.common.figures import figure
from edgemake.tasks.common.program import RUNNER
from edgemake.tasks.common.protocol import Attempt, Call, Request, Setup, Started
from edgemake.tasks.common.verify import fail
from edgemake.tasks.media import pictures
from edgemake.tasks.media.pictures import Piece
from edgemake.tasks.media.program import follow, longs, write
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

Turns = Sequence[Mapping[str, Any]]

_OWN = Path(__file__).with_name("media") / "shapes" / "shapes.jsonl"
_MARK = "<image>"  # a picture's place in a message
_FORM = 'write one JSON object a line, with the path of an "image", a "prompt" and a "completion"'
_QUESTION, _SECOND = "What is in this picture?", "The old bridge was closed."
_PROBED = 8  # tokens


@dataclass(frozen=True)
class Described:
    """In `prompt_ids`, the image token stands for each row of a tile. `cut` says that the text had
    not ended at its limit."""

    text: str
    prompt_ids: tuple[int, ...]
    new_tokens: int
    cut: bool
    runner: str

    def lines(self) -> Iterator[str]:
        yield self.text


def _typed(turns: Turns, count: int) -> list[dict[str, Any]]:
    """As a processor's template takes them. Pictures without a mark open the last turn."""
    if not all(isinstance(turn.get("content"), str) for turn in turns):
        raise refuse("a message's content is no string", f"write {_MARK} for a picture's place")
    texts = [turn["content"] for turn in turns]
    if not (marks := sum(text.count(_MARK) for text in texts)):
        texts[-1] = _MARK * count + texts[-1]
    elif marks != count:
        message = f"the text has {marks} of {_MARK}, for {count} pictures"
        raise refuse(message, f"write one {_MARK} for each picture, or none")

    def parts(text: str) -> list[dict[str, str]]:
        found = filter(None, re.split(f"({_MARK})", text)) if text else [text]
        return [{"type": "image"} if p == _MARK else {"type": "text", "text": p} for p in found]

    return [{**turn, "content": parts(text)} for turn, text in zip(turns, texts, strict=True)]


def _pieces(setup: Setup, tokenizer: Tokenizer, turns: Turns, images: Sequence[Any]) -> list[Piece]:
    """Texts and tiles in turn."""
    how: Seeing = setup.preprocessing
    first, *after = tokenizer.chat(_typed(turns, len(images)), True).split(how.image_token)
    if len(after) != len(images):
        message = f"the chat template writes {len(after)} of the {len(images)} pictures"
        raise refuse(message, "give pictures only in the user's turns")
    found: list[Piece] = [first]
    for image, text in zip(images, after, strict=True):
        found += [*pictures.pieces_of(image, how), text]
    runs = itertools.groupby(found, lambda piece: isinstance(piece, str))
    return [
        each for is_text, run in runs for each in (["".join(map(str, run))] if is_text else run)
    ]


def _ids(setup: Setup, tokenizer: Tokenizer, pieces: Sequence[Piece], room: int = 0) -> list[int]:
    """Raises InputError unless the context holds them, and `room` more."""
    tile = setup.preprocessing.image_token * setup.preprocessing.tile_tokens
    ids = tokenizer.encode("".join(each if isinstance(each, str) else tile for each in pieces))
    if (length := len(ids) + room) > setup.context:
        message = (
            f"the text and its pictures have {length} tokens, over the context's {setup.context}"
        )
        raise refuse(message, "shorten it, or build with a larger export.context_length")
    return ids


def _start(call: Call, tokenizer: Tokenizer, pieces: Sequence[Piece]) -> Started:
    """A call of the decoder for each piece, as the runner makes."""

    def feed(token: int, position: int) -> Floats:
        return call(DECODER, call("token_embedding", longs([token])), longs(position))

    position = 0
    for piece in pieces:
        if isinstance(piece, str):
            rows = call("token_embedding", longs(tokenizer.encode(piece)))
        else:
            rows = call("vision_encoder", piece)
        logits, position = call(DECODER, rows, longs(position)), position + rows.shape[1]
    return Started(logits, position, position, feed)


def _probe(setup: Setup, tokenizer: Tokenizer) -> list[Piece]:
    whole = replace(setup, preprocessing=replace(setup.preprocessing, do_image_splitting=False))
    turns, image = [{"role": "user", "content": _QUESTION}], _OWN.with_name("1.png")
    _ids(
        whole,
        tokenizer,
        found := _pieces(whole, tokenizer, turns, [pictures.read_picture(image)]),
        3,
    )
    return found


def _path_of(item: Any) -> str:
    path = item.get("path") or item.get("image") if isinstance(item, dict) else item
    if not (path and isinstance(path, str)):
        raise refuse("a picture of this line has no path", _FORM)
    return path


def _example(line: int, record: Mapping[str, Any]) -> Example:
    """Paths are under "image" or "images", or in the messages' typed parts."""
    listed = record.get("images", record.get("image", []))
    paths = [*map(_path_of, listed if isinstance(listed, list) else [listed])]

    def text_of(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "image":
            has_own = any(part.get(key) for key in ("path", "image", "url"))
            paths.extend([_path_of(part)] if has_own else [])
        elif kind != "text" or not isinstance(part.get("text"), str):
            raise refuse("a part of a message is neither a text nor an image", _FORM)
        return _MARK if kind == "image" else str(part["text"])

    def plain(turn: Any) -> Any:
        is_typed = isinstance(turn, dict) and isinstance(turn.get("content"), list)
        return turn | {"content": "".join(map(text_of, turn["content"]))} if is_typed else turn

    chats = (key for key in ("messages", "prompt", "completion") if type(record.get(key)) is list)
    found = chat_example(line, {**record, **{key: [*map(plain, record[key])] for key in chats}})
    if found.arguments:
        raise refuse("tools and a template's arguments do not apply to pictures", "remove them")
    return replace(found, media=tuple(paths))


def _asked(
    setup: Setup, tokenizer: Tokenizer, example: Example, media: list[Path]
) -> tuple[list[Piece], list[int]]:
    """The prompt, and the wanted answer's ids as training would have put them after it."""
    wanted, turns = example.wanted.strip(), _typed(example.turns, len(media))
    answered = [*turns, {"role": "assistant", "content": [{"type": "text", "text": wanted}]}]
    rest = tokenizer.chat(answered, False)[len(tokenizer.chat(turns, True)) :]
    answer = tokenizer.encode(rest[: len(rest) - len(rest.lstrip())] + wanted)
    pieces = _pieces(setup, tokenizer, example.turns, [*map(pictures.read_picture, media)])
    _ids(setup, tokenizer, pieces, len(answer))
    return pieces, answer


@dataclass(frozen=True)
class Vision:
    TITLE: ClassVar[str] = "a model of images and text"
    HUB_TAG: ClassVar[str] = "image-text-to-text"
    SCHEME: ClassVar[str] = "8da8w"
    METRICS: ClassVar[tuple[Metric, ...]] = (ANSWER_KL, AGREEMENT, EXACT_MATCH, SPEED)
    SLACK: ClassVar[float] = 1.5
    KEYS: ClassVar[tuple[str, ...]] = ("quant.classifier", "eval.match", "eval.max_new_tokens")
    OPTIONS: ClassVar[tuple[str, ...]] = (
        *("prompt", "image", "chat", "system", "messages", "match"),
        *("max_new_tokens", "temperature", "top_p", "seed"),
    )
    SETTINGS: ClassVar[type] = Seeing

    def run(self, call: Call, setup: Setup, tokenizer: Tokenizer, request: Request) -> Described:
        turns = [*request.turns]
        if request.prompt is not None or not turns or turns[-1].get("role") != "user":
            text = request.text.encode(errors="replace").decode()
            turns.append({"role": "user", "content": text})
        pieces = _pieces(setup, tokenizer, turns, [*map(pictures.read_picture, request.media)])
        prompt, choose = _ids(setup, tokenizer, pieces), request.sampling.chooser()
        ids, cut = write(_start(call, tokenizer, pieces), setup, request.max_new_tokens, choose)
        return Described(tokenizer.decode(ids).strip(), tuple(prompt), len(ids), cut, RUNNER)

    def probe(self, call: Call, setup: Setup, tokenizer: Tokenizer) -> Started:
        return _start(call, tokenizer, _probe(setup, tokenizer))

    def exercise(self, call: Call, setup: Setup, tokenizer: Tokenizer) -> None:
        follow(self.probe(call, setup, tokenizer), setup, tokenizer.encode(_SECOND)[:3])
        follow(_start(call, tokenizer, [_SECOND]), setup, tokenizer.encode(_QUESTION)[:1])

    def on_runner(
        self, call: Call, setup: Setup, model: Path, tokenizer: Path
    ) -> tuple[list[str], list[str]]:
        own = load_tokenizer(tokenizer)
        started = _start(call, own, pieces := _probe(setup, own))
        most = min(_PROBED, setup.context - started.position)
        wanted = own.decode(write(started, setup, most)[0])
        text, count = multimodal_text(model, tokenizer, pieces, most)
        if count != started.position:
            fail(f"the multimodal runner reads {count} tokens, not {started.position}")
        # It prints an eos token too, and leaves out a byte that is no whole character.
        got, expected = (re.sub("[^!-~]", "", each) for each in (text, wanted))
        if not got.startswith(expected):
            fail(f"the multimodal runner writes {text!r}, not {wanted!r}")
        return [
            "the C++ multimodal runner reads a picture and a prompt, and writes the same text"
        ], []

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, match, parse=_example, form=_FORM)

    def own_examples(self) -> Path:
        return _OWN

    def check_example(
        self, setup: Setup, tokenizer: Callable[[], Tokenizer], example: Example, media: list[Path]
    ) -> None:
        for path in media:
            with pictures.opened(path):
                pass
        # The least that it can take: each picture as one tile.
        text = tokenizer().chat(_typed(example.turns, len(media)), True) + example.wanted
        _ids(setup, tokenizer(), [text], len(media) * setup.preprocessing.tile_tokens)

    def attempt(
        self, call: Call, setup: Setup, tokenizer: Tokenizer, example: Example, media: list[Path]
    ) -> Attempt:
        pieces, answer = _asked(setup, tokenizer, example, media)
        started = _start(call, tokenizer, pieces)
        rows = np.concatenate(follow(started, setup, answer)).astype(np.float64)
        rows -= rows.max(1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(1, keepdims=True))
        ids, cut = write(started, setup, setup.max_new_tokens or 2 * len(answer) + 32)
        return Attempt(tokenizer.decode(ids).strip(), cut, rows)

    def is_right(self, setup: Setup, text: str, wanted: str) -> bool:
        return MATCHES[setup.match](text, wanted.strip())

    def measure(self, setup: Setup, marked: Sequence[Marked], is_own: bool) -> dict[str, float]:
        agrees = MATCHES["json" if setup.match == "json" else "exact"]
        floats = [(each, each.float_answer) for each in marked if each.float_answer is not None]
        found = figure(AGREEMENT, [agrees(each.answer, exact) for each, exact in floats])
        if not is_own:
            found |= figure(EXACT_MATCH, [each.right for each in marked])
            found |= figure(EXACT_MATCH.of_float, [bool(each.float_right) for each, _ in floats])
        return found

    def usage(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        model, how = manifest["model"], Seeing(**manifest["model"]["preprocessing"])
        before, _, after = how.chat_format.partition(how.image_token)
        edge, dim, after = how.tile_edge, model["dim"], how.after_whole + after
        tokens = model["vocab_size"]
        table = {
            "Picture": f"upright RGB on white, resized to {edge} by {edge}; each value is "
            f"(byte × {how.rescale_factor:.6g} − {list(how.image_mean)}) / {list(how.image_std)}",
            "`vision_encoder`": f"float32 [1, 3, {edge}, {edge}] to [1, {how.tile_tokens}, {dim}]",
            "`token_embedding`": f"ids [1, T] to [1, T, {dim}]",
            "`text_decoder`": f"either's rows and a position [1] to logits [1, {tokens}]",
        }
        if how.do_image_splitting:
            table["Tiles"] = (
                f"Tiles come before the whole picture. Resize its longer edge to "
                f"{how.longest_edge}, and both up to multiples of {edge}. Feed each tile after "
                f"`{how.before_tile}`, counting from 1, with a newline after each row, and one "
                "more after the last"
            )
        values = {"before": before + how.before_whole, "after": after.replace("{user}", _QUESTION)}
        sizes = {"edge": edge, "longest": how.longest_edge, "filter": how.resample}
        scaling = {"scale": how.rescale_factor, "mean": [*how.image_mean], "std": [*how.image_std]}
        return table, {**values, **sizes, **scaling}


TASK = Vision()
