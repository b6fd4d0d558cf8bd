"""The data-free methods: plain rounding, and rounding after a search for the best scale.

Only correctly rounded float32 operations are used, and sums run in a fixed order, so the result
is the same on every CPU and for every split of the rows.

torchao's primitives are slower, and their import takes seconds. A test holds ours to them.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.quantized import Quantized
from edgemake.graph.layout import Format
from edgemake.graph.spec import Floats

_CHUNK = 1 << 18  # weights at a time. With fewer, threads mostly wait for the interpreter's lock.
_SMALLEST = {"fp32": 2.0**-100, "bf16": 2.0**-100, "fp16": 2.0**-14}  # kernels want normal scales
# Multiples of the smallest scale that clips nothing.
_FACTORS = {
    4: np.linspace(0.78, 1.14, 10, dtype=np.float32),
    8: np.array([0.94, 0.97, 1.0], np.float32),
}


def bf16_bits(values: Floats) -> NDArray[np.uint16]:
    """Round to the nearest bfloat16, ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)


def round_scale(scale: Floats, dtype: str) -> Floats:
    """The nearest positive scale that the artifact can store."""
    scale = np.maximum(scale, np.float32(_SMALLEST[dtype]))
    if dtype == "bf16":
        return (bf16_bits(scale).astype(np.uint32) << 16).view(np.float32)
    return scale.astype(np.float16).astype(np.float32) if dtype == "fp16" else scale


def _integers(w: Floats, scale: Floats, low: Floats | int, high: Floats | int, out: Floats) -> None:
    np.divide(w, scale, out=out)
    np.rint(out, out=out)
    np.clip(out, low, high, out=out)


def _fold(values: Floats) -> Floats:
    """Column sums by halving, which fixes their order. Destroys `values`."""
    while (count := len(values)) > 1:
        values[: count // 2] += values[(count + 1) // 2 :]
        values = values[: (count + 1) // 2]
    sums: Floats = values[0]
    return sums


def column_costs(pieces: Iterable[Floats]) -> Floats:
    """A guess at what a squared error costs in each column of a matrix, given in runs of rows.

    Training leaves small weights where the inputs are large, and a few large ones where a channel
    has a job of its own. So the guess is the column's kurtosis over its mean square.
    """
    sums = np.zeros((2, 1))
    for rows in pieces:
        squares = np.square(rows)
        fourths = np.square(squares)
        sums = sums + np.stack([_fold(squares), _fold(fourths)])
    second, fourth = sums + 1e-60
    second += 1e-3 * np.median(second)
    costs = fourth / (second * second * second)
    found: Floats = np.clip(costs / np.median(costs), 1e-2, 1e3).astype(np.float32)
    return found


def _round_groups(
    w: Floats, form: Format, search: bool, costs: Floats | None
) -> tuple[Floats, Floats, Floats | None]:
    """One group a column, which keeps every operation's inner loop long."""
    low: Floats | int
    high: Floats | int
    low, high = form.limits
    top, bottom = np.maximum(w.max(0), 0), np.minimum(w.min(0), 0)
    zero = None
    if form.affine:
        base = round_scale((top - bottom) / np.float32(high), "fp32")
        zero = np.clip(np.rint(-bottom / base), low, high)
        low, high = low - zero, high - zero
    elif search:
        base = np.maximum(top / np.float32(high), bottom / np.float32(low))
    else:
        base = np.maximum(top, -bottom) / np.float32((high - low) / 2)
    scale, scratch = round_scale(base, form.scale_dtype), np.empty_like(w)
    if search:
        least = np.full_like(base, np.inf)
        for factor in _FACTORS[form.bits]:
            candidate = round_scale(base * factor, form.scale_dtype)
            _integers(w, candidate, low, high, scratch)
            scratch *= candidate
            scratch -= w
            np.square(scratch, out=scratch)
            if costs is not None:
                scratch *= costs[:, : w.shape[1]]
            error = _fold(scratch)
            scale = np.where(error < least, candidate, scale)
            least = np.minimum(error, least)
    _integers(w, scale, low, high, scratch)
    if zero is not None:
        scratch += zero
    return scratch, scale, zero


def _round_plainly(w: Floats, form: Format) -> tuple[Floats, Floats]:
    """Symmetric rtn without a transpose, twice as fast. One group a row, a power of two long."""
    scratch = np.abs(w)
    largest: Floats = scratch.reshape(-1)
    while len(largest) > len(w):
        largest = np.maximum(largest[0::2], largest[1::2])
    low, high = form.limits
    largest /= np.float32((high - low) / 2)
    scale = round_scale(largest, form.scale_dtype)
    _integers(w, scale[:, None], low, high, scratch)
    return scratch, scale


def round_rows(
    weights: Floats, form: Format, method: str, costs: Floats | None = None
) -> Quantized:
    """Quantize [rows, columns] by "rtn", or by "mse" with those `costs` of the columns."""
    search = {"rtn": False, "mse": True}[method]
    rows, columns = weights.shape
    groups = weights.reshape(-1, form.group_size or columns)
    q = np.empty(groups.shape, np.int8)
    scales, zeros = np.empty(len(groups), np.float32), np.empty(len(groups), np.uint8)
    at_once = max(1, min(rows, _CHUNK // columns))
    step = at_once * form.groups(columns)
    if costs is not None:
        costs = np.tile(costs.reshape(-1, groups.shape[1]).T, at_once)
    plain = not (search or form.affine) and groups.shape[1] > 1 and groups.shape[1].bit_count() == 1
    for first in range(0, len(groups), step):
        part = slice(first, first + step)
        if plain:
            q[part], scales[part] = _round_plainly(groups[part], form)
            continue
        # Short groups are faster to work on once transposed in memory; long ones as they lie.
        chunk = groups[part].T.copy() if groups.shape[1] < step else groups[part].T
        integers, scales[part], zero = _round_groups(chunk, form, search, costs)
        q[part] = integers.T
        if zero is not None:
            zeros[part] = zero
    return Quantized(
        q.reshape(rows, columns),
        scales.reshape(rows, -1),
        zeros.reshape(rows, -1) if form.affine else None,
    )
