"""Agents' replies to the same messages, shuffled for blind human evaluation on a page of pairs or a sense sheet."""

import itertools
import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ndg_rl import storage
from ndg_rl.corpus import sample_items
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.agent_loading import AgentSource
from ndg_rl.envs.openers import History
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import play_dialogues
from ndg_rl.errors import InputError
from ndg_rl.evaluation.comparison.agent_sources import assign_agent_names, get_source_label, load_agents
from ndg_rl.evaluation.comparison.results import HUMAN_AGENT
from ndg_rl.evaluation.consistency import DEFAULT_QUESTION_PAIRS, read_question_pairs
from ndg_rl.evaluation.human.key_encoding import encode_key
from ndg_rl.evaluation.human.sense_sheet import MAX_AGENT_COUNT, SheetKey, build_sense_sheet
from ndg_rl.evaluation.metrics.held_out import sample_held_out_dialogues
from ndg_rl.evaluation.pages.rendering import write_page
from ndg_rl.evaluation.pages.settings import JudgeSettings, parse_page_options
from ndg_rl.evaluation.verdicts import FORMAT_VERSION, PageKey
from ndg_rl.models.model import Model
from ndg_rl.models.streams import seeded
from ndg_rl.rewards.extras import Question

_INSTRUCTIONS = {
    "replies": ("Which is the better reply?", "Prefer one that makes sense, fits, and is easy to answer."),
    "dialogues": ("Which is the better conversation?", "Prefer one that makes sense, and keeps moving."),
    "personas": (
        "Whose two answers agree better?",
        "Each side is one speaker, asked twice. Prefer answers that could both be true, and say something.",
    ),
}
_BATCH_SIZE = 512


class Prompt(NamedTuple):
    """The input that every agent receives for one item of a page or sheet."""

    messages: History
    """The openers, each of which starts a separate dialogue."""
    speaker: str | None = None
    human_dialogue: History = ()
    """The corpus dialogue that the message opens, if there is one."""


class Pair(NamedTuple):
    messages: History
    left: list[list[str]]
    """For each message, the turns that follow it."""
    right: list[list[str]]


def judge(
    first: AgentSource,
    second: AgentSource,
    out: str | os.PathLike[str] = "judge.html",
    *,
    overwrite: bool = False,
    **options: Any,
) -> PageKey:
    """Write a page of blind pairs from the agents `first` and `second` to `out`, and return its key.

    An agent is any source that `evaluate` accepts. `options` are fields of `JudgeSettings`. Pairs in which both
    agents give identical replies are omitted.
    """
    settings = parse_page_options(JudgeSettings, options)
    storage.check_output_file(
        Path(out), overwrite, [first, second, settings.data, settings.questions, settings.model]
    )
    if settings.kind == "sense":
        raise InputError("`judge` does not accept kind='sense'. Call ndg_rl.sense_sheet instead.")
    _validate_settings(settings)
    agents, base_model = load_agents([first, second], settings.model, settings.device)
    models = [agent.model or base_model for agent in agents]
    prompts = (
        _sample_persona_prompts(models, settings)
        if settings.kind == "personas"
        else _sample_opener_prompts(base_model, settings)
    )
    responses = [_generate_responses(*side, prompts, settings) for side in zip(agents, models, strict=True)]
    pairs = [
        Pair(prompt.messages, left, right)
        for prompt, left, right in zip(prompts, *responses, strict=True)
        if left != right
    ]
    agent_names = get_source_label(first), get_source_label(second)
    if not pairs:
        raise InputError(
            f"{agent_names[0]} and {agent_names[1]} gave identical replies in all {len(prompts)} pairs; "
            "expected at least 1 pair that differs."
        )
    pairs, first_is_left = shuffle_pairs(pairs, settings.seed)
    study_id = storage.compute_fingerprint(ascii((agent_names, pairs, first_is_left)))
    pair_texts = tuple(
        (pair.messages[0], pair.left[0][0], pair.right[0][0]) for pair in pairs if settings.kind == "replies"
    )
    key = PageKey(study_id, agent_names, settings.kind, first_is_left, len(prompts) - len(pairs), pair_texts)
    question, advice = _INSTRUCTIONS[settings.kind]
    header = {"format_version": FORMAT_VERSION, "key": encode_key(key)}
    write_page(
        Path(out),
        overwrite,
        "judge.html",
        pairs=pairs,
        question=question,
        advice=advice,
        study=study_id,
        header=header,
    )
    return key


def sense_sheet(
    agents: Sequence[AgentSource] | Mapping[str, AgentSource],
    out: str | os.PathLike[str] = "sheet.txt",
    *,
    overwrite: bool = False,
    **options: Any,
) -> SheetKey:
    """Write a blind rating sheet for `agents` to `out`, and return its key.

    An agent is any source that `evaluate` accepts. `options` are fields of `JudgeSettings`. If the data has human
    replies, the sheet includes them.
    """
    settings = parse_page_options(JudgeSettings, {"kind": "sense", **options})
    sources = assign_agent_names(agents, [HUMAN_AGENT])
    path = Path(out)
    storage.check_output_file(path, overwrite, [*sources.values(), settings.data, settings.model])
    _validate_settings(settings)
    if path.suffix.lower() != ".txt" or not 0 < len(sources) < MAX_AGENT_COUNT:
        raise InputError(
            f"A sense sheet needs a .txt file and 1 to {MAX_AGENT_COUNT - 1} agents; "
            f"got {path} and {len(sources)} agents."
        )
    loaded_agents, base_model = load_agents(list(sources.values()), settings.model, settings.device)
    prompts, dialogues = _sample_opener_prompts(base_model, settings), {}
    for name, agent in zip(sources, loaded_agents, strict=True):
        model = agent.model or base_model
        responses = _generate_responses(agent, model, prompts, settings)
        dialogues[name] = [
            (*prompt.messages, *turns) for prompt, (turns,) in zip(prompts, responses, strict=True)
        ]
    if all(len(prompt.human_dialogue) > settings.turn for prompt in prompts):
        dialogues[HUMAN_AGENT] = [prompt.human_dialogue[: settings.turn + 1] for prompt in prompts]
    text, key = build_sense_sheet(dialogues, settings.turn, settings.seed)
    with storage.open_output_path(path, overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    return key


def _validate_settings(settings: JudgeSettings) -> None:
    if (settings.data if settings.kind == "personas" else settings.questions) is not None:
        raise InputError(
            f"--questions requires --kind personas, and --data requires another kind; got --kind {settings.kind}."
        )
    for name, kind in (("turns", "dialogues"), ("turn", "sense")):
        if settings.kind != kind and getattr(settings, name) != getattr(JudgeSettings, name):
            raise InputError(f"--{name} requires --kind {kind}; got --kind {settings.kind}.")


def shuffle_pairs(pairs: Sequence[Pair], seed: int) -> tuple[list[Pair], tuple[bool, ...]]:
    """Return `pairs` in random order with the sides of a random half swapped, and a mask of the unswapped pairs."""
    # The texts are part of the seed. Otherwise every page would have the same sequence of sides.
    generator = random.Random(ascii((seed, pairs)))
    parity = generator.randrange(2)
    first_is_left = tuple(index % 2 == parity for index in generator.sample(range(len(pairs)), len(pairs)))
    shuffled_pairs = [
        pair if is_unswapped else Pair(pair.messages, pair.right, pair.left)
        for pair, is_unswapped in zip(generator.sample(pairs, len(pairs)), first_is_left, strict=True)
    ]
    return shuffled_pairs, first_is_left


def _sample_opener_prompts(model: Model, settings: JudgeSettings) -> list[Prompt]:
    if settings.data is None and model.openers is not None:
        histories: list[History] = [
            (text,) for text in sample_items(model.openers.test, settings.count, settings.seed)
        ]
    elif settings.data is None:
        random_keys = seeded(settings.seed, np.arange(settings.count))
        histories = Simulator(model, Question(), "self").start(random_keys).histories
    else:
        dialogues = sample_held_out_dialogues(settings.data, settings.count, settings.seed)
        histories = [tuple(turn.text for turn in dialogue) for dialogue in dialogues]
    return list({history[0]: Prompt(history[:1], None, history) for history in histories}.values())


def _sample_persona_prompts(models: list[Model], settings: JudgeSettings) -> list[Prompt]:
    """Sample question pairs for the speakers that are common to all persona models in `models`."""
    speaker_sets = [set(model.speakers[1:]) for model in models if model.config.persona != "none"]
    speakers: list[str | None] = [*sorted(set.intersection(*speaker_sets))] if speaker_sets else [None]
    question_pairs = (
        DEFAULT_QUESTION_PAIRS if settings.questions is None else read_question_pairs(settings.questions)
    )
    prompts = [
        Prompt((pair.first, pair.second), name) for pair, name in itertools.product(question_pairs, speakers)
    ]
    if not prompts:
        raise InputError(
            "--kind personas needs at least 1 question pair and 1 speaker that the agents share; "
            f"got {len(question_pairs)} pairs and {len(speakers)} speakers."
        )
    return random.Random(settings.seed).sample(prompts, min(settings.count, len(prompts)))


def _generate_responses(
    agent: ReplyGenerator, model: Model, prompts: list[Prompt], settings: JudgeSettings
) -> list[list[list[str]]]:
    """Return the self-play turns of `agent` for each message of each of `prompts`. No dialogue terminates early."""
    turn_count = settings.turns if settings.kind == "dialogues" else settings.turn
    simulator = Simulator(model, Question(), "self", max_turns=turn_count)
    has_personas = model.config.persona != "none"
    rows = [
        ((text,), prompt.speaker if has_personas else None) for prompt in prompts for text in prompt.messages
    ]
    responses = []
    for start in range(0, len(rows), _BATCH_SIZE):
        histories, speakers = zip(*rows[start : start + _BATCH_SIZE], strict=True)
        random_keys = seeded(settings.seed, start + np.arange(len(histories)))
        dialogues = simulator.start(
            random_keys, histories, model.get_speaker_pair_ids(speakers, None, len(histories))
        )
        transcripts = play_dialogues(simulator, agent, dialogues, stop_on_ending=False)
        responses += [transcript.texts for transcript in transcripts]
    message_count = len(prompts[0].messages)
    return [responses[start : start + message_count] for start in range(0, len(responses), message_count)]
