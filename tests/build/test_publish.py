"""A command replaces only files that it wrote, and leaves its folder all old or all new."""

import os
import resource
import shutil
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from edgemake import api
from edgemake.commands.sweep.compare import compare
from edgemake.commands.sweep.goal import Goal
from edgemake.commands.sweep.output import _MARK, write_results
from edgemake.commands.sweep.results import Swept
from edgemake.evaluate.metrics import KL


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.fixture
def build(tiny_llama):
    flat = [f"source.uri={tiny_llama}", "backend=llama2c"]
    return lambda out, *more, **options: api.build(None, [*flat, *more], out=out, **options)


@pytest.mark.parametrize(
    "name", ["metrics.json", "tokenizer.json", "manifest.json", "model.bin", "model.bin/mine"]
)
@pytest.mark.parametrize("here", [False, True])
def test_a_file_that_no_manifest_lists_is_never_replaced(build, tmp_path, name, here):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"format": 1, "mine": true}')
    before = contents(tmp_path)
    with chdir(tmp_path), pytest.raises(api.InputError, match="is in the way"):
        build(Path() if here else tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_in_the_place_of_a_listed_file_is_kept(build, tmp_path):
    model = build(tmp_path).model
    model.unlink()
    (model / "mine").mkdir(parents=True)
    with pytest.raises(api.InputError, match="model.bin is in the way"):
        build(tmp_path)
    assert (model / "mine").is_dir()


def test_the_current_folder_is_built_into_twice_beside_other_files(build, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with chdir(tmp_path):
        sizes = [build(Path(), f"quant={q}").model.stat().st_size for q in ("none", "q8_0")]
        assert Path("notes.txt").read_text() == "mine"
    assert sizes[1] < sizes[0]


@pytest.mark.parametrize(
    ("out", "said"),
    [
        ("loop", "loop of links"),
        ("loop/in", "loop of links"),
        ("file/in", "is a file"),
        ("x" * 300, "too long"),
        ("/proc/edgemake", "cannot write"),
    ],
)
def test_a_folder_that_cannot_be_written_is_refused_before_any_work(build, tmp_path, out, said):
    if out.startswith("/proc") and not Path("/proc/self").exists():
        pytest.skip("only Linux has /proc")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    with pytest.raises(api.InputError, match=said):
        build(tmp_path / out, store=api.Store(tmp_path / "store"))
    assert not list(tmp_path.glob("store/*/entries/*"))


def test_a_checkpoint_may_have_the_name_of_a_stages_own_file(build, tiny_llama, tmp_path):
    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    (copy / "model.safetensors").rename(copy / "quantized.safetensors")
    renamed = api.build(None, [f"source.uri={copy}", "backend=llama2c"], out=tmp_path / "renamed")
    assert renamed.model.read_bytes() == build(tmp_path / "out").model.read_bytes()


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("others", [[], ["notes"]])
def test_a_sweep_that_cannot_write_its_report_leaves_the_last_one_whole(tmp_path, others):
    out, swept = tmp_path / "out", Swept("old", (), *compare([], Goal(KL, ())))
    write_results(out, swept, f"{_MARK}old: 1\n")
    for name in others:
        (out / name).mkdir()
    before = contents(out)
    with file_size_limit(2_000_000), pytest.raises(api.EdgemakeError, match="out/report.html"):
        write_results(out, replace(swept, name="new"), f"{_MARK}new: 1\n")
    assert (contents(out), os.listdir(tmp_path)) == (before, ["out"])  # noqa: PTH208
    write_results(out, replace(swept, name="new"))
    assert contents(out).keys() == before.keys() - {"best.yaml"}
    assert b'"new"' in (out / "results.json").read_bytes()
