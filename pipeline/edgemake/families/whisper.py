"""Whisper: an encoder of 30 seconds of speech, and a decoder that writes down what it hears."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from edgemake.errors import InputError, refuse
from edgemake.families.common.media import ATTENTION, AudioSettings, Media, Tower, count_layers
from edgemake.families.common.naming import Scheme
from edgemake.families.common.stated import Found, Stated, heads_of, read_value, require
from edgemake.formats.faults import some
from edgemake.formats.fields import COUNT, IDS, INDEX, NUMBER, TEXT, Kind
from edgemake.formats.views import same_values
from edgemake.graph import mel
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import PADDED, Part, Weight
from edgemake.graph.spec import DECODER, PREPROCESSOR, Floats, Signature

_ENCODER = "encoder"  # the speech runner's name
_BLOCK = {
    **{f"self_attn.{stored}": name for stored, name in ATTENTION.items()},
    **{f"encoder_attn.{stored}": f"cross_{name}" for stored, name in ATTENTION.items()},
    **{"self_attn_layer_norm": "attn_norm", "encoder_attn_layer_norm": "cross_norm"},
    **{"final_layer_norm": "ffn_norm", "fc1": "up", "fc2": "down"},
}
_BIASES = ("q", "v", "o", "cross_q", "cross_v", "cross_o", "up", "down")
_OUTER = {"embed_positions": "positions", "layer_norm": "norm"}
_HALVES = {
    "encoder.": Scheme(
        "layers", _OUTER | {"conv1": "conv1", "conv2": "conv2"}, _BLOCK, prefix="encoder."
    ),
    "": Scheme("layers", _OUTER | {"embed_tokens": "embedding"}, _BLOCK, prefix="decoder."),
}
_USUAL = {"sampling_rate": 16000, "chunk_length": 30, "n_fft": 400, "hop_length": 160}
_TAPS, _EPS = 3, 1e-5
# Single words reach 0.7 and silence has 0.93. Hiss has 0.3 to 0.96, so it is muted beforehand.
_NO_SPEECH = 0.8
_LEAST_SWING = 2.0  # hiss has up to 1.8, and speech under noise as loud as itself has 2.4 or more
_STEEP, _WINNING = 1e6, 100.0  # the slope that makes a sigmoid a step; a logit above all others


@dataclass(frozen=True)
class Silence:
    """`end` is written at once where `token` is likelier than `threshold` at position 0."""

    token: int
    threshold: float
    end: int


def _named_ids(value: object) -> dict[str, int] | None:
    found = {k.strip("<|>"): INDEX.read(v) for k, v in value.items()} if type(value) is dict else {}
    return found if found and None not in found.values() else None


def _forced_ids(value: object) -> dict[int, int] | None:
    if not isinstance(value, list) or any(not isinstance(x, list) or len(x) != 2 for x in value):
        return None
    found = {INDEX.read(at): INDEX.read(token) for at, token in value if token is not None}
    return None if None in (*found, *found.values()) else found


_NAMED_IDS = Kind("token ids by name", _named_ids)
_FORCED_IDS = Kind("a list of positions, each with a token id", _forced_ids)


def _language_code(name: str) -> str:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return str(TO_LANGUAGE_CODE.get(name, name))


def _silence(stated: Stated) -> Silence | None:
    """The no-speech token has a different name in each release, but always this place."""
    plain, ends = (read_value(stated, f"{n}_token_id", IDS, ()) for n in ("no_timestamps", "eos"))
    threshold = read_value(stated, "no_speech_threshold", NUMBER, _NO_SPEECH)
    if threshold > 1:
        rest = ", but it is a probability"
        raise InputError(stated["no_speech_threshold"].problem(rest, "set it to 1 or less"))
    return Silence(plain[0] - 1, threshold, ends[0]) if plain and ends and threshold < 1 else None


def _opening(stated: Stated) -> tuple[tuple[int, ...], ...]:
    """As transformers' `generate` settles it."""
    forced = read_value(stated, "forced_decoder_ids", _FORCED_IDS, {})
    is_told = "language" in stated or "task" in stated
    choices = {} if is_told else {at: (token,) for at, token in forced.items()}
    for at, name, table in ((1, "language", "lang_to_id"), (2, "task", "task_to_id")):
        known = read_value(stated, table, _NAMED_IDS, {})
        word = read_value(stated, name, TEXT, "").strip("<|>")
        if word and not known:
            fix = "remove it; a multilingual model needs its generation_config.json"
            raise InputError(stated[name].problem(f", but no {table} is stated", fix))
        if word and word not in known and name == "language":
            word = _language_code(word)
        if word and word not in known:
            fix = f"set params.{name} to one of {some(sorted(known), 100)}"
            raise InputError(stated[name].problem(f", which {table} lacks", fix))
        word = word or ("transcribe" if name == "task" and "language" in stated else "")
        if word in known:
            choices[at] = (known[word],)
        elif known and name == "language":
            choices.setdefault(at, tuple(sorted(known.values())))
    opening = [choices[at] for at in sorted(choices)]
    plain = read_value(stated, "no_timestamps_token_id", IDS, ())
    return (*opening, *[plain] * (bool(plain) and plain not in opening))


@dataclass(frozen=True, kw_only=True)
class Whisper(Media):
    NAME, TYPES, TASK = "whisper", ("whisper",), "speech"
    PARAMS = ("language", "task", "no_speech_threshold")
    CLASSES, SCHEMES = (
        "Whisper",
        (Scheme("layers", {"proj_out": "classifier"}, {}, towers=_HALVES),),
    )
    SIZING = {"encoder.conv1": 3} | dict.fromkeys(
        ("embedding", "positions", "up", "encoder.positions", "encoder.layers.0.up"), 2
    )

    encoder: Tower
    hidden_dim: int
    n_heads: int
    n_positions: int
    preprocessing: AudioSettings
    # The runner takes the likeliest token at every step, so the logits hold these rules.
    opening: tuple[tuple[int, ...], ...]  # the choices for the language, the task and so on
    suppressed: tuple[int, ...]
    never_first: tuple[int, ...]
    silence: Silence | None

    @property
    def longest(self) -> int:
        return self.n_positions

    @property
    def methods(self) -> Mapping[str, Signature]:
        return {
            PREPROCESSOR: Signature(("samples",)),
            _ENCODER: Signature(("features",)),
            DECODER: Signature(("tokens", "encoded", "input_pos"), chunk=1),
        }

    def build(self) -> Iterator[Part]:
        yield from self.listen()
        b = Builder()
        x = b.input("tokens").lookup("embedding", self.vocab_size, self.dim)
        positions = Weight("positions", (self.n_positions, self.dim), "constant")
        b.output("x", x.apply("add_positions", weights=(positions,)))
        yield b.part("", DECODER)
        for layer in range(self.n_layers):
            yield from self.layer(f"layers.{layer}.")
        b = Builder()
        x = b.input("x", self.dim).layer_norm("norm", _EPS).linear("classifier", self.vocab_size)
        rules = Weight("rules", (len(self.opening) + 2, self.vocab_size), "constant")
        logits = x.apply("position_bias", weights=(rules,))
        if self.silence:
            chance = x.apply("softmax").slice(self.silence.token, 1)
            over = chance.apply("position_bias", weights=(Weight("threshold", (2, 1), "constant"),))
            is_silent = (over * _STEEP).apply("sigmoid")
            logits += is_silent.linear("ending", self.vocab_size, role="constant")
        b.output("logits", logits)
        yield b.part("", DECODER)

    def listen(self) -> Iterator[Part]:
        audio, rows = self.preprocessing, self.encoder.rows
        bins, frames, b = audio.feature_size, 2 * rows, Builder()
        sizes = audio.sampling_rate, audio.n_fft, audio.hop_length, bins
        samples = b.samples("samples", audio.n_samples)
        swing = _LEAST_SWING if self.silence and frames % mel.BLOCK == 0 else 0.0
        b.output("features", samples.apply("log_mel", shape=(frames,), sizes=sizes, value=swing))
        yield b.part("", PREPROCESSOR)
        b = Builder(("conv1", "conv2"))
        x = b.input("features", frames, rows=bins).rearrange((bins, frames), (1, 0), bins)
        for stride in (1, 2):
            x = x.apply("neighbours", shape=(_TAPS * x.shape[0],), sizes=(_TAPS, stride))
            x = x.linear(f"conv{stride}", self.dim, role="constant").apply("exact_gelu")
        b.output("x", x.apply("bias", weights=(Weight("positions", (rows, self.dim), "constant"),)))
        yield b.part("encoder.", _ENCODER)
        yield from self.encoder.blocks("encoder.", _ENCODER)
        b = Builder()
        b.output("encoded", b.input("x", self.dim, rows=rows).layer_norm("norm", _EPS))
        yield b.part("encoder.", _ENCODER)

    def layer(self, prefix: str) -> Iterator[Part]:
        """The clip's keys and values, which only position 0 computes; then the block."""
        own = replace(self.encoder, hidden_dim=self.hidden_dim, n_heads=self.n_heads)
        b = Builder(_BIASES)
        k, v = own.project(b.input("encoded", self.dim, rows=own.rows), "cross_k", "cross_v")
        k, v = (own.by_head(each).apply("keep", sizes=(own.n_heads,)) for each in (k, v))
        b.output("keys", k)
        b.output("values", v)
        yield b.part(prefix, DECODER)
        b = Builder(_BIASES)
        x: Value = b.input("x", self.dim)
        heard = [b.input(name, *k.shape, rows=own.n_heads) for name in ("keys", "values")]
        q, v, k = own.project(x.layer_norm("attn_norm", _EPS), "q", "v", "k")
        x += q.attend(k.cache(None), v.cache(None), q.shape[1] ** -0.5).flat().linear("o", self.dim)
        (q,) = own.project(x.layer_norm("cross_norm", _EPS), "cross_q")
        b.output("x", own.feed_forward(x + own.attend(q, *heard).linear("cross_o", self.dim)))
        yield b.part(prefix, DECODER)

    def computed(self) -> dict[str, Floats]:
        rules = np.zeros((len(self.opening) + 2, self.vocab_size), np.float32)
        rules[:-2] = rules[-2:, list(self.suppressed)] = rules[-2, list(self.never_first)] = PADDED
        for row, choices in zip(rules, self.opening, strict=False):
            row[list(choices)] = 0
        if not self.silence:
            return {"rules": rules}
        ending = np.zeros((self.vocab_size, 1), np.float32)
        ending[self.silence.end] = _WINNING - PADDED
        threshold = np.array([[-self.silence.threshold], [-2]], np.float32)  # at 0, and later
        return {"rules": rules, "threshold": threshold, "ending": ending}

    def filter_order(self, values: Floats) -> Floats:
        return values.swapaxes(1, 2)

    def ids(self, stated: Stated) -> tuple[int | None, tuple[int, ...]]:
        start = read_value(stated, "decoder_start_token_id", INDEX, None)
        if start is None:
            raise refuse("no config states decoder_start_token_id", "use this model's own config")
        return start, read_value(stated, "eos_token_id", IDS, ())

    @classmethod
    def infer(cls, found: Found) -> Self:
        stated, shapes, tensors = found.media, found.shapes, found.stored.tensors
        (vocab_size, dim), rows = shapes["embedding"], shapes["encoder.positions"][0]
        sizes = {name: read_value(stated, name, COUNT, usual) for name, usual in _USUAL.items()}
        audio = AudioSettings(**sizes, feature_size=shapes["encoder.conv1"][1])
        if audio.n_samples != 2 * rows * audio.hop_length or not (
            audio.hop_length < audio.n_fft <= min(4096, audio.n_samples // 2)
        ):
            said = ", ".join(f"{name} {size}" for name, size in sizes.items())
            message = f"{said} do not give the {2 * rows} overlapping frames that the encoder takes"
            raise refuse(message, "use this model's own preprocessor_config.json")
        layers = {"encoder": count_layers(shapes, "encoder."), "decoder": count_layers(shapes, "")}
        require(stated, activation_function="gelu", scale_embedding=False)
        require(stated, padding_value=0, dither=0, feature_size=audio.feature_size)
        require(stated, encoder_layers=layers["encoder"], decoder_layers=layers["decoder"])
        spec = cls(
            dim=dim,
            n_layers=layers["decoder"],
            vocab_size=vocab_size,
            tied=same_values(tensors["embedding"], tensors.get("classifier", tensors["embedding"])),
            encoder=Tower(
                rows=rows,
                dim=dim,
                hidden_dim=shapes["encoder.layers.0.up"][0],
                n_heads=heads_of(stated, "encoder_attention_heads", dim),
                n_layers=layers["encoder"],
                norm_eps=_EPS,
                activation="exact_gelu",
                biases=_BIASES[:3] + _BIASES[-2:],
            ),
            hidden_dim=found.usual["up"][0],
            n_heads=heads_of(stated, "decoder_attention_heads", dim),
            n_positions=shapes["positions"][0],
            preprocessing=audio,
            opening=_opening(stated),
            suppressed=read_value(stated, "suppress_tokens", IDS, ()),
            never_first=read_value(stated, "begin_suppress_tokens", IDS, ()),
            silence=_silence(stated),
        )
        lists = (*spec.opening, spec.suppressed, spec.never_first)
        named = [token for ids in lists for token in ids]
        named += [spec.silence.end] if spec.silence else []
        if (last := max(named, default=0)) >= vocab_size:
            message = f"the config names token {last}, but the model has {vocab_size} tokens"
            raise refuse(message, "use this model's own generation_config.json")
        return spec
