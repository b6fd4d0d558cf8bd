"""A release's files in DVC's cache and remote, where each lies under its MD5.

DVC's own push takes an object that exists to be sound, and a folder's listing as proof of its
files. A tag is a stronger promise, so objects are moved and checked one by one here.
"""

import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgemake.engine.digests import digest_file, digest_stream
from edgemake.engine.disk import format_size
from edgemake.errors import EdgemakeError, Problem, VerificationError, refuse
from edgemake.sources import dvc_client

_REPAIR = "run `edgemake release --push --verify` on a machine that has a good copy"


def _remote(repo: Any) -> Any:
    if not repo.config["core"].get("remote"):
        fix = "add one with `dvc remote add --default storage URL`, and commit .dvc/config"
        raise refuse("the project has no default DVC remote", fix)
    return repo.cloud.get_remote_odb()


@contextmanager
def _opened(root: Path, message: str) -> Iterator[Any]:
    fix = "check the remote (`dvc remote list`) and your credentials, and run the command again"
    with dvc_client.opened(root, message, fix) as repo:
        yield repo


def require_remote(root: Path) -> None:
    with _opened(root, "the DVC remote cannot be used") as repo:
        _remote(repo)


def _size(remote: Any, oid: str) -> int | None:
    path = remote.oid_to_path(oid)
    remote.fs.fs.invalidate_cache()
    try:
        return int(remote.fs.size(path))
    except FileNotFoundError:
        return None


def download(root: Path, files: Mapping[str, Mapping[str, Any]], folder: Path, what: str) -> None:
    """Put `files` into `folder`, from DVC's cache if it has them whole, else from the remote."""
    with _opened(root, f"{what} could not be fetched from the DVC remote") as repo:
        for name, file in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            cached = Path(repo.cache.local.oid_to_path(file["md5"]))
            if cached.is_file():
                shutil.copyfile(cached, path)
                if digest_file(path) == file["sha256"]:
                    continue
            remote = _remote(repo)
            place = remote.oid_to_path(file["md5"])
            if _size(remote, file["md5"]) is None:
                message = f"{name} of {what} is missing from the DVC remote"
                fix = "run `edgemake release --push` on the machine that made the release"
                raise EdgemakeError(Problem(message, fix, where=place))
            print(f"downloading {name} ({format_size(file['bytes'])})", file=sys.stderr)
            remote.fs.get_file(place, str(path))
            if (found := digest_file(path)) != file["sha256"]:
                message = f"{name} of {what} is damaged in the DVC remote"
                detail = f"Its SHA-256 is {found}, and the release says {file['sha256']}."
                raise VerificationError(Problem(message, _REPAIR, detail, where=place))


def _fault(remote: Any, oid: str, size: int, read: bool) -> str | None:
    found = _size(remote, oid)
    if found != size:
        return "missing from" if found is None else "damaged in"
    if read:
        with remote.fs.open(remote.oid_to_path(oid), "rb") as stream:
            if digest_stream(stream, "md5") != oid.removesuffix(".dir"):
                return "damaged in"
    return None


def _upload(repo: Any, remote: Any, oid: str, size: int, what: str) -> None:
    cached, place = Path(repo.cache.local.oid_to_path(oid)), remote.oid_to_path(oid)
    if not cached.is_file() or digest_file(cached, "md5") != oid.removesuffix(".dir"):
        message = f"neither the DVC remote nor the cache here has a good copy of {what}"
        raise VerificationError(Problem(message, _REPAIR, where=str(cached)))
    print(f"uploading {what} ({format_size(size)})", file=sys.stderr)
    remote.fs.makedirs(remote.fs.parent(place), exist_ok=True)
    remote.fs.put_file(str(cached), place, size=size)


def ensure(
    root: Path, objects: Mapping[str, tuple[int, str]], *, read: Collection[str], upload: bool
) -> int:
    """See that the remote has `objects` (id -> size, title). Returns how many were uploaded.

    Those in `read` are checked by their content, and the others by their size.
    """
    uploaded, problems = 0, []
    doing = "pushed to" if upload else "read from"
    with _opened(root, f"the data could not be {doing} the DVC remote") as repo:
        remote = _remote(repo)
        for oid in sorted(objects, key=lambda oid: oid.endswith(".dir")):  # listings last
            size, what = objects[oid]
            fault = _fault(remote, oid, size, oid in read)
            if fault and upload:
                _upload(repo, remote, oid, size, what)
                uploaded += 1
                fault = _fault(remote, oid, size, oid in read)
            if fault:
                message = f"{what} is {fault} the DVC remote"
                problems.append(Problem(message, _REPAIR, where=remote.oid_to_path(oid)))
    if problems:
        raise VerificationError(*problems)
    return uploaded
