"""Text that a cut vocabulary covers splits into the pieces that the whole one gives."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import shapes
from edgemake.engine.step import Job
from edgemake.formats.kept_ids import read_kept
from edgemake.tokenizer import vocabulary_stage
from edgemake.tokenizer.load import load_tokenizer

FOREIGN = ("Привет", "مرحبا", "长高门", "東京", "안녕하세요", "नमस्ते")
LATIN = [word for word in shapes.WORDS if word not in FOREIGN] + ["niño", "5µm", "quick", "river"]
WHOLE = {
    "unigram": (models.Unigram, trainers.UnigramTrainer, {"unk_token": "[UNK]"}),
    "wordpiece": (lambda: models.WordPiece(unk_token="[UNK]"), trainers.WordPieceTrainer, {}),
}


def save(folder, name):
    """A tokenizer of whole texts has its [SEP] last, so that the cut moves it."""
    if name not in WHOLE:
        return shapes.save(folder, name, shapes.make(name, 700))
    model, trainer, options = WHOLE[name]
    made = Tokenizer(model())
    made.normalizer = normalizers.NFKC()
    made.pre_tokenizer = pre_tokenizers.Metaspace() if options else pre_tokenizers.Whitespace()
    settings = trainer(vocab_size=400, special_tokens=["[UNK]"], show_progress=False, **options)
    made.train_from_iterator([*shapes.CORPUS, " ".join(LATIN)], settings)
    made.add_special_tokens(["[SEP]"])
    closing = [("[SEP]", made.token_to_id("[SEP]"))]
    made.post_processor = processors.TemplateProcessing("$A [SEP]", special_tokens=closing)
    folder.mkdir()
    made.save(str(folder / "tokenizer.json"))
    return made


def cut(tmp_path, name, scripts=(), text=None):
    whole, out = save(tmp_path / "source", name), tmp_path / "cut"
    out.mkdir()
    files = {"tokenizer": {path.name: path for path in (tmp_path / "source").iterdir()}}
    files |= {"text": {"text": text}} if text else {}
    jsonl = bool(text) and text.suffix == ".jsonl"
    how = vocabulary_stage.Splitting(
        "tokenizer.json", None, () if name in WHOLE else None, False, jsonl
    )
    params = vocabulary_stage.Choosing(how, scripts, (), whole.get_vocab_size())
    vocabulary_stage.choose(Job(params, files, {}, out, print))
    ids, small = (
        read_kept(out / "kept_token_ids.json").ids,
        Tokenizer.from_file(f"{out}/tokenizer.json"),
    )
    assert small.get_vocab_size() == len(ids) < whole.get_vocab_size()

    def same(text):
        assert [ids[each] for each in small.encode(text).ids] == whole.encode(text).ids, repr(text)

    return same, small


def texts(chance, words, count):
    return ["".join(chance.choices(words, k=chance.randint(1, 9))) for _ in range(count)]


@pytest.mark.parametrize("name", [*shapes.SHAPES, *WHOLE])
def test_any_text_of_a_kept_script_splits_as_before(tmp_path, name):
    same, small = cut(tmp_path, name, ("Latin", "Han"))
    special = [str(each) for each in small.get_added_tokens_decoder().values()]
    for text in texts(random.Random(name), [*LATIN, "长高门", "東京", *special], 300):
        same(text)
    assert len(small.encode("Привет", add_special_tokens=False).ids) > 5 or name in WHOLE


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", [*shapes.SHAPES, *WHOLE])
def test_the_users_text_splits_as_before_and_other_text_still_encodes(tmp_path, name, seed):
    chance = random.Random(f"{name}{seed}")
    given = texts(chance, chance.sample(shapes.WORDS, 12), 20)
    chats = [[{"role": "user", "content": text}] for text in given]
    records = [{"messages": chat} for chat in chats] if seed else [{"text": t} for t in given]
    (path := tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    same, small = cut(tmp_path, name, text=path)
    for text in given:
        same(text)
    if name in WHOLE:
        return
    source, other = load_tokenizer(tmp_path / "source"), "".join(shapes.WORDS)
    for chat in chats if seed and source.template else ():
        same(source.chat(chat))
    shipped = shapes.ship(tmp_path / "cut", tmp_path / "out")
    ours = load_tokenizer(shipped.out)
    assert ours.decode(ours.encode(other)) == source.decode(source.encode(other))
    assert shipped.native().encode(other, 0, 0) == small.encode(other, add_special_tokens=False).ids


def test_a_long_plain_text_splits_as_before_whole_and_line_by_line(tmp_path):
    text = " ".join(texts(random.Random(0), [w for w in LATIN if "\r" not in w], 3000))
    (path := tmp_path / "text.txt").write_text(text)
    same, _ = cut(tmp_path, "gemma", text=path)
    for each in (text, *text.split("\n")):
        same(each)
