"""Reading and tallying of the verdict files that the judging page saves."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ndg_rl import storage
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError
from ndg_rl.evaluation.human.key_encoding import decode_key
from ndg_rl.evaluation.human.preferences import Preference
from ndg_rl.evaluation.human.sense_sheet import (
    RatedSheet,
    SenseTally,
    extract_sheet_preferences,
    is_sense_sheet,
    read_rated_sheet,
    tally_sheets,
)
from ndg_rl.evaluation.metrics.intervals import Interval, compute_wilson_interval
from ndg_rl.evaluation.pages.settings import PairKind
from ndg_rl.settings import parse_settings
from ndg_rl.terminal import log_message

FORMAT_VERSION = 1
_VERDICT_FILE_PATTERN = re.compile(r'"verdicts"|"format_version":\s*\d+,\s*"key"')


@dataclass(frozen=True)
class PageKey:
    """The assignment of agents to sides on a page. The page copies it, encoded, into each verdict file."""

    study: str
    """A fingerprint of the page's pairs."""
    agents: tuple[str, str]
    kind: PairKind
    first_is_left: tuple[bool, ...]
    identical: int
    """The number of pairs that were omitted because both agents gave identical replies."""
    texts: tuple[tuple[str, str, str], ...] = ()
    """Each pair's message, left reply and right reply, if `kind` is "replies"."""


@dataclass(frozen=True)
class VerdictFile:
    """One judge's verdicts on one page."""

    format_version: int
    key: str
    sitting: str
    """A random session ID, which is the same in every file that this judge saves from the page."""
    saved: int
    """The Unix time of saving, in milliseconds."""
    verdicts: tuple[Literal["left", "right", "tie"] | None, ...]


@dataclass(frozen=True)
class Tally:
    """The verdict counts for `agent` against `opponent`."""

    agent: str
    opponent: str
    kind: PairKind
    judges: int
    win: int
    lose: int
    tie: int
    identical: int
    gain: Interval | None
    """`(win - lose) / (win + lose)`, with its 95% interval. None if every verdict is a tie."""

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "gain": self.gain and self.gain._asdict()}


def compute_gain(win_count: int, non_tie_counts: Iterable[int]) -> Interval | None:
    """Return (wins − losses) / (wins + losses), or None if `non_tie_counts`, each pair's wins plus losses, sum to 0.

    Verdicts on one pair are not independent, so the interval uses the effective sample size (Σm)² / Σm² (Kish 1965).
    """
    counts = list(non_tie_counts)
    if not (total_count := sum(counts)):
        return None
    win_rate = compute_wilson_interval(
        win_count / total_count, total_count**2 / sum(count**2 for count in counts)
    )
    return Interval(*(2 * value - 1 for value in win_rate))


def read_verdict_file(path: Path) -> tuple[PageKey, VerdictFile]:
    if path.suffix == ".html":
        raise InputError(
            f"{path} is an HTML file; expected a verdict file. Complete it in a browser, and pass the saved file."
        )
    fields = storage.read_json(path)
    if fields.get("format_version") != FORMAT_VERSION or "verdicts" not in fields:
        raise InputError(
            f"{path} is not a verdict file that this ndg_rl can read; "
            f'expected "verdicts" and "format_version": {FORMAT_VERSION}.'
        )
    record = parse_settings(VerdictFile, fields, path)
    key = decode_key(PageKey, record.key, path)
    if len(record.verdicts) != len(key.first_is_left):
        raise InputError(
            f"{path} is corrupt: it has {len(record.verdicts)} verdicts for {len(key.first_is_left)} pairs."
        )
    return key, record


def find_verdict_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return `paths` without duplicates, with each directory expanded to its verdict files and rated sense sheets."""
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        member_files = [path]
        if path.is_dir():
            candidates = (
                file
                for file in sorted(path.rglob("*"))
                if file.suffix.lower() in (".json", ".txt") and file.is_file()
                if not any(part.startswith(".") for part in file.relative_to(path).parts)
            )
            if not (member_files := [*filter(_has_verdicts, candidates)]):
                raise InputError(
                    f"The directory {path} contains no verdict file (*.json) and no rated sense sheet (*.txt)."
                )
        for file in member_files:
            files.setdefault(file.resolve(), file)
    return [*files.values()]


def _has_verdicts(path: Path) -> bool:
    """Return whether `path` contains verdicts or ratings, even corrupt ones. Log a message if it does not."""
    if path.suffix.lower() == ".json":
        # A truncated file still starts with its format version and key.
        has_verdicts = bool(_VERDICT_FILE_PATTERN.search("".join(Source.from_path(path).read_chunks())))
    else:
        has_verdicts = is_sense_sheet(path) and bool(read_rated_sheet(path).ratings)
    if not has_verdicts:
        log_message(f"Ignoring {path}: it contains no verdicts or ratings.")
    return has_verdicts


class Judgments(NamedTuple):
    """The contents of a set of verdict files and sense sheets."""

    pages: list[tuple[PageKey, VerdictFile]]
    """Each judge's latest verdicts on each page."""
    sheets: list[RatedSheet]

    def extract_preferences(self) -> list[Preference]:
        """Return a preference for each non-tie verdict, and for each two replies that a sheet rates differently."""
        preferences = [
            preference for sheet in self.sheets for preference in extract_sheet_preferences(*sheet)
        ]
        for key, record in self.pages:
            if not key.texts:
                raise InputError(
                    f"The page {key.study} stores no texts to export. Create a new page with --kind replies."
                )
            preferences += [
                Preference((message,), left, right)
                if verdict == "left"
                else Preference((message,), right, left)
                for verdict, (message, left, right) in zip(record.verdicts, key.texts, strict=False)
                if verdict in ("left", "right")
            ]
        return preferences

    def compute_tallies(self) -> list[Tally | SenseTally]:
        groups = defaultdict(list)
        for key, record in self.pages:
            groups[tuple(sorted(key.agents)), key.kind].append((key, record))
        return [*(_count_verdicts(group) for _, group in sorted(groups.items())), *tally_sheets(self.sheets)]


def load_judgments(paths: Sequence[Path]) -> Judgments:
    """Read `paths`, a result of `find_verdict_files`. A .txt file is a sense sheet."""
    if not paths:
        raise InputError(
            "`files` is empty; expected at least one verdict file or sense sheet from ndg judge."
        )
    sheets = {path: read_rated_sheet(path) for path in paths if path.suffix.lower() == ".txt"}
    for path, sheet in sheets.items():
        if not sheet.ratings:
            raise InputError(f"{path} has no ratings yet. Write 0, 1 or 2 between each reply's brackets.")
    pages = {path: read_verdict_file(path) for path in paths if path not in sheets}
    latest_paths: dict[tuple[PageKey, str], Path] = {}
    for path, (key, record) in sorted(pages.items(), key=lambda item: item[1][1].saved):
        if earlier_path := latest_paths.pop((key, record.sitting), None):
            log_message(f"Ignoring {earlier_path}: the same judge saved {path} from that page later.")
        latest_paths[key, record.sitting] = path
    return Judgments([pages[path] for path in latest_paths.values()], [*sheets.values()])


def tally(files: Iterable[str | os.PathLike[str]]) -> list[Tally | SenseTally]:
    """Return a `Tally` for each agent pair and kind in `files`, then a `SenseTally` per agent of each .txt sheet."""
    return load_judgments(find_verdict_files(files)).compute_tallies()


def _count_verdicts(records: list[tuple[PageKey, VerdictFile]]) -> Tally:
    """Count wins for the pages' first agent or, if `records` have the agents in both orders, the first by name."""
    agent_names = min(key.agents for key, _ in records)
    outcome_counts: Counter[str] = Counter()
    non_tie_counts: Counter[tuple[str, int]] = Counter()
    for key, record in records:
        for index, (verdict, is_left) in enumerate(zip(record.verdicts, key.first_is_left, strict=True)):
            if verdict in ("left", "right"):
                has_first_won = (verdict == "left") == is_left
                outcome_counts["win" if has_first_won == (key.agents == agent_names) else "lose"] += 1
                non_tie_counts[key.study, index] += 1
        outcome_counts["tie"] += record.verdicts.count("tie")
    identical_count = sum(page_key.identical for page_key in {key for key, _ in records})
    win_count, loss_count, tie_count = (outcome_counts[name] for name in ("win", "lose", "tie"))
    gain_interval = compute_gain(win_count, non_tie_counts.values())
    return Tally(
        *agent_names, key.kind, len(records), win_count, loss_count, tie_count, identical_count, gain_interval
    )
