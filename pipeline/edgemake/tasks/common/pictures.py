"""Picture files, as the tiles that a model takes. Pillow decodes and resizes them."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.families.common.media import Seeing
from edgemake.formats.faults import reading, refuse
from edgemake.graph.spec import Floats

# Not all that Pillow knows: it has Ghostscript run a PostScript file.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_FIX = f"save it as one of {', '.join(_FORMATS)}"
_MOST_PIXELS = 64_000_000  # Pillow holds four bytes of each, in up to four copies
_WHITES = (1, 255, 65535, 2**31 - 1)  # that programs use for float32 and int32 pixels

Piece = str | Floats  # some text, or a tile of [1, 3, edge, edge]


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    with reading(), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # a phone's 108 megapixels
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if (factor := math.ceil(math.sqrt(math.prod(image.size) / _MOST_PIXELS))) > 1:
                    image.draft(None, (image.width // factor, image.height // factor))  # a JPEG
                if math.prod(image.size) > _MOST_PIXELS:
                    message = f"{path} has over {_MOST_PIXELS // 10**6} million pixels"
                    raise refuse(message, "make it smaller")
                yield image
        except MemoryError:
            raise refuse(f"{path} does not fit in memory", "make it smaller") from None
        except Image.DecompressionBombError:
            most = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
            raise refuse(f"{path} has over {most} million pixels", "make it smaller") from None
        except UnidentifiedImageError:
            raise refuse(f"{path} is no picture of a known kind", _FIX) from None
        except (OSError, ValueError, SyntaxError) as error:
            raise refuse(f"{path} cannot be decoded as a picture: {error}", _FIX) from None


def _in_8_bits(path: Path, pixels: Floats) -> Any:
    """Floats and 32-bit integers do not say which value is white, so the brightest must show it."""
    low, high = pixels.min(), pixels.max()
    white = next((each for each in _WHITES if each / 16 <= high <= each or high == 0), None)
    if not (white and low >= 0):
        message = f"{path} has values from {low:g} to {high:g}, so it is not clear which is white"
        raise refuse(message, "save it with 8 or 16 bits a channel")
    return np.rint(pixels * np.float32(255 / white)).astype(np.uint8)


def read_picture(path: Path) -> Any:
    """Upright and in RGB, with white behind whatever is transparent."""
    from PIL import Image, ImageOps

    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # converting would clip it, not scale it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("F", "I"):
            image = Image.fromarray(_in_8_bits(path, np.asarray(image, np.float32)))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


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


def pieces_of(image: Any, how: Seeing) -> Iterator[Piece]:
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
