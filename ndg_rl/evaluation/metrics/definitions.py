"""The label, number format and description of each metric."""

from typing import NamedTuple


class Metric(NamedTuple):
    label: str
    format: str
    description: str
    direction: int = 0
    """1 if higher values are better, −1 if lower values are better, and 0 if the metric has no direction."""


METRICS = {
    "outcome": Metric("outcome", ".2f", "The agent's terminal reward in the task.", 1),
    "partner_outcome": Metric("partner's outcome", ".2f", "The partner's terminal reward in the task."),
    "success": Metric("success", ".1%", "The fraction of dialogues that reach the task's goal.", 1),
    "length": Metric("length", ".1f", "The number of turns by both sides, excluding the opener."),
    "repeats": Metric(
        "repeats", ".1%", "The fraction of the agent's turns that repeat one of its earlier turns.", -1
    ),
    "drift": Metric(
        "drift", ".2f", "The supervised model's loss on the agent's turns, in nats per token.", -1
    ),
    "sense": Metric("sense", ".3f", "The reward model's probability that a first reply is sensible.", 1),
    "turns": Metric(
        "turns", ".2f", "The number of self-play turns before the first dull or repeated turn.", 1
    ),
    "stranger_turns": Metric(
        "turns (held-out partner)", ".2f", "The metric “turns”, measured against the held-out partner.", 1
    ),
    "reward": Metric("reward", ".3f", "The mean reward per turn.", 1),
    "distinct_1": Metric("distinct-1", ".3f", "Distinct unigrams in the first replies, per word.", 1),
    "distinct_2": Metric("distinct-2", ".3f", "Distinct bigrams in the first replies, per word.", 1),
    "commonest": Metric(
        "most common reply", ".1%", "The fraction of turns that equal the most common reply.", -1
    ),
    "dull": Metric("dull replies", ".1%", "The fraction of turns that are dull or empty.", -1),
    "loops": Metric("loops", ".1%", "The fraction of dialogues in which a turn repeats an earlier turn.", -1),
    "stutter": Metric(
        "within-turn repetition", ".1%", "The fraction of turns that contain a repeated bigram.", -1
    ),
    "words": Metric("words", ".1f", "The mean number of words per turn."),
    "bleu": Metric("BLEU", ".2f", "Corpus BLEU-4 of the first replies against the human references.", 1),
    "perplexity": Metric("perplexity", ".1f", "The agent's per-word perplexity on the human replies.", -1),
    "fluency": Metric(
        "fluency loss", ".2f", "The loss of distilgpt2 on the first replies, in nats per token.", -1
    ),
    "relevance": Metric(
        "relevance",
        ".3f",
        "MiniLM cosine similarity of a first reply to its opener, minus that to other openers.",
        1,
    ),
}
BEST_RESPONSE_METRICS = {
    "copy_outcome": Metric(
        "outcome of a copy", ".2f", "The outcome of a copy of the agent, against the agent."
    ),
    "copy_reward": Metric("reward of a copy", ".3f", "The reward of a copy of the agent, against the agent."),
    "best_response_outcome": Metric(
        "outcome of the best response",
        ".2f",
        "The outcome of a policy that was trained against the frozen agent.",
    ),
    "best_response_reward": Metric(
        "reward of the best response",
        ".3f",
        "The reward of a policy that was trained against the frozen agent.",
    ),
    "best_response_gain": Metric(
        "best response's gain",
        ".3f",
        "The best response's result minus the copy's. It is a lower bound on the agent's exploitability.",
        -1,
    ),
    "frozen_agent_outcome": Metric(
        "outcome against the best response",
        ".2f",
        "The frozen agent's own outcome against its best response.",
        1,
    ),
}


def get_metric(key: str) -> Metric:
    """Return the definition of `key`: a built-in key, a task's measure, or either with the prefix `stranger_`."""
    if metric := METRICS.get(key) or BEST_RESPONSE_METRICS.get(key):
        return metric
    if key.startswith("stranger_"):
        base_metric = get_metric(key.removeprefix("stranger_"))
        return base_metric._replace(
            label=f"{base_metric.label} (held-out partner)",
            description=f"The metric “{base_metric.label}”, measured against the held-out partner.",
        )
    return Metric(key, ".3f", "A metric that the task defines.")
