"""The tensors decide what they can; the rest is stated, or announced."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import tiny
from checkpoint_forms import Original
from edgemake.errors import InputError
from edgemake.recipe.compose import compose

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.fixture
def meta(tiny_llama, tmp_path):
    return Original(tiny_llama).save("meta", tmp_path / "meta")


def said(checked, severity):
    return "\n".join(str(p) for p in checked.problems if p.severity == severity)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 96}, "intermediate_size is 96, but the tensors say 128"),
        ({"num_key_value_heads": 4}, "num_key_value_heads is 4, but the tensors say 2"),
        ({"vocab_size": 32000}, "vocab_size is 32000, but the tensors say 384"),
        ({"attention_bias": True}, "attention_bias is true, but the tensors say false"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from the embedding"),
        ({"rms_norm_eps": "small"}, 'rms_norm_eps is "small", but it must be a number'),
        ({"model_type": "falcon"}, 'model_type is "falcon": a text generator, Llama'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", which edgemake does not implement'),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0, which"),
        ({"num_local_experts": 8}, "num_local_experts is 8, which"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, 'type is "dynamic", which'),
        ({"rope_parameters": {"mrope_section": [2]}}, "rope_parameters.mrope_section"),
        ({"rope_theta": 5.0}, "keep the right one of the two"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "quant_method is 'bitnet'"),
    ],
)
def test_a_wrong_or_unimplemented_field_is_refused_by_name(copy, check, edit, changes, message):
    edit(copy / "config.json", **changes)
    with pytest.raises(InputError, match=re.escape(message)):
        check(copy)


def test_an_error_points_at_its_line(copy, check, edit):
    edit(copy / "config.json", hidden_size=32)
    line = (copy / "config.json").read_text().splitlines().index(' "hidden_size": 32,') + 1
    with pytest.raises(InputError, match=f"--> config.json:{line}\n"):
        check(copy)


def test_old_and_new_spellings_of_rope_agree(copy, meta, check, edit):
    scaling = LLAMA3 | {"original_max_position_embeddings": 8192}
    edit(
        copy / "config.json", rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **scaling}
    )
    new = check(copy).target.spec
    assert (new.rope.kind, new.rope.theta, new.rope.factor) == ("llama3", 5e5, 8)
    old = {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **scaling}}
    edit(copy / "config.json", rope_parameters=..., **old)
    edit(meta / "params.json", rope_theta=5e5, use_scaled_rope=True)
    assert check(copy).target.spec == check(meta).target.spec == new
    assert "rope_scale_factor is not stated, so it is taken to be 8" in said(check(meta), "warning")


@pytest.mark.parametrize("family", ["qwen2", "granite"])
@pytest.mark.parametrize("only_renamed", [True, False])
def test_a_converted_model_with_metas_names_must_state_its_rope_order(
    tmp_path, check, weights_of, family, only_renamed
):
    tiny.save_model(original := tmp_path / "original", family)
    converted = shutil.copytree(original, tmp_path / "converted")
    save_file(Original(original).meta(pairs=not only_renamed), converted / "model.safetensors")
    with pytest.raises(InputError, match="Meta's tensor names, and use_hf_rope is not stated"):
        check(converted)
    (_, got), (_, wanted) = (
        weights_of(converted, f"params.use_hf_rope={only_renamed}"),
        weights_of(original),
    )
    np.testing.assert_equal(got, wanted)


def test_a_derived_width_yields_to_the_tensors(meta, check, edit):
    edit(meta / "params.json", multiple_of=64)
    checked = check(meta)
    assert checked.target.spec.hidden_dim == 128
    assert "gives a hidden_dim of 192; the tensors' 128 is used" in said(checked, "note")
    assert not said(checked, "warning")


def test_what_the_tensors_cannot_tell_is_asked_for_or_announced(meta, check):
    (meta / "params.json").unlink()
    with pytest.raises(InputError, match="number of attention heads is not stated"):
        check(meta)
    checked = check(meta, "params.n_heads=4")
    assert checked.target.spec.n_kv_heads == 2
    assert "rope_theta is not stated, so it is taken to be 10000" in said(checked, "warning")
    assert "norm_eps is not stated, so it is taken to be 1e-05" in said(checked, "warning")


def test_a_recipes_params_win_and_are_checked(tiny_llama, check):
    assert check(tiny_llama, "params.rope_theta=5e5").target.spec.rope.theta == 5e5
    with pytest.raises(InputError, match="params.n_layers is 9, but the tensors say 3"):
        check(tiny_llama, "params.n_layers=9")
    with pytest.raises(InputError, match="did you mean rope_theta"):
        check(tiny_llama, "params.rope_thetta=1")


def test_source_params_replaces_the_config_beside_the_weights(tiny_llama, meta, check, edit):
    edit(meta / "params.json", norm_eps=0.001)
    assert check(tiny_llama, f"source.params={meta / 'params.json'}").target.spec.norm_eps == 0.001
    edit(meta / "params.json", dim=32)
    with pytest.raises(InputError, match="error: params.json says dim is 32"):
        check(tiny_llama, f"source.params={meta / 'params.json'}")


@pytest.mark.parametrize(
    "write",
    [
        lambda params: json.dumps(params, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda params: json.dumps(params).encode("utf-16"),
        lambda params: json.dumps({key: str(value) for key, value in params.items()}).encode(),
        lambda params: json.dumps({key: float(value) for key, value in params.items()}).encode(),
    ],
    ids=["bom-crlf", "utf-16", "strings", "floats"],
)
def test_params_as_people_save_them(meta, check, write):
    expected = check(meta).target.spec
    (meta / "params.json").write_bytes(write(json.loads((meta / "params.json").read_text())))
    assert check(meta).target.spec == expected


def test_a_padded_vocabulary_is_fine(tmp_path, check):
    tiny.save_model(tmp_path, vocab_size=512)
    assert not check(tmp_path).problems


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml")), ids=lambda p: p.stem
)
def test_each_shipped_recipe_composes(path):
    recipe = compose(path.stem, []).recipe
    assert recipe.source.uri.startswith("hf://")
    assert recipe.quant.scheme != "none"


def test_a_head_that_the_family_lacks_is_never_built_as_a_text_model(copy, check, edit):
    edit(copy / "config.json", architectures=["LlamaForSequenceClassification"])
    found = check(copy)
    assert found.model.task == "text-classification" and "torch.export" in found.summary
    with pytest.raises(InputError, match="that no family builds"):
        check(copy, "export.route=family")
