"""Programs of the system that some tests need. `make test` installs them where it may."""

import os
import re
import shutil
from pathlib import Path

import pytest

MAKEFILE = Path(__file__).parents[2] / "Makefile"


def system_program(name):
    """Its path. Without it the test is skipped, or fails under CI, where nobody reads skips."""
    if path := shutil.which(name):
        return path
    listed = re.search(rf"^PROGRAMS :=.* {re.escape(name)}:(\S+)", MAKEFILE.read_text(), re.M)
    reason = f"{name} is missing: sudo apt-get install {listed[1] if listed else name}"
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
