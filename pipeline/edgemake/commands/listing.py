"""What can be built here: recipes, groups, families and backends."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgemake.families import ENCODERS, FAMILIES, MEDIA
from edgemake.plugins.registry import defined
from edgemake.recipe.keys import BACKENDS
from edgemake.recipe.project import find_root, list_groups, list_recipes


@dataclass(frozen=True)
class Listing:
    """The result of `list_choices`.

    `recipes` maps each recipe to its file, and `groups` maps each group to its options. A family is
    named by the `model_type` in its config.
    """

    recipes: Mapping[str, Path]
    groups: Mapping[str, tuple[str, ...]]
    families: tuple[str, ...]
    backends: tuple[str, ...]


def list_choices(*, root: Path | None = None) -> Listing:
    """List the project's and the bundled recipes and groups, and the families and backends."""
    root = root or find_root()
    return Listing(
        list_recipes(root),
        list_groups(root),
        tuple(sorted([*FAMILIES, *ENCODERS, *MEDIA])),
        tuple(sorted(BACKENDS | defined("backend"))),
    )
