"""Keeps workers from one build to the next, since importing torch is most of a tiny build."""

import os
import sys

from edgemake.engine import pool

_parked = []


def _surroundings():
    return {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}, list(sys.path)


def keep_workers(patch, scratch):
    """A worker is taken up again only where a new one would start in the same environment."""

    class WarmPool(pool.Pool):
        def __init__(self, size, _):
            super().__init__(size, scratch)
            self.surroundings = _surroundings()
            fitting = [pair for pair in _parked if pair[0] == self.surroundings][:size]
            for pair in fitting:
                _parked.remove(pair)
            self._workers = [worker for _, worker in fitting]

        def close(self):
            self.interrupt()
            _parked[:0] = [(self.surroundings, worker) for worker in self._workers]
            self._workers = []
            stop_workers(keep=3)

    patch.setattr(pool, "Pool", WarmPool)


def stop_workers(keep=0):
    while len(_parked) > keep:
        _parked.pop()[1].stop()
