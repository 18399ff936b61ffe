"""The MMI decoders against beam search, on held-out messages of the Self-dialogue corpus."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.papers.perplexity import FINE_TUNING, train_model, write_splits
from benchmarks.papers.sheets import measure_sense, sample_sheet_exchanges
from benchmarks.papers.study import Study, load_or_compute
from ndg_rl import Agent, load_model
from ndg_rl.corpus import read_split
from ndg_rl.decoding.candidates import Histories
from ndg_rl.decoding.settings import Decoding
from ndg_rl.decoding.tuning import sample_exchanges
from ndg_rl.evaluation.metrics.bleu import estimate_bleu
from ndg_rl.evaluation.metrics.text import estimate_distinct_n
from ndg_rl.terminal import print_table
from ndg_rl.words import words

DECODERS = {
    "beam": Decoding("beam"),
    # A control: MMI's replies are longer than beam's, and length alone raises BLEU.
    "beam, length bonus 1": Decoding("beam", length_bonus=1.0),
    "mmi-antilm": Decoding("mmi-antilm"),
    "mmi-bidi": Decoding("mmi-bidi"),
    "sibling penalty": Decoding(
        "mmi-bidi", beam_width=50, sibling_penalty=2.0, mmi_lambda=0.8, length_bonus=0.0
    ),
}
SAMPLED_LISTS = Decoding("mmi-bidi", beam_width=100, mmi_temperature=0.8, length_bonus=0.0)
SAMPLED_LAMBDAS = (0.6, 0.75, 0.85)
BACKWARD_SETTINGS = FINE_TUNING | {"persona": "none", "window": 1, "attention": "word", "decay_steps": 400}


def load_replies(study: Study, decoding: Decoding, histories: Histories) -> list[str]:
    agent = Agent(load_model(study.model, study.device), None, decoding, study.seeds[0])
    path = study.get_path("replies", [asdict(decoding), agent.objective, agent.seed, histories])
    return load_or_compute(path.with_suffix(".json"), lambda: {"replies": agent.reply(histories)})["replies"]


def rerank_samples(
    study: Study, decoding: Decoding, histories: Histories, backward_directory: Path | None = None
) -> list[list[str]]:
    """Return the replies of `decoding` for each of `SAMPLED_LAMBDAS`, which share one sampled list per message.

    `backward_directory` is a model of reversed dialogues that replaces the backward model.
    """

    def select_replies() -> dict[str, Any]:
        agent = Agent(load_model(study.model, study.device), None, decoding, study.seeds[0])
        backward_model = backward_directory and load_model(backward_directory, study.device)
        replies: list[list[str]] = [[] for _ in SAMPLED_LAMBDAS]
        for hypotheses in agent.using(mmi_lambda=0 if backward_model else 1).generate_hypotheses(histories):
            if backward_model:
                messages = [histories[len(replies[0]) + index][-1] for index in hypotheses.message_indices]
                reversed_histories = [[text] for text in agent.model.decode(hypotheses.tokens)]
                hypotheses.terms["backward"] = backward_model.log_prob(reversed_histories, messages)
            for mmi_lambda, texts in zip(SAMPLED_LAMBDAS, replies, strict=True):
                scores = agent.objective._replace(backward=mmi_lambda)(hypotheses)
                texts += agent.model.decode(hypotheses.select_best_tokens(scores))
        return {"replies": replies}

    inputs = [
        asdict(decoding),
        SAMPLED_LAMBDAS,
        backward_directory and backward_directory.name,
        study.seeds[0],
    ]
    return load_or_compute(
        study.get_path("samples", [inputs, histories]).with_suffix(".json"), select_replies
    )["replies"]


def name_by_lambda(prefix: str, replies: list[list[str]]) -> dict[str, list[str]]:
    return {f"{prefix}, lambda {value}": texts for value, texts in zip(SAMPLED_LAMBDAS, replies, strict=True)}


def compare_decoders(
    study: Study, sheet_name: str, generate_replies: Callable[[Histories], dict[str, list[str]]]
) -> None:
    """Print the metrics and the blind ratings of each system of `generate_replies`, against those of the first."""
    dialogues = read_split(study.data / "bundled" / "self_dialogue", study.split)
    exchanges = sample_exchanges(load_model(study.model, is_lazy=True), dialogues, study.message_count)
    print_metrics({**generate_replies(exchanges.histories), "people": exchanges.replies})
    measure_sense(
        study, sheet_name, generate_replies([[message] for message, _ in sample_sheet_exchanges(study)])
    )


def print_metrics(replies_by_system: Mapping[str, Sequence[str]]) -> None:
    references, baseline_replies = replies_by_system["people"], next(iter(replies_by_system.values()))
    half_count = len(references) // 2
    ratio_metrics = {
        "distinct-1": functools.partial(estimate_distinct_n, n=1),
        "distinct-2": functools.partial(estimate_distinct_n, n=2),
        f"distinct-2 of {half_count}": lambda texts: estimate_distinct_n(texts[:half_count], 2),
    }
    baselines = [estimate_metric(baseline_replies) for estimate_metric in ratio_metrics.values()]
    baseline_bleu, rows = estimate_bleu(baseline_replies, references), []
    for name, texts in replies_by_system.items():
        bleu, estimates = (
            estimate_bleu(texts, references),
            [metric(texts) for metric in ratio_metrics.values()],
        )
        rows.append(
            (
                name,
                f"{np.mean([len(words(text)) for text in texts]):.1f}",
                *(("", "") if name == "people" else (f"{bleu.value:.2f}", f"{bleu - baseline_bleu:+.2f}")),
                f"{estimates[1].value:.3f}",
                *(
                    f"{estimate / baseline:.2f}"
                    for estimate, baseline in zip(estimates, baselines, strict=True)
                ),
            )
        )
    header = (
        "replies",
        "words",
        "BLEU",
        "difference",
        "distinct-2",
        *(f"{key}, ratio" for key in ratio_metrics),
    )
    print_table(f"Replies to {len(references):,} messages", header, rows)


def measure_mmi(study: Study) -> None:
    """Compare the decoders. `study.overrides` apply to the sampled lists."""
    sampled_lists = SAMPLED_LISTS.with_options(**study.apply_overrides({}))

    def generate_replies(histories: Histories) -> dict[str, list[str]]:
        replies = {name: load_replies(study, decoding, histories) for name, decoding in DECODERS.items()}
        return replies | name_by_lambda("sampled lists", rerank_samples(study, sampled_lists, histories))

    compare_decoders(study, "mmi", generate_replies)


def measure_backward_model(study: Study) -> None:
    """Rerank sampled lists with a separate backward model, which has attention over the reply's words."""
    source, data = study.data / "bundled" / "self_dialogue", study.out / "reversed"
    if not (data / "valid.jsonl").exists():
        write_splits(
            data,
            {split: [turns[::-1] for turns in read_split(source, split)] for split in ("train", "valid")},
        )
    settings = study.apply_overrides(BACKWARD_SETTINGS) | {"seed": study.seeds[0]}
    directory = train_model(study, data, settings, study.model)

    def generate_replies(histories: Histories) -> dict[str, list[str]]:
        return {
            "beam": load_replies(study, DECODERS["beam"], histories),
            **name_by_lambda("shared model", rerank_samples(study, SAMPLED_LISTS, histories)),
            **name_by_lambda("separate model", rerank_samples(study, SAMPLED_LISTS, histories, directory)),
        }

    compare_decoders(study, "backward", generate_replies)
