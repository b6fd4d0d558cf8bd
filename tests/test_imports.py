"""Imports point one way: cli, then the commands, then stages, then the rest."""

import ast
import subprocess
import sys
from pathlib import Path

import edgemake

ROOT = Path(edgemake.__file__).parent
# A package may import from its own row and from those below it.
LAYERS = [
    {"__main__", "cli", "api"},
    {"sweep", "release", "importer", "measure", "provenance", "generation"},
    {"stages"},
    {"checking", "publish"},
    {"backends", "checkpoint", "evaluate", "flat", "inspection", "model", "pte", "quant"},
    {"manifest"},
    {"recipe"},
    {"engine"},
    {"errors"},
    {"__init__", "__version__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_from_a_layer_above_it():
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in ROOT.rglob("*.py")
        for name in imported(path)
        if name.startswith("edgemake.")
        and RANK[name.split(".")[1]] < RANK[path.relative_to(ROOT).parts[0].removesuffix(".py")]
    ]
    assert not upward


def test_the_api_and_the_help_import_neither_torch_nor_executorch():
    script = (
        "import sys; from edgemake import api; from edgemake.cli.main import main\n"
        "assert all(getattr(api, name) for name in api.__all__)\n"
        "main(['--help'], standalone_mode=False)\n"
        "print({'torch', 'executorch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


def test_the_help_cuts_no_sentence_short(edgemake):
    commands = edgemake("--help", env={"COLUMNS": 80}).stdout.partition("Commands:")[2]
    assert "verified artifact." in " ".join(commands.split())
    assert "..." not in commands


def test_every_command_takes_json():
    from edgemake.cli.main import main

    for name in main.list_commands(None):
        assert "as_json" in [option.name for option in main.get_command(None, name).params], name
