"""`ndg speakers`."""

from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from ndg_rl.cli.reply import DEFAULT_AGENT_FLAGS, DEFAULT_DECODING_FLAGS, AgentFlags, DecodingFlags
from ndg_rl.terminal import log_message, print_json, print_table, printable

if TYPE_CHECKING:
    from ndg_rl.evaluation.consistency import Consistency

_DEFAULT_NEIGHBOUR_COUNT = 5


def run_command(
    agent_flags: tyro.conf.OmitArgPrefixes[AgentFlags] = DEFAULT_AGENT_FLAGS,
    decoding_flags: tyro.conf.OmitArgPrefixes[DecodingFlags] = DEFAULT_DECODING_FLAGS,
    near: str | None = None,
    count: int = _DEFAULT_NEIGHBOUR_COUNT,
    consistency: bool = False,
    pairs: Path | None = None,
    plot: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """List or plot a model's speakers, find a speaker's nearest neighbours, or test the consistency of their answers.

    Args:
        near: A speaker whose nearest neighbours, by the cosine similarity of their embeddings, are shown.
        count: The number of neighbours to show.
        consistency: Ask every speaker pairs of questions about one fact. With --speaker, show its answers.
        pairs: A tab-separated file of custom pairs. Each line has two questions, then any facts as WORD=WORD.
        plot: A PNG, SVG or PDF file for a map of the speaker embeddings. With --json, also print the coordinates.
        overwrite: Replace the plot file if it exists.
        json: Print JSON.
    """
    from ndg_rl.errors import InputError
    from ndg_rl.evaluation import consistency as consistency_module

    if near is not None and (consistency or pairs):
        raise InputError("Pass --near or --consistency, not both.")
    if plot and (near is not None or consistency or pairs):
        raise InputError("--plot draws all speakers. Pass it without --near, --consistency and --pairs.")
    if overwrite and not plot:
        raise InputError("--overwrite has no effect without --plot.")
    if not (consistency or pairs) and (decoding_flags.overrides or agent_flags.speaker):
        raise InputError("--speaker and the decoding flags have no effect without --consistency.")
    if agent_flags.addressee:
        raise InputError(
            "--addressee has no effect in ndg speakers, which asks its questions without a persona."
        )
    if near is None and count != _DEFAULT_NEIGHBOUR_COUNT:
        raise InputError("--count has no effect without --near.")
    question_pairs = (
        consistency_module.DEFAULT_QUESTION_PAIRS
        if pairs is None
        else consistency_module.read_question_pairs(pairs)
    )
    agent = agent_flags.load_lstm_agent(decoding_flags)
    speaker_names = consistency_module.get_named_speakers(agent.model)
    if consistency or pairs:
        tested_speakers = (
            speaker_names
            if agent_flags.speaker in (None, *speaker_names)
            else [agent_flags.speaker, *speaker_names]
        )
        _print_consistency(
            consistency_module.consistency(agent, question_pairs, tested_speakers), agent_flags.speaker, json
        )
    elif plot:
        from ndg_rl.evaluation.speaker_map import compute_speaker_map

        speaker_map = compute_speaker_map(agent.model)
        speaker_map.plot(plot, overwrite)
        log_message(f"Wrote a map of {len(speaker_names):,} speakers to {plot}.")
        if json:
            print_json(dict(zip(speaker_names, speaker_map.coordinates.tolist(), strict=True)))
    elif near is not None:
        similarities = consistency_module.neighbours(agent.model, near, count)
        if json:
            print_json(similarities)
        else:
            print_table(
                f"Nearest to {near}",
                ("speaker", "cosine"),
                [(name, f"{similarity:.3f}") for name, similarity in similarities.items()],
            )
    elif json:
        print_json(speaker_names)
    else:
        print("\n".join(map(printable, speaker_names)))


def _print_consistency(consistency: Consistency, speaker: str | None, use_json: bool) -> None:
    if use_json:
        answers = {
            name: [
                {"answers": answer_pair, "agree": is_consistent}
                for answer_pair, is_consistent in zip(answer_pairs, consistency_flags, strict=True)
            ]
            for name, answer_pairs, consistency_flags in zip(
                consistency.speakers, consistency.answers, consistency.is_consistent.tolist(), strict=True
            )
            if speaker in (None, name)
        }
        rate_intervals = {
            "consistent": consistency.rate.interval._asdict(),
            "chance": consistency.chance.interval._asdict(),
        }
        print_json(
            {**rate_intervals, "questions": [pair[:2] for pair in consistency.pairs], "speakers": answers}
        )
        return
    pair_rates = zip(
        consistency.pairs,
        consistency.is_consistent.mean(0),
        consistency.is_cross_consistent.mean(0),
        strict=True,
    )
    rows = [
        (pair.first, pair.second, f"{rate:.0%}", f"{chance_rate:.0%}")
        for pair, rate, chance_rate in pair_rates
    ]
    rows.append(("all", "", f"{consistency.rate:.1%}", f"{consistency.chance:.1%}"))
    print_table(
        f"Answers that agree, over {len(consistency.speakers)} speakers",
        ("first", "second", "same speaker", "two speakers"),
        rows,
    )
    if speaker is not None:
        speaker_index = consistency.speakers.index(speaker)
        speaker_results = zip(
            consistency.pairs,
            consistency.answers[speaker_index],
            consistency.is_consistent[speaker_index],
            strict=True,
        )
        rows = [
            (pair.first, *answers, "yes" if is_consistent else "no")
            for pair, answers, is_consistent in speaker_results
        ]
        print_table(
            f"What {speaker} says", ("first question", "first answer", "second answer", "agree"), rows
        )
