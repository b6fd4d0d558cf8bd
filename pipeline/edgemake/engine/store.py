"""The store: the outputs of steps, by key. An entry appears whole and never changes."""

import contextlib
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from edgemake.engine import disk, machine
from edgemake.engine.digests import boot_id, identify, note_path, remember
from edgemake.engine.locks import Lock, try_lock
from edgemake.engine.record import FORMAT, DamagedError, Record, parse_record
from edgemake.engine.session import Session
from edgemake.engine.step import File, Output
from edgemake.errors import EdgemakeError, Problem
from edgemake.observed import observe

_CHUNK = 1 << 20


def default_root() -> Path:
    if stated := os.environ.get("EDGEMAKE_CACHE"):
        return Path(stated).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("edgemake")


def _output(record: Record, folder: Path, cached: bool) -> Output:
    files = {
        name: File(folder / "files" / name, file["sha256"], file["bytes"])
        for name, file in record.files.items()
    }
    seconds = 0.0 if cached else record.seconds
    return Output(record.key, record.digest, files, record.result, cached, seconds)


def _each(identify: Callable[[Path], File], paths: Sequence[Path]) -> list[File]:
    if sum(path.stat().st_size > 16 * _CHUNK for path in paths) < 2:
        return [identify(path) for path in paths]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(machine.cores()) as threads:
        return list(threads.map(identify, paths))


class Store:
    """The cache of the stages' outputs. `shared` is a folder or URL that other machines use too.

    The files of an `Output` are safe from trimming for as long as this object lives.
    """

    def __init__(self, root: str | Path | None = None, shared: str | Path | None = None) -> None:
        self.root = Path(root or default_root()).absolute()
        self.shared = str(shared) if shared else None
        self.home = self.root / f"v{FORMAT}"
        self.downloads = self.root / "downloads"
        self._session: Session | None = None
        self._opening = threading.Lock()

    @property
    def session(self) -> Session:
        with self._opening:
            if self._session is None:
                with self.writing("the store"):
                    self._session = Session(self.home)
            return self._session

    @contextlib.contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Turn the operating system's errors into ones that say what to do."""
        try:
            yield
        except OSError as error:
            if disk.means_no_room(str(error)):
                raise disk.no_room(what, self.root, error.strerror) from error
            fix = "set EDGEMAKE_CACHE to a folder that you can write to"
            problem = Problem(f"cannot write {what}", fix, str(error), where=str(self.root))
            raise EdgemakeError(problem) from error

    def file(self, path: Path) -> File:
        """A file with its digest, which is remembered until the file changes."""
        path = Path(path).absolute()
        if path.is_relative_to(self.downloads):
            name = path.relative_to(self.downloads).parts[0]
            with self.writing("the store"):
                self.session.pin(name)
            with contextlib.suppress(OSError):
                if (self.downloads / name).is_dir():
                    os.utime(self.downloads / name)
        observe("file", path, (file := self._identify(path)).digest)
        return file

    def files(self, paths: Sequence[Path]) -> list[File]:
        """`file` for each path. Large ones are hashed side by side."""
        return _each(self.file, paths)

    def export(self, file: File, destination: Path) -> None:
        """Make an independent, writable copy. It appears whole, and only if its digest is right."""
        digest = hashlib.sha256()
        with disk.replacing(destination) as temporary:
            try:
                with file.path.open("rb") as source, temporary.open("wb") as copy:
                    while chunk := source.read(_CHUNK):
                        digest.update(chunk)
                        copy.write(chunk)
            except OSError as error:
                if not disk.means_no_room(str(error)):
                    raise
                message = f"the disk is full: no room for {destination.name}"
                fix = f"free {disk.format_size(file.size)} there, or write to another disk"
                raise EdgemakeError(Problem(message, fix, where=str(destination.parent))) from error
            if digest.hexdigest() != file.digest:
                note_path(self.home / "digests", file.path.stat()).unlink(missing_ok=True)
                message = f"{file.path.name} no longer has the digest that it was stored with"
                fix = "build again: what is damaged will be rebuilt"
                raise EdgemakeError(Problem(message, fix, where=str(file.path)))
        remember(destination, file.digest, self.home / "digests")

    def require_room(self, size: int, doing: str) -> None:
        """Raise a clear error unless `size` more bytes fit on the store's disk."""
        with self.writing("the store"):
            self.root.mkdir(parents=True, exist_ok=True)
        disk.require_room(size, doing, self.root)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the store's disk. It is cleared even after `kill -9`, later."""
        folder = self.session.folder / disk.unique_name()
        with self.writing("a temporary folder"):
            folder.mkdir()
        try:
            yield folder
        finally:
            disk.remove(folder)

    def try_lock(self, key: str) -> Lock | None:
        """The sole right to make an entry, or None while another build has it."""
        with self.writing("a lock"):
            self.session.pin(key)
            return try_lock(self.home / "locks" / key)

    def entry(self, key: str) -> Path:
        return self.home / "entries" / key

    def find(self, key: str) -> Output | None:
        """The entry, if there is one. Raises DamagedError if it is not as it was written."""
        with self.writing("the store"):
            self.session.pin(key)
        folder = self.entry(key)
        if not folder.exists():
            return None
        output = _output(parse_record(disk.read_note(folder / "record.json"), key), folder, True)
        for name, file in output.files.items():
            if not self.is_intact(file):
                raise DamagedError(f"{name} is changed or missing")
        with contextlib.suppress(OSError):
            os.utime(folder)  # trimming goes by last use
        observe("entry", key, output.digest)
        return output

    def is_intact(self, file: File) -> bool:
        try:
            return self._identify(file.path).digest == file.digest
        except OSError:
            return False

    def _identify(self, path: Path) -> File:
        # Entries are not synced to disk. Instead they are read again after a restart.
        epoch = boot_id() if path.is_relative_to(self.home) else ""
        return identify(path, self.home / "digests", epoch)

    def seal(self, draft: Path) -> dict[str, dict[str, Any]]:
        """Make the files under `draft`/files read-only, and list them for a record."""
        top = draft / "files"
        paths = sorted((path for path in top.rglob("*") if not path.is_dir()), key=Path.as_posix)
        for path in paths:
            if path.is_symlink() or path.stat().st_nlink > 1:  # it could change from outside
                with disk.replacing(path) as copy:
                    shutil.copyfile(path, copy)
            path.chmod(0o444)
        return {
            file.path.relative_to(top).as_posix(): {"sha256": file.digest, "bytes": file.size}
            for file in _each(self._identify, paths)
        }

    def commit(self, draft: Path, record: Record, *, cached: bool, keep: bool = True) -> Output:
        """Move a sealed draft in, under its key's lock. Unless `keep`, no other build sees it."""
        (draft / "record.json").write_text(record.dump(), encoding="utf-8")
        folder = self.entry(record.key)
        if not keep:
            folder = self.session.folder / disk.unique_name()
        with self.scratch() as trash:
            if os.path.lexists(folder):
                folder.rename(trash / "damaged")
            draft.rename(folder)
        observe("entry", record.key, record.digest)
        return _output(record, folder, cached)
