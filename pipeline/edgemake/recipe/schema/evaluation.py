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
        "Score the file on eval.text, and not only on the short probe. A gate that needs a score "
        "turns this on.",
        False,
    )
    text: str | None = doc(
        "The text to score, as plain text or JSONL. With null, a bundled text is used.",
        None,
        path=True,
    )
    tokens: int = doc("How many tokens of the text to score.", 2048, minimum=2)
    window: int = doc("The text is scored in separate windows of this many tokens.", 512, minimum=2)
    examples: str | None = doc(
        "Your own inputs with their right answers. Each task's guide shows the form.",
        None,
        path=True,
    )
    match: Literal["exact", "contains", "json"] = doc(
        "How an answer must match the wanted one.", "exact"
    )
    template: bool = doc("Put an example's bare prompt through the chat template.", True)
    max_new_tokens: int | None = doc(
        "An answer is cut after this many tokens. With null, the limit is twice the wanted "
        "answer's length, plus 32.",
        None,
        minimum=1,
    )
    tasks: tuple[str, ...] = doc(
        "lm-eval tasks to run, as names or as the project's task files.", ()
    )
    limit: int | None = doc("Use at most this many examples of each lm-eval task.", None, minimum=1)


@dataclass(frozen=True)
class Gates:
    max_size_mb: float | None = doc(
        "The largest size of the model's file, in 10^6 bytes.", None, minimum=0
    )
    max_kl: float | None = doc("The largest KL from the float model, in nats.", None, minimum=0)
    max_dropped_mass: float | None = doc(
        "The largest mean probability that the float model may put on the tokens that were cut "
        "from the vocabulary.",
        None,
        minimum=0,
    )
    max_perplexity: float | None = doc("The largest perplexity on eval.text.", None, minimum=0)
    min_exact_match: float | None = doc(
        "The lowest share of your examples that must be answered rightly.", None, minimum=0
    )
    min_agreement: float | None = doc(
        "The lowest share of answers that must equal the float model's.", None, minimum=0
    )
    max_answer_kl: float | None = doc(
        "The largest KL on the tokens of your examples' answers.", None, minimum=0
    )
    min_cosine: float | None = doc(
        "The lowest mean cosine between the file's vectors and the float model's.", None, minimum=0
    )
    min_recall: float | None = doc(
        "The lowest share of your queries whose own document must rank first.", None, minimum=0
    )
    max_wer: float | None = doc(
        "The largest word error rate against your transcripts.", None, minimum=0
    )
    max_wer_to_float: float | None = doc(
        "The largest word error rate against the float model's transcripts.", None, minimum=0
    )
    min_accuracy: float | None = doc(
        "The lowest share of your examples that must get the right label.", None, minimum=0
    )
    min_f1: float | None = doc(
        "The lowest F1 score for the entities in your examples.", None, minimum=0
    )
    max_relative_error: float | None = doc(
        "The largest error in a module's outputs, as a share of the size of the float outputs.",
        None,
        minimum=0,
    )
    require: tuple[str, ...] = doc("Limits on any metric, such as arc_easy.acc>=0.5.", ())
    runtime: _Runtime | str | None = doc(
        "A runtime that must load the file: a name, a YAML profile, an .aar, .apk or .so.",
        None,
        path=True,
    )
