from click.testing import CliRunner

from edgemake.cli.main import main


def test_a_command_in_a_deleted_folder_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEMAKE_VERBOSE", "1")  # so that it leaves this process's logging alone
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    done = CliRunner().invoke(main, ["list"])
    assert done.exit_code == 2
    assert "the current folder has been deleted" in done.output
