"""With a tokenizer, the verdict is held to the C++ text runner that the phone apps use."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from edgemake.inspection.explanation import explain
from edgemake.inspection.report import inspect


def edited(change):
    def write(document):
        change(document)
        return "tokenizer.json", json.dumps(document).encode()

    return write


def larger(document):
    """A thousand unused tokens come first, so every real one lies past the model's rows."""
    vocab = {text: n + 1000 * (n > 2) for text, n in document["model"]["vocab"].items()}
    document["model"]["vocab"] = vocab | {f"unused{n}": n for n in range(3, 1003)}


def metaspace(document):
    document["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}


def binary(header):
    texts = [b"<unk>", b"<s>", b"</s>", *(b"<0x%02X>" % n for n in range(256))]
    texts += [bytes([n]) for n in range(32, 127)]
    texts += [b"w%d" % n for n in range(384 - len(texts))]
    body = b"".join(struct.pack("<fi", 0, len(text)) + text for text in texts)
    return lambda document: ("tokenizer.bin", struct.pack(f"<{len(header)}i", *header) + body)


def constant(name, **value):
    def change(tree, forward):
        plan = next(plan for plan in tree["execution_plan"] if plan["name"] == name)
        plan["values"][0]["val"].update(value) if value else tree["execution_plan"].remove(plan)

    return change


def static(tree, forward):
    forward["values"][forward["inputs"][0]]["val"]["shape_dynamism"] = "STATIC"


def same(*parts):
    pass


CASES = {
    "its own tokenizer": ("done", None, edited(same), same),
    "executorch's tokenizer.bin": ("done", None, binary((384, 1, 2, 6)), same),
    "llama2.c's tokenizer.bin": ("load", None, binary((6,)), same),
    "a larger tokenizer": ("generate", None, edited(larger), same),
    "a pre-tokenizer that the runner lacks": ("load", 2, edited(metaspace), same),
    "json that is no tokenizer": ("load", 2, edited(dict.clear), same),
    "a web page": ("load", 2, lambda _: ("tokenizer.json", b"<html>sign in</html>" * 9), same),
    "no get_max_seq_len": ("load", 2, edited(same), constant("get_max_seq_len")),
    "static shapes": ("generate", 16, edited(same), static),
}


@pytest.fixture(scope="module")
def ran(built, rewrite, tmp_path_factory):
    folders = {}
    for kind, (_, _, tokenizer, change) in CASES.items():
        folder = folders[kind] = tmp_path_factory.mktemp("case")
        rewrite(folder / "model.pte", change)
        name, data = tokenizer(json.loads(built.with_name("tokenizer.json").read_text()))
        (folder / name).write_bytes(data)
    script = Path(__file__).with_name("text_runner_cases.py")
    subprocess.run([sys.executable, script, *folders.values()], check=True, timeout=600)
    return folders


@pytest.mark.parametrize("kind", CASES)
def test_the_text_runner_stops_where_predicted(kind, ran):
    (stage, code, _, _), folder = CASES[kind], ran[kind]
    said = (folder / "log").read_text(errors="replace")
    verdict = inspect(folder / "model.pte", tokenizer=folder).verdict
    predicted = verdict.failures[0].when if verdict.failures else "done"
    assert (predicted, (folder / "stage").read_text(), verdict.code) == (stage, stage, code), said
    if code is not None:
        assert "raised" in said and code in [meaning.code for meaning in explain(said).codes], said


def test_end_ids_that_the_tokenizer_does_not_know_are_a_warning(built, rewrite, tmp_path):
    model = rewrite(tmp_path / "model.pte", constant("get_eos_ids", int_val=300))
    verdict = inspect(model, tokenizer=built.parent).verdict
    assert not verdict.failures and "may never stop" in verdict.warnings[0].message


def test_metadata_that_contradicts_forward_fails(built, rewrite, tmp_path):
    model = rewrite(tmp_path / "model.pte", constant("use_kv_cache", bool_val=False))
    (failure,) = inspect(model, tokenizer=built.parent).verdict.failures
    assert failure.code is None and "use_kv_cache is false" in failure.cause


def test_a_much_smaller_tokenizer_fails(built, tmp_path):
    document = json.loads(built.with_name("tokenizer.json").read_text())
    document["model"]["vocab"] = dict(list(document["model"]["vocab"].items())[:100])
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    found = inspect(built, runtime="ios", tokenizer=tmp_path / "tokenizer.json")
    assert found.verdict.loads and found.exit_status == 3
    assert "100 tokens and the model 384" in found.verdict.failures[0].cause


def test_an_artifact_is_checked_with_its_own_tokenizer(built, tmp_path):
    folder = shutil.copytree(built.parent, tmp_path / "copy")
    assert not inspect(folder, runtime="android").verdict.failures
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text("")
    assert inspect(folder, runtime="android").verdict.code == 2
