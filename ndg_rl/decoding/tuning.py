"""Grid search for the MMI weights on held-out dialogues."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ndg_rl.corpus import Dialogue
from ndg_rl.decoding.agent import Agent
from ndg_rl.decoding.hypotheses import Objective
from ndg_rl.decoding.settings import Decoding, Method
from ndg_rl.errors import InputError
from ndg_rl.models.config import MmiWeights
from ndg_rl.models.model import Model
from ndg_rl.models.speakers import infer_addressees
from ndg_rl.settings import require_range
from ndg_rl.terminal import create_progress_bar
from ndg_rl.words import compute_distinct_n, words

ANTILM_LAMBDAS = (0.3, 0.5, 0.6, 0.65)
THRESHOLDS = (4, 8, 12)
BIDI_LAMBDAS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1.0)
GAMMAS = (-0.1, 0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.9)
QUALITY_GAIN = 1.2
"""The approximate relative BLEU gain that the paper reports for MMI-bidi."""

QualityMetric = Callable[[Sequence[str], Sequence[str]], float]
"""A function from generated replies and reference replies to a score, such as BLEU."""


class Exchanges(NamedTuple):
    """Held-out histories with their reference replies. A speaker who is unknown to the model is None."""

    histories: list[list[str]]
    replies: list[str]
    speakers: list[str | None]
    addressees: list[str | None]


def sample_exchanges(
    model: Model, dialogues: Iterable[Dialogue], exchange_count: int, seed: int = 0
) -> Exchanges:
    """Sample at most `exchange_count` replies without replacement, round-robin over the shuffled `dialogues`."""
    require_range("the number of messages", exchange_count, 1)
    generator = np.random.default_rng(seed % 2**64)
    eligible_dialogues = [dialogue for dialogue in dialogues if len(dialogue) > 1]
    if not eligible_dialogues:
        raise InputError("There is no held-out dialogue of two turns or more; expected at least one.")
    selected_dialogues = [
        eligible_dialogues[index] for index in generator.permutation(len(eligible_dialogues))[:exchange_count]
    ]
    positions_by_dialogue = [
        [(dialogue, turn_index + 1) for turn_index in generator.permutation(len(dialogue) - 1)]
        for dialogue in selected_dialogues
    ]
    reply_positions = filter(
        None, itertools.chain.from_iterable(itertools.zip_longest(*positions_by_dialogue))
    )
    exchanges, known_speakers = Exchanges([], [], [], []), set(model.speakers)
    for dialogue, turn_index in itertools.islice(reply_positions, exchange_count):
        speaker_names, texts = zip(*dialogue, strict=True)
        exchanges.histories.append(list(texts[:turn_index]))
        exchanges.replies.append(texts[turn_index])
        for name_column, name in (
            (exchanges.speakers, speaker_names[turn_index]),
            (exchanges.addressees, infer_addressees(speaker_names)[turn_index]),
        ):
            name_column.append(name if name in known_speakers else None)
    return exchanges


class Trial(NamedTuple):
    """The metrics of one decoding method under one objective."""

    decode: Method
    objective: Objective
    quality: float
    distinct_2: float
    mean_word_count: float


class TuningResult(NamedTuple):
    beam: Trial
    antilm: Trial
    bidi: Trial
    trials: list[Trial]
    bidi_temperature: float = 0.0

    @property
    def weights(self) -> MmiWeights:
        antilm_objective, bidi_objective = self.antilm.objective, self.bidi.objective
        return MmiWeights(
            antilm_objective.antilm,
            antilm_objective.bonus,
            antilm_objective.threshold,
            bidi_objective.backward,
            bidi_objective.bonus,
            tuned=True,
            bidi_temperature=self.bidi_temperature,
        )


def select_trial(trials: Sequence[Trial], beam_trial: Trial) -> Trial:
    """Return the trial with the highest distinct-2 among those with `QUALITY_GAIN` times `beam_trial`'s quality.

    If there is none, return the trial with the highest quality. Quality alone favors long stock phrases, and
    distinct-2 alone favors noise, even at the quality of beam search.
    """
    min_quality = min(QUALITY_GAIN * beam_trial.quality, max(trial.quality for trial in trials))
    return max(
        (trial for trial in trials if trial.quality >= min_quality), key=lambda trial: trial.distinct_2
    )


def tune_mmi_weights(
    model: Model,
    exchanges: Exchanges,
    quality_metric: QualityMetric,
    show_progress: bool = False,
    mmi_temperature: float = 0.0,
) -> TuningResult:
    """Evaluate a grid of weights for each MMI method on `exchanges`, at the default width. `model` is unchanged.

    MMI-bidi reranks samples at `mmi_temperature` or, if it is 0, the N-best list of beam search.
    """
    # Neither gamma nor the mmi-bidi lambda affects the beam search, so all their values share one search.
    search_grid = [
        (Decoding("beam"), [Objective()]),
        *(
            (
                Decoding("mmi-antilm", mmi_lambda=mmi_lambda, mmi_threshold=mmi_threshold),
                [Objective(mmi_lambda, mmi_threshold, bonus=length_bonus) for length_bonus in GAMMAS],
            )
            for mmi_lambda, mmi_threshold in itertools.product(ANTILM_LAMBDAS, THRESHOLDS)
        ),
        (
            Decoding("mmi-bidi", mmi_lambda=1.0, mmi_temperature=mmi_temperature),
            [
                Objective(backward=mmi_lambda, bonus=length_bonus)
                for mmi_lambda, length_bonus in itertools.product(BIDI_LAMBDAS, GAMMAS)
            ],
        ),
    ]
    trials = []
    with create_progress_bar(show_progress) as progress_bar:
        task_id = progress_bar.add_task(
            "tuning",
            total=len(exchanges.replies)
            * sum(decoding_settings.width for decoding_settings, _ in search_grid),
        )
        for decoding_settings, objectives in search_grid:
            replies_by_objective: list[list[str]] = [[] for _ in objectives]
            for hypotheses in Agent(model, None, decoding_settings).generate_hypotheses(
                exchanges.histories, exchanges.speakers, exchanges.addressees
            ):
                for objective, texts in zip(objectives, replies_by_objective, strict=True):
                    texts += model.decode(hypotheses.select_best_tokens(objective(hypotheses)))
                progress_bar.advance(
                    task_id, decoding_settings.width * (int(hypotheses.message_indices.max()) + 1)
                )
            for objective, texts in zip(objectives, replies_by_objective, strict=True):
                mean_word_count = float(np.mean([len(words(text)) for text in texts]))
                trials.append(
                    Trial(
                        decoding_settings.decode,
                        objective,
                        quality_metric(texts, exchanges.replies),
                        compute_distinct_n(texts, 2),
                        mean_word_count,
                    )
                )
    antilm_trial, bidi_trial = (
        select_trial([trial for trial in trials if trial.decode == method], trials[0])
        for method in ("mmi-antilm", "mmi-bidi")
    )
    return TuningResult(trials[0], antilm_trial, bidi_trial, trials, mmi_temperature)
