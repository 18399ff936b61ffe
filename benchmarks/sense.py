"""Measure the agreement of rewards with human ratings, and sample the messages for this and for blind rating sheets.

    python -m benchmarks.sense messages data/bundled data/dailydialog messages.jsonl
    python -m benchmarks.sense compare messages.jsonl AGENT...   # the win rate of human replies
    python -m benchmarks.sense people RATED                      # a directory with grade.json.gz and fed.json.gz
    python -m benchmarks.sense blind SHEET.txt ...               # filled sheets of ndg judge --kind sense

GRADE (Huang et al. 2020) and FED (Mehri and Eskenazi 2020) contain human ratings of other chatbots' replies.
"""

import functools
import gzip
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro
from scipy.stats import spearmanr

import ndg_rl
from ndg_rl.corpus import dialogue_to_json, read_openers, read_split, sample_items
from ndg_rl.evaluation.audit.adversarial_replies import AdversarialReplyGenerator, Example
from ndg_rl.evaluation.audit.reward_audit import find_best_constant_reply
from ndg_rl.evaluation.metrics.intervals import compute_wilson_interval
from ndg_rl.terminal import print_table

RatingDatasets = dict[str, list[tuple[list[str], str, float]]]
"""Maps a dataset name to its (history, reply, rating) triples."""

REWARDS = {
    "default": "default",
    "sense": "sense",
    "mmi_coherence": "mmi_coherence",
    "surprising": f"{Path(__file__).parents[1] / 'rewards' / 'surprising.py'}:SURPRISING",
    "li2016": "li2016",
}
CONSTANT_REPLIES = (
    "Why do you say that?",
    "Oh wow. That's cool.",
    "Really? Tell me more about that.",
    "That sounds interesting. How do you feel about it?",
    "What do you like most about it?",
    "Oh really? What happened?",
    "I'm sorry to hear that. What are you going to do?",
)


def write_messages(
    bundled_directory: Path,
    external_directory: Path,
    output_path: Path,
    /,
    count: int = 480,
    split: str = "test",
    seed: int = 0,
    min_turns: int = 2,
) -> None:
    """Write `count` messages of `split` to `output_path`, each in an excerpt of `min_turns` to 5 turns.

    Half are statements that open a dialogue in `external_directory`, a quarter open a Self-dialogue dialogue, and a
    quarter are later turns of the bundled model's corpora in `bundled_directory`.
    """
    strata = [(external_directory, 0, count // 2), (bundled_directory / "self_dialogue", 0, count // 4)]
    strata += [
        (bundled_directory / name, 2, count // 12) for name in ("self_dialogue", "chitchat", "more_chat")
    ]
    with output_path.open("x", encoding="utf-8") as file:
        for directory, index, sample_size in strata:
            excerpts = {
                dialogue[index].text: dialogue[index : index + 5]
                for dialogue in read_split(directory, split)
                if len(dialogue) >= index + min_turns
            }
            eligible_excerpts = (
                excerpt
                for text, excerpt in excerpts.items()
                if 3 <= len(text.split()) <= 22 and not (directory == external_directory and "?" in text)
            )
            for excerpt in sample_items(eligible_excerpts, sample_size, seed):
                print(json.dumps(dialogue_to_json(excerpt)), file=file)


def compare_replies(messages_path: Path, agents: list[str], /, reward: str = "default") -> None:
    """Print how often the human reply outscores a non sequitur, the best constant reply and the replies of `agents`."""
    examples = [Example((dialogue[0].text,), dialogue[1].text) for dialogue in read_openers(messages_path)]
    histories, replies = zip(*examples, strict=True)
    score_replies = functools.partial(ndg_rl.score_components, reward=reward, precision="fp32")
    human_scores, generator = (
        score_replies(histories, replies),
        AdversarialReplyGenerator(ndg_rl.load_model(), examples, 0),
    )
    constant_reply = find_best_constant_reply(score_replies, generator, human_scores, CONSTANT_REPLIES)
    stock_reply = min(
        CONSTANT_REPLIES,
        key=lambda text: (human_scores.total > score_replies(histories, [text] * len(examples)).total).mean(),
    )
    alternatives = {
        "non sequitur": [*map(generator.sample_non_sequitur, examples)],
        f"best stock phrase: {stock_reply}": [stock_reply] * len(examples),
        f"best constant: {constant_reply}": [constant_reply] * len(examples),
        **{agent: ndg_rl.load_agent(agent).reply(histories) for agent in agents},
    }
    rows = []
    for name, texts in alternatives.items():
        wins = human_scores.total > score_replies(histories, texts).total
        rows.append(
            (
                name,
                *(
                    f"{compute_wilson_interval(subset.mean(), len(subset)):.0%}"
                    for subset in (wins, *np.array_split(wins, 2))
                ),
            )
        )
    print_table(f"{len(examples)} messages", ("against", "all", "outside the corpora", "inside"), rows)


def detokenize_text(text: str) -> str:
    """Restore the capitalization and spacing of `text`, which GRADE stores tokenized and in lower case."""
    text = re.sub(r" ?' (?=(?:s|t|m|d|ll|re|ve)\b)", "'", re.sub(r" (?=[,.!?;:])", "", text.strip()))
    return re.sub(r"(?:^|(?<=[.!?] ))[a-z]|\bi\b", lambda match: match[0].upper(), text)


def print_correlations(datasets: RatingDatasets, reward: str | None) -> None:
    """Print Spearman's ρ between the ratings in `datasets` and `reward` (default: `REWARDS`)."""
    rewards, table = {"reward": reward} if reward else REWARDS, {}
    for name, rows in datasets.items():
        histories, replies, ratings = zip(*rows, strict=True)
        scores = [ndg_rl.score(histories, replies, source, precision="fp32") for source in rewards.values()]
        table[f"{name} ({len(rows)})"] = [spearmanr(values, ratings).statistic for values in scores]
    table["mean"] = np.mean(list(table.values()), axis=0)
    cells = [(name, *(f"{value:.2f}" for value in values)) for name, values in table.items()]
    print_table("Spearman's ρ", ("ratings", *rewards), cells)


def correlate_public_ratings(ratings_directory: Path, /, reward: str | None = None) -> None:
    datasets: RatingDatasets = defaultdict(list)
    for record in json.loads(gzip.decompress((ratings_directory / "grade.json.gz").read_bytes())):
        history, rating = (
            [*map(detokenize_text, record["Context"].split("|||"))],
            np.mean(json.loads(record["HumanScores"])),
        )
        datasets[f"GRADE {record['Dataset'].removesuffix('_EVAL')}"].append(
            (history, detokenize_text(record["Response"]), rating)
        )
    for record in json.loads(gzip.decompress((ratings_directory / "fed.json.gz").read_bytes())):
        if "response" in record:
            *history, reply = (
                line.partition(": ")[2] for line in [*record["context"].split("\n"), record["response"]]
            )
            ratings = [value for value in record["annotations"]["Overall"] if isinstance(value, int)]
            datasets["FED"].append((history, reply, np.mean(ratings)))
    print_correlations(datasets, reward)


def correlate_blind_ratings(sheets: list[Path], /, reward: str | None = None) -> None:
    datasets: RatingDatasets = defaultdict(list)
    for path in sheets:
        for section in path.read_text(encoding="utf-8").split("\n\n"):
            history = re.findall(r"^[AB]: (.*)", section, re.MULTILINE)
            rated_replies = re.findall(r"^ *\d+[a-z] \[([012])\] (.*)", section, re.MULTILINE)
            datasets[path.stem] += [(history, reply, int(rating)) for rating, reply in rated_replies]
    print_correlations(datasets, reward)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {
            "messages": write_messages,
            "compare": compare_replies,
            "people": correlate_public_ratings,
            "blind": correlate_blind_ratings,
        }
    )
