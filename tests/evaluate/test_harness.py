"""lm-eval's tasks: the settings that they generate with, and their place in a build."""

import json
from types import SimpleNamespace

import pytest

import tiny
from edgemake import api
from edgemake.errors import InputError, VerificationError
from edgemake.evaluate.harness import EdgemakeLM
from edgemake.evaluate.task_files import task_paths


@pytest.fixture(scope="module")
def write(build):
    model = EdgemakeLM(build("backend=llama2c").out)

    def write(**settings):
        request = SimpleNamespace(args=("Once upon", {"until": [], "max_gen_toks": 6} | settings))
        return model.generate_until([request])[0]

    return write


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 1},
        {"num_beams": 1, "length_penalty": 0.6, "early_stopping": True},
        {"repetition_penalty": 1.0, "min_new_tokens": 0, "num_return_sequences": 1},
        {"do_sample": False, "min_p": 0.1},
        {"bad_words_ids": None, "use_cache": True},
    ],
)
def test_a_setting_that_changes_nothing_gives_the_greedy_text(write, settings):
    assert write(**settings) == write() != ""


@pytest.mark.parametrize(
    "settings", [{"num_beams": 4}, {"repetition_penalty": 1.2}, {"min_p": 0.1, "temperature": 1}]
)
def test_a_setting_that_would_change_the_text_is_refused_with_its_value(write, settings):
    with pytest.raises(InputError, match="{}: {}".format(*next(iter(settings.items())))):
        write(**settings)


@pytest.fixture(scope="module")
def task(project):
    """A task whose data has a relative path, and whose settings come from an included file."""
    (project / "own").mkdir()
    (project / "own" / "shared").write_text(
        "dataset_path: json\ndataset_kwargs: {data_files: {test: story.jsonl}}\ntest_split: test\n"
    )
    (project / "own" / "story.yaml").write_text(
        "include: shared\ntask: story\noutput_type: loglikelihood_rolling\ndoc_to_text: ''\n"
        "doc_to_target: '{{text}}'\nmetric_list: [{metric: byte_perplexity}]\n"
    )
    (project / "story.jsonl").write_text(json.dumps({"text": tiny.TEXT}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        yield [f"source.uri={project / 'model'}", "backend=llama2c", "eval.tasks=[own/story.yaml]"]


def test_a_task_is_cached_gated_and_swept_as_any_metric(task, project):
    name, quick = "story.byte_perplexity", ["eval.tokens=8", "sweep={speed_runs:0,sensitivity:0}"]
    swept = api.sweep(None, [*task, *quick, "quant=none,q8_0"], root=project, best=name)
    exact, rounded = (point.metrics for point in swept.points)
    assert exact[name] == pytest.approx(rounded[f"float_{name}"], rel=1e-5)
    assert exact[name] != rounded[name]
    assert swept.points[swept.choice.point - 1].metrics[name] == min(exact[name], rounded[name])
    mistaken = api.sweep(None, [*task, *quick, "quant=none,q8_0"], root=project, best="story.ppl")
    assert mistaken.exit_status == 3 and name in mistaken.problems[-1].fix

    built = api.build(None, [*task, f"gates.require=['{name}<=1000']"], root=project)
    assert built.metrics[name] == exact[name]
    assert {stage.status for stage in built.stages} == {"cached"}
    with pytest.raises(VerificationError, match=f"{name} is .*, over gates.require of 1.5"):
        api.build(None, [*task, f"gates.require=['{name}<=1.5']"], root=project)

    for file in ("story.jsonl", "own/shared"):
        before = (project / file).read_text()
        (project / file).write_text(before + "\n")
        planned = api.build(None, task, root=project, dry_run=True).stages
        assert {each.stage for each in planned if each.status == "run"} == {"tasks", "tasks-float"}
        (project / file).write_text(before)


def test_checking_a_task_runs_none_of_its_code(task, project):
    (project / "code").mkdir()
    (project / "code" / "a.yaml").write_text("task: a\nprocess_docs: !function utils.clean\n")
    (project / "code" / "utils.py").write_text("raise SystemExit")
    words = [*task, "eval.tasks=[code,arc_easy]"]
    assert api.check(None, words, root=project).recipe["eval"]["tasks"] == ["code", "arc_easy"]
    assert {path.name for path in task_paths(["code"], project)} == {"a.yaml", "utils.py"}


@pytest.mark.slow
def test_a_mistyped_task_is_named_by_check(task, project):
    with pytest.raises(InputError, match="did you mean arc_easy"):
        api.check(None, [*task, "eval.tasks=[arc_esay]"], root=project)
