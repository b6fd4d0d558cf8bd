"""Where recipes and groups are: in the user's project first, then in the package."""

from pathlib import Path

from edgemake.observed import observe

SUFFIXES = (".yaml", ".yml")
_ROOT_MARKS = ("recipes", "edgemake.lock", "dvc.yaml", ".dvc", ".git")


def find_root(start: Path | None = None) -> Path:
    """The nearest folder from `start` upwards that has a project's mark; else `start` itself."""
    start = (start or Path.cwd()).resolve()
    folders = (start, *start.parents)
    root = next((f for f in folders if any((f / mark).exists() for mark in _ROOT_MARKS)), start)
    observe("root", start, root)
    return root


def bundled_folder() -> Path:
    """The folder with the conf/ and recipes/ that ship: in the wheel, or in a source checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1]


def list_yaml(*folders: Path) -> dict[str, Path]:
    """The YAML files of `folders` by name. The first folder with a name has it."""
    found: dict[str, Path] = {}
    for folder in folders:
        paths = (path for suffix in SUFFIXES for path in sorted(folder.glob(f"*{suffix}")))
        files = [path for path in paths if not path.name.startswith(".") and path.is_file()]
        observe("folder", folder, files)
        found = {path.stem: path for path in reversed(files)} | found
    return dict(sorted(found.items()))


def list_recipes(root: Path | None = None) -> dict[str, Path]:
    """Every recipe that can be built by name, with its file."""
    return list_yaml((root or find_root()) / "recipes", bundled_folder() / "recipes")


def list_groups(root: Path) -> dict[str, tuple[str, ...]]:
    """Every folder of conf/ that has options, the project's and the bundled ones together."""
    confs = (root / "conf", bundled_folder() / "conf")
    names = {path.relative_to(conf).as_posix() for conf in confs for path in conf.glob("**/")}
    groups = {name: tuple(list_yaml(*(conf / name for conf in confs))) for name in sorted(names)}
    return {name: options for name, options in groups.items() if options and name != "."}


def shown(path: Path) -> str:
    """`path` as a message gives it: from the current folder, if it is under it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
