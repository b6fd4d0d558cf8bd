"""Tiny embedding models and rerankers, and what transformers makes of their inputs."""

import json

import numpy as np

import tiny

LIMIT = 48
SENTENCES = ["What is the capital of France?", "A small model runs on the phone.", tiny.TEXT, "a"]
PAIRS = [{"query": text[:20], "document": text} for text in tiny.TEXT.split(". ")]


def save_word_pieces(folder):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = sorted(set(tiny.TEXT.lower().split()) - set(letters))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{c}" for c in letters), *words]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_padding(length=16)  # as training leaves it
    tokenizer.save(str(folder / "tokenizer.json"))


def save_modules(folder, pooling, normalize=True, more=(), **settings):
    kinds = ["Transformer", "Pooling", *more, *["Normalize"] * normalize]
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    documents = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "config_sentence_transformers.json": settings,
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))


def save_bert(folder, kind="BertModel", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_labels": 1}
    sizes |= {"num_attention_heads": 4, "vocab_size": 128, "max_position_embeddings": 64}
    model = getattr(transformers, kind)(transformers.BertConfig(**sizes | config)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("LayerNorm.weight"):
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    save_word_pieces(folder)
    return model


def embedding_of(model, ids, pooling="mean", normalize=True):
    import torch

    with torch.no_grad():
        x = model.base_model(torch.tensor([ids])).last_hidden_state[0].numpy()
    row = {"mean": x.mean(0), "cls": x[0], "max": x.max(0), "lasttoken": x[-1]}[pooling]
    return row / np.linalg.norm(row) if normalize else row


def write_pairs(path):
    path.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return path
