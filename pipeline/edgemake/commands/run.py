"""`run`: generate text from an artifact."""

from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import EdgemakeError, InputError, Problem
from edgemake.formats.manifest import find_artifact, read_manifest
from edgemake.runtime.generate import TextRunner, sample
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer


@dataclass(frozen=True)
class Generated:
    """`stop` is "eos" or "length". `runner` says what computed the text."""

    text: str
    prompt_tokens: int
    new_tokens: int
    stop: str
    decode_tokens_per_s: float | None
    runner: str


def run(
    artifact: str | Path,
    prompt: str,
    *,
    chat: bool = False,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    tokenizer: str | Path | None = None,
) -> Generated:
    """Continue `prompt`, or with `chat` answer it. A .pte runs in ExecuTorch's C++ text runner."""
    if max_new_tokens < 1 or not 0 <= temperature <= 1:
        fix = "ask for at least one token, at a temperature from 0 to 1"
        raise InputError(Problem(f"cannot generate {max_new_tokens} tokens at {temperature}", fix))
    folder = find_artifact(artifact)
    described = read_manifest(folder)
    model, eos_ids = folder / described["model_file"], described["metadata"]["eos_ids"]
    if not (tokenizer or described["tokenizer_file"]):
        raise InputError(Problem(f"{folder} has no tokenizer", "give one with --tokenizer"))
    tokenizer_path = Path(tokenizer or folder / described["tokenizer_file"])
    for path in (model, tokenizer_path):
        if not path.is_file():
            raise InputError(
                Problem(f"{path} is not a file", "build or fetch it, or correct the path")
            )
    codec = load_tokenizer(tokenizer_path if tokenizer else folder)
    text = codec.chat([{"role": "user", "content": prompt}]) if chat else prompt
    ids, bos_id = codec.encode(text), described["metadata"]["bos_id"]
    bos = codec.adds_bos and bos_id is not None and ids[:1] != [bos_id]
    context = described["recipe"]["export"]["context_length"]
    room = context - len(ids) - bos
    if not ids or room < 1:
        message = (
            f"the prompt has {len(ids)} tokens, and this artifact takes 1 to {context - 1 - bos}"
        )
        raise InputError(
            Problem(message, "change the prompt, or build with a larger export.context_length")
        )
    limit = min(max_new_tokens, room)
    if model.suffix != ".pte":
        runner = open_runner(model, described["runtime"].get("constants"))
        new, speed = sample(
            runner, [bos_id] * bos + ids, eos_ids, max_new_tokens=limit, temperature=temperature
        )
        ended = new[-1] in eos_ids
        # Decoded after the prompt, so that a leading space is kept.
        answer = codec.decode(ids + new[: len(new) - ended]).removeprefix(codec.decode(ids))
        return Generated(
            answer,
            len(ids) + bos,
            len(new),
            "eos" if ended else "length",
            speed,
            "edgemake's reader",
        )
    try:
        done = TextRunner(model, tokenizer_path).generate(
            text, max_new_tokens=limit, temperature=temperature, bos=bos
        )
    except RuntimeError as error:
        printed = "\n".join(getattr(error, "__notes__", ())).strip().splitlines()[-3:]
        fix = f"`edgemake inspect {model} --runtime host` says why"
        raise EdgemakeError(
            Problem(f"ExecuTorch cannot run {model} here", fix, "\n".join(printed))
        ) from None
    # The runner prints the eos token's text, and a newline after it.
    endings = [
        end for end in (f"{codec.decode([i])}\n" for i in eos_ids) if done.text.endswith(end)
    ]
    ending = max(endings, key=len, default="")
    ended = len(ending) > 1 or done.new_tokens < limit
    answer, stop = (done.text.removesuffix(ending), "eos") if ended else (done.text, "length")
    return Generated(
        answer,
        done.prompt_tokens,
        done.new_tokens,
        stop,
        done.decode_tokens_per_s,
        "ExecuTorch's C++ text runner",
    )
