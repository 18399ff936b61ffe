"""Settings for reading, cleaning and splitting a corpus."""

from dataclasses import dataclass

from ndg_rl.corpus import limits
from ndg_rl.errors import InputError

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class PrepareSettings:
    """Settings for reading, cleaning and splitting the corpus."""

    format: str = "auto"
    """The input format: auto, jsonl, messages, sharegpt, table, text, subtitles, convokit, parlai, convai2,
    cornell, li2016, dailydialog, deal, self-dialogue or chitchat."""
    encoding: str | None = None
    """The encoding of the input files, such as cp1251. Unicode and most Windows-1252 files are detected."""
    text_column: str | None = None
    """The column or JSON key of the text, if its name is not detected. It may contain a list of turns."""
    reply_column: str | None = None
    """The column or key of the reply, if each row contains an utterance and its reply."""
    speaker_column: str | None = None
    """The column or key of the speaker. An empty string disables it."""
    dialogue_columns: tuple[str, ...] = ()
    """The columns or keys whose combined values identify a dialogue."""
    order_column: str | None = None
    """The column or key of turn numbers or dates, by which each dialogue is sorted."""
    split_column: str | None = None
    """The column or key whose values are train, valid or test. An empty string disables it."""
    vocabulary: str | None = None
    """The vocabulary file for li2016 id files. The default is movie_25000 in the same directory."""
    piece_turns: int = 20
    """The number of turns per dialogue when a transcript has no dialogue boundaries."""
    join_turns: bool = False
    """Join one speaker's consecutive messages into one turn."""
    scrub: bool = False
    """Remove e-mail addresses, phone numbers, URLs and slurs, and replace speaker names that contain them."""
    valid: float = 0.05
    """The fraction of dialogues held out for validation."""
    test: float = 0.05
    """The fraction of dialogues held out for testing."""
    resplit: bool = False
    """Ignore the corpus's predefined splits."""
    seed: int = 0
    """The random seed for assigning dialogues to splits."""

    @property
    def column_flags(self) -> dict[str, object]:
        """The column settings for tables and JSON that are explicitly set, by field name."""
        return {
            name: value for name, value in vars(self).items() if "_col" in name and value not in (None, ())
        }

    def __post_init__(self) -> None:
        if not (self.valid >= 0 and self.test >= 0 and self.valid + self.test < 1):
            raise InputError(
                f"--valid and --test must be non-negative fractions, such as 0.05, that sum to less than 1; "
                f"got {self.valid} and {self.test}."
            )
        max_piece_turns = limits.MAX_DIALOGUE_TURNS - 1
        if not 2 <= self.piece_turns <= max_piece_turns:
            raise InputError(f"--piece-turns must be from 2 to {max_piece_turns:,}; got {self.piece_turns}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, ValueError:
            raise InputError(
                f"Unknown encoding {self.encoding!r} for --encoding; expected a name such as cp1251."
            ) from None
