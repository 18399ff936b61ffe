"""The `train` entry point, which resolves the settings, opens the run directory and runs the trainer."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ndg_rl import storage
from ndg_rl.agents.events import Callback, parse_callbacks
from ndg_rl.agents.input_fingerprints import fingerprint_inputs
from ndg_rl.agents.loop import run_updates
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.run import Run, make_portable
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.errors import InputError
from ndg_rl.jobs.destination import Destination, open_job
from ndg_rl.jobs.job import CHECKPOINT_FILE
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.model import has_model, is_run
from ndg_rl.models.tuned_decoder import RUN_FILES
from ndg_rl.plugins import references_user_code
from ndg_rl.pools import list_partner_sources


def train(
    out: str | os.PathLike[str],
    settings: TrainSettings | None = None,
    *,
    config: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    callbacks: Callback | Iterable[Callback] | None = (),
    **overrides: Any,
) -> Run:
    """Train an agent and write it to the run directory `out`.

    `overrides` are fields of `TrainSettings`, and `config` names recipe files. `merge_settings` defines their
    precedence. `settings` defaults to the stored settings when a run is resumed. `reward`, `partner`, `algorithm` and
    `task` may be objects or names. Each of `callbacks` receives a `TrainingEvent` after every update and validation.
    """
    run, callbacks = Run(out), parse_callbacks(callbacks)
    use_stored_settings = resume and is_run(run) and settings is None
    base_settings = run.get_resume_settings() if use_stored_settings else settings
    settings, plugin_objects = resolve_settings(
        base_settings, config, read_init=not use_stored_settings, **overrides
    )
    destination = Destination(run.directory, "run", RUN_FILES, resume, overwrite)
    return run_training(destination, settings, plugin_objects, device, callbacks=callbacks)


def run_training(
    destination: Destination,
    settings: TrainSettings,
    plugin_objects: Mapping[str, Any],
    device: str,
    object_fingerprints: Mapping[str, str] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train with resolved `settings`. `plugin_objects` are the plugins that were passed as objects, by field name.

    `object_fingerprints` are their fingerprints from before an earlier run used them, as in a sweep.
    """
    run, ranks = Run(destination.directory), Ranks(device)
    is_resuming = destination.resume and is_run(run)
    for name in ("algorithm", "task") if is_resuming else ():
        stored_source = getattr(run.settings, name) or ""
        if references_user_code(stored_source) and not references_user_code(getattr(settings, name) or ""):
            raise InputError(
                f"The run {run.directory} uses the {name} plugin {stored_source}, which must be passed explicitly. "
                f"Pass --{name}."
            )
    stored_fields = asdict(make_portable(run.settings, run.directory)) if is_resuming else None
    if ranks.is_main_process:
        partner_sources = list_partner_sources(plugin_objects.get("partner", settings.partner))
        partner_paths = [source for source in partner_sources if isinstance(source, str)]
        destination.check_writable([settings.model, settings.init, settings.data, *partner_paths])
    if object_fingerprints is None:
        object_fingerprints = fingerprint_inputs(plugin_objects)
    # A checkpoint contains all state that was copied from the `init` agent, which may have been deleted since.
    use_run_as_init = (
        is_resuming
        and settings.init
        and ranks.world_size == 1
        and run.best
        and (run.directory / CHECKPOINT_FILE).is_file()
    )
    trainer_settings = replace(settings, init=os.fspath(run)) if use_run_as_init else settings
    if is_resuming and settings.policy and not settings.model and has_model(run):
        # A run that stores an LSTM must continue with it, even if a new run would not load one.
        trainer_settings = replace(trainer_settings, model=str(run.directory / "model"))
    is_same_policy = (
        stored_fields and stored_fields["policy"] == make_portable(settings, run.directory).policy
    )
    base_revision = run.manifest.get("revision") if is_same_policy else None
    trainer = Trainer(trainer_settings, ranks, device=device, base_revision=base_revision, **plugin_objects)
    simulator = trainer.algorithm.simulator
    loaded_inputs: dict[str, object] = {} if simulator.is_text_only else {"model": trainer.model}
    if (partner := simulator.partner) and partner.definition and "partner" not in plugin_objects:
        loaded_inputs["partner"] = partner.definition
    elif pool := simulator.partner_pool:
        # The members that were passed as objects are among `object_fingerprints`.
        loaded_inputs["partner.named_members"] = pool.get_named_definitions()
    run_metadata = {
        "settings": asdict(make_portable(settings, run.directory)),
        **trainer.get_run_metadata(),
        "inputs": {**fingerprint_inputs(loaded_inputs), **object_fingerprints},
    }
    with open_job(destination, run_metadata, ranks, stored_fields) as job:
        try:
            run_updates(trainer, job, callbacks)
        finally:
            if ranks.is_main_process and plugin_objects:
                _drop_runtime_state(
                    job.directory, object_fingerprints.items() - fingerprint_inputs(plugin_objects).items()
                )
    return run


def _drop_runtime_state(run_directory: Path, changed_inputs: Set[tuple[str, str]]) -> None:
    """Remove `changed_inputs` from the manifest. An input that changes during training is a cache or a counter."""
    if changed_inputs:
        manifest = storage.read_manifest(run_directory, "run")
        for name, _ in changed_inputs:
            manifest["inputs"].pop(name, None)
        storage.write_manifest(run_directory, "run", manifest)
