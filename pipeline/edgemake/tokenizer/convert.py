"""Any tokenizer as the tokenizer.json that transformers would tokenize with, where there is one."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
)

from edgemake.formats.discover import Files
from edgemake.formats.faults import damaged
from edgemake.formats.flat.tokenizer import BOS, EOS, NEVER, FlatTokenizer, read_pieces
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.classes import as_loaded, read_loaded
from edgemake.tokenizer.files import Settings, kind_of, read_settings

SPACE = "▁"
_PROBE = "Once upon a time,  there were 1234 ﬁne cafés\n\n\tin 東京 𝄞. "


def parse(name: str, text: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower class
        raise damaged(name, f"the tokenizers library cannot load it ({error})") from error
    tokenizer.no_truncation()  # training leaves these two in the file
    tokenizer.no_padding()
    return tokenizer


def convert(files: Files, main: str, built_by: str | None = None) -> tuple[Any, dict[str, Any]]:
    """A tokenizer of the tokenizers library, and its tokenizer.json.

    None for tiktoken, and for SentencePiece models that the library cannot hold exactly.
    `built_by` is `TokenizerInfo`'s.
    """
    path, settings = files[main], read_settings(files)
    match kind := kind_of(main, path):
        case "huggingface":
            document = read_loaded(files, main, settings, built_by)
        case "llama2c":
            document = _with_config(_from_llama2c(path), settings, None)
        case "sentencepiece" if converted := _from_sentencepiece(main, path, settings):
            document = _with_config(converted, settings, built_by)
        case _:
            return None, {}
    tokenizer = parse(main, json.dumps(document))
    is_whole = kind == "huggingface" and not vocabularies.is_split(main)
    if _open_with_bos(tokenizer, settings, None if is_whole else settings.adds_bos):
        opening = tokenizer.post_processor
        document["post_processor"] = opening and json.loads(opening.__getstate__())
    return tokenizer, document


def _with_config(converted: Tokenizer, settings: Settings, built_by: str | None) -> dict[str, Any]:
    """The model's own special pieces stay whole. The config may rename a piece."""
    document = json.loads(converted.to_str())
    vocab = document["model"]["vocab"]
    names = {n: t["content"] for n, t in settings.added.items() if t["content"] not in vocab}
    merged = {text for a, b in document["model"]["merges"] for text in (a, b, a + b)}
    vocab = {text if text in merged else names.get(n, text): n for text, n in vocab.items()}
    own = {t["id"]: t for t in document["added_tokens"] if t["content"] in vocab}
    listed = {number: {**token, "normalized": False} for number, token in settings.added.items()}
    document |= {"added_tokens": [], "model": document["model"] | {"vocab": vocab}}
    return as_loaded(document, replace(settings, added=own | listed), built_by)


def _open_with_bos(tokenizer: Tokenizer, settings: Settings, adds_bos: bool | None) -> bool:
    """The runner adds a BOS only by way of the post-processor, and with it any EOS that training
    left there. So that is made to add the BOS, if texts have one, and nothing else."""
    plain, whole = (tokenizer.encode("a", add_special_tokens=s).ids for s in (False, True))
    lead = whole[:1] if whole[:1] != plain[:1] else []
    named = tokenizer.token_to_id(settings.named.get("bos_token", "<s>"))
    if adds_bos is False:
        lead = []
    elif adds_bos and not lead and named is not None:
        lead = [named]
    if whole != lead + plain:
        tokenizer.post_processor = _opening(tokenizer, lead[0]) if lead else None
    return bool(whole != lead + plain)


def _opening(tokenizer: Tokenizer, bos: int) -> Any:
    text = tokenizer.id_to_token(bos)
    return processors.TemplateProcessing(single=[text, "$A"], special_tokens=[(text, bos)])


def _from_sentencepiece(name: str, path: Path, settings: Settings) -> Tokenizer | None:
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
    ids = reference.unk_id(), reference.bos_id()
    tokenizer = _from_pieces(texts, scores, whole, *ids, rules.add_dummy_prefix)
    same = tokenizer.encode(_PROBE, add_special_tokens=False).ids == reference.encode(_PROBE)
    return tokenizer if same else None


def _from_llama2c(path: Path) -> Tokenizer:
    pieces = FlatTokenizer(read_pieces(path)).pieces
    texts = [piece.text.replace(" ", SPACE) for piece in pieces]
    texts[: EOS + 1] = whole = [text.strip("\n") for text in texts[: EOS + 1]]
    scores = [NEVER if i <= EOS else piece.score for i, piece in enumerate(pieces)]
    return _from_pieces(texts, scores, whole, 0, BOS, True)


def _from_pieces(
    texts: Sequence[str],
    scores: Sequence[float],
    whole: Sequence[str],
    unknown: int,
    bos: int,
    prepend: bool,
) -> Tokenizer:
    """SentencePiece joins the neighbours whose join scores best: a list of merges in that order."""
    ids = {text: number for number, text in enumerate(texts)}
    joins = sorted(
        (-score, ids[text], ids[text[:at]], text[:at], text[at:])
        for text, score in zip(texts, scores, strict=True)
        for at in range(1, len(text))
        if score > NEVER and text[:at] in ids and text[at:] in ids
    )
    merges = [join[3:] for join in joins]
    model = models.BPE(ids, merges, unk_token=texts[unknown], fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in whole])
    spaces = [normalizers.Prepend(SPACE)] * prepend + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(back)
    if bos >= 0:
        tokenizer.post_processor = _opening(tokenizer, bos)
    return tokenizer
