"""Pictures and arrays, as the files of the exported route take them."""

import numpy as np
import pytest
import transformers
from PIL import Image

from edgemake.errors import InputError
from edgemake.formats.arrays import TensorSpec, at_bounds, calls_of, read_arrays
from edgemake.formats.picture import PROCESSORS, processor_of, read_picture_settings

# DINOv3's processor exists only for torchvision, and the detectors' keep a picture's proportions.
CASES = [
    *((name, {}) for name in PROCESSORS if name not in ("DINOv3ViT", "Detr", "Yolos")),
    ("Detr", {"size": {"height": 40, "width": 56}}),
    ("Yolos", {"size": {"height": 40, "width": 56}}),
    ("ConvNext", {"size": 48, "crop_pct": 0.875}),
    ("ViT", {"size": 33, "do_rescale": False, "image_mean": [120, 110, 0], "resample": 0}),
    ("Bit", {"size": {"shortest_edge": 31}, "crop_size": {"height": 40, "width": 21}}),
    ("EfficientNet", {"rescale_offset": True, "include_top": False, "rescale_factor": 1 / 127.5}),
    ("PoolFormer", {"size": {"height": 40, "width": 50}, "crop_size": 32}),
]


@pytest.mark.parametrize(("name", "config"), CASES)
def test_a_picture_is_prepared_as_transformers_prepares_it(name, config):
    ours = read_picture_settings({"image_processor_type": f"{name}ImageProcessor", **config}, [])
    theirs = getattr(transformers, f"{name}ImageProcessorPil").from_dict(config)
    for shape in (61, 90, 3), (131, 47, 3):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        mean, std = (np.reshape(each, (3, 1, 1)) for each in (ours.mean, ours.std))
        found = ((ours.pixels(image) - mean) / std)[:, :: -1 if ours.bgr else 1]
        expected = theirs(image, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-5)


def test_a_config_that_names_no_processor_gets_the_one_that_transformers_takes():
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    ours = {kind: processor_of(kind) for kind in IMAGE_PROCESSOR_MAPPING_NAMES}
    known = {k: name for k, name in ours.items() if name[: -len("ImageProcessor")] in PROCESSORS}
    assert {"vit", "resnet", "swin", "dinov2", "mobilenet_v2"} <= known.keys()
    for kind, name in known.items():
        assert IMAGE_PROCESSOR_MAPPING_NAMES[kind]["torchvision"].endswith(name), kind


def test_a_thin_strip_is_not_enlarged_whole():
    settings = read_picture_settings({"image_processor_type": "BitImageProcessor"}, [])
    assert (settings.pixels(Image.new("RGB", (1, 5_000_000), "white")) == 1).all()


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"image_processor_type": "MllamaImageProcessor"}, "prepared by MllamaImageProcessor"),
        ({"size": 32}, "image_mean is not stated"),
        ({"size": 10**6}, "up to 4096"),
        ({"image_mean": 0, "image_std": [1, 2]}, "params.image_std"),
    ],
)
def test_preprocessing_that_is_not_known_is_refused(config, said):
    with pytest.raises(InputError, match=said):
        read_picture_settings(config, [])


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({}, "holds no arrays"),
        ({"x": np.array([[1], [1, 2]], object)}, "Python objects"),
        ({"x": np.array(["a"])}, "not an array of real numbers"),
        ({"x": np.zeros((0, 3))}, "has no samples"),
        ({"x": np.array([np.nan])}, "NaN"),
        ({"x": np.zeros(2), "y": np.zeros(3)}, "x has 2, y has 3"),
    ],
)
def test_arrays_that_are_no_samples_are_refused(tmp_path, arrays, said):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=said):
        read_arrays(tmp_path / "a.npz")


def test_every_cut_of_an_archive_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", x=np.arange(6).reshape(2, 3))
    whole = path.read_bytes()
    assert read_arrays(path)["x"].tolist() == [[0, 1, 2], [3, 4, 5]]
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="a.npz"):
            read_arrays(path)


SPECS = (
    TensorSpec("audio", "float32", (1, 4), (1, 2), (1, 6)),
    TensorSpec("speaker", "int64", (1,), (1,), (1,)),
)


def test_samples_become_calls_of_the_models_types():
    audio, speakers = np.arange(8.0).reshape(2, 4), np.array([3.0, 5.0])
    for arrays in (
        {"speaker": speakers, "audio": audio},
        {"arr_0": audio[:, None], "arr_1": speakers},
    ):
        _, call = calls_of(arrays, SPECS, "a.npz")
        assert [(x.dtype, x.tolist()) for x in call] == [
            ("float32", [[4, 5, 6, 7]]),
            ("int64", [5]),
        ]
    assert [x.tolist() for x, _ in at_bounds(call, SPECS)] == [[[4, 5]], [[4, 5, 6, 7, 4, 5]]]
    assert at_bounds(call[1:], SPECS[1:]) == []


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"audio": np.zeros((1, 4))}, "takes audio, speaker"),
        ({"audio": np.zeros((1, 7)), "speaker": np.zeros(1)}, r"takes float32 \[1, 2..6\]"),
        ({"audio": np.zeros((1, 4)), "speaker": np.array([0.5])}, "do not fit int64"),
        ({"audio": np.full((1, 4), 1e300), "speaker": np.zeros(1)}, "do not fit float32"),
    ],
)
def test_samples_that_the_model_does_not_take_are_refused(arrays, said):
    with pytest.raises(InputError, match=said):
        calls_of(arrays, SPECS, "a.npz")
