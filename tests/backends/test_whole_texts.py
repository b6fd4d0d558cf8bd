"""Models that read a whole text in one call, on the device backends."""

import numpy as np
import pytest
import torch
import transformers

import encoders
import tiny
from edgemake import api
from edgemake.families import ENCODERS
from edgemake.runtime.methods import open_methods

QNN = ("backend=qnn", "backend.soc=SM8550", "quant.calibration.tokens=256")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("overrides", "ran_on", "limit"),
    [
        pytest.param(("backend=openvino", "quant=none", "backend.shard_mb=0.3"), "OpenVINO", 1e-5),
        pytest.param(QNN, "emulator", 0.03),
        pytest.param((*QNN, "quant=16a4w"), "emulator", 0.3, marks=SLOW),
        pytest.param((*QNN[:2], "quant=none"), "emulator", 0.01, marks=SLOW),
        pytest.param((*QNN, "backend.soc=SM8350"), "emulator", 0.05, marks=SLOW),
    ],
)
def test_bert_follows_transformers_at_any_length(build, bert, overrides, ran_on, limit):
    built = build(bert[0], *overrides)
    assert ran_on in built.manifest["verified"]["ran_on"]
    assert "has all attention" in built.manifest["verified"]["checks"][0]
    methods, ids = open_methods(built.model), np.random.default_rng(0).integers(4, 90, (1, 48))
    for length, real in ((48, 48), (9, 9), (20, 9)):
        mask = (np.arange(length)[None] < real).astype(np.int64)
        ((got,),) = methods("forward", [(ids[:, :length], mask)])
        assert np.linalg.norm(got - encoders.embedding_of(bert[1], ids[0, :real].tolist())) < limit


@pytest.mark.parametrize("backend", ["coreml", pytest.param("vulkan", marks=SLOW)])
def test_bert_is_read_back_and_its_weights_are_scored(build, bert, backend):
    built = build(bert[0], f"backend={backend}", "eval=quick", "eval.tokens=200")
    assert built.manifest["verified"]["ran_on"] is None
    assert "the file itself was not run" in built.metrics["scored_on"]
    assert 0.9 < built.metrics["cosine"] < 1
    with pytest.raises(api.EdgemakeError, match="cannot run"):
        api.run(built.out, "hello")


@SLOW
def test_an_emulator_is_named_and_not_timed(build, bert):
    found = api.evaluate(build(bert[0], *QNN).out, tokens=40)
    assert "emulator" in found.quality["scored_on"]
    assert found.speed.latency_ms is None


@SLOW
def test_a_reranker_scores_a_pair_on_openvino(build, tmp_path):
    model = encoders.save_bert(tmp_path, "BertForSequenceClassification")
    ids, types = torch.arange(2, 14)[None], (torch.arange(12)[None] > 4).long()
    methods = open_methods(build(tmp_path, "backend=openvino", "quant=none").model)
    ((got,),) = methods("forward", [(ids.numpy(), np.ones((1, 12), np.int64), types.numpy())])
    expected = model(ids, token_type_ids=types).logits
    assert got == pytest.approx(expected.detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("name", ["modernbert", pytest.param("mistral", marks=SLOW)])
def test_a_window_and_rope_hold_in_a_whole_text(build, tmp_path, name):
    """One looks both ways. The other is a decoder, which here needs no cache."""
    if name == "mistral":
        model = tiny.make_model(name, sliding_window=12).base_model
    else:
        sizes = {key: value for key, value in tiny.LLAMA.items() if key.endswith("size")}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
        config = transformers.AutoConfig.for_model(name, **sizes | ENCODERS[name].TINY["plain"])
        model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path)
    encoders.save_word_pieces(tmp_path)
    encoders.save_modules(tmp_path, {"pooling_mode_mean_tokens": True})
    methods = open_methods(build(tmp_path, "backend=openvino", "quant=none").model)
    ids, mask = np.arange(4, 44)[None], (np.arange(40)[None] < 35).astype(np.int64)
    ((got,),) = methods("forward", [(ids, mask)])
    assert got[0] == pytest.approx(encoders.embedding_of(model, ids[0, :35].tolist()), abs=1e-4)
