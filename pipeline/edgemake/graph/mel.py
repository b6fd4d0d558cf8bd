"""The constants of a log-mel spectrogram, as Whisper defines it."""

import numpy as np

from edgemake.graph.spec import Floats

QUIETEST, DECADES = 1e-10, 8.0  # the least power, and how far below a clip's loudest it may lie
# A sound's swing is the most by which a band's loudest block of frames exceeds the band's mean.
BANDS, BLOCK = 8, 10
LEAST_BLOCKS = 15  # a shorter clip has too few to show a swing
_TOP, _KNEE, _KNEE_MELS = 8000.0, 1000.0, 15.0  # Hz. Slaney's scale is linear below the knee.
_GROWTH = 6.4 ** (1 / 27)  # of the frequency, with each mel above the knee


def hann(size: int) -> Floats:
    return np.hanning(size + 1)[:-1].astype(np.float32)


def bands(bins: int) -> Floats:
    """[BANDS, bins]: sums of mel bins. The lowest are left out, as rumble swings there."""
    groups = np.array_split(np.arange(bins // 25, bins), BANDS)
    return np.array([np.isin(np.arange(bins), group) for group in groups], np.float32)


def mel_filters(rate: int, size: int, bins: int) -> Floats:
    """[bins, size // 2 + 1]: triangles of area 1 over the frequencies of a frame of `size`."""
    mels = np.linspace(0, _KNEE_MELS + np.log(_TOP / _KNEE) / np.log(_GROWTH), bins + 2)
    edges = _KNEE * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, _GROWTH ** (mels - _KNEE_MELS))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    corners = (edges[at : at + 3] for at in range(bins))
    return np.array([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners], np.float32)
