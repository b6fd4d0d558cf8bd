"""The `source` section of a recipe."""

import re
from dataclasses import dataclass

from edgemake.recipe.schema.fields import doc


@dataclass(frozen=True)
class Source:
    uri: str | None = doc(
        "A file, a folder, hf://OWNER/NAME, an http(s) URL or dvc+GIT_URL#PATH.", None, path=True
    )
    revision: str | None = doc("A commit, branch or tag of a hub or DVC repository.", None)
    sha256: str | None = doc("The digest that the file named by uri must have.", None)
    module: str | None = doc(
        "Your own network, as FILE.py:NAME. NAME is a class or a function that returns the "
        "torch.nn.Module.",
        None,
        path=True,
    )
    inputs: str | None = doc(
        "Real inputs to trace and calibrate with: an .npz file, or a folder of pictures.",
        None,
        path=True,
    )
    params: str | None = doc(
        "The model's params.json or config.json, if it is not beside the weights.", None, path=True
    )
    tokenizer: str | None = doc(
        "The model's tokenizer, if it is not beside the weights.", None, path=True
    )
    adapter: str | None = doc("A LoRA adapter to merge into the weights.", None, path=True)
    adapters: dict[str, str] = doc(
        "LoRA adapters by name, which are not merged. Each becomes a small NAME.pte, and all "
        "share the weights in model.ptd.",
        dict,
        path=True,
    )


def without_secrets(text: str) -> str:
    """`text` with the credentials and query strings taken out of every URL in it."""
    text = re.sub(r"\b((?:https?|hf|s3)://)[^/\s]*@", r"\1", text, flags=re.IGNORECASE)
    return re.sub(r"\b((?:https?|hf|s3)://[^\s?#]*)\?[^\s#]*", r"\1", text, flags=re.IGNORECASE)
