"""The settings of the report and the judging page. The CLI derives flags from them, so torch is not imported."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from ndg_rl.settings import Settings, bounded_field, parse_settings

PairKind = Literal["replies", "dialogues", "personas"]


@dataclass(frozen=True)
class ReportSettings(Settings):
    """The evaluation settings of a report."""

    data: str | None = None
    """A data directory, whose test split is read, a file, or `sampled`. None means the runs' training data."""
    task: str | None = None
    """The task to evaluate every run in: a name or file.py:name. None means each run's task, unless it is a file."""
    reward: str | None = None
    """The reward to score and audit. None means the runs' reward. Required if theirs differ or are in a file."""
    partner: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """The held-out partner; by default a decoding method that no run trained with. Repeat it for cross-play."""
    best_response: int = bounded_field(0, low=0)
    """Train a policy against each frozen agent for this many updates, and report its gain over a copy of that agent."""
    count: int = bounded_field(200, low=2)
    """The number of dialogues to generate, and of replies to audit."""
    dialogues: int = bounded_field(8, low=1)
    """The number of dialogues to show for each run."""
    mmi: bool = False
    """Add the MMI decoders to the baselines."""
    judges: bool = False
    """Add the sense, fluency and relevance metrics, which need the transformers extra and a download."""
    seed: int = 0
    """The random seed for all sampling."""
    device: str = "auto"
    """The device: auto, cpu or cuda."""
    turns: int | None = bounded_field(None, low=1)
    """The turn limit. None means the runs' training setting."""
    dull_replies: tuple[str, ...] = ()
    """The replies that end a dialogue. The default is the runs' training setting."""
    speaker: str | None = None
    """The agents' persona. None means the runs' training setting."""
    partner_speaker: str | None = None
    """The partner's persona. None means the runs' training setting."""


@dataclass(frozen=True)
class JudgeSettings(Settings):
    """The settings of a judging page or a sense sheet."""

    kind: Literal["replies", "dialogues", "personas", "sense"] = "replies"
    """The items to judge: pairs of replies, of self-play dialogues or of persona answers; or a sense sheet."""
    data: str | None = None
    """The source of openers: a data directory, whose test split is read, or a file. None means the model's openers."""
    questions: str | None = None
    """For --kind personas: a file with two tab-separated questions per line, which replaces the built-in pairs."""
    count: int = bounded_field(50, low=1)
    """The maximum number of pairs on the page, or of messages on the sheet."""
    turns: int = bounded_field(5, low=1)
    """For --kind dialogues: the number of turns after the opener."""
    turn: int = bounded_field(1, low=1)
    """For --kind sense: the self-play turn to rate. The earlier turns are shown as context."""
    model: str | None = None
    """The model that `supervised` refers to, and that samples the openers. None means the other agent's."""
    seed: int = 0
    """The random seed for the openers, the agents' samples and the shuffle."""
    device: str = "auto"
    """The device: auto, cpu or cuda."""


def parse_page_options[T](settings_type: type[T], options: Mapping[str, Any]) -> T:
    """Parse the keyword arguments `options` as `settings_type`, converting paths to strings."""
    fields = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()
    }
    return parse_settings(settings_type, fields, settings_type.__name__)
