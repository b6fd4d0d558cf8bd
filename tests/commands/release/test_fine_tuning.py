"""The commands of the fine-tuning guide, as they stand there, on the real model."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from edgemake import api
from manual import blocks, not_printed
from projects import commit, isolated_tools, run, tags  # noqa: F401

pytestmark = [pytest.mark.real_model, pytest.mark.slow]
ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/guides/fine-tune.md"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bash(script, folder):
    done = subprocess.run(["bash", "-euc", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def walked(tmp_path_factory, shared_store):
    """The project, and what the page's commands printed. EDGEMAKE_TEST_CACHE keeps the training."""
    folder = tmp_path_factory.mktemp("walk")
    shutil.copytree(ROOT / "examples", folder / "examples")
    train, *rest = (each.text for each in blocks(PAGE) if each.commands)
    read = [(ROOT / "examples" / name).read_text() for name in ("finetune.py", "train.jsonl")]
    kept = Path(shared_store, f"run-{hashlib.sha256(''.join([train, *read]).encode()).hexdigest()}")
    if kept.exists():
        shutil.copytree(kept, folder / "run")
    else:
        bash(train, folder)
        shutil.copytree(folder / "run", kept)
    return folder / "models", bash("".join(rest), folder)


def test_the_sweep_picks_the_smallest_file_that_answers_well(walked, record_property):
    project, said = walked
    record_property("printed", said)
    results = json.loads((project / "sweeps/support/results.json").read_text())
    good = [p for p in results["points"] if p["metrics"]["exact_match"] >= 0.9]
    smallest = min(good, key=lambda point: point["metrics"]["size_mb"])
    assert len(good) > 1
    assert results["choice"]["point"] == smallest["number"]
    fetched = project.parent / "app/artifacts/small@1.0.0"
    assert (fetched / "model.pte").stat().st_size / 1e6 == smallest["metrics"]["size_mb"]
    assert "delivery" in said.splitlines()
    assert not_printed("".join(each.text for each in blocks(PAGE) if not each.commands), said) == []
    assert run(project, "git", "status", "--porcelain") == ""


def test_a_release_below_the_gate_is_refused(walked, edgemake, record_property):
    project, _ = walked
    lines = (project / "dev.jsonl").read_text().splitlines(keepends=True)
    (project / "few.jsonl").write_text("".join(lines[:8]))
    recipe = project / "recipes/untuned.yaml"
    untuned = "defaults: [small]\nsource: {adapter: null}\n"
    untuned += "eval: {examples: few.jsonl, max_new_tokens: 4}\n"
    recipe.write_text(untuned + "gates: {min_exact_match: null}\n")
    edgemake("track", "untuned", cwd=project)
    run(project, "dvc", "repro", "build-untuned")
    recipe.write_text(untuned)
    run(project, "dvc", "commit", "--force", "build-untuned")
    commit(project)
    refused = edgemake("release", "untuned", "1.0.0", cwd=project, status=3)
    record_property("printed", refused.stderr)
    assert "under gates.min_exact_match of 0.9" in refused.stderr
    assert tags(project) == ["small@v1.0.0"]


def test_the_float_build_answers_as_transformers_generates(walked, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    project, _ = walked
    built = api.build("support", ["quant=none"], root=project, out=project / "artifacts/float")
    ours = api.evaluate(built.out, examples=project / "dev.jsonl", tokens=32, speed=False).answers
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, project / "run/checkpoint-48")
    lines = (project / "dev.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"][:-1] for line in lines]
    asked = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**asked, do_sample=False, max_new_tokens=32)
    theirs = tokenizer.batch_decode(ids[:, asked["input_ids"].shape[1] :], skip_special_tokens=True)
    assert [each.answer for each in ours] == theirs


def test_two_adapters_take_little_more_than_one_model_and_lose_nothing(walked, record_property):
    project, _ = walked
    steps = {"early": "run/checkpoint-24", "late": "run/checkpoint-48"}
    common = ["export.context_length=256", "eval=quick", "eval.tokens=512"]
    words = [f"source.adapters.{name}={project / step}" for name, step in steps.items()]
    both = api.build("smollm2", [*common, *words], root=project, out=project / "artifacts/both")
    total = sum(path.stat().st_size for path in both.out.glob("*.pt[ed]")) / 1e6
    for name, step in steps.items():
        merged = [*common, f"source.adapter={project / step}"]
        one = api.build("smollm2", merged, root=project, out=project / "artifacts" / name).metrics
        own = both.metrics["adapters"][name]
        right = api.evaluate(
            both.out / f"{name}.pte", examples=project / "dev.jsonl", tokens=32, speed=False
        ).quality
        record_property(name, json.dumps([total, one, own, vars(right)]))
        assert total <= 1.25 * one["size_mb"]
        assert own["kl"] <= one["kl"] + 1.96 * (own["kl_error"] ** 2 + one["kl_error"] ** 2) ** 0.5
        assert right.agreement >= 0.9
