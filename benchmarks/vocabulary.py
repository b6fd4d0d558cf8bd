"""The fine-tuning guide's model, with and without a vocabulary cut to its training text."""

import sys
from pathlib import Path

from depth import after, race
from harness import Bench, measure

_EXAMPLES = Path(__file__).parents[1] / "examples"


def run(bench: Bench) -> None:
    train, adapter, store = _EXAMPLES / "train.jsonl", bench.folder(), bench.folder()
    measure([sys.executable, _EXAMPLES / "finetune.py", bench.smollm2(), train, adapter])
    recipe = [f"source.adapter={adapter}", "export.context_length=256", "quant.group_size=192"]
    recipe += [f"eval.examples={_EXAMPLES / 'dev.jsonl'}", "gates.min_exact_match=0.9"]
    # The training text alone lacks too many of the words that new tickets use.
    files, cut = {}, [f"export.vocabulary.text={train}", "export.vocabulary.common=8192"]
    for name, more in (("whole", []), ("cut", cut)):
        arguments = ("build", "smollm2", *recipe, *more, "--out", bench.folder())
        built = bench.edgemake(*arguments, store=store).data
        files[name] = Path(built["model"])
        bench.note(name, "{size_mb} MB, exact_match {exact_match}".format(**built["metrics"]))
    bench.target("MB", files["cut"].stat().st_size / 1e6, most=66)
    speeds = race(bench, files, 256, [0], prefill=False)[after(0)]
    bench.target("decoding, times faster", speeds["cut"] / speeds["whole"], least=1.25)
