"""The stage that holds ExecuTorch's C++ tokenizer, on the shipped file, to the model's own ids."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import pytorch_tokenizers

from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem, VerificationError
from edgemake.formats.faults import some
from edgemake.runtime.native import native_output
from edgemake.tokenizer.convert import convert
from edgemake.tokenizer.files import kind_of
from edgemake.tokenizer.load import Shipment, Tokenizer

NATIVE = {
    "huggingface": pytorch_tokenizers.CppHFTokenizer,
    "sentencepiece": pytorch_tokenizers.CppSPTokenizer,
    "tiktoken": pytorch_tokenizers.CppTiktoken,
}
TEXTS = (
    "Hello, world! It's 2024: what is the capital of France? We'll see; I DON'T know.",
    "The quick brown fox jumps over the lazy dog, and it answers 1234567 times.",
    "Où est le café? Größe, niño, Łódź, İstanbul, tiếng Việt.",
    "Привет, мир! Γειά σου κόσμε. שלום עולם مرحبا بالعالم",
    "长高门，你好世界。東京へ行きます。안녕하세요, 세계!",
    "नमस्ते दुनिया, สวัสดีชาวโลก ৪২ ½",
    "Fine 🙂👍🏽 👨‍👩‍👧 🇫🇷 ❤️ “quoted” — €5…",
    "def f(x):\n    if x<=0x1F:\r\n\t\treturn {'a_b': [1, 2.5e-3]}  # done\n\n\n",
    " one  two   three        four \n five\xa0six ",
)
CHAT = (
    {"role": "user", "content": "Who are you?"},
    {"role": "assistant", "content": "A small model.\n\nAsk me  anything."},
    {"role": "user", "content": "What is 12 + 30?"},
)
AROUND = "{0}one {0} two\n{0}\n\n three{0}{0}four"


def _fail(name: str, text: str, got: Sequence[int], wanted: Sequence[int]) -> NoReturn:
    at = next(i for i in range(len(got) + 1) if got[i : i + 1] != wanted[i : i + 1])
    raise VerificationError(
        Problem(
            f"verification failed: ExecuTorch's tokenizer does not give {name}'s ids",
            "give another form of this tokenizer as source.tokenizer, and report this",
            f"For {text[:200]!r}, from token {at} on, it gives {got[at : at + 8]}, "
            f"not {wanted[at : at + 8]}.",
        )
    )


def _without(text: str, tokens: Iterable[str]) -> str:
    for token in sorted(tokens, key=len, reverse=True):
        text = text.replace(token, "")
    return text


def verify(job: Job[Shipment]) -> dict[str, Any]:
    source, shipped, main = job.files["source"], job.results["shipped"], job.params.main_file
    reference = Tokenizer(source, main, convert(source, main, job.params.built_by)[0])
    name, form = shipped["file"], shipped["prompt"]["unicode_form"]
    path = job.files["shipped"][name]
    kind, limit = kind_of(name, path), job.params.limit or reference.size
    added = {number: text for number, text in reference.added.items() if number < limit}
    texts, warnings, not_checked = list(TEXTS), [], []
    covered = "several scripts, emoji, code and runs of spaces"
    if reference.template:
        try:
            texts.append(reference.chat(CHAT))
            covered = f"a chat of two turns, {covered}"
        except InputError as error:
            not_checked.append(f"the ids of a chat, as {error.problems[0].message}")

    with native_output():
        native = NATIVE[kind]()
        try:
            native.load(str(path))
        except RuntimeError:
            message = f"verification failed: ExecuTorch's tokenizer cannot load {name}"
            fix = "give another form of this tokenizer as source.tokenizer"
            raise VerificationError(Problem(message, fix)) from None

        def encode(text: str, num_bos: int = 0) -> list[int]:
            try:
                return list(native.encode(text, num_bos, 0))
            except RuntimeError:
                return []

        # A token that the runner knows may still split its neighbours otherwise: that is told.
        inexact = []
        for number, token in added.items():
            around = AROUND.format(token)
            if encode(around) != reference.encode(around):
                if token not in shipped["demoted"] and number not in encode(token):
                    _fail(name, token, encode(token), [number])
                inexact.append(token)
        unshipped = [text for number, text in reference.added.items() if number >= limit]
        for text in (_without(text, inexact + unshipped) for text in texts):
            if (got := encode(text)) != (wanted := reference.encode(text)):
                _fail(name, text, got, wanted)
        got = encode("one", shipped["prompt"]["num_bos"]["plain"])
        if got != (wanted := reference.opened(reference.encode("one"))):
            _fail(name, "one", got, wanted)

    if inexact:
        warnings.append(
            f"ExecuTorch's tokenizer gives other ids than the model's own for text with "
            f"{some([repr(token) for token in inexact], 8)}. The app must keep that out of its "
            "prompts, or tokenize them with the checkpoint's tokenizer"
        )
    if kind == "sentencepiece" and reference.template:
        warnings.append(
            f"ExecuTorch reads a special token in a chat as plain text with {name}, which has no "
            "exact tokenizer.json. The app must tokenize chats with the checkpoint's tokenizer"
        )
    if form:
        not_checked.append(f"text that is not in {form}: the app must normalize a prompt to it")
    check = f"the C++ tokenizer gives the model's own ids on {covered}"
    around = f", and around {len(added) - len(inexact)} added tokens" if added else ""
    return {"checks": [check + around], "not_checked": not_checked, "warnings": warnings}
