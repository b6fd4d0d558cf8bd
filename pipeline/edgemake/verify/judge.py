"""What every task's judge does: ask transformers, and fail the build if it disagrees."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.families.common.pooled import Pooled
from edgemake.formats.discover import PREPROCESSORS, Files, bare
from edgemake.graph.builder import Builder
from edgemake.graph.ops import Part
from edgemake.graph.spec import Floats
from edgemake.interpreter.operations import Interpreter
from edgemake.interpreter.reference import Reader, run_part
from edgemake.tokenizer.files import read_settings
from edgemake.verify import transformers_model
from edgemake.verify.ids import TEXTS
from edgemake.verify.judge_steps import Judging, config_name
from edgemake.verify.transformers_model import CannotJudgeError, asking

# Of the outputs' spread. Float32 sums in another order stay below a tenth of it.
_TOLERANCE = 2e-3
# Capitals, accents and Chinese: what a tokenizer's settings change.
PLAIN_WORDS = ("Hello World, said the Old man", "Où est le café", "你好世界")


@dataclass(frozen=True)
class Encoding:
    """edgemake's `ids` for a text. `ask` gets them from transformers' tokenizer, or gives None."""

    text: object
    ids: list[int]
    ask: Callable[[Any], list[int] | None]
    is_plain: bool = False


def plain_encodings(encode: Callable[[str], list[int]]) -> list[Encoding]:
    """Of texts without special tokens."""

    def ask(text: str, theirs: Any) -> list[int]:
        return list(theirs.encode(text, add_special_tokens=False))

    texts = (*PLAIN_WORDS, *TEXTS)
    return [Encoding(t, encode(t), functools.partial(ask, t), t in PLAIN_WORDS) for t in texts]


@dataclass
class Verdict:
    """What the judge adds to the manifest's `verified`."""

    job: Job[Judging]
    checks: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def on(self, subject: str, check: str) -> Iterator[None]:
        """`check` holds if the block ends. If transformers cannot say, `subject` is unchecked."""
        try:
            yield
        except CannotJudgeError as reason:
            self.not_checked.append(f"{subject} against transformers, as {reason}")
        else:
            self.checks.append(check)

    def same_outputs(self, ours: Floats, theirs: Floats, what: str) -> None:
        """Each row on its own, so that a fault in a few positions is not averaged away."""
        message = f"edgemake reads this checkpoint otherwise than transformers: {what} differ"
        fix = (
            "if the family is a plugin's, correct it until check_family passes; otherwise state "
            "the setting that the model was trained with in params, and report this"
        )
        if ours.shape != theirs.shape:
            _fail(
                message, fix, f"They have the shape {list(ours.shape)}, not {list(theirs.shape)}."
            )
        ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (ours, theirs))
        spread = float(theirs.std()) if theirs.size > 1 else 1.0
        error = max(np.sqrt(np.square(a - b).mean()) for a, b in zip(ours, theirs, strict=True))
        if not (error := error / max(spread, 1e-6)) <= _TOLERANCE:
            detail = f"In float, their relative error is {error:.3g}, where {_TOLERANCE} passes."
            _fail(message, fix, detail)

    def same_ids(self, text: object, ours: Sequence[int], theirs: Sequence[int]) -> None:
        if (ours := list(ours)) != (theirs := list(theirs)):
            at = next(i for i in range(len(ours) + 1) if ours[i : i + 1] != theirs[i : i + 1])
            _fail(
                "edgemake reads this tokenizer otherwise than transformers: the ids differ",
                "save the tokenizer with AutoTokenizer's save_pretrained, name that folder in "
                "source.tokenizer, and report this",
                f"For {str(text)[:200]!r}, from token {at} on, it gives {ours[at : at + 8]}, "
                f"not {theirs[at : at + 8]}.",
            )

    def model(self, auto_class: str) -> transformers_model.Loaded:
        params, files = self.job.params, self.job.files
        if params.excuse:
            raise CannotJudgeError(params.excuse)
        given = {**files["configs"], **files["weights"]}
        return transformers_model.load_model(given, params.overrides, auto_class)

    def process(self, class_name: str, *inputs: Any, **options: Any) -> Any:
        """What a feature extractor or a processor makes of the inputs."""
        configs = {n: path for n, path in self.job.files["configs"].items() if n in PREPROCESSORS}
        files = {**configs, **self.files_with_config(self.job.files["source"])}
        if not configs:
            raise CannotJudgeError(f"there is no {PREPROCESSORS[0]}")
        # Without torchvision this is the only backend, and the other resizes otherwise.
        processor = transformers_model.load_from(files, class_name, backend="pil")
        with asking():
            return processor(*inputs, **options)

    def token_states(self, inputs: Sequence[Any]) -> Floats:
        """What edgemake's float model of whole texts pools, for one call's inputs."""
        spec, b = self.job.params.spec, Builder()
        assert isinstance(spec, Pooled)
        b.output("x", spec.last_states(b.input("x", spec.dim)))
        return self._ending_in(b.part(), inputs)

    def head_logits(self, inputs: Sequence[Any]) -> Floats:
        """A reranker's score, without the sigmoid that sentence-transformers may add."""
        spec: Any = self.job.params.spec
        return self._ending_in(replace(spec, score="logit").parts[-1], inputs)

    def _ending_in(self, last: Part, inputs: Sequence[Any]) -> Floats:
        spec = self.job.params.spec
        interpreter = Interpreter(Reader(open_weights(self.job.files["weights"], spec)))
        values = dict(zip(spec.inputs, map(torch.from_numpy, inputs), strict=True))
        for part in (*spec.parts[:-1], last):
            values |= run_part(part, interpreter, values)
        output: Floats = values[last.outputs[0]].numpy()
        return output

    def files_with_config(self, source: Files) -> Files:
        """transformers chooses a tokenizer's class by the model's config too."""
        config = config_name(configs := self.job.files["configs"])
        return {**source, **({"config.json": configs[config]} if config else {})}

    def hold_ids(self, source: Files, texts: Sequence[Encoding]) -> None:
        """Holds edgemake's ids to those of transformers' tokenizer for the files `source`.

        transformers rebuilds a tokenizer by the rules of its class, which may lack one that the
        model was trained with, such as SmolLM2's for digits. So tokenizer.json's own ids pass too,
        except on plain words: there a difference comes from a setting that was stated for it.
        """
        names, named = set(map(bare, source)), read_settings(source).tokenizer_class
        load = functools.cache(
            functools.partial(transformers_model.load_from, self.files_with_config(source))
        )
        with self.on("the tokenizer", "transformers' tokenizer gives the model's own ids"):
            if not (named or names & {"tokenizer.json", "vocab.json"}):
                raise CannotJudgeError("no file names the tokenizer's class")
            for each in texts:
                with asking():
                    ids = each.ask(load("AutoTokenizer"))
                    may_stand = "tokenizer.json" in names and not (named and each.is_plain)
                    if may_stand and ids not in (None, each.ids):
                        of_file = each.ask(load("TokenizersBackend"))
                        if of_file not in (ids, each.ids):
                            raise CannotJudgeError("its class and tokenizer.json give other ids")
                        ids = of_file
                self.same_ids(each.text, each.ids, each.ids if ids is None else ids)

    def hold_plain_texts(self, encode: Callable[[str], list[int]]) -> None:
        """`encode` adds no special token."""
        self.hold_ids(self.job.files["source"], plain_encodings(encode))

    def hold_whole_texts(
        self, encode: Callable[..., Sequence[int]], prompt: str, limit: int
    ) -> None:
        """`encode` takes a text or a pair, puts `prompt` first and cuts at `limit` tokens."""

        def ask(texts: Sequence[str], theirs: Any) -> list[int]:
            given = [prompt + texts[0], *texts[1:]]
            given = [text.lower() for text in given] if self.job.params.lower_case else given
            return list(theirs(*given, truncation=True, max_length=limit)["input_ids"])

        plain = [(text,) for text in PLAIN_WORDS]
        given = [*plain, PLAIN_WORDS[:2], *((text,) for text in TEXTS)]
        found = (Encoding(t, [*encode(*t)], functools.partial(ask, t), t in plain) for t in given)
        self.hold_ids(self.job.files["source"], list(found))

    def result(self) -> dict[str, Any]:
        return {"checks": self.checks, "not_checked": self.not_checked}


def _fail(message: str, fix: str, detail: str) -> NoReturn:
    raise VerificationError(Problem(f"verification failed: {message}", fix, detail))
