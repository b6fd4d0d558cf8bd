"""One module a target, behind one protocol."""

from edgemake.backends.protocol import Backend
from edgemake.plugins.registry import Registry

BACKENDS = Registry[Backend]("backend", Backend, __name__)


def get_backend(name: str) -> Backend:
    """The backend that a recipe's `backend.name` selects."""
    return BACKENDS[name]
