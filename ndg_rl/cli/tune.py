"""`ndg tune`."""

from dataclasses import asdict, replace
from pathlib import Path

import tyro

from ndg_rl import storage
from ndg_rl.errors import InputError
from ndg_rl.models.config import PrecisionName
from ndg_rl.terminal import log_message, print_json, print_table


def run_command(
    model: tyro.conf.Positional[str],
    data: tyro.conf.Positional[Path],
    messages: int = 1000,
    seed: int = 0,
    device: str = "auto",
    precision: PrecisionName = "auto",
    overwrite: bool = False,
    json: bool = False,
    mmi_temperature: float = 0.0,
) -> None:
    """Fit the weights of both MMI decoders on validation data, and store them in the model's model.json.

    Args:
        model: A model or run directory.
        data: A data directory. Only its validation split is read.
        messages: The number of messages to reply to for each candidate set of weights.
        seed: The random seed for sampling the messages.
        device: `auto`, `cpu` or `cuda`.
        precision: auto selects the fastest precision that the hardware supports.
        overwrite: Replace weights that were tuned before.
        json: Print the weights, and every trial, as JSON.
        mmi_temperature: Tune mmi-bidi on lists that are sampled at this temperature, and store it. 0 uses beam search.
    """
    from ndg_rl.corpus import read_split
    from ndg_rl.decoding.tuning import sample_exchanges, tune_mmi_weights
    from ndg_rl.evaluation.metrics.bleu import compute_corpus_bleu
    from ndg_rl.models.model import load_model, resolve_model_directory, write_description

    loaded_model, model_directory = load_model(model, device, precision), resolve_model_directory(model)
    if loaded_model.description.mmi.tuned and not overwrite:
        raise InputError(f"{model_directory} is already tuned. Pass --overwrite to replace its MMI weights.")
    exchanges = sample_exchanges(loaded_model, read_split(data, "valid"), messages, seed)
    # A training job would replace the description, and these weights would not match its later network.
    with storage.lock_directory(model_directory):
        log_message(f"Tuning on {len(exchanges.replies):,} validation messages.")
        tuning_result = tune_mmi_weights(
            loaded_model, exchanges, compute_corpus_bleu, show_progress=True, mmi_temperature=mmi_temperature
        )
        write_description(model_directory, replace(loaded_model.description, mmi=tuning_result.weights))
    if json:
        trials = [
            {
                "decode": decode,
                **objective._asdict(),
                "bleu": bleu,
                "distinct_2": distinct_2,
                "words": mean_word_count,
            }
            for decode, objective, bleu, distinct_2, mean_word_count in tuning_result.trials
        ]
        print_json({"mmi": asdict(tuning_result.weights), "trials": trials})
        return
    rows = [
        (
            decode,
            objective.antilm or objective.backward,
            objective.bonus,
            objective.threshold or "",
            f"{bleu:.2f}",
            f"{distinct_2:.3f}",
            f"{mean_word_count:.1f}",
        )
        for decode, objective, bleu, distinct_2, mean_word_count in (
            tuning_result.beam,
            tuning_result.antilm,
            tuning_result.bidi,
        )
    ]
    print_table(
        f"Stored in {model_directory}",
        ("decoder", "lambda", "gamma", "threshold", "BLEU", "distinct-2", "words"),
        rows,
    )
