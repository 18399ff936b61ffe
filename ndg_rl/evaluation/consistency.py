"""Persona evaluation: the nearest speaker embeddings, and the consistency of answers (Li et al. 2016)."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional

from ndg_rl.corpus.formats.table import Header, find_header, read_rows
from ndg_rl.corpus.source import Source
from ndg_rl.decoding.agent import Agent
from ndg_rl.errors import InputError
from ndg_rl.evaluation.metrics.intervals import Estimate, estimate_mean
from ndg_rl.models.model import Model
from ndg_rl.settings import require_range
from ndg_rl.words import get_word_set

_STOP_WORDS = get_word_set(
    "a about all also am an and any are at be been but by can did do don't favorite for from go good "
    "had have how i i'd i'm i've if in is it it's just know like lot love me much my not now of oh on one "
    "or really right so sure that that's the there think this though to too very was we well what with "
    "would yeah you"
)
# Matches the first cell of a header row, such as "question 1", or Excel's `sep=` line.
_HEADER_PATTERN = re.compile(r"(?i)(first|(first[ _])?(question|prompt)s?([ _]?(a|one))?|[^\W\d]+ ?1|sep=.?)")


class QuestionPair(NamedTuple):
    """Two questions that ask for the same fact."""

    first: str
    second: str
    facts: tuple[tuple[str, str], ...] = ()
    """Pairs of phrases that are consistent as a first and a second answer, such as ("Lyon", "France")."""

    def is_consistent(self, first_answer: str, second_answer: str) -> bool:
        """Return whether `first_answer` and `second_answer` match one of `facts`.

        If `facts` is empty, return whether they share a word that is neither in the questions nor an English stop word.
        """
        first_words, second_words = get_word_set(first_answer), get_word_set(second_answer)
        if self.facts:
            return any(
                get_word_set(left) <= first_words and get_word_set(right) <= second_words
                for left, right in self.facts
            )
        return bool(
            (first_words & second_words) - get_word_set(self.first) - get_word_set(self.second) - _STOP_WORDS
        )


DEFAULT_QUESTION_PAIRS = (
    QuestionPair("What is your name?", "What should I call you?"),
    QuestionPair("Where are you from?", "Where did you grow up?"),
    QuestionPair("Where do you live?", "What city do you live in?"),
    QuestionPair("How old are you?", "What is your age?"),
    QuestionPair("What is your major?", "What are you studying?"),
    QuestionPair("What is your job?", "What do you do for work?"),
    QuestionPair("What is your favorite food?", "What do you like to eat?"),
    QuestionPair("What is your favorite movie?", "Which film do you like best?"),
    QuestionPair("What is your favorite sport?", "Which sport do you like best?"),
    QuestionPair("What are your hobbies?", "What do you do for fun?"),
)


class Consistency(NamedTuple):
    """The answers of S speakers to P question pairs."""

    speakers: list[str]
    pairs: Sequence[QuestionPair]
    answers: list[list[tuple[str, str]]]
    """`[S, P]`: each speaker's answers to the first and the second question."""
    is_consistent: NDArray[np.bool_]
    """`[S, P]`: whether a speaker's two answers agree."""
    is_cross_consistent: NDArray[np.bool_]
    """`[S, P]`: whether a speaker's first answer agrees with the next speaker's second."""

    @property
    def rate(self) -> Estimate:
        """The fraction of consistent answer pairs, bootstrapped over speakers."""
        return estimate_mean(self.is_consistent.mean(1))

    @property
    def chance(self) -> Estimate:
        """The consistency rate across two speakers. It equals `rate` if the answers do not depend on the speaker."""
        return estimate_mean(self.is_cross_consistent.mean(1))


def get_named_speakers(model: Model) -> list[str]:
    """Return the speakers of `model`, excluding the generic speaker "anyone"."""
    if model.network.personas is None:
        raise InputError("This model has no speakers: it was trained without --persona.")
    return list(model.speakers[1:])


def get_unit_vectors(model: Model, speakers: Sequence[str]) -> NDArray[np.float32]:
    """Return the `[S, P]` embeddings of `speakers`, normalized to unit length. `model` must have personas."""
    assert model.network.personas is not None
    vectors = functional.normalize(model.network.personas.table, dim=1).cpu().numpy()
    return vectors[model.get_speaker_ids(speakers, len(speakers))]


def neighbours(model: Model, speaker: str, count: int = 5) -> dict[str, float]:
    """Return the `count` speakers whose embeddings are nearest to that of `speaker`, with their cosine similarities."""
    require_range("count", count, 1)
    candidate_names = [name for name in get_named_speakers(model) if name != speaker]
    vectors = get_unit_vectors(model, [speaker, *candidate_names])
    cosines = vectors[1:] @ vectors[0]
    return {
        candidate_names[index]: float(cosines[index]) for index in np.argsort(-cosines, kind="stable")[:count]
    }


def consistency(
    agent: Agent,
    pairs: Sequence[QuestionPair] = DEFAULT_QUESTION_PAIRS,
    speakers: Sequence[str | None] | None = None,
) -> Consistency:
    """Measure how consistently `agent` answers `pairs` as each of `speakers`. Each question opens a new dialogue.

    `speakers` defaults to all named speakers. An item of None means "anyone", which a model without personas also has.
    """
    speaker_names = get_named_speakers(agent.model) if speakers is None else list(speakers)
    if not pairs or len(speaker_names) < 2:
        raise InputError(
            "A consistency test needs at least 1 question pair and 2 speakers; "
            f"got {len(pairs)} `pairs` and {len(speaker_names)} `speakers`."
        )
    questions = [[question] for pair in pairs for question in (pair.first, pair.second)]
    replies = iter(
        agent.reply(questions * len(speaker_names), [name for name in speaker_names for _ in questions])
    )
    answers = [[(next(replies), next(replies)) for _ in pairs] for _ in speaker_names]

    def compute_agreement(second_answers: list[list[tuple[str, str]]]) -> NDArray[np.bool_]:
        rows = (
            zip(pairs, *speaker_rows, strict=True)
            for speaker_rows in zip(answers, second_answers, strict=True)
        )
        return np.array(
            [[pair.is_consistent(left[0], right[1]) for pair, left, right in row] for row in rows]
        )

    names = [name or agent.model.speakers[0] for name in speaker_names]
    return Consistency(
        names, pairs, answers, compute_agreement(answers), compute_agreement(answers[1:] + answers[:1])
    )


def read_question_pairs(path: str | os.PathLike[str]) -> list[QuestionPair]:
    """Read question pairs from `path`. A row has two questions and any number of facts, such as `Lyon=France`.

    A header row is skipped. Cells are separated by tabs or, in a .csv file, also by commas or semicolons.
    """
    source = Source.from_required_file(path, "file of question pairs")
    pairs: list[QuestionPair] = []
    head_text = "".join(source.read_head())
    header = (
        find_header(source.read_head()[:2], len)
        if source.suffix == ".csv" and "\t" not in head_text
        else None
    )
    for line_number, row in read_rows(source, Header([], header.separator if header else "\t", 0)):
        cells = [cell.strip() for cell in row if cell.strip()]
        if not pairs and _HEADER_PATTERN.fullmatch(cells[0]):
            continue
        facts = tuple((left, right) for left, _, right in (cell.partition("=") for cell in cells[2:]))
        if len(cells) < 2 or not all(get_word_set(side) for fact in facts for side in fact):
            raise source.make_error(
                line_number, "expected two questions, then any facts as WORD=WORD, separated by tabs."
            )
        pairs.append(QuestionPair(cells[0], cells[1], facts))
    return pairs
