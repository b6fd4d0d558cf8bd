"""The calibrated stages on tiny models, run in this process and judged by the reference maths."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiny
from edgemake.build import stages
from edgemake.checkpoint.weights import open_tensors
from edgemake.errors import InputError
from edgemake.families import FAMILIES
from edgemake.graph.ops import INPUTS
from edgemake.graph.patterns import groups
from edgemake.interpreter import reference
from edgemake.interpreter.operations import Interpreter
from edgemake.quant import calibrated, device, sampling
from edgemake.quant.folding import Fold
from edgemake.quant.orders import reordered
from edgemake.quant.rounding import round_rows
from edgemake.tokenizer.load import load_tokenizer

CPU = torch.device("cpu")
FEW = "quant.calibration.tokens=2048"


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    """Every feature at once: biases, QK norm, a sliding window, a wide head and a tied table."""
    folder = tmp_path_factory.mktemp("odd")
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    tiny.save_model(
        folder, "qwen3", attention_bias=True, head_dim=32, tie_word_embeddings=True, **window
    )
    return folder


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(device, "_fast_type", lambda _: torch.float32)


def float_weights(found):
    return open_tensors(
        {n: f.path for n, f in found.model.fetched.files.items()}, found.target.spec
    )


def steps(found):
    with stages.engine_for(found.composed, found.model.store) as engine:
        return stages.plan(found, engine).program.upstream


def log_probabilities(spec, weights, tokens):
    hidden = reference.hidden_states(spec, weights, tokens, 1024)
    return reference.logits(spec, weights, hidden).log_softmax(-1).flatten(0, 1)


def divergence(found, weights):
    spec = found.target.spec
    tokens = torch.from_numpy(np.random.default_rng(9).integers(0, tiny.VOCAB, (4, 256)))
    truth, got = (log_probabilities(spec, w, tokens) for w in (float_weights(found), weights))
    return F.kl_div(got, truth, reduction="batchmean", log_target=True).item()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_fold_changes_the_matrices_and_not_the_function(name, tmp_path, checked, float32):
    tiny.save_model(tmp_path, name, **next(iter(FAMILIES[name].TINY.values())))
    found = checked(tmp_path)
    for part in found.target.spec.blocks:
        layer, sharing = device.Layer.load(float_weights(found), part, CPU), groups(part.graph)
        widths = {group.names[0]: layer.tensors[group.names[0]].shape[1] for group in sharing}
        fold = Fold(sharing, {}, {})
        for group, (first, width) in zip(sharing, widths.items(), strict=True):
            if group.scaled:
                fold.scales[first] = torch.rand(width) + 0.5
            if heads := group.value_heads:
                size = len(layer.tensors[group.values[0]]) // heads
                fold.bases[first] = torch.eye(size) + 0.1 * torch.randn(heads, size, size)
        given = [torch.randn(2, 12, *part.graph.nodes[i].shape) for i in part.graph.of(*INPUTS)]
        folded = fold.apply(layer.tensors)
        (y, before), (same, after) = (traced(part, t, given) for t in (layer.tensors, folded))
        assert all(torch.allclose(a, b, atol=1e-3) for a, b in zip(y, same, strict=True))
        for group in sharing:
            for matrix in group.names:
                assert not (
                    (group.scaled or group.values)
                    and torch.allclose(folded[matrix], layer.tensors[matrix])
                )
                (inputs, gradients), (new_inputs, new_gradients) = before[matrix], after[matrix]
                assert torch.allclose(fold.inputs(matrix, inputs), new_inputs, 1e-3, 1e-3)
                assert torch.allclose(fold.gradients(matrix, gradients), new_gradients, 1e-2, 1e-2)


def traced(part, tensors, given):
    """A block's outputs, and each matrix's input and gradient."""
    inputs, outputs = {}, {}

    def record(name, h, weight):
        inputs[name], outputs[name] = h, F.linear(h, weight)
        return outputs[name]

    interpreter = Interpreter(lambda name, rows: tensors[name], product=record)
    y = part.graph.walk(interpreter, [x.requires_grad_() for x in given])
    back = torch.autograd.grad(y[-1].square().sum(), list(outputs.values()))
    return y, {n: (inputs[n][0], g[0]) for n, g in zip(outputs, back, strict=True)}


def test_every_matrix_of_a_llama_block_gets_a_fold(odd_model, checked):
    assert all(group.folds for group in groups(checked(odd_model).target.spec.blocks[0].graph))


def test_calibration_uses_the_rope_factors_of_the_file(tmp_path, checked, run_here):
    tiny.save_model(tmp_path, "phi3", **FAMILIES["phi3"].TINY["long-factors"])
    texts = {}
    for context in (128, 1024):
        found = checked(
            tmp_path,
            "quant=best",
            "quant.calibration.tokens=128",
            f"export.context_length={context}",
        )
        upstream = steps(found)
        made = [upstream.calibration, upstream.tensors, upstream.tensors.inputs["guides"]]
        assert [step.params.spec.rope.long for step in made] == [context > 128] * 3
        texts[context] = np.load(run_here(upstream.calibration)[0]["tokens.npy"])
    assert (texts[128] != texts[1024]).any()


def test_the_model_writes_samples_of_its_own_distribution(odd_model, checked, run_here):
    found = checked(odd_model, FEW)
    tokens = np.load(run_here(steps(found).calibration)[0]["tokens.npy"])
    assert tokens.shape == (8, 256) and tokens.dtype == np.int64
    assert tokens[0, 0] == 1 and len(set(tokens[:, 0])) > 4
    logs = log_probabilities(found.target.spec, float_weights(found), torch.from_numpy(tokens))
    logs = logs.view(8, 256, -1)[:, :-1]
    surprise = -logs.gather(2, torch.from_numpy(tokens[:, 1:, None])).mean()
    assert abs(surprise + (logs.exp() * logs).sum(2).mean()) < 0.1  # the entropy


def test_the_text_hangs_on_the_seed_and_not_on_memory(tiny_llama, checked, run_here, monkeypatch):
    def text(seed):
        found = checked(tiny_llama, "quant.calibration.tokens=20", f"quant.calibration.seed={seed}")
        return np.load(run_here(steps(found).calibration)[0]["tokens.npy"]).tolist()

    first, other = text(0), text(1)
    monkeypatch.setattr(sampling, "HELD_WEIGHTS", 0)
    assert text(0) == first != other


def test_a_users_text_is_cut_into_windows(tiny_llama, checked, run_here, tmp_path):
    plain, lines = tmp_path / "a.txt", tmp_path / "a.jsonl"
    plain.write_text("\n\n".join([tiny.TEXT] * 9), "utf-8-sig", newline="\r\n")
    lines.write_text((json.dumps({"text": tiny.TEXT}) + "\n") * 9)
    ids = load_tokenizer(tiny_llama).encode("\n\n".join([tiny.TEXT] * 9))
    for path in (plain, lines):
        found = checked(
            tiny_llama, f"quant.calibration.text={path}", "quant.calibration.tokens=300"
        )
        tokens = np.load(run_here(steps(found).calibration)[0]["tokens.npy"])
        assert tokens.tolist() == [ids[:150], ids[150:300]]
    with pytest.raises(InputError, match=f"set quant.calibration.tokens={len(ids)}"):
        run_here(steps(checked(tiny_llama, f"quant.calibration.text={plain}")).calibration)


@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bfloat16"])
def test_each_method_loses_less_than_the_one_before(
    odd_model, checked, run_here, monkeypatch, bf16
):
    monkeypatch.setattr(device, "_fast_type", lambda _: torch.bfloat16 if bf16 else torch.float32)
    losses = []
    for method in ("mse", "gptq", "guided"):
        found = checked(odd_model, "quant=best", f"quant.method={method}", FEW)
        tensors = open_tensors(run_here(steps(found).tensors)[0], found.target.spec)
        losses.append(divergence(found, tensors))
        for part in ("q", "scale"):  # or the linker would store the table twice
            assert np.array_equal(
                *(tensors.raw(f"{n}:{part}") for n in ("embedding", "classifier"))
            )
    assert losses[2] < losses[1] < 0.7 * losses[0], losses


def test_rules_and_tables_of_every_width_calibrate(tiny_llama, checked, run_here):
    rules = "quant.rules=[{match: 'layers.0.*', bits: 32}, {match: '*.v', bits: 8}]"
    losses = []
    for method in ("mse", "guided"):
        overrides = ["quant=8da4w", "quant.embedding.bits=4", rules, f"quant.method={method}", FEW]
        found = checked(tiny_llama, *overrides)
        tensors = open_tensors(run_here(steps(found).tensors)[0], found.target.spec)
        assert tensors.layout == found.target.layout
        losses.append(divergence(found, tensors))
    assert losses[1] < losses[0]


def test_gptq4_has_activation_order_and_beats_rounding(tiny_llama, checked, run_here):
    losses = []
    for method in ("mse", "gptq"):
        overrides = ["quant=gptq4", "quant.group_size=32", f"quant.method={method}", FEW]
        found = checked(tiny_llama, "backend=llama2rs", *overrides)
        tensors = open_tensors(run_here(steps(found).tensors)[0], found.target.spec)
        losses.append(divergence(found, tensors))
    group = tensors.quantized("layers.1.down").group
    assert np.bincount(group).tolist() == [32] * 4 and (np.diff(group) < 0).any()
    assert losses[1] < 0.9 * losses[0]


def test_estimated_losses_match_the_kl_of_rounding_one_matrix(tiny_llama, checked, run_here):
    found = checked(tiny_llama, "quant=8da4w", "quant.method=rtn", FEW)
    upstream = steps(found)
    step = calibrated.sensitivity_step(
        found.target.spec, found.quant, upstream.weights, upstream.calibration
    )
    files, result = run_here(step)
    losses, exact = result["losses"], reordered(float_weights(found), found.target.spec, files)

    class OneRounded:
        def __init__(self, name):
            self.name = name

        def read(self, name, rows=slice(None)):
            values = exact.read(name, rows)
            if name != self.name:
                return values
            return round_rows(values, found.target.layout[name], "rtn").dequantize()

    for name in ("layers.0.q", "layers.0.v", "layers.1.gate", "layers.2.down", "classifier"):
        _, narrow, wide = losses[name][0]
        assert 0.6 < (narrow - wide) / divergence(found, OneRounded(name)) < 1.6, name


def test_a_token_with_massive_activations_ruins_no_other(tmp_path, checked, run_here):
    """As Granite's first token has: one feed-forward channel, thousands of times the others."""
    model = tiny.save_model(tmp_path)
    with torch.no_grad():
        table, block = model.model.embed_tokens.weight, model.model.layers[0]
        table[:, 0], table[1, 0] = 0, 50  # BOS alone has this channel
        block.self_attn.o_proj.weight[0] = 0
        for matrix in (block.mlp.gate_proj.weight, block.mlp.up_proj.weight):
            matrix[0] = 0
            matrix[0, 0] = 40
    model.save_pretrained(tmp_path)
    losses = []
    for method in ("mse", "gptq"):
        found = checked(tmp_path, f"quant.method={method}", *[FEW] * (method == "gptq"))
        files, _ = run_here(steps(found).tensors)
        losses.append(divergence(found, open_tensors(files, found.target.spec)))
    assert losses[1] < losses[0]
