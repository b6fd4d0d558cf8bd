"""Pictures with text, through the methods that ExecuTorch's multimodal runner calls."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgemake.errors import fail, refuse
from edgemake.evaluate.examples import Example, chat_example, read_examples
from edgemake.evaluate.grading import MATCHES, is_right
from edgemake.evaluate.metrics import AGREEMENT, ANSWER_KL, EXACT_MATCH, SPEED
from edgemake.evaluate.statistics import share
from edgemake.families.common.media import TileSettings
from edgemake.formats.picture import opened, read_picture
from edgemake.graph.spec import DECODER, Floats
from edgemake.results import Result
from edgemake.routes.protocol import Checked
from edgemake.runtime.generate import multimodal_text
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common import pictures
from edgemake.tasks.common.figures import figure, share_right
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request, Started
from edgemake.tasks.common.pictures import Piece
from edgemake.tasks.common.prompting import Gated, prompt_facts, shared_by
from edgemake.tasks.common.usage import TEMPLATES
from edgemake.tasks.common.writing import TOO_LONG, WritingTask, follow, longs, stopping_rows, write
from edgemake.tokenizer.conversations import conversation

if TYPE_CHECKING:
    from edgemake.verify.judge import Verdict

Turns = Sequence[Mapping[str, Any]]

_OWN = Path(__file__).with_name("common") / "shapes" / "shapes.jsonl"
_NO_ARGUMENTS = "tools and a template's arguments do not apply to pictures", "remove them"
_MARK = "<image>"  # a picture's place in a message
_FORM = 'write one JSON object a line, with the path of an "image", a "prompt" and a "completion"'
_QUESTION, _SECOND = "What is in this picture?", "The old bridge was closed."
_PROBED = 8  # tokens


@dataclass(frozen=True)
class Described(Result):
    """An answer about pictures.

    `prompt_ids` has the image token once for each embedding of a tile. `cut` is true if the answer
    had not ended at its limit.
    """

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


def _seeing(model: LoadedModel) -> TileSettings:
    return TileSettings(**model.settings["preprocessing"])


def _pieces(model: LoadedModel, turns: Turns, paths: Sequence[Any], **other: Any) -> list[Piece]:
    """Texts and tiles in turn. `other` replaces some of the model's settings."""
    how, images = replace(_seeing(model), **other), [read_picture(Path(p)) for p in paths]
    first, *after = model.tokenizer.chat(_typed(turns, len(images)), True).split(how.image_token)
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


def _ids(model: LoadedModel, pieces: Sequence[Piece], room: int = 0) -> list[int]:
    """Raises InputError unless the context holds them, and `room` more."""
    tile, setup = _seeing(model).image_token * _seeing(model).tile_tokens, model.setup
    ids = model.tokenizer.encode(
        "".join(each if isinstance(each, str) else tile for each in pieces)
    )
    if (length := len(ids) + room) > setup.context:
        message = (
            f"the text and its pictures have {length} tokens, over the context's {setup.context}"
        )
        raise refuse(message, "shorten it, or build with a larger export.context_length")
    return ids


def _start(model: LoadedModel, pieces: Sequence[Piece]) -> Started:
    """A call of the decoder for each piece, as the runner makes."""
    call, tokenizer = model.call, model.tokenizer

    def feed(token: int, position: int) -> Floats:
        return call(DECODER, call("token_embedding", longs([token])), longs(position))

    position = 0
    for piece in pieces:
        if isinstance(piece, str):
            rows = call("token_embedding", longs(tokenizer.encode(piece)))
        else:
            rows = call("vision_encoder", piece)
        logits, position = call(DECODER, rows, longs(position)), position + rows.shape[1]
    return Started(position, logits, position, feed)


def _probe(model: LoadedModel) -> list[Piece]:
    turns, image = [{"role": "user", "content": _QUESTION}], _OWN.with_name("1.png")
    _ids(model, found := _pieces(model, turns, [image], do_image_splitting=False), 3)
    return found


def _tiles(pieces: Sequence[Piece]) -> Floats:
    """As transformers takes them."""
    return np.concatenate([each for each in pieces if not isinstance(each, str)])[None]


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
        raise refuse(*_NO_ARGUMENTS)
    return replace(found, media=tuple(paths))


def _asked(model: LoadedModel, example: Example) -> tuple[list[Piece], list[int]]:
    """The prompt, and the wanted answer's ids as training would have put them after it."""
    tokenizer, wanted = model.tokenizer, example.wanted.strip()
    turns = _typed(example.turns, len(example.media))
    answered = [*turns, {"role": "assistant", "content": [{"type": "text", "text": wanted}]}]
    rest = tokenizer.chat(answered, False)[len(tokenizer.chat(turns, True)) :]
    answer = tokenizer.encode(rest[: len(rest) - len(rest.lstrip())] + wanted)
    pieces = _pieces(model, example.turns, example.media)
    _ids(model, pieces, len(answer))
    return pieces, answer


def _log_softmax(rows: Any) -> Any:
    rows = rows.astype(np.float64) - rows.max(1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(1, keepdims=True))


def _divergence(got: Any, exact: Any) -> float:
    """Summed over rows of logits."""
    got, exact = _log_softmax(got), _log_softmax(exact)
    return float((np.exp(exact) * (exact - got)).sum())


class Vision(WritingTask):
    NAME, TITLE, HUB_TAG = "vision", "a model of images and text", "image-text-to-text"
    METRICS = (ANSWER_KL, AGREEMENT, EXACT_MATCH, SPEED)
    KEYS = ("quant.classifier", "eval.match", "eval.max_new_tokens")
    OPTIONS = (
        *("prompt", "images", "chat", "system", "messages", "match"),
        *("max_new_tokens", "temperature", "top_p", "seed"),
    )
    BUNDLED, USAGE = _OWN, TEMPLATES / "vision.jinja"
    RUNNER_ENCODES = True

    def run(self, model: LoadedModel, request: Request) -> Described:
        asked = conversation(request.system, request.messages)
        if asked.arguments:
            raise refuse(*_NO_ARGUMENTS)
        turns = asked.messages
        if request.prompt is not None or not turns or turns[-1].get("role") != "user":
            text = request.text.encode(errors="replace").decode()
            turns.append({"role": "user", "content": text})
        prompt = _ids(model, pieces := _pieces(model, turns, request.images))
        choose = request.sampling.chooser()
        ids, cut = write(_start(model, pieces), model.setup, request.max_new_tokens, choose)
        return Described(model.tokenizer.decode(ids).strip(), tuple(prompt), len(ids), cut, RUNNER)

    def workload(self, model: LoadedModel) -> Started:
        return _start(model, _probe(model))

    def probe(self, model: LoadedModel) -> None:
        follow(self.workload(model), model.setup, model.tokenizer.encode(_SECOND)[:3])
        follow(_start(model, [_SECOND]), model.setup, model.tokenizer.encode(_QUESTION)[:1])

    def judge(self, model: LoadedModel, verdict: "Verdict") -> None:
        """The processor is told whether the file splits a picture. The model sees a single tile."""
        how, image = _seeing(model), _OWN.with_name("1.png")
        turns = [{"role": "user", "content": _QUESTION}]
        options: dict[str, Any] = {"do_image_splitting": how.do_image_splitting}
        options |= {"size": {"longest_edge": how.longest_edge}} if how.do_image_splitting else {}
        with verdict.on("the processor", "transformers' processor gives the same ids and pixels"):
            pieces, text = _pieces(model, turns, [image]), model.tokenizer.chat(_typed(turns, 1))
            options |= {"text": text, "images": [read_picture(image)]}
            found = verdict.process(
                "AutoProcessor", add_special_tokens=False, return_tensors="np", **options
            )
            verdict.same_ids(text, _ids(model, pieces), found["input_ids"][0].tolist())
            verdict.same_outputs(_tiles(pieces), found["pixel_values"], "the pixels")
        with verdict.on("the float model", "the float model's logits are those of transformers"):
            loaded, pieces = verdict.model("AutoModelForImageTextToText"), _probe(model)
            more = model.tokenizer.encode(_SECOND)[:3]
            ours = np.concatenate(follow(_start(model, pieces), model.setup, more))
            ids = longs(_ids(model, pieces) + more)
            (theirs,) = loaded.output("logits", input_ids=ids, pixel_values=_tiles(pieces))
            verdict.same_outputs(ours, theirs[-len(ours) :], "the logits")

    def tokens_in(self, model: LoadedModel, done: Attempts) -> int:
        return sum(len(got.values) for got, _ in done.pairs)

    def check_file(
        self, model: LoadedModel, path: Path, limit: float
    ) -> tuple[list[str], list[str]]:
        started = _start(model, pieces := _probe(model))
        most = min(_PROBED, model.setup.context - started.position)
        wanted = model.tokenizer.decode(write(started, model.setup, most)[0])
        tokenizer = model.files["tokenizer"]["tokenizer.json"]
        text, count = multimodal_text(path, tokenizer, pieces, most)
        if count != started.position:
            fail(f"the multimodal runner reads {count} tokens, not {started.position}")
        # It prints an eos token too, and leaves out a byte that is no whole character.
        got, expected = (re.sub("[^!-~]", "", each) for each in (text, wanted))
        if not got.startswith(expected):
            fail(f"the multimodal runner writes {text!r}, not {wanted!r}")
        checked = "the C++ multimodal runner reads a picture and a prompt, and writes the same text"
        return [checked], [TOO_LONG]

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, match, parse=_example, form=_FORM)

    def check_example(self, model: LoadedModel, example: Example) -> None:
        for path in example.media:
            with opened(Path(path)):
                pass
        # The least that it can take: each picture as one tile.
        text = model.tokenizer.chat(_typed(example.turns, len(example.media)), True)
        _ids(model, [text + example.wanted], len(example.media) * _seeing(model).tile_tokens)

    def attempt(self, model: LoadedModel, example: Example) -> Attempt:
        """Its values are the logits along the wanted answer."""
        (pieces, answer), setup = _asked(model, example), model.setup
        started = _start(model, pieces)
        rows = np.concatenate(follow(started, setup, answer))
        ids, cut = write(started, setup, setup.max_new_tokens or 2 * len(answer) + 32)
        text = model.tokenizer.decode(ids).strip()
        return Attempt(rows, text, is_right(setup.match, text, example.wanted, endless=cut), cut)

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        agrees = MATCHES["json" if model.setup.match == "json" else "exact"]
        found = figure(AGREEMENT, [agrees(a.text or "", b.text or "") for a, b in done.pairs])
        sums = [_divergence(got.values, exact.values) for got, exact in done.pairs]
        found |= share(ANSWER_KL, sums, [len(got.values) for got, _ in done.pairs])
        return found | share_right(EXACT_MATCH, done)

    def gated(self, checked: Checked) -> Gated:
        return shared_by(checked.wanted.listed, picture=True)

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        model, how = manifest["model"], TileSettings(**manifest["model"]["preprocessing"])
        edge, dim, tokens = how.tile_edge, model["dim"], model["vocab_size"]
        gated, values = prompt_facts(manifest)
        at = next(n for n, p in enumerate(values["parts"]) if how.image_token in p.get("text", ""))
        before, _, after = values["parts"][at]["text"].partition(how.image_token)
        table = {
            "Picture": f"upright RGB on white, resized to {edge} by {edge}; each value is "
            f"(byte × {how.rescale_factor:.6g} − {list(how.image_mean)}) / {list(how.image_std)}",
            "`vision_encoder`": f"takes a picture as float32 [1, 3, {edge}, {edge}], and returns "
            f"its embeddings [1, {how.tile_tokens}, {dim}]",
            "`token_embedding`": f"takes token ids [1, T], and returns embeddings [1, T, {dim}]",
            "`text_decoder`": "takes embeddings of either kind and the position [1] of the first, "
            f"and returns the next token's logits [1, {tokens}]",
        }
        if how.do_image_splitting:
            table["Tiles"] = (
                f"Tiles come before the whole picture. Resize its longer edge to "
                f"{how.longest_edge}, and both up to multiples of {edge}. Feed each tile after "
                f"`{how.before_tile}`, counting from 1, with a newline after each row, and one "
                "more after the last"
            )
        scaling = list(zip(how.image_mean, how.image_std, strict=True))
        return table | stopping_rows(manifest) | gated, values | {
            "before": [*values["parts"][:at], {"text": before}],
            "after": [{"text": how.after_whole + after}, *values["parts"][at + 1 :]],
            "alpha": [how.rescale_factor / std for _, std in scaling],
            "beta": [-mean / std for mean, std in scaling],
            "how": how,
            "question": _QUESTION,
        }
