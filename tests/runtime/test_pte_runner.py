import numpy as np
import pytest

import tiny
import toy_programs
from edgemake.commands.evaluate import evaluate
from edgemake.errors import InputError
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer
from toy_programs import CONTEXT, expected_logits

TOKENS = [5, 300, 17, 42, 9, 120, 77, 3, 250, 8, 61, 199]
SIGNATURES = {
    "dynamic, all logits": {},
    "dynamic, last logits in fp16": {"logits": "last", "half": True},
    "one token, weights in a ptd": {"chunk": 1, "dynamic": False, "external": True},
    "static chunks": {"chunk": 5, "dynamic": False},
    "no cache, last logits": {"chunk": CONTEXT, "cache": False, "logits": "last"},
    "no cache, static": {"chunk": CONTEXT, "cache": False, "dynamic": False},
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_signature_gives_the_same_logits(name, tmp_path):
    runner = open_runner(toy_programs.save(tmp_path, **SIGNATURES[name]))
    expected = expected_logits(TOKENS)
    close = {"atol": 0.02 if "fp16" in name else 1e-4}
    assert runner.context_length == CONTEXT
    np.testing.assert_allclose(runner.feed(TOKENS, 0, every=True), expected, **close)
    runner.feed(TOKENS[::-1], 0)
    np.testing.assert_allclose(runner.feed(TOKENS[:6], 0), expected[5:6], **close)
    np.testing.assert_allclose(runner.feed(TOKENS[6:9], 6, every=True), expected[6:9], **close)
    np.testing.assert_allclose(runner.feed(TOKENS[9:], 9), expected[-1:], **close)


def test_tokens_beyond_the_vocabulary_or_the_context_never_reach_the_runtime(tmp_path):
    runner = open_runner(toy_programs.save(tmp_path))
    with pytest.raises(InputError, match="token 384, outside"):
        runner.feed([1, 384], 0)
    with pytest.raises(ValueError, match="context of 12"):
        runner.feed([*TOKENS, 1], 0)
    with pytest.raises(ValueError, match="do not follow"):
        runner.feed([1], 3)


def test_a_static_program_with_last_logits_gives_one_score_a_window(tmp_path):
    path = toy_programs.save(tmp_path, chunk=5, dynamic=False, logits="last")
    tiny.save_tokenizer(tmp_path)
    (text := tmp_path / "text.txt").write_text(tiny.TEXT)
    done = evaluate(path, text=text, tokens=27)
    windows = np.reshape(load_tokenizer(tmp_path).encode(tiny.TEXT)[:24], (4, 6)).tolist()
    last = [expected_logits(window[:5])[-1].astype(float) for window in windows]
    losses = [np.log(np.exp(row).sum()) - row[w[5]] for row, w in zip(last, windows, strict=True)]
    assert done.quality.scored_tokens == 4
    assert done.quality.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    assert "only a window's last token" in done.method
    assert done.speed.measured_on.startswith("not measured")
