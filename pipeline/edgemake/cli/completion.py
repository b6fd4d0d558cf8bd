"""Shell completion of recipe names, GROUP=OPTION and keys."""

import click
from click.shell_completion import CompletionItem

from edgemake.recipe.keys import all_keys
from edgemake.recipe.project import find_root, list_groups, list_recipes


def complete_override(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    groups = list_groups(find_root())
    typed = [ctx.params.get("recipe"), *(ctx.params.get("overrides") or ())]
    last = next((word for word in reversed(typed) if word != "="), None)
    if last in groups:  # bash makes three words of GROUP=OPTION
        return [option for option in groups[last] if option.startswith(start)]
    words = [f"{group}={option}" for group in groups for option in groups[group]]
    words += [f"{'.'.join(key)}=" for key in all_keys() if len(key) > 1]
    return [word for word in dict.fromkeys(words) if word.startswith(start)]


def complete_recipe(ctx: click.Context, param: click.Parameter, start: str) -> list[CompletionItem]:
    """A recipe's name; failing that, a file."""
    names = [CompletionItem(name) for name in list_recipes() if name.startswith(start)]
    return names or [CompletionItem(start, type="file")]
