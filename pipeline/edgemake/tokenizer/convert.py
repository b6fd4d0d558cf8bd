"""Any tokenizer as the tokenizer.json that transformers would tokenize with, where there is one."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from edgemake.formats.discover import Files
from edgemake.formats.faults import damaged
from edgemake.formats.flat.tokenizer import BOS, EOS, NEVER, FlatTokenizer, read_pieces
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.files import Settings, kind_of, read_settings, read_text

SPACE = "▁"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBE = "Once upon a time,  there were 1234 ﬁne cafés\n\n\tin 東京 𝄞. "


def parse(name: str, text: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower class
        raise damaged(name, f"the tokenizers library cannot load it ({error})") from error
    tokenizer.no_truncation()  # training leaves these two in the file
    tokenizer.no_padding()
    return tokenizer


def convert(files: Files, main: str, prepend: str | None = None) -> tuple[Any, str | None]:
    """A tokenizer of the tokenizers library, and the file's text if it is that one already.

    None for tiktoken, and for SentencePiece models that the library cannot hold exactly.
    `prepend` is `TokenizerInfo`'s.
    """
    path, settings, text = files[main], read_settings(files), None
    match kind_of(main, path):
        case "huggingface" if vocabularies.is_split(main):
            tokenizer = _from_merges(files, main, settings)
        case "huggingface":
            tokenizer = parse(main, text := read_text(main, path))
            if '"added_token":' in text and vocabularies.inlined_tokens(json.loads(text)):
                return tokenizer, text  # from an artifact: its config has been applied
        case "llama2c":
            tokenizer = _from_llama2c(path)
        case "sentencepiece" if converted := _from_sentencepiece(main, path, settings):
            tokenizer = converted
        case _:
            return None, None
    changes = [_add_tokens(tokenizer, settings), _open_with_bos(tokenizer, settings)]
    if prepend:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
    return tokenizer, None if prepend or any(changes) else text


def _add_tokens(tokenizer: Tokenizer, settings: Settings) -> bool:
    """tokenizer_config.json has the last word on added tokens. Says whether that changes any."""
    known, size = tokenizer.get_added_tokens_decoder(), tokenizer.get_vocab_size()
    changed = []
    for number, stated in sorted(settings.added.items()):
        old = known.get(number) or AddedToken(stated["content"], special=True)
        flags = {flag: bool(stated.get(flag, getattr(old, flag))) for flag in _FLAGS}
        token = AddedToken(stated["content"], **flags)
        fits = number >= size or tokenizer.id_to_token(number) == token.content
        if fits and token != known.get(number):
            changed.append(token)
    tokenizer.add_tokens(changed)
    return bool(changed)


def _open_with_bos(tokenizer: Tokenizer, settings: Settings) -> bool:
    """The runner adds a BOS only by way of the post-processor, and with it any EOS that training
    left there. So that is made to add the BOS, if texts have one, and nothing else."""
    plain, whole = (tokenizer.encode("a", add_special_tokens=s).ids for s in (False, True))
    lead = whole[:1] if whole[:1] != plain[:1] else []
    named = tokenizer.token_to_id(settings.named.get("bos_token", "<s>"))
    if settings.adds_bos is False:
        lead = []
    elif settings.adds_bos and not lead and named is not None:
        lead = [named]
    if whole != lead + plain:
        tokenizer.post_processor = _opening(tokenizer, lead[0]) if lead else None
    return bool(whole != lead + plain)


def _opening(tokenizer: Tokenizer, bos: int) -> Any:
    text = tokenizer.id_to_token(bos)
    return processors.TemplateProcessing(single=[text, "$A"], special_tokens=[(text, bos)])


def _from_merges(files: Files, main: str, settings: Settings) -> Tokenizer:
    """vocab.json and merges.txt: byte-level BPE, with the pattern of the tokenizer's class."""
    tokenizer = parse(main, json.dumps(vocabularies.read_split(files, main, settings)))
    pattern = vocabularies.split_pattern(settings)
    last = pre_tokenizers.ByteLevel(bool(settings.prefix_space), use_regex=not pattern)
    tokenizer.pre_tokenizer, tokenizer.decoder = last, decoders.ByteLevel()
    if pattern:
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, last])
    return tokenizer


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
