"""`eval` and the eval stage, against transformers and lm-eval's own model class."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from click.testing import CliRunner

import tiny
from edgemake import api
from edgemake.cli.main import main
from edgemake.commands import evaluate as measure
from edgemake.errors import InputError, VerificationError
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer

FLOAT, STATIC = ("quant=none",), ("quant=none", "export.dynamic_shape=false")
FLAT = ("backend=llama2c", "quant=q8_0")
QUESTIONS = [
    {"question": "The quick brown", "choices": ["fox jumps", "dog", "river Seine"], "answer": 0},
    {"question": "It is Paris, which", "choices": ["runs", "stands on", "stands"], "answer": 1},
    {"question": "Once upon", "choices": ["a time", "the phone"], "answer": 0},
]


@pytest.fixture(scope="module")
def model():
    return tiny.make_model()


@pytest.fixture(scope="module")
def windows(project):
    ids = load_tokenizer(project / "model").encode((project / "text.txt").read_text())
    assert 1263 < len(ids) < 2048
    return [ids[i : i + 512] for i in range(0, len(ids), 512)]


@torch.no_grad()
def log_shares(model, windows):
    rows = [model(torch.tensor([window])).logits[0, :-1] for window in windows]
    return torch.cat(rows).double().log_softmax(-1)


def perplexity(shares, windows):
    targets = torch.tensor([token for window in windows for token in window[1:]])
    return float(torch.nn.functional.nll_loss(shares, targets).exp())


@pytest.fixture(scope="module")
def task_files(project):
    folder = project / "tasks"
    folder.mkdir()
    text = [{"text": (project / "text.txt").read_text()}]
    tasks = {
        "rolling": (text, "loglikelihood_rolling", "", "{{text}}", "byte_perplexity"),
        "choosing": (QUESTIONS, "multiple_choice", "{{question}}", "answer", "acc"),
        "writing": (QUESTIONS, "generate_until", "{{question}}", "{{choices[0]}}", "exact_match"),
    }
    for name, (rows, kind, prompt, target, metric) in tasks.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "c")},
            "test_split": "test",
            "output_type": kind,
            "doc_to_text": prompt,
            "doc_to_target": target,
            "metric_list": [{"metric": metric}],
        }
        if name == "choosing":
            config["doc_to_choice"] = "choices"
        if name == "writing":
            config["generation_kwargs"] = {"until": ["e"], "max_gen_toks": 12}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        yield folder


def harness_results(model, arguments, task_files):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=task_files, include_defaults=False)
    return simple_evaluate(
        model, arguments, manager.all_subtasks, task_manager=manager, device="cpu", batch_size=1
    )


@pytest.fixture(scope="module")
def by_transformers(project, task_files):
    import edgemake.evaluate.harness  # noqa: F401  (it must leave lm-eval's own classes in reach)

    return harness_results("hf", {"pretrained": str(project / "model")}, task_files)


def test_static_and_dynamic_float_builds_score_as_transformers_does(
    build, evaluate, model, windows, task_files, by_transformers
):
    expected = perplexity(log_shares(model, windows), windows)
    rolling = by_transformers["results"]["rolling"]["byte_perplexity,none"]
    for overrides, form in ((FLOAT, "dynamic"), (STATIC, "static, 1 token")):
        done = evaluate(build(*overrides).out, tasks=[str(task_files / "rolling.yaml")])
        assert done.signature.startswith(form)
        assert done.quality.scored_tokens == sum(len(window) - 1 for window in windows)
        assert done.quality.perplexity == pytest.approx(expected, rel=1e-4)
        assert done.quality.float_perplexity == pytest.approx(expected, rel=1e-4)
        assert done.quality.kl < 1e-5
        assert done.tasks == {"rolling": {"byte_perplexity": pytest.approx(rolling), "examples": 1}}


@pytest.mark.parametrize("overrides", [FLOAT, ("backend=llama2c",)], ids=["pte", "bin"])
def test_the_registered_class_answers_as_the_transformers_class_does(
    build, task_files, by_transformers, overrides
):
    ours = harness_results("edgemake", f"pretrained={build(*overrides).out}", task_files)

    def answers(results, task):
        return [answer for row in results["samples"][task] for answer in row["filtered_resps"]]

    for task in ("rolling", "choosing"):
        np.testing.assert_allclose(answers(ours, task), answers(by_transformers, task), rtol=1e-4)
    assert answers(ours, "writing") == answers(by_transformers, "writing")
    assert any(answers(ours, "writing"))


def test_a_folder_of_tasks_is_cut_to_the_limit(build, evaluate, task_files):
    done = evaluate(build(*FLAT).out, tokens=8, tasks=[str(task_files)], limit=2)
    assert {task: row["examples"] for task, row in done.tasks.items()} == {
        "choosing": 2,
        "rolling": 1,
        "writing": 2,
    }
    assert {"acc", "acc_error"} < done.tasks["choosing"].keys()


def test_kl_and_agreement_follow_their_definitions(build, evaluate, model, windows):
    built = build("quant=8da4w")
    runner = open_runner(built.model)
    rows = [runner.feed(window[:-1], 0, every=True) for window in windows]
    ours = torch.from_numpy(np.concatenate(rows)).double().log_softmax(-1)
    theirs = log_shares(model, windows)
    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    quality = evaluate(built.out).quality
    assert quality.kl == pytest.approx(float(kl.mean()), rel=1e-3)
    assert quality.perplexity == pytest.approx(perplexity(ours, windows), rel=1e-4)
    same = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    assert quality.top1 == pytest.approx(float(same), abs=2e-3)
    assert 0.5 < quality.kl_error / (float(kl.std()) / len(kl) ** 0.5) < 4


def test_a_builds_twin_scores_as_the_shipped_file(build, evaluate, project):
    built = build("quant=8da4w", "eval=quick", f"eval.text={project / 'text.txt'}")
    assert "linked to return all logits" in built.metrics["scored_on"]
    shipped = evaluate(built.out)
    assert "last logits" in shipped.signature
    assert shipped.quality.scored_on == "the ExecuTorch runtime on this machine"
    # Attention sums in another order for many tokens, which can tip an int8 activation.
    for name in ("kl", "perplexity", "top1"):
        error = built.metrics[f"{name}_error"]
        assert getattr(shipped.quality, name) == pytest.approx(built.metrics[name], abs=error / 4)


def test_the_float_model_runs_once_for_all_configs_and_a_score_is_cached(build):
    def statuses(*overrides):
        built = build(*overrides, "eval=quick", "eval.tokens=90")
        return {report.stage: report.status for report in built.stages}

    statuses(*FLAT)
    assert statuses(*FLAT, "quant.group_size=16")["eval-float"] == "cached"
    assert statuses(*FLAT, "gates.max_kl=1")["eval"] == "cached"


@pytest.mark.parametrize("gate", ["max_kl=1e-9", "max_perplexity=2", "max_size_mb=0.1"])
def test_a_failed_gate_exits_with_3_and_writes_nothing(build, project, gate):
    before = set(project.glob("artifacts/*"))
    with pytest.raises(VerificationError, match=f"over gates.{gate.partition('=')[0]}") as caught:
        build(*FLAT, "eval.tokens=90", f"gates.{gate}")
    assert caught.value.exit_status == 3
    assert set(project.glob("artifacts/*")) == before


def test_a_file_alone_needs_a_tokenizer_and_for_kl_a_reference(build, evaluate, project, tmp_path):
    built = build(*FLAT)
    alone = shutil.copy(built.model, tmp_path / "other.bin")
    with pytest.raises(InputError, match="--tokenizer"):
        evaluate(alone)
    shutil.copy(project / "model/tokenizer.json", tmp_path / "vocabulary.json")
    plain = evaluate(alone, tokenizer=tmp_path / "vocabulary.json")
    assert plain.quality.kl is None
    assert "--reference" in plain.problems[0].fix
    full = evaluate(alone, reference=project / "model")
    assert full.quality == evaluate(built.out).quality
    assert full.quality.perplexity == plain.quality.perplexity


def test_a_source_or_a_file_that_changed_is_not_trusted(build, evaluate, project, tmp_path):
    moved = shutil.copytree(build(*FLAT).out, tmp_path / "artifact")
    tiny.save_model(tmp_path / "model", seed=1)
    (tmp_path / "recipes").mkdir()
    done = evaluate(moved, tokens=8)
    assert done.quality.kl is None
    assert "has changed since the build" in done.problems[0].message
    shutil.copy(build("backend=llama2c").model, moved / "model.bin")
    assert "not the file that its manifest" in evaluate(moved, tokens=8).problems[0].message


def test_a_file_that_cannot_run_here_is_scored_on_the_cpu_and_says_so(
    build, evaluate, task_files, tmp_path, monkeypatch
):
    built = build("quant=8da4w")
    real = evaluate(built.out).quality
    monkeypatch.setattr(
        "edgemake.tasks.text.evaluate.why_unrunnable", lambda backends: "no such backend"
    )
    done = evaluate(built.out, tasks=[str(task_files / "choosing.yaml")])
    assert "the file itself was not run" in done.quality.scored_on
    assert done.quality.kl == pytest.approx(real.kl, rel=0.03)
    assert done.tasks["choosing"]["examples"] == 3
    monkeypatch.setattr(measure, "FILE_NAME", "as if the store had lost it")
    assert evaluate(built.out).quality == done.quality
    with pytest.raises(InputError, match="cannot run here: no such backend"):
        evaluate(shutil.copy(built.model, tmp_path), tokenizer=built.out)


def test_the_command_prints_quality_speed_and_method(build, project, engine, monkeypatch):
    monkeypatch.setattr(measure, "Engine", lambda store: measure.nullcontext(engine))
    arguments = ["eval", str(build("quant=8da4w").out), "--tokens", "40", "--window", "16"]
    shown = CliRunner().invoke(main, arguments).stdout
    for part in ("KL", "top-1", "±", "decode", "peak memory", "independent windows of 16"):
        assert part in shown
    data = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    assert data["quality"]["scored_tokens"] == 15 + 15 + 7
    optional = {"sample", "busy_cores", "temperature_c", "latency_ms", "latency_ms_error"}
    measured = data["speed"].keys() - optional
    assert all(data["speed"][name] for name in measured)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokens": 1}, "--tokens is 1"),
        ({"limit": 3}, "no effect without an lm-eval task"),
        ({"text": "gone.txt"}, "cannot read the text"),
        ({"tokenizer": "gone.json"}, "no tokenizer at gone.json"),
        ({"reference": "gone"}, "does not exist"),
        ({"tasks": [__file__]}, "defines no task"),
    ],
)
def test_a_mistaken_argument_is_named(build, evaluate, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(build(*FLAT).out, **options)


def test_another_models_reference_is_refused(build, evaluate, tmp_path):
    tiny.save_model(tmp_path, vocab_size=400)
    with pytest.raises(InputError, match="the reference has 400 tokens"):
        evaluate(build(*FLAT).out, reference=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["vulkan", "coreml", "openvino", "qnn", "portable"])
def test_every_backend_is_scored_as_in_its_build(build, evaluate, project, backend):
    text = f"eval.text={project / 'text.txt'}"
    target = [f"backend={backend}", "export.context_length=64"]
    if backend == "qnn":
        target += ["backend.soc=SM8550", "quant.calibration.tokens=256"]
    built = build(*target, "eval=quick", text, "eval.tokens=128")
    done = evaluate(built.out, tokens=128, speed=True)
    ran = built.manifest["verified"]["ran_on"] is not None
    assert ("was not run" not in done.quality.scored_on) == ran
    assert (done.speed.decode_tokens_per_s is not None) == (ran and backend != "qnn")
    assert done.quality.kl == pytest.approx(built.metrics["kl"], rel=0.05, abs=1e-5)


@pytest.mark.slow
def test_a_static_one_token_file_of_export_llm_is_scored(
    evaluate, project, model, windows, task_files, by_transformers, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import peer

    source = shutil.copytree(project / "model", tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"rope_theta": 10000.0}
    (source / "config.json").write_text(json.dumps(config))
    command = peer.prepare(source, tmp_path)
    settings = json.loads((tmp_path / "export.yaml").read_text())
    settings["model"]["enable_dynamic_shape"] = False
    del settings["quantization"]
    (tmp_path / "export.yaml").write_text(json.dumps(settings))
    subprocess.run(command, cwd=tmp_path, check=True, stdout=sys.stderr)
    tasks = [str(task_files / "rolling.yaml")]
    done = evaluate(tmp_path / "model.pte", reference=project / "model", tasks=tasks)
    assert done.signature.startswith("static, 1 token a call")
    expected = perplexity(log_shares(model, windows), windows)
    assert done.quality.perplexity == pytest.approx(expected, rel=1e-3)
    rolling = by_transformers["results"]["rolling"]["byte_perplexity,none"]
    assert done.tasks["rolling"]["byte_perplexity"] == pytest.approx(rolling, rel=1e-3)
    print(done, expected, rolling)


def test_the_runtimes_libraries_are_not_the_models_memory(tiny_llama, tmp_path, edgemake):
    built = api.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "out")
    command = ("eval", built.model.parent, "--tokens", 64, "--json")
    edgemake(*command, "--no-speed")  # so that the timing is its worker's first task
    assert json.loads(edgemake(*command).stdout)["speed"]["peak_memory_mb"] < 50
