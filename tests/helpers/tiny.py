"""Tiny random models and tokenizers, made on the spot by transformers, which is the reference."""

import json
import re
from copy import deepcopy

VOCAB = 384
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
TEXT = (
    "The quick brown fox jumps over the lazy dog. A small model runs on the phone in your pocket, "
    "and it answers there without a network. What is the capital of France? It is Paris, which "
    "stands on the river Seine. Once upon a time there was a girl who liked to build things."
)


def make_model(family="llama", seed=0, **config):
    """Weights are large enough, and norms uneven enough, for every mistake to move the logits."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    fields = {key: value for key, value in deepcopy(LLAMA | config).items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or re.search(r"ln_.\.weight", name):
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return model.eval()


def save_tokenizer(folder, size=VOCAB):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_model(folder, family="llama", seed=0, tokenizer=True, **config):
    """Write a Hugging Face checkpoint to `folder`, and return the model in it."""
    model = make_model(family, seed, **config)
    model.save_pretrained(folder)
    if tokenizer:
        save_tokenizer(folder)
    return model


def save_chain(folder, following):
    """A Llama that writes `following[token]` after each of up to 64 tokens."""
    import torch
    from tokenizers import Tokenizer

    model = save_model(folder)
    save_tokenizer(folder, VOCAB - len(following))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    token_id = tokenizer.token_to_id
    tokenizer.add_tokens([token for token in following if token_id(token) is None])
    tokenizer.save(str(folder / "tokenizer.json"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(1e-3 if re.search("o_proj|down_proj|lm_head", name) else 1)
        for column, (token, after) in enumerate(following.items()):
            model.model.embed_tokens.weight[token_id(token)] = torch.eye(64)[column]
            model.lm_head.weight[token_id(after), column] = 2
    model.save_pretrained(folder)
