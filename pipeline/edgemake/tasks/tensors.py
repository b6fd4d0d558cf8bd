"""Plain tensors: any model, given as arrays and measured against its float outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.evaluate.examples import Example
from edgemake.evaluate.metrics import RELATIVE_ERROR
from edgemake.formats.arrays import calls_of, read_arrays
from edgemake.results import Result
from edgemake.runtime.methods import RUNNER
from edgemake.tasks.common.figures import figure
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request
from edgemake.tasks.common.samples import SampledTask, input_specs, numbered, source_samples
from edgemake.tasks.common.usage import TEMPLATES, code
from edgemake.tasks.common.verify import rms

_MADE_UP, _SHOWN = 8, 20


@dataclass(frozen=True)
class Computed(Result):
    """`outputs` has a list for each output of the model, with an entry for each sample."""

    outputs: list[list[Any]]
    runner: str

    def lines(self) -> Iterator[str]:
        for at, samples in enumerate(self.outputs):
            for number, sample in enumerate(samples):
                values = np.array2string(np.array(sample), precision=4, threshold=_SHOWN)
                yield f"output {at}, sample {number}: {values}"


def _calls(model: LoadedModel, given: Any, name: str) -> list[Any]:
    if isinstance(given, str | Path):
        arrays = read_arrays(Path(given), name)
    elif isinstance(given, Mapping):
        arrays = {key: np.atleast_1d(value) for key, value in given.items()}
        if len({len(each) for each in arrays.values()}) > 1:
            raise refuse("the inputs differ in their number of samples", "count them along axis 0")
    else:
        raise refuse("there are no input arrays", "give --inputs FILE.npz")
    return calls_of(arrays, input_specs(model.settings), name)


def _split(values: Any) -> list[Any]:
    """An attempt's values open with the number of outputs, and then the size of each."""
    count = int(values[0])
    return np.split(values[1 + count :], np.cumsum(values[1:count].astype(np.int64)))


class Tensors(SampledTask):
    NAME, TITLE = "tensors", "a model of plain tensors"
    METRICS, OPTIONS, RETURNS = (RELATIVE_ERROR,), ("inputs",), ()
    USAGE = TEMPLATES / "tensors.jinja"
    SLACK = 2.5  # an output may have few numbers, so chance has more room

    def run(self, model: LoadedModel, request: Request) -> Computed:
        name = str(request.inputs) if isinstance(request.inputs, str | Path) else "inputs"
        results = model.methods("forward", _calls(model, request.inputs, name))
        rows = ([(x[0] if x.shape[:1] == (1,) else x).tolist() for x in each] for each in results)
        return Computed([list(output) for output in zip(*rows, strict=True)], RUNNER)

    def own_calls(self, model: LoadedModel) -> list[Any]:
        """Without samples, floats are random and integers are 0, which every lookup takes."""
        random, specs = np.random.default_rng(0), input_specs(model.settings)
        return source_samples(model) or [
            [np.asarray(random.normal(size=s.shape) * ("float" in s.dtype), s.dtype) for s in specs]
            for _ in range(_MADE_UP)
        ]

    def check_file(
        self, model: LoadedModel, path: Path, limit: float
    ) -> tuple[list[str], list[str]]:
        return [], [] if "samples" in model.files else ["real inputs (source.inputs is not set)"]

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return numbered(len(next(iter(read_arrays(path).values()))), path.name)

    def check_example(self, model: LoadedModel, example: Example) -> None:
        if example.line == 1:  # they are all in one file
            _calls(model, example.media[0], "eval.examples")

    def own_examples(self, model: LoadedModel) -> list[Example]:
        return numbered(len(self.own_calls(model)))

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        media = given[0].media
        calls = _calls(model, media[0], "eval.examples") if media else self.own_calls(model)
        for call in calls[: len(given)]:
            outputs = model.outputs("forward", *call)
            sizes = [len(outputs), *(each.size for each in outputs)]
            yield Attempt(np.concatenate([sizes, *(each.ravel() for each in outputs)]))

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        """A sample counts by its worst output, so that a large one cannot hide a small one."""
        pairs = [list(zip(_split(a.values), _split(b.values), strict=True)) for a, b in done.pairs]
        errors = np.array([[rms(got - exact) for got, exact in each] for each in pairs])
        sizes = np.array([[rms(exact) for _, exact in each] for each in pairs])
        if not pairs:
            return {}
        typical = np.maximum(np.sqrt(np.square(sizes).mean(0)), 1e-20)
        return figure(RELATIVE_ERROR, (errors / typical).max(1))

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        takes = (f"{code(spec.name)}: {spec}" for spec in input_specs(manifest["model"]))
        returns = manifest["runtime"]["outputs"]
        if names := manifest["runtime"].get("output_names"):
            returns = [f"{code(name)}: {spec}" for name, spec in zip(names, returns, strict=True)]
        return {"`forward` takes": "; ".join(takes), "`forward` returns": "; ".join(returns)}, {}
