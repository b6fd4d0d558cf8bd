"""A tiny random model of each architecture gives what transformers gives, or is refused by name."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from edgemake import api
from edgemake.formats.picture import PictureSettings

pytestmark = pytest.mark.slow

LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"intermediate_size": 64, "vocab_size": 128, "max_position_embeddings": 40}
TEXT |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "num_labels": 3}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
VIT = LAYER | {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1], "image_size": 32}
SWIN = {"embed_dim": 16, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4, "image_size": 32}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2]}
SOUND = LAYER | {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
SOUND |= {"intermediate_size": 64, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}

TEXTS = {
    "AlbertForSequenceClassification": TEXT | {"embedding_size": 16},
    "BigBirdForTokenClassification": TEXT | {"attention_type": "original_full"},
    "CamembertForTokenClassification": TEXT | {"pad_token_id": 1},
    "Data2VecTextForSequenceClassification": TEXT | {"pad_token_id": 1},
    "DebertaForSequenceClassification": TEXT | {"pooler_hidden_size": 32},
    "DebertaV2ForTokenClassification": TEXT
    | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "ElectraForTokenClassification": TEXT | {"embedding_size": 16},
    "ErnieForSequenceClassification": TEXT | {"num_labels": 1},
    "GPT2ForSequenceClassification": TEXT,
    "LlamaForSequenceClassification": DECODER,
    "MegatronBertForTokenClassification": TEXT,
    "MobileBertForSequenceClassification": TEXT
    | {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1},
    "RemBertModel": TEXT | {"input_embedding_size": 16},
    "RoFormerForTokenClassification": TEXT,
    "SqueezeBertForSequenceClassification": TEXT | {"embedding_size": 32},
}
PICTURES = {
    "BeitForImageClassification": VIT | {"use_relative_position_bias": True},
    "CLIPVisionModelWithProjection": VIT | {"projection_dim": 16},
    "ConvNextForImageClassification": STAGES | {"num_stages": 2},
    "ConvNextV2Model": STAGES | {"num_stages": 2},
    "DeiTForImageClassification": VIT,
    "Dinov2Model": VIT | {"image_size": 48},
    "IJepaForImageClassification": VIT,
    "MobileNetV1ForImageClassification": {"image_size": 32, "depth_multiplier": 0.25},
    "MobileNetV2ForImageClassification": {"image_size": 32, "depth_multiplier": 0.25},
    "PoolFormerForImageClassification": PYRAMID | {"padding": [2, 1]},
    "RegNetForImageClassification": STAGES | {"embedding_size": 16, "groups_width": 8},
    "SegformerForImageClassification": PYRAMID
    | {"sr_ratios": [2, 1], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]},
    "SiglipVisionModel": VIT,
    "SwinForImageClassification": SWIN,
    "Swinv2Model": SWIN,
}
SOUNDS = {"HubertForSequenceClassification": SOUND, "WavLMForCTC": SOUND}
REFUSED = {
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 32, "num_layers": 1, "vocab_size": 128},
    "FalconForCausalLM": TEXT,
}
FLOAT = ("source.uri=model", "quant=none")


def _same(found, expected):
    expected = expected.detach().numpy()
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("kind", TEXTS)
def test_a_text_model_matches_transformers(project, kind):
    model, built = project.save(kind, **TEXTS[kind]), project.build(*FLOAT, "export.route=exported")
    for length in 3, 17, built.manifest["recipe"]["export"]["context_length"]:
        ids = torch.randint(4, 128, (1, length))
        inputs = [ids, torch.ones_like(ids), ids * 0][: len(built.manifest["model"]["inputs"])]
        result = model(ids)
        expected = result.logits if "logits" in result else result.last_hidden_state.mean(1)
        _same(project.call(built, *(x.numpy() for x in inputs))[0], expected)


@pytest.mark.parametrize("kind", PICTURES)
def test_a_vision_model_matches_transformers(project, kind):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)
    model, built = project.save(kind, processor, **PICTURES[kind]), project.build(*FLOAT)
    image = Image.open(project.pictures(1)[0])
    result = model(**processor(image, return_tensors="pt"))
    expected = next(result[n] for n in ("logits", "image_embeds", "pooler_output") if n in result)
    pixels = PictureSettings(**built.manifest["model"]["picture"]).pixels(image)
    _same(project.call(built, pixels)[0], expected)


@pytest.mark.parametrize("kind", SOUNDS)
def test_a_model_without_a_task_matches_transformers_as_tensors(project, kind):
    model = project.save(kind, **SOUNDS[kind])
    used = {name: x for name, x in model.state_dict().items() if "masked_spec_embed" not in name}
    model.save_pretrained("model", state_dict=used)  # as wav2vec2-base-960h was saved
    np.savez("clips.npz", input_values=np.random.default_rng(0).normal(size=(2, 400)))
    built = project.build(
        *FLOAT, "source.inputs=clips.npz", "export.shapes.input_values=[1,100..900]"
    )
    clip = torch.randn(1, 777)
    _same(project.call(built, clip.numpy())[0], model(clip).logits)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_writes_text_needs_a_family(project, kind):
    project.save(kind, **REFUSED[kind])
    with pytest.raises(api.InputError, match=kind):
        project.check(*FLOAT, "export.route=exported")
