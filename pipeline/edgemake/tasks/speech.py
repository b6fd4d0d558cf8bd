"""Speech to text, through the methods that ExecuTorch's speech runner calls."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgemake.errors import Problem, fail, refuse
from edgemake.evaluate.examples import Example, read_examples
from edgemake.evaluate.metrics import SPEED, WER, WER_TO_FLOAT, Metric
from edgemake.evaluate.statistics import share
from edgemake.families.common.media import AudioSettings
from edgemake.graph.spec import DECODER, PREPROCESSOR, Floats
from edgemake.results import Result
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common import audio
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request, Started
from edgemake.tasks.common.usage import TEMPLATES
from edgemake.tasks.common.writing import TOO_LONG, WritingTask, follow, longs, stopping_rows, write
from edgemake.tokenizer.load import Tokenizer

if TYPE_CHECKING:
    from edgemake.verify.judge import Verdict

_OWN = Path(__file__).with_name("common") / "clips" / "clips.jsonl"
_CLIP_KEYS = ("audio", "audio_filepath", "file_name", "path")
_TEXT_KEYS = ("text", "transcript", "transcription", "sentence")
_FORM = 'write one JSON object a line, with the path of its "audio" and the "text" that is spoken'
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_ASR_MODULE = "1.2"  # the release that brought it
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
class Transcript(Result):
    """The words of a clip. `cut` is true if a segment's text was too long for the context."""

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


def _start(model: LoadedModel, encoded: Floats) -> Started:
    def feed(token: int, position: int) -> Floats:
        return model.call(DECODER, longs([token]), encoded, longs(position))

    assert model.setup.bos_id is not None
    return Started(encoded.shape[1], feed(model.setup.bos_id, 0), 1, feed)


def _encode(model: LoadedModel, samples: Floats) -> Floats:
    return model.call("encoder", model.call(PREPROCESSOR, samples))


def _probe_samples(model: LoadedModel) -> Floats:
    heard = AudioSettings(**model.settings["preprocessing"])
    return audio.read_audio(_OWN.with_name("1.ogg"), heard.sampling_rate)[: heard.n_samples]


def _text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """A word that was added to the vocabulary stays."""
    plain = tokenizer.decode([token for token in ids if token not in tokenizer.special])
    return _TIMESTAMP.sub("", plain).strip()


def _transcribe(model: LoadedModel, path: Path) -> Transcript:
    heard, tokenizer = AudioSettings(**model.settings["preprocessing"]), model.tokenizer
    rate, segments, problems = heard.sampling_rate, [], list[Problem]()
    samples = audio.read_audio(path, rate, problems)
    for start, end in audio.windows(samples, rate, heard.n_samples):
        started = _start(model, _encode(model, samples[start:end]))
        ids, cut = write(started, model.setup, model.setup.context)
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


class Speech(WritingTask):
    NAME, TITLE, HUB_TAG = "speech", "a speech model", "automatic-speech-recognition"
    METRICS = (WER_TO_FLOAT, WER, SPEED)
    KEYS, OPTIONS = ("quant.classifier",), ("audio",)
    BUNDLED, USAGE = _OWN, TEMPLATES / "speech.jinja"
    NEEDS = {"Android's AsrModule": _ASR_MODULE}

    def run(self, model: LoadedModel, request: Request) -> Transcript:
        if not request.audio:
            raise refuse("there is nothing to listen to", "give --audio FILE")
        return _transcribe(model, request.audio)

    def workload(self, model: LoadedModel) -> Started:
        return _start(model, _encode(model, _probe_samples(model)))

    def probe(self, model: LoadedModel) -> None:
        samples = _probe_samples(model)
        for length in (1, AudioSettings(**model.settings["preprocessing"]).n_samples):
            model.call(PREPROCESSOR, np.resize(samples[np.abs(samples).argmax() :], length))
        model.call(PREPROCESSOR, np.random.default_rng(0).random(len(samples), np.float32) - 0.5)
        encoded = _encode(model, samples)
        ids, _ = write(_start(model, encoded), model.setup, _PROBED)
        # In place of a second clip's rows, which would take as long again.
        other = _start(model, np.roll(encoded, 1, 2))
        follow(other, model.setup, [*ids[:3], *model.tokenizer.encode(_SPOKEN)[:4]])

    def judge(self, model: LoadedModel, verdict: "Verdict") -> None:
        """transformers applies its rules for the language, silence and suppressed tokens later."""
        samples, setup, heard = _probe_samples(model), model.setup, model.settings["preprocessing"]
        features, ids = model.call(PREPROCESSOR, samples), model.tokenizer.encode(_SPOKEN)
        with verdict.on("the log-mel features", "the log-mel features are those of transformers"):
            options = {"sampling_rate": heard["sampling_rate"], "return_tensors": "np"}
            found = verdict.process("AutoFeatureExtractor", samples, **options)
            verdict.same_outputs(features, found["input_features"], "the log-mel features")
        verdict.hold_plain_texts(model.tokenizer.encode)
        with verdict.on("the float model", "the float model's logits are those of transformers"):
            loaded = verdict.model("AutoModelForSpeechSeq2Seq")
            started = _start(model, model.call("encoder", features))
            ours = np.concatenate(follow(started, setup, ids[:_PROBED]))
            given = longs([setup.bos_id, *ids][: len(ours)])
            (theirs,) = loaded.output("logits", input_features=features, decoder_input_ids=given)
            ours[0, list(setup.eos_ids)] = self.RULED_OUT
            verdict.same_outputs(
                np.where(ours > self.RULED_OUT, ours, theirs), theirs, "the logits"
            )

    def tokens_in(self, model: LoadedModel, done: Attempts) -> int:
        return sum(len(model.tokenizer.encode(exact.text or "")) for _, exact in done.pairs)

    def check_file(
        self, model: LoadedModel, path: Path, limit: float
    ) -> tuple[list[str], list[str]]:
        from edgemake.verify.ids import NATIVE

        native, own = NATIVE["huggingface"](), model.tokenizer
        native.load(str(model.files["tokenizer"]["tokenizer.json"]))
        ids = [model.setup.bos_id or 0, *own.encode(_SPOKEN.encode("ascii", "ignore").decode())]
        if (text := "".join(map(native.decode, ids))) != own.decode(ids):
            fail(f"ExecuTorch's tokenizer writes {text!r}, not {own.decode(ids)!r}")
        return ["the C++ tokenizer loads the tokenizer, and writes the same text"], [
            TOO_LONG,
            "ExecuTorch's C++ speech runner, which its wheel lacks; the calls are that runner's",
        ]

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, parse=_example, form=_FORM)

    def check_example(self, model: LoadedModel, example: Example) -> None:
        with audio.opened(Path(example.media[0])):
            pass

    def attempt(self, model: LoadedModel, example: Example) -> Attempt:
        found = _transcribe(model, Path(example.media[0]))
        right = words(found.text) == words(example.wanted) and not found.cut
        return Attempt(
            None, found.text, right, found.cut, [each.message for each in found.problems]
        )

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        got, exact = ([each.text or "" for each in some or ()] for some in (done.got, done.exact))
        found = _error_rate(WER_TO_FLOAT, list(zip(got, exact, strict=False)))
        wanted = [each.wanted for each in done.examples] * done.are_users
        for metric, texts in ((WER, got), (WER.of_float, exact)):
            found |= _error_rate(metric, list(zip(texts, wanted, strict=False)))
        return found

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        model = manifest["model"]
        heard, rows = AudioSettings(**model["preprocessing"]), model["encoder"]["rows"]
        features, encoded = f"[1, {heard.feature_size}, {2 * rows}]", f"[1, {rows}, {model['dim']}]"
        table = {
            "Sound": f"mono float32 from -1 to 1, at {heard.sampling_rate} Hz; "
            f"up to {heard.chunk_length} s, so cut a longer clip at its pauses",
            "`forward` of `preprocessor.pte`": "takes samples [N], and returns log-mel features "
            + features,
            "`encoder`": f"takes those features, and returns float32 {encoded}",
            "`text_decoder`": "takes an id [1, 1], the encoder's output and a position [1], and "
            f"returns logits [1, {model['vocab_size']}]; it reads the encoder's output only at "
            "position 0",
            "Start id": str(manifest["metadata"]["bos_id"]),
        }
        shapes = {"features": features, "encoded": encoded, "logits": [1, model["vocab_size"]]}
        values = {"heard": heard, "runner_since": _ASR_MODULE, "mutes": model.get("silence")}
        return table | stopping_rows(manifest), values | shapes
