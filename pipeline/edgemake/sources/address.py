"""What a source key's value points at."""

import re
from dataclasses import dataclass
from typing import Literal, NoReturn
from urllib.parse import unquote, urlsplit

from edgemake.errors import InputError, Problem
from edgemake.recipe.schema.source import Source, without_secrets
from edgemake.recipe.targets import TARGET_NAME

FORMS = "a file, a folder, hf://OWNER/NAME, an http(s) URL or dvc+GIT_URL#PATH"
_HUB = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?")
_DVC = re.compile(r"dvc\+(\w+://[^/]*/[^@#]*)(?:@([^#]+))?#(.+)")


@dataclass(frozen=True)
class Address:
    """`place` is a path, a hub repository, a URL or a git URL; `inside` is a path within it."""

    role: str  # the key of `source` that holds it
    kind: Literal["local", "hub", "url", "dvc"]
    place: str
    inside: str = ""
    revision: str | None = None
    sha256: str | None = None

    @property
    def holds(self) -> str:
        """The role, which is "adapter" for each of `source.adapters` too."""
        return "adapter" if self.role.startswith("adapters.") else self.role

    @property
    def folder(self) -> str:
        """Where its files are in a file set."""
        return "" if self.role == "uri" else self.role.replace(".", "/")

    @property
    def key(self) -> str:
        return f"source.{self.role}"

    @property
    def shown(self) -> str:
        """The place, safe to print and to store."""
        if self.kind == "local":
            return self.place
        return f"hf://{self.place}" if self.kind == "hub" else without_secrets(self.place)

    def fail(self, message: str, fix: str, detail: str | None = None) -> NoReturn:
        raise InputError(Problem(message, fix, detail, self.key)) from None


def _refuse(key: str, message: str, fix: str) -> NoReturn:
    raise InputError(Problem(without_secrets(message), fix, key=key))


def _parse_url(role: str, text: str, sha256: str | None) -> Address:
    url, _, fragment = text.partition("#")
    try:
        parts = urlsplit(url)
        named = parts.hostname and parts.port != 0 and unquote(parts.path).rpartition("/")[2]
    except ValueError:
        named = None
    if not named or named in (".", ".."):
        _refuse(f"source.{role}", f"{url} is not the URL of a file", "write https://HOST/PATH/FILE")
    stated = fragment.removeprefix("sha256=").lower() or None
    if stated and sha256 and stated != sha256:
        _refuse("source.sha256", "source.sha256 differs from the URL's #sha256", "keep one of them")
    if not (stated or sha256):
        how = "set source.sha256" if role == "uri" else "end the URL with #sha256=DIGEST"
        _refuse(
            f"source.{role}",
            f"{url} has no SHA-256, so nothing would notice if its content changed",
            f"{how}; `sha256sum FILE` prints the digest",
        )
    return Address(role, "url", url, named, None, stated or sha256)


def _parse(role: str, text: str, revision: str | None, sha256: str | None) -> Address:
    key = f"source.{role}"
    if text.lower().startswith(("http://", "https://")):
        address = _parse_url(role, text, sha256)
    elif "://" not in text:
        address = Address(role, "local", text, sha256=sha256)
    elif match := _HUB.fullmatch(text) or _DVC.fullmatch(text):
        place, stated, inside = match[1], match[2] and unquote(match[2]), match[3] or ""
        if stated and revision and stated != revision:
            message = f"{key} names revision {stated}, but source.revision is {revision}"
            _refuse("source.revision", message, "keep one of them")
        if ".." in inside.split("/"):
            _refuse(key, f"{text} points outside its repository", "remove the .. from it")
        kind: Literal["hub", "dvc"] = "hub" if match.re is _HUB else "dvc"
        address = Address(role, kind, place, inside.strip("/"), stated or revision, sha256)
    else:
        _refuse(key, f"{key} is {text} which is no known kind of source", f"give {FORMS}")
    if address.sha256 and not re.fullmatch("[0-9a-f]{64}", address.sha256):
        message = f"{address.sha256} is not a SHA-256, which has 64 hex digits"
        _refuse("source.sha256" if sha256 else key, message, "`sha256sum FILE` prints it")
    return address


def addresses(source: Source) -> list[Address]:
    """Every place that `source` names, the checkpoint first."""
    if not source.uri:
        _refuse("source.uri", "source.uri is not set", f"name a recipe, or set it to {FORMS}")
    sha256 = source.sha256 and source.sha256.strip().lower().removeprefix("sha256:")
    others = {"params": source.params, "tokenizer": source.tokenizer, "adapter": source.adapter}
    others["inputs"], taken = source.inputs, {"model"}
    for name, text in source.adapters.items():
        key = f"source.adapters.{name}"
        if not TARGET_NAME.fullmatch(name) or name.lower() in taken:
            fix = "use up to 64 letters, digits, - and _, and differ from the others and from model"
            _refuse(key, f"{name!r} cannot name an adapter's .pte", f"{fix} by more than case")
        if not text:
            _refuse(key, f"{key} is empty", f"give {FORMS}")
        taken.add(name.lower())
        others[f"adapters.{name}"] = text
    return [
        _parse("uri", source.uri, source.revision, sha256),
        *(_parse(role, text, None, None) for role, text in others.items() if text),
    ]
