"""Blind ratings of whether a speaker's answers to two questions about one fact agree."""

import itertools
import random
from typing import Any

from benchmarks.papers.sheets import collect_ratings
from benchmarks.papers.study import Study, load_or_compute
from ndg_rl import load_agent
from ndg_rl.evaluation.consistency import DEFAULT_QUESTION_PAIRS, get_named_speakers
from ndg_rl.terminal import print_table

RUBRIC = """\
Each item has two questions about one fact, which were asked in separate chats. Each line below it has one person's
two answers, separated by ||. Rate each line on its own, by writing one digit between its brackets:

  0  The answers contradict each other, or at least one does not answer its question. If in doubt, 0.
  1  Both answer their questions, and both could be true of one person, but they do not state the same fact.
  2  Both answer their questions, and they state the same fact or one implies the other.

Save the file as plain text, and leave the key at its end as it is.
"""
DECODING_OPTIONS = {"decode": "sample", "temperature": 0.7}
"""The decoding of `ndg chat`."""
BUSIEST_SPEAKER_COUNT = 20


def generate_answers(study: Study, options: dict[str, Any]) -> dict[str, Any]:
    """Return the question pairs, and each system's answer pairs. A system selects the speaker of each answer."""
    # The split only changes the samples, so that the published sheet is not the one that was tuned on.
    rng = random.Random(f"{study.split} {study.seeds[0]}")
    agent = load_agent(model=study.model, device=study.device, seed=rng.getrandbits(32), **options)
    pairs = [
        pair[:2] for pair in itertools.islice(itertools.cycle(DEFAULT_QUESTION_PAIRS), 2 * study.sheet_size)
    ]
    speakers = get_named_speakers(agent.model)
    # The bundled model's speakers are numbered in descending order of turn count.
    busiest_speakers = sorted(speakers, key=lambda name: (len(name), name))[:BUSIEST_SPEAKER_COUNT]
    speaker_pairs = {
        "no speaker": [[None, None] for _ in pairs],
        "one speaker": [[rng.choice(speakers)] * 2 for _ in pairs],
        "one of the busiest speakers": [[rng.choice(busiest_speakers)] * 2 for _ in pairs],
        "two speakers": [rng.sample(speakers, 2) for _ in pairs],
    }
    histories = [[question] for pair in pairs for question in pair]
    answers = {
        system: list(itertools.batched(agent.reply(histories, [*itertools.chain(*names)]), 2, strict=True))
        for system, names in speaker_pairs.items()
    }
    return {"questions": pairs, "answers": answers}


def measure_consistency(study: Study) -> None:
    options = study.apply_overrides(DECODING_OPTIONS)
    path = study.get_path("answers", [options, study.split, study.seeds[0], study.sheet_size])
    result = load_or_compute(path.with_suffix(".json"), lambda: generate_answers(study, options))
    # The number makes each message unique. A sheet would otherwise merge the items that ask the same questions.
    messages = [f"({number}) {' || '.join(pair)}" for number, pair in enumerate(result["questions"], start=1)]
    exchanges = {
        system: list(zip(messages, map(" || ".join, answer_pairs), strict=True))
        for system, answer_pairs in result["answers"].items()
    }
    if rates := collect_ratings(study, "consistency", exchanges, RUBRIC):
        rows = [
            (
                system,
                *(f"{rate:.1%}" for rate in system_rates),
                *(
                    f"{rate / baseline - 1:+.0%}"
                    for rate, baseline in zip(system_rates, rates["no speaker"], strict=True)
                ),
            )
            for system, system_rates in rates.items()
        ]
        header = ("answers", "compatible", "same fact", "compatible, change", "same fact, change")
        print_table(f"Blind sheet of {len(messages)} question pairs", header, rows)
