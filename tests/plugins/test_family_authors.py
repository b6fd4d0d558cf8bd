"""What someone who writes a family from the manual meets."""

from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from edgemake.checkpoint.load import read_model
from edgemake.checkpoint.weights import open_weights
from edgemake.errors import InputError
from edgemake.extend import Builder, Decoder, check_family, hugging_face
from edgemake.verify.family import save_tiny

NO_LLAMA = {"rms_norm_eps": ..., "num_key_value_heads": ...}


@dataclass(frozen=True, kw_only=True)
class NeoX(Decoder):
    """Its tensors have another prefix, and its `qkv` lies head by head."""

    NAME, CLASSES = "gpt_neox", "GPTNeoX"
    DEFAULTS = {"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25}
    SPELLINGS = {"layer_norm_eps": "norm_eps"}
    NEUTRAL = {"hidden_act": ("gelu",), "use_parallel_residual": (True,)}
    PARTIAL_ROPE, SLIDES, FIXED_BIASES = True, False, True
    SCHEMES = hugging_face(
        {"attention.query_key_value": "qkv", "attention.dense": "o"}
        | {"mlp.dense_h_to_4h": "up", "mlp.dense_4h_to_h": "down"},
        {"embed_in": "embedding", "final_layer_norm": "norm", "embed_out": "classifier"},
        prefix="gpt_neox.",
    )
    TINY = {"plain": NO_LLAMA}

    def arranged(self, tensors):
        return self.from_heads(tensors)

    def norm(self, x, name):
        return x.layer_norm(name, self.norm_eps)

    def feed_forward(self, h, layer):
        return h.linear("up", self.hidden_dim).apply("exact_gelu").linear("down", self.dim)

    def block(self, x, layer):
        mixed = self.mix(self.norm(x, "attn_norm"), layer)
        return x + mixed + self.feed_forward(self.norm(x, "ffn_norm"), layer)


def changed(**members):
    return dataclass(frozen=True, kw_only=True)(type("Mine", (NeoX,), members))


def test_a_qkv_that_lies_head_by_head_is_read():
    check_family(NeoX)


def test_an_adapter_on_such_a_qkv_is_merged_as_peft_merges_it(tmp_path):
    save_tiny(NeoX, NO_LLAMA, base := tmp_path / "base")
    lora = LoraConfig(target_modules=["query_key_value"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    fused = adapted.merge_and_unload().gpt_neox.layers[1].attention.query_key_value.weight
    files = {path.name: path for path in base.iterdir()}
    files |= {f"adapter/{path.name}": path for path in (tmp_path / "adapter").glob("adapter_*")}
    weights = open_weights(files, read_model(files, {}, family=NeoX).spec)
    for name, expected in zip("qkv", fused.detach().view(4, 3, 16, 64).unbind(1), strict=True):
        found = torch.from_numpy(weights.read(f"layers.1.{name}"))
        torch.testing.assert_close(found, expected.reshape(64, 64))


def test_the_other_form_of_gelu_is_noticed():
    def feed_forward(self, h, layer):
        return h.linear("up", self.hidden_dim).apply("gelu").linear("down", self.dim)

    with pytest.raises(AssertionError, match="as it is saved: off by"):
        check_family(changed(feed_forward=feed_forward))


@pytest.mark.parametrize(
    ("members", "cause"),
    [({"NEUTRAL": {}}, "hidden_act is"), ({"SCHEMES": Decoder.SCHEMES}, "tensors' names")],
)
def test_a_refused_tiny_config_gets_advice_for_the_author(members, cause):
    with pytest.raises(AssertionError, match=f"(?s){cause}.*in NEUTRAL.*in SCHEMES") as caught:
        check_family(changed(**members))
    assert "fix:" not in str(caught.value)


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"SPELLINGS": {"eps": "rms_norm_eps"}}, "must map it to norm_eps"),
        ({"SPELLINGS": {"eps": ("norm_eps",)}}, "must map it to one shared field"),
        ({"HARMLESS": ("dropout",)}, "HARMLESS must be a text"),
        ({"SCHEMES": Decoder.SCHEMES[0]}, "SCHEMES must be a tuple"),
        ({"NEUTRAL": {"hidden_act": "gelu"}}, "hidden_act to a tuple"),
        ({"SLIDE": True}, "did you mean SLIDES"),
        ({"SIZING": {"embedding": 2, "norm": 1, "up": 2, "k": 2}}, "SIZING must keep q"),
    ],
)
def test_a_wrong_constant_is_named_where_the_class_is_defined(members, said):
    with pytest.raises(TypeError, match=f"^Mine.*{said}"):
        changed(**members)


def test_concat_without_its_shape_is_the_operation_that_is_blamed():
    x = Builder().input("x", 8)
    with pytest.raises(InputError, match="misuses the operation concat: its shape must be given"):
        x.apply("concat", x)
