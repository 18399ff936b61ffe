"""`ndg pretrain`."""

from pathlib import Path

import tyro

from ndg_rl.models.config import ModelConfig, PrecisionName, PretrainSettings
from ndg_rl.settings import select_fields
from ndg_rl.terminal import print_json, print_table

_DEFAULT_CONFIG, _DEFAULT_SETTINGS = ModelConfig(), PretrainSettings()


def run_command(
    data: tyro.conf.Positional[Path],
    *,
    out: Path,
    config: tyro.conf.OmitArgPrefixes[ModelConfig] = _DEFAULT_CONFIG,
    settings: tyro.conf.OmitArgPrefixes[PretrainSettings] = _DEFAULT_SETTINGS,
    task: str | None = None,
    init: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    precision: PrecisionName = "auto",
    json: bool = False,
    explicit_flags: tyro.conf.Suppress[frozenset[str]] = frozenset(),
) -> None:
    """Train a tokenizer and the forward, backward and language models.

    Args:
        data: A data directory from ndg prepare.
        out: The model directory to write.
        task: A name or file.py:name, for a corpus whose dialogues have scenarios. It may change the defaults.
        init: A model to fine-tune, or `bundled`. It gains new speakers, and may change its persona and attention.
        resume: Continue from the last checkpoint, with the stored settings.
        overwrite: Replace an existing model in --out.
        device: auto, cpu or cuda.
        precision: auto selects the fastest training precision that the hardware supports: bf16, or else fp32.
        json: Print the result as JSON.
    """
    from ndg_rl.jobs.ranks import is_main_process
    from ndg_rl.tasks.supervised import pretrain

    perplexities = pretrain(
        data,
        out,
        task=task,
        init=init,
        resume=resume,
        overwrite=overwrite,
        device=device,
        precision=precision,
        **select_fields(config, explicit_flags),
        **select_fields(settings, explicit_flags),
    )
    if is_main_process() and json:
        print_json(perplexities)
    elif is_main_process():
        rows = [(name.replace("_", " "), f"{value:.2f}") for name, value in perplexities.items()]
        print_table(f"Validation of {out}", ("perplexity", "value"), rows)
