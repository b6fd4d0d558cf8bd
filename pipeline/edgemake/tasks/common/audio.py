"""Sound files of any usual kind, as mono samples. FFmpeg decodes and resamples them."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.faults import reading
from edgemake.graph.spec import Floats

_MOST_SECONDS = 3600
_FIX = "give a sound file, such as WAV, FLAC, MP3, Ogg or M4A"
_OPPOSED = -0.5  # a channel's correlation with the first, below which it is taken to be inverted
_PAUSES_A_SECOND, _SEARCHED = 10, 1 / 6  # of a window's end, for the quietest moment


def _too_long(path: Path) -> InputError:
    return refuse(f"{path} is longer than {_MOST_SECONDS // 60} minutes", "cut it into parts")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Its first stream of sound. A playlist may open no other file, and no address."""
    import av

    with reading(), path.open("rb") as file:
        try:
            with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
                if not container.streams.audio:
                    raise refuse(f"{path} holds no sound", _FIX)
                if (container.duration or 0) > _MOST_SECONDS * av.time_base:
                    raise _too_long(path)
                yield container.streams.audio[0]
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise refuse(f"{path} cannot be decoded as sound: {cause}", _FIX) from None


def _frames(stream: Any, decoded: list[bool]) -> Iterator[Any]:
    """Those that can be decoded. `decoded` gains an entry for each packet."""
    import av

    for packet in stream.container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            decoded.append(False)
        else:
            decoded += [True] * bool(packet.size)
            yield from frames


def _mono(frames: Iterable[Any], rate: int) -> Iterator[Floats]:
    """A second at a time. An inverted channel is subtracted, since it would cancel the others."""
    import av

    resampler, products = av.AudioResampler("fltp", rate=rate, frame_size=rate), np.zeros((1, 1))
    for frame in itertools.chain(frames, [None]):
        for channels in (each.to_ndarray() for each in resampler.resample(frame)):
            with np.errstate(all="ignore"):  # the caller refuses NaN and infinity
                products = products + channels @ channels.T
                inverted = products[0] < _OPPOSED * np.sqrt(products[0, 0] * products.diagonal())
                mean = np.where(inverted[:, None], -channels, channels).mean(0)
            yield mean


def read_audio(path: Path, rate: int, warnings: list[Problem] | None = None) -> Floats:
    """The mean of its channels, with `rate` samples a second. `warnings` learns of bad frames."""
    pieces, count, decoded = [np.zeros(0, np.float32)], 0, list[bool]()
    with opened(path) as stream:
        # Joined files may change their form midway.
        forms = itertools.groupby(
            _frames(stream, decoded), lambda f: (f.format.name, f.layout.name, f.sample_rate)
        )
        for piece in (piece for _, frames in forms for piece in _mono(frames, rate)):
            pieces.append(piece)
            if (count := count + len(piece)) > _MOST_SECONDS * rate:
                raise _too_long(path)
    if bad := decoded.count(False):
        message = f"{bad} of the {len(decoded)} frames of {path} cannot be decoded as sound"
        if 2 * bad > len(decoded):
            raise refuse(message, _FIX)
        if warnings is not None:
            fix = "if words are missing, record or convert it again"
            warnings.append(Problem(f"{message}, and are skipped", fix, severity="warning"))
    samples = np.concatenate(pieces)
    if not (count and np.isfinite(samples).all()):
        raise refuse(f"{path} holds {'NaN or infinity' if count else 'no samples'}", _FIX)
    return samples


def windows(samples: Floats, rate: int, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most so many samples. Each ends at a quiet moment, so that no word is cut."""
    start, pause = 0, max(1, min(rate // _PAUSES_A_SECOND, int(most * _SEARCHED)))
    searched = max(1, int(most * _SEARCHED) // pause) * pause
    while len(samples) - start > most:
        first = start + most - searched
        loudness = np.square(samples[first : start + most]).reshape(-1, pause).sum(1)
        end = first + int(loudness.argmin()) * pause + pause // 2
        yield start, end
        start = end
    yield start, len(samples)
