"""Logits of a built file and of transformers, at the same positions."""

import numpy as np
import torch

import tiny
from edgemake.build import checking, stages
from edgemake.engine.store import Store
from edgemake.recipe.compose import compose
from edgemake.runtime.open import open_runner

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, 200).tolist()
TEXTS = [TOKENS, TOKENS[::-1]]


def logits_of(built, tokens=TOKENS):
    """A prefill, a second one on top of it, then one token at a time."""
    runner = open_runner(built.model)
    rows = [runner.feed(tokens[:7], 0), runner.feed(tokens[7:20], 7)]
    rows += [runner.feed([token], i) for i, token in enumerate(tokens[20:], 20)]
    return np.concatenate(rows)


@torch.no_grad()
def expected_of(model, tokens=TOKENS):
    logits = model(torch.tensor([tokens])).logits[0].numpy()
    return logits[[6, *range(19, len(tokens))]]


def build(source, out, *overrides):
    return stages.build(None, [f"source.uri={source}", *overrides], out=out)


def checked(source, *overrides):
    composed = compose(None, [f"source.uri={source}", *overrides])
    return checking.check_recipe(composed, checking.load_model(composed, Store()))


def largest_error(runner, expected, texts=TEXTS):
    """Over each text in turn on one runner, in uneven calls of 1 to 40 tokens, and once back."""
    random, errors = np.random.default_rng(0), []
    for text, rows in zip(texts, expected, strict=True):
        fed = 0
        while fed < len(text):
            start, fed = fed, min(len(text), fed + int(random.choice([1, 1, 1, 2, 3, 7, 23, 40])))
            errors.append(np.abs(runner.feed(text[start:fed], start)[0] - rows[fed - 1]).max())
    back = len(text) // 2
    errors.append(np.abs(runner.feed(text[back : back + 1], back)[0] - rows[back]).max())
    return float(np.max(errors))
