"""Texts as `forward`'s inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgemake.tokenizer.whole import open_tokenizer


@dataclass(frozen=True)
class Feed:
    """One call's inputs, by name. `cut` says that its text was longer than the model's limit."""

    inputs: Mapping[str, list[int]]
    cut: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.inputs["tokens"]


class Codec:
    """A shipped tokenizer, with the prompts that go before a text of each role."""

    def __init__(self, path: Path, longest: int, prompts: Mapping[str, str]) -> None:
        self.prompts, self._tokenizer = prompts, open_tokenizer(path.name, path)
        self._tokenizer.enable_truncation(longest)

    def feed(self, text: str, *, role: str = "") -> Feed:
        return self._encode(self.prompts.get(role, self.prompts.get("", "")) + text)

    def pair(self, first: str, second: str) -> Feed:
        return self._encode(self.prompts.get("", "") + first, second)

    def _encode(self, *texts: str) -> Feed:
        # JSON and the command line can hold half a surrogate pair.
        found = self._tokenizer.encode(*(text.encode(errors="replace").decode() for text in texts))
        inputs = {"tokens": found.ids, "attention_mask": found.attention_mask}
        types = {"token_type_ids": found.type_ids} if texts[1:] else {}
        return Feed(inputs | types, bool(found.overflowing))
