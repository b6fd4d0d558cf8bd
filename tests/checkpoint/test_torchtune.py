"""What torchtune itself saves. It needs an older torchao, so it is installed apart."""

import os
import subprocess
import sys

import pytest
import torch

from edgemake.formats.quantized import pack4
from trainers import assert_same_tensors, said

pytestmark = pytest.mark.slow
PACKAGES = (
    "torchtune==0.6.1 torchao==0.10.0 torchdata blobfile kagglehub kagglesdk pillow pycryptodomex"
)
# The steps of its recipes lora_finetune_single_device and quantize, without the training loop.
RECIPES = """
import sys, torch
from torchtune import training
from torchtune.models.llama2 import llama2, lora_llama2
from torchtune.modules.peft import get_adapter_state_dict, get_merged_lora_ckpt
from torchtune.training import quantization

base, out = sys.argv[1:]
shape = dict(vocab_size=384, num_layers=3, num_heads=4, num_kv_heads=2, embed_dim=64,
             intermediate_dim=128, max_seq_len=1024)
saver = training.FullModelHFCheckpointer(base, ["model.safetensors"], "LLAMA2", out)
weights = saver.load_checkpoint()["model"]
for name, quantizer in (("qat", quantization.Int8DynActInt4WeightQATQuantizer(32)),
                        ("after", quantization.Int8DynActInt4WeightQuantizer(32))):
    model = llama2(**shape)
    model.load_state_dict(weights)
    aware = name == "qat"
    done = quantizer.convert(quantizer.prepare(model)) if aware else quantizer.quantize(model)
    torch.save(done.state_dict(), f"{out}/{name}.pt")
    down = done.layers[1].mlp.w2.weight
    q = down if aware else down.original_weight_tensor.tensor_impl.int_data
    torch.save(q, f"{out}/{name}.integers")

model = lora_llama2(["q_proj", "v_proj"], lora_rank=4, lora_alpha=8, **shape)
model.load_state_dict(weights, strict=False)
for name, parameter in model.named_parameters():
    if "lora_b" in name:
        parameter.data.normal_(0, 0.05)
state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
config = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "peft_type": "LORA"}
saved = {"adapter": get_adapter_state_dict(state), "adapter_config": config}
saver.save_checkpoint(saved | {"model": get_merged_lora_ckpt(state, 4, 8)}, 0)
"""


@pytest.fixture(scope="module")
def saved(tiny_llama, tmp_path_factory):
    packages, out = tmp_path_factory.mktemp("torchtune"), tmp_path_factory.mktemp("run")
    install = ["uv", "pip", "install", "-q", "--system-certs", "--no-deps", "--target", packages]
    subprocess.run([*install, "--python", sys.executable, *PACKAGES.split()], check=True)
    environment = os.environ | {"PYTHONPATH": str(packages)}
    subprocess.run([sys.executable, "-c", RECIPES, tiny_llama, out], env=environment, check=True)
    return out


def test_an_epochs_adapter_is_applied_once_however_it_is_named(
    saved, tiny_llama, weights_of, check
):
    epoch = saved / "epoch_0"
    merged = weights_of(epoch)
    assert not said(check(epoch), "warning")
    assert_same_tensors(weights_of(epoch, f"source.adapter={epoch}"), merged)
    assert_same_tensors(weights_of(tiny_llama, f"source.adapter={epoch}"), merged, 1e-6)


@pytest.mark.parametrize("name", ["qat", "after"])
def test_its_quantized_integers_reach_the_file(saved, tiny_llama, build, name):
    built = build(saved / f"{name}.pt", f"source.params={tiny_llama}")
    assert "its integers pass through" in said(built, "note")
    assert (
        pack4(torch.load(saved / f"{name}.integers").numpy(), 8).tobytes()
        in built.model.read_bytes()
    )
