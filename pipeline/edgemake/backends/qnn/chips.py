"""Qualcomm's chips, and the phones that people name in their place."""

import difflib
import re

from edgemake.errors import Problem

# The Hexagon architecture of each chip that ExecuTorch knows. A test holds this to its table.
HEXAGON = {
    **dict.fromkeys(("SM8350", "SA8295", "SA8540", "QCM6490"), 68),
    **dict.fromkeys(("SM8450", "SM8475", "SXR2230P"), 69),
    **dict.fromkeys(("SM8550", "SM8635", "SM7675", "SC8380XP", "SA8255", "QCS9100"), 73),
    **dict.fromkeys(("SSG2115P", "SSG2125P", "SXR1230P"), 73),
    "SM8650": 75,
    **dict.fromkeys(("SM8750", "SXR2330P"), 79),
    **dict.fromkeys(("SM8850", "SM8845", "SC8480XP", "SA8797", "SAR2230P", "SW6100"), 81),
}
# Only names that mean one chip in every country.
_NAMES = {
    "SM8350": "snapdragon-888 oneplus-9 oneplus-9-pro",
    "SM8450": "snapdragon-8-gen-1 oneplus-10-pro xiaomi-12",
    "SM8475": "snapdragon-8-plus-gen-1 galaxy-z-fold-4 galaxy-z-flip-4",
    "SM8550": "snapdragon-8-gen-2 galaxy-s23 galaxy-s23-plus galaxy-s23-ultra galaxy-z-fold-5 "
    "galaxy-z-flip-5 oneplus-11 xiaomi-13",
    "SM8635": "snapdragon-8s-gen-3",
    "SM8650": "snapdragon-8-gen-3 galaxy-s24-ultra galaxy-z-fold-6 galaxy-z-flip-6 oneplus-12 "
    "xiaomi-14",
    "SM8750": "snapdragon-8-elite galaxy-s25 galaxy-s25-plus galaxy-s25-ultra galaxy-z-fold-7 "
    "oneplus-13 xiaomi-15",
    "SM8850": "snapdragon-8-elite-gen-5 oneplus-15 xiaomi-17",
    "SC8380XP": "snapdragon-x-elite",
}
# Sold with this chip in some countries, and with Samsung's Exynos in others.
_REGIONAL = {
    "SM8350": "galaxy-s21 galaxy-s21-plus galaxy-s21-ultra",
    "SM8450": "galaxy-s22 galaxy-s22-plus galaxy-s22-ultra galaxy-s23-fe",
    "SM8650": "galaxy-s24 galaxy-s24-plus",
}
_ASK = "`adb shell getprop ro.soc.model` prints a phone's chip."


def _plain(name: str) -> str:
    return re.sub(r"samsung|galaxy|qualcomm|[^a-z0-9]", "", name.lower().replace("+", "plus"))


def _by_name(table: dict[str, str]) -> dict[str, tuple[str, str]]:
    return {_plain(name): (name, chip) for chip, names in table.items() for name in names.split()}


def find_chip(name: str | None) -> str | Problem:
    """The chip that `backend.soc` means, however it is spaced and capitalized."""
    key = "backend.soc"
    if not name:
        fix = "add backend.soc=SM8550, or a phone's name, as in backend.soc=galaxy-s23"
        return Problem(f"{key} is not set, and QNN compiles for one chip", fix, _ASK, key)
    known = _by_name({chip: chip for chip in HEXAGON}) | _by_name(_NAMES)
    if found := known.get(_plain(name)):
        return found[1]
    if found := _by_name(_REGIONAL).get(_plain(name)):
        message = f"{key} is {name}, which has Qualcomm's chip in some countries only"
        fix = f"set {key}={found[1]} for that version; one with Exynos needs backend=xnnpack"
        return Problem(message, fix, _ASK, key)
    close = [known[match][0] for match in difflib.get_close_matches(_plain(name), known)]
    fix = f"use one of {', '.join(close or sorted(HEXAGON))}"
    return Problem(f"{key} is {name}, which is not a known Qualcomm chip or phone", fix, _ASK, key)
