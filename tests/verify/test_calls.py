"""Verify feeds a file what an app does: a second text, short prompts, and the last position."""

import numpy as np
import pytest

import toy_programs
from edgemake.engine.step import Job
from edgemake.errors import VerificationError
from edgemake.runtime.pte_runner import PteRunner
from edgemake.verify.logits import verify
from edgemake.verify.steps import Verification
from toy_programs import CONTEXT, Toy, expected_logits

TOKENS = [5, 300, 17, 42, 9, 120, 77, 3]
PROMPTS = [1, 2, 3, CONTEXT]


@pytest.fixture
def verify_toy(tmp_path, monkeypatch):
    """Verifies the toy, in the real runtime, after `fault` has changed how it mixes positions."""

    def run(fault, prompts=PROMPTS):
        expected = expected_logits(np.resize(TOKENS, CONTEXT).tolist())
        arrays = {
            "tokens": TOKENS,
            "logits": expected[4:8],
            "prompts": expected[np.array(prompts) - 1],
        }
        for name, array in arrays.items():
            np.save(tmp_path / name, array)
        toy = Toy()
        fault(toy.mixing.data)
        monkeypatch.setattr(toy_programs, "Toy", lambda *_: toy)
        (tmp_path / "model.pte").write_bytes(toy_programs.program.__wrapped__().buffer)
        files = {path.name: path for path in tmp_path.iterdir()}
        noise = {"noise": 0, "worst_noise": 0, "prompt_noise": [0] * len(prompts)}
        result = {"finite": True, "english_loss": None, "prompts": prompts, **noise}
        params = Verification(1e-3, {"get_max_context_len": [CONTEXT]}, "fp32", long_prompt=CONTEXT)
        inputs = {"model": files, "reference": files}
        results = {"reference": result, "model": {"runtime": {"backends": []}}}
        return verify(Job(params, inputs, results, tmp_path, print))

    return run


def test_an_honest_file_passes(verify_toy):
    assert "after prompts of 1, 2, 3, 12 tokens" in verify_toy(lambda mixing: None)["checks"][1]


def test_a_file_whose_second_text_sees_the_first_is_rejected(verify_toy):
    """Its first text is right, since the cache starts as zeros."""
    with pytest.raises(VerificationError, match="a second text from position 0 sees the state"):
        verify_toy(lambda mixing: mixing[:4, 7].fill_(1))


@pytest.mark.parametrize("length", [2, CONTEXT])
def test_a_file_that_is_wrong_only_after_one_length_of_prompt_is_rejected(verify_toy, length):
    with pytest.raises(VerificationError, match=f"wrong after a prompt of {length} tokens"):
        verify_toy(lambda mixing: mixing[length - 1].mul_(2))


def test_past_the_references_reach_a_long_prompt_must_agree_with_decoding(verify_toy, monkeypatch):
    assert "a prompt of 12 tokens ends" in verify_toy(lambda mixing: None, [1, 2, 3])["checks"][2]
    feed = PteRunner.feed
    monkeypatch.setattr(
        PteRunner, "feed", lambda self, tokens, at: feed(self, tokens, at) * (1 + len(tokens) // 12)
    )
    with pytest.raises(VerificationError, match="wrong after a prompt of 12 tokens"):
        verify_toy(lambda mixing: None, [1, 2, 3])
