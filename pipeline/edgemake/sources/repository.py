"""A path in another DVC repository, at a commit."""

import subprocess
import sys
from pathlib import Path, PurePosixPath

from edgemake.engine.digests import digest_text
from edgemake.errors import EdgemakeError, Problem
from edgemake.formats.discover import set_name
from edgemake.recipe.schema.source import without_secrets
from edgemake.sources import dvc_client
from edgemake.sources.address import Address
from edgemake.sources.choice import from_tree
from edgemake.sources.records import read_record, write_record

_CHOICE = 4  # rises when a key takes more files of a folder, so that no old download lacks them


def resolve(address: Address, name: str) -> str:
    """The commit that a branch or tag has now."""
    command = ["git", "ls-remote", "--", address.place, name, f"{name}^{{}}"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        message = f"the repository {address.shown} is unreachable, missing or private"
        fix = "check that `git clone` works for it"
        raise EdgemakeError(Problem(message, fix, without_secrets(done.stderr), address.key))
    refs = {ref: commit for commit, ref in map(str.split, done.stdout.splitlines())}
    wanted = (f"refs/tags/{name}^{{}}", f"refs/tags/{name}", f"refs/heads/{name}", name)
    commits = [refs[ref] for ref in wanted if ref in refs]
    if not commits:
        fix = "give a branch, a tag, or all 40 digits of a commit"
        address.fail(f"{address.shown} has no branch or tag {name}", fix)
    return commits[0]


def _download(address: Address, commit: str, folder: Path) -> list[str]:
    from dvc.api import DVCFileSystem

    tree = DVCFileSystem(address.place, rev=commit)
    inside = f"/{address.inside}"
    listed = inside.rpartition("/")[0] or "/" if tree.isfile(inside) else inside
    paths = tree.find(listed, maxdepth=3) if tree.exists(listed) else []
    chosen = from_tree(address, [path.lstrip("/") for path in paths])
    names = [str(PurePosixPath("/", path).relative_to(listed)) for path in chosen.values()]
    for name, path in zip(names, chosen.values(), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        dvc_client.copy_checked(tree, f"/{path}", folder / name, address.key)
    return names


def fetch(address: Address, commit: str, downloads: Path) -> dict[str, Path]:
    wanted = f"{commit}\n{address.role}\n{address.inside}\n{_CHOICE}"
    identity = digest_text(wanted)
    folder = downloads / f"dvc-{identity}" / "files"
    listing = folder.with_suffix(".json")
    names = read_record(listing).get("files")
    if not names or not all((folder / name).is_file() for name in names):
        print(f"downloading {address.inside} from {address.shown}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        message = f"{address.inside} could not be fetched from {address.shown} at {commit}"
        fix = "check the revision, and that `dvc pull` works in a clone of that repository"
        with dvc_client.explained(message, fix, address.key):
            names = _download(address, commit, folder)
        write_record(listing, {"format": 1, "files": names})
    return {set_name(name): folder / name for name in names}
