import json
import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgemake.engine import digests
from edgemake.engine.cache import cache
from edgemake.engine.record import DamagedError, Record, parse_record
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError


def rewrite(path, text):
    """In place, with the size and mtime kept."""
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+") as stream:
        stream.write(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def hashed(monkeypatch):
    paths, digest_file = [], digests.digest_file
    monkeypatch.setattr(digests, "digest_file", lambda p: paths.append(p) or digest_file(p))
    return paths


def test_each_file_is_hashed_once(toys, build, root, tmp_path, hashed):
    (tmp_path / "weights").write_text("w")
    for _ in range(2):
        store = Store(root)
        made = build(toys.light("b", toys.light("a", {"w": store.file(tmp_path / "weights")})))
        store.export(made.files["text"], tmp_path / "published")
        assert store.file(tmp_path / "published").digest == made.files["text"].digest
    assert [path.name for path in hashed] == ["weights", "text", "text"]


def test_entries_are_read_again_after_a_restart(toys, build, hashed, monkeypatch):
    build(toys.light("a"))
    for module in ("digests", "store"):
        monkeypatch.setattr(f"edgemake.engine.{module}.boot_id", lambda: "another boot")
    assert build(toys.light("a")).cached and build(toys.light("a")).cached
    assert len(hashed) == 2


def test_a_file_rewritten_at_once_with_its_size_and_mtime_kept_is_noticed(root, tmp_path):
    path = tmp_path / "weights"
    path.write_text("0")
    for text in "123456789":
        rewrite(path, text)
        assert Store(root).file(path).digest == digests.digest_text(text)


def test_a_digest_is_not_remembered_while_the_clock_cannot_tell(
    root, tmp_path, hashed, monkeypatch
):
    (tmp_path / "weights").write_text("w")
    monkeypatch.setattr(digests.time, "time_ns", lambda: 0)
    assert Store(root).file(tmp_path / "weights") == Store(root).file(tmp_path / "weights")
    assert len(hashed) == 2


def test_an_input_that_changes_under_a_stage_is_never_cached(toys, build, root, tmp_path):
    path = tmp_path / "weights"
    path.write_text("w")
    step = toys.light("a", {"w": Store(root).file(path)}, then="overwrite", argument=str(path))
    with pytest.raises(InputError, match="w changed while a was using it"):
        build(step)
    assert cache(store=Store(root)).entries == 0


DAMAGE = {
    "rewritten": lambda file, record: rewrite(file, "X"),
    "truncated": lambda file, record: (file.chmod(0o644), file.write_text("")),
    "missing": lambda file, record: file.unlink(),
    "no record": lambda file, record: record.unlink(),
    "torn record": lambda file, record: record.write_text(record.read_text()[:40]),
    "wrong result": lambda file, record: record.write_text(
        record.read_text().replace('"parts": 0', '"parts": 7')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_noticed_and_rebuilt(damage, toys, build, explain, capsys):
    first = build(toys.light("a"))
    path = first.files["text"].path
    damage(path, path.parent.parent / "record.json")
    assert "damaged" in explain(toys.light("a"))["a"][1]
    second = build(toys.light("a"))
    assert (second.cached, second.digest, path.read_text()) == (False, first.digest, "a")
    assert capsys.readouterr().err.count("warning: the stored output of a is damaged") == 1


def test_damage_to_the_stores_notes_changes_nothing(toys, build, root):
    first = build(toys.light("a"))
    notes = [p for kind in ("digests", "imports", "history") for p in root.glob(f"v1/{kind}/*")]
    assert len(notes) > 2
    for note in notes:
        note.write_bytes(b"\xff" + note.read_bytes()[1:])
    assert build(toys.light("a")).digest == first.digest and toys.started == ["a"]


RECORD = Record("k", "s", "", 1.0, {"a/b": {"sha256": "0" * 64, "bytes": 1}}, {"x": [1]})


@given(st.integers(0, len(RECORD.dump()) - 1), st.binary(max_size=3), st.integers(0, 3))
def test_a_mangled_record_is_refused_or_means_the_same(at, noise, cut):
    text = RECORD.dump().encode()
    try:
        record = parse_record(text[:at] + noise + text[at + cut :], "k")
    except DamagedError:
        return
    assert (record.files, record.result) == (RECORD.files, RECORD.result)


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", ""])
def test_a_record_cannot_name_a_file_outside_its_entry(name):
    record = Record("k", "s", "", 1.0, {name: RECORD.files["a/b"]}, {})
    with pytest.raises(DamagedError):
        parse_record(record.dump(), "k")


def test_editing_an_exported_file_leaves_the_store_whole(toys, build, root, tmp_path):
    file = build(toys.light("a")).files["text"]
    Store(root).export(file, tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & stat.S_IWUSR
    assert not file.path.stat().st_mode & 0o222
    rewrite(tmp_path / "copy", "X")
    assert build(toys.light("a")).cached and file.path.read_text() == "a"


def test_a_damaged_file_is_never_exported(toys, build, root, tmp_path):
    file = build(toys.light("a")).files["text"]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/copy").write_text("previous")
    rewrite(file.path, "X")
    with pytest.raises(EdgemakeError, match="no longer has the digest"):
        Store(root).export(file, tmp_path / "out/copy")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["previous"]


def test_links_in_an_output_become_copies(toys, build, tmp_path):
    (tmp_path / "mine").write_text("1")
    output = build(toys.light("a", then="link", argument=str(tmp_path / "mine")))
    assert (tmp_path / "mine").stat().st_mode & stat.S_IWUSR
    (tmp_path / "mine").write_text("2")
    assert [output.files[name].path.read_text() for name in ("hard", "soft")] == ["1", "1"]


def test_four_builds_at_once_do_each_stage_once(toys, script):
    body = """
        a, b = toys("a", then="sleep", argument=0.4), toys.light("b", then="sleep", argument=0.4)
        c = toys("c", a, b)
        print(build(c)[c].files["text"].path.read_text())
    """
    builds = [script(body) for _ in range(4)]
    assert [process.communicate()[0] for process in builds] == ["abc\n"] * 4
    assert sorted(toys.started) == ["a", "b", "c"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_leaves_no_process_and_no_trace(how, toys, build, script, until, root):
    gate, child = toys.journal + ".gate", Path(toys.journal + ".child")
    process = script(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        build(toys("b", toys("a"), then="hang_in_native_code", argument={gate!r}))
    """)
    until(lambda: child.exists() and child.read_text())
    process.send_signal(how)
    process.wait()
    start = time.monotonic()
    until(lambda: is_gone(toys.pids["b"]) and is_gone(int(child.read_text())))
    assert time.monotonic() - start < 30  # they would sleep for 60 s
    Path(gate).touch()
    store = Store(root)
    output = build(toys("b", toys("a"), then="hang_in_native_code", argument=gate), store=store)
    assert output.files["text"].path.read_text() == "ab" and toys.started == ["a", "b", "b"]
    assert {path.stem for path in root.glob("v1/sessions/*")} == {store.session.folder.name}


@pytest.mark.parametrize("light", [True, False])
def test_a_full_disk_is_a_clear_error_and_stores_nothing(light, toys, build, script, root):
    process = script(f"""
        import resource
        from edgemake.errors import EdgemakeError
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        try:
            build(toys("a", then="fill", argument=2 * 10**6, light={light}))
        except EdgemakeError as error:
            print(error)
    """)
    said = process.communicate()[0]
    assert "the disk is full: no room for the output of a" in said and "edgemake cache" in said
    assert not list(root.rglob("large"))
    assert build(toys("a", then="fill", argument=2 * 10**6)).files["large"].size == 2 * 10**6


def test_nothing_starts_if_a_later_stage_cannot_fit(toys, build):
    with pytest.raises(EdgemakeError, match=r"(?s)the disk is full.*needs about 9000.0 TB"):
        build(toys("b", toys("a"), disk=9 * 10**15))
    assert not toys.started


def test_the_disk_estimate_counts_equal_tasks_once_and_stored_ones_not_at_all(toys, build, root):
    def chain(last):
        return toys.light(last, toys.light("b", toys.light("a", disk=1), disk=10), disk=100)

    build(toys.light("a"))
    assert Engine(Store(root)).disk_needed([chain("c"), chain("c"), chain("d")]) == 210


def test_large_files_hashed_side_by_side_keep_their_own_digests(root, tmp_path):
    paths = [tmp_path / name for name in "ab"]
    for path in paths:
        path.write_bytes(path.name.encode() * (17 << 20))
    found = Store(root).files(paths)
    assert [file.digest for file in found] == [digests.digest_text(n * (17 << 20)) for n in "ab"]


def test_a_store_that_cannot_be_made_is_a_clear_error(toys, build, root):
    root.write_text("a file")
    with pytest.raises(EdgemakeError, match=r"(?s)cannot write the store.*EDGEMAKE_CACHE"):
        build(toys("a"))


def fill_store(toys, script, root):
    """Three entries of 1 MB, last used 10, 20 and 30 days ago by a process that has ended."""
    script("build(*(toys.light(n, then='fill', argument=10**6) for n in 'abc'))").communicate()
    for record in root.glob("v1/entries/*/record.json"):
        days = {"a": 10, "b": 20, "c": 30}[json.loads(record.read_text())["stage"]]
        os.utime(record.parent, (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize(
    "options, left",
    [
        ({}, "abc"),
        ({"trim_to": "2.5 MB"}, "ab"),
        ({"older_than": "15d"}, "a"),
        ({"clear": True}, ""),
    ],
)
def test_trimming_removes_the_least_recently_used(options, left, toys, script, root):
    fill_store(toys, script, root)
    predicted = cache(store=Store(root), dry_run=True, **options)
    assert cache(store=Store(root)).entries == 3
    assert cache(store=Store(root), **options).stages == predicted.stages
    assert sorted(usage.stage for usage in cache(store=Store(root)).stages) == list(left)


def test_trimming_spares_what_a_running_build_uses(toys, script, until, root, edgemake):
    fill_store(toys, script, root)
    gate = toys.journal + ".gate"
    process = script(f"""
        c = toys.light("c", then="fill", argument=10**6)
        e = toys.light("e", c, toys.light("d", c, then="wait_for_file", argument={gate!r}))
        print(build(e)[e].result)
    """)
    until(lambda: "d" in toys.started)
    done = edgemake("cache", "--clear", "--json", env={"EDGEMAKE_CACHE": root})
    report = json.loads(done.stdout)
    assert (report["removed_entries"], report["in_use"], report["entries"]) == (2, 1, 1)
    Path(gate).touch()
    assert process.communicate()[0] == "{'parts': 3}\n"


def test_a_trim_that_removes_nothing_says_so(toys, script, root, edgemake):
    fill_store(toys, script, root)
    env = {"EDGEMAKE_CACHE": root}
    assert edgemake("cache", "--trim-to", "1GB", env=env).stdout.startswith("nothing to remove")
    assert "to remove" not in edgemake("cache", env=env).stdout


def test_trimming_takes_old_downloads_and_nothing_foreign(root):
    store = Store(root)
    names = [f"url-{digit * 64}" for digit in "012"] + ["holiday photos"]
    for name in names:
        (store.downloads / name).mkdir(parents=True)
        (store.downloads / name / "file").write_text("x")
        if name != names[1]:  # that one is being written
            os.utime(store.downloads / name / "file", (0, 0))
    store.file(store.downloads / names[2] / "file")
    cache(clear=True, store=Store(root))
    assert {path.name for path in store.downloads.iterdir()} == set(names[1:])


@pytest.mark.parametrize("option", ["trim_to", "older_than"])
@pytest.mark.parametrize("value", ["10", "-1GB", "many", "", "1e9", -1, float("nan")])
def test_a_limit_without_a_known_unit_is_refused(option, value, root):
    with pytest.raises(InputError, match="give a number and a unit"):
        cache(store=Store(root), **{option: value})
