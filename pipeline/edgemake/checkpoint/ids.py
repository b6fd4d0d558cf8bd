"""The ids that begin and end a text, checked against the model and its tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgemake.checkpoint.load import Checkpoint
from edgemake.errors import InputError, Problem
from edgemake.families import FAMILIES
from edgemake.formats.faults import some
from edgemake.tokenizer.conversations import WITH_TOOLS
from edgemake.tokenizer.info import TokenizerInfo

_ANSWER = "An answer."
_CHAT = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _ANSWER}]


def resolve_ids(
    checkpoint: Checkpoint, bos_id: int | None, eos_ids: Sequence[int] | None
) -> tuple[int | None, tuple[int, ...], list[Problem]]:
    """The recipe's ids, or else the checkpoint's own, with what is wrong with them."""
    if not checkpoint.spec.continues_text:  # no recipe states them, and its reader has checked them
        return checkpoint.bos_id, checkpoint.eos_ids, []
    tokenizer = checkpoint.tokenizer
    bos = checkpoint.bos_id if bos_id is None else bos_id
    eos = checkpoint.eos_ids if eos_ids is None else tuple(eos_ids)
    problems = [
        *_check(checkpoint, "bos_id", () if bos is None else (bos,), bos_id is not None),
        *_check(checkpoint, "eos_ids", eos, eos_ids is not None),
        *_past_the_model(tokenizer),
    ]
    if tokenizer and None not in (bos, tokenizer.bos_id) and bos != tokenizer.bos_id:
        if not any(problem.key == "metadata.bos_id" for problem in problems):
            problems += _other_bos(tokenizer, bos, bos_id is not None)
        bos = tokenizer.bos_id if tokenizer.opens and bos_id is None else bos
    if not eos:
        message = "there is no eos id, so generation stops only at its length limit"
        key = "metadata.eos_ids"
        problems.append(Problem(message, f"set {key}", key=key, severity="warning"))
    elif tokenizer:
        eos = _with_end_of_turn(tokenizer, eos, eos_ids is not None, problems)
    return bos, eos, problems


def _other_bos(tokenizer: TokenizerInfo, bos: int | None, stated: bool) -> Iterator[Problem]:
    key, own = "metadata.bos_id", tokenizer.bos_id
    if own is not None and (tokenizer.opens or "bos_token" in tokenizer.settings.named):
        subject = key if stated else "the config's bos_token_id"
        effect = "opens a prompt with the tokenizer's" if tokenizer.opens else "adds neither"
        yield Problem(
            f"{subject} is {bos}, but the tokenizer's BOS is {tokenizer.special[own]} ({own})",
            f"set {key} to {own}, or correct the tokenizer's files",
            f"ExecuTorch's runner {effect}.",
            key,
            severity="warning",
        )


def _check(
    checkpoint: Checkpoint, name: str, ids: Sequence[int], stated: bool
) -> Iterator[Problem]:
    key, size, tokenizer = f"metadata.{name}", checkpoint.spec.vocab_size, checkpoint.tokenizer
    single = name == "bos_id"

    def shown(values: Sequence[int]) -> str:
        return str(values[0]) if single else str(list(values))

    def choices(source: Checkpoint | TokenizerInfo | None) -> list[int]:
        found = ([source.bos_id] if single else source.eos_ids) if source else ()
        return [token for token in found if token is not None and token < size]

    own, of_tokenizer = choices(checkpoint), choices(tokenizer)
    right = (own if stated else []) or of_tokenizer
    fix = f"set {key} to {shown(right)}" if right else f"set {key} to this model's own ids"
    if stated and own:
        fix = f"remove {key} to use the checkpoint's, or set it to {shown(own)}"
    elif not right and size == 32000:
        fix += f"; models of that many tokens usually have {shown([1 if single else 2])}"
    subject = key if stated else f"the checkpoint's {name}"
    hints = []
    if tokenizer and of_tokenizer:
        hints.append(f"this tokenizer's {tokenizer.special[of_tokenizer[0]]} is {of_tokenizer[0]}")
    if outside := [token for token in ids if not 0 <= token < size]:
        for owner, block in {
            o: b for f in FAMILIES.values() for o, b in f.SPECIAL_IDS.items()
        }.items():
            if all(token in block for token in outside):
                said = f"is {owner}'s id" if len(outside) == 1 else f"are {owner}'s ids"
                hints.insert(0, f"{', '.join(map(str, outside))} {said}")
        message = f"{subject} is {shown(ids)}, but this model has {size} tokens"
        yield Problem(message, fix, "; ".join(hints) + "." if hints else None, key)
    elif tokenizer and of_tokenizer and not set(ids) & tokenizer.special.keys() and ids:
        message = f"{subject} is {shown(ids)}, which is not a special token of the tokenizer"
        yield Problem(message, fix, f"T{hints[0][1:]}.", key, severity="warning")


def _rendered(tokenizer: TokenizerInfo, chat: Sequence[Mapping[str, Any]], **options: Any) -> str:
    from edgemake.tokenizer.chat import render

    ids = {"bos_token": tokenizer.bos_id, "eos_token": next(iter(tokenizer.eos_ids), None)}
    named = {key: tokenizer.special[token] for key, token in ids.items() if token is not None}
    assert tokenizer.settings.template is not None
    return render(
        tokenizer.settings.template, chat, named | {**tokenizer.settings.named}, **options
    )


def _past_the_model(tokenizer: TokenizerInfo | None) -> list[Problem]:
    """An added token that is not shipped would reach the model as its letters."""
    if not (tokenizer and tokenizer.limit and tokenizer.settings.template):
        return []
    text = ""
    for chat, arguments in (
        ([*_CHAT, _CHAT[0]], {}),
        ([{"role": "system", "content": "A rule."}, _CHAT[0]], {}),
        (WITH_TOOLS.messages, WITH_TOOLS.arguments),
    ):
        with suppress(InputError):  # a template may refuse a role
            text += _rendered(tokenizer, chat, prompt=True, arguments=arguments)
    past = [word for token, word in tokenizer.special.items() if token >= tokenizer.limit]
    if not (used := [word for word in past if word in text]):
        return []
    message = f"the chat template uses {some(used)}, past the model's {tokenizer.limit} tokens"
    fix = "resize the model's embeddings and train them, or give the template it was trained with"
    return [Problem(message, fix, key="source.tokenizer")]


def _with_end_of_turn(
    tokenizer: TokenizerInfo, eos: tuple[int, ...], stated: bool, problems: list[Problem]
) -> tuple[int, ...]:
    """Configs often name only the end of a document. The token that ends a turn joins it."""
    if not tokenizer.settings.template:
        return eos
    try:
        after = _rendered(tokenizer, _CHAT, prompt=False).partition(_ANSWER)[2].lstrip()
        if not after:  # then the opening of the next turn ends it
            text = _rendered(tokenizer, [*_CHAT, _CHAT[0]], prompt=False)
            after = text.partition(_ANSWER)[2].lstrip()
    except InputError as error:
        message = f"{error.problems[0].message}; its end-of-turn token is not checked"
        problems.append(Problem(message, error.problems[0].fix, severity="warning"))
        return eos
    special, key = tokenizer.special, "metadata.eos_ids"
    found = [token for token, word in special.items() if word.strip() and after.startswith(word)]
    end = max(found, key=lambda token: len(special[token]), default=None)
    if end is None or end in eos or end >= (tokenizer.limit or tokenizer.size):
        return eos
    ends = f"the chat template ends a turn with {special[end]} ({end})"
    if not stated:
        problems.append(Problem(f"{ends}, so that is an eos id too", key=key, severity="note"))
        return (*eos, end)
    fix, detail = f"set {key} to {[*eos, end]}", "In a chat, the model would go on past its answer."
    problems.append(Problem(f"{ends}, which is not an eos id", fix, detail, key, None, "warning"))
    return eos
