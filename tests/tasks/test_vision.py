"""A model that looks answers as transformers does, about pictures as people save them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from edgemake import api
from edgemake.families.common.media import TileSettings
from edgemake.formats.picture import read_picture
from edgemake.recipe.compose import compose
from edgemake.tasks import get_task
from edgemake.tasks.common import pictures
from link_faults import assert_rejected, halve_a_scale, scaled, swap_layers
from media_models import draw, write_pictures

slow, real = pytest.mark.slow, [pytest.mark.slow, pytest.mark.real_model]


@pytest.fixture(scope="module")
def exact(smolvlm, build):
    return build(smolvlm[0], "quant=none", "params.do_image_splitting=true")


@pytest.fixture(scope="module")
def built(smolvlm, build):
    return build(smolvlm[0])


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def inputs_of(processor, images, question, splits):
    parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    given = {"images": [images], "do_image_splitting": splits} if images else {}
    return processor(text=text, **given, return_tensors="pt")


def assert_answers_as(built, model, processor, paths, question, splits, most=12):
    inputs = inputs_of(processor, [Image.open(p).convert("RGB") for p in paths], question, splits)
    ids, prompt = model.generate(**inputs, max_new_tokens=most)[0].tolist(), inputs.input_ids[0]
    done = api.run(built.out, question, images=paths, max_new_tokens=most)
    stops = built.manifest["metadata"]["eos_ids"]
    assert list(done.prompt_ids) == prompt.tolist()
    assert done.text == processor.decode([i for i in ids[len(prompt) :] if i not in stops]).strip()
    return done.text


def assert_sees_as(built, smolvlm, tmp_path, splits):
    texts = set()
    for sizes in ([(50, 70)], [(90, 20), (9, 9)], []):
        paths = [tmp_path / f"{number}.png" for number in range(len(sizes))]
        for size, path in zip(sizes, paths, strict=True):
            noise(size).save(path)
        texts.add(assert_answers_as(built, *smolvlm[1:], paths, "What is it?", splits))
    assert len(texts) == 3


def test_a_float_file_gives_transformers_answer(exact, smolvlm, tmp_path):
    assert_sees_as(exact, smolvlm, tmp_path, splits=True)
    assert any("C++ multimodal runner" in each for each in exact.manifest["verified"]["checks"])


@slow
@pytest.mark.parametrize("word", ["backend=portable", "export.external_weights=true"])
def test_so_does_another_form_with_one_tile(smolvlm, build, tmp_path, word):
    assert_sees_as(build(smolvlm[0], "quant=none", word), smolvlm, tmp_path, splits=False)


@pytest.mark.parametrize("splits", [True, False])
def test_the_tiles_are_transformers(exact, smolvlm, splits):
    shipped = json.loads((exact.out / "preprocessing.json").read_text())
    how = TileSettings(**shipped | {"do_image_splitting": splits})
    for size in [(64, 64), (33, 100), (100, 51), (1, 300), (7, 5)]:
        tiles = [p for p in pictures.pieces_of(noise(size), how) if not isinstance(p, str)]
        wanted = inputs_of(smolvlm[2], [noise(size)], "a", splits).pixel_values[0]
        np.testing.assert_allclose(np.concatenate(tiles), wanted, atol=1e-5)


def test_photos_are_read_upright_and_on_white(tmp_path):
    def read(image, name, **options):
        image.save(tmp_path / name, **options)
        return np.asarray(read_picture(tmp_path / name), float)

    upright, exif = draw("red", "triangle").convert("RGB"), Image.Exif()
    exif[0x0112] = 6  # as a phone that is held upright writes it
    grey = np.asarray(upright.convert("L"))
    for got, wanted in [
        (read(upright.rotate(90, expand=True), "a.jpg", exif=exif), upright),
        (read(draw("red", "triangle", ground=(0, 0, 0, 0)), "a.png"), upright),
        (read(draw("red", "triangle", ground=(0, 0, 0, 0)), "a.gif"), upright),
        (read(upright.convert("CMYK"), "b.jpg"), upright),
        (read(upright, "a.webp"), upright),
        (read(Image.fromarray(grey.astype(np.uint16) * 257), "b.png"), grey[..., None]),
    ]:
        assert np.abs(got - np.asarray(wanted)).mean() < 2


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1)]
)
def test_a_tiff_of_32_bits_is_scaled(tmp_path, dtype, white):
    grey = np.arange(240).reshape(12, 20)
    Image.fromarray((grey / 255 * white + 0.5 * (dtype == "i4")).astype(dtype)).save(
        tmp_path / "a.tiff"
    )
    assert (np.asarray(read_picture(tmp_path / "a.tiff")) == grey[..., None]).all()


@pytest.mark.parametrize("values", [(-1, 1), (0, 1000), (0, np.nan), (0, 1e-4)])
def test_a_tiff_whose_white_is_unclear_is_refused(tmp_path, values):
    Image.fromarray(np.array([values], np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(api.InputError, match="not clear which is white"):
        read_picture(tmp_path / "a.tiff")


def test_huge_pictures_take_little_memory(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "a.png")
    Image.new("L", (12_000, 9_000), 200).save(tmp_path / "b.jpg")  # a phone's 108 megapixels
    script = (
        "from pathlib import Path; from edgemake.formats.picture import read_picture\n"
        "print(read_picture(Path('b.jpg')).getpixel((9, 9))); read_picture(Path('a.png'))"
    )
    limited = [
        "sh",
        "-c",
        'ulimit -v 700000; OPENBLAS_NUM_THREADS=1 exec "$@"',
        "sh",
        sys.executable,
        "-c",
        script,
    ]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "(200, 200, 200)\n" and "a.png has over 64 million pixels" in done.stderr


def test_what_cannot_be_asked_is_refused(exact, tmp_path):
    noise((80, 80)).save(good := tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(good.read_bytes()[:900])
    (tmp_path / "a.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Image.new("1", (14000, 14000)).save(tmp_path / "huge.png")
    for prompt, options, said in [
        ("a", {"images": tmp_path / "absent.png"}, "cannot read"),
        ("a", {"images": tmp_path / "cut.png"}, "cannot be decoded as a picture"),
        ("a", {"images": tmp_path / "a.eps"}, "not a picture in a known format"),
        ("a", {"images": tmp_path / "huge.png"}, "million pixels"),
        (None, {"images": good}, "give --prompt"),
        ("<image> or <image>", {"images": good}, "has 2 of <image>, for 1"),
        ("a b " * 600, {"images": good}, "over the context's 1024"),
        ("a", {"audio": good}, "--audio does not apply"),
    ]:
        with pytest.raises(api.InputError, match=said):
            api.run(exact.out, prompt, **options)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("backend=vulkan", "needs the operations fixed_rows"),
        ("export.context_length=9", "leaves no room"),
        ("export.prefill_chunk=8", "export.prefill_chunk does not apply"),
        ("gates.max_wer=1", "wer is not measured on a model of images"),
        ("params.longest_edge=500", "set it to 192 or less"),
    ],
)
def test_check_refuses_what_does_not_apply(smolvlm, word, said):
    with pytest.raises(api.InputError) as caught:
        api.check(None, [f"source.uri={smolvlm[0]}", word])
    assert any(said in f"{p.message} {p.detail} {p.fix}" for p in caught.value.problems)


def test_check_tells_of_one_tile_and_can_take_the_text_model_alone(smolvlm):
    whole, text = (
        api.check(None, [f"source.uri={smolvlm[0]}", *words])
        for words in ([], ["params.model_type=llama"])
    )
    assert (whole.family, text.family) == ("smolvlm", "llama")
    tile, note = (each.message for each in whole.problems)
    assert "one tile" in tile and "v stays float" in note
    assert any("left out: connector, vision_model" in each.message for each in text.problems)


def test_a_narrow_text_model_keeps_v_float_unless_a_rule_names_it(smolvlm):
    words = [f"source.uri={smolvlm[0]}"]
    usual, ruled = (
        api.check(None, [*words, *more]).file_bytes
        for more in ([], ["quant.rules=[{match: layers.*.v, bits: 8}]"])
    )
    assert ruled < usual


def test_examples_are_read_in_the_forms_that_trainers_take(tmp_path):
    def chat(*parts):
        return [{"role": "user", "content": [*parts]}, {"role": "assistant", "content": [answer]}]

    question, answer = ({"type": "text", "text": text} for text in ("What?", "A fox."))
    rows = [
        {"image": "a.png", "prompt": "<image>What?", "completion": "A fox."},
        {"images": [{"path": "a.png"}], "messages": chat({"type": "image"}, question)},
        {"messages": chat({"type": "image", "image": "a.png"}, question)},
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = get_task("vision").read_examples(path, "exact")
    assert [(e.media, e.question, e.wanted) for e in found] == [
        (("a.png",), "<image>What?", "A fox.")
    ] * 3
    path.write_text(json.dumps({"messages": chat({"type": "image", "url": "a.png"}, question)}))
    with pytest.raises(api.InputError, match="has no path"):
        get_task("vision").read_examples(path, "exact")


def test_eval_and_the_gates_agree(smolvlm, exact, build, tmp_path):
    words = [f"eval.examples={(rows := write_pictures(tmp_path))}", "eval.max_new_tokens=4"]
    built, options = build(smolvlm[0], *words), {"examples": rows, "max_new_tokens": 4}
    done = api.evaluate(built.out, reference=smolvlm[0], **options)
    assert {"size_mb": done.size_mb, **done.quality} == built.metrics
    said = api.run(built.out, "What is it?", images=tmp_path / "1.png", max_new_tokens=4)
    assert done.answers[1].answer == said.text and done.speed.prefill_tokens_per_s > 0
    same = api.evaluate(exact.out, reference=smolvlm[0], speed=False, **options).quality
    assert same["agreement"] == 1 and abs(same["answer_kl"]) < 1e-5 < done.quality["answer_kl"]
    with pytest.raises(api.VerificationError, match="give the model more bits"):
        build(smolvlm[0], *words, "gates.max_answer_kl=0")


def test_inspect_lists_the_runners_methods(built):
    found = api.inspect(built.out, runtime="android")
    assert found.verdict.failures == ()
    assert {each.name: [v.shape for v in each.inputs] for each in found.program.methods} == {
        "vision_encoder": [(1, 3, 32, 32)],
        "token_embedding": [(1, 1024)],
        "text_decoder": [(1, 1024, 64), (1,)],
    }


def shift_patches(key, read):
    return np.roll(read(key), 1, 0) if key == "vision.positions" else read(key)


FAULTS = [swap_layers, halve_a_scale, shift_patches, scaled("vision.layers.1.down:scale", 0.5)]
FAULTS += [scaled("embedding:scale", 1.01)]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("model", ["tiny", pytest.param("smolvlm-256m", marks=real)])
def test_a_wrongly_linked_file_fails(smolvlm, tmp_path, monkeypatch, model, fault):
    composed = compose(None, [f"source.uri={smolvlm[0]}"]) if model == "tiny" else compose(model)
    assert_rejected(composed, fault, tmp_path, monkeypatch)


@slow
def test_the_file_runs_on_an_older_runtime(smolvlm, build):
    checks = build(smolvlm[0], "export.min_runtime=1.4").manifest["verified"]["checks"]
    assert any("ExecuTorch 1.4.0" in each for each in checks)


@slow
@pytest.mark.real_model
@torch.no_grad()
def test_the_real_model_matches_transformers_and_bears_its_default(tmp_path):
    import transformers
    from transformers.models.idefics3 import image_processing_pil_idefics3 as pillow

    source = compose("smolvlm-256m").recipe.source
    name, at = source.uri.removeprefix("hf://"), {"revision": source.revision}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **at)
    tiles = pillow.Idefics3ImageProcessorPil.from_pretrained(name, **at)
    processor = transformers.Idefics3Processor(tiles, tokenizer, 64, tokenizer.chat_template)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32", **at)
    whole = api.build("smolvlm-256m", ["quant=none"], out=tmp_path / "whole")
    small = api.build("smolvlm-256m", out=tmp_path / "small")
    assert small.metrics["answer_kl"] < 0.06
    questions = "What color is the shape?", "What shape is in the picture?"
    for drawn in [("red", "circle"), ("blue", "square"), ("green", "triangle")]:
        draw(*drawn).save(path := tmp_path / "a.png")
        for question, word in zip(questions, drawn, strict=True):
            exact = assert_answers_as(whole, model, processor, [path], question, False, 16)
            got = api.run(small.out, question, images=path, max_new_tokens=16).text
            print(drawn, repr(exact), repr(got))
            assert word in exact.lower() and word in got.lower()
