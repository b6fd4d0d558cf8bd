"""Sound files of any usual kind, as mono samples. FFmpeg decodes and resamples them."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import InputError
from edgemake.formats.faults import reading, refuse
from edgemake.graph.spec import Floats

_MOST_SECONDS = 3600
_FIX = "give a sound file, such as WAV, FLAC, MP3, Ogg or M4A"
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


def read_audio(path: Path, rate: int) -> Floats:
    """The mean of its channels, with `rate` samples a second."""
    import av

    pieces, count = [np.zeros(0, np.float32)], 0
    with opened(path) as stream:
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(stream.container.decode(stream), [None]):
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray().mean(0))
                if (count := count + len(pieces[-1])) > _MOST_SECONDS * rate:
                    raise _too_long(path)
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
