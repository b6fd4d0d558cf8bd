"""Checkpoints that torchao, compressed-tensors and MLX quantized, written by those libraries."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer, QATConfig
from transformers import AutoModelForCausalLM, TorchAoConfig

import tiny
from edgemake.checkpoint.row_scaled import split_words
from edgemake.errors import InputError
from edgemake.formats.quantized import pack4
from edgemake.recipe.compose import compose
from edgemake.runtime.open import open_runner
from trainers import assert_same_tensors, said

pytestmark = pytest.mark.filterwarnings("ignore")
INT4 = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, 96).tolist()


def is_table(module, _):
    return isinstance(module, torch.nn.Embedding)


def train_aware(model, tokens, table=None, steps=3):
    """Unsloth's int8-int4 scheme, in the torchao calls that it makes."""
    table = table or IntxWeightOnlyConfig(torch.int8, PerAxis(0))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    quantize_(model, QATConfig(table, step="prepare"), is_table)
    quantize_(model, QATConfig(INT4, step="prepare"))
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.tensor([tokens])
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    quantize_(model, QATConfig(table, step="convert"), is_table)
    quantize_(model, QATConfig(INT4, step="convert"))
    return model


def save_pickled(model, folder):
    model.config.save_pretrained(folder)
    (folder / "model.safetensors").unlink(missing_ok=True)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def save_floats(state, folder, config):
    config.save_pretrained(folder)
    floats = {name: tensor.dequantize().float().clone() for name, tensor in state.items()}
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def distances(built, converted, tokens, folder):
    """From the converted model, as RMS of logits: the file's, and its own weights' in float."""
    runner, batch = open_runner(built.model), torch.tensor([tokens])
    found = np.concatenate([runner.feed([token], i) for i, token in enumerate(tokens)])
    floats = save_floats(converted.state_dict(), folder, converted.config)
    exact = AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)(batch).logits[0]
    expected = converted(batch).logits[0].float().numpy()
    return [float(np.sqrt(np.mean((x - expected) ** 2))) for x in (found, exact.numpy())]


def assert_integers_in_file(built, converted):
    data = built.model.read_bytes()
    for name, weight in converted.state_dict().items():
        if hasattr(weight, "qdata"):
            q = weight.qdata.numpy()
            held = pack4(q, 8) if weight.target_dtype == torch.int4 else q
            if held is not q and "embed" in name:  # the lookup has the first in the high nibble
                held = held << 4 | held >> 4
            assert all(row.tobytes() in data for row in held[:: max(1, len(held) // 4)]), name


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_a_qat_checkpoints_file_matches_its_converted_model(copy, tmp_path, build, bits):
    table = IntxWeightOnlyConfig(torch.int4, PerGroup(32)) if bits == 4 else None
    converted = train_aware(tiny.make_model(), TOKENS, table)
    save_pickled(converted, copy)
    built = build(copy)
    assert "4-bit torchao in groups of 32; its integers pass through" in said(built, "note")
    assert_integers_in_file(built, converted)
    error, noise = distances(built, converted, TOKENS, tmp_path / "floats")
    print(f"error {error:.4f}, noise {noise:.4f}")
    assert error < 1.5 * noise < 0.1


@pytest.mark.slow
@pytest.mark.real_model
def test_the_real_model_trained_aware_matches_its_converted_model(check, tmp_path, build):
    from edgemake.tokenizer.load import load_tokenizer

    source = compose("smollm2", []).recipe.source
    files = check(source.uri, f"source.revision={source.revision}").model.fetched.files
    folder = files["config.json"].path.parent
    tokens = load_tokenizer(folder).encode(tiny.TEXT)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    save_pickled(converted := train_aware(model, tokens, steps=2), tmp_path)
    built = build(tmp_path, f"source.tokenizer={folder}")
    assert_integers_in_file(built, converted)
    error, noise = distances(built, converted, tokens, tmp_path / "floats")
    print(f"error {error:.4f}, noise {noise:.4f}")
    assert error < 1.5 * noise
    for used in (tmp_path, built.out):
        shutil.rmtree(used)


def test_scales_trained_in_bf16_reach_the_file_unchanged(copy, build):
    converted = train_aware(tiny.make_model().bfloat16(), TOKENS)
    save_pickled(converted, copy)
    built = build(copy)
    assert "every quantized weight keeps its exact value" in said(built, "note")
    scale = converted.model.layers[1].mlp.down_proj.weight.scale
    assert scale.view(torch.int16).numpy().tobytes() in built.model.read_bytes()


@pytest.mark.parametrize(
    "config",
    [
        INT4,
        IntxWeightOnlyConfig(torch.int3, PerGroup(64), MappingType.ASYMMETRIC),
        IntxWeightOnlyConfig(torch.int8, PerAxis(0), MappingType.ASYMMETRIC),
    ],
)
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_torchao_saved_by_transformers_is_read(tmp_path, weights_of, config, family):
    plain = tiny.save_model(tmp_path / "base", family, tokenizer=False)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=TorchAoConfig(config)
    )
    model.save_pretrained(tmp_path / "saved")
    floats = save_floats(model.state_dict(), tmp_path / "floats", plain.config)
    assert_same_tensors(weights_of(tmp_path / "saved", "quant=none"), weights_of(floats), 1e-7)


def test_a_qat_quantizers_integers_pass_through_in_torchtunes_order(copy, build):
    """What `tune run quantize` saves. test_torchtune.py runs torchtune itself."""
    from checkpoint_forms import Original

    quantizer, original = Int8DynActInt4WeightQATQuantizer(groupsize=32), Original(copy)
    original.state = quantizer.convert(quantizer.prepare(tiny.make_model())).state_dict()
    torch.save(original.torchtune(), copy / "model-8da4w.pt")
    built = build(copy / "model-8da4w.pt")
    k = original.state["model.layers.1.self_attn.k_proj.weight"]
    assert pack4(k.numpy(), 8).tobytes() in built.model.read_bytes()


def test_trained_integers_that_do_not_fit_are_not_rounded_again_unasked(copy, check):
    model = tiny.make_model()
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32), MappingType.ASYMMETRIC))
    save_pickled(model, copy)
    with pytest.raises(InputError, match="(?s)it has zero points.*quant.requantize=true"):
        check(copy)


@pytest.mark.parametrize("pickled", [True, False])
def test_another_torchao_tensor_is_refused_by_what_it_holds(copy, check, pickled):
    quantize_(model := tiny.make_model(), Float8WeightOnlyConfig())
    flat, metadata = flatten_tensor_state_dict(model.state_dict())
    save_pickled(model, copy) if pickled else save_file(flat, copy / "model.safetensors", metadata)
    with pytest.raises(InputError, match="a torchao tensor of qdata in F8_E4M3"):
        check(copy)


@given(st.integers(1, 8), st.integers(1, 70), st.integers(0, 99))
def test_words_split_as_compressed_tensors_packs_them(bits, count, seed):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    values = np.random.default_rng(seed).integers(0, 2**bits, (3, count))
    words = pack_to_int32(torch.tensor(values - 2 ** (bits - 1), dtype=torch.int8), bits)
    np.testing.assert_array_equal(split_words(words.numpy(), bits, count), values)


def compress(folder, scheme, **weights):
    """Saves a compressed model in `folder`, and returns the folder of its weights as floats."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(scheme, ["Linear"]).model_dump()
    scheme["weights"] |= weights
    model = tiny.make_model()
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    floats = {name: p for name, p in model.state_dict().items() if name.endswith(".weight")}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            how = module.quantization_scheme.weights
            groups = module.weight.data.reshape(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), how)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
            floats[f"{name}.weight"] = quantization.fake_quantize(module.weight, scale, zero, how)
    expected = save_floats(floats, folder.with_name("floats"), model.config)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return expected


COMPRESSED = {
    "W4A16": ({"group_size": 64}, "8da4w", "pass"),
    "W4A16_ASYM": ({"group_size": 32}, "8da4w", "requantize"),
    "W4A8": ({"group_size": 32}, "8da4w", "pass"),
    "W8A8": ({}, "8da8w", "pass"),
    "W8A16": ({"group_size": 32}, "8da8w", "requantize"),
    "FP8": ({}, "8da8w", "requantize"),
    "FP8_DYNAMIC": ({}, "8da4w", "requantize"),
}


@pytest.mark.parametrize("scheme", COMPRESSED)
def test_compressed_tensors_pass_where_they_fit_and_else_warn(copy, scheme, check, weights_of):
    weights, quant, route = COMPRESSED[scheme]
    expected = compress(copy, scheme, **weights)
    assert_same_tensors(weights_of(copy, "quant=none"), weights_of(expected), 1e-7)
    checked = check(copy, f"quant={quant}")
    assert checked.packed == route
    assert ("cannot pass through" in said(checked, "warning")) == (route == "requantize")


def test_compressed_integers_reach_the_file(copy, build):
    compress(copy, "W4A16", group_size=32)
    words = load_file(copy / "model.safetensors")["model.layers.2.mlp.down_proj.weight_packed"]
    assert words.numpy().tobytes() in build(copy).model.read_bytes()


@pytest.mark.slow
def test_eight_bit_integers_reach_the_file_but_for_the_lowest(copy, build):
    compress(copy, "W8A8")
    q = load_file(copy / "model.safetensors")["model.layers.2.mlp.down_proj.weight"]
    built = build(copy, "quant=8da8w")
    assert q.min() == -128 and "-128 becomes -127" in said(built, "note")
    assert q.clamp(min=-127).numpy().tobytes() in built.model.read_bytes()


def test_rotated_compressed_tensors_are_refused(copy, check, edit):
    compress(copy, "W8A8")
    settings = json.loads((copy / "config.json").read_text())["quantization_config"]
    edit(copy / "config.json", quantization_config=settings | {"transform_config": {"u": {}}})
    with pytest.raises(InputError, match="with a transform_config"):
        check(copy)


def convert_with_mlx(source, folder, **options):
    mlx_lm = pytest.importorskip("mlx_lm", reason="MLX has no build for this system")
    mlx_lm.convert(str(source), str(folder), **options)
    return folder


@pytest.mark.parametrize(
    "options", [{"q_bits": 4}, {"q_bits": 3}, {"q_bits": 8}, {"quant_predicate": "mixed_2_6"}]
)
def test_mlx_is_read_as_mlx_reads_it(tmp_path, weights_of, options):
    tiny.save_model(tmp_path / "base", tie_word_embeddings=options.get("q_bits") == 3)
    saved = convert_with_mlx(tmp_path / "base", tmp_path / "q", quantize=True, **options)
    floats = convert_with_mlx(saved, tmp_path / "floats", dequantize=True)
    assert_same_tensors(weights_of(saved, "quant=none"), weights_of(floats), 1e-6)


def test_mlx_is_requantized_with_a_warning_and_its_cost(tiny_llama, tmp_path, build):
    built = build(convert_with_mlx(tiny_llama, tmp_path / "q", quantize=True, q_group_size=32))
    assert "4-bit MLX in groups of 32, which cannot pass through" in said(built, "warning")
    assert 0 < built.metrics["requantize_error"] < 0.1


def test_mlx_floats_are_refused_by_name(tiny_llama, tmp_path, check):
    saved = convert_with_mlx(tiny_llama, tmp_path / "q", quantize=True, q_mode="mxfp4")
    with pytest.raises(InputError, match="MLX's mxfp4"):
        check(saved)
