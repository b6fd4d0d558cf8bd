"""An adapter's folder, and a run's, as PEFT, transformers and torchtune leave them."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

import tiny
from edgemake.errors import InputError
from edgemake.tokenizer.load import load_tokenizer
from trainers import assert_same_tensors, said, train_lora

pytestmark = pytest.mark.filterwarnings("ignore")
TEMPLATE = "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}"


@pytest.fixture
def chat_adapter(copy, tmp_path):
    """Trained with a new token that ends a turn, and a template that writes it."""
    (copy / "chat_template.jinja").write_text("the base's")
    tokenizer = AutoTokenizer.from_pretrained(copy)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = TEMPLATE
    model = tiny.make_model()
    model.resize_token_embeddings(len(tokenizer))
    train_lora(model, modules_to_save=["embed_tokens", "lm_head"]).save_pretrained(tmp_path / "a")
    tokenizer.save_pretrained(tmp_path / "a")
    return tmp_path / "a"


def test_an_adapters_tokenizer_template_and_eos_ship(copy, chat_adapter, build):
    built = build(copy, f"source.adapter={chat_adapter}", "quant=none", "verify.enabled=false")
    shipped = load_tokenizer(built.out)
    assert shipped.chat([{"role": "assistant", "content": "Hi"}]) == "Hi<|done|>"
    assert shipped.encode("<|done|>") == built.manifest["metadata"]["eos_ids"] == [tiny.VOCAB]
    assert "the adapter's own chat_template.jinja, tokenizer.json" in said(built, "note")
    assert f"eos_ids to [{tiny.VOCAB}], where the base model has [2]" in said(built, "note")


def test_an_adapters_generation_config_wins_and_the_recipe_over_it(copy, chat_adapter, check):
    GenerationConfig(eos_token_id=[2, tiny.VOCAB]).save_pretrained(chat_adapter)
    adapter = f"source.adapter={chat_adapter / 'adapter_model.safetensors'}"
    assert check(copy, adapter).target.eos_ids == (2, tiny.VOCAB)
    assert check(copy, adapter, "metadata.eos_ids=[2]").target.eos_ids == (2,)


def test_a_template_in_the_adapters_config_beats_the_bases_file(copy, chat_adapter, check, edit):
    (chat_adapter / "chat_template.jinja").unlink()
    edit(chat_adapter / "tokenizer_config.json", chat_template=TEMPLATE)
    tokenizer = check(copy, f"source.adapter={chat_adapter}").model.checkpoint.tokenizer
    assert tokenizer.settings.template == TEMPLATE


def test_a_stated_tokenizer_wins_with_a_warning(copy, chat_adapter, check):
    checked = check(copy, f"source.adapter={chat_adapter}", f"source.tokenizer={copy}")
    assert checked.model.checkpoint.tokenizer.settings.template == "the base's"
    assert "and not the adapter's own" in said(checked, "warning")


def test_a_tokenizer_that_training_left_alone_keeps_every_eos_id(copy, tmp_path, check, edit):
    edit(copy / "generation_config.json", eos_token_id=[0, 2])
    train_lora(tiny.make_model()).save_pretrained(tmp_path / "a")
    AutoTokenizer.from_pretrained(copy).save_pretrained(tmp_path / "a")
    assert check(copy, f"source.adapter={tmp_path / 'a'}").target.eos_ids == (0, 2)


@pytest.mark.parametrize("config", ["torchtune's", "PEFT's"])
def test_an_adapter_beside_merged_weights_is_applied_once(
    copy, tmp_path, config, check, weights_of
):
    adapted = train_lora(tiny.make_model())
    adapted.save_pretrained(copy)
    adapted.merge_and_unload().save_pretrained(copy)
    if config == "torchtune's":
        lean = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj"], "peft_type": "LORA"}
        (copy / "adapter_config.json").write_text(json.dumps(lean))
    assert "merged into them already" in said(check(copy), "note")
    assert not said(check(copy), "warning")
    for adapter in (copy, shutil.copytree(copy, tmp_path / "elsewhere")):
        assert_same_tensors(weights_of(copy, f"source.adapter={adapter}"), weights_of(copy))
    train_lora(tiny.make_model(seed=1)).save_pretrained(tmp_path / "next")
    assert "is added to that" in said(check(copy, f"source.adapter={tmp_path}/next"), "warning")


def test_an_adapter_beside_its_base_is_applied(copy, tmp_path, check, weights_of):
    adapted = train_lora(tiny.make_model())
    adapted.save_pretrained(copy)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "is merged, as from_pretrained does" in said(check(copy), "note")
    merged = weights_of(tmp_path / "merged")
    assert_same_tensors(weights_of(copy), merged, 1e-6)
    assert_same_tensors(weights_of(copy, f"source.adapter={copy}"), merged, 1e-6)


ADAPTERS = {
    "tokens": (False, 0, {"trainable_token_indices": [300, 4, 5]}),
    "tied tokens": (True, 0, {"trainable_token_indices": [300, 4]}),
    "both tables": (False, 0, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9]}}),
    "new tied tokens": (True, 2, {"trainable_token_indices": [385, 384]}),
    "saved tables": (False, 3, {"trainable_token_indices": [385]}),
    "saved tied tables": (True, 3, {"trainable_token_indices": [385]}),
    **{name: (False, 0, {"init_lora_weights": name}) for name in ("mica", "nora", "Gaussian")},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_merges_as_in_peft(name, tmp_path, weights_of):
    tied, added, config = ADAPTERS[name]
    model = tiny.save_model(tmp_path / "base", tokenizer=False, tie_word_embeddings=tied)
    model.resize_token_embeddings(tiny.VOCAB + added)
    adapted = train_lora(model, **config)
    adapted.save_pretrained(tmp_path / "a", save_embedding_layers=name.startswith("saved"))
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    found = weights_of(tmp_path / "base", f"source.adapter={tmp_path / 'a'}")
    assert_same_tensors(found, weights_of(tmp_path / "merged"), 1e-6)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([4], "not a row of this model for each"), ([4, 999], "rows between"), ("4", "not a row")],
)
def test_wrong_token_indices_are_refused(tiny_llama, tmp_path, check, edit, tokens, message):
    train_lora(tiny.make_model(), trainable_token_indices=[4, 5]).save_pretrained(tmp_path)
    edit(tmp_path / "adapter_config.json", trainable_token_indices=tokens)
    with pytest.raises(InputError, match=message):
        check(tiny_llama, f"source.adapter={tmp_path}")


def train(model, folder):
    """transformers' Trainer, which leaves checkpoint-5 and checkpoint-10."""
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": 10, "save_steps": 5, "learning_rate": 1e-2, "disable_tqdm": True}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], **options)
    Trainer(model, arguments, train_dataset=[{"input_ids": [4, 5], "labels": [4, 5]}]).train()


def test_a_run_gives_its_highest_step_with_the_tokenizer_above_it(tmp_path, check, weights_of):
    train(tiny.make_model(), tmp_path)
    tiny.save_tokenizer(tmp_path)
    assert_same_tensors(weights_of(tmp_path), weights_of(tmp_path / "checkpoint-10"))
    assert "its last checkpoint is taken: checkpoint-10" in said(check(tmp_path), "note")
    assert "is taken" not in said(check(tmp_path / "checkpoint-5"), "note")
    assert check(tmp_path).model.checkpoint.tokenizer
    tiny.save_model(tmp_path, num_hidden_layers=1)  # the final model, which save_model puts there
    assert weights_of(tmp_path)[0].n_layers == 1


def test_a_lora_run_is_an_adapter(tiny_llama, tmp_path, check, weights_of):
    train(train_lora(tiny.make_model()), tmp_path)
    last = weights_of(tiny_llama, f"source.adapter={tmp_path / 'checkpoint-10'}")
    assert_same_tensors(weights_of(tiny_llama, f"source.adapter={tmp_path}"), last)
    (tmp_path / "checkpoint-15").mkdir()
    (tmp_path / "checkpoint-15" / "rng_state.pth").touch()  # a save that was cut short
    with pytest.raises(InputError, match="checkpoint-15 has no adapter_model"):
        check(tiny_llama, f"source.adapter={tmp_path}")
