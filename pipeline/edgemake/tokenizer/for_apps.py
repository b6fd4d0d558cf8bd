"""What apps need of a chat template beside the template itself."""

import json
import re
from contextlib import suppress
from pathlib import Path

from edgemake.errors import InputError
from edgemake.formats.json_file import read_json
from edgemake.tokenizer.load import Tokenizer

_CONFIG = "tokenizer_config.json"
_TURNS = {
    "user": ("user",),
    "system and user": ("system", "user"),
    "second turn": ("user", "assistant", "user"),
}


def chat_formats(tokenizer: Tokenizer) -> dict[str, str]:
    """Rendered prompts, with {user} and so on for the messages. A template may refuse a role."""
    formats = {}
    for name, roles in _TURNS.items():
        with suppress(InputError):
            formats[name] = tokenizer.chat([{"role": r, "content": f"{{{r}}}"} for r in roles])
    return formats


def complete_config(folder: Path, tokenizer: Tokenizer) -> None:
    """Make tokenizer_config.json all that React Native ExecuTorch needs.

    It reads the template and `eos_token` from that file alone, and gives the template no
    variable such as `bos_token`. So the template sets those that it uses itself.
    """
    if (template := tokenizer.template) is None:
        return
    if (own := folder / "chat_template.jinja").exists():  # it may have lacked the one for tools
        own.write_bytes(template.encode())
    path = folder / _CONFIG
    before = read_json(_CONFIG, path) if path.exists() else {}
    settings = "".join(
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}"
        for name, text in tokenizer.named.items()
        if name.isidentifier() and re.search(rf"\b{name}\b", template)
    )
    if settings and not template.startswith(settings):
        template = settings + '{{ "" }}' + template  # else a first line break would be trimmed
    listed, config = before.get("chat_template"), before | {"chat_template": template}
    if isinstance(listed, list):
        others = [
            each for each in listed if isinstance(each, dict) and each.get("name") != "default"
        ]
        config["chat_template"] = [{"name": "default", "template": template}, *others]
    if not config.get("eos_token") and "eos_token" in tokenizer.named:
        config["eos_token"] = tokenizer.named["eos_token"]
    if config != before or not path.read_bytes().startswith(b"{"):  # JSON.parse takes no BOM
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
