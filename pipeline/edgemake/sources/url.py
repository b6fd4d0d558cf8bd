"""A file at a URL, kept under its SHA-256. A broken download resumes where it stopped."""

import sys
import time
from pathlib import Path

from edgemake.engine.digests import digest_file
from edgemake.errors import EdgemakeError, Problem
from edgemake.sources.address import Address

WAITS = (0.5, 1.0, 2.0, 4.0)  # seconds before each retry; progress starts the count again
_TIMEOUT = 30
_CHUNK = 1 << 16


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _attempt(address: Address, partial: Path) -> str | None:
    """Add what the server gives to `partial`. Return why it stopped short, if it did."""
    import requests

    have = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        with requests.get(address.place, headers=headers, stream=True, timeout=_TIMEOUT) as reply:
            status = reply.status_code
            if status == 416 and have:
                return None
            if status in (401, 403):
                address.fail(
                    f"the server refused access to {address.shown} (HTTP {status})",
                    "put the host's credentials in ~/.netrc, or renew the link",
                )
            if status in (408, 429) or status >= 500:
                return f"HTTP {status}"
            if status not in (200, 206):
                address.fail(f"{address.shown} does not exist (HTTP {status})", "check the URL")
            with partial.open("ab" if status == 206 else "wb") as file:
                for chunk in reply.iter_content(_CHUNK):
                    file.write(chunk)
    except requests.RequestException as error:
        return type(error).__name__  # its text would repeat the URL's query
    return None


def _download(address: Address, partial: Path) -> None:
    failures, most = 0, _size(partial)
    while reason := _attempt(address, partial):
        if _size(partial) > most:
            failures, most = 0, _size(partial)
        if failures == len(WAITS):
            kept = f" The {most} bytes so far are kept." if most else ""
            raise EdgemakeError(
                Problem(
                    f"{address.shown} is unreachable",
                    "check the network and any proxy, and retry",
                    f"{failures + 1} attempts failed, the last with {reason}.{kept}",
                    address.key,
                )
            )
        time.sleep(WAITS[failures])
        failures += 1


def fetch(address: Address, downloads: Path) -> dict[str, Path]:
    path = downloads / f"url-{address.sha256}" / str(address.sha256)
    if not path.is_file():
        from filelock import FileLock

        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.is_file():
                _fetch_checked(address, path)
    return {address.inside: path}


def _fetch_checked(address: Address, path: Path) -> None:
    partial = path.with_suffix(".partial")
    print(f"downloading {address.shown}", file=sys.stderr)
    inherited = partial.exists()
    _download(address, partial)
    found = digest_file(partial)
    if found != address.sha256:
        partial.unlink()
        if inherited:  # an earlier run's bytes may be the wrong ones
            return _fetch_checked(address, path)
        address.fail(
            f"{address.shown} has SHA-256 {found}, not {address.sha256}",
            "check that the URL gives the file itself; if it changed on purpose, update the digest",
        )
    partial.chmod(0o444)
    partial.replace(path)
    return None
