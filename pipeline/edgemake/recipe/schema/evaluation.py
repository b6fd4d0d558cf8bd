"""The `eval` and `gates` sections of a recipe."""

from dataclasses import dataclass
from typing import Literal

from edgemake.recipe.schema.fields import doc

_Runtime = Literal[
    "host",
    "android",
    "android-qnn",
    "android-vulkan",
    "ios",
    "react-native",
    "react-native-android",
    "react-native-ios",
]


@dataclass(frozen=True)
class Eval:
    enabled: bool = doc("Score the artifact. A gate on KL or perplexity does so too.", False)
    text: str | None = doc("Plain text or JSONL; null takes the bundled text.", None, path=True)
    tokens: int = doc("How many tokens of the text to score.", 2048, minimum=2)
    window: int = doc("Tokens in each independent window.", 512, minimum=2)


@dataclass(frozen=True)
class Gates:
    max_size_mb: float | None = doc("Largest model file, in 10^6 bytes.", None, minimum=0)
    max_kl: float | None = doc("Largest KL from the float model, in nats.", None, minimum=0)
    max_perplexity: float | None = doc("Largest perplexity.", None, minimum=0)
    runtime: _Runtime | str | None = doc(
        "A runtime that must load the file: a name, a YAML profile, an .aar, .apk or .so.",
        None,
        path=True,
    )
