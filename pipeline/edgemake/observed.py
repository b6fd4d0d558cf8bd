"""What a build has seen of the world, so that the next one can tell that nothing has changed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

Trace = dict[tuple[str, str], str]  # a kind of look and its subject -> a digest of what was seen
_TRACES: list[Trace] = []  # not a context variable, as a build's threads look too


def observe(kind: str, subject: object, seen: object) -> None:
    """Only the first look counts, so what changes during a build is a change to the next."""
    for trace in _TRACES:
        text = json.dumps(seen, default=repr)
        trace.setdefault((kind, str(subject)), hashlib.sha256(text.encode()).hexdigest())


@contextmanager
def observing() -> Iterator[Trace]:
    trace: Trace = {}
    _TRACES.append(trace)
    try:
        yield trace
    finally:
        _TRACES.pop()
