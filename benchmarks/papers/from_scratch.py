"""Perplexity of small models that train from scratch: with personas, and with each attention type and window."""

from typing import get_args

import numpy as np
from matplotlib.figure import Figure

from benchmarks.papers.perplexity import Trial, print_changes, run_trial, train_model
from benchmarks.papers.study import Study
from ndg_rl.evaluation.figures import write_figure
from ndg_rl.evaluation.metrics.intervals import average_estimates
from ndg_rl.models.config import Persona

ATTENTION_TYPES = {"window": "none", "memory": "memory", "word": "word", "both": "both"}
WINDOW_SIZES = range(1, 7)
SETTINGS = {
    "vocab_size": 2048,
    "embedding_size": 128,
    "hidden_size": 128,
    "steps": 1200,
    "learning_rate": 0.01,
    "dropout": 0.05,
    "weight_decay": 0.03,
    "backward_share": 0,
    "blank_share": 0,
    "validate_every": 600,
}
FINE_TUNING_OVERRIDES = {"steps": 150, "learning_rate": 0.002}


def measure_friends(study: Study) -> None:
    data, settings = study.data / "friends", study.apply_overrides(SETTINGS) | {"window": 2}
    trials = {
        persona: [
            run_trial(study, data, settings | {"persona": persona, "seed": seed}, None, "shuffle_speakers")
            for seed in study.seeds
        ]
        for persona in get_args(Persona)
    }
    print_changes("Speakers in Friends, from scratch", trials)


def run_window_trial(study: Study, attention: str, window_size: int, seed: int) -> Trial:
    """Train a model on the longest window, and fine-tune it to `window_size`."""
    data, settings = study.data / "dailydialog", study.apply_overrides(SETTINGS) | {"attention": attention}
    parent = train_model(study, data, settings | {"window": WINDOW_SIZES[-1], "seed": seed}, None)
    settings |= FINE_TUNING_OVERRIDES | {"window": window_size, "seed": seed + 1}
    return run_trial(study, data, settings, parent, "shuffle_context")


def plot_perplexities(trials: dict[str, list[list[Trial]]]) -> Figure:
    """Plot `trials[name][window][seed]`. A band is the paired interval of the ratio to one turn, times that value."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (name, window_trials), marker in zip(trials.items(), "osD^", strict=True):
        estimates = [average_estimates([trial.perplexity for trial in seeds]) for seeds in window_trials]
        ratios = np.array([(estimate / estimates[0]).interval for estimate in estimates])
        value, low, high = estimates[0].value * ratios.T
        axes.plot(WINDOW_SIZES, value, marker=marker, label=name)
        axes.fill_between(WINDOW_SIZES, low, high, alpha=0.15)
    axes.set(xlabel="turns of context", ylabel="perplexity per word")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def measure_context(study: Study) -> None:
    trials = {
        name: [
            [run_window_trial(study, attention, size, seed) for seed in study.seeds] for size in WINDOW_SIZES
        ]
        for name, attention in ATTENTION_TYPES.items()
    }
    for name, window_trials in trials.items():
        print_changes(
            f"Turns of context: {name}", dict(zip(map(str, WINDOW_SIZES), window_trials, strict=True))
        )
    write_figure(lambda: plot_perplexities(trials), study.out / "context.png", overwrite=True)
