"""What apps need of a chat template beside the template itself."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from edgemake.errors import InputError
from edgemake.formats.json_file import read_json
from edgemake.tokenizer.conversations import WITH_TOOLS, Chat, Message
from edgemake.tokenizer.load import Tokenizer
from edgemake.tokenizer.tool_calls import written

DATE = re.compile(r"\{date:((?:%[aAbBdHIjmMSyY]|[^%{}])+)\}")  # what C and Java both can format
OTHER_DAY = datetime(2031, 11, 23, 14, 5)
_CONFIG = "tokenizer_config.json"
_TURNS = {
    "user": ("user",),
    "system and user": ("system", "user"),
    "second turn": ("user", "assistant", "user"),
}


class _AnyDay(datetime):
    def strftime(self, format: str) -> str:
        return f"{{date:{format}}}"


def with_any_date(prompt: Callable[[datetime | None], str]) -> str:
    """The prompt with {date:FORM} for today's date, unless the template computes with that."""
    with suppress(InputError):
        text = prompt(_AnyDay(1, 1, 1))
        if DATE.sub(lambda found: OTHER_DAY.strftime(found[1]), text) == prompt(OTHER_DAY):
            return text
    return prompt(None)


def _turns(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": f"{{{role}}}"} for role in roles]


def chat_formats(tokenizer: Tokenizer) -> dict[str, str]:
    """Rendered prompts, with {user} and so on for the messages. A template may refuse a role."""
    formats, (asked, calling, _) = {}, WITH_TOOLS.messages
    chats = {name: Chat(_turns(roles)) for name, roles in _TURNS.items()}
    chats["with a tool"] = Chat([asked], WITH_TOOLS.arguments)
    for name, chat in (*chats.items(), ("after the tool's reply", WITH_TOOLS)):
        with suppress(InputError):
            prompt = partial(tokenizer.chat, chat.messages, True, chat.arguments)
            formats[name] = with_any_date(prompt)
    if "with a tool" in formats:
        with suppress(InputError):
            formats["the model's call of the tool"] = written(tokenizer, calling["tool_calls"])
    return formats


def session_fault(tokenizer: Tokenizer, rewinds: bool) -> str | None:
    """What goes wrong in two turns of React Native ExecuTorch's createLLMChatSession, if anything.

    It feeds only what each message adds to the text so far, and goes back after every reply.
    """
    history, text, ids = _turns(("user", "assistant") * 2), "", list[int]()
    with suppress(InputError):  # a template that refuses a turn does so in any code
        for count in range(1, len(history) + 1):
            said = tokenizer.chat(history[:count], False)
            opened = tokenizer.chat(history[:count], True) if count % 2 else said
            if not (said.startswith(text) and opened.startswith(said)):
                return 'throws "Chat template is not monotonic" with this template'
            text, ids = said, ids + tokenizer.encode(said[len(text) :])
            if ids + tokenizer.encode(opened[len(said) :]) != tokenizer.encode(opened):
                return "gives wrong token ids, because it encodes the prompt in parts"
    if not rewinds:
        return "is wrong from the second turn on without `resetOnTurn`, as the file cannot rewind"
    return None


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
