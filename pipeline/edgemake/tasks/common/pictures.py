"""A picture, as the tiles that a model which writes about it takes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from edgemake.families.common.media import TileSettings
from edgemake.graph.spec import Floats

Piece = str | Floats  # some text, or a tile of [1, 3, edge, edge]


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """The shorter edge becomes even, as in transformers."""
    ratio, is_wide = size[0] / size[1], size[0] >= size[1]
    short = int(longest / ratio if is_wide else longest * ratio)
    short = max(1, short + short % 2)
    return (longest, short) if is_wide else (short, longest)


def _grid(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Columns and rows."""
    ratio, count = size[0] / size[1], math.ceil(max(size) / edge)
    short = int(count * edge / ratio if ratio >= 1 else count * edge * ratio)
    other = max(1, math.ceil(short / edge))
    return (count, other) if ratio >= 1 else (other, count)


def pieces_of(image: Any, how: TileSettings) -> Iterator[Piece]:
    """What stands for a picture in a prompt: any tiles, row by row, and then all of it as one."""
    edge = how.tile_edge

    def tile(part: Any) -> Floats:
        values = (np.asarray(part) * how.rescale_factor - how.image_mean) / how.image_std
        return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)

    image = image.resize(_fitted(image.size, how.longest_edge), how.resample)
    columns, rows = _grid(image.size, edge) if how.do_image_splitting else (1, 1)
    image = image.resize((columns * edge, rows * edge), how.resample)
    if columns * rows > 1:
        for row in range(rows):
            for column in range(columns):
                yield how.before_tile.format(row=row + 1, column=column + 1)
                left, top = column * edge, row * edge
                yield tile(image.crop((left, top, left + edge, top + edge)))
            yield "\n"
        yield "\n"
    yield from (how.before_whole, tile(image.resize((edge, edge), how.resample)), how.after_whole)
