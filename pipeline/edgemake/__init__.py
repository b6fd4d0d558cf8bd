"""A build system for on-device language models. The commands are functions in `edgemake.api`."""

import time

IMPORTED = time.time_ns()  # a source file changed since may not be the code that is loaded


def __getattr__(name: str) -> str:
    """`__version__` reads all the source, so it is found only for those who ask."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from edgemake.version import PACKAGE, version_of

    return str(globals().setdefault(name, version_of(PACKAGE)))
