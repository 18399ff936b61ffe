"""Persona consistency on a generated corpus in which each speaker has fixed facts."""

import random
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.papers.perplexity import train_model, write_splits
from benchmarks.papers.study import Study
from ndg_rl.corpus import Dialogue, Turn
from ndg_rl.decoding.agent import load_agent
from ndg_rl.evaluation.consistency import Consistency, QuestionPair, consistency
from ndg_rl.models.config import ModelConfig, PretrainSettings
from ndg_rl.terminal import print_table


class Topic(NamedTuple):
    pair: QuestionPair
    answer_templates: tuple[str, ...]
    """Format strings for the answer to either question."""


def build_topic(first_question: str, second_question: str, facts: str, *answer_templates: str) -> Topic:
    """Return a topic. `facts` is a space-separated list of answers, written `A=B` if they differ by question."""
    return Topic(
        QuestionPair(
            first_question,
            second_question,
            tuple((fact.split("=")[0], fact.split("=")[-1]) for fact in facts.split()),
        ),
        answer_templates,
    )


TOPICS = (
    build_topic(
        "What city do you live in?",
        "What country do you live in?",
        "Lyon=France Osaka=Japan Lima=Peru Cairo=Egypt Perth=Australia Oslo=Norway Delhi=India "
        "Porto=Portugal",
        "I live in {}.",
        "In {}, for now.",
    ),
    build_topic(
        "How old are you?",
        "In which year were you born?",
        "19=1997 23=1993 28=1988 34=1982 41=1975 47=1969 55=1961 62=1954",
        "That would be {}.",
        "Well, {}.",
    ),
    build_topic(
        "What is your job?",
        "Where do you work?",
        "nurse=hospital teacher=school cook=restaurant judge=court farmer=farm "
        "actor=theatre miner=mine clerk=bank",
        "A {}, these days.",
        "Oh, a {}.",
    ),
    build_topic(
        "What is your favourite food?",
        "What do you like to eat?",
        "soup rice pasta cheese curry salad fish bread",
        "I love {}.",
        "Mostly {}.",
    ),
)
SPEAKER_COUNT = 100
CONFIG = ModelConfig(vocab_size=600, embedding_size=48, hidden_size=64, max_tokens=12, window=2)
SETTINGS = PretrainSettings(
    steps=1200, batch_tokens=1000, learning_rate=0.02, dropout=0.0, speaker_turns=1, patience=8
)


def get_speaker_facts(speaker: str) -> list[tuple[str, str]]:
    """Return the fact of `speaker` for each of `TOPICS`, sampled with the speaker's name as the seed."""
    rng = random.Random(speaker)
    return [rng.choice(topic.pair.facts) for topic in TOPICS]


def generate_interviews(speakers: list[str], dialogue_count: int, seed: int) -> Iterator[Dialogue]:
    """Yield `dialogue_count` dialogues in which one of `speakers` asks another about two topics.

    The topics differ, so the history never contains the answer.
    """
    rng = random.Random(seed)
    for _ in range(dialogue_count):
        asker, answerer = rng.sample(speakers, 2)
        turns = []
        for topic_index in rng.sample(range(len(TOPICS)), 2):
            question_index, (pair, answer_templates) = rng.randrange(2), TOPICS[topic_index]
            turns += [
                Turn(asker, pair[question_index]),
                Turn(
                    answerer,
                    rng.choice(answer_templates).format(
                        get_speaker_facts(answerer)[topic_index][question_index]
                    ),
                ),
            ]
        yield tuple(turns)


def write_corpus(output_directory: Path, speakers: list[str], dialogues_per_speaker: int = 60) -> None:
    counts = {"train": dialogues_per_speaker, "valid": 5}
    write_splits(
        output_directory,
        {
            split: list(generate_interviews(speakers, count * len(speakers), seed))
            for seed, (split, count) in enumerate(counts.items())
        },
    )


def evaluate_consistency(
    model_directory: Path, speakers: list[str], decode: str, device: str = "auto"
) -> Consistency:
    """Return the consistency of the model in `model_directory`. One without personas also answers once per speaker."""
    agent = load_agent(model_directory, decode=decode, device=device)
    names = [name if name in agent.model.speakers else None for name in speakers]
    return consistency(agent, [topic.pair for topic in TOPICS], names)


def compute_fact_accuracy(result: Consistency, speakers: list[str]) -> float:
    """Return the fraction of question pairs in `result` for which both answers match the speaker's fact."""
    return (
        sum(
            pair._replace(facts=(fact,)).is_consistent(*answers)
            for speaker, row in zip(speakers, result.answers, strict=True)
            for pair, fact, answers in zip(result.pairs, get_speaker_facts(speaker), row, strict=True)
        )
        / result.is_consistent.size
    )


def measure_facts(study: Study) -> None:
    """Train a baseline and a speaker model with the first seed, and print the consistency of both."""
    speaker_names, rows = [f"speaker {index}" for index in range(SPEAKER_COUNT)], []
    write_corpus(data := study.out / "facts", speaker_names)
    settings = study.apply_overrides(asdict(CONFIG) | asdict(SETTINGS)) | {"seed": study.seeds[0]}
    del settings["new_learning_rate"]
    for persona in ("none", "speaker"):
        directory = train_model(study, data, settings | {"persona": persona}, None)
        for decode in ("sample", "greedy", "mmi-bidi"):
            result = evaluate_consistency(directory, speaker_names, decode, study.device)
            rows.append(
                (
                    persona,
                    decode,
                    f"{result.rate:.1%}",
                    f"{result.chance:.1%}",
                    f"{compute_fact_accuracy(result, speaker_names):.1%}",
                )
            )
    header = ("persona", "decoder", "consistent", "between two speakers", "the speaker's own fact")
    print_table(f"{SPEAKER_COUNT} speakers, {len(TOPICS)} pairs of questions each", header, rows)
