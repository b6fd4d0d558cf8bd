"""edgemake's own rounding against torchao's primitives, on one thread, in CPU time."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from harness import Bench


def _seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def run(bench: Bench) -> None:
    import torch
    from torchao.quantization import quant_primitives as ao

    from edgemake.graph.layout import Format
    from edgemake.interpreter.reference import round_activations
    from edgemake.quant.rounding import round_rows

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    weights, tokens = torch.randn(4096, 4096), torch.randn(256, 576)

    def theirs(values: torch.Tensor, kind: str, size: int, low: int, high: int) -> tuple:
        block, grid = (1, size), (torch.int8, low, high)
        scale, zero = ao.choose_qparams_affine(values, ao.MappingType[kind], block, *grid)
        return ao.quantize_affine(values, block, scale, zero, *grid), block, scale, zero, *grid

    cases = {
        "4-bit weights": (
            lambda: round_rows(weights.numpy(), Format(4, 32), "rtn"),
            lambda: theirs(weights, "SYMMETRIC", 32, -8, 7),
            9,
        ),
        "activations": (
            lambda: round_activations(tokens),
            lambda: ao.dequantize_affine(*theirs(tokens, "ASYMMETRIC", 576, -128, 127)),
            201,
        ),
    }
    for name, (ours, torchao, runs) in cases.items():
        bench.note(
            f"{name}: torchao's time / ours",
            f"{_seconds(torchao, runs) / _seconds(ours, runs):.2f}",
        )
    torch.set_num_threads(threads)
    script = (
        "import time, torch; start = time.process_time(); import torchao.quantization\n"
        "print(f'{time.process_time() - start:.1f} s')"
    )
    bench.note(
        "importing torchao after torch",
        subprocess.check_output([sys.executable, "-c", script], text=True).strip(),
    )
