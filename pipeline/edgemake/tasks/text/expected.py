"""A language model's expected.json: the start of its reply to the question in USAGE.md."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any

from edgemake.engine.step import Job, Stage, Step
from edgemake.graph.spec import ModelSpec
from edgemake.linker.target import Upstream
from edgemake.tasks.common.expected import is_sure
from edgemake.tasks.common.prompting import Gated
from edgemake.tasks.common.usage import OPENING, QUESTION
from edgemake.tokenizer.for_apps import OTHER_DAY
from edgemake.tokenizer.load import load_tokenizer

_TOKENIZERS = ("tokenizers", "sentencepiece", "tiktoken", "jinja2")
_REPLY = Stage("reference", f"{__name__}:reply", ("torch", "numpy", *_TOKENIZERS), loads="torch")
_END = Stage("usage", f"{__name__}:end", light=True)
_TOKENS, _READS = 4, 600_000_000  # every token after the first reads all the weights again


@dataclass(frozen=True)
class ReplyParams:
    spec: ModelSpec
    context: int
    gated: Gated


def expected_step(params: ReplyParams, eos_ids: tuple[int, ...], upstream: Upstream) -> Step:
    """In two steps, so that other stop ids do not run the model again."""
    like = upstream.reference
    written = Step(_REPLY, params, like.inputs, "reply", like.memory)
    return Step(_END, eos_ids, {"reply": written}, "reply")


def reply(job: Job[ReplyParams]) -> dict[str, Any]:
    """`texts` has the reply's text before each of its `tokens`, and after the last."""
    import torch

    from edgemake.checkpoint.weights import open_tensors
    from edgemake.interpreter import reference

    spec, gated, shipped = job.params.spec, job.params.gated, job.results["tokenizer"]
    tokenizer = load_tokenizer(job.files["tokenizer"][shipped["file"]])
    chat, case = gated.converses(tokenizer), dict[str, Any]()
    case["input"] = {"prompt": QUESTION if chat else OPENING}
    text = gated.prompt(tokenizer, QUESTION, OTHER_DAY) if chat else OPENING
    if chat and text != gated.prompt(tokenizer, QUESTION):
        case["input"]["date"] = OTHER_DAY.isoformat(timespec="minutes")
    if form := shipped["prompt"]["unicode_form"]:
        text = unicodedata.normalize(form, text)
    ids = tokenizer.encode(text) if chat else tokenizer.opened(tokenizer.encode(text))
    if (room := job.params.context - len(ids)) < 1 or max(ids) >= spec.vocab_size:
        return {"case": None}
    weights, tokens = open_tensors(job.files["tensors"], spec), list[int]()
    size = sum(map(math.prod, spec.shapes().values()))
    with torch.no_grad():
        for _ in range(min(room, _TOKENS, max(1, _READS // size))):
            fed = torch.tensor([ids + tokens])
            hidden = reference.hidden_states(spec, weights, fed, job.params.context)
            if not is_sure(logits := reference.logits(spec, weights, hidden[0, -1:]).numpy()):
                break
            tokens.append(int(logits.argmax()))
    starts = (tokens[:count] for count in range(len(tokens) + 1))
    texts = ["".join(tokenizer.stream(each, continuing=not chat)) for each in starts]
    texts = [each.strip() if chat else each.rstrip() for each in texts]
    return {"case": case | {"fed": text, "ids": ids}, "tokens": tokens, "texts": texts}


def end(job: Job[tuple[int, ...]]) -> dict[str, Any]:
    if not (written := job.results["reply"])["case"]:
        return {"expected": None}
    stop = next((at for at, token in enumerate(written["tokens"]) if token in job.params), -1)
    return {"expected": written["case"] | {"text": written["texts"][stop]}}
