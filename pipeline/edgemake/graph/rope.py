"""RoPE tables. They are linked in like weights, so no compiled part depends on them."""

import math

import numpy as np
from numpy.typing import NDArray

from edgemake.graph.spec import Floats, Rope


def _frequencies(rope: Rope, length: int) -> NDArray[np.float64]:
    powers = [rope.theta ** (-i / rope.dim) for i in range(0, rope.dim, 2)]
    plain: NDArray[np.float64] = np.array(powers)
    if rope.kind == "linear":
        return plain / rope.factor
    if rope.kind == "longrope":
        # Cached keys cannot be turned again, so the context length picks one set for all positions.
        long = length > rope.original_context
        return plain / np.array(rope.long_factor if long else rope.short_factor, np.float64)
    if rope.kind == "llama3":
        turns = rope.original_context * plain / (2 * math.pi)
        span = rope.high_freq_factor - rope.low_freq_factor
        kept = np.clip((turns - rope.low_freq_factor) / span, 0, 1)
        scaled: NDArray[np.float64] = plain * kept + plain / rope.factor * (1 - kept)
        return scaled
    return plain


def rope_tables(rope: Rope, length: int) -> tuple[Floats, Floats]:
    """cos and sin, each [length, rope.dim / 2], for a context of `length` positions.

    They are computed in float64 and rounded once, so they do not depend on the CPU's float32 maths.
    """
    angles = np.outer(np.arange(length), _frequencies(rope, length))
    cos, sin = np.cos(angles) * rope.attention_factor, np.sin(angles) * rope.attention_factor
    return cos.astype(np.float32), sin.astype(np.float32)
