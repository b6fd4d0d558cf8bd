"""Small programs to inspect and to break, and the real runtime to hold the predictions to."""

import re

import pytest

import toy_programs
from edgemake.build import stages
from edgemake.formats.pte import program as files
from edgemake.runtime.native import native_output, runtime


def _build(tiny_llama, folder, *overrides):
    return stages.build(None, [f"source.uri={tiny_llama}", *overrides], out=folder / "out").model


@pytest.fixture(scope="session")
def built(tiny_llama, tmp_path_factory):
    """The model file of an XNNPACK artifact."""
    return _build(tiny_llama, tmp_path_factory.mktemp("xnnpack"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A program that ExecuTorch's own exporter wrote, with its tensors in a .ptd."""
    return toy_programs.save(tmp_path_factory.mktemp("toy"), external=True)


@pytest.fixture(scope="session")
def rewrite(built):
    """Write the built program again, after `change` has edited its tree."""

    def write(path, change):
        program = files.read_program(built)
        segments = enumerate(program.tree["segments"])
        data = {each["offset"]: program.segment(index) for index, each in segments if each["size"]}
        change(program.tree, program.method())
        files.write_program(path, program.tree, data)
        return path

    return write


@pytest.fixture(scope="session")
def real_code():
    """The code with which ExecuTorch refuses to load a program; None if it loads."""

    def load(path):
        data = path.with_suffix(".ptd")
        try:
            with native_output():
                data_path = str(data) if data.exists() else None
                runtime()._load_program(str(path), data_path=data_path).load_method("forward")
        except RuntimeError as error:
            return int(re.search(r"error: 0x:?([0-9a-f]+)", str(error))[1], 16)
        return None

    return load
