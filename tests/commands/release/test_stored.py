"""A project that edgemake 0.1.0 wrote: two pushed releases of `toy`, and DVC's hard links."""

import hashlib
import os
import tarfile
from pathlib import Path

import pytest

from edgemake import __version__, api
from edgemake.commands.release import registry
from edgemake.formats.manifest import read_manifest
from projects import commit, dvc, isolated_tools, linked_files, run  # noqa: F401

ARCHIVE = Path(__file__).parents[2] / "fixtures" / "project-0.1.0.tar.xz"


@pytest.fixture
def project(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path / "project"


def test_its_releases_are_listed_fetched_and_compared_from_a_clone(project, tmp_path):
    run(tmp_path, "git", "clone", "--quiet", project, "clone")
    clone = tmp_path / "clone"
    assert [each.version for each in api.list_releases(repo=clone)] == ["1.0.0", "1.1.0"]
    for version in ("1.0.0", "latest"):
        got = api.get(f"toy@{version}", repo=clone, out=tmp_path / "out")
        assert "model.bin: OK" in run(got.out, "sha256sum", "--check", "SHA256SUMS")
    assert got.model.read_bytes() == (project / "artifacts/toy/model.bin").read_bytes()
    assert read_manifest(got.out)["toolchain"]["edgemake"] == "0.1.0"
    assert api.inspect(got.out).exit_status == 0
    assert "quant.scheme: none -> q8_0" in map(
        str, api.diff("toy@1.0.0", got.out, repo=clone).recipe
    )
    assert api.verify_releases(root=clone).releases == ("toy@1.0.0", "toy@1.1.0")


def test_its_release_is_reproduced_while_the_bytes_allow(project, monkeypatch):
    digest = hashlib.sha256((project / "artifacts/toy/model.bin").read_bytes()).hexdigest()
    assert api.reproduce("toy@1.1.0", repo=project).files == {"model.bin": digest}
    record = registry.read_record(project, registry.find(project, "toy@1.1.0"))
    record["manifest"]["outputs"]["model.bin"]["sha256"] = "0" * 64
    monkeypatch.setattr(registry, "read_record", lambda *_: record)
    with pytest.raises(api.InputError, match=r"pip install '?git\+file:.*@68a3f61"):
        api.reproduce("toy@1.1.0", repo=project)


def test_it_is_released_again_and_told_what_to_repair(project):
    tracked = api.track("toy", root=project)
    api.build_tracked("toy", root=project)
    run(project, "git", "commit", "--quiet", "--all", "--allow-empty", "-m", "Upgrade")
    released = api.release("toy", "1.2.0", root=project)
    for said in (str(tracked.problems), str(released.problems)):
        assert "edgemake init --repair" in said and "edgemake lock" in said
    (change,) = [c for c in api.diff("toy@1.1.0", "toy@1.2.0", repo=project).toolchain if c.before]
    assert (change.before, change.after) == ("0.1.0", __version__)


def test_one_command_parts_every_file_from_dvcs_cache(project, tmp_path, edgemake):
    weights = project / "checkpoint/model.safetensors"
    os.link(weights, tmp_path / "as the hub's cache was")
    assert weights in linked_files(project)
    edgemake("init", "--repair", cwd=project)
    assert linked_files(project) == [] and dvc(project, "status") == {}
    assert "--repair" not in str(api.track("toy", root=project).problems)
    with weights.open("r+b") as file:
        file.write(b"new weights")
    assert api.push_releases(verify=True, root=project).uploaded == 0
    (tmp_path / "remote").rename(tmp_path / "gone")
    assert api.reproduce("toy@1.0.0", repo=project).files


def test_an_object_that_was_written_through_a_link_is_dropped_and_the_users_file_kept(project):
    weights = project / "checkpoint/model.safetensors"
    weights.chmod(0o644)
    weights.write_bytes(b"new weights")
    assert "changed through a link" in str(api.init(project, repair=True).problems)
    assert weights.read_bytes() == b"new weights"
    assert api.reproduce("toy@1.0.0", repo=project).files
