"""Object detection is a plugin, and edgemake knows nothing of it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from edgemake import api
from edgemake.routes.exported.backbones import own_name, with_own_backbone

PLUGIN = Path(__file__).parents[2] / "examples" / "plugins" / "detection.py"
BACKBONE = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
DETR = {"d_model": 16, "encoder_layers": 0, "decoder_layers": 1, "num_queries": 6, "num_labels": 2}
DETR |= {"decoder_attention_heads": 2, "decoder_ffn_dim": 16, "backbone_config": BACKBONE}


def test_a_tiny_detr_finds_what_transformers_finds(project):
    processor = transformers.DetrImageProcessorPil(size={"height": 32, "width": 48})
    model, (picture,) = (
        project.save("DetrForObjectDetection", processor, **DETR),
        project.pictures(1),
    )
    with torch.no_grad():
        model.class_labels_classifier.bias[1] = 5
        model.save_pretrained("model")
        result = model(**processor(Image.open(picture), return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(result, 0.5)
    boxes = theirs["boxes"][theirs["scores"].argsort(descending=True)].tolist()
    objects = [
        {"label": f"LABEL_{label}", "box": box} for label, box in zip([1] * 6, boxes, strict=True)
    ]
    rows = [{"image": str(picture), "objects": wanted} for wanted in (objects, objects[:2])]
    Path("boxes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copy(PLUGIN, "detection.py")
    recipe = "plugins=[detection.py]", "source.uri=model", "quant=none", "eval.examples=boxes.jsonl"
    built = project.build(*recipe)
    assert (built.metrics["box_agreement"], built.metrics["box_f1"]) == (1, 0.75)
    found = api.run(built.out, images=[picture]).objects
    np.testing.assert_allclose([each["box"] for each in found], boxes, atol=1e-5)
    with pytest.raises(api.VerificationError, match="box_f1"):
        project.build(*recipe, "gates.require=['box_f1>=0.9']")


def test_timms_resnet_becomes_transformers_own():
    config = with_own_backbone({"backbone": "resnet101", "model_type": "detr"})
    with torch.device("meta"):
        own = transformers.ResNetBackbone(transformers.ResNetConfig(**config["backbone_config"]))
    for timm, shape in {
        "conv1.weight": (64, 3, 7, 7),
        "layer3.22.conv2.weight": (256, 256, 3, 3),
        "layer4.0.bn3.running_var": (2048,),
        "layer2.0.downsample.0.weight": (512, 256, 1, 1),
        "layer2.0.downsample.1.bias": (512,),
    }.items():
        name = own_name(f"model.backbone.conv_encoder.model.{timm}").rpartition(".model.")[2]
        assert own.state_dict()[name].shape == shape
