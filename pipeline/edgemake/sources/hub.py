"""Hugging Face repositories. Files stay in the hub's own cache; a full cache needs no client."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from edgemake.errors import EdgemakeError, Problem
from edgemake.formats.discover import CONFIGS, Files
from edgemake.sources.address import Address
from edgemake.sources.choice import from_tree
from edgemake.sources.records import read_record, write_record

_TIMEOUT = 30


def cache_folder() -> Path:
    """Where huggingface_hub keeps its files, by its own rules."""
    env = os.environ
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser()


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


@contextmanager
def _explained(address: Address, revision: str) -> Iterator[None]:
    """Say which kind of failure it was. The client's own text may hold a signed URL."""
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        address.fail(
            f"{address.shown} is gated, and this machine has no token with access to it",
            f"accept its terms on its page at the hub, then {login}",
        )
    except errors.RepositoryNotFoundError:
        address.fail(
            f"{address.shown} does not exist, or is private",
            f"check the name; for a private repository, {login}",
        )
    except errors.RevisionNotFoundError:
        address.fail(
            f"{address.shown} has no revision {revision}",
            "set source.revision to one of its commits, branches or tags",
        )
    except errors.HFValidationError as error:
        address.fail(f"{address.shown} is not a repository's name", "check it", str(error))
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        cause = cause or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            address.fail(
                f"the hub refused access to {address.shown} (HTTP {status})",
                f"check the name; if it is gated or private, get access and {login}",
            )
        if status == 404:
            address.fail(f"the hub does not have {address.shown} at {revision}", "check both")
        if isinstance(cause, OSError) and cause.filename:
            raise  # the disk, not the network
        offline = isinstance(cause, errors.OfflineModeIsEnabled)
        reason = f"HTTP {status}" if status else type(cause).__name__
        raise EdgemakeError(
            Problem(
                f"the hub is unreachable, and {address.shown} is not cached in full",
                "unset HF_HUB_OFFLINE" if offline else "check the network and any proxy, and retry",
                f"The request ended with {reason}.",
                address.key,
            )
        ) from None


def _ask(address: Address, revision: str) -> tuple[str, list[str]]:
    from huggingface_hub import HfApi

    with _explained(address, revision):
        info = HfApi(_endpoint()).model_info(address.place, revision=revision, timeout=_TIMEOUT)
    return str(info.sha), sorted(file.rfilename for file in info.siblings or ())


def resolve(address: Address, name: str) -> str:
    """The commit that a branch or tag has now."""
    return _ask(address, name)[0]


def _listing(address: Address, commit: str, cached: Path, downloads: Path) -> list[str]:
    # A snapshot's folder holds only what somebody downloaded, so it cannot serve as the list.
    ours = downloads / f"{cached.name}-{commit}.json"
    for path in (ours, cached / "trees" / f"{commit}.json"):
        record = read_record(path)
        if record.get("format_version") == 1 and record.get("files"):
            return list(record["files"])
    paths = _ask(address, commit)[1]
    write_record(ours, {"format_version": 1, "files": paths})
    return paths


def fetch(
    address: Address, commit: str, downloads: Path, vet: Callable[[Files], None]
) -> dict[str, Path]:
    """`vet` gets the configs before any other file is downloaded."""
    cached = cache_folder() / f"models--{address.place.replace('/', '--')}"
    paths = from_tree(address, _listing(address, commit, cached, downloads))
    files = {name: cached / "snapshots" / commit / path for name, path in paths.items()}
    for name, path in sorted(paths.items(), key=lambda item: item[0] not in CONFIGS):
        if not files[name].is_file():
            from huggingface_hub import hf_hub_download

            if name not in CONFIGS:
                vet({each: files[each] for each in CONFIGS if each in files})
            print(f"downloading {path} from {address.shown}", file=sys.stderr)
            with _explained(address, commit):
                hf_hub_download(
                    address.place,
                    path,
                    revision=commit,
                    cache_dir=cached.parent,
                    endpoint=_endpoint(),
                )
    return files
