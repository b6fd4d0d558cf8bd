"""`edgemake import`, as a function."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.commands.importer.arguments import read_arguments
from edgemake.commands.importer.draft import Draft
from edgemake.commands.importer.model import translate_export, translate_metadata, translate_source
from edgemake.commands.importer.options import OPTIONS
from edgemake.commands.importer.target import translate_target
from edgemake.engine.disk import replacing
from edgemake.errors import Problem, refuse
from edgemake.recipe.compose import NAME, Composed, Composer, name_from
from edgemake.recipe.project import SUFFIXES, shown
from edgemake.recipe.yaml_file import dump_yaml
from edgemake.text import printable

_UNTELLING = re.compile(r"consolidated(\.\d+)?|(pytorch_)?model|checkpoint|weights|original")


@dataclass(frozen=True)
class Imported:
    """The result of `import_recipe`.

    `not_honoured` lists the options that the recipe lacks. `differences` lists the defaults in
    which the recipe differs from the exporter.
    """

    name: str
    path: Path
    written: bool
    recipe: Mapping[str, Any]
    text: str
    not_honoured: tuple[Problem, ...]
    differences: tuple[Problem, ...]


def _note_defaults(draft: Draft, composed: Composed) -> None:
    """Of options that were not given, and that edgemake fills in otherwise."""
    export, backend = composed.recipe.export, composed.recipe.backend
    pairs: list[tuple[str, str, object]] = [
        ("export.max_context_length", "export.context_length", export.context_length),
        ("model.dtype_override", "export.dtype", export.dtype),
    ]
    if backend.name == "coreml":
        pairs += [
            ("backend.coreml.compute_units", "backend.compute_units", backend.compute_units),
            ("backend.coreml.ios", "backend.minimum_os", backend.minimum_os),
        ]
    for option, key, ours in pairs:
        if not composed.stated(key) and ours != (theirs := OPTIONS[option].default):
            draft.differs(f"{key} is {ours}, where the exporter's default is {theirs}")
    if export.logits == "all" and not composed.stated("export.logits"):
        draft.differs("export.logits is all, where the exporter returns the last position's")
    if export.dynamic_shape and "export.max_seq_length" not in draft.given:
        message = "edgemake picks the most tokens in one call, where the exporter's default is 128"
        draft.differs(message, "to fix the number, set export.prefill_chunk")
    if backend.name == "xnnpack" and not draft.take("model.use_sdpa_with_kv_cache"):
        message = "attention is fused, as with --use_sdpa_with_kv_cache"
        draft.differs(message, "link ExecuTorch's custom_ops library into the app")


def _name(draft: Draft, config: Path | None) -> str:
    if output := draft.take("export.output_name"):
        draft.differs("the output's name goes to the recipe: the file is artifacts/NAME/model.pte")
        return name_from(Path(output).name.removesuffix(".pte"))
    if checkpoint := draft.take("base.checkpoint"):
        path = Path(checkpoint).absolute()
        names = (path.name if path.is_dir() else path.stem, *(p.name for p in path.parents))
        return name_from(next(name for name in names if not _UNTELLING.fullmatch(name)))
    return name_from(draft.take("base.model_class") or (config.stem if config else "model"))


def _text(recipe: Mapping[str, Any], not_honoured: Sequence[Problem]) -> str:
    lines = ["Imported from ExecuTorch's exporter."]
    for problem in not_honoured:
        message = printable(problem.message)
        lines += textwrap.wrap(message, 96, subsequent_indent="  ", break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines) + dump_yaml(recipe)


def import_recipe(
    arguments: Sequence[str],
    *,
    name: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    root: Path | None = None,
) -> Imported:
    """Write recipes/NAME.yaml from the arguments of `export_llama` or `export_llm`.

    This does not open the checkpoint, so call `check` next. An existing recipe is replaced only
    with `force`.
    """
    if name is not None and not NAME.fullmatch(name):
        message = f"{name!r} cannot name a recipe: a name has letters, digits, - and _ only"
        raise refuse(message, f"use --name {name_from(name)}")
    found = read_arguments([arguments] if isinstance(arguments, str) else arguments)
    draft = Draft(found.given, not_honoured=[replace(each, key=None) for each in found.unread])
    translate_source(draft)
    translate_target(draft)
    translate_export(draft)
    translate_metadata(draft)
    composed = Composer(None, root=root).compose(draft.words)
    _note_defaults(draft, composed)
    if name and "export.output_name" in draft.given:
        draft.decline("export.output_name", f"the file is artifacts/{name}/model.pte")
    name = name or _name(draft, found.config)
    draft.account_for_the_rest()

    recipe = composed.standalone()
    text = _text(recipe, draft.not_honoured)
    paths = [composed.root / "recipes" / f"{name}{suffix}" for suffix in SUFFIXES]
    path = next(filter(Path.exists, paths), paths[0])
    if not dry_run:
        if path.exists() and not force and path.read_bytes() != text.encode():
            fix = "choose another --name, or replace it with --force"
            raise refuse(f"{shown(path)} exists already", fix)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(text.encode())
    findings = tuple(draft.not_honoured), tuple(draft.differences)
    return Imported(name, path, not dry_run, recipe, text, *findings)
