"""`ndg train`."""

from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from ndg_rl.agents.settings import TrainSettings
from ndg_rl.settings import select_fields
from ndg_rl.terminal import print_json

if TYPE_CHECKING:
    from ndg_rl.agents.run import Run

ACCEPTS_PARTNER_POOL = True
_DEFAULT_SETTINGS = TrainSettings()


def run_command(
    *,
    out: Path,
    config: tuple[Path, ...] = (),
    settings: tyro.conf.OmitArgPrefixes[TrainSettings] = _DEFAULT_SETTINGS,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    json: bool = False,
    explicit_flags: tyro.conf.Suppress[frozenset[str]] = frozenset(),
) -> None:
    """Train an agent by reinforcement learning.

    Args:
        out: The run directory to write.
        config: TOML files of these settings, such as those in agents/ and envs/. Flags override them.
        resume: Continue from the last checkpoint, with the stored settings. Plugin files must be passed again.
        overwrite: Replace an existing run in --out.
        device: auto, cpu or cuda.
        json: Print the result as JSON.
    """
    from ndg_rl.agents.training import train
    from ndg_rl.jobs.ranks import is_main_process

    run = train(
        out,
        config=config,
        resume=resume,
        overwrite=overwrite,
        device=device,
        **select_fields(settings, explicit_flags),
    )
    if is_main_process() and json:
        print_json({"before": run.validations[0], "after": run.best})
    elif is_main_process():
        print_training_summary(run)


def print_training_summary(run: Run) -> None:
    print(run.to_table())
    if run.best and not run.best["update"]:
        print(
            "No update improved on the initial validation score, so the run directory contains the initial agent."
        )
