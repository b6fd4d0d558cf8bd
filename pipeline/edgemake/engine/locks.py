"""Locks between processes. The kernel frees them when their holder dies, so none goes stale."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

try:
    import fcntl
except ImportError:
    raise SystemExit("error: edgemake needs Linux or macOS; on Windows, run it in WSL") from None


@dataclass(frozen=True)
class Lock:
    path: Path
    descriptor: int

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
        os.close(self.descriptor)


def try_lock(path: Path) -> Lock | None:
    """The lock, or None if another has it. Its file exists only while it is held."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file between the open and the lock.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return Lock(path, descriptor)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        os.close(descriptor)


@contextlib.contextmanager
def hold(path: Path, *, shared: bool) -> Iterator[None]:
    """Wait for a readers-writer lock on a file or a folder, and hold it."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
