"""The graph of steps: its order, and what a build would do about each step."""

import contextlib
from collections.abc import Iterable

from edgemake.engine.history import History
from edgemake.engine.keys import changes, describe, key_of
from edgemake.engine.record import DamagedError
from edgemake.engine.shared import Shared, UnavailableError
from edgemake.engine.sources import Sources
from edgemake.engine.step import Explanation, Step, title
from edgemake.engine.store import Store


def needs(step: Step) -> list[Step]:
    return list(dict.fromkeys(item for item in step.inputs.values() if isinstance(item, Step)))


def in_order(steps: Iterable[Step]) -> list[Step]:
    """Every step reached, each after those that it needs, and otherwise as listed."""
    found: dict[Step, None] = {}
    stack = [(step, False) for step in reversed(list(steps))]
    while stack:
        step, expanded = stack.pop()
        if expanded:
            found[step] = None
        elif step not in found:
            stack += [(step, True), *((need, False) for need in reversed(needs(step)))]
    return list(found)


def disk_needed(steps: Iterable[Step], store: Store, sources: Sources) -> int:
    """The estimated bytes of all outputs that the store lacks. Equal steps count once."""
    digests: dict[Step, str] = {}
    missing: dict[str, int] = {}
    for step in in_order(steps):
        key, output = key_of(describe(step, digests, sources)), None
        if not any(digests[need] in missing for need in needs(step)):
            with contextlib.suppress(DamagedError):
                output = store.find(key)
        if output is None:
            missing[key] = step.disk
        digests[step] = output.digest if output else key  # equal keys will give equal outputs
    return sum(missing.values())


def explain(
    steps: Iterable[Step], store: Store, sources: Sources, history: History, shared: Shared | None
) -> list[Explanation]:
    digests: dict[Step, str] = {}
    return [_explain(step, digests, store, sources, history, shared) for step in in_order(steps)]


def _explain(
    step: Step,
    digests: dict[Step, str],
    store: Store,
    sources: Sources,
    history: History,
    shared: Shared | None,
) -> Explanation:
    name, label = step.stage.name, step.label
    description = describe(step, digests, sources)
    unbuilt = dict.fromkeys(title(need) for need in needs(step) if need not in digests)
    reasons: tuple[str, ...] = ()
    if not unbuilt:
        key = key_of(description)
        try:
            if output := store.find(key):
                digests[step] = output.digest
                return Explanation(name, label, "cached", ())
        except DamagedError as damage:
            reasons = (f"its stored output is damaged: {damage}",)
        with contextlib.suppress(DamagedError, UnavailableError):
            if shared and not step.stage.exclusive and (record := shared.record(key)):
                digests[step] = record.digest
                return Explanation(name, label, "cached", ("it is in the shared store",))
    last = history.last(step)
    reasons = reasons or (changes(last, description) if last else ("it was never built here",))
    if unbuilt:
        return Explanation(name, label, "waits", (f"it needs {', '.join(unbuilt)}", *reasons))
    return Explanation(name, label, "run", reasons or ("its output is no longer in the store",))
