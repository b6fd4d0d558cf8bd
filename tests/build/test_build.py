"""What `build`, `check` and `run` promise."""

import json
import shutil
import subprocess
import sys
from itertools import islice

import pytest

from edgemake.build import stages
from edgemake.commands.run import run
from edgemake.errors import InputError
from edgemake.formats.pte.program import read_program
from edgemake.runtime.generate import Sampling, TextRunner, decode
from edgemake.runtime.native import load_program
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer


@pytest.fixture
def build(tiny_llama, tmp_path):
    def build(*overrides, out="out", **options):
        overrides = [f"source.uri={tiny_llama}", *overrides]
        return stages.build(None, overrides, out=tmp_path / out, **options)

    return build


def ran(built):
    return sorted(report.stage for report in built.stages if report.status == "ran")


def test_metadata_change_only_relinks(build):
    build()
    extra = {"get_name": 'é "x"', "get_ratio": 1e-13, "get_flag": True, "get_list": [3, 4]}
    change = [
        "metadata.extra={get_name: 'é \"x\"', get_ratio: 1e-13, get_flag: true, get_list: [3, 4]}"
    ]
    planned = {r.stage: r for r in build(*change, dry_run=True).stages if r.status == "run"}
    assert sorted(planned) == ["link"]
    assert "get_name" in " ".join(planned["link"].reasons) or "constants" in " ".join(
        planned["link"].reasons
    )
    built = build(*change)
    assert set(ran(built)) <= {"link", "fingerprint", "verify"}
    program = load_program(built.model)
    for name, value in extra.items():
        assert program.run_method(name, []) == (value if isinstance(value, list) else [value])


def test_a_cache_hit_imports_neither_torch_nor_executorch(build, tiny_llama, tmp_path):
    first = build()
    stamp = first.model.stat().st_mtime_ns
    script = (
        "import sys; from edgemake import api\n"
        "built = api.build(None, [f'source.uri={sys.argv[1]}'], out=sys.argv[2])\n"
        "print({r.status for r in built.stages}, {'torch', 'executorch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tiny_llama, tmp_path / "out"]
    assert subprocess.check_output(command, text=True).strip() == "{'cached'} set()"
    assert first.model.stat().st_mtime_ns == stamp


def test_the_command_line_wins_over_a_recipes_group_size(tiny_llama, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(f"source:\n  uri: {tiny_llama}\nquant:\n  group_size: 32\n")

    def scale_sizes(*overrides):
        built = stages.build(recipe, overrides, out=tmp_path / "out")
        named = read_program(built.model).named_data
        return {blob.size for key, blob in named.items() if key.startswith("scale_")}

    weights = {64 * 64, 128 * 64, 256 * 64, 384 * 64}  # o; q+k+v and down; gate+up; classifier
    assert scale_sizes() == {2 * count // 32 for count in weights}
    assert scale_sizes("quant.group_size=64") == {2 * count // 64 for count in weights}
    assert scale_sizes("quant=none") == set()


def test_the_text_runner_stops_on_each_eos_id(build):
    built, prompt = build("metadata.eos_ids=[0]"), "The quick brown fox"
    codec = load_tokenizer(built.out)
    runner, ids = open_runner(built.model), codec.encode(prompt)
    greedy = list(
        islice(decode(runner, runner.feed(ids, 0)[-1], len(ids), Sampling().chooser()), 12)
    )
    first, second = [i for i in range(1, 12) if greedy[i] not in greedy[:i]][1:4:2]
    unused = next(i for i in range(3, 99) if i not in greedy)
    for eos_ids, stop in (
        ([unused, greedy[second]], second),
        ([greedy[first], greedy[second]], first),
    ):
        built = build(f"metadata.eos_ids={eos_ids}")
        runner = TextRunner(built.model, built.out / "tokenizer.json")
        assert runner.generate(prompt, max_new_tokens=12).new_tokens == stop + 1
        assert run(built.out, prompt, max_new_tokens=12).stop == "eos"


def test_a_path_with_a_space_and_an_accent_builds_and_runs(edgemake, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "mon modèle [v2]")
    done = edgemake(
        "build", "source.uri=./mon modèle [v2]", "--out", "ré sultat", "--json", cwd=tmp_path
    )
    built = json.loads(done.stdout)
    assert sorted(p.name for p in (tmp_path / "ré sultat").iterdir()) == sorted(
        [
            *built["manifest"]["outputs"],
            "manifest.json",
            "metrics.json",
            "USAGE.md",
            "expected.json",
        ]
    )
    assert str(tmp_path) not in json.dumps(built["manifest"])
    done = edgemake(
        "run", "ré sultat", "--prompt", "Once", "--max-new-tokens", 5, "--json", cwd=tmp_path
    )
    assert json.loads(done.stdout)["new_tokens"] == 5


def test_check_names_every_mistake_at_once(tiny_llama):
    mistakes = [
        "quant.group_size=48",
        "metadata.bos_id=128000",
        "+metadata.extra.get_eos_ids=3",
        "export.prefill_chunk=5000",
        "quant.rules=[{match: attention.*, bits: 8}]",
    ]
    with pytest.raises(InputError) as caught:
        stages.check(None, [f"source.uri={tiny_llama}", *mistakes])
    errors = {p.key: p for p in caught.value.problems if p.severity == "error"}
    assert set(errors) == {
        "quant.group_size",
        "metadata.bos_id",
        "metadata.extra.get_eos_ids",
        "export.prefill_chunk",
        "quant.rules.0.match",
    }
    assert errors["quant.group_size"].fix == "use one of 32, 64"


def test_check_predicts_an_upper_bound_near_the_size(build, tiny_llama):
    predicted = stages.check(None, [f"source.uri={tiny_llama}"]).file_bytes
    assert 0 <= predicted - build().model.stat().st_size < 150_000


def test_check_warns_of_a_size_gate_that_will_fail(build, tiny_llama):
    def warned(limit):
        overrides = [f"source.uri={tiny_llama}", "quant=none", f"gates.max_size_mb={limit}"]
        return "gates.max_size_mb" in [p.key for p in stages.check(None, overrides).problems]

    size = build("quant=none").metrics["size_mb"]
    assert warned(size / 4)
    assert not warned(size)


def test_publishing_replaces_its_own_files_and_keeps_others(build, tmp_path):
    out = build("export.external_weights=true").out
    assert (out / "model.ptd").stat().st_size > (out / "model.pte").stat().st_size
    (out / ".gitignore").write_text("/model.pte\n")
    whole = build().model.read_bytes()
    assert not (out / "model.ptd").exists()
    (out / "notes").mkdir()
    (out / "model.pte").write_bytes(b"edited")
    assert build().model.read_bytes() == whole
    assert (out / ".gitignore").read_text() == "/model.pte\n"
    assert (out / "notes").is_dir()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_checkpoints_own_folder_is_refused_as_output(tiny_llama):
    with pytest.raises(InputError, match="own inputs"):
        stages.build(None, [f"source.uri={tiny_llama}"], out=tiny_llama)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "0 tokens"),
        ({"prompt": "a b " * 2000}, "takes 1 to"),
        ({"prompt": "a", "temperature": 3}, "from 0 to 1"),
    ],
)
def test_run_refuses_what_the_runner_would_crash_on(build, arguments, message):
    with pytest.raises(InputError, match=message):
        run(build().out, **arguments)


def test_builds_from_empty_caches_give_the_same_bytes(edgemake, tiny_llama, tmp_path, build):
    other = tmp_path / "elsewhere"
    shutil.copytree(tiny_llama, other / "copy")
    env = {"EDGEMAKE_CACHE": other / "store", "PYTHONHASHSEED": 77, "OMP_NUM_THREADS": 1}
    edgemake("build", "source.uri=copy", "launcher.workers=1", "--out", "out", cwd=other, env=env)
    theirs, ours = json.loads((other / "out/manifest.json").read_text()), build().manifest
    assert theirs["outputs"] == ours["outputs"]
    assert theirs["stages"] == ours["stages"]


@pytest.mark.real_model
def test_the_demo_answers_its_question(tmp_path):
    built = stages.build("smollm2", out=tmp_path / "out")
    assert not [problem for problem in built.problems if problem.severity == "warning"]
    answer = run(built.out, "What is the capital of France?", chat=True)
    assert "Paris" in answer.text
    assert answer.stop == "eos" and answer.text.endswith(".")
