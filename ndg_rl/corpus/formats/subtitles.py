"""Reader for SubRip and WebVTT subtitles. A cue is one turn, or several if dashes or voice tags mark speakers."""

import re
from collections.abc import Iterator

from ndg_rl.corpus.dialogue import RawTurn, Record, chunk_turns
from ndg_rl.corpus.source import Source

_NEW_SPEAKER = re.compile(r"(?m)^(?:<[ibu]>| )*[-\u2013\u2014](?!-)|(?=<v[ .])")
_SOUND_CUE = re.compile(r"\[[^\]]*\]|\([^)]*\)|[♪♫].*", re.DOTALL)


def matches_format(source: Source, head_lines: list[str]) -> bool:
    has_cue = any(re.match(r"\d[\d:.,]* *-->", line) for line in head_lines[:2])
    return source.suffix in (".srt", ".vtt") or head_lines[0].startswith("WEBVTT") or has_cue


def read_records(source: Source) -> Iterator[Record]:
    return (Record(chunk, 1) for chunk in chunk_turns(_read_turns(source), source.settings.piece_turns))


def _read_turns(source: Source) -> Iterator[RawTurn]:
    import webvtt

    is_vtt = "".join(source.read_head()).startswith("WEBVTT")
    try:
        cues = webvtt.from_buffer(source.read_chunks(), "vtt" if is_vtt else "srt")
    except webvtt.WebVTTError as error:
        raise source.make_error(
            1, f"expected WEBVTT, or a cue number followed by timestamps ({error})."
        ) from None
    for parse_issue in cues.parse_issues:
        if "-->" not in parse_issue.lines[-1]:
            raise source.make_error(
                parse_issue.line, "expected cue timestamps, such as 00:01:02,500 --> 00:01:04,000."
            )
        source.summary.dropped_turns["empty"] += 1
    for cue in cues.captions:
        cue_segments = [webvtt.Caption(text=segment) for segment in _NEW_SPEAKER.split(cue.raw_text)]
        for segment in [segment for segment in cue_segments if segment.text.strip()] or [cue]:
            if _SOUND_CUE.fullmatch(segment.text.strip()):
                source.summary.dropped_turns["sound or music"] += 1
            else:
                yield segment.voice or "", segment.text
