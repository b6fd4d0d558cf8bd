"""What the commands import and offer. `make lint` holds the packages to their order."""

import subprocess
import sys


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
