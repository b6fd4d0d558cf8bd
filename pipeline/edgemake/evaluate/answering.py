"""The stages in which the float model, and then a file, answer the examples greedily."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError, refuse
from edgemake.evaluate.examples import Encoded, read_encoded
from edgemake.evaluate.scoring import PrefixCache, compare, open_scored
from edgemake.evaluate.scoring_params import Answering, FloatModel
from edgemake.graph.spec import Floats, Weights
from edgemake.interpreter import reference
from edgemake.runtime.open import find_model, running

_ROWS_AT_ONCE = 128  # of logits
_STATES_AT_ONCE = 1 << 25  # elements


def _ordered(job: Job[Answering], examples: Sequence[Encoded]) -> list[tuple[int, Encoded]]:
    """Each with its index. Prompts that begin alike follow one another."""
    if (token := max(max(e.prompt + e.answer) for e in examples)) >= job.params.scoring.vocab_size:
        message = f"the tokenizer gives token {token}, which the model lacks"
        raise refuse(message, "use the tokenizer that the model was trained with")
    return sorted(enumerate(examples), key=lambda each: each[1].prompt)


def _has_ended(example: Encoded, eos_ids: Sequence[int], new: list[int]) -> bool:
    return len(new) == example.most or (bool(new) and new[-1] in eos_ids)


def _write(
    cache: PrefixCache, example: Encoded, eos_ids: Sequence[int], new: list[int]
) -> Iterator[Floats]:
    """Completes the answer in `new`. Yields its logits for as long as it is the wanted one."""
    while not _has_ended(example, eos_ids, new):
        logits = cache.after(example.prompt + new)
        if not np.isfinite(logits).all():
            message = (
                f"the model's logits are NaN or infinite for the example on line {example.line}"
            )
            raise VerificationError(Problem(message, "use fp32, or a scheme with more bits"))
        if new == example.answer[: len(new)]:
            yield logits
        new.append(int(logits.argmax()))


def _wanted_logits(
    cache: PrefixCache, example: Encoded, eos_ids: Sequence[int], new: list[int]
) -> Iterator[Floats]:
    """Blocks of rows: one for each token of the wanted answer, and one for its end."""
    left, rows = len(example.answer) + 1, []
    for row in _write(cache, example, eos_ids, new):
        rows.append(row)
        left -= 1
        if len(rows) == _ROWS_AT_ONCE:
            yield np.concatenate(rows)
            rows = []
    if rows:
        yield np.concatenate(rows)
    yield from cache.last_rows(example.prompt + example.answer, left)


def _save(job: Job[Answering], answers: dict[int, dict[str, Any]]) -> None:
    (job.out / "answers.json").write_text(json.dumps([answers[index] for index in sorted(answers)]))


def _states(model: FloatModel, weights: Weights, examples: list[Encoded]) -> Iterator[Tensor]:
    """The last block's output at each wanted answer. Weights are read once for many examples."""
    rows = [torch.tensor(each.prompt + each.answer) for each in examples]
    step = max(1, _STATES_AT_ONCE // (max(map(len, rows)) * model.spec.dim))
    for first in range(0, len(rows), step):
        tokens = pad_sequence(rows[first : first + step], batch_first=True)
        hidden = reference.hidden_states(model.spec, weights, tokens, tokens.shape[1])
        for each, states in zip(examples[first:], hidden, strict=False):
            yield states[len(each.prompt) - 1 : len(each.prompt) + len(each.answer)].clone()


@torch.inference_mode()
def float_answers(job: Job[Answering]) -> dict[str, Any]:
    """answers.json has the ids, and hidden.npy the last block's output at each wanted answer.

    Those states give the answer for as long as it is the wanted one, so few tokens are decoded.
    """
    examples, model, eos_ids = read_encoded(job), job.params.scoring.model, job.params.eos_ids
    assert model is not None
    ordered, weights = _ordered(job, examples), open_tensors(job.files["tensors"], model.spec)
    hidden = torch.cat([*_states(model, weights, [example for _, example in ordered])])
    np.save(job.out / "hidden.npy", hidden.numpy())
    blocks = (reference.logits(model.spec, weights, part) for part in hidden.split(_ROWS_AT_ONCE))
    picks = itertools.chain.from_iterable(block.argmax(-1).tolist() for block in blocks)
    longest = max(len(each.prompt) + each.most for each in examples)
    cache, answers = PrefixCache(open_scored(job.params.scoring, job.files, longest)[0]), {}
    for done, (index, example) in enumerate(ordered, 1):
        new: list[int] = []
        for token in list(itertools.islice(picks, len(example.answer) + 1)):
            if not _has_ended(example, eos_ids, new) and new == example.answer[: len(new)]:
                new.append(token)
        for _ in _write(cache, example, eos_ids, new):
            pass
        answers[index] = {"ids": new}
        job.progress(done, len(ordered))
    _save(job, answers)
    return {}


def _divergence(job: Job[Answering]) -> Callable[[Floats], float]:
    """Sums the KL of each block of rows, given in the order of the float model's."""
    if not (model := job.params.scoring.model):
        return lambda logits: 0.0
    weights = open_tensors(job.files["weights"], model.spec)
    states, ahead = np.load(job.files["float"]["hidden.npy"], "r"), torch.empty(0)

    def total(logits: Floats) -> float:
        nonlocal states, ahead
        if len(ahead) < len(logits):  # the classifier is read once for many answers
            more = reference.logits(model.spec, weights, torch.tensor(states[:_ROWS_AT_ONCE]))
            states, ahead = states[_ROWS_AT_ONCE:], torch.cat([ahead, more])
        expected, ahead = ahead[: len(logits)], ahead[len(logits) :]
        targets = torch.zeros(len(logits), dtype=torch.long)  # KL needs none
        return float(compare(torch.from_numpy(logits), expected, targets)[:, 2].sum())

    return total


@torch.inference_mode()
def answers(job: Job[Answering]) -> dict[str, Any]:
    """answers.json has each answer's ids and, given the float model, the sum of its KL."""
    params, found = job.params, {}
    with running(find_model(job.files["model"])) if "model" in job.files else nullcontext():
        scoring = params.scoring.built(job.results)
        runner, label = open_scored(scoring, job.files, params.context_length, job.threads)
        cache, divergence = PrefixCache(runner), _divergence(job)
        for index, example in (ordered := _ordered(job, read_encoded(job))):
            new: list[int] = []
            blocks = _wanted_logits(cache, example, params.eos_ids, new)
            found[index] = {"ids": new, "kl": sum(map(divergence, blocks))}
            job.progress(len(found), len(ordered))
    _save(job, found)
    return {"answered_on": label}
