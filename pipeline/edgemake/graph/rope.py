"""Rotary embeddings, and their tables."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rope:
    """Turns the first `dim` channels of a head, each of one half with its twin in the other."""

    theta: float
    dim: int
    kind: Literal["default", "linear", "llama3", "longrope", "yarn", "proportional"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0  # turns in the original context; YaRN's beta_slow
    high_freq_factor: float = 4.0  # YaRN's beta_fast
    original_context: int = 0
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    attention_factor: float = 1.0  # multiplies cos and sin
    long: bool = False  # cached keys cannot be turned again, so one set of factors serves a file
    truncate: bool = True  # YaRN's ramp starts and ends on whole pairs
    share: float = 1.0  # of the pairs that a proportional one turns
    growth: float = 0.0  # how fast cos and sin grow with each original context that has passed


def _yarn_kept(rope: Rope) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        return rope.dim / 2 * math.log(rope.original_context / (turns * math.tau), rope.theta)

    first, last = pair_with(rope.high_freq_factor), pair_with(rope.low_freq_factor)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    ramp: NDArray[np.float64] = (np.arange(rope.dim // 2) - first) / (last - first or 1e-3)
    kept: NDArray[np.float64] = 1 - ramp.clip(0, 1)
    return kept


def _frequencies(rope: Rope) -> NDArray[np.float64]:
    powers = [rope.theta ** (-i / rope.dim) for i in range(0, rope.dim, 2)]
    plain: NDArray[np.float64] = np.array(powers)
    plain[int(rope.share * rope.dim // 2) :] = 0
    if rope.kind == "longrope":
        return plain / np.array(rope.long_factor if rope.long else rope.short_factor, np.float64)
    kept = np.zeros_like(plain)
    if rope.kind == "yarn":
        kept = _yarn_kept(rope)
    elif rope.kind == "llama3":
        turns = rope.original_context * plain / math.tau
        span = rope.high_freq_factor - rope.low_freq_factor
        kept = np.clip((turns - rope.low_freq_factor) / span, 0, 1)
    return plain * kept + plain / rope.factor * (1 - kept)


def rope_tables(
    rope: Rope, width: int, positions: NDArray[np.int64], factor: float = 1.0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """cos and sin, each [positions, width] and times `factor`. A head of the halves (a, b) becomes
    (a, b) * cos + (-b, a) * sin.

    They are computed in float64 and rounded once, so they do not depend on the CPU's float32 maths.
    """
    angles = np.outer(positions, _frequencies(rope))
    still, scale = np.zeros((len(positions), width - rope.dim)), np.full((1, 1), factor)
    if rope.growth:
        scale = scale * (1 + rope.growth * np.log1p(positions // rope.original_context))[:, None]
    cos, sin = np.cos(angles) * rope.attention_factor, np.sin(angles) * rope.attention_factor
    cos, sin = np.hstack([cos, cos, still + 1]) * scale, np.hstack([sin, sin, still]) * scale
    return cos.astype(np.float32), sin.astype(np.float32)
