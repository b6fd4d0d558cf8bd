"""The store that machines share: a folder or S3, holding records by key and files by digest.

It only saves work. What comes from it is checked, and a build goes on without it.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from edgemake.engine import disk
from edgemake.engine.digests import digest_text
from edgemake.engine.record import FORMAT, DamagedError, Record, parse_record
from edgemake.engine.step import File, Output
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, install_extra

Suits = Callable[[Mapping[str, Any]], bool]  # whether a record's result is of use

_KEY = "store.shared"


class UnavailableError(Exception):
    """The shared store cannot do what was asked. The user has been warned."""


class Shared:
    def __init__(self, store: Store, warn: Callable[[Problem], None]) -> None:
        assert store.shared
        self.url = store.shared.removeprefix("file://").rstrip("/") or "/"
        self._on_s3 = self.url.startswith("s3://")
        if "://" in self.url and (not self._on_s3 or "@" in self.url.split("/")[2]):
            fix = "give a folder or s3://BUCKET/PREFIX, with any credentials in AWS_* variables"
            raise InputError(Problem(f"{_KEY} is neither a folder nor an S3 URL", fix, key=_KEY))
        if not self._on_s3:
            self.url = str(Path(self.url).absolute())
        self._store, self._warn = store, warn
        self._failed: set[str] = set()  # "read", "write"
        self._failing = threading.Lock()
        self._present: set[str] = set()
        self._damaged: set[str] = set()
        self._offers: queue.SimpleQueue[Output | None] = queue.SimpleQueue()
        self._uploader: threading.Thread | None = None

    @cached_property
    def _files(self) -> Any:
        import fsspec

        if not self._on_s3:
            if not Path(self.url).parent.is_dir():  # most likely a share that is not mounted
                raise ConnectionError(f"there is no folder {Path(self.url).parent}")
            return fsspec.filesystem("file", auto_mkdir=True)
        # Without credentials boto would ask EC2's metadata address, on any machine.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        files = fsspec.filesystem(
            "s3",
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={"connect_timeout": 3, "retries": {"total_max_attempts": 1}},
        )
        files.retries = 3
        return files

    def _path(self, kind: str, name: str) -> str:
        return f"{self.url}/v{FORMAT}/{kind}/{name}"

    @contextlib.contextmanager
    def _using(self, access: str) -> Iterator[Any]:
        """The file system. After one failure it is not tried again, so a build waits only once."""
        if self._failed & {"read", access}:
            raise UnavailableError
        try:
            yield self._files
        except DamagedError:
            raise
        except Exception as error:
            if access == "read" and disk.means_no_room(str(error)):
                raise  # the local disk
            self._give_up(access, error)
            raise UnavailableError from error

    def _give_up(self, access: str, error: Exception) -> None:
        with self._failing:
            if self._failed & {"read", access}:
                return
            self._failed.add(access)
        verb = "reach" if access == "read" else "write to"
        fix = f"check {_KEY}, the network and your credentials"
        if isinstance(error, ImportError):
            fix = install_extra("s3")
        message = f"cannot {verb} the shared store {self.url}; going on without it"
        self._warn(Problem(message, fix, str(error) or repr(error), severity="warning"))

    def record(self, key: str) -> Record | None:
        with self._using("read") as files:
            try:
                return parse_record(files.cat_file(self._path("records", f"{key}.json")), key)
            except FileNotFoundError:
                return None

    def download(self, record: Record, *, cached: bool = True, keep: bool = True) -> Output:
        """Bring a record's files into the local store. The caller holds the key's lock."""
        with self._store.writing("a download"), self._store.scratch() as draft:
            size = sum(file["bytes"] for file in record.files.values())
            self._store.require_room(size, f"the output of {record.stage}")
            for name, file in record.files.items():
                path = draft / "files" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                with self._using("read") as files, contextlib.suppress(FileNotFoundError):
                    files.get_file(self._path("files", file["sha256"]), str(path))
            found = self._store.seal(draft)
            if wrong := [name for name, file in record.files.items() if found.get(name) != file]:
                self.distrust(record.files[name]["sha256"] for name in wrong)
                raise DamagedError(f"{wrong[0]} is changed or missing")
            return self._store.commit(draft, record, cached=cached, keep=keep)

    def distrust(self, digests: Iterable[str]) -> None:
        """Have the next upload of these files replace the shared store's copies."""
        self._damaged.update(suspects := set(digests))
        self._present -= suspects

    def pull(self, key: str, title: str, suits: Suits = lambda result: True) -> Output | None:
        try:
            if (record := self.record(key)) and suits(record.result):
                output = self.download(record)
                disk.write_note(self._mark(key), "yes")
                return output
        except DamagedError as damage:
            message = f"the shared store's output of {title} is damaged ({damage}); rebuilding"
            self._warn(Problem(message, severity="warning"))
        except UnavailableError:
            pass
        return None

    def serve(self, key: str, suits: Suits) -> Output | None:
        """What a teammate gave to `add`, if its result `suits`. It stays in the local store."""
        with contextlib.suppress(DamagedError):
            if (output := self._store.find(key)) and suits(output.result):
                return output
        if (lock := self._store.try_lock(key)) is None:
            return None
        try:
            return self.pull(key, "a whole build", suits)
        finally:
            lock.release()

    def add(self, record: Record, files: Iterable[File]) -> bool:
        """Upload what is no entry of the local store. False if that failed."""
        with contextlib.suppress(UnavailableError), self._store.scratch() as folder:
            (folder / "record.json").write_text(record.dump(), encoding="utf-8")
            self._send(record.key, folder / "record.json", files)
            return True
        return False

    def _send(self, key: str, record: Path, files: Iterable[File]) -> None:
        self.upload(files)
        with self._using("write") as remote:  # last: it promises the files
            self._put(remote, record, self._path("records", f"{key}.json"))

    def upload(self, files: Iterable[File]) -> None:
        """Add the files that it lacks, or that were found damaged."""
        for file in files:
            if file.digest in self._present:
                continue
            path = self._path("files", file.digest)
            with self._using("write") as remote:
                if file.digest in self._damaged or not self._has(remote, path, file.size):
                    self._put(remote, file.path, path)
            self._present.add(file.digest)

    def _has(self, remote: Any, path: str, size: int) -> bool:
        try:
            return bool(remote.size(path) == size)
        except FileNotFoundError:
            return False

    def _put(self, remote: Any, source: Path, path: str) -> None:
        if self._on_s3:  # an object appears whole, or not at all
            remote.put_file(str(source), path)
        else:
            with disk.replacing(Path(path)) as temporary:
                remote.put_file(str(source), str(temporary))

    def _mark(self, key: str) -> Path:
        """Says that the shared store has an entry, so a build with nothing to do need not ask."""
        return self._store.entry(key) / f"shared-{digest_text(self.url)[:16]}"

    def offer(self, output: Output) -> None:
        """Upload an entry of the local store in the background, unless that was done before."""
        if self._mark(output.key).exists():
            return
        self._offers.put(output)
        if self._uploader is None:
            self._uploader = threading.Thread(target=self._upload_offers, daemon=True)
            self._uploader.start()

    def _upload_offers(self) -> None:
        while output := self._offers.get():
            record = self._store.entry(output.key) / "record.json"
            if record.exists():
                with contextlib.suppress(UnavailableError):
                    self._send(output.key, record, output.files.values())
                    disk.write_note(self._mark(output.key), "yes")

    def flush(self, *, wait: bool) -> None:
        """End the background uploads. One that is cut short is made again by the next build."""
        if self._uploader:
            self._offers.put(None)
            if wait:
                self._uploader.join()
            self._uploader = None
