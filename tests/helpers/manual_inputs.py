"""What the guides take for granted: the reader's own files, and the hub's models or tiny ones."""

import json
import re
import shutil
from dataclasses import replace

import yaml

import encoders
import media_models
import tiny
from manual import ROOT

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATE = (
    "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}"
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_ANY_COMMIT = "1" * 40
# Random weights pass no gate on quality, and need little text to be calibrated or scored.
_FOR_TINY_MODELS = {
    r"(min_\w+: |exact_match>=)[\d.]+": r"\g<1>0",
    r"(max_(wer|kl|dropped_mass): )[\d.]+": r"\g<1>1",
    r"quant=best": r"quant=best quant.calibration.tokens=256",
    r"(hf://[\w-]+/[\w.-]+)": rf"\1@{_ANY_COMMIT}",
}


def for_tiny_models(block):
    text = block.text
    for pattern, instead in _FOR_TINY_MODELS.items():
        text = re.sub(pattern, instead, text)
    return replace(block, text=text)


def _chat(folder):
    sizes = {"hidden_size": 192, "intermediate_size": 192, "num_hidden_layers": 1}
    tiny.save_model(folder, tie_word_embeddings=True, **sizes)
    config = folder / "tokenizer_config.json"
    more = {"chat_template": _TEMPLATE, "pad_token": "<unk>"}
    config.write_text(json.dumps(json.loads(config.read_text()) | more))


def _bert(kind, *labels):
    named = {"num_labels": len(labels), "id2label": dict(enumerate(labels))} if labels else {}
    return lambda folder: encoders.save_bert(folder, kind, num_hidden_layers=1, **named)


def _embedder(folder):
    _bert("BertModel")(folder)
    encoders.save_modules(folder, {"pooling_mode_mean_tokens": True})


def _resnet(folder):
    import transformers

    transformers.set_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, id2label={0: "daisy", 1: "palace"})
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)


_STAND_INS = {
    CHAT: _chat,
    "ibm-granite/granite-4.0-350m": _chat,
    "sentence-transformers/all-MiniLM-L6-v2": _embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": _bert("BertForSequenceClassification"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _bert(
        "BertForSequenceClassification", "NEGATIVE", "POSITIVE"
    ),
    "dslim/bert-base-NER": _bert("BertForTokenClassification", "O", "B-PER", "B-LOC"),
    "openai/whisper-tiny": media_models.save_whisper,
    "HuggingFaceTB/SmolVLM-256M-Instruct": media_models.save_smolvlm,
    "microsoft/resnet-50": _resnet,
}


def save_tiny_hub(cache):
    """A cache of the hub that has a tiny model under each name. Gives the chat model's folder."""
    sources = [yaml.safe_load(each.read_text())["source"] for each in ROOT.glob("recipes/*.yaml")]
    for name, save in _STAND_INS.items():
        home = cache / f"models--{name.replace('/', '--')}"
        for part in (f"snapshots/{_ANY_COMMIT}", "trees", "refs"):
            (home / part).mkdir(parents=True)
        save(folder := home / "snapshots" / _ANY_COMMIT)
        (home / "refs/main").write_text(_ANY_COMMIT)
        files = {
            str(each.relative_to(folder)): {"size": each.stat().st_size, "blob_id": _ANY_COMMIT}
            for each in folder.rglob("*")
            if each.is_file()
        }
        pinned = {each.get("revision") for each in sources if each["uri"] == f"hf://{name}"}
        for commit in pinned - {None}:
            shutil.copytree(folder, folder.with_name(commit))
        for commit in pinned - {None} | {_ANY_COMMIT}:
            listing = {"format_version": 1, "files": files}
            (home / f"trees/{commit}.json").write_text(json.dumps(listing))
    return cache / f"models--{CHAT.replace('/', '--')}/snapshots/{_ANY_COMMIT}"


def save_readers_files(folder, most_examples=None):
    """The repository's examples, a clip, and photos that come with scikit-learn."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    litter = shutil.ignore_patterns("__pycache__", "data", "artifacts")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=litter)
    for path in folder.glob("examples/*.jsonl"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:most_examples]))
    (folder / "recipes").mkdir()
    shutil.copy(ROOT / "pipeline/edgemake/tasks/common/clips/1.ogg", folder / "memo.ogg")
    for label, name in {"daisy": "flower.jpg", "palace": "china.jpg"}.items():
        (folder / "photos" / label).mkdir(parents=True)
        photo = Image.fromarray(load_sample_image(name))
        for at in range(most_examples or 16):
            crop = photo.crop((12 * at, 3 * at, 427 + 12 * at, 427 - 3 * at))
            crop.save(folder / f"photos/{label}/{at}.jpg")
    Image.fromarray(load_sample_image("flower.jpg")).save(folder / "flower.jpg")
