"""Where a call's time goes, by ExecuTorch's own tracer:

python operators.py MODEL.pte [TOKENS [POSITION]]
"""

import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

_SHOWN = 0.02  # of a step


def step_times(path: Path, tokens: int = 1, position: int = 32) -> list[Counter[str]]:
    """For each step, its nanoseconds by operator. XNNPACK counts whole microseconds, so its short
    nodes end up in "calls and short nodes"."""
    import torch
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    from edgemake.runtime.native import data_file, runtime

    module = runtime()._load_for_executorch(str(path), data_file(path), enable_etdump=True)
    calls = max(3, 32 // tokens)
    for _ in range(calls):
        module.forward([torch.arange(tokens)[None], torch.tensor([position])])
    with tempfile.NamedTemporaryFile() as dump:
        module.write_etdump_result_to_file(dump.name)
        runs = deserialize_from_etdump_flatcc(Path(dump.name).read_bytes()).run_data
    steps = []
    for run in runs[1 - calls :]:
        times: Counter[str] = Counter()
        for event in filter(None, (event.profile_event for event in run.events)):
            name = (event.name or event.delegate_debug_id_str).partition(" #")[0]
            if not name.endswith("_CALL"):  # such an event spans the others
                times[name.removeprefix("native_call_")] += event.end_time - event.start_time
        times["calls and short nodes"] = times.pop("Method::execute") - times.total()
        steps.append(times)
    return steps


if __name__ == "__main__":
    steps = step_times(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    medians = Counter({name: statistics.median(step[name] for step in steps) for name in steps[0]})
    total = medians.total()
    shown = [(name, time) for name, time in medians.most_common() if time >= _SHOWN * total]
    shares = "; ".join(f"{name} {time / total:.0%}" for name, time in shown)
    print(f"{total / 1e6:.1f} ms: {shares}", end="")
