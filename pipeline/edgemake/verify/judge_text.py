"""The judge of a model that generates text. It also gives the float logits of the loss probe."""

import bisect
import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.step import Job
from edgemake.errors import InputError
from edgemake.graph.spec import Floats, ModelSpec
from edgemake.interpreter import reference
from edgemake.tokenizer.convert import convert
from edgemake.tokenizer.load import Shipment, Tokenizer
from edgemake.verify.ids import CHAT
from edgemake.verify.judge import Encoding, Verdict, plain_encodings
from edgemake.verify.judge_steps import Judging
from edgemake.verify.steps import PLAIN_ENGLISH, multiplications
from edgemake.verify.transformers_model import Loaded

Ids = NDArray[np.int64]

_PROBE = 128  # tokens at most
_PAST = 16  # positions that are compared past a length at which the model computes otherwise
_AFFORDABLE = 5e11  # multiplications
_TODAY = datetime(2025, 1, 1)  # for a template that tells the date


def _unchanged_up_to(spec: ModelSpec) -> int:
    """The longest text that the model computes as it does a short one."""
    short, lengths = spec.for_context(1), range(1, spec.longest + 1)
    return bisect.bisect(lengths, False, key=lambda length: spec.for_context(length) != short)


def _ours(job: Job[Judging], tokens: Ids, rows: int) -> Floats:
    spec = job.params.spec
    weights, ids = open_weights(job.files["weights"], spec), torch.from_numpy(tokens)[None]
    hidden = reference.hidden_states(spec, weights, ids, len(tokens), progress=job.progress)
    logits: Floats = reference.logits(spec, weights, hidden[:, -rows:])[0].numpy()
    return logits


def _theirs(loaded: Loaded, tokens: Ids, rows: int) -> Floats:
    ids = torch.from_numpy(tokens)[None]
    logits: Floats = loaded.run(lambda m: m(ids, use_cache=False, logits_to_keep=rows).logits[0])
    return logits[-rows:]


def _hold_long_texts(verdict: Verdict, loaded: Loaded, tokens: Ids) -> None:
    """Past each window, ours or transformers', and past the length at which RoPE changes."""
    job, spec = verdict.job, verdict.job.params.spec
    config = loaded.model.config.get_text_config()
    edges = {*spec.windows_used, getattr(config, "sliding_window", 0), _unchanged_up_to(spec)}
    longest = min(spec.longest, getattr(config, "max_position_embeddings", spec.longest))
    for edge in sorted(each for each in edges if each and len(tokens) - _PAST < each < longest):
        text = np.resize(tokens, min(edge + _PAST, spec.longest))
        if multiplications(spec, len(text)) > _AFFORDABLE or len(text) > 16 * _PROBE:
            left = f"texts past {edge} tokens against transformers, which take too long"
            verdict.not_checked.append(left)
            return
        what = f"the logits past position {edge}"
        verdict.same_outputs(_ours(job, text, _PAST), _theirs(loaded, text, _PAST), what)


def _encodings(ours: Tokenizer) -> Iterator[Encoding]:
    def chatted(theirs: Any) -> list[int] | None:
        options = {"add_generation_prompt": True, "strftime_now": _TODAY.strftime}
        has_one = theirs.chat_template
        return theirs.apply_chat_template([*CHAT], **options)["input_ids"] if has_one else None

    yield from plain_encodings(ours.encode)
    # A text that is to be continued has no closing token.
    opened = ours.opened(ours.encode("one"))
    yield Encoding("one", opened, lambda theirs: theirs.encode("one")[: len(opened)], True)
    with contextlib.suppress(InputError):  # verify-ids says why there is no chat
        chat = ours.chat(CHAT, True, now=_TODAY)
        yield Encoding(chat, ours.encode(chat), chatted)


@torch.no_grad()
def judge(job: Job[Judging]) -> dict[str, Any]:
    """Writes the probe's tokens.npy and logits.npy. The subject is the tokenizer's `Shipment`."""
    spec, verdict = job.params.spec, Verdict(job)
    shipment: Shipment | None = job.params.subject
    ids = np.random.default_rng(0).integers(0, spec.vocab_size, _PROBE).tolist()
    if shipment:
        source, main = job.files["tokenizer"], shipment.main_file
        tokenizer = Tokenizer(source, main, convert(source, main, shipment.built_by)[0])
        ids = tokenizer.opened(tokenizer.encode(PLAIN_ENGLISH))
        verdict.hold_ids(source, list(_encodings(tokenizer)))
    tokens = np.array(ids[: min(_PROBE, _unchanged_up_to(spec))], np.int64)
    logits = _ours(job, tokens, len(tokens))
    check = f"the float model's logits on {len(tokens)} tokens are those of transformers"
    with verdict.on("the float model", check):
        loaded = verdict.model("AutoModelForCausalLM")
        verdict.same_outputs(logits, logits := _theirs(loaded, tokens, len(tokens)), "the logits")
        _hold_long_texts(verdict, loaded, tokens)
    np.save(job.out / "tokens.npy", tokens)
    np.save(job.out / "logits.npy", logits)
    return verdict.result()
