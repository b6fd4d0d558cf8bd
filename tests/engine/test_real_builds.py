"""What goes wrong around a real `edgemake build`, and what the next one makes of it."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from edgemake.build import stages
from edgemake.engine.store import Store

RECIPES = {
    "llama2c": ["backend=llama2c", "quant=q8_0"],
    "xnnpack": ["backend=xnnpack", "quant=8da4w"],
}
# The real command. Once one of the given stages has written its files, it names it and dies.
DYING = """
import os, sys
from edgemake.cli.main import main
from edgemake.engine.store import Store
victims, commit, export = sys.argv.pop(1).split(), Store.commit, Store.export
def die(stage):
    print(stage, end="", flush=True)
    os.kill(os.getpid(), 9)
def dying_commit(self, draft, record, **options):
    if record.stage in victims:
        die(record.stage)
    return commit(self, draft, record, **options)
def dying_export(self, file, destination):
    destination.write_bytes(file.path.read_bytes()[:100])
    die("publish")
Store.commit, Store.export = dying_commit, dying_export
main()
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ran(built):
    return [report.stage for report in built.stages if report.status == "ran"]


@dataclass(frozen=True)
class Site:
    """A checkpoint, a store and an output folder."""

    folder: Path
    recipe: list[str]

    def __getattr__(self, name):
        if name not in ("model", "store", "out"):
            raise AttributeError(name)
        return self.folder / name

    def build(self, *overrides):
        words = [f"source.uri={self.model}", *self.recipe, *overrides]
        return stages.build(None, words, out=self.out, store=Store(self.store))

    def start(self, *words, program=("-m", "edgemake"), prefix=(), **options):
        arguments = ["build", f"source.uri={self.model}", *self.recipe, "--out", self.out, *words]
        return subprocess.Popen(
            [*prefix, sys.executable, *program, *arguments],
            env=os.environ | {"EDGEMAKE_CACHE": str(self.store)},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def change_weights(self):
        """In place, with the file's size and times as they were."""
        path = self.model / "model.safetensors"
        before = path.stat()
        with path.open("r+b") as file:
            file.seek(-256, os.SEEK_END)
            tail = file.read()
            file.seek(-256, os.SEEK_END)
            file.write(tail[128:] + tail[:128])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@dataclass(frozen=True)
class Clean:
    """Builds that nothing disturbed: of the first weights, and of the changed ones."""

    site: Site
    stages: list[str]
    first: dict[str, bytes]
    changed: dict[str, bytes]


@pytest.fixture(scope="module", params=["llama2c", pytest.param("xnnpack", marks=pytest.mark.slow)])
def clean(request, tmp_path_factory, tiny_llama):
    site, other = (Site(tmp_path_factory.mktemp("site"), RECIPES[request.param]) for _ in "ab")
    for each in (site, other):
        shutil.copytree(tiny_llama, each.model)
    built = site.build()
    shutil.copytree(site.store / "v1/entries", other.store / "v1/entries")
    other.change_weights()
    other.build()
    found = Clean(site, ran(built), contents(site.out), contents(other.out))
    assert found.first[built.model.name] != found.changed[built.model.name]
    return found


@pytest.fixture
def site(clean, tmp_path):
    """As the first clean build left it."""
    for name in ("model", "store/v1/entries", "out"):
        shutil.copytree(clean.site.folder / name, tmp_path / name)
    return Site(tmp_path, clean.site.recipe)


def test_after_kill_9_in_each_stage_the_last_artifact_is_whole_and_the_next_right(site, clean):
    shutil.rmtree(site.store)
    site.change_weights()
    assert {"quantize", "tokenizer", "link", "verify"} <= set(clean.stages)
    victims = {*clean.stages, "publish"}
    while victims:  # in whatever order the scheduler reaches them
        process = site.start("launcher.workers=1", program=("-c", DYING, " ".join(victims)))
        stage, said = process.communicate()
        assert process.returncode == -signal.SIGKILL, said
        assert stage in victims
        assert stage == "publish" or f"] {stage}" in said
        victims.remove(stage)
        assert contents(site.out) == clean.first
    assert ran(site.build()) == [] and contents(site.out) == clean.changed
    assert sorted(path.name for path in site.folder.iterdir()) == ["model", "out", "store"]
    assert not list(site.store.glob("v1/sessions/*/*/files"))


def test_after_kill_9_as_a_worker_runs_the_next_build_is_right(site, clean):
    site.change_weights()
    process = site.start()
    next(line for line in process.stderr if "quantize" in line)
    process.kill()
    process.communicate()
    assert contents(site.out) == clean.first
    assert "quantize" in ran(site.build()) and contents(site.out) == clean.changed


@pytest.mark.parametrize("during", ["a stage", "publishing"])
def test_a_full_disk_keeps_the_last_artifact(during, site, clean):
    site.change_weights()
    if during == "publishing":
        site.build()
        shutil.rmtree(site.out)
        shutil.copytree(clean.site.out, site.out)
    process = site.start(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)
    )
    said = process.communicate()[1]
    assert process.returncode == 1 and "error: the disk is full" in said, said
    assert "Traceback" not in said and contents(site.out) == clean.first
    site.build()
    assert contents(site.out) == clean.changed


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [4, 32, 128, 256, 384])
def test_a_store_on_a_small_real_disk(kilobytes, site, clean):
    """It needs Linux's user namespaces, in which it mounts a tmpfs of its own."""
    site.change_weights()
    mount = f'mount -t tmpfs -o size={kilobytes}k none "$EDGEMAKE_CACHE" && exec "$@"'
    process = site.start(prefix=("unshare", "-rm", "sh", "-c", mount, "sh"))
    said = process.communicate()[1]
    if process.returncode == 0 and kilobytes > 128:
        assert contents(site.out) == clean.changed
    else:
        assert process.returncode == 1 and "error: the disk is full" in said, said
        assert "Traceback" not in said and contents(site.out) == clean.first


def test_every_damaged_entry_is_rebuilt(site, clean, capsys):
    assert ran(site.build()) == []
    for entry in (entries := [*site.store.glob("v1/entries/*")]):
        path = next(entry.glob("files/*"), entry / "record.json")
        before, data = path.stat(), bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.chmod(0o644)
        path.write_bytes(data if path.parent.name == "files" else data[:-9])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ran(site.build()) == clean.stages and contents(site.out) == clean.first
    assert capsys.readouterr().err.count("is damaged") == len(entries)


def test_four_builds_at_once_do_each_stage_once(site, clean):
    shutil.rmtree(site.store)
    folders = [site.folder / name for name in ("a", "b", "c", "c")]
    processes = [site.start("--json", "--out", folder) for folder in folders]
    reports = [r for p in processes for r in json.loads(p.communicate()[0])["stages"]]
    assert Counter(r["stage"] for r in reports if r["status"] == "ran") == Counter(clean.stages)
    assert all(contents(folder) == clean.first for folder in folders)


def test_editing_a_published_artifact_cannot_damage_the_store(site, clean):
    shutil.rmtree(site.out)
    site.build()
    for path in site.out.iterdir():
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"mine")
    assert ran(site.build()) == [] and contents(site.out) == clean.first


def test_a_checkpoint_rewritten_in_place_is_noticed(site, clean):
    assert ran(site.build()) == []
    site.change_weights()
    assert "link" in ran(site.build()) and contents(site.out) == clean.changed
