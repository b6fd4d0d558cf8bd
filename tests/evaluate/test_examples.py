"""A file answers the user's own examples. transformers' `generate` is the reference."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tiny
from edgemake import api
from edgemake.cli.main import main
from edgemake.commands.release.card import model_card
from edgemake.engine.step import Job
from edgemake.errors import InputError, VerificationError
from edgemake.evaluate import answering
from edgemake.evaluate.examples import read_examples
from edgemake.evaluate.grading import MATCHES
from edgemake.evaluate.scoring_params import Answering, Scoring
from edgemake.runtime.open import open_runner

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ 'Hm. ' if ponder }}{% endif %}"
)
SYSTEM = {"role": "system", "content": "A small model runs on the phone in your pocket."}
QUESTIONS = ["What is the capital of France?", "Once upon a time", "The fox", "It is", "Who?", "A"]
FLOAT, ROUNDED, NEW = ("backend=llama2c",), ("backend=llama2c", "quant=q8_0"), 4


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(question, *answer):
    turns = [SYSTEM, {"role": "user", "content": question}]
    return turns + [{"role": "assistant", "content": text} for text in answer]


@pytest.fixture(scope="module", autouse=True)
def reference(project):
    """transformers' model and tokenizer, once the project's checkpoint has a chat template."""
    (project / "model" / "chat_template.jinja").write_text(TEMPLATE)
    return tiny.make_model(), AutoTokenizer.from_pretrained(project / "model")


def generated(reference, ids):
    model, tokenizer = reference
    new = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=NEW)[0, len(ids) :]
    return tokenizer.decode([token for token in new.tolist() if token != 2]).strip()


def prompt_ids(reference, turns, **arguments):
    return reference[1].apply_chat_template(turns, add_generation_prompt=True, **arguments)[
        "input_ids"
    ]


@pytest.fixture(scope="module")
def written(reference):
    return [generated(reference, prompt_ids(reference, chat(each))) for each in QUESTIONS]


@pytest.fixture(scope="module")
def examples(project, written):
    """The float model gets the first four right."""
    wanted = [f" {text}\n" for text in written[:4]] + ["the lazy dog", "Paris"]
    rows = [{"messages": chat(*pair)} for pair in zip(QUESTIONS, wanted, strict=True)]
    return save(project / "dev.jsonl", rows)


@pytest.fixture(scope="module")
def settings(examples):
    return f"eval.examples={examples}", f"eval.max_new_tokens={NEW}", "eval.match=contains"


@pytest.fixture(scope="module")
def ask(evaluate, examples):
    def ask(built, examples=examples, **options):
        options |= {"max_new_tokens": NEW, "match": "contains"}  # a random model never ends
        return evaluate(built.out, tokens=8, examples=examples, **options)

    return ask


@pytest.mark.parametrize("overrides", [FLOAT, ("quant=none",)], ids=["bin", "pte"])
def test_a_float_build_answers_as_transformers_generates(build, ask, written, overrides):
    done = ask(build(*overrides))
    assert [each.answer for each in done.answers] == written
    assert [each.float_answer for each in done.answers] == written
    assert [each.right for each in done.answers] == [True] * 4 + [False] * 2
    quality, marks = done.quality, [1] * 4 + [0] * 2
    assert quality.exact_match == quality.float_exact_match == pytest.approx(4 / 6, abs=1e-5)
    assert quality.exact_match_error == pytest.approx(np.std(marks, ddof=1) / 6**0.5, rel=1e-2)
    assert quality.agreement == 1 and quality.answer_kl < 1e-6


def test_answer_kl_is_on_the_wanted_tokens_and_their_end(build, ask, reference, examples):
    built, (model, tokenizer), rows = build("quant=8da4w"), reference, []
    runner = open_runner(built.model)
    for example in read_examples(examples):
        prompt = prompt_ids(reference, example.turns)
        trained_on = example.wanted.rstrip()  # this template keeps a space before an answer
        ids = prompt + tokenizer.encode(trained_on, add_special_tokens=False)
        ours = torch.from_numpy(runner.feed(ids, 0, every=True)).log_softmax(-1)
        theirs = model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
        rows.append((theirs.exp() * (theirs - ours)).sum(-1)[len(prompt) - 1 :])
    done = ask(built)
    assert done.quality.answer_kl == pytest.approx(float(torch.cat(rows).mean()), rel=0.01)
    same = [each.answer == each.float_answer for each in done.answers]
    assert done.quality.agreement == pytest.approx(np.mean(same), abs=1e-5) and not all(same)


def test_a_prompt_is_a_users_turn_unless_the_template_is_declined(build, ask, reference, tmp_path):
    turns = [{"role": "user", "content": "The fox"}]
    rows = [
        {"prompt": "The fox", "completion": "jumps"},
        {"prompt": turns, "completion": [{"role": "assistant", "content": "jumps"}]},
        {"messages": chat("The fox", "jumps"), "chat_template_kwargs": {"ponder": True}},
    ]
    path, built = save(tmp_path / "dev.jsonl", rows), build(*FLOAT)
    as_turn = generated(reference, prompt_ids(reference, turns))
    pondered = generated(reference, prompt_ids(reference, chat("The fox"), ponder=True))
    bare = generated(reference, reference[1].encode("The fox"))
    assert [each.answer for each in ask(built, path).answers] == [as_turn, as_turn, pondered]
    declined = ask(built, path, template=False).answers
    assert [each.answer for each in declined] == [bare, as_turn, pondered] and bare != as_turn


@pytest.mark.parametrize(
    ("match", "answer", "wanted", "right"),
    [
        ("exact", "Billing", "billing", False),
        ("contains", "It is billing.", "billing", True),
        ("contains", "bill", "billing", False),
        ("contains", "unsafe", "safe", False),
        ("contains", "unsafe, not safe", "safe", True),
        ("contains", "небезопасно", "безопасно", False),
        ("contains", "불안전", "안전", False),
        ("contains", "असुरक्षित", "सुरक्षित", False),
        ("contains", "cafe\u0301", "cafe", False),
        ("contains", "not_spam", "spam", False),
        ("contains", "14, 4.5, 0,4 or -4", "4", False),
        ("contains", "It is 4.", "4", True),
        ("contains", "Use C++17", "C++", True),
        ("contains", "答案是北京市", "北京", True),
        ("contains", "答えはコーヒーカップ", "コーヒー", True),
        ("contains", "答案是Paris吧", "Paris", True),
        ("contains", "คำตอบคือกรุงเทพครับ", "กรุงเทพ", True),
        ("json", '{"b": [1.0], "a": "\\u00e9"}', '{"a":"é","b":[1]}', True),
        ("json", '{"a": true}', '{"a": 1}', False),
        ("json", '{"a": 1', '{"a": 1}', False),
    ],
)
def test_the_ways_to_match(match, answer, wanted, right):
    assert MATCHES[match](answer, wanted) == right


@pytest.mark.parametrize(("after", "right"), [("</s>", 1), ("Ġ", 0)], ids=["ends", "spaces"])
def test_a_chats_answer_is_right_only_if_it_ends(after, right, tmp_path):
    tiny.save_chain(tmp_path / "model", {"Ċ": "y", "y": after, "Ġ": "Ġ"})
    (tmp_path / "model" / "chat_template.jinja").write_text(TEMPLATE)
    path = save(tmp_path / "dev.jsonl", [{"prompt": "Is it?\n", "completion": "y"}] * 32)
    words = [f"source.uri={tmp_path / 'model'}", *FLOAT, "verify.enabled=false"]
    out = api.build(None, words, out=tmp_path / "out").out

    def scored(**options):
        return api.evaluate(out, examples=path, tokens=8, speed=False, **options).quality

    assert scored().exact_match == scored(max_new_tokens=1).exact_match == right
    assert scored(match="contains").exact_match == scored(template=False).exact_match == 1
    assert 1.96 * scored().exact_match_error == pytest.approx(1 - 0.8928, rel=0.01)  # Wilson's


def test_a_shared_system_prompt_is_prefilled_once_and_a_repeat_is_cached(
    build, reference, engine, tmp_path, monkeypatch
):
    other = {"role": "system", "content": "The quick brown fox jumps over the lazy dog."}
    chats = [[other if i % 2 else SYSTEM, *chat(f"{i * 7}?", "a")[1:]] for i in range(200)]
    path = save(tmp_path / "dev.jsonl", [{"messages": turns} for turns in chats])
    settings = "quant=8da4w", f"eval.examples={path}", "eval.max_new_tokens=1"
    built, again = build(*settings), build(*settings, "gates.min_exact_match=0")
    assert built.metrics["examples"] == 200 and again.metrics == built.metrics
    assert {"examples", "answers-float", "answers", "grade"} < {s.stage for s in again.stages}
    assert {stage.status for stage in again.stages} == {"cached"}
    regraded = build(*settings, "eval.match=contains")
    assert {s.stage for s in regraded.stages if s.status != "cached"} <= {"grade"}

    runner, calls = open_runner(built.model), []
    feed = runner.feed
    runner.feed = lambda ids, at, **k: calls.append((at, len(ids))) or feed(ids, at, **k)
    monkeypatch.setattr(answering, "open_scored", lambda *_: (runner, ""))
    rows = [
        {"line": i, "question": "", "wanted": "", "answer": [9], "most": 1}
        | {"prompt": prompt_ids(reference, turns[:-1])}
        for i, turns in enumerate(chats)
    ]
    (tmp_path / "examples.json").write_text(json.dumps(rows))
    files = {"examples": {"examples.json": tmp_path / "examples.json"}}
    params = Answering(Scoring(tiny.VOCAB, None), (2,), 1024)
    answering.answers(Job(params, files, {}, tmp_path, lambda *_: None))
    inside = min(len(prompt_ids(reference, [each])) for each in (SYSTEM, other)) // 2
    assert sum(at <= inside < at + count for at, count in calls) == 2  # 100 examples each


def test_the_figures_reach_metrics_gates_diff_and_the_card(build, settings, examples):
    exact = build(
        *FLOAT, *settings, "gates={min_exact_match:0.6,min_agreement:1,max_answer_kl:0.1}"
    )
    metrics = json.loads((exact.out / "metrics.json").read_text())
    names = ("exact_match", "float_exact_match", "agreement", "answer_kl")
    assert {*names, *(f"{name}_error" for name in names)} < metrics.keys()
    assert "eval.examples" in exact.manifest["inputs"]
    with pytest.raises(VerificationError, match="under gates.min_exact_match of 0.9") as caught:
        build(*FLOAT, *settings, "gates.min_exact_match=0.9")
    assert "0.667 ± 0.211 (float 0.667 ± 0.211), over 6 examples" in str(caught.value)
    assert "the float model misses the limit too" in str(caught.value)
    with pytest.raises(VerificationError, match="over gates.max_answer_kl"):
        build(*ROUNDED, *settings, "gates.max_answer_kl=1e-7")

    rounded = build("quant=8da4w", *settings)
    found = {change.key: change for change in api.diff(exact.out, rounded.out).metrics}
    assert not found["answer_kl"].within_error and not found["size_mb"].within_error

    manifest = json.loads(json.dumps(exact.manifest))
    manifest["recipe"]["source"]["adapter"] = "runs/support"
    record = {"name": "a", "version": "1.0.0", "files": {}, "toolchain": {}}
    card = model_card(record | {"manifest": manifest, "metrics": metrics})
    assert "| exact_match | 0.667 ± 0.211 | 0.667 ± 0.211 |" in card
    assert "| Adapter, merged | runs/support |" in card and "examples file: dev.jsonl" in card


def test_diff_tells_a_change_from_one_within_the_error(build, tmp_path):
    sides = {"a": (0.85, 0.2), "b": (0.95, 0.3)}
    for name, (share, kl) in sides.items():
        figures = {
            "exact_match": share,
            "exact_match_error": share / 15,
            "kl": kl,
            "kl_error": 0.01,
        }
        shutil.copytree(build(*FLOAT).out, tmp_path / name)
        (tmp_path / name / "metrics.json").write_text(json.dumps(figures))
    shown = CliRunner().invoke(main, ["diff", *(str(tmp_path / name) for name in sides)]).stdout
    assert shown.endswith(
        "metrics:\n  kl: 0.2000 ± 0.0100 -> 0.3000 ± 0.0100 (+50.0%)\n"
        "metrics that are the same within the error:\n"
        "  exact_match: 0.850 ± 0.057 -> 0.950 ± 0.063\n"
    )


def test_a_sweep_chooses_by_the_examples_and_lists_what_a_point_loses(project, settings, written):
    words = [f"source.uri={project / 'model'}", *settings, "eval.tokens=64", "quant=none,8da4w"]
    words += ["sweep={speed_runs:0,sensitivity:0}"]
    swept = api.sweep(None, words, root=project, best="size_mb", where=["exact_match>=0.6"])
    exact, rounded = swept.points
    assert swept.choice.point == 1 and rounded.excluded == ("exact_match>=0.6",)
    assert not exact.lost and len(rounded.lost) == rounded.metrics["lost_examples"] > 0
    assert all(each.float_answer == written[each.line - 1] != each.answer for each in rounded.lost)
    assert (exact.prompt, exact.sample) == (QUESTIONS[0], written[0])
    assert api.sweep(None, words, root=project, best="answer_kl").choice.point == 1


def test_the_command_prints_the_figures_and_the_wrong_answers(build, examples):
    words = ["--examples", str(examples), "--max-new-tokens", str(NEW), "--no-speed", "--tokens=8"]
    words += ["--match", "contains"]
    shown = CliRunner().invoke(main, ["eval", str(build(*FLOAT).out), *words]).stdout
    assert "0.667 ± 0.211 (float 0.667 ± 0.211)" in shown
    assert f"{examples}:6: " in shown and "expected 'Paris'" in shown and ":4: " not in shown


GOOD = json.dumps({"prompt": "a", "completion": "b"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "completion": "b"', "not JSON"),
        (b'{"prompt": "\\ud83d", "completion": "b"}', "not JSON"),
        (b'{"prompt": "caf\xe9", "completion": "b"}', "not UTF-8"),
        (b'{"text": "a"}', "neither"),
        (b'{"prompt": "", "completion": "b"}', "prompt is empty"),
        (b'{"prompt": [{"role": "User", "content": "a"}], "completion": "b"}', "role 'User'"),
        (b'{"prompt": "a", "completion": 4}', '"completion" is 4'),
        (b'{"prompt": "a", "completion": " "}', "is empty"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', "message 1"),
        (json.dumps({"messages": chat("a")}).encode(), "does not end with"),
        (json.dumps({"messages": chat("a " * 2000, "b")}).encode(), "over the context's 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_file_and_line_before_any_work(project, tmp_path, line, cause):
    path = tmp_path / "dev.jsonl"
    path.write_bytes(f"{GOOD}\n\n".encode() + line + f"\n{GOOD}\n".encode())
    with pytest.raises(InputError, match=cause) as caught:
        api.check(None, [f"source.uri={project / 'model'}", f"eval.examples={path}"])
    assert [problem.where for problem in caught.value.problems] == [f"{path}:3"]


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("gates.min_exact_match=0.9", "set eval.examples"),
        ("gates.require=['top1>=90']", "write 90% as 0.9"),
        ("eval.match=json", "has no effect"),
        ("eval.examples=gone.jsonl", "cannot read the examples"),
        ("gates.require=['arc_easy.acc>=0.5']", "name the task in eval.tasks"),
        ("gates.require=['top_1>=0.5']", "did you mean top1"),
        ("gates.require=['kl is low']", "not a constraint"),
    ],
)
def test_a_setting_that_nothing_would_measure_is_refused(project, word, cause):
    with pytest.raises(InputError, match=cause):
        api.check(None, [f"source.uri={project / 'model'}", word])


@given(
    st.lists(
        st.text(st.sampled_from('a é"\\\n\r\u2028\x85🙂'), min_size=1), min_size=1, max_size=3
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
)
def test_examples_read_the_same_however_they_are_saved(tmp_path_factory, texts, encoding, end):
    rows = ({"messages": None, "prompt": text, "completion": f"x{text}"} for text in texts)
    path = Path(tmp_path_factory.getbasetemp(), "saved.jsonl")
    path.write_bytes(end.join(json.dumps(r, ensure_ascii=False) for r in rows).encode(encoding))
    read = [(each.question, each.wanted) for each in read_examples(path)]
    assert read == [(text, f"x{text}") for text in texts]


def test_examples_are_normalized_where_the_tokenizer_would(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    document = json.loads((source / "tokenizer.json").read_text()) | {"normalizer": {"type": "NFC"}}
    (source / "tokenizer.json").write_text(json.dumps(document))
    texts = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]
    path = save(tmp_path / "dev.jsonl", [{"prompt": text, "completion": text} for text in texts])
    words = [f"source.uri={source}", "quant=none", "verify.enabled=false"]
    built = api.build(None, words, out=tmp_path / "out")
    first, second = api.evaluate(built.out, examples=path, tokens=8, speed=False).answers
    assert (first.answer, first.wanted) == (second.answer, second.wanted)


def test_a_json_array_reads_as_its_lines_do(examples, tmp_path):
    path, rows = tmp_path / "dev.json", list(map(json.loads, examples.read_text().splitlines()))
    for indent in (None, 1):
        path.write_text(json.dumps(rows, indent=indent))
        read = [(each.turns, each.wanted) for each in read_examples(path)]
        assert read == [(each.turns, each.wanted) for each in read_examples(examples)]
    path.write_text(f"[\n{GOOD},\n{{}}\n]")
    with pytest.raises(InputError, match="dev.json:3"):
        read_examples(path)


def test_calibrating_on_the_examples_is_warned_of(project, examples, tmp_path):
    def warnings(text):
        words = [f"source.uri={project / 'model'}", f"eval.examples={examples}", "quant=best"]
        found = api.check(None, [*words, f"quant.calibration.text={text}"]).problems
        return [each.message for each in found if "calibration text holds" in each.message]

    assert warnings(examples) == ["the calibration text holds 6 of the 6 examples"]
    (tmp_path / "a.txt").write_text("A girl asked: What is the capital\nof France? It is Paris.")
    assert warnings(tmp_path / "a.txt") == ["the calibration text holds 1 of the 6 examples"]
    assert not warnings(save(tmp_path / "b.jsonl", [{"messages": chat("Where?", "Paris")}]))
