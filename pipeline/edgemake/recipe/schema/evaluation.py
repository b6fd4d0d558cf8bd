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
    enabled: bool = doc(
        "Score the artifact in full. A gate that needs a score turns this on.", False
    )
    text: str | None = doc("Plain text or JSONL; null takes the bundled text.", None, path=True)
    tokens: int = doc("How many tokens of the text to score.", 2048, minimum=2)
    window: int = doc("Tokens in each independent window.", 512, minimum=2)
    examples: str | None = doc(
        "Inputs with their wanted answers, as the task reads them.", None, path=True
    )
    match: Literal["exact", "contains", "json"] = doc(
        "How an answer must match the wanted one.", "exact"
    )
    template: bool = doc("Put an example's bare prompt through the chat template.", True)
    max_new_tokens: int | None = doc(
        "Most tokens of an answer; null is twice the wanted answer's, plus 32.", None, minimum=1
    )
    tasks: tuple[str, ...] = doc("lm-eval's tasks: names, or the project's task files.", ())
    limit: int | None = doc("Most examples of each lm-eval task.", None, minimum=1)


@dataclass(frozen=True)
class Gates:
    max_size_mb: float | None = doc("Largest model file, in 10^6 bytes.", None, minimum=0)
    max_kl: float | None = doc("Largest KL from the float model, in nats.", None, minimum=0)
    max_dropped_mass: float | None = doc(
        "Largest probability on the tokens cut from the vocabulary.", None, minimum=0
    )
    max_perplexity: float | None = doc("Largest perplexity.", None, minimum=0)
    min_exact_match: float | None = doc("Least share of right answers.", None, minimum=0)
    min_agreement: float | None = doc(
        "Least share of answers that equal the float model's.", None, minimum=0
    )
    max_answer_kl: float | None = doc("Largest KL on the answers' tokens.", None, minimum=0)
    min_cosine: float | None = doc("Least mean cosine to the float embeddings.", None, minimum=0)
    min_recall: float | None = doc(
        "Least share of queries whose own document comes first.", None, minimum=0
    )
    max_wer: float | None = doc("Largest word error rate on your transcripts.", None, minimum=0)
    max_wer_to_float: float | None = doc(
        "Largest word error rate against the float model's transcripts.", None, minimum=0
    )
    min_accuracy: float | None = doc("Least share of right labels.", None, minimum=0)
    min_f1: float | None = doc("Least F1 of the entities found.", None, minimum=0)
    max_relative_error: float | None = doc(
        "Largest error of plain tensors, relative to the float outputs.", None, minimum=0
    )
    require: tuple[str, ...] = doc("Limits on any metric, such as arc_easy.acc>=0.5.", ())
    runtime: _Runtime | str | None = doc(
        "A runtime that must load the file: a name, a YAML profile, an .aar, .apk or .so.",
        None,
        path=True,
    )
