"""The stage that writes a tokenizer in the form that ExecuTorch's C++ runner reads correctly.

The runner decodes one token at a time, so a Strip decoder would remove every space. It lacks
Metaspace. Its SentencePiece reads `</s>` in a prompt as four characters, and prints byte tokens
by their names, so such a model is also written as a tokenizer.json, where that is exact.
It samples as many logits as the tokenizer has tokens, so none may lie past the model's.
"""

import base64
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, processors

from edgemake.engine.task import Job
from edgemake.formats.discover import TOKENIZER_EXTRAS, bare
from edgemake.formats.faults import damaged
from edgemake.formats.flat.tokenizer import BOS, EOS, NEVER, FlatTokenizer, read_pieces
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.files import Settings, kind_of, read_settings, read_text

_JSON, _MODEL = "tokenizer.json", "tokenizer.model"
_SPACE = "▁"
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_FROM_MARK = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
_ONCE = {"type": "Replace", "pattern": {"Regex": f"\\A{_SPACE}[ {_SPACE}]"}, "content": _SPACE}
_WORDS = {
    "type": "Split",
    "pattern": {"Regex": f"{_SPACE}[^{_SPACE}]*"},
    "behavior": "Isolated",
    "invert": False,
}
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
_PROBE = "Once upon a time,  there were 1234 ﬁne cafés\n\n\tin 東京 𝄞. "


def ship(job: Job[Any]) -> dict[str, Any]:
    files, out = job.files["tokenizer"], job.out
    name = job.params.main_file
    path, settings = files[name], read_settings(files)
    for other in files.keys() - {name}:
        shutil.copyfile(
            files[other], out / (bare(other) if bare(other) in TOKENIZER_EXTRAS else _MODEL)
        )
    match kind_of(name, path):
        case "huggingface":
            text = _adapted(name, path, settings)
        case "llama2c":
            shutil.copyfile(path, out / "tokenizer.bin")
            text = _from_llama2c(path, settings)
        case "sentencepiece":
            shutil.copyfile(path, out / _MODEL)
            if not (converted := _from_sentencepiece(name, path, settings)):
                return {"file": _MODEL}
            text = converted
        case "tiktoken":
            ranks = vocabularies.read_ranks(name, path).items()
            lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
            (out / _MODEL).write_bytes(b"".join(lines))
            return {"file": _MODEL}
    if job.params.limit:
        text = _below(text, job.params.limit)
    (out / _JSON).write_bytes(text.encode())
    return {"file": _JSON}


def _below(text: str, limit: int) -> str:
    document = json.loads(text)
    model = document["model"]
    model["vocab"] = {token: number for token, number in model["vocab"].items() if number < limit}
    document["added_tokens"] = [token for token in document["added_tokens"] if token["id"] < limit]
    document["padding"] = None  # its token is the usual one to be added last
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _adapted(name: str, path: Path, settings: Settings) -> str:
    """The file as it is, unless the runner would misread it."""
    text, document = read_text(name, path), vocabularies.read_document(name, path, merges=False)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower class
        raise damaged(name, f"the tokenizers library cannot load it ({error})") from error
    parts = {part: vocabularies.steps(document.get(part)) for part in _LISTS}
    changed = {part: steps for part, steps in _for_runner(parts).items() if steps != parts[part]}
    bos = tokenizer.token_to_id(settings.named.get("bos_token", "<s>"))
    # The runner adds a BOS only by way of the post-processor.
    if settings.adds_bos and bos is not None and bos not in tokenizer.encode("").ids:
        _add_bos(tokenizer, bos)
    elif not changed:
        return text
    return _with(tokenizer, changed)


def _for_runner(parts: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    normalizer, splits = list(parts["normalizer"]), []
    for step in parts["pre_tokenizer"]:
        if step["type"] != "Metaspace":
            splits.append(step)
            continue
        prepends = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        normalizer += [_PREPEND, _ONCE, _TO_MARK] if prepends else [_TO_MARK]
        splits += [_WORDS] if step.get("split", True) else []
    decoder = [_FROM_MARK if s["type"] == "Metaspace" else s for s in parts["decoder"]]
    decoder = [step for step in decoder if step["type"] != "Strip"]
    return {"normalizer": normalizer, "pre_tokenizer": splits, "decoder": decoder}


def _with(tokenizer: Tokenizer, parts: Mapping[str, list[Any]]) -> str:
    document = json.loads(tokenizer.to_str())
    for part, steps in parts.items():
        document[part] = {"type": "Sequence", _LISTS[part]: steps} if steps else None
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _add_bos(tokenizer: Tokenizer, bos: int) -> None:
    text = tokenizer.id_to_token(bos)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[text, "$A"], special_tokens=[(text, bos)]
    )


def _from_sentencepiece(name: str, path: Path, settings: Settings) -> str | None:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    reference = vocabularies.read_sentencepiece(name, path)
    model = ModelProto.FromString(path.read_bytes())
    rules, trainer = model.normalizer_spec, model.trainer_spec
    if trainer.model_type != trainer.BPE or rules.precompiled_charsmap:
        return None
    if rules.remove_extra_whitespaces or trainer.treat_whitespace_as_suffix:
        return None
    texts = [piece.piece for piece in model.pieces]
    scores = [piece.score if piece.type == piece.NORMAL else NEVER for piece in model.pieces]
    whole = [p.piece for p in model.pieces if p.type in (p.CONTROL, p.UNKNOWN, p.USER_DEFINED)]
    if any(p.type == p.USER_DEFINED for p in model.pieces) and not settings.template:
        return None  # as added tokens they would gain a space; only a chat needs the other form
    text = _from_pieces(
        texts,
        scores,
        whole,
        reference.unk_id(),
        reference.bos_id(),
        rules.add_dummy_prefix,
        settings,
    )
    same = Tokenizer.from_str(text).encode(_PROBE, add_special_tokens=False).ids
    return text if same == reference.encode(_PROBE) else None


def _from_llama2c(path: Path, settings: Settings) -> str:
    pieces = FlatTokenizer(read_pieces(path)).pieces
    texts = [piece.text.replace(" ", _SPACE) for piece in pieces]
    texts[: EOS + 1] = whole = [text.strip("\n") for text in texts[: EOS + 1]]
    scores = [NEVER if i <= EOS else piece.score for i, piece in enumerate(pieces)]
    return _from_pieces(texts, scores, whole, 0, BOS, True, settings)


def _from_pieces(
    texts: Sequence[str],
    scores: Sequence[float],
    whole: Sequence[str],
    unknown: int,
    bos: int,
    prepend: bool,
    settings: Settings,
) -> str:
    """SentencePiece joins the neighbours whose join scores best: a list of merges in that order."""
    added = {number: text for number, text in settings.added.items() if number >= len(texts)}
    ids = {text: number for number, text in (*enumerate(texts), *added.items())}
    joins = sorted(
        (-score, ids[text], ids[text[:at]], text[:at], text[at:])
        for text, score in zip(texts, scores, strict=True)
        for at in range(1, len(text))
        if score > NEVER and text[:at] in ids and text[at:] in ids
    )
    merges = [join[3:] for join in joins]
    model = models.BPE(ids, merges, unk_token=texts[unknown], fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(
        [AddedToken(text, normalized=False) for text in (*whole, *added.values())]
    )
    if bos >= 0 and settings.adds_bos is not False:
        _add_bos(tokenizer, bos)
    decoder = [_FROM_MARK, {"type": "ByteFallback"}, {"type": "Fuse"}]
    return _with(tokenizer, {"normalizer": [_PREPEND] * prepend + [_TO_MARK], "decoder": decoder})
