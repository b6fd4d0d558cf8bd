"""The stages that score a model on windows of text, against the float model where there is one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError, refuse
from edgemake.evaluate.scoring_params import FloatModel, Scoring
from edgemake.evaluate.statistics import mean_and_error, rounded, share_error
from edgemake.families.common.family import Family
from edgemake.graph.spec import Floats
from edgemake.interpreter import reference
from edgemake.interpreter.reference import ReferenceRunner
from edgemake.runtime.open import Runner, describe_runner, find_model, open_runner, running

_STATES_AT_ONCE = 1 << 26  # elements
_LOGITS_AT_ONCE = 1 << 25
_LOGITS_IN_CACHE = 1 << 19
_LARGEST_LOSS = 700  # exp() of more overflows
_ROWS_AT_ONCE = 128  # of logits


def _windows(job: Job[Any], vocab_size: int) -> Tensor:
    tokens = torch.from_numpy(np.load(job.files["tokens"]["tokens.npy"]))
    if tokens.max() >= vocab_size:
        message = f"the tokenizer gives token {tokens.max()}, but the model has {vocab_size}"
        raise refuse(message, "use the tokenizer that the model was trained with")
    return tokens


@torch.inference_mode()
def float_states(job: Job[FloatModel]) -> dict[str, Any]:
    """hidden.npy: the last block's output. It gives the exact logits, in far less space."""
    spec = job.params.spec
    weights = open_tensors(job.files["weights"], spec)
    tokens = _windows(job, spec.vocab_size)
    context = tokens.shape[1]
    batches = tokens.split(max(1, _STATES_AT_ONCE // (tokens.shape[1] * spec.dim)))
    with (job.out / "hidden.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (*tokens.shape, spec.dim)}
        np.lib.format.write_array_header_1_0(file, header)
        for index, batch in enumerate(batches):

            def progress(done: int, total: int, index: int = index) -> None:
                job.progress(index * total + done, len(batches) * total)

            states = reference.hidden_states(spec, weights, batch, context, progress=progress)
            states.numpy().tofile(file)
    return {}


def compare(logits: Tensor, expected: Tensor | None, targets: Tensor) -> Tensor:
    """A row a token: its loss and, given `expected`, that model's loss, KL and agreement.

    If `expected` is wider, its last tokens were cut. KL and agreement are then over the others,
    and a last column has its probability on the cut ones.
    """
    rows = []
    step = max(1, _LOGITS_IN_CACHE // logits.shape[1])
    for first in range(0, len(logits), step):
        part = slice(first, first + step)
        target = targets[part, None]
        ours = logits[part].log_softmax(-1)
        columns = [-ours.gather(1, target)[:, 0]]
        if expected is not None:
            theirs = expected[part].log_softmax(-1)
            loss, dropped = -theirs.gather(1, target)[:, 0], []
            if theirs.shape[1] > (kept := ours.shape[1]):
                dropped, theirs = [theirs[:, kept:].exp().sum(-1)], theirs[:, :kept].log_softmax(-1)
            same = ours.numpy().argmax(-1) == theirs.numpy().argmax(-1)
            divergence = ours.neg_().add_(theirs).mul_(theirs.exp_()).sum(-1).clamp_(min=0)
            columns += [loss, divergence, torch.from_numpy(same).float(), *dropped]
        rows.append(torch.stack(columns, 1))
    return torch.cat(rows)


def _summarize(table: Tensor, out: Path) -> dict[str, Any]:
    figures: dict[str, float] = {}
    names = ("perplexity", "float_perplexity", "kl", "top1", "dropped_mass")
    for name, column in zip(names, table.T.numpy(), strict=False):
        mean, error = mean_and_error(column)
        if name.endswith("perplexity"):
            mean = math.exp(min(mean, _LARGEST_LOSS))
            error *= mean
        if name == "top1":
            error = share_error(mean, error, len(column))
        if name == "kl":
            np.save(out / "kl.npy", np.ascontiguousarray(column))
        figures |= {name: rounded(mean), f"{name}_error": rounded(error, 3)}
    return figures


def open_scored(
    params: Scoring,
    files: Mapping[str, Mapping[str, Path]],
    context_length: int,
    threads: int | None = None,
) -> tuple[Runner, str]:
    """The runner of a "model" file or of its "tensors", and the label for its figures."""
    if "tensors" not in files:
        path = files["model"][params.file] if params.file else find_model(files["model"])
        with running(path):
            runner = open_runner(path, params.constants, threads=threads)
        twin = ", from the same weights linked to return all logits" if params.twin else ""
        return runner, describe_runner(runner) + twin
    assert params.model is not None
    spec = params.model.spec
    if isinstance(spec, Family) and spec.vocab_size != params.vocab_size:
        spec = spec.with_table(params.vocab_size, spec.tied)
    stand_in = reference.ReferenceRunner(
        spec,
        open_tensors(files["tensors"], spec),
        params.model.rope_context or context_length,
        reference.int8_linear(params.int8_activations),
        by_length=params.model.rope_context is None,
    )
    return stand_in, "the file's weights in PyTorch on the CPU; the file itself was not run"


def score(job: Job[Scoring]) -> dict[str, Any]:
    """Every position of a window but the last predicts the next. kl.npy has each one's KL."""
    with running(find_model(job.files["model"])) if "model" in job.files else nullcontext():
        result: dict[str, Any] = _score(job)
    return result


@torch.inference_mode()
def _score(job: Job[Scoring]) -> dict[str, Any]:
    vocab_size, model = job.params.vocab_size, job.params.model
    windows, count = _windows(job, vocab_size), job.results["tokens"]["tokens"]
    length = windows.shape[1]
    params = job.params.built(job.results)
    runner, label = open_scored(params, job.files, length, job.threads)
    weights = open_tensors(job.files["weights"], model.spec) if model else None
    step = max(32, _LOGITS_AT_ONCE // (model.spec.vocab_size if model else vocab_size) // 32 * 32)
    rows = []
    for index, window in enumerate(windows):
        last = min(length, count - index * length) - 1
        for start in range(length - 2 if params.last_only else 0, last, step):
            end, fed = min(start + step, last), 0 if params.last_only else start
            logits = runner.feed(window[fed:end].tolist(), fed, every=not params.last_only)
            expected = None
            if model and weights:
                states = np.load(job.files["float"]["hidden.npy"], "r")[index, start:end]
                expected = reference.logits(model.spec, weights, torch.tensor(states))
            rows.append(compare(torch.from_numpy(logits), expected, window[start + 1 : end + 1]))
            if not rows[-1].isfinite().all():
                message = f"the model's logits are NaN or infinite in window {index + 1}"
                raise VerificationError(Problem(message, "use fp32, or a scheme with more bits"))
            job.progress(index * length + end + 1, count)
    table = torch.cat(rows)
    method = {"scored_tokens": len(table), "window": length, "scored_on": label}
    return _summarize(table, job.out) | method


class PrefixCache:
    """What a text shares with the one before it is not fed again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._held: list[int] = []

    def _feed(self, tokens: Sequence[int], first: int, every: bool) -> Floats:
        """Logits for `tokens`, from position `first` if `every`, and else for the last."""
        shared = 0
        while shared < min(first, len(self._held)) and self._held[shared] == tokens[shared]:
            shared += 1
        if shared < len(self._held) and isinstance(self._runner, ReferenceRunner):
            shared = 0  # its cache only grows
        self._held = []  # a call that fails leaves the state unknown
        if every and shared < first:
            self._runner.feed(tokens[shared:first], shared)
            shared = first
        logits = self._runner.feed(tokens[shared:], shared, every=every)
        self._held = list(tokens)
        return logits

    def after(self, tokens: Sequence[int]) -> Floats:
        """The next token's logits, [1, vocab], by the calls that an app would make."""
        return self._feed(tokens, len(tokens) - 1, every=False)

    def last_rows(self, tokens: Sequence[int], rows: int) -> Iterator[Floats]:
        """The logits after each of the last `rows` tokens, in blocks."""
        for first in range(len(tokens) - rows, len(tokens), _ROWS_AT_ONCE):
            yield self._feed(tokens[: first + _ROWS_AT_ONCE], first, every=True)
