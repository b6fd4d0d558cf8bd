"""Moving what a project holds still: its toolchain, and the commits of its sources."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgemake.commands.release import toolchain
from edgemake.commands.release.changes import Change, changes
from edgemake.engine.store import Store
from edgemake.errors import InputError, refuse
from edgemake.recipe.compose import compose
from edgemake.recipe.project import find_root
from edgemake.sources import RESOLVERS, pins
from edgemake.sources.address import addresses
from edgemake.sources.records import write_text


@dataclass(frozen=True)
class Locked:
    """The result of `lock` or `move_pins`. `path` is the lock file, or the folder of pins."""

    path: Path
    changes: tuple[Change, ...]


def lock(*, root: str | Path | None = None) -> Locked:
    """Write the installed versions of edgemake and its libraries into edgemake.lock."""
    path = Path(root or find_root()) / pins.LOCK_NAME
    if not path.exists():
        message = f"{path.parent} has no {pins.LOCK_NAME}"
        raise refuse(message, "run `edgemake init` there")
    before: dict[str, str] = {}
    with suppress(InputError):  # this is also how a damaged lock is mended
        before = toolchain.read_lock(path.parent)
    extras = {name: before[name] for name in toolchain.OPTIONAL if name in before}
    after = toolchain.installed()
    after |= {name: version for name, version in extras.items() if name not in after}
    write_text(path, toolchain.lock_text(after, path.parent))
    return Locked(path, changes(before, after))


def move_pins(
    recipe: str | Path,
    overrides: Sequence[str] = (),
    *,
    root: Path | None = None,
    store: Store | None = None,
) -> Locked:
    """Move the pins of a recipe's sources to the commits that their branches and tags have now."""
    composed = compose(recipe, overrides, root=root)
    folder = pins.pin_folder(composed.root, (store or Store()).root)
    moving = {
        address: name
        for address in addresses(composed.recipe.source)
        if (name := pins.moving_name(address))
    }
    if not moving:
        message = f"no source of {composed.name} follows a branch or tag, so nothing is pinned"
        raise refuse(message, "change source.uri or source.revision itself")
    commits = {address: RESOLVERS[address.kind](address, name) for address, name in moving.items()}
    before, after = {}, {}
    for address, commit in commits.items():
        label = f"{address.shown}@{moving[address]}"
        if label not in after:
            with suppress(InputError):
                before[label] = pins.read_pin(pins.pin_path(address, folder))
        after[label] = commit
        pins.write_pin(address, folder, commit)
    return Locked(folder, changes(before, after))
