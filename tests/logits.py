"""Logits of a built file and of transformers, at the same positions."""

import numpy as np
import torch

import tiny
from edgemake.build import stages
from edgemake.runtime.open import open_runner

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, 200).tolist()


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
