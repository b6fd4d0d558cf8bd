"""Building .bin files, what is refused, and a .bin as a source."""

import json
from itertools import islice

import numpy as np
import pytest

import flat_models
import tiny
from edgemake.backends.flat import link, verify
from edgemake.backends.flat.steps import FlatTarget
from edgemake.commands import run as generation
from edgemake.engine.step import Job
from edgemake.errors import InputError, VerificationError
from edgemake.formats.flat.constants import STOCK
from edgemake.formats.flat.header import read_header
from edgemake.formats.flat.reader import FlatFile
from edgemake.runtime.bin_runner import pattern
from edgemake.runtime.generate import Sampling, decode
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer

C, V1, V2 = (
    ["backend=llama2c"],
    ["backend=llama2c", "backend.version=1"],
    ["backend=llama2c", "quant=q8_0"],
)
RUST, RUST_4BIT = ["backend=llama2rs", "quant=none"], ["backend=llama2rs", "quant=gptq4"]
TOKENS = np.random.default_rng(0).integers(tiny.VOCAB, size=150).tolist()
PROMPT = "Once upon a time"
# The first tokens after PROMPT, in texts that run.c and runq.c print too.
GREEDY = {
    "untied": (
        [57, 72, 314, 314, 314, 298, 314, 140, 314, 217, 224, 137, 224, 224, 90, 250],
        [57, 72, 314, 314, 314, 298, 314, 140, 314, 217, 224, 137, 250, 140, 165, 67],
    ),
    "tied": ([234] * 4 + [352] * 12,) * 2,
}


def reference_logits(folder):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return (
            AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0].numpy()
        )


def logits(built):
    runner = open_runner(built.model, built.manifest["runtime"]["constants"])
    rows = [runner.feed(TOKENS[:140], 0, every=True)]
    return np.concatenate(rows + [runner.feed([t], i) for i, t in enumerate(TOKENS[140:], 140)])


@pytest.mark.parametrize("kind", ["untied", "tied"])
def test_every_float_format_computes_what_transformers_does(build, kind, request):
    source = request.getfixturevalue(kind)
    expected = reference_logits(source)
    for overrides, name in ((C, "llama2.c v0"), (V1, "llama2.c v1"), (RUST, "llama2.rs float")):
        built = build(source, *overrides)
        header = read_header(built.model)
        assert (header.variant.name, header.n_kv_heads) == (name, 2)
        assert header.tied == (kind == "tied" and overrides is not RUST)
        assert (built.out / "tokenizer.bin").is_file()
        np.testing.assert_allclose(logits(built), expected, atol=2e-4)


@pytest.mark.parametrize("kind", GREEDY)
def test_greedy_text_is_what_the_c_runners_print(build, kind, request):
    for overrides, expected in zip((C, V2), GREEDY[kind], strict=True):
        built = build(request.getfixturevalue(kind), *overrides)
        tokenizer = load_tokenizer(built.out / "tokenizer.bin")
        prompt = tokenizer.encode(PROMPT)
        runner = open_runner(built.model)
        new = decode(
            runner, runner.feed([1, *prompt], 0)[-1], 1 + len(prompt), Sampling().chooser()
        )
        assert list(islice(new, 16)) == expected
        text = generation.run(built.out, PROMPT, max_new_tokens=7).text
        assert PROMPT + text == tokenizer.decode(prompt + expected[:7])


def test_scoring_a_v2_file_computes_what_generating_from_it_does(build, untied):
    runner = open_runner(build(untied, *V2).model)
    exact = np.concatenate([runner.feed([token], i) for i, token in enumerate(TOKENS[:40])])
    errors = np.abs(runner.feed(TOKENS[:40], 0, every=True) - exact).max(1)
    assert errors[:4].max() < 1e-5  # later, a last bit may tip an activation
    assert errors.max() < 0.1
    np.testing.assert_array_equal(runner.feed(TOKENS[:40], 0), exact[-1:])


def test_our_own_gptq_gives_activation_order_and_beats_rounding(build, untied):
    options = [*RUST_4BIT, "quant.group_size=32"]
    ours = build(untied, *options, "quant.calibration.tokens=4096")
    group = FlatFile(ours.model).quantized("layers.0.down").group
    assert (np.diff(group) < 0).any()
    exact = logits(build(untied, *RUST))
    rounded = logits(build(untied, *options, "quant.method=rtn"))
    assert np.square(logits(ours) - exact).mean() < np.square(rounded - exact).mean()


@pytest.mark.parametrize(
    ("change", "reason", "rust_too"),
    [
        ({"rope_theta": 100000.0}, "rope_theta is 100000", True),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "linear RoPE scaling", True),
        ({"model_type": "mistral", "sliding_window": 16}, "a sliding window of 16", True),
        ({"rms_norm_eps": 1e-6}, "norm_eps is 1e-06", False),
        ({"eos_token_id": [2, 0]}, "eos_ids is", False),
    ],
)
def test_what_a_stock_runner_cannot_compute_is_refused(check, tmp_path, change, reason, rust_too):
    source = flat_models.save_float(tmp_path / "model", architectures=None, **change)
    for overrides in (C, V2, RUST, RUST_4BIT):
        if rust_too or overrides in (C, V2):
            with pytest.raises(InputError, match=reason):
                check(source, *overrides)
        else:
            check(source, *overrides)


def test_only_the_c_runner_needs_a_bos_of_1(check, untied):
    with pytest.raises(InputError, match="bos_id is 2"):
        check(untied, *C, "metadata.bos_id=2")
    check(untied, *RUST, "metadata.bos_id=2")


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("qwen2", {}, "biases on q, k, v"),
        ("qwen3", {"head_dim": 16}, "QK norm"),
        ("llama", {"head_dim": 32}, "a head size of 32"),
    ],
)
def test_other_architectures_are_refused(check, tmp_path, family, config, reason):
    tiny.save_model(tmp_path / "model", family, **config)
    for overrides in (C, RUST):
        with pytest.raises(InputError, match=reason):
            check(tmp_path / "model", *overrides, "backend.allow_constants=[rope_theta]")


def test_an_allowed_constant_is_recorded_and_computed_with(build, tmp_path):
    source = flat_models.save_float(tmp_path / "model", rope_theta=1e5, rms_norm_eps=1e-3)
    expected = reference_logits(source)
    for overrides, allowed in ((C, "rope_theta,norm_eps"), (RUST, "rope_theta")):
        built = build(source, *overrides, f"backend.allow_constants=[{allowed}]")
        runtime = json.loads((built.out / "manifest.json").read_text())["runtime"]
        assert ",".join(runtime["changes"]) == allowed
        np.testing.assert_allclose(logits(built), expected, atol=2e-4)
    assert runtime["cargo_features"] == ["7B"]
    assert runtime["constants_rs"]["ATTN_GROUPS"] == 2


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ([*V2, "quant.group_size=128"], "128, which does not fit rows of 64"),
        ([*V2, "quant.embedding.group_size=16"], "stores only as 8 bits in groups of 32"),
        ([*RUST_4BIT, "quant.group_size=16"], "use 32, 64 or 128"),
        ([*C, "quant=8da4w"], "no format for the scheme 8da4w"),
        ([*C, "backend.version=2"], "choose quant=q8_0"),
        ([*C, "export.dtype=fp16"], "holds fp32"),
    ],
)
def test_a_setting_that_the_runner_would_misread_is_refused(check, untied, overrides, reason):
    with pytest.raises(InputError, match=reason):
        check(untied, *overrides)


@pytest.mark.parametrize("overrides", [C, V1, V2, RUST], ids=["v0", "v1", "v2", "rust"])
def test_a_bin_is_a_source_that_builds_the_same_bytes(build, tied, tmp_path, overrides):
    first = build(tied, *overrides)
    (folder := tmp_path / "alone").mkdir()
    for name in ("model.bin", "tokenizer.bin"):
        (folder / name).write_bytes((first.out / name).read_bytes())
    second = build(folder / "model.bin", *overrides)
    for name in ("model.bin", "tokenizer.bin"):
        assert (second.out / name).read_bytes() == (folder / name).read_bytes()
    (folder / "model.bin").write_bytes(first.model.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.bin is truncated"):
        build(folder / "model.bin", *overrides)


@pytest.mark.parametrize(
    ("overrides", "lacking"), [(C, ["norm_eps"]), (V2, ["norm_eps", "rope_theta"]), (RUST, [])]
)
def test_constants_that_a_bin_lacks_are_announced(build, check, tied, overrides, lacking):
    def assumed(*stated):
        problems = check(source, *overrides, *stated).problems
        return sorted(p.message.split()[0] for p in problems if "is not stated" in p.message)

    source = build(tied, *overrides).model
    assert assumed() == lacking
    assert assumed("params.rope_theta=10000", "params.norm_eps=1e-5") == []


@pytest.mark.parametrize("fault", ["a weight", "the RoPE order", "the length"])
def test_verify_catches_a_wrong_file(build, untied, tmp_path, monkeypatch, fault):
    header = read_header(build(untied, *C).model)
    params = FlatTarget(pattern(header), header, dict(STOCK))
    files = {"tensors": {"model.safetensors": untied / "model.safetensors"}}
    if fault == "the RoPE order":  # in writer and reader alike, so that the weights read back
        monkeypatch.setattr("edgemake.formats.flat.writer.halves_to_pairs", lambda rows, _: rows)
        monkeypatch.setattr("edgemake.formats.flat.reader.pairs_to_halves", lambda rows, _: rows)
    result = link.link(Job(params, files, {}, tmp_path, lambda *_: None))
    data = bytearray((path := tmp_path / "model.bin").read_bytes())
    data[-8] ^= fault == "a weight"
    path.write_bytes(data[:-4] if fault == "the length" else data)
    job = Job(
        params, files | {"link": {"model.bin": path}}, {"link": result}, tmp_path, lambda *_: None
    )
    reason = {"a weight": "classifier does not read back", "the RoPE order": "logits are off"}
    with pytest.raises(VerificationError, match=reason.get(fault, "truncated")):
        verify.verify(job)
