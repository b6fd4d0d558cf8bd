from checkpoint.conftest import build, check, copy, edit  # noqa: F401
