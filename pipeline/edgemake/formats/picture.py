"""Picture files, and how one becomes a model's input, as a preprocessor_config.json states it."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import Problem, refuse
from edgemake.formats.faults import reading
from edgemake.formats.fields import AMOUNTS, COUNT, FLAG, INDEX, NUMBER, NUMBERS, Kind
from edgemake.graph.spec import Floats

# Not all that Pillow knows: it has Ghostscript run a PostScript file.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_FIX = f"save it as one of {', '.join(_FORMATS)}"
_MOST_PIXELS = 64_000_000  # Pillow holds four bytes of each, in up to four copies
_WHITES = (1, 255, 65535, 2**31 - 1)  # that programs use for float32 and int32 pixels

# What a recipe's `params` may state in the place of the file.
PARAMS = ("size", "crop_size", "crop_pct", "do_center_crop", "resample", "image_mean", "image_std")
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's numbers
_LONGEST_EDGE, _MOST_OBLONG = 4096, 64

_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_SHORTEST = {"default_to_square": False}  # a size of one number is the shortest edge
_CROP = {"do_center_crop": True}
_BILINEAR = {"resample": 2}
_COMMON = {"size": 224, "crop_size": 224, "resample": 3, "rescale_factor": 1 / 255}
# The defaults of transformers' image processors, which older configs leave out.
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": _HALF,
    "Bit": _OPENAI | _SHORTEST | _CROP,
    "ChineseCLIP": _OPENAI | _SHORTEST | _CROP,
    "CLIP": _OPENAI | _SHORTEST | _CROP,
    "ConvNext": _HALF | _SHORTEST | {"size": 384, "crop_pct": 224 / 256},
    "DeiT": _HALF | _CROP | {"size": 256},
    "Detr": _IMAGENET | _SHORTEST | _BILINEAR | {"size": 800},
    "DINOv3ViT": _IMAGENET | _BILINEAR,
    "EfficientNet": _HALF | {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _IMAGENET | _SHORTEST | _CROP,
    "MobileNetV1": _HALF | _SHORTEST | _CROP | _BILINEAR | {"size": 256},
    "MobileNetV2": _HALF | _SHORTEST | _CROP | _BILINEAR | {"size": 256},
    "MobileViT": _SHORTEST | _CROP | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _IMAGENET | _SHORTEST | _CROP | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _IMAGENET | _BILINEAR | {"size": 512},
    "Siglip": _HALF | _SHORTEST | {"size": {"height": 224, "width": 224}},
    "ViT": _HALF | _BILINEAR,
    "Yolos": _IMAGENET | _SHORTEST | _BILINEAR | {"size": 800},
}
# The model types that have another's processor, without their - and _.
_SHARED = {
    "Beit": "data2vecvision",
    "Bit": "dinov2 focalnet hiera",
    "ConvNext": "convnextv2 cvt regnet resnet",
    "Detr": "conditionaldetr tabletransformer",
    "MobileViT": "mobilevitv2",
    "Pvt": "pvtv2",
    "ViT": "dinat ijepa swiftformer swin swinv2 vitmae vitmsn",
}


@dataclass(frozen=True)
class PictureSettings:
    """The app resizes a picture, crops its centre, and hands over RGB values from 0 to 1.

    The file does the rest: (values - mean) / std, and then the swap to BGR if `bgr` is set.
    """

    height: int
    width: int
    resize: tuple[int, ...]  # (height, width), or (shortest edge,) to keep the proportions
    resample: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False

    def __str__(self) -> str:
        size = f"{self.width} x {self.height} pixels"
        if tuple(self.resize) == (self.height, self.width):
            return f"Stretch the picture to {size} ({self.resample})."
        to = f"to {self.resize[-1]} x {self.resize[0]}"
        to = to if self.resize[1:] else f"until its shortest edge is {self.resize[0]}"
        return f"Resize the picture {to} ({self.resample}), and crop its centre to {size}."

    def pixels(self, image: Any) -> NDArray[np.float32]:
        """The file's input, [1, 3, height, width], from one of Pillow's RGB images."""
        if self.resize[1:]:
            size = self.resize[1], self.resize[0]
        else:  # the ends of a thin strip would take gigabytes, only to be cropped
            short, edge = min(image.size), self.resize[0]
            image = _centre(image, *(min(n, short * _MOST_OBLONG) for n in image.size))
            size = int(edge * image.width / short), int(edge * image.height / short)
        image = _centre(image.resize(size, _FILTERS.index(self.resample)), self.width, self.height)
        return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1)[None] / 255, np.float32)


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
            raise refuse(f"{path} is not a picture in a known format", _FIX) from None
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


def _centre(image: Any, width: int, height: int) -> Any:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _size(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Mapping):
        keys = ["shortest_edge"] if value.get("shortest_edge") else ["height", "width"]
        value = [value.get(key) for key in keys]
    edges = tuple(COUNT.read(n) or 0 for n in (value if isinstance(value, list) else [value]))
    return edges if len(edges) in (1, 2) and all(0 < n <= _LONGEST_EDGE for n in edges) else None


def _channels(kind: Kind) -> Kind:
    def read(value: Any) -> tuple[float, ...] | None:
        values = kind.read(value) or ()
        return values * (3 // len(values)) if len(values) in (1, 3) else None

    return Kind(f"{kind.wanted}, with one for each of red, green and blue", read)


def _filter(value: Any) -> str | None:
    return value if value in _FILTERS else dict(enumerate(_FILTERS)).get(INDEX.read(value))


_SIZE = Kind(f"a number of pixels up to {_LONGEST_EDGE}, or a height and a width", _size)
_FILTER = Kind(f"one of {', '.join(_FILTERS)}", _filter)


def processor_of(model_type: str) -> str:
    """The processor that transformers takes for a config that names none."""
    plain = {name.lower(): name for name in PROCESSORS}
    plain |= {each: name for name, types in _SHARED.items() for each in types.split()}
    kind = model_type.removesuffix("_vision_model").replace("_", "").replace("-", "")
    return f"{plain.get(kind, model_type)}ImageProcessor"


def read_picture_settings(
    config: Mapping[str, Any], problems: list[Problem], default_size: Any = None
) -> PictureSettings:
    """`default_size` is the model's own, for a config that resizes nothing."""
    named = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    kind = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", named)
    kind = "Detr" if kind.endswith("Detr") and kind != "RTDetr" else kind
    if named and kind not in PROCESSORS:
        raise refuse(
            f"its pictures are prepared by {named}, which edgemake does not implement",
            "set task=tensors, with prepared pictures in source.inputs",
            f"It implements the processors of {', '.join(PROCESSORS)}.",
        )
    stated = {key: value for key, value in config.items() if value is not None}
    values = _COMMON | PROCESSORS.get(kind, _BILINEAR) | stated

    def read(key: str, wanted: Kind, default: Any = None) -> Any:
        if (value := wanted.read(values.get(key, default))) is None:
            message = f"the picture's {key} is {values.get(key, 'not stated')}"
            raise refuse(message, f"set params.{key} to {wanted.wanted}")
        return value

    if not read("do_resize", FLAG, True):
        values["size"] = default_size or values["size"]
    resize, crop = read("size", _SIZE), None
    if len(resize) == 1 and values.get("default_to_square", True):
        resize *= 1 if isinstance(values["size"], Mapping) else 2
    if kind == "ConvNext":
        crop = (resize[0],) * 2
        resize = (int(crop[0] / read("crop_pct", NUMBER)),) if crop[0] < 384 else crop
    elif read("do_center_crop", FLAG, not kind and "crop_size" in stated):
        crop = (read("crop_size", _SIZE) * 2)[:2]
    if kind == "PoolFormer":
        resize = tuple(int(n / read("crop_pct", NUMBER)) for n in dict.fromkeys(resize))
    elif kind == "Levit" and len(resize) == 1:
        resize = (int(256 / 224 * resize[0]),)
    if len(resize) == 1 and not crop:
        resize *= 2
        message = f"transformers keeps a picture's proportions, but the file takes {resize[0]} x "
        fix = "set params.size to [HEIGHT, WIDTH] in the proportions of your pictures"
        problems.append(Problem(f"{message}{resize[1]} pixels", fix, severity="warning"))
    gain = 255 * (read("rescale_factor", NUMBER) if read("do_rescale", FLAG, True) else 1)
    mean, std = np.zeros(3), np.ones(3)
    if kind != "MobileViT" and read("do_normalize", FLAG, True):
        mean += read("image_mean", _channels(AMOUNTS))
        std *= read("image_std", _channels(NUMBERS))
    if kind == "EfficientNet":
        mean += read("rescale_offset", FLAG, False)
        std *= read("image_std", _channels(NUMBERS)) if read("include_top", FLAG) else 1
    height, width = crop or resize
    mean_std = (tuple(round(float(n), 9) for n in each / gain) for each in (mean, std))
    flips, resample = read("do_flip_channel_order", FLAG, False), read("resample", _FILTER)
    return PictureSettings(height, width, resize, resample, next(mean_std), next(mean_std), flips)
