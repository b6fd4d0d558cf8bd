"""Run the benchmarks, on a machine that does nothing else: python benchmarks/run.py [NAME ...]"""

import argparse
import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from harness import Bench

NAMES = (
    "builds",
    "composing",
    "rounding",
    "runtime",
    "quality",
    "llama",
    "vocabulary",
    "sweep",
    "flat",
    "state_dict",
    "scale",
    "families",
    "tasks",
    "exported",
    "seven_b",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; or all")
    parser.add_argument("--keep", type=Path, default=Path("benchmarks/out"), help="for reports")
    parser.add_argument("--text", type=Path, help="to score on, such as WikiText-2's test set")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
    arguments.keep.mkdir(parents=True, exist_ok=True)
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores", flush=True)
    with tempfile.TemporaryDirectory(prefix="edgemake-bench-") as work:
        bench = Bench(
            Path(work), arguments.keep.absolute(), arguments.text and arguments.text.absolute()
        )
        for name in arguments.names or NAMES:
            print(name, flush=True)
            try:
                importlib.import_module(name).run(bench)
            except Exception as error:  # the others still need the peer's run, which took minutes
                bench.note("FAILED", repr(error).replace("\\n", "\n"))
                bench.missed.append(name)
    print(f"missed: {'; '.join(bench.missed)}" if bench.missed else "every target was met")
    return bool(bench.missed)


if __name__ == "__main__":
    sys.exit(main())
