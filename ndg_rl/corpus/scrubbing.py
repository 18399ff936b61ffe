"""Remove e-mail addresses, phone numbers, URLs and slurs from text and from speaker names."""

import codecs
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import regex

from ndg_rl.corpus.summary import Summary
from ndg_rl.words import UNSPACED

# The pattern is ROT13-encoded to keep slurs out of the source. Words that also have a common inoffensive meaning have
# lookaround exceptions.
_SLURS = codecs.decode(
    "a[v1]tt+(?:re|n|nu|hu)?[fm]?|avtyrgf?|snt+(?:[bv]gf?|l|f)?|xvxrf?|jrgonpxf?|ornaref?|tbbxf?|wncf?"
    "|enturnqf?|gbjryurnqf?|cnxvf?|genaa(?:l|vrf)|furznyrf?|ergneq(?:f|rq)?|qnexvrf?|wvtnobbf?"
    "|fcvpf?(?![ -](?:naq|a|&)[ -]fcna)|puvaxf?(?! va | bs )|(?<!ina )qlxrf?|(?<!qbb[ -])(?<!qb[ -])jbcf?",
    "rot13",
)
_DOMAINS = "com|org|net|edu|gov|io|ly|co\\.uk"
_ASIAN_DOMAINS = f"{_DOMAINS}|cn|hk|jp|kr|tw|co\\.th"
_ASIAN_PHONES = (
    r"|(?:0[1-9]\d{0,2}[ -]|\(0[1-9]\d{0,2}\) ?)\d{3,4}[ -]?\d{4}"  # with a short or bracketed area code
    r"|0[1-9]\d{0,2}\(\d{2,4}\)\d{4}|0[1-9]\d\d-\d\d-\d{4}"  # Japanese
    r"|(?:(?:00)?86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}"  # Chinese mobile
)
# The patterns match the output of `_mask_text`, in which \x01 replaces each letter of an unspaced script. A URL
# excludes trailing sentence punctuation. It includes unspaced letters only if more URL syntax follows them.
_URL_TAIL = r"""(?:(?:[^\s<>"\x01]|(?<=[/=])\x01+(?=[/?&#][\w\x01]))*[^\s<>"\x01.,;:!?)\]'])"""


def _compile_patterns(domains: str, extra_phone_patterns: str = "") -> dict[str, re.Pattern[str]]:
    return {
        "e-mail address": re.compile(
            r"(?<![\w.+-])[\w.+-]{1,64}@(?:[\w-]+|\x01{1,8})(?:\.[\w-]+)*\.[^\W\d_]{2,}"
            # More than 4 unspaced letters before the @ are a sentence rather than a name, and are not removed.
            rf"|(?:(?<!\x01)\x01{{1,4}}|(?<=\x01))@(?:[\w-]+\.|\x01{{1,8}}\.)+(?:{domains})\b"
        ),
        "URL": re.compile(
            rf"(?i:(?:https?|ftp)://|\bwww\.(?=\w)){_URL_TAIL}"
            rf"|(?<![\w-])(?:[\w-]{{1,63}}\.){{1,5}}"
            rf"(?:(?:{domains})\b(?:/{_URL_TAIL}?)?|(?:be|gl|gg|me|tv)/{_URL_TAIL})"
        ),
        "phone number": re.compile(
            r"(?<![\w$€£+-])(?<!\d[.,])(?:"
            r"(?:\+?1[ .-]?)?(?:\([2-9]\d\d\)[ .-]?|[2-9]\d\d[ .-]?)\d{3}[ .-]?(?!0000)\d{4}"  # North American
            r"|\+[1-9](?:[ .()-]{0,2}\d){8,14}"  # international
            r"|(?![01]{9})0[1-9]\d{1,3}[ -]?\d{3,4}[ -]?\d{3,4}|0[1-9](?:[ .]\d\d){4}"  # with a trunk zero
            r"|[2-9]\d\d-(?!\d\d[05]0|19|20)\d{4}"  # local, but not a range such as 500-1000 or 476-1997
            rf"{extra_phone_patterns})(?![\w-]|[.,]\d)"
        ),
        "slur": re.compile(rf"(?<![^\W_])(?:{_SLURS})(?![^\W_])", re.IGNORECASE),
    }


_PATTERNS, _ASIAN_PATTERNS = _compile_patterns(_DOMAINS), _compile_patterns(_ASIAN_DOMAINS, _ASIAN_PHONES)

# Korean and Tibetan separate their words, but attach particles directly to a number or an address.
_UNSPACED_LETTER = rf"[{UNSPACED}\p{{Hangul}}\p{{Tibetan}}]"
_FULL_WIDTH_FORM = r"[\u3001-\u303f\ufe30-\ufe6f\uff01-\uff65]"
_FULL_WIDTH_TO_ASCII = {
    ord(character) + 0xFEE0: character for character in string.ascii_letters + string.digits + "#%&+-./:=@_"
}
# The masks are applied in order. Each preserves the length of the text.
_MASKS: list[tuple[regex.Pattern[str], str | Callable[[regex.Match[str]], str]]] = [
    (regex.compile(r"[^\D0-9]"), lambda match: str(unicodedata.decimal(match[0], 0))),
    (regex.compile(r"(?<=\d)[\u2010\u2011\u2015\u2212\u30fc\uff70](?=\d)"), "-"),
    (regex.compile(r"\uff08(\d{1,4})\uff09"), r"(\1)"),
    (regex.compile(rf"[{_UNSPACED_LETTER}--\p{{P}}]", regex.V1), "\x01"),
    (regex.compile(rf"{_FULL_WIDTH_FORM}|[(\[-](?=\x01)|(?<=\x01)-"), '"'),
]
_NON_ASCII_PUNCTUATION = regex.compile(r"[\p{P}\p{So}--\p{ASCII}]", regex.V1)
# \0 marks a removed span. In these contexts, the marker is deleted instead of being replaced by a space.
_UNSPACED_REMOVAL_MARKER = regex.compile(
    r" ?\x00(?=[.,;:!?\u3001\u3002\uff0c\uff01\uff1f]|$)"
    rf"|\x00(?=\p{{P}}?{_UNSPACED_LETTER}|{_FULL_WIDTH_FORM})|(?<={_UNSPACED_LETTER}\p{{P}}?|{_FULL_WIDTH_FORM})\x00",
    regex.V1,
)
# A name is not prose, so any inner @ or number of 7 to 15 digits counts as a contact detail, except in a UUID.
_CONTACT_IN_NAME = re.compile(r"\S@\S|^(?!(?i:[\da-f-]{32,})$).*?(?<!\d)\d(?:[ .()-]{0,2}\d){6,14}(?!\d)")
_PHONE_KEY = re.compile(r"(?i)phone|mobile|fax|whatsapp|msisdn|contact|caller|(?<![a-z])(tel|cell)(?![a-z])")
# A phone number stored as a JSON number has no plus sign. Round amounts are excluded, as are Unix timestamps, which
# start with 1.
_INTERNATIONAL_NUMBER = re.compile(r"[2-9]\d{10,14}(?<!0000)")
_PSEUDONYM = re.compile(r"contact \d+")


def scrub_text(text: str, counts: Counter[str] | None = None) -> str:
    """Return `text` without e-mail addresses, phone numbers, URLs and English slurs.

    If `counts` is passed, the number of matches of each kind is added to it.
    """
    masked_text = _mask_text(text)
    # In an English sentence, "150 1200 1300" is more likely three numbers than a Chinese mobile.
    is_spaced_prose = "\x01" not in masked_text and any(map(str.isalpha, masked_text))
    for pattern_name, pattern in (_PATTERNS if is_spaced_prose else _ASIAN_PATTERNS).items():
        if span_offsets := [offset for match in pattern.finditer(masked_text) for offset in match.span()]:
            marked_text = "\0".join(
                text[start:end]
                for start, end in zip([0, *span_offsets[1::2]], [*span_offsets[::2], None], strict=True)
            )
            text = " ".join(_UNSPACED_REMOVAL_MARKER.sub("", marked_text).replace("\0", " ").split())
            masked_text = _mask_text(text)
            if counts is not None:
                counts[pattern_name] += len(span_offsets) // 2
    return text


def scrub_path(path: PurePath) -> PurePath:
    """Return `path` with "[scrubbed]" replacing each component that contains a contact detail or a slur."""
    return PurePath(*("[scrubbed]" if _is_sensitive(part) else part for part in path.parts))


class Pseudonyms(dict[str, str]):
    """Maps a speaker name to "contact 1", "contact 2", ... if it contains a contact detail or slur, else to itself.

    Pseudonyms are numbered by first occurrence, because a hash of a phone number can be reversed by brute force.
    """

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._numbers: dict[str, int] = {}

    def __missing__(self, name: str) -> str:
        self[name] = name
        # A name such as "contact 2" is also renumbered, so that it cannot collide with a generated pseudonym.
        if _is_sensitive(name) or _PSEUDONYM.fullmatch(name):
            normalized_name = unicodedata.normalize("NFKC", name).casefold()
            contact_key = (
                normalized_name
                if any(map(str.isalpha, normalized_name))
                else re.sub(r"\D", "", normalized_name)
            )
            self[name] = f"contact {self._numbers.setdefault(contact_key, len(self._numbers) + 1)}"
            self._summary.add_note(
                'Speaker names with contact details were replaced by "contact 1", "contact 2", ...'
            )
        return self[name]


def scrub_json(value: Any, summary: Summary, pseudonyms: Pseudonyms, has_phone_key: bool = False) -> Any:
    """Return the JSON `value` with its strings scrubbed.

    Keys and standalone phone numbers are mapped through `pseudonyms`, so that they remain distinct. `has_phone_key`
    is whether an enclosing key of `value` indicates a phone number.
    """
    if isinstance(value, dict):
        return {
            pseudonyms[str(key)]: scrub_json(
                item, summary, pseudonyms, has_phone_key or bool(_PHONE_KEY.search(str(key)))
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [scrub_json(item, summary, pseudonyms, has_phone_key) for item in value]
    if isinstance(value, str):
        value = scrub_text(value, summary.scrubbed)
    digits = str(value).removesuffix(".0")
    if re.fullmatch(r"\d{7,15}", digits) and (
        has_phone_key or _INTERNATIONAL_NUMBER.fullmatch(digits) or not scrub_text(digits)
    ):
        summary.scrubbed["phone number"] += 1
        return pseudonyms[digits]
    return value


def _is_sensitive(name: str) -> bool:
    masked_text = _mask_text(name)
    return any(pattern.search(masked_text) for pattern in (_CONTACT_IN_NAME, *_ASIAN_PATTERNS.values()))


def _mask_text(text: str) -> str:
    """Return a normalized copy of `text`, of the same length, for the patterns to match.

    Digits and full-width forms become ASCII, and letters of unspaced scripts become \\x01. The punctuation of those
    scripts becomes a quotation mark, which terminates every pattern.
    """
    if text.isascii():
        return text
    text = text.translate(_FULL_WIDTH_TO_ASCII)
    for pattern, replacement in _MASKS:
        text = pattern.sub(replacement, text)
    return _NON_ASCII_PUNCTUATION.sub('"', text) if "\x01" in text else text
