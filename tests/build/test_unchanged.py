"""`edgemake build` repeats its last answer only while a real build would give the same."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from edgemake import api
from edgemake.build.unchanged import LastBuild
from edgemake.cli.main import main
from projects import damage

PLUGIN = """\
import limits
import numpy as np
from edgemake.extend import Method, Quantized

class Coarse(Method):
    NAME = "coarse"

    def round(self, rows, form, costs):
        groups = rows.reshape(len(rows), form.groups(rows.shape[1]), -1)
        scale = np.abs(groups).max(-1) / np.float32(limits.LEVELS + 0)
        return Quantized(np.rint(groups / scale[..., None]).reshape(rows.shape).astype("i1"), scale)
"""
FILES = {
    "recipes/m.yaml": "defaults: [base, override /quant: q8_0]\nexport: {context_length: 32}\n",
    "recipes/base.yaml": """\
plugins: [plugins/coarse.py]
source: {uri: "${oc.env:CHECKPOINT,one}"}
backend: llama2c
backend.allow_constants: [bos_id, eos_ids]
verify: {enabled: false}
eval: none
metadata: {bos_id: 1}
""",
    "conf/eval/none.yaml": "enabled: false\ntokens: 16\n",
    "plugins/coarse.py": PLUGIN,
    "limits.py": "LEVELS = 50\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch, tiny_llama):
    for name, text in FILES.items():
        write(tmp_path / "project" / name, text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("EDGEMAKE_CACHE", str(tmp_path / "store"))
    monkeypatch.delenv("CHECKPOINT", raising=False)
    for name in ("one", "two"):
        shutil.copytree(tiny_llama, name)
    flip(Path("two/model.safetensors"), 10)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def toggle(path, text):
    Path(path).unlink() if Path(path).exists() else write(path, text)


def renumber(path, before, value):
    write(path, re.sub(rf"(?<={before})\d+", str(value), Path(path).read_text()))


def flip(path, number):
    """The lowest bit of one weight."""
    data = bytearray(path.read_bytes())
    data[-4 * number] ^= 1
    path.write_bytes(data)


def edits(rng, monkeypatch):
    def output():
        return rng.choice(sorted(Path("artifacts/m").iterdir()))

    group = "scheme: q8_0\ngroup_size: 16\nmethod: coarse\n"
    return [
        lambda: renumber("recipes/m.yaml", "length: ", rng.randrange(33, 99)),
        lambda: renumber("recipes/base.yaml", "bos_id: ", rng.choice([0, 3, 4])),
        lambda: renumber("conf/eval/none.yaml", "tokens: ", rng.randrange(17, 99)),
        lambda: toggle("conf/quant/q8_0.yaml", group),
        lambda: toggle("conf/config.yaml", "gates: {max_size_mb: 50}\n"),
        lambda: renumber("plugins/coarse.py", r"LEVELS \+ ", rng.randrange(1, 20)),
        lambda: renumber("limits.py", "= ", rng.randrange(51, 99)),
        lambda: toggle("plugins/limits.py", "LEVELS = 7\n"),
        lambda: [flip(Path(n, "model.safetensors"), rng.randrange(1, 9)) for n in ("one", "two")],
        lambda: [
            toggle(f"{n}/generation_config.json", '{"eos_token_id": 5}') for n in ("one", "two")
        ],
        lambda: monkeypatch.setenv("CHECKPOINT", "two"),
        lambda: output().unlink(),
        lambda: damage(Path("artifacts/m/model.bin")),
        lambda: write("artifacts/m/USAGE.md", "edited"),
        lambda: api.cache(clear=True),
    ]


def command(*words):
    done = CliRunner().invoke(main, ["build", "m", *words, "-v"], env={"EDGEMAKE_VERBOSE": ""})
    assert done.exit_code == 0, done.output
    return done


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_each_rebuild_after_a_random_edit_equals_a_build_from_an_empty_store(
    project, monkeypatch, tmp_path, seed
):
    rng = random.Random(seed)
    kinds = edits(rng, monkeypatch)
    command()
    for number, edit in enumerate([*rng.sample(kinds, len(kinds)), *rng.choices(kinds, k=2)]):
        assert LastBuild("m", (), None).recall(), "so that the edit has an answer to spoil"
        edit()
        said = json.loads(command("--json").stdout)
        fresh = api.build(
            "m", out=tmp_path / f"out{number}", store=api.Store(tmp_path / str(number))
        )
        assert contents("artifacts/m") == contents(fresh.out), kinds.index(edit)
        assert (said["manifest"], said["metrics"]) == (fresh.manifest, fresh.metrics)


def test_a_repeat_prints_what_a_real_build_would_without_hydra_or_pydantic(project, tmp_path):
    script = (
        "import sys; from edgemake.cli.main import main\n"
        "try: main(['build', 'm', 'metadata.bos_id=1'])\n"
        "finally: print(sorted({'hydra', 'pydantic', 'numpy'} & set(sys.modules)))"
    )

    def run():
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        *printed, imported = done.stdout.splitlines()
        return printed, done.stderr, imported

    run()
    repeated = run()
    shutil.rmtree(tmp_path / "store/v1/unchanged")
    real = run()
    assert repeated[:2] == real[:2] and "every stage was cached" in real[0]
    assert (repeated[2], real[2]) == ("[]", "['hydra', 'numpy', 'pydantic']")


def test_a_build_that_reads_more_than_is_watched_is_never_repeated(project, tmp_path):
    words = (f"store.shared={tmp_path / 'team'}",)
    command(*words)
    assert LastBuild("m", words, None).recall() is None
