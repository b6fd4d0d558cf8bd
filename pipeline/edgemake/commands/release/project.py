"""A project: a folder under git and DVC with a toolchain lock. `init` makes one of any folder."""

from dataclasses import dataclass
from pathlib import Path

from edgemake.commands.release import git, links, toolchain
from edgemake.errors import Problem, refuse
from edgemake.recipe.project import bundled_folder, find_root
from edgemake.sources import dvc_client
from edgemake.sources.pins import LOCK_NAME
from edgemake.sources.records import write_text

REMOTE_NAME = "storage"
_FILES = {
    ".gitignore": "/.venv/\n__pycache__/\n",
    "artifacts/.gitignore": "# DVC keeps the artifacts, and git their metrics.\n/*/\n",
    "conf/config.yaml": "# Keys written here apply to every recipe of this project.\n",
    "dvc.yaml": "# `edgemake track NAME` adds a recipe's stage. Your own stages are kept.\n"
    "stages: {}\n",
}


@dataclass(frozen=True)
class Initialized:
    """The result of `init`.

    `created` and `kept` are paths from `root`. The files in `kept` existed already, and were not
    changed.
    """

    root: Path
    created: tuple[str, ...]
    kept: tuple[str, ...]
    problems: tuple[Problem, ...]


def project_root(root: str | Path | None) -> Path:
    """`root`, or the project around the current folder. Raises if it was never set up."""
    found = Path(root).resolve() if root else find_root()
    missing = [name for name in (".dvc", LOCK_NAME) if not (found / name).exists()]
    if not git.ask(found, "rev-parse", "--show-toplevel"):
        missing.insert(0, "git repository")
    if missing:
        message = f"{found} is not an edgemake project: it has no {' and no '.join(missing)}"
        raise refuse(message, "run `edgemake init` there")
    return found


def _under_git(root: Path) -> bool:
    """A folder that the repository around it ignores needs one of its own."""
    inside = git.ask(root, "rev-parse", "--show-prefix")
    return inside is not None and not (inside and git.is_ignored(root))


def _init_dvc(root: Path) -> None:
    with dvc_client.explained("DVC could not be set up", "fix DVC's error, and run init again"):
        from dvc.repo import Repo

        Repo.init(str(root), subdir=not (root / ".git").exists()).close()


def _configure(root: Path, remote: str | None) -> list[Problem]:
    notes = []
    if remote and "://" not in remote:
        remote = str(Path(remote).expanduser().absolute())
    with dvc_client.opened(root, "DVC's settings could not be used", "correct them") as repo:
        settings = repo.config
        default = settings["core"].get("remote")
        if remote and (default or REMOTE_NAME in settings["remote"]):
            name = default or REMOTE_NAME
            if settings["remote"].get(name, {}).get("url") != remote:
                message = f"--remote was not applied: the project has the remote {name} already"
                notes.append(
                    Problem(message, f"dvc remote modify {name} url URL", severity="warning")
                )
        elif remote:
            with settings.edit() as config:
                config["core"]["remote"] = REMOTE_NAME
                config["remote"][REMOTE_NAME] = {"url": remote, "verify": True}
    return notes


def init(
    folder: str | Path = ".", *, remote: str | None = None, repair: bool = False
) -> Initialized:
    """Add what a project needs to `folder`, and overwrite nothing.

    `remote` is the folder or URL of the DVC remote. `repair` turns links to DVC's cache into
    copies, and sets DVC to make no more links.
    """
    root = Path(folder).resolve()
    groups = sorted((bundled_folder() / "conf").glob("*/*.yaml"))
    files = _FILES | {LOCK_NAME: toolchain.lock_text(toolchain.installed(), root)}
    if not any(root.glob("recipes/*.y*ml")):
        files["recipes/.gitkeep"] = ""
    for group in groups:
        files[f"conf/{group.parent.name}/{group.name}"] = group.read_text(encoding="utf-8")
    for parent in sorted({parent for name in files for parent in (root / name).parents}):
        if parent.is_file():
            raise refuse(f"{parent} is a file, where a folder must be", "rename it")

    root.mkdir(parents=True, exist_ok=True)
    there = {name: (root / name).exists() or (root / name).is_symlink() for name in files}
    there = {".git": _under_git(root), ".dvc": (root / ".dvc").exists(), **there}
    if not there[".git"]:
        git.run(root, "init", "--quiet")
    if not there[".dvc"]:
        _init_dvc(root)
    for name, text in files.items():
        if not there[name]:
            write_text(root / name, text)
    notes = [*_configure(root, remote), *(links.repair(root) if repair else links.warnings(root))]
    created = tuple(name for name in there if not there[name])
    return Initialized(root, created, tuple(name for name in there if there[name]), tuple(notes))
