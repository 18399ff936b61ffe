"""Separate utterances from the other content of chat exports: system prompts, tool output, reasoning and notices."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from ndg_rl.corpus.dialogue import RawTurn
from ndg_rl.corpus.source import Source
from ndg_rl.corpus.summary import Summary

SYSTEM_MESSAGE_REASON = "system or tool message"
_NON_SPEECH_TYPE = re.compile(r"(?i)tool|function|reasoning|think|thought|^analysis$|^service$|(join|leave)$")
_NON_SPEECH_ROLE = re.compile(r"system|ipython|(tool|function)(_?(call|response|result|output))?s?")
_STAGE_DIRECTION_SPEAKER = re.compile(r"(scene|stage) directions?")
_INLINE_TYPE = re.compile(
    r"plain|bold|italic|underline|strike\w*|spoiler|code|\w*link|mention\w*|hashtag|\w*emoji"
)
_REASONING_BLOCK = re.compile(r"(?s)\s*<think(?:ing)?>.*?</think(?:ing)?>")


def is_speech(item: Mapping[str, Any]) -> bool:
    """Return whether the JSON message or message part `item` is addressed to the other participant."""
    is_tool_call = item.get("tool_calls") and not item.get("content")
    type_labels = (item[key] for key in ("type", "subtype", "channel") if isinstance(item.get(key), str))
    return not (is_tool_call or item.get("thought") is True or any(map(_NON_SPEECH_TYPE.search, type_labels)))


def extract_text_parts(content: object, source: Source, line_number: int) -> list[str]:
    """Return the texts in `content`, which is a string or a list of parts. Inline spans are joined into one text."""
    if not isinstance(content, str | list):
        raise source.make_error(
            line_number, f"a turn must be a string or a list of parts; got {reprlib.repr(content)}."
        )
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if (
            isinstance(part, Mapping)
            and is_speech(part)
            and not _NON_SPEECH_ROLE.fullmatch(str(part.get("role")))
        ):
            part = part.get("text", part.get("content"))
        reasoning_match = _REASONING_BLOCK.match(part) if isinstance(part, str) else None
        if reasoning_match or not isinstance(part, str):
            source.summary.dropped_turns["part of a message that is not speech"] += 1
        if isinstance(part, str):
            texts.append(part[reasoning_match.end() :] if reasoning_match else part)
    return ["".join(texts)] if len(texts) > 1 and _has_inline_spans(content) else texts


def _has_inline_spans(parts: Iterable[Any]) -> bool:
    """Return whether `parts` are the formatted spans of one text, which may start inside a word."""
    spans = [part for part in parts if isinstance(part, Mapping) and "text" in part and is_speech(part)]
    has_bare_text = any(isinstance(part, str) for part in parts)
    return any(has_bare_text or _INLINE_TYPE.fullmatch(str(span.get("type"))) for span in spans)


def drop_non_speech_turns(turns: list[RawTurn], summary: Summary) -> list[RawTurn]:
    """Return `turns` without system messages, tool messages and stage directions, which are counted in `summary`.

    The speaker "system" counts as a participant if it replies to the only other participant.
    """
    speaker_names = [speaker.lower() for speaker, _ in turns]
    drop_reasons = {
        name: SYSTEM_MESSAGE_REASON for name in {*speaker_names} if _NON_SPEECH_ROLE.fullmatch(name)
    }
    drop_reasons |= {
        name: "scene direction" for name in {*speaker_names} if _STAGE_DIRECTION_SPEAKER.fullmatch(name)
    }
    participants = {*speaker_names} - drop_reasons.keys()
    if participants & {"assistant", "gpt"}:
        drop_reasons |= dict.fromkeys(("developer", "observation", "environment"), SYSTEM_MESSAGE_REASON)
    elif len(participants) == 1 and "system" in speaker_names[speaker_names.index(participants.pop()) :]:
        del drop_reasons["system"]
    summary.dropped_turns.update(drop_reasons[name] for name in speaker_names if name in drop_reasons)
    return [turn for turn, name in zip(turns, speaker_names, strict=True) if name not in drop_reasons]
