"""Statistics on what was read, kept, changed and dropped while preparing a corpus."""

from collections import Counter
from dataclasses import dataclass, field

from ndg_rl.corpus.dialogue import Dialogue

_MAX_LISTED_FILES = 8


@dataclass
class Summary:
    """Counts and notes that the readers and `prepare` accumulate."""

    formats: Counter[str] = field(default_factory=Counter)
    """The number of files read, by format."""
    dialogues: dict[str, int] = field(default_factory=dict)
    """The number of dialogues kept, by split."""
    turns: dict[str, int] = field(default_factory=dict)
    """The number of turns kept, by split."""
    dropped_dialogues: Counter[str] = field(default_factory=Counter)
    """The number of dialogues dropped, by reason."""
    dropped_turns: Counter[str] = field(default_factory=Counter)
    """The number of turns dropped, by reason, excluding the turns of dropped dialogues."""
    scrubbed: Counter[str] = field(default_factory=Counter)
    """The number of matches that scrubbing removed, by kind."""
    files: dict[str, list[str]] = field(default_factory=dict)
    """The names of files that were skipped, empty or not UTF-8, keyed by a note that describes the condition."""
    notes: list[str] = field(default_factory=list)
    """Messages that describe automatic decisions, such as the detected columns."""
    first_dialogue: Dialogue = ()
    """The first dialogue as `prepare` parsed it. `to_json` omits it, so that its output has no corpus text."""

    def add_note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def format_messages(self) -> list[str]:
        """Return one sentence per entry of `files`, followed by `notes`."""
        lines = []
        for note, file_names in self.files.items():
            overflow_suffix = (
                f" and {len(file_names) - _MAX_LISTED_FILES:,} more"
                if len(file_names) > _MAX_LISTED_FILES
                else ""
            )
            lines.append(f"{note}: {', '.join(file_names[:_MAX_LISTED_FILES])}{overflow_suffix}.")
        return lines + self.notes

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "first_dialogue"}
