"""With any of its tokenizer's keys dropped or respelled, a family gets AutoTokenizer's ids."""

import json
import random

import pytest
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

import encoders
import shapes
from edgemake.engine.step import Job
from edgemake.errors import InputError
from edgemake.families import ENCODERS, FAMILIES
from edgemake.tokenizer import whole
from edgemake.tokenizer.load import load_tokenizer

TEXTS = [" ".join(shapes.WORDS), "The  1 Fox's café"]
# The kind of tokenizer that each is published with. The others have byte-level BPE.
KINDS = dict.fromkeys(
    ("llama", "mistral", "phi3", "gemma2", "gemma3_text", "gemma4_text"), "llama2"
)
KINDS |= dict.fromkeys(("bert", "distilbert", "mpnet"), "word pieces")
UNIGRAM = ("xlm-roberta", "camembert")


def save(name, folder):
    """As AutoTokenizer saves it, with every flag stated."""
    if name in UNIGRAM:
        from tokenizer.test_classes import save_unigram

        save_unigram(folder)
    elif KINDS.get(name) == "word pieces":
        encoders.save_word_pieces(folder)
    else:
        shapes.save(folder, KINDS.get(name, "gpt2"))
    AutoConfig.for_model(name).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    return {"add_bos_token": False, "add_eos_token": False, "legacy": False} | saved


def respelled(key, value):
    if key == "tokenizer_class":
        return "PreTrainedTokenizerFast" if value == "TokenizersBackend" else f"{value}Fast"
    if key.endswith("_token") and isinstance(value, str):
        return {"__type": "AddedToken", "content": value, "special": True, "normalized": False}
    return not value if isinstance(value, bool) else value


def our_ids(name, folder, out):
    if name in FAMILIES:
        ours = load_tokenizer(shapes.ship(folder, out, name).out)
        return [ours.opened(ours.encode(text)) for text in TEXTS]
    files = {path.name: path for path in folder.iterdir()}
    info = whole.read_whole_tokenizer(files, 1000, None, name)
    out.mkdir()
    params = whole.WholeShipment(info.main_file, 4096, False, {}, info.built_by)
    whole.ship(Job(params, {"tokenizer": {n: files[n] for n in info.files}}, {}, out, print))
    return [Tokenizer.from_file(str(out / "tokenizer.json")).encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*FAMILIES, *ENCODERS])
def test_a_changed_tokenizer_config_gives_transformers_ids_or_is_refused(name, rounds, tmp_path):
    (folder := tmp_path / "source").mkdir()
    saved, chance, compared = save(name, folder), random.Random(name), 0
    for turn in range(rounds):
        kept = [(key, value) for key, value in saved.items() if chance.random() < 0.75]
        config = {k: respelled(k, v) if chance.random() < 0.3 else v for k, v in kept}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        try:
            ours = our_ids(name, folder, tmp_path / f"out{turn}")
        except InputError:
            continue
        assert ours == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids, config
        compared += 1
    assert compared >= rounds / 2
