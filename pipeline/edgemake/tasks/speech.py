"""Speech to text, through the methods that ExecuTorch's speech runner calls."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from edgemake.errors import Problem
from edgemake.evaluate.examples import Example, read_examples
from edgemake.evaluate.grading import Answer as Marked
from edgemake.evaluate.metrics import SPEED, WER, WER_TO_FLOAT, Metric
from edgemake.families.common.media import Listening
from edgemake.formats.faults import refuse
from edgemake.graph.spec import DECODER, PREPROCESSOR, Floats
from edgemake.tasks.common.figures import share
from edgemake.tasks.common.program import RUNNER
from edgemake.tasks.common.protocol import Attempt, Call, Request, Setup, Started
from edgemake.tasks.common.verify import fail
from edgemake.tasks.media import audio
from edgemake.tasks.media.program import follow, longs, write
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

_OWN = Path(__file__).with_name("media") / "clips" / "clips.jsonl"
_CLIP_KEYS = ("audio", "audio_filepath", "file_name", "path")
_TEXT_KEYS = ("text", "transcript", "transcription", "sentence")
_FORM = 'write one JSON object a line, with the path of its "audio" and the "text" that is spoken'
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_PROBED = 16  # tokens
_SPOKEN = "The old bridge, 1897: “Où est-il?” 東京"
# Scripts without spaces are counted by the character.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff]")


@dataclass(frozen=True)
class Segment:
    """One window of a clip, in seconds. `language` is the code that the model wrote, if any."""

    start: float
    end: float
    text: str
    language: str | None
    cut: bool


@dataclass(frozen=True)
class Transcript:
    """`cut` says that a window's text had not ended when the context did."""

    text: str
    segments: tuple[Segment, ...]
    cut: bool
    runner: str
    problems: tuple[Problem, ...]

    def lines(self) -> Iterator[str]:
        yield self.text


def words(text: str) -> list[str]:
    """Without case or punctuation. Numbers stay as they are written."""
    plain = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(" " if unicodedata.category(each)[0] == "P" else each for each in plain)
    return _UNSPACED.sub(r" \g<0> ", spaced).split()


def _error_rate(metric: Metric, pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Of each text against the one after it."""
    from rapidfuzz.distance import Levenshtein

    split = [(words(text), words(wanted)) for text, wanted in pairs]
    errors = [Levenshtein.distance(*pair) for pair in split]
    return share(metric, errors, [len(wanted) for _, wanted in split])


def _start(call: Call, setup: Setup, encoded: Floats) -> Started:
    def feed(token: int, position: int) -> Floats:
        return call(DECODER, longs([token]), encoded, longs(position))

    assert setup.bos_id is not None
    return Started(feed(setup.bos_id, 0), 1, encoded.shape[1], feed)


def _encode(call: Call, samples: Floats) -> Floats:
    return call("encoder", call(PREPROCESSOR, samples))


def _probe_samples(heard: Listening) -> Floats:
    return audio.read_audio(_OWN.with_name("1.ogg"), heard.sampling_rate)[: heard.n_samples]


def _text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """A word that was added to the vocabulary stays."""
    plain = tokenizer.decode([token for token in ids if token not in tokenizer.special])
    return _TIMESTAMP.sub("", plain).strip()


def _transcribe(call: Call, setup: Setup, tokenizer: Tokenizer, path: Path) -> Transcript:
    rate, segments, problems = setup.preprocessing.sampling_rate, [], list[Problem]()
    samples = audio.read_audio(path, rate, problems)
    for start, end in audio.windows(samples, rate, setup.preprocessing.n_samples):
        started = _start(call, setup, _encode(call, samples[start:end]))
        ids, cut = write(started, setup, setup.context)
        text = _text(tokenizer, ids)
        code = re.fullmatch(r"<\|([a-z]{2,3})\|>", tokenizer.added.get(ids[0], "") if ids else "")
        segments.append(Segment(start / rate, end / rate, text, code[1] if code else None, cut))
    text = " ".join(each.text for each in segments if each.text)
    cut = any(each.cut for each in segments)
    return Transcript(text, tuple(segments), cut, RUNNER, tuple(problems))


def _example(line: int, record: Mapping[str, Any]) -> Example:
    clip, text = (
        next((record[key] for key in keys if key in record), None)
        for keys in (_CLIP_KEYS, _TEXT_KEYS)
    )
    clip = clip.get("path") if isinstance(clip, dict) else clip  # as `datasets` writes it
    if not (clip and isinstance(clip, str) and isinstance(text, str)):
        raise refuse('this line lacks the path of its "audio", or its "text"', _FORM)
    return Example(line, [], text, True, {}, (clip,))


@dataclass(frozen=True)
class Speech:
    TITLE: ClassVar[str] = "a speech model"
    HUB_TAG: ClassVar[str] = "automatic-speech-recognition"
    SCHEME: ClassVar[str] = "8da8w"
    METRICS: ClassVar[tuple[Metric, ...]] = (WER_TO_FLOAT, WER, SPEED)
    SLACK: ClassVar[float] = 1.5
    KEYS: ClassVar[tuple[str, ...]] = ("quant.classifier",)
    OPTIONS: ClassVar[tuple[str, ...]] = ("audio",)
    SETTINGS: ClassVar[type] = Listening

    def run(self, call: Call, setup: Setup, tokenizer: Tokenizer, request: Request) -> Transcript:
        if not request.media:
            raise refuse("there is nothing to listen to", "give --audio FILE")
        return _transcribe(call, setup, tokenizer, *request.media)

    def probe(self, call: Call, setup: Setup, tokenizer: Tokenizer) -> Started:
        return _start(call, setup, _encode(call, _probe_samples(setup.preprocessing)))

    def exercise(self, call: Call, setup: Setup, tokenizer: Tokenizer) -> None:
        samples = _probe_samples(setup.preprocessing)
        for length in (1, setup.preprocessing.n_samples):
            call(PREPROCESSOR, np.resize(samples[np.abs(samples).argmax() :], length))
        encoded = _encode(call, samples)
        ids, _ = write(_start(call, setup, encoded), setup, _PROBED)
        # In place of a second clip's rows, which would take as long again.
        other = _start(call, setup, np.roll(encoded, 1, 2))
        follow(other, setup, [*ids[:3], *tokenizer.encode(_SPOKEN)[:4]])

    def on_runner(
        self, call: Call, setup: Setup, model: Path, tokenizer: Path
    ) -> tuple[list[str], list[str]]:
        from edgemake.verify.ids import NATIVE

        native, own = NATIVE["huggingface"](), load_tokenizer(tokenizer)
        native.load(str(tokenizer))
        ids = [setup.bos_id or 0, *own.encode(_SPOKEN.encode("ascii", "ignore").decode())]
        if (text := "".join(map(native.decode, ids))) != own.decode(ids):
            fail(f"ExecuTorch's tokenizer writes {text!r}, not {own.decode(ids)!r}")
        return (
            ["the C++ tokenizer loads the tokenizer, and writes the same text"],
            ["ExecuTorch's C++ speech runner, which its wheel lacks; the calls are that runner's"],
        )

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, parse=_example, form=_FORM)

    def own_examples(self) -> Path:
        return _OWN

    def check_example(
        self, setup: Setup, tokenizer: Callable[[], Tokenizer], example: Example, media: list[Path]
    ) -> None:
        with audio.opened(*media):
            pass

    def attempt(
        self, call: Call, setup: Setup, tokenizer: Tokenizer, example: Example, media: list[Path]
    ) -> Attempt:
        found = _transcribe(call, setup, tokenizer, *media)
        return Attempt(found.text, found.cut, problems=found.problems)

    def is_right(self, setup: Setup, text: str, wanted: str) -> bool:
        return words(text) == words(wanted)

    def measure(self, setup: Setup, marked: Sequence[Marked], is_own: bool) -> dict[str, float]:
        floats = [(each, each.float_answer) for each in marked if each.float_answer is not None]
        found = _error_rate(WER_TO_FLOAT, [(each.answer, exact) for each, exact in floats])
        if not is_own:
            found |= _error_rate(WER, [(each.answer, each.wanted) for each in marked])
            found |= _error_rate(WER.of_float, [(exact, each.wanted) for each, exact in floats])
        return found

    def usage(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        model, context = manifest["model"], manifest["recipe"]["export"]["context_length"]
        heard, rows = Listening(**model["preprocessing"]), model["encoder"]["rows"]
        features, encoded = f"[1, {heard.feature_size}, {2 * rows}]", f"[1, {rows}, {model['dim']}]"
        table = {
            "Sound": f"mono float32 from -1 to 1, at {heard.sampling_rate} Hz; "
            f"up to {heard.chunk_length} s, so cut a longer clip at its pauses",
            "`forward` of `preprocessor.pte`": f"samples [N] to log-mel features {features}",
            "`encoder`": f"features to float32 {encoded}",
            "`text_decoder`": f"an id [1, 1], the encoder's output and a position [1] to logits "
            f"[1, {model['vocab_size']}]; it reads the encoder's output only at position 0",
            "Start id": str(manifest["metadata"]["bos_id"]),
        }
        values = {"rate": heard.sampling_rate, "start": manifest["metadata"]["bos_id"]}
        return table, values | {"context": context, "samples": heard.n_samples}


TASK = Speech()
