"""What the tests of trainers' checkpoints share: PEFT adapters, and a model's tensors by name."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model


def train_lora(model, **config):
    """As training would leave it: every trainable parameter has moved."""
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | config))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return adapted.eval()


def assert_same_tensors(found, expected, tolerance=0.0):
    """Of two results of `weights_of`."""
    assert found[0] == expected[0]
    for name, tensor in expected[1].items():
        np.testing.assert_allclose(found[1][name], tensor, 0, tolerance, err_msg=name)


def said(checked, severity):
    return "\n".join(p.message for p in checked.problems if p.severity == severity)
