"""Classifiers give what transformers' pipelines do, and read examples as people keep them."""

import json

import pytest
import transformers

import encoders
import tiny
from edgemake import api
from edgemake.tasks import get_task
from edgemake.tasks.common.labels import find_label

MOODS, TAGS = ["Bad", "So so", "Good"], ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TEXTS = [each.strip() for each in tiny.TEXT.replace("?", ".").split(".") if each.strip()]


def _saved(factory, kind, labels, name, **config):
    folder = factory.mktemp(name)
    named = {"num_labels": len(labels), "id2label": dict(enumerate(labels))}
    model = encoders.save_bert(folder, kind, **named, **config)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]"
    )
    return folder, transformers.pipeline(name, model=model, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    return _saved(tmp_path_factory, "BertForSequenceClassification", MOODS, "text-classification")


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return _saved(tmp_path_factory, "BertForTokenClassification", TAGS, "token-classification")


def assert_scores_as(built, pipeline):
    for text, done in zip(TEXTS, api.run(built.out, TEXTS), strict=True):
        wanted = {each["label"]: each["score"] for each in pipeline(text, top_k=None)}
        assert list(done.scores) == list(wanted) and done.label == next(iter(wanted))
        assert done.scores == pytest.approx(wanted, abs=1e-5)


def test_a_text_classifier_gives_the_pipelines_scores_and_ships_its_labels(moods, build, edgemake):
    built = build(moods[0], "quant=none")
    assert_scores_as(built, moods[1])
    said = json.loads(edgemake("run", built.out, "--prompt", TEXTS[0], "--json").stdout)
    assert said["scores"] == api.run(built.out, TEXTS[0]).scores
    assert json.loads((built.out / "labels.json").read_text()) == MOODS
    assert "labels.json" in built.manifest["outputs"]


def test_several_labels_each_have_their_own_probability(tmp_path_factory, build):
    folder, pipeline = _saved(
        tmp_path_factory,
        "BertForSequenceClassification",
        MOODS,
        "text-classification",
        problem_type="multi_label_classification",
    )
    rows = [
        {"text": t, "labels": [e["label"] for e in pipeline(t, top_k=None) if e["score"] > 0.5]}
        for t in TEXTS
    ]
    rows[0]["labels"] = sorted(set(MOODS) - set(rows[0]["labels"]))
    (path := folder / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    built = build(folder, "quant=none", f"eval.examples={path}")
    assert_scores_as(built, pipeline)
    assert built.metrics["accuracy"] == pytest.approx(1 - 1 / len(TEXTS))


def test_accuracy_is_gated_and_a_sweep_shows_what_is_wrong(moods, build, tmp_path):
    labels = [MOODS.index(moods[1](text)[0]["label"]) for text in TEXTS]
    labels[1] = (labels[1] + 1) % 3
    rows = "".join(f'"{text}",{label}\n' for text, label in zip(TEXTS, labels, strict=True))
    (path := tmp_path / "dev.csv").write_text(f"text,label\n{rows}")
    words = ["quant=none", f"eval.examples={path}"]
    built = build(moods[0], *words, "gates.min_accuracy=0.7")
    assert built.metrics["accuracy"] == built.metrics["float_accuracy"] == 1 - 1 / len(TEXTS)
    done = api.evaluate(built.out, examples=path, reference=moods[0])
    (wrong,) = (each for each in done.answers if not each.right)
    assert (wrong.line, wrong.prompt, wrong.wanted) == (3, TEXTS[1], MOODS[labels[1]])
    assert done.speed.latency_ms > 0
    with pytest.raises(api.VerificationError, match="accuracy is 0.8"):
        build(moods[0], *words, "gates.min_accuracy=0.9")
    grid = [f"source.uri={moods[0]}", words[1], "quant=none,8da4w", "sweep.speed_runs=0"]
    swept = api.sweep(None, grid, out=tmp_path / "sweep")
    assert swept.choice.best == "accuracy"
    assert [each.line for each in swept.points[0].wrong] == [3]


ROWS = [("A fox; a dog", "Good"), ('He said "no", twice', "Bad")]


@pytest.mark.parametrize(
    "text",
    [
        'text,label\nA fox; a dog,Good\n"He said ""no"", twice",Bad\n',
        '\ufeffLabel;Text\r\nGood;"A fox; a dog"\r\n;\r\n\r\nBad;"He said ""no"", twice"\r\n',
        'Reviews\n\nid\tsentence\tlabel\n1\tA fox; a dog\t Good\n2\t"He said ""no"", twice"\tBad',
    ],
)
def test_a_csv_is_read_as_people_save_it(tmp_path, text):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    found = get_task("text-classification").read_examples(path, "exact")
    assert [(each.question, each.wanted) for each in found] == ROWS


def test_a_folder_for_each_class_is_read(tmp_path):
    for text, label in ROWS:
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.txt").write_text(text + "\n", "utf-16")
        (tmp_path / label / ".DS_Store").write_bytes(b"\xff")
    found = get_task("text-classification").read_examples(tmp_path, "exact")
    assert [(each.question, each.wanted) for each in found] == ROWS[::-1]


@pytest.mark.parametrize(
    ("text", "said", "line"),
    [
        ("text,label\nA fox, a dog,Good\n", "has 3 values, for 2 columns", 2),
        ("A fox,Good\n", "no row has the names", None),
        ("text,label\nA fox,Good\nA dog,\n", 'lacks a "label"', 3),
        ("text,label\nA fox,Great\n", "has no label 'Great'", 2),
        ('text,label\n"A fox,Good\n', "not CSV", 2),
        ("text,label\n", "no examples", None),
    ],
)
def test_a_bad_row_is_named_before_anything_is_built(moods, tmp_path, text, said, line):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(api.InputError, match=said) as caught:
        api.check(None, [f"source.uri={moods[0]}", f"eval.examples={path}"])
    (problem,) = (each for each in caught.value.problems if each.severity == "error")
    assert problem.where.endswith(f"a.csv:{line}" if line else "a.csv")


def test_a_fault_of_many_rows_is_told_once_and_unnamed_labels_get_their_key(moods, tmp_path):
    rows = [f"text {at},{'billing' if at < 3 else f'queue{at}'}\n" for at in range(15)]
    (tmp_path / "rows.csv").write_text("".join(["text,label\n", *rows]))
    words = [f"source.uri={moods[0]}", f"eval.examples={tmp_path / 'rows.csv'}"]
    with pytest.raises(api.InputError) as caught:
        api.check(None, [*words, "params.labels=[LABEL_0,LABEL_1,LABEL_2]"], root=tmp_path)
    first, *others, last = caught.value.problems
    assert (first.detail, len(others)) == ("3 examples have this fault.", 9)
    assert "params.labels" in first.fix and "3 more" in last.message


def test_a_label_is_found_by_its_name_a_synonym_or_its_id():
    labels = ["tabby, tabby cat", "crane", "crane", "Cardigan, corgi", "cardigan", "a, b", "b, c"]
    spelled = ["tabby_cat", "Crane", "2", 2.0, "cardigan", "Corgi"]
    assert [labels.index(find_label(labels, each)) for each in spelled] == [0, 1, 1, 1, 4, 3]
    with pytest.raises(api.InputError, match="could be"):
        find_label(labels, "b")
    assert find_label(["1", "2"], 1) == "1"
    with pytest.raises(api.InputError, match="no label '0'"):
        find_label(["1", "2"], 0)


def test_a_tagger_gives_the_pipelines_entities_and_is_gated_by_f1(tagger, build, tmp_path):
    folder, pipeline = tagger
    found = [pipeline(text, aggregation_strategy="simple") for text in TEXTS]
    marked = [
        [{"label": e["entity_group"], "start": e["start"], "end": e["end"]} for e in entities]
        for entities in found
    ]
    count, left_out = sum(map(len, marked)), marked[0].pop()
    rows = ({"text": t, "entities": e} for t, e in zip(TEXTS, marked, strict=True))
    (path := tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    built = build(folder, "quant=none", f"eval.examples={path}", "gates.min_f1=0.5")
    assert count > 5 and built.metrics["f1"] == pytest.approx(1 - 1 / (2 * count - 1), abs=1e-4)
    marked[0].append(left_out)
    for text, spans, entities in zip(TEXTS, marked, found, strict=True):
        got = api.run(built.out, text).entities
        assert [{"label": e.label, "start": e.start, "end": e.end} for e in got] == spans
        assert [e.score for e in got] == pytest.approx([e["score"] for e in entities], abs=1e-5)
        assert all(each.text == text[each.start : each.end] for each in got)


def test_tagged_words_are_the_same_example_as_spans(tagger, build, tmp_path):
    spans = [{"label": "PER", "start": 0, "end": 9}, {"label": "LOC", "start": 13, "end": 18}]
    rows = [
        {"tokens": ["the", "quick", "in", "paris"], "ner_tags": [1, 2, 0, 3]},
        {"tokens": ["the", "quick", "in", "paris"], "tags": ["B-PER", "I-PER", "O", "B-LOC"]},
        {"text": "the quick in paris", "entities": spans},
    ]
    (path := tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = api.evaluate(build(tagger[0]).out, examples=path, speed=False)
    assert [each.wanted for each in done.answers] == ["PER 'the quick' at 0; LOC 'paris' at 13"] * 3


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("recipe", ["distilbert-sst2", "bert-ner"])
def test_the_real_models_match_their_pipelines_and_bear_their_default(tmp_path, recipe):
    whole = api.build(recipe, ["quant=none"], out=tmp_path / "whole")
    source = whole.manifest["recipe"]["source"]
    name, task = source["uri"].removeprefix("hf://"), whole.manifest["task"]
    pipeline = transformers.pipeline(task, model=name, revision=source["revision"])
    if recipe == "distilbert-sst2":
        assert_scores_as(whole, pipeline)
    else:
        for text in [*TEXTS, "Wolfgang Köhler left Berlin for Swarthmore College in 1935."]:
            wanted = pipeline(text, aggregation_strategy="simple")
            got = api.run(whole.out, text).entities
            assert [(e.label, e.start, e.end) for e in got] == [
                (e["entity_group"], e["start"], e["end"]) for e in wanted
            ]
            assert [e.score for e in got] == pytest.approx([e["score"] for e in wanted], abs=1e-4)
    built = api.build(recipe, ["eval=quick"], out=tmp_path / "small")
    assert not [each for each in built.problems if "tolerance" in each.message]
    small = built.metrics
    print(whole.metrics["size_mb"], small)
    assert small["agreement"] >= 0.9 and small["size_mb"] < 0.3 * whole.metrics["size_mb"]
